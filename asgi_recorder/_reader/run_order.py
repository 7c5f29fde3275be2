"""Which runs match, and in what order they began. A page of the newest costs the same in a store of any size.

A run begins no later than anything in it. So once every match since some time has been looked at, every matching run
that began after that time is known.
"""

import math
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

from asgi_recorder._conversations.runs import Member
from asgi_recorder._reader.run_records import RunRecords, call_filter, numbers_in, request_filter
from asgi_recorder._record.filters import Filter
from asgi_recorder._store.confined import Store

_IDS_AT_ONCE = 500
_CALLS_IN_A_RUN = 4
"""A first guess."""


class Place(NamedTuple):
    """Where a run stands in the list."""

    started_at: float
    id: str


class RunOrder:
    def __init__(self, records: RunRecords, store: Store) -> None:
        self._records, self._store = records, store

    async def place_of(self, id: str) -> Place | None:
        return next(iter(await self._places({id: []} | await self._records.members([id], only_first=True))), None)

    async def newest(self, limit: int | None, before: Place | None) -> list[Place]:
        """It looks at ever older matches, until no other can be in a run that began later than those it has."""
        records, places, seen = self._records, list[Place](), set[str]()
        running = {call.run for call in await records.running_calls() if records.matches(call)}
        unplaced: list[tuple[float, str, list[Member]]] = []
        """Each with the latest time at which it can have begun. To place a run takes reading its first call."""
        async for ids, horizon in self._matching(limit, before):
            new, seen = (ids | running) - seen, seen | ids | running
            firsts = await records.members(new, only_first=True)
            unplaced += [
                (firsts[id][0].started_us / 1e6 if id in firsts else math.inf, id, firsts.get(id, [])) for id in new
            ]
            unplaced.sort()
            while unplaced and unplaced[-1][0] >= max(horizon, _lowest(places, limit)):
                some = [unplaced.pop() for _ in unplaced[: min(limit or _IDS_AT_ONCE, _IDS_AT_ONCE)]]
                found = await self._places({id: first for _, id, first in some})
                places += [one for one in found if not before or one < before]
                places = sorted(places)[-limit:] if limit else places
            if _lowest(places, limit) > horizon:
                break
        return sorted(places)

    async def all(self) -> set[str]:
        """Those that match, in no order."""
        records, filter = self._records, self._records.filter
        found = {call.run for call in await records.running_calls() if records.matches(call)}
        async for columns in self._store.columns(await self._narrowed(filter), ["seq", "run_id"]):
            # One record of each named run is enough to find it.
            seqs = {run_id or seq: seq for seq, run_id in zip(columns["seq"], columns["run_id"], strict=True)}
            found |= await records.runs_of(list(seqs.values()), is_for_list=True)
        if of_requests := request_filter(filter):
            ids = [row.id for row in await self._store.find_requests(of_requests, None)]
            ids += [one.id for one in records.live_requests() if of_requests.matches(one)]
            found |= await self._runs_of_requests([id for id in ids if id not in found])
        return found

    async def _matching(self, limit: int | None, before: Place | None) -> AsyncIterator[tuple[set[str], float]]:
        """The runs of the exchanges and requests that match, newest first, with the time from which none is missing."""
        records, filter = self._records, self._records.filter
        of_requests = request_filter(filter)
        if before and filter.keeps_all:  # each run that began earlier has an exchange or a request that did
            filter = of_requests = Filter(until=before.started_at)
        filter = await self._narrowed(filter)
        live = [one.id for one in records.live_requests() if of_requests and of_requests.matches(one)]
        requests_from, calls_from = math.inf if of_requests else -math.inf, math.inf
        count = limit and limit + 1
        while (horizon := max(calls_from, requests_from)) > -math.inf:
            found = set[str]()
            if calls_from == horizon:
                selection = await self._store.select(filter, [], count and _CALLS_IN_A_RUN * count)
                async for page in selection.pages():
                    found |= await records.runs_of(numbers_in(page), is_for_list=True)
                has_more = count and selection.count == _CALLS_IN_A_RUN * count
                filter = replace(filter, before_place=selection.lowest)
                calls_from = selection.lowest[0] if has_more else -math.inf
            if of_requests and requests_from == horizon:
                rows = await self._store.find_requests(
                    replace(of_requests, until=min(of_requests.until, horizon)), count
                )
                found |= await self._runs_of_requests([row.id for row in rows] + live)
                requests_from, live = rows[-1].started_at if len(rows) == count else -math.inf, []
            yield found, max(calls_from, requests_from)
            count = count and 2 * count

    async def _narrowed(self, filter: Filter) -> Filter:
        """No backend has an index of correlation ids, but the table of links has."""
        wanted = filter.exact.get("correlation_id")
        ids = await self._records.ask(lambda links: links.runs.correlated(wanted), None) if wanted else None
        return (
            filter if ids is None else replace(filter, exact=filter.exact | {"id": ids & filter.exact.get("id", ids)})
        )

    async def _runs_of_requests(self, ids: list[str]) -> set[str]:
        """Those in which one of their calls matches the rest of the filter."""
        rest, found = call_filter(self._records.filter), set[str]()
        for start in range(0, len(ids), _IDS_AT_ONCE):
            causes = set(ids[start : start + _IDS_AT_ONCE])
            causes &= rest.exact.get("cause", causes)
            seqs = await self._records.seqs(replace(rest, exact=rest.exact | {"cause": causes}))
            found |= await self._records.runs_of(seqs, is_for_list=True)
        return found

    async def _places(self, firsts: dict[str, list[Member]]) -> list[Place]:
        """A run begins with its first call, or with that one's request."""
        records, starts = self._records, dict[str, float]()
        for call in [call async for call in records.calls(firsts)] + await records.running_calls(firsts):
            start = min(call.stored.started_at, call.request.stored.started_at if call.request else math.inf)
            starts[call.run] = min(start, starts.get(call.run, math.inf))
        return [Place(start, id) for id, start in starts.items()]


def _lowest(places: list[Place], limit: int | None) -> float:
    """The start of the oldest of a full page."""
    return places[0].started_at if len(places) == limit else -math.inf
