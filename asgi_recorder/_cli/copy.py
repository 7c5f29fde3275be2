"""`copy`."""

import contextlib

import click

from asgi_recorder._cli.output import say
from asgi_recorder._cli.serving import checking_settings, keywords, needing_postgres
from asgi_recorder._common.postgres_url import PostgresUrl, hiding_password
from asgi_recorder._exports.figures import counted
from asgi_recorder._files.databases import InputFile, is_database
from asgi_recorder._settings import read_settings
from asgi_recorder._store.backend import Unavailable


@click.command()
@click.argument("file")
@click.argument("url", required=False)
def copy(file: str, url: str | None) -> None:
    """Copy a SQLite history into PostgreSQL.

    URL is a postgresql:// URL, and defaults to ASGI_RECORDER_DATABASE. FILE is never changed, and may be in use. Run
    the command again after an interruption, or to copy the records that FILE has gained since.

    \b
    Example:
      asgi-recorder copy history.db postgresql://recorder@db/traffic
    """
    file = hiding_password(file)
    with checking_settings(database="URL"):
        settings = read_settings(keywords(database=url))
    if not isinstance(settings.database, PostgresUrl):
        raise click.UsageError("Give the postgresql:// URL to copy to, after FILE or in ASGI_RECORDER_DATABASE.")
    if isinstance(file, PostgresUrl) or not is_database(file):
        raise click.UsageError(f"FILE must be a SQLite database, and there is none at {file}.")
    with needing_postgres():
        from asgi_recorder._cli.postgres import copy_file, link_all
        from asgi_recorder._store.postgres.backend import PostgresBackend
    with checking_settings(database="URL"):
        backend = PostgresBackend(settings.database, settings)
    backend.writer.max_per_model = None
    try:
        with contextlib.closing(backend):
            count, state = copy_file(InputFile(file), backend)
            say(f"Copied {counted(count, 'record')}. {settings.database} has {state.records:,}. Linking them.")
            link_all(backend)
    except Unavailable as problem:
        advice = " Run the same command again to go on." if problem.is_temporary else ""
        raise click.ClickException(f"{settings.database} cannot be written: {problem}.{advice}") from None
    if state.bytes > settings.database_max_bytes:
        say(f"They take {state.bytes:,} bytes. Set database_max_bytes above that, or a service will remove the oldest.")
