"""The records of the file that a reader asked for, in memory that does not grow with their number."""

from collections.abc import AsyncIterator, Awaitable, Callable
from operator import attrgetter
from typing import NamedTuple

from asgi_recorder._record.filters import Place
from asgi_recorder._store.base import Row, Selection
from asgi_recorder._store.sqlite.scan import FIRST, WINDOW_RECORDS

_MAX_KEPT_ROWS = 5000

Read = Callable[[Place | None, Place, int], Awaitable[tuple[Place, list[Row]]]]
"""Takes a range's low and high end, and gives its low end and its rows. With no low end, the count sets it."""
ReadIds = Callable[[set[str]], Awaitable[list[Row]]]
"""Gives the rows of those that match."""


class _Page(NamedTuple):
    low: Place
    high: Place
    models: frozenset[str]
    rows: list[Row] | None
    """`None` if they must be found again."""


class FileSelection(Selection):
    def __init__(self, read: Read, read_ids: ReadIds, others: list[Row]) -> None:
        super().__init__([])
        self._read, self._read_ids, self._others = read, read_ids, others
        self._pages: list[_Page] = []
        """Newest first."""

    async def find(self, top: Place, limit: int | None, first_count: int) -> None:
        high, count = top, first_count
        while high > FIRST and self.count != limit:
            low, rows = await self._rows(None, high, count)
            if limit and self.count + len(rows) > limit:
                rows = rows[self.count - limit :]
            if rows:
                self.note_older(rows)
                models = frozenset(row.model for row in rows)
                self._pages.append(_Page(rows[0].place, high, models, rows if self.count <= _MAX_KEPT_ROWS else None))
            high, count = low, WINDOW_RECORDS

    async def pages(self, model: str | None = None) -> AsyncIterator[list[Row]]:
        if not self._pages:
            yield []
        for low, high, models, rows in reversed(self._pages):
            if model is None or model in models:
                rows = rows or (await self._rows(low, high, 0))[1]
                yield [row for row in rows if model is None or row.model == model]

    async def among(self, ids: set[str]) -> set[str]:
        top = self._pages[0].high if self._pages else FIRST
        return ids & {row.id for row in await self._read_ids(ids) + self._others if self.lowest <= row.place < top}

    async def _rows(self, low: Place | None, high: Place, count: int) -> tuple[Place, list[Row]]:
        low, rows = await self._read(low, high, count)
        rows += [row for row in self._others if low <= row.place < high]
        return low, sorted(rows, key=attrgetter("place"))
