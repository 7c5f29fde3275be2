"""Finds the records that may be linked to one, by their fingerprints. Every call blocks.

The tables hold parts of hashes and no text, and say nothing that cannot be worked out from the records again. They are
made when somebody first asks about conversations. Where the file cannot be written, they are in a temporary database.
"""

import sqlite3
from collections.abc import Callable, Collection, Mapping
from sqlite3 import Connection
from typing import Any

import orjson

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.fingerprints import combine
from asgi_recorder._store.sqlite.file import DatabaseFile, transaction
from asgi_recorder._store.sqlite.reading import as_list

VERSION = combine(2, -(2**62))
"""Raise the first number when a fingerprint changes. It also differs on a Python that combines hashes otherwise."""

_KEY_BITS = 46
"""SQLite writes that in six bytes. A chance match costs only the reading of one more record."""
_SHARED_EVERY = 8

_TABLES = {
    "links_state": "(version INTEGER NOT NULL, records INTEGER NOT NULL)",
    "links_records": "(seq INTEGER PRIMARY KEY, keys TEXT NOT NULL)",
    "links_keys": "(key INTEGER, seq INTEGER, PRIMARY KEY (key, seq)) WITHOUT ROWID",
}
_TRIGGERS = (
    """CREATE TRIGGER links_added AFTER INSERT ON links_records BEGIN
    INSERT OR IGNORE INTO links_keys SELECT value, new.seq FROM json_each(new.keys);
    UPDATE links_state SET records = records + 1;
END""",
    """CREATE TRIGGER links_removed AFTER DELETE ON links_records BEGIN
    DELETE FROM links_keys WHERE seq = old.seq AND key IN (SELECT value FROM json_each(old.keys));
    UPDATE links_state SET records = records - 1;
END""",
)
_FOLLOWS_RECORDS = """CREATE TRIGGER IF NOT EXISTS links_record_deleted AFTER DELETE ON records BEGIN
    DELETE FROM links_records WHERE seq = old.seq;
END"""

Change = Callable[[Connection], object]


def held_key(key: int) -> int:
    """Under which the records are that have this fingerprint."""
    return key % (1 << _KEY_BITS)


def sought_key(key: int) -> int:
    """Under which the records are that look for it."""
    return -1 - held_key(key)


def shared_contexts(digest: Digest) -> list[int]:
    """Of every eighth reply of its history, counted from the start, and latest first.

    An exchange that continues it has the first of these too, even where those between them have been deleted.
    """
    prompt = digest.prompt
    return [
        context
        for depth, context in prompt.said_contexts().items()
        if (prompt.group_count - 1 - depth) // 2 % _SHARED_EVERY == 0
    ]


class KeysInFile:
    """Its methods raise `Unavailable`."""

    def __init__(self, file: DatabaseFile, write: Callable[[Change], None]) -> None:
        self._file, self._write = file, write

    def count(self) -> int | None:
        """Of the records that it has. `None` if there are no tables of this version."""
        if not self._value("SELECT count(*) FROM sqlite_master WHERE name = 'links_state'"):
            return None
        count: int | None = self._value("SELECT max(records) FROM links_state WHERE version = ?", VERSION)
        return count

    def create(self) -> None:
        def create(db: Connection) -> None:
            _create(db)
            db.execute(_FOLLOWS_RECORDS)

        self._write(create)

    def add(self, keys: Mapping[int, Collection[int]]) -> None:
        """By the records' numbers. One that has been deleted meanwhile is left out."""
        self._write(lambda db: _add(db, keys, "EXISTS (SELECT 1 FROM records WHERE seq = CAST(one.key AS INTEGER))"))

    def numbers(self, low: int, high: int) -> set[int]:
        found = self._value("SELECT json_group_array(seq) FROM links_records WHERE seq BETWEEN ? AND ?", low, high)
        return set(orjson.loads(found))

    def find(self, keys: Collection[int], first_seq: int, limit: int) -> dict[int, list[int]]:
        """For each key, the lowest numbers under it."""
        found = self._value(
            """SELECT json_group_array(json_array(wanted.value, json((SELECT json_group_array(seq) FROM (
                SELECT seq FROM links_keys WHERE key = wanted.value AND seq >= ? ORDER BY seq LIMIT ?)))))
            FROM json_each(?) AS wanted""",
            first_seq,
            limit,
            as_list(keys),
        )
        return dict(orjson.loads(found))

    def _value(self, query: str, *parameters: Any) -> Any:
        with self._file.connection() as db:
            return db.execute(query, parameters).fetchone()[0]


class TemporaryKeys(KeysInFile):
    """SQLite keeps a few megabytes of it in memory, and the rest in a file that has no name."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        _create(self._db)

    def __del__(self) -> None:
        self._db.close()

    def add(self, keys: Mapping[int, Collection[int]]) -> None:
        with transaction(self._db):
            _add(self._db, keys, "true")

    def remove_below(self, seq: int) -> None:
        self._db.execute("DELETE FROM links_records WHERE seq < ?", [seq])

    def _value(self, query: str, *parameters: Any) -> Any:
        return self._db.execute(query, parameters).fetchone()[0]


def _create(db: Connection) -> None:
    """Another worker may have just done it."""
    has_state = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'links_state'").fetchone()
    if has_state and db.execute("SELECT 1 FROM links_state WHERE version = ?", [VERSION]).fetchone():
        return
    for name, columns in _TABLES.items():
        db.execute(f"DROP TABLE IF EXISTS {name}")
        db.execute(f"CREATE TABLE {name} {columns}")
    for trigger in _TRIGGERS:
        db.execute(trigger)
    db.execute("INSERT INTO links_state VALUES (?, 0)", [VERSION])


def _add(db: Connection, keys: Mapping[int, Collection[int]], condition: str) -> None:
    rows = orjson.dumps({str(seq): list(own) for seq, own in keys.items()}).decode()
    db.execute(
        f"INSERT OR IGNORE INTO links_records SELECT one.key, one.value FROM json_each(?) AS one WHERE {condition}",
        [rows],
    )
