"""A database among the files that a command reads. It is never written to."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import BinaryIO

from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._files.problems import BadFile, cannot_copy
from asgi_recorder._files.temporary import temporary_folder
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import UnreadCall
from asgi_recorder._runtime.token_file import token_file
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.sqlite import unread
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.problems import Cause
from asgi_recorder._store.sqlite.reading import all_records, read_state

HEADER = b"SQLite format 3\0"
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def default_database() -> Path:
    return token_file().with_name("records.db")


def is_database(path: str) -> bool:
    """One that SQLite can open where it is: not compressed, and not in a pipe."""
    if isinstance(path, PostgresUrl):
        return False
    if url := _URL.match(path):  # the rest of it may hold a password
        raise BadFile(f"{url[0]}... is a URL. Give the path of a file, or a postgresql:// URL.")
    if path == "-" or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(HEADER)) == HEADER


@contextlib.contextmanager
def naming_problems(name: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as problem:
        # Its advice to move a damaged file away is for a service that would write to it.
        cause = "it is damaged" if problem.cause is Cause.DAMAGED else problem.cause
        raise BadFile(f"{name} cannot be read: {cause}.") from None


class InputFile(DatabaseFile):
    """A feed goes on with what it can read. A command must not pass off a part as the whole, so any problem ends it."""

    def __init__(self, path: str, name: str | None = None) -> None:
        super().__init__(path, is_read_only=True)
        self._name = name or path

    @contextlib.contextmanager
    def connection(self) -> Iterator[Connection]:
        with naming_problems(self._name), super().connection() as db:
            yield db


def read_database(path: str, name: str, on_share: Callable[[float], None]) -> Iterator[Stored | UnreadCall]:
    with (file := InputFile(path, name)).connection() as db:
        total, counted = read_state(db, None).records, unread.read(db, Filter())
    yield from map(UnreadCall, counted.calls)
    for count, (_, stored) in enumerate(all_records(file), 1):
        on_share(count / max(total, count))
        yield stored


def read_piped_database(data: BinaryIO, name: str, on_share: Callable[[float], None]) -> Iterator[Stored | UnreadCall]:
    with temporary_folder() as folder:
        try:
            with (folder / "copy.db").open("wb") as copy:
                shutil.copyfileobj(data, copy)
        except OSError as error:
            raise (cannot_copy(error) if error.errno else error) from None  # gzip's own have no number
        yield from read_database(str(folder / "copy.db"), name, on_share)


class NewInDatabase:
    """What a service writes to a database from now on."""

    def __init__(self, path: str) -> None:
        self.path, self._file = path, DatabaseFile(path, is_read_only=True)
        with InputFile(path).connection() as db:
            self._state = read_state(db, None)

    def give_to(self, take: Callable[[Iterator[Stored]], None]) -> None:
        """Raises `Unavailable`, as `take` may. The next call then gives the same again."""
        with self._file.connection() as db:
            state = read_state(db, None)
        after = self._state.last_seq if state.epoch == self._state.epoch else 0
        if state.last_seq > after:
            take(stored for _, stored in all_records(self._file, after))
        self._state = state
