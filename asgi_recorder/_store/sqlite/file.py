"""Opens the file, if it is ours, for one read or one write. Every call blocks.

People copy, move, replace and download the file while the service runs. So no connection outlasts its read or write,
each runs under the lock in `lock.py`, and a write ends with a checkpoint. Whenever that lock is free, the file is whole
by itself and nothing here remembers its pages. The write-ahead log is kept so that a kill undoes a write, and so that
another program's read does not stop one.

Only SQLite may open a file that exists: to close any other descriptor of it would drop this process's locks on it.
"""

import contextlib
import json
import os
import secrets
import sqlite3
import stat
from collections.abc import Hashable, Iterator
from pathlib import Path
from sqlite3 import Connection

from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.sqlite import schema, stray_log
from asgi_recorder._store.sqlite.forks import forks
from asgi_recorder._store.sqlite.lock import locked
from asgi_recorder._store.sqlite.problems import Cause, because_of

_READER_BUSY_SECONDS = 1.0
_WRITER_BUSY_SECONDS = 0.02
"""It is only other programs that SQLite waits for, and meanwhile a writer keeps our readers out."""
_UNTOUCHED = "mode=ro&immutable=1"
"""Takes no lock, makes no file beside it, and does not read the write-ahead log."""
_LOG_HEADER_BYTES = 32
"""A kill may leave a log of just that. With `readonly_shm`, SQLite would try to read it for ten seconds, and fail."""
_NO_LOCKS = "vfs=win32-none" if os.name == "nt" else "vfs=unix-none"
_INDEX_IN_MEMORY = "PRAGMA locking_mode = EXCLUSIVE"
"""The log's, in place of the `-shm` file."""


class DatabaseFile:
    """All that can go wrong is raised as `Unavailable`. A thread must not ask for a connection while it has one."""

    def __init__(self, path: str, is_read_only: bool = False, survives_power_loss: bool = True) -> None:
        self.path, self.is_read_only = os.path.realpath(path), is_read_only
        self._synchronous = "NORMAL" if survives_power_loss else "OFF"
        self._damaged: Hashable = None
        """The file's stamp when it was found damaged. It is not used again until that changes."""
        self._our_inode: int | None = None
        """Until a file is known to be ours, not even its log's index is written to."""
        self._left_as: Hashable = object()
        """Its stamp after the last write. While it has that, the next need not ask whose it is."""
        self.had_log = False
        """Whether the last read or write left a log with something in it, which `checkpoint` is to empty."""

    @contextlib.contextmanager
    def connection(self) -> Iterator[Connection]:
        """For reading, and for a second at most, since writers wait. Unless read-only, it makes a missing file."""
        for is_last_try in (self.is_read_only, False, True):
            with self._turn(is_writer=False) as (has_lock, in_use):
                if db := self._open_to_read(has_lock):
                    with contextlib.closing(db):
                        in_use.append(db)
                        yield db
                    return
            if is_last_try:
                raise Unavailable(Cause.NOT_OURS if self.is_read_only else Cause.REPLACED, not self.is_read_only)
            self.checkpoint()

    @contextlib.contextmanager
    def writing(self, in_place: bool = False) -> Iterator[Connection]:
        """`in_place` needs no room on the disk, but a kill during its commit damages the file.

        If the file is removed meanwhile, what was written has gone with it, and the problem is temporary.
        """
        with self._turn(is_writer=True) as (has_lock, _):
            is_as_left = self._left_as == _stamp(self.path) and not os.path.exists(f"{self.path}-wal")
            is_blank, self._left_as = not is_as_left and self._check_whose(has_lock), object()
            with _watching(self.path) as inode, contextlib.closing(self._open_to_write(in_place)) as db:
                try:
                    self._set_up(db, is_blank, in_place)
                    stray_log.mark(self.path, inode)
                    yield db
                finally:
                    # By hand, since closing skips it if the file has been moved or another program has it open.
                    with contextlib.suppress(sqlite3.Error):
                        db.executescript("PRAGMA journal_mode = WAL" if in_place else "PRAGMA wal_checkpoint(TRUNCATE)")
            self.had_log = self.log_bytes > 0
            if (stamp := _stamp(self.path)) and stamp[0] == inode:
                self._left_as = stamp

    def checkpoint(self) -> bool:
        """Whether the file is now whole by itself. Another program's open read prevents that."""
        with self.writing():
            pass
        return not self.had_log

    @property
    def log_bytes(self) -> int:
        """The size of the write-ahead log."""
        status = _status(f"{self.path}-wal")
        return status.st_size if status else 0

    @contextlib.contextmanager
    def _turn(self, is_writer: bool) -> Iterator[tuple[bool, list[Connection]]]:
        with _as_unavailable():
            if not self.is_read_only and not os.path.isdir(folder := os.path.dirname(self.path)):
                os.makedirs(folder, 0o700, exist_ok=True)
            with locked(self.path, is_writer) as has_lock, forks.held_back() as in_use:
                before = self._make_if_missing() if is_writer else _status(self.path)
                # From before, so that a file which was being copied into place gets another look.
                stamp = _stamp(self.path)
                if stamp and stamp == self._damaged:
                    raise Unavailable(Cause.DAMAGED)
                try:
                    with _as_unavailable():
                        yield has_lock, in_use
                except Unavailable as problem:
                    if before and not ((after := _status(self.path)) and os.path.samestat(before, after)):
                        raise Unavailable(Cause.REPLACED, is_temporary=True) from None
                    if problem.cause is Cause.DAMAGED:
                        self._damaged = stamp
                    raise

    def _open_to_read(self, has_lock: bool) -> Connection | None:
        """`None` if a writer must first make the file or its tables, or take away another file's log."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            if self.is_read_only:
                raise
            return None
        if not stat.S_ISREG(status.st_mode):
            raise Unavailable("it is not a file")
        if (is_stray := self._has_stray_log(status)) and not self.is_read_only:
            return None
        # Another program that closes the file removes the log at any moment, and a full disk has no room for its index.
        for may_write_index in (self._our_inode == status.st_ino and not self.is_read_only, False):
            mode = _UNTOUCHED if is_stray else self._mode_to_read(has_lock, may_write_index)
            try:
                return self._open_unless_blank(mode, status)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR):
                    raise
        return self._open_unless_blank(_UNTOUCHED if is_stray else self._mode_to_read(has_lock, False), status)

    def _mode_to_read(self, has_lock: bool, may_write_index: bool) -> str:
        """Where there is no log, a plain `mode=ro` would make one with its index, and leave them."""
        log = _status(f"{self.path}-wal")
        self.had_log = bool(log and log.st_size)
        if not (has_lock or self.is_read_only):
            return "mode=rw"
        if not log or log.st_size == _LOG_HEADER_BYTES:
            return _UNTOUCHED
        if os.path.exists(f"{self.path}-shm"):
            return "mode=ro" if may_write_index else "mode=ro&readonly_shm=1"
        return f"mode=ro&{_NO_LOCKS}" if log.st_size else _UNTOUCHED

    def _open_unless_blank(self, mode: str, status: os.stat_result) -> Connection | None:
        with contextlib.ExitStack() as unless_returned:
            db = unless_returned.enter_context(contextlib.closing(_open(self.path, mode, _READER_BUSY_SECONDS)))
            if _NO_LOCKS in mode:
                db.execute(_INDEX_IN_MEMORY)
            if _is_blank(db, status.st_size):
                return None
            self._our_inode = status.st_ino
            if not self.is_read_only and status.st_mode & 0o077:
                self._make_private()
            unless_returned.pop_all()
            return db

    def _has_stray_log(self, status: os.stat_result) -> bool:
        return stray_log.owner(self.path) not in (None, status.st_ino)

    def _make_if_missing(self) -> os.stat_result:
        status = _status(self.path)
        if (not status or self._has_stray_log(status)) and (moved := stray_log.clear(self.path)):
            with contextlib.suppress(sqlite3.Error), contextlib.closing(_open(moved, "mode=rw")) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if not status:
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        if not (status := status or _status(self.path)):
            raise Unavailable(Cause.REPLACED, is_temporary=True)
        return status

    def _check_whose(self, has_lock: bool) -> bool:
        """Whether the file is blank. Merely to open another's database for writing could change it."""
        if reader := self._open_to_read(has_lock):
            reader.close()
        else:
            self._make_private()
        return reader is None

    def _open_to_write(self, in_place: bool) -> Connection:
        db = _open(self.path, "mode=rw")
        if not in_place:
            try:
                _pragma(db, "schema_version")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:  # which an outdated index also gives
                    db.close()
                    raise
            if os.path.exists(f"{self.path}-shm") or not os.path.exists(f"{self.path}-wal"):
                return db
            # The host has a connection that lost its locks, so another process removed the log's index as unused.
            # SQLite gives that outdated index to every connection of this process, unless it is to have its own.
            db.close()
            db = _open(self.path, f"mode=rw&{_NO_LOCKS}")
        db.execute(_INDEX_IN_MEMORY)
        return db

    def _make_private(self) -> None:
        for path in (self.path, f"{self.path}-wal", f"{self.path}-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.chmod(path, 0o600)

    def _set_up(self, db: Connection, is_blank: bool, in_place: bool) -> None:
        if is_blank and not db.execute("PRAGMA page_count").fetchone()[0]:
            db.executescript(
                f"PRAGMA page_size = {schema.PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA auto_vacuum = INCREMENTAL"
            )
        db.executescript(
            f"""PRAGMA journal_mode = {"MEMORY" if in_place else "WAL"}; PRAGMA synchronous = {self._synchronous};
            PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY"""
        )
        if is_blank:
            _create(db)


@contextlib.contextmanager
def transaction(db: Connection, kind: str = "DEFERRED") -> Iterator[None]:
    """One that writes is "IMMEDIATE"."""
    db.execute(f"BEGIN {kind}")
    with db:
        yield


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise because_of(error) from None


@contextlib.contextmanager
def _watching(path: str) -> Iterator[int]:
    """Yields the file's inode, and raises afterwards if the file has been removed.

    Only Linux can tell that from a move. There, to close a descriptor with `O_PATH` drops no lock.
    """
    descriptor = os.open(path, os.O_PATH) if hasattr(os, "O_PATH") else None
    try:
        status = os.stat(path if descriptor is None else descriptor)
        yield status.st_ino
        if not (os.path.samestat(status, os.stat(path)) if descriptor is None else os.stat(descriptor).st_nlink):
            raise Unavailable(Cause.REPLACED, is_temporary=True)
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _open(path: str, mode: str, timeout: float = _WRITER_BUSY_SECONDS) -> Connection:
    uri = f"{Path(path).as_uri()}?{mode}"
    return sqlite3.connect(uri, timeout=timeout, uri=True, isolation_level=None, check_same_thread=False)


def _is_blank(db: Connection, size: int) -> bool:
    """False if it has our tables. Raises if it has anything else."""
    try:
        db.execute("PRAGMA temp_store = MEMORY")
        application = _pragma(db, "application_id")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise Unavailable("it is damaged, or not a database of asgi-recorder, so it is left as it is") from None
        raise
    if application != schema.APPLICATION_ID:
        if application or size not in (0, schema.PAGE_BYTES) or _pragma(db, "schema_version"):
            raise Unavailable(Cause.NOT_OURS)
        return True
    if (version := _pragma(db, "user_version")) != schema.VERSION:
        raise Unavailable(
            f"it has schema version {version}, and this release knows only version {schema.VERSION}. "
            "Upgrade asgi-recorder"
        )
    return False


def _create(db: Connection) -> None:
    with transaction(db, "IMMEDIATE"):
        if not _pragma(db, "schema_version"):
            for statement in schema.TABLES:
                db.execute(statement)
            db.execute("INSERT INTO store (epoch) VALUES (?)", [secrets.token_hex(6)])
            db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {schema.VERSION}")


def _pragma(db: Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _stamp(path: str) -> tuple[int, ...] | None:
    status = _status(path)
    return status and (status.st_ino, status.st_mtime_ns, status.st_size, status.st_mode)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
