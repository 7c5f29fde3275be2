"""The records of files as a backend, so that they can be read in any order. The input may be a pipe, or compressed."""

import pickle
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from asgi_recorder._files.problems import cannot_copy
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import Unread
from asgi_recorder._store.backend import Backend, State
from asgi_recorder._store.media import read_list, write_list
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._wire.stubs import Kept

_SETTINGS = "PRAGMA page_size = 32768; PRAGMA cache_size = -8192; PRAGMA journal_mode = OFF"
"""A cache of 8 MiB."""
_ADD = """
INSERT INTO records VALUES (?1, ?2, ?3, ?4)
ON CONFLICT (id) DO UPDATE SET started_at = ?2, is_in_flight = ?3, data = ?4 WHERE is_in_flight
"""
_ADD_REQUEST = """
INSERT INTO requests VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET is_in_flight = ?2, data = ?3 WHERE is_in_flight
"""


class Spool(Backend):
    """A database with no name, which SQLite moves to `TMPDIR` when it outgrows its cache. It goes at its close."""

    is_read_only = True

    def __init__(self, records: Iterable[Stored], unread: Sequence[Stored]) -> None:
        """Numbers them oldest first. Of two with one id the first is kept, unless that was in flight.

        `unread` may be filled while the records are read.
        """
        self._db = db = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        """After Ctrl-C a thread may still be reading, and to close the connection under it would crash."""
        try:
            db.executescript(_SETTINGS)
            db.execute("CREATE TABLE records (id TEXT UNIQUE, started_at, is_in_flight, data)")
            db.execute("CREATE TABLE requests (id TEXT UNIQUE, is_in_flight, data)")
            db.execute("CREATE TABLE media (id TEXT UNIQUE, list)")
            db.execute("CREATE TABLE contents (digest TEXT UNIQUE, content)")
            for stored in records:
                if stored.media:
                    db.execute("INSERT OR IGNORE INTO media VALUES (?, ?)", (stored.id, write_list(stored.media)))
                    db.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", stored.contents.items())
                    stored = stored.with_media(())
                if request := stored.cause_request:
                    db.execute(_ADD_REQUEST, (request.id, _is_in_flight(request), pickle.dumps(request)))
                    stored.cause_request = None
                db.execute(_ADD, (stored.id, stored.started_at, _is_in_flight(stored), pickle.dumps(stored)))
            db.execute("CREATE TABLE places (seq INTEGER PRIMARY KEY, id TEXT UNIQUE, started_at, row)")
            oldest_first = "SELECT NULL, id, started_at, rowid FROM records ORDER BY started_at, rowid"
            self.count = db.execute(f"INSERT INTO places {oldest_first}").rowcount
            db.commit()
            self._unread = Unread(list({call.id: call for call in unread}.values()))
        except BaseException as error:
            db.close()
            raise (cannot_copy(error) if isinstance(error, sqlite3.Error) else error) from None

    def sync(self) -> State:
        return State("0", last_seq=self.count, records=self.count)

    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        raise TypeError("a spool is read-only")

    def delete(self, ids: Collection[str]) -> None:
        raise TypeError("a spool is read-only")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def numbers(self, after: int, limit: int | None) -> list[int]:
        return list(range(after + 1, self.count + 1)[:limit])

    def places(self, ids: Collection[str]) -> dict[str, Place]:
        found = self._select(f"SELECT id, started_at, seq FROM places WHERE id {IN_LIST}", [as_list(ids)])
        return {id: (started_at, seq) for id, started_at, seq in found}

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        found = self._select("SELECT data FROM places JOIN records ON records.rowid = row WHERE seq = ?", seqs[:1])
        return {seqs[0]: next((pickle.loads(data) for (data,) in found), None)}

    def media(self, seq: int, wanted: Collection[int]) -> list[Kept]:
        def read_contents(digests: list[str]) -> dict[str, bytes]:
            return dict(self._select(f"SELECT * FROM contents WHERE digest {IN_LIST}", [as_list(digests)]))

        found = self._select("SELECT list FROM places JOIN media USING (id) WHERE seq = ?", [seq])
        return read_list(found[0][0], wanted, read_contents) if found else []

    def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        found = self._select(f"SELECT id, data FROM requests WHERE id {IN_LIST}", [as_list(ids)])
        return {id: pickle.loads(data) for id, data in found}

    def all_requests(self) -> Iterator[Stored]:
        return (pickle.loads(data) for (data,) in self._select("SELECT data FROM requests", []))

    def unread(self, filter: Filter) -> Unread:
        return self._unread

    def _select(self, statement: str, parameters: Sequence[Any]) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, parameters).fetchall()


def _is_in_flight(stored: Stored) -> bool:
    return bool(stored.fields()["state"] == "in_flight")
