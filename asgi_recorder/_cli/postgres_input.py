"""Opens a `postgresql://` URL that a command was given in place of a file, or says what is missing for that."""

from asgi_recorder._cli.serving import checking_settings, needing_postgres
from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend


def open_postgres(url: PostgresUrl, settings: Settings, ends_at_a_problem: bool) -> Backend:
    """Read-only, and with prices as a file has."""
    with needing_postgres():
        from asgi_recorder._cli.postgres import PricedPostgres
        from asgi_recorder._files.postgres import InputServer
        from asgi_recorder._store.postgres.server import Server
    with checking_settings():
        return PricedPostgres(url, settings, True, InputServer if ends_at_a_problem else Server)
