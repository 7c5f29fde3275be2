"""Tables that only this process sees, for a backend that has none, or whose own cannot be written."""

import contextlib
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from sqlite3 import Connection

from asgi_recorder._store.backend import Backend
from asgi_recorder._store.links import schema
from asgi_recorder._store.sqlite.forks import forks
from asgi_recorder._store.sqlite.problems import because_of


class PrivateTables:
    """They begin as a copy of a file's. Records that are in memory leave nothing on the disk."""

    def __init__(self, backend: Backend) -> None:
        # With no name, SQLite keeps a few megabytes in memory, and the rest in a file that it has unlinked.
        name = ":memory:" if backend.is_in_memory else ""
        with forks.held_back():
            self._db = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
            self._db.execute("PRAGMA temp_store = MEMORY")
        weakref.finalize(self, self._db.close).atexit = False
        if backend.tables and not backend.is_remote:
            with backend.tables.connection() as source:
                self._copy(source)
        with self.connection() as db:
            if schema.has_tables(db):
                db.executescript(";".join(schema.INDEXES_AND_TRIGGERS))
            else:
                schema.create(db)

    @contextlib.contextmanager
    def connection(self) -> Iterator[Connection]:
        try:
            with forks.held_back():
                yield self._db
        except sqlite3.Error as error:
            raise because_of(error) from None

    def change(self, function: Callable[[Connection], object]) -> None:
        with self.connection() as db, db:
            db.execute("BEGIN")
            function(db)

    def _copy(self, source: Connection) -> None:
        """Through a database that is attached to the source, so that no row passes through Python."""
        if schema.has_tables(source):
            source.executescript("PRAGMA temp_store = FILE; ATTACH '' AS copy; BEGIN")
            for name, columns in schema.TABLES.items():
                source.execute(f"CREATE TABLE copy.{name} {columns}")
                source.execute(f"INSERT INTO copy.{name} SELECT * FROM main.{name}")
            source.commit()
            source.backup(self._db, name="copy")
            source.executescript("DETACH copy; PRAGMA temp_store = MEMORY")
