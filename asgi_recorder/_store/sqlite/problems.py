"""Why a file cannot be used, in one line that holds no recorded text."""

import re
import sqlite3

NOT_OURS = "it is not a database of asgi-recorder, so it is left as it is"
DAMAGED = "it is damaged. Move it away to start a new one"
LOCKED = "it is locked by another program"

_CAUSES = {
    sqlite3.SQLITE_BUSY: LOCKED,
    sqlite3.SQLITE_PROTOCOL: LOCKED,
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk gave an error, and may be full",
    sqlite3.SQLITE_READONLY: "the file or its folder is read-only",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check the permissions of the file and its folder",
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_NOTADB: DAMAGED,
    sqlite3.SQLITE_ERROR: "SQLite cannot run a query on it. `PRAGMA integrity_check` tells whether it is damaged",
    sqlite3.SQLITE_INTERRUPT: "the process forked during a long read",
}
# SQLite does not check the text in a page, be it a record's or the schema's. The `links_` tables may be absent.
_SIGNS_OF_DAMAGE = re.compile(r"JSON|decode to UTF-8|file format|no column|no such (?:column|table): (?!links_|json_)")


class Unavailable(Exception):
    """Its text is the cause."""

    @property
    def is_busy(self) -> bool:
        """Whether the same call may work in a moment."""
        return str(self) == LOCKED

    @classmethod
    def because_of(cls, error: sqlite3.Error | OSError | ValueError) -> "Unavailable":
        if isinstance(error, OSError):
            return cls((error.strerror or type(error).__name__).lower())
        if isinstance(error, ValueError) or _SIGNS_OF_DAMAGE.search(str(error)):
            return cls(DAMAGED)
        code, name = getattr(error, "sqlite_errorcode", 0), getattr(error, "sqlite_errorname", type(error).__name__)
        return cls(_CAUSES.get(code & 0xFF, f"SQLite failed with {name}"))
