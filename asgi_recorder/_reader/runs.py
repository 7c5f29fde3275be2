"""The list of runs, and one run with its steps."""

import math
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import replace
from typing import NamedTuple

from asgi_recorder._apis.turns import Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.runs import Losses, Member, RunTotals, served_id
from asgi_recorder._conversations.steps import Step, steps_among
from asgi_recorder._conversations.timeline import Timeline, time_of
from asgi_recorder._conversations.views import Counted, Json, Totals
from asgi_recorder._reader.query import Query
from asgi_recorder._reader.run_records import Call, RunRecords, call_filter, request_filter
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored

_RUNS_AT_ONCE = 50
_IDS_AT_ONCE = 500
_CONVERSATION_KEYS = ("title", "count", "tokens", "cost", "unpriced", "uncounted")


class Run(NamedTuple):
    json: Json
    conversations: dict[str, list[Step]]
    """Its stored exchanges. One that continues an exchange outside the run is a first one."""
    ids: list[str]
    """Of all its exchanges, oldest first."""


class Place(NamedTuple):
    """Where a run stands in the list."""

    started_at: float
    id: str


class Runs:
    """For one question. Call `update` first."""

    def __init__(self, query: Query, is_confined: bool) -> None:
        self._query, self._store, self._records = query, query.store, RunRecords(query, is_confined)
        self._is_confined, self._now = is_confined, 0.0

    async def update(self) -> None:
        await self._records.update()
        self._now = time.time()

    async def find(self, id: str) -> str | None:
        """The run that has this id, or has an exchange or a request with it that the caller may see."""
        records, linked = self._records, self._query.linked
        found = next((one.run for one in records.running if id in (one.run, one.stored.id, one.stored.cause_id)), None)
        for name in ("run_id", "id", "cause"):
            if seqs := await self._seqs(Filter({name: {id}}), limit=None if linked.is_indexing else 1):
                await linked.link_near(seqs)
                found = min(await records.runs_of(seqs[-1:], is_for_list=False), default=found)
                break
        if not (found and self._is_confined):
            return found
        async for call in self._shown_calls({found: self._totals(found)}, await records.members([found])):
            if id in (found, call.stored.id, call.stored.cause_id, call.fields.get("run_id")):
                return found
        return None

    async def place_of(self, id: str) -> Place | None:
        return next(iter(await self._places([id])), None)

    async def listed(self, limit: int | None, before: Place | None) -> AsyncIterator[Json]:
        """Oldest first."""
        ids = [place.id for place in await self._newest(limit, before)]
        for start in range(0, len(ids), _RUNS_AT_ONCE):
            some = {id: self._totals(id) for id in ids[start : start + _RUNS_AT_ONCE]}
            async for call in self._shown_calls(some, await self._records.members(some)):
                some[call.run].add(call.member, call.stored, call.fields)
            for totals in some.values():
                if result := totals.result():
                    yield result

    async def run(self, id: str) -> Run | None:
        """`None` if nothing in it matches the filter."""
        records, linked = self._records, self._query.linked
        if linked.is_indexing:
            await linked.link_near(await self._seqs(Filter({"run_id": {id}})))
        members = await records.members([id])
        steps = {step.id: step for step in await linked.steps_of([member.seq for member in members.get(id, ())])}
        totals, calls, is_match = self._totals(id), list[Call](), records.filter.keeps_all
        async for call in self._shown_calls({id: totals}, members, with_bodies=bool(records.filter.texts)):
            is_match = is_match or records.matches(call)
            calls.append(call._replace(stored=call.stored.as_summary()))
        if not (is_match and calls):
            return None
        return await self._with_steps(totals, calls, steps)

    def _totals(self, id: str) -> RunTotals:
        state = self._store.state
        return RunTotals(id, self._now, Losses(state.last_seq > state.records, state.holes > 0))

    async def _shown_calls(
        self, runs: dict[str, RunTotals], members: dict[str, list[Member]], with_bodies: bool = False
    ) -> AsyncIterator[Call]:
        """It gives their requests to the totals. A call that was counted where it was served counts here too."""
        records, seen = self._records, set[tuple[str, str]]()

        async def all_calls() -> AsyncIterator[Call]:
            async for call in records.calls(members, with_bodies):
                yield call
            for call in await records.running_calls(runs):
                yield call

        async for call in all_calls():
            totals, cause, request = runs[call.run], call.stored.cause_id, call.request
            if not records.is_shown(call):
                totals.is_partial = True
                continue
            if cause and (call.run, cause) not in seen:
                seen.add((call.run, cause))
                if request is None:
                    totals.add_unknown_request(call.fields["cause"])
                elif records.shows_request(request):
                    totals.add_request(*request)
                else:
                    totals.is_partial = True
            if (
                (served := served_id(call.fields))
                and served != call.stored.id
                and not await self._is_in(call.run, served)
            ):
                call.fields.update({key: value for key, value in call.fields["same_call"].items() if key != "id"})
            yield call

    async def _is_in(self, run: str, id: str) -> bool:
        stored = await self._store.get(id, with_bodies=False)
        return stored is not None and stored.fields().get("run_id") == run

    async def _with_steps(self, totals: RunTotals, calls: list[Call], steps: dict[str, Step]) -> Run:
        timeline, conversations = Timeline(self._now), dict[str, list[Call]]()
        renamed: dict[str, str] = {}
        calls.sort(key=lambda call: call.stored.started_at)
        ids = {call.stored.id: None for call in calls}
        # A gateway's request, and the served side of a call, stand for calls that are steps already.
        no_steps = {id for call in calls for id in (call.stored.cause_id, served_id(call.fields))}
        for call in calls:
            step, turns = await self._new_turns(call, steps.get(call.stored.id), ids)
            if not call.member.seq:
                member = call.member._replace(
                    conversation=await self._records.conversation_of(step), asks=step.digest.asks
                )
                call = call._replace(member=member)
            tried = totals.add(call.member, call.stored, call.fields)
            conversation = call.member.conversation if step.digest.is_listed or step.previous_id else None
            if conversation and conversation not in ids and not self._records.filter.keeps_all:
                conversation = renamed.setdefault(conversation, call.stored.id)  # the filter may hide its first
            if call.stored.id not in no_steps:
                timeline.add(call.stored, call.fields, conversation, step, turns, tried)
                if conversation:
                    conversations.setdefault(conversation, []).append(call)
        found, ordered = totals.result(), timeline.steps()
        by_key = {step["key"]: step for step in ordered}
        requests = {call.request.stored.id: call.request.stored for call in calls if call.request}
        found |= {
            "time": time_of(ordered, found["started_at"], found["ended_at"]),
            "requests": [one | _texts_of(requests.get(id)) for id, one in totals.requests.items()],
            "conversations": [_conversation(id, own, by_key[own[0].stored.id]) for id, own in conversations.items()],
            "steps": ordered,
        }
        found["requests"].sort(key=lambda one: one["started_at"] or 0)
        own_steps = {
            id: steps_among((steps[call.stored.id] for call in own if call.stored.id in steps), ids)
            for id, own in conversations.items()
        }
        return Run(found, {id: own for id, own in own_steps.items() if own}, list(ids))

    async def _new_turns(self, call: Call, step: Step | None, ids: Collection[str]) -> tuple[Step, list[Turn]]:
        query, id = self._query, call.stored.id
        step = step or await self._records.step_in_flight(id) or Step(0, id, Digest(call.stored.started_at))
        if step.previous_id and step.previous_id not in ids and not query.filter.keeps_all:
            (step,) = steps_among([step], [id])  # it must not show what the filter hides
        if (stored := await query.view(id, lambda stored: stored)) is None:
            return step, []
        exchange = await query.linked.exchange(step, stored)
        return step, await query.worker.run(exchange.turns, is_heavy=exchange.is_heavy)

    async def _newest(self, limit: int | None, before: Place | None) -> list[Place]:
        """It looks at ever more of the newest matches, until no other can be in a run that began later."""
        records, count = self._records, limit and 4 * limit
        places, known = list[Place](), set[str]()
        running = {call.run for call in await records.running_calls() if records.matches(call)}
        while True:
            ids, horizon = await self._matching(count, before)
            new, known = list((ids | running) - known), known | ids | running
            for start in range(0, len(new), _IDS_AT_ONCE):
                places += [
                    one for one in await self._places(new[start : start + _IDS_AT_ONCE]) if not before or one < before
                ]
            places = sorted(places)[-(limit or 0) :]
            if not count or horizon == -math.inf or (len(places) == limit and places[0].started_at > horizon):
                return places
            count *= 4

    async def _matching(self, count: int | None, before: Place | None) -> tuple[set[str], float]:
        """The runs of the newest exchanges and requests that match, and the time from which none is left out."""
        records, filter = self._records, self._records.filter
        of_requests = request_filter(filter)
        if before and filter.keeps_all:  # each run that began earlier has an exchange or a request that did
            filter = of_requests = Filter(until=before.started_at)
        selection = await self._store.select(filter, [], count)
        found, horizon = set[str](), selection.lowest[0] if selection.count == count else -math.inf
        async for page in selection.pages():
            found |= await records.runs_of([row.key for row in page if isinstance(row.key, int)], is_for_list=True)
        if of_requests:
            rows = await self._store.find_requests(of_requests, count)
            horizon = max(horizon, rows[-1].started_at) if len(rows) == count else horizon
            ids = [row.id for row in rows] + [one.id for one in records.live_requests() if of_requests.matches(one)]
            rest = call_filter(filter)
            for start in range(0, len(ids), _IDS_AT_ONCE):
                causes = set(ids[start : start + _IDS_AT_ONCE])
                seqs = await self._seqs(
                    replace(rest, exact=rest.exact | {"cause": causes & rest.exact.get("cause", causes)})
                )
                found |= await records.runs_of(seqs, is_for_list=True)
        return found, horizon

    async def _places(self, ids: list[str]) -> list[Place]:
        records, starts = self._records, dict[str, float]()
        calls = [call async for call in records.calls(await records.members(ids, only_first=True))]
        for call in calls + await records.running_calls(ids):
            start = min(call.stored.started_at, call.request.stored.started_at if call.request else math.inf)
            starts[call.run] = min(start, starts.get(call.run, math.inf))
        return [Place(start, id) for id, start in starts.items()]

    async def _seqs(self, filter: Filter, limit: int | None = None) -> list[int]:
        selection = await self._store.select(filter, [], limit)
        return [row.key async for page in selection.pages() for row in page if isinstance(row.key, int)]


def _texts_of(request: Stored | None) -> Json:
    if request is None:
        return {"error": None, "annotations": {}}
    error = request.error.decode(errors="replace") if request.error else None
    return {"error": error, "annotations": jsonlib.loads_object(request.annotations, keeps_digits=True)}


def _conversation(id: str, calls: list[Call], first: Json) -> Json:
    totals = Totals()
    for call in calls:
        totals.add(call.stored, Counted(0, 0, False), call.fields)
    result = totals.result()
    own = {"role": first["role"], "parent": first["parent"], "exchanges": [call.stored.id for call in calls]}
    return {"id": id, **{key: result[key] for key in _CONVERSATION_KEYS}, **own}
