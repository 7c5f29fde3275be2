"""The conversations that a list has found, in memory that does not grow with their number. Every call blocks."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import orjson

from asgi_recorder._conversations.views import Json
from asgi_recorder._record.filters import Place
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.scan import FIRST
from asgi_recorder._store.sqlite.writing import insert_rows

_MAX_HELD_TOTALS = 1000


class Page(NamedTuple):
    totals: dict[int, Json | None]
    """Oldest first. `None` if they must be worked out again."""
    next: Place | None


class Found:
    """Each goes by the number of its first exchange. SQLite puts many in a file with no name, which gets no text."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.execute("CREATE TABLE found (seq INTEGER PRIMARY KEY, started_at REAL)")
        self._db.execute("CREATE INDEX by_time ON found (started_at)")
        self._totals: dict[int, Json] = {}
        self._count = 0

    def __del__(self) -> None:
        self._db.close()

    def among(self, seqs: Iterable[int]) -> set[int]:
        found = self._db.execute(f"SELECT json_group_array(seq) FROM found WHERE seq {IN_LIST}", [as_list(seqs)])
        return set(orjson.loads(found.fetchone()[0]))

    def add(self, new: dict[int, Json]) -> None:
        known = self.among(new)  # one whose first exchange is deleted meanwhile may come twice
        new = {seq: totals for seq, totals in new.items() if seq not in known}
        insert_rows(self._db, "found", [(seq, totals["started_at"]) for seq, totals in new.items()])
        if self._count < _MAX_HELD_TOTALS:
            self._totals |= new
        self._count += len(new)

    def start_of_newest(self, count: int | None) -> Place:
        """`FIRST` if it has fewer."""
        if not count or self._count < count:
            return FIRST
        newest = "SELECT started_at, seq FROM found ORDER BY started_at DESC, seq DESC LIMIT 1 OFFSET ?"
        place: Place = self._db.execute(newest, [count - 1]).fetchone()
        return place

    def page(self, start: Place, count: int) -> Page:
        later = "SELECT started_at, seq FROM found WHERE (started_at, seq) >= (?, ?) ORDER BY started_at, seq LIMIT ?"
        (seqs,) = self._db.execute(f"SELECT json_group_array(seq) FROM ({later})", [*start, count]).fetchone()
        following = self._db.execute(f"{later} OFFSET ?", [*start, 1, count]).fetchone()
        return Page({seq: self._totals.get(seq) for seq in orjson.loads(seqs)}, following)
