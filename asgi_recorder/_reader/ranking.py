"""The largest conversations and runs.

To add up a run exactly, each of its records has to be read. So runs are first given an upper bound from columns, and
are then added up from the highest bound down, until no other can be among the largest.
"""

import math
from collections.abc import AsyncIterator, Callable, Collection

from asgi_recorder._conversations.views import Json
from asgi_recorder._reader.run_records import RunRecords
from asgi_recorder._record.columns import FOR_SORT, Columns
from asgi_recorder._record.filters import check_sorted
from asgi_recorder._record.record import ended_at
from asgi_recorder._store.confined import Store

_BOUNDED_AT_ONCE, _ADDED_AT_ONCE, _RECORDS_AT_ONCE = 500, 50, 4000


def size_of(totals: Json, sort: str) -> float:
    """-1 if it is unknown."""
    if sort == "duration_ms":
        return float(round((totals["ended_at"] - totals["started_at"]) * 1000, 3))
    figures = [totals["cost"]] if sort == "cost" else [totals["tokens"][name] for name in FOR_SORT[sort]]
    return -1 if figures.count(None) == len(figures) else float(sum(filter(None, figures)))


async def largest_of(totals: AsyncIterator[Json], sort: str, limit: int | None) -> list[Json]:
    """Of equal ones, the newest comes first."""
    best: list[Json] = []
    async for one in totals:
        best.append(one)
        check_sorted(min(len(best), limit or len(best)))
        if limit and len(best) > 2 * limit + _ADDED_AT_ONCE:
            best = _ranked(best, sort, limit)
    return _ranked(best, sort, limit)


class RunRanking:
    def __init__(self, records: RunRecords, store: Store, sort: str) -> None:
        self._records, self._store, self._sort = records, store, sort

    async def largest(
        self, ids: Collection[str], limit: int | None, add_up: Callable[[list[str]], AsyncIterator[Json]]
    ) -> list[Json]:
        check_sorted(min(len(ids), limit or len(ids)))
        listed, bounds = list(ids), list[tuple[float, float, str]]()
        for start in range(0, len(listed), _BOUNDED_AT_ONCE):
            bounds += await self._bounds(listed[start : start + _BOUNDED_AT_ONCE])
        bounds.sort()
        best: list[Json] = []
        while bounds and not (len(best) == limit and bounds[-1][:2] < _rank(best[-1], self._sort)):
            some = [bounds.pop()[2] for _ in bounds[: min(limit or _ADDED_AT_ONCE, _ADDED_AT_ONCE)]]
            best = _ranked(best + [one async for one in add_up(some)], self._sort, limit)
        return best

    async def _bounds(self, ids: list[str]) -> list[tuple[float, float, str]]:
        """Each run's, with the latest time at which it can have begun."""
        seqs, unbounded = await self._records.numbers(ids)
        unbounded |= {one.run for one in self._records.running}
        owners = {seq: id for id, own in seqs.items() for seq in own}
        names = ["seq", "started_us", *FOR_SORT[self._sort], *(["cause"] if self._sort == "duration_ms" else [])]
        sums, starts, ends = dict[str, float](), dict[str, float](), dict[str, float]()
        numbers = list(owners)
        for start in range(0, len(numbers), _RECORDS_AT_ONCE):
            columns = await self._store.columns_at(numbers[start : start + _RECORDS_AT_ONCE], names)
            runs = [owners[seq] for seq in columns["seq"]]
            for id, started_at, ended in await self._spans(runs, columns):
                starts[id], ends[id] = min(started_at, starts.get(id, math.inf)), max(ended, ends.get(id, 0))
            for name in FOR_SORT[self._sort]:
                for id, figure in zip(runs, columns[name], strict=True):
                    if figure is not None:
                        sums[id] = sums.get(id, 0) + figure
        if self._sort == "duration_ms":
            sums = {id: (ends[id] - starts[id]) * 1000 + 0.01 for id in starts}
        return [
            (math.inf if id in unbounded else round(sums.get(id, -1), 12), starts.get(id, math.inf), id) for id in ids
        ]

    async def _spans(self, runs: list[str], columns: Columns) -> list[tuple[str, float, float]]:
        """When each record began and ended, and for a sort by time each of their requests."""
        starts = [start / 1e6 for start in columns["started_us"]]
        if self._sort != "duration_ms":
            return list(zip(runs, starts, starts, strict=True))
        ends = [start + (duration or 0) / 1000 for start, duration in zip(starts, columns["duration_ms"], strict=True)]
        spans, causes = list(zip(runs, starts, ends, strict=True)), set(zip(runs, columns["cause"], strict=True))
        requests = await self._records.requests({cause for _, cause in causes if cause})
        for id, cause in causes:
            if request := requests.get(cause):
                fields = request.stored.fields()
                spans.append(
                    (id, fields["started_at"], math.inf if fields["state"] == "in_flight" else ended_at(fields))
                )
        return spans


def _rank(totals: Json, sort: str) -> tuple[float, float]:
    return size_of(totals, sort), totals["started_at"]


def _ranked(totals: list[Json], sort: str, limit: int | None) -> list[Json]:
    return sorted(totals, key=lambda one: (*_rank(one, sort), one["id"]), reverse=True)[:limit]
