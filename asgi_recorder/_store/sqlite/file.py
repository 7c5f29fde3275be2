"""Opens the file, if it is ours, and lends connections to it. Every call blocks.

Only SQLite may open a file that exists: to close any other descriptor of it would drop this process's locks on it.
"""

import contextlib
import json
import os
import secrets
import sqlite3
import stat
import threading
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from sqlite3 import Connection

from asgi_recorder._store.sqlite import schema
from asgi_recorder._store.sqlite.problems import DAMAGED, NOT_OURS, Unavailable

_BUSY_SECONDS = 0.25
_FORK_WAIT_SECONDS = 1.0
_UNTOUCHED = "mode=ro&immutable=1"
"""Takes no lock, makes no file beside it, and does not read the write-ahead log."""


class DatabaseFile:
    def __init__(self, path: str, is_read_only: bool = False) -> None:
        self.path, self.is_read_only = os.path.realpath(path), is_read_only
        self._idle: list[Connection] = []
        self._identity: Hashable = None
        """Of the file that the idle connections have open."""
        self._damaged: Hashable = None
        """The file's stamp when it was found damaged. It is not used again until that changes."""
        weakref.finalize(self, _close_all, self._idle).atexit = False
        with _forks.changed:
            _forks.files.add(self)

    @contextlib.contextmanager
    def connection(self) -> Iterator[Connection]:
        """For one thread, and for a second at most. All that can go wrong is raised as `Unavailable`."""
        try:
            identity = self._identify()
            if self._damaged and self._damaged == self._stamp():
                raise Unavailable(DAMAGED)
            with _forks.held_back() as in_use:
                db = self._take(identity) or self._connect()
                in_use.append(db)
                try:
                    yield db
                except BaseException:
                    db.close()
                    raise
                self._give_back(db, identity)
        except (sqlite3.Error, OSError, json.JSONDecodeError, UnicodeDecodeError, Unavailable) as error:
            problem = error if isinstance(error, Unavailable) else Unavailable.because_of(error)
            if str(problem) == DAMAGED:
                self.close()
                self._damaged = self._stamp()
            raise problem from None

    def close(self) -> None:
        """Those in use are closed when they come back. The last connection of all removes the files beside it."""
        self._identity = None
        with _forks.held_back():
            self.close_idle()

    def close_idle(self) -> None:
        _close_all(self._idle)

    @property
    def log_bytes(self) -> int:
        """The size of the write-ahead log."""
        try:
            return os.stat(f"{self.path}-wal").st_size
        except OSError:
            return 0

    def _take(self, identity: Hashable) -> Connection | None:
        if identity != self._identity:
            self._identity = identity
            self.close_idle()
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return None

    def _give_back(self, db: Connection, identity: Hashable) -> None:
        if identity == self._identity:
            self._idle.append(db)
        else:
            db.close()

    def _identify(self) -> Hashable:
        """Changes when the file is replaced, or when a read-only one must be opened in another way."""
        if not self.is_read_only and not os.path.exists(self.path):
            self._make_empty()
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            raise Unavailable("it is not a file")
        if not self.is_read_only:
            return status.st_dev, status.st_ino
        return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size, self._read_only_mode()

    def _make_empty(self) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        # Of a database that was removed or moved away. Other workers may still have them open.
        left_behind = [path for path in (f"{self.path}-wal", f"{self.path}-shm") if os.path.exists(path)]
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            for path in left_behind:
                os.unlink(path)

    def _stamp(self) -> Hashable:
        with contextlib.suppress(OSError):
            status = os.stat(self.path)
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None

    def _read_only_mode(self) -> str:
        """With a plain `mode=ro`, SQLite would make a log and its index, and leave them."""
        if not self.log_bytes:
            return _UNTOUCHED
        if os.path.exists(f"{self.path}-shm"):
            return "mode=ro&readonly_shm=1"
        return "mode=ro&vfs=win32-none" if os.name == "nt" else "mode=ro&vfs=unix-none"

    def _connect(self) -> Connection:
        is_blank = self._check_whose()
        if not self.is_read_only:
            for path in (self.path, f"{self.path}-wal", f"{self.path}-shm"):
                with contextlib.suppress(FileNotFoundError):
                    if os.stat(path).st_mode & 0o077:
                        os.chmod(path, 0o600)
        mode = self._read_only_mode() if self.is_read_only else "mode=rw"
        db = self._open(mode)
        try:
            if "vfs=" in mode:
                db.execute("PRAGMA locking_mode = EXCLUSIVE")  # so that the log's index is in memory
            db.executescript("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA synchronous = NORMAL")
            if not self.is_read_only and (is_blank or not _pragma(db, "application_id")):
                _create(db)
            _check_version(db)
            if not self.is_read_only:
                db.executescript("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0")
        except BaseException:
            db.close()
            raise
        return db

    def _check_whose(self) -> bool:
        """Whether it is blank. Merely to open another's database in the usual way could write to it."""
        with contextlib.closing(self._open(_UNTOUCHED)) as db:
            # Without this, a file whose last pages are still in the log would seem damaged.
            db.execute("PRAGMA writable_schema = ON")
            try:
                application, changes = _pragma(db, "application_id"), _pragma(db, "schema_version")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                    raise Unavailable(f"it is damaged, or {NOT_OURS.removeprefix('it is ')}") from None
                raise
            if application == schema.APPLICATION_ID:
                _check_version(db)
                return False
            size = os.path.getsize(self.path)
            has_header_only = size == schema.PAGE_BYTES and not (application or changes or self.log_bytes)
            if (has_header_only or not size) and not self.is_read_only:
                return True
        with contextlib.closing(self._open(_UNTOUCHED)) as db:  # another worker may have just made the tables
            db.execute("PRAGMA writable_schema = ON")
            if not (application or changes) and _pragma(db, "application_id") == schema.APPLICATION_ID:
                return False
        raise Unavailable(NOT_OURS)

    def _open(self, mode: str) -> Connection:
        uri = f"{Path(self.path).as_uri()}?{mode}"
        return sqlite3.connect(uri, _BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False)


@contextlib.contextmanager
def transaction(db: Connection, kind: str = "DEFERRED") -> Iterator[None]:
    """One that writes is "IMMEDIATE"."""
    db.execute(f"BEGIN {kind}")
    with db:
        yield


def _create(db: Connection) -> None:
    db.executescript(f"PRAGMA page_size = {schema.PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL")
    with transaction(db, "IMMEDIATE"):
        if not _pragma(db, "application_id"):
            for statement in schema.TABLES:
                db.execute(statement)
            db.execute("INSERT INTO store (epoch) VALUES (?)", [secrets.token_hex(6)])
            db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {schema.VERSION}")


def _check_version(db: Connection) -> None:
    if (version := _pragma(db, "user_version")) != schema.VERSION:
        raise Unavailable(
            f"it has schema version {version}, and this release knows only version {schema.VERSION}. "
            "Upgrade asgi-recorder"
        )


def _pragma(db: Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _close_all(connections: list[Connection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            connections.pop().close()


class _Forks:
    """Closes every connection before a fork. In a child that had one, SQLite would count on its parent's locks."""

    def __init__(self) -> None:
        self.files: weakref.WeakSet[DatabaseFile] = weakref.WeakSet()
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._close, after_in_parent=self._resume, after_in_child=self._renew)

    def _renew(self) -> None:
        self.changed = threading.Condition()
        self._users: dict[object, list[Connection]] = {}
        self._forking = 0

    @contextlib.contextmanager
    def held_back(self) -> Iterator[list[Connection]]:
        """Yields a list for the connections that a fork may interrupt."""
        key = object()
        with self.changed:
            self.changed.wait_for(lambda: not self._forking)
            self._users[key] = in_use = list[Connection]()
        try:
            yield in_use
        finally:
            with self.changed:
                self._users.pop(key, None)
                self.changed.notify_all()

    def _close(self) -> None:
        with self.changed:
            self._forking += 1
            if not self.changed.wait_for(lambda: not self._users, _FORK_WAIT_SECONDS):
                for db in [db for in_use in self._users.values() for db in in_use]:
                    with contextlib.suppress(sqlite3.Error):
                        db.interrupt()
                self.changed.wait_for(lambda: not self._users, _FORK_WAIT_SECONDS)
            for file in list(self.files):
                file.close_idle()

    def _resume(self) -> None:
        with self.changed:
            self._forking -= 1
            self.changed.notify_all()


_forks = _Forks()
