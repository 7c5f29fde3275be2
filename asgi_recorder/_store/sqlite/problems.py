"""Why a file cannot be used, in one line that holds no recorded text."""

import errno
import sqlite3
from enum import StrEnum

from asgi_recorder._store.backend import Unavailable


class Cause(StrEnum):
    NOT_OURS = "it is not a database of asgi-recorder, so it is left as it is"
    DAMAGED = "it is damaged. Move it away to start a new one"
    """Only by SQLite's own error code. It stops all writing."""
    UNREADABLE = "a part of it cannot be read. `PRAGMA integrity_check` tells whether it is damaged"
    LOCKED = "it is locked by another program"
    REPLACED = "it was moved or removed while in use"
    FULL = "the disk is full"
    DISK_ERROR = "the disk gave an error, and may be full"
    READ_ONLY = "the file or its folder is read-only"
    CANNOT_OPEN = "it cannot be opened. Check the permissions of the file and its folder"
    INTERRUPTED = "the process forked during a long read"


_BY_CODE = {
    sqlite3.SQLITE_BUSY: Cause.LOCKED,
    sqlite3.SQLITE_PROTOCOL: Cause.LOCKED,
    sqlite3.SQLITE_FULL: Cause.FULL,
    sqlite3.SQLITE_IOERR: Cause.DISK_ERROR,
    sqlite3.SQLITE_READONLY: Cause.READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: Cause.CANNOT_OPEN,
    sqlite3.SQLITE_CORRUPT: Cause.DAMAGED,
    sqlite3.SQLITE_NOTADB: Cause.DAMAGED,
    sqlite3.SQLITE_ERROR: Cause.UNREADABLE,
    sqlite3.SQLITE_INTERRUPT: Cause.INTERRUPTED,
}


def because_of(error: sqlite3.Error | OSError | ValueError) -> Unavailable:
    if isinstance(error, OSError):
        is_full = error.errno == errno.ENOSPC
        return Unavailable(Cause.FULL if is_full else (error.strerror or type(error).__name__).lower())
    if not (code := getattr(error, "sqlite_errorcode", 0)):  # Python could not decode what SQLite gave it
        return Unavailable(Cause.UNREADABLE)
    cause = _BY_CODE.get(code & 0xFF) or f"SQLite failed with {getattr(error, 'sqlite_errorname', code)}"
    return Unavailable(cause, is_temporary=cause is Cause.LOCKED)
