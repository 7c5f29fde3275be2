"""The records that a reader asked for, oldest first, in memory that does not grow with their number."""

from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from asgi_recorder._record.filters import FIRST, LAST, Filter, Place
from asgi_recorder._store.backend import Row

_MAX_KEPT_ROWS = 5000

Select = Callable[[Filter, Place, Place], AsyncIterator[tuple[Place, list[Row]]]]
"""A backend's `select`, of one state."""


class _Page(NamedTuple):
    low: Place
    high: Place
    models: frozenset[str]
    rows: list[Row] | None
    """`None` if they must be found again."""


class Selection:
    """A record that goes meanwhile may be left out of `pages`."""

    def __init__(self, select: Select, filter: Filter, others: list[Row]) -> None:
        """`others` match too, and are not the backend's."""
        self._select, self._filter, self._others = select, filter, others
        self._pages: list[_Page] = []
        """Newest first."""
        self.count, self.lowest = 0, LAST
        self.configs: dict[str, bytes | None] = {}
        """The latest of each model, in the order in which the models first come."""

    async def find(self) -> None:
        limit, high = self._filter.limit, self._filter.before_place
        async for low, rows in self._ranges(self._filter, FIRST, high):
            if rows := rows[-(limit - self.count) :] if limit else rows:
                self._add_older(rows, high)
            if self.count == limit:
                return
            high = low

    async def pages(self, model: str | None = None) -> AsyncIterator[list[Row]]:
        """At least one."""
        if not self._pages:
            yield []
        for low, high, models, rows in reversed(self._pages):
            if model is None or model in models:
                rows = rows or await self._rows(replace(self._filter, limit=None), low, high)
                yield [row for row in rows if model is None or row.model == model]

    async def among(self, ids: set[str]) -> set[str]:
        """Those of the ids that it has."""
        exact = self._filter.exact
        named = replace(self._filter, exact=exact | {"id": ids & exact.get("id", ids)}, limit=None)
        return ids & {row.id for row in await self._rows(named, self.lowest, self._filter.before_place)}

    def _add_older(self, rows: list[Row], high: Place) -> None:
        configs: dict[str, bytes | None] = {}
        for row in rows:
            configs[row.model] = row.config or configs.get(row.model)
        self.configs = configs | {model: config or configs.get(model) for model, config in self.configs.items()}
        is_kept = self.count < _MAX_KEPT_ROWS
        self.count, self.lowest = self.count + len(rows), rows[0].place
        self._pages.append(_Page(self.lowest, high, frozenset(configs), rows if is_kept else None))

    async def _rows(self, filter: Filter, low: Place, high: Place) -> list[Row]:
        ranges = [rows async for _, rows in self._ranges(filter, low, high)]
        return [row for rows in reversed(ranges) for row in rows]

    async def _ranges(self, filter: Filter, low: Place, high: Place) -> AsyncIterator[tuple[Place, list[Row]]]:
        async for start, rows in self._select(filter, low, high):
            yield start, self._with_others(rows, start, high)
            high = start
        if high > low:  # the backend failed on the way
            yield low, self._with_others([], low, high)

    def _with_others(self, rows: list[Row], low: Place, high: Place) -> list[Row]:
        others = [row for row in self._others if low <= row.place < high]
        return sorted(rows + others, key=attrgetter("place")) if others else rows


class Ranking:
    """As `Selection`, of records in the order of a `sort`."""

    def __init__(self, rows: list[Row], has_more: bool) -> None:
        self._rows, self.count, self.has_more = rows, len(rows), has_more
        self.configs: dict[str, bytes | None] = {}
        for row in rows:
            self.configs[row.model] = self.configs.get(row.model) or row.config

    async def pages(self, model: str | None = None) -> AsyncIterator[list[Row]]:
        yield [row for row in self._rows if model is None or row.model == model]

    async def among(self, ids: set[str]) -> set[str]:
        return ids & {row.id for row in self._rows}
