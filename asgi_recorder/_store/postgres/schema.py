"""Makes and migrates the tables. Users' databases outlive our releases, so a released step is never changed.

A new field of a record needs no step, since it goes into `contents.fields`.
"""

from importlib.resources import files

from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.postgres.links import LinkSession
from asgi_recorder._store.postgres.problems import Cause
from asgi_recorder._store.postgres.server import Connection, transaction

_STEPS = ["".join(files(__package__).joinpath(name).read_text() for name in ("tables.sql", "changes.sql"))]
VERSION = len(_STEPS)

_LOCK = int.from_bytes(b"ASGR")
_HAS_SCHEMA = "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'asgi_recorder')"
_HAS_TABLES = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'asgi_recorder' AND tablename = 'migrations')"


def check(version: int) -> None:
    if version > VERSION:
        raise Unavailable(Cause.NEWER)


def prepare(db: Connection, is_read_only: bool) -> None:
    """Of workers that start together, one takes each step while the others wait."""
    if db.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
        raise Unavailable(Cause.BAD_ENCODING)
    if _version_of(db) == VERSION:
        return
    if is_read_only:
        raise Unavailable(Cause.NO_TABLES)
    with transaction(db, is_writing=True):
        db.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        if not db.value(_HAS_SCHEMA):  # `IF NOT EXISTS` would need the right to create it all the same
            db.execute("CREATE SCHEMA asgi_recorder")
        for version in range(_version_of(db) + 1, VERSION + 1):
            db.execute(_STEPS[version - 1])
            db.execute("INSERT INTO asgi_recorder.migrations (version) VALUES (%s)", [version])
        if not (links := LinkSession(db)).has_tables():
            links.create()


def _version_of(db: Connection) -> int:
    version: int = db.value("SELECT max(version) FROM asgi_recorder.migrations") if db.value(_HAS_TABLES) else 0
    check(version)
    return version
