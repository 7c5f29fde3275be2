"""The list of runs, and one run with its steps."""

import time
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.runs import Losses, Member, RunTotals, served_id
from asgi_recorder._conversations.steps import Step, steps_among
from asgi_recorder._conversations.timeline import Timeline, time_of
from asgi_recorder._conversations.views import Counted, Exchange, Json, Totals
from asgi_recorder._reader.analysis import RunAnalysis
from asgi_recorder._reader.query import Query
from asgi_recorder._reader.ranking import RunRanking
from asgi_recorder._reader.run_order import Place, RunOrder
from asgi_recorder._reader.run_records import Call, RunRecords, numbers_in
from asgi_recorder._record import unread
from asgi_recorder._record.filters import BadParameter, Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._record.tool_calls import is_tool_call
from asgi_recorder._store.confined import ConfinedStore

MAX_EXCHANGES = 10_000
"""Of a run whose steps are asked for, since all of those are held at once."""

_RUNS_AT_ONCE = 50
_CONVERSATION_KEYS = ("title", "count", "tokens", "cost", "unpriced", "uncounted")


class Run(NamedTuple):
    json: Json
    conversations: dict[str, list[Step]]
    """Its stored exchanges. One that continues an exchange outside the run is a first one."""
    ids: list[str]
    """Of all its exchanges, oldest first."""


class Dearest(NamedTuple):
    totals: list[Json]
    is_of_all: bool


class Runs:
    """For one question. Call `update` first."""

    def __init__(self, query: Query, is_confined: bool) -> None:
        self._query, self._store, self._records = query, query.store, RunRecords(query, is_confined)
        self.order = RunOrder(self._records, query.store)
        self._is_confined, self._now = is_confined, 0.0
        self._scope = query.filter if is_confined else Filter(annotations=query.filter.annotations)
        """What a run may show of the exchanges that it continues."""

    async def update(self) -> None:
        await self._records.update()
        self._now = time.time()

    async def find(self, id: str) -> str | None:
        """The run that has this id, or has an exchange or a request with it that the caller may see."""
        records, linked = self._records, self._query.linked
        found = next((one.run for one in records.running if id in (one.run, one.stored.id, one.stored.cause_id)), None)
        for name in ("run_id", "id", "cause"):
            if seqs := await self._records.seqs(Filter({name: {id}}), limit=None if linked.is_indexing else 1):
                await linked.link_near(seqs)
                found = min(await records.runs_of(seqs[-1:], is_for_list=False), default=found)
                break
        if not (found and self._is_confined):
            return found
        async for call in self._shown_calls({found: self._totals(found)}, await records.members([found])):
            if id in (call.stored.id, call.stored.cause_id, call.fields.get("run_id")):
                return found
        return None

    async def listed(self, limit: int | None, before: Place | None) -> AsyncIterator[Json]:
        """Oldest first."""
        async for totals in self._added_up([place.id for place in await self.order.newest(limit, before)]):
            yield totals

    async def largest(self, sort: str, limit: int | None) -> list[Json]:
        ranking = RunRanking(self._records, self._store, sort)
        return await ranking.largest(await self.order.all(), limit, self._added_up)

    async def dearest(self, limit: int, max_records: int) -> Dearest:
        """Where more records match than that, to rank all runs takes too long. Only those of the dearest are ranked."""
        records = await self._store.largest(replace(self._records.filter, sort="cost"), [], max_records)
        if not records.has_more:
            return Dearest(await self.largest("cost", limit), is_of_all=True)
        seqs = [seq async for page in records.pages() for seq in numbers_in(page)]
        ids = await self._records.runs_of(seqs, is_for_list=True)
        ranking = RunRanking(self._records, self._store, "cost")
        return Dearest(await ranking.largest(ids, limit, self._added_up), is_of_all=False)

    async def _added_up(self, ids: list[str]) -> AsyncIterator[Json]:
        for start in range(0, len(ids), _RUNS_AT_ONCE):
            some = {id: self._totals(id) for id in ids[start : start + _RUNS_AT_ONCE]}
            async for call in self._shown_calls(some, await self._records.members(some)):
                some[call.run].add(call.member, call.stored, call.fields)
            left_out = await self._unread_of(some)
            for id, totals in some.items():
                if result := totals.result():
                    yield result | left_out.get(id, {})

    async def run(self, id: str) -> Run | None:
        """`None` if nothing in it matches the filter."""
        records, linked = self._records, self._query.linked
        if linked.is_indexing:
            await linked.link_near(await self._records.seqs(Filter({"run_id": {id}})))
        members = await records.members([id])
        if (count := len(members.get(id, ()))) > MAX_EXCHANGES:
            advice = f"Over {MAX_EXCHANGES:,}, use the list of runs and the filter run_id"
            raise BadParameter("id", f"names a run of {count:,} exchanges. {advice}")
        steps = {step.id: step for step in await linked.steps_of([member.seq for member in members.get(id, ())])}
        totals, calls, is_match = self._totals(id), list[Call](), records.filter.keeps_all
        async for call in self._shown_calls({id: totals}, members, with_bodies=bool(records.filter.texts)):
            is_match = is_match or records.matches(call)
            calls.append(call._replace(stored=call.stored.as_summary()))
        if not (is_match and calls):
            return None
        run = await self._with_steps(totals, calls, steps)
        run.json.update((await self._unread_of([id])).get(id, {}))
        return run

    async def _unread_of(self, ids: Collection[str]) -> dict[str, Json]:
        """What each run's totals gain, if it has calls that no dialect reads."""
        by_run: dict[str, list[Stored]] = {}
        for call in (await self._store.unread(Filter({"run_id": set(ids)}, self._scope.annotations))).calls:
            by_run.setdefault(call.fields()["run_id"], []).append(call)
        return {id: unread.counted(calls, is_partial=False) for id, calls in by_run.items()}

    def _totals(self, id: str) -> RunTotals:
        state = self._store.state
        return RunTotals(id, self._now, Losses(state.last_seq > state.records, state.holes > 0))

    async def _shown_calls(
        self, runs: dict[str, RunTotals], members: dict[str, list[Member]], with_bodies: bool = False
    ) -> AsyncIterator[Call]:
        """It gives their requests to the totals. A call that was counted where it was served counts here too."""
        records, seen, named = self._records, set[tuple[str, str]](), dict[str, RunTotals]()

        async def all_calls() -> AsyncIterator[Call]:
            async for call in records.calls(members, with_bodies):
                yield call
            for call in await records.running_calls(runs):
                yield call

        async for call in all_calls():
            totals, cause, request = runs[call.run], call.stored.cause_id, call.request
            if not records.is_shown(call):
                totals.has_hidden = True
                continue
            if cause and (call.run, cause) not in seen:
                seen.add((call.run, cause))
                if request is None:
                    totals.add_unknown_request(call.fields["cause"])
                elif records.shows_request(request):
                    totals.add_request(*request)
                else:
                    totals.has_hidden = True
            if (
                (served := served_id(call.fields))
                and served != call.stored.id
                and not await self._is_in(call.run, served)
            ):
                call.fields.update(
                    {key: call.fields["same_call"].get(key) for key in ("tokens", "cost", "cost_missing")}
                )
            if isinstance(run_id := call.fields.get("run_id"), str):
                named[run_id] = totals
            yield call
        if named and isinstance(self._store, ConfinedStore):
            for run_id in await self._store.runs_with_gaps(set(named)):
                named[run_id].has_hidden = True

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
        sent_ids = {served: _sent_id(call) for call in calls if (served := served_id(call.fields))}
        twins, analysis = dict(_twins(calls, sent_ids)), RunAnalysis(self._query, self._scope)
        async for call, step, exchange in self._with_bodies(calls, steps | dict(_first_tries(calls, steps))):
            step = step._replace(previous_id=sent_ids.get(step.previous_id or "", step.previous_id))
            is_step, twin = call.stored.id not in no_steps, twins.get(call.stored.id)
            if is_tool_call(call.fields):
                turns = await self._query.worker.run(exchange.turns, is_heavy=exchange.is_heavy) if exchange else []
                totals.add(call.member, call.stored, call.fields)
                if is_step:
                    timeline.add_tool_call(call.stored, call.fields, turns)
                continue
            turns = await analysis.add(exchange, step, call.fields, is_step, twin) if exchange else []
            if not call.member.seq:
                member = call.member._replace(
                    conversation=await self._records.conversation_of(step), asks=step.digest.asks
                )
                call = call._replace(member=member)
            tried = totals.add(call.member, call.stored, call.fields)
            conversation = call.member.conversation if step.digest.is_listed or step.previous_id else None
            if conversation and conversation not in ids and not self._records.filter.keeps_all:
                conversation = renamed.setdefault(conversation, call.stored.id)  # the filter may hide its first
            if is_step:
                timeline.add(call.stored, call.fields, conversation, step, turns, tried)
                if conversation:
                    conversations.setdefault(conversation, []).append(call)
        found, ordered = totals.result(), timeline.steps()
        by_key = {step["key"]: step for step in ordered}
        requests = {call.request.stored.id: call.request.stored for call in calls if call.request}
        found |= {
            "time": time_of(ordered, found["started_at"], found["ended_at"]),
            "requests": [one | _texts_of(requests.get(id)) for id, one in totals.requests.items()],
            "conversations": [_conversation(id, own, by_key) for id, own in conversations.items()],
            "steps": ordered,
            **analysis.result(ordered, {twin["id"]: id for id, twin in twins.items()}, found["partial"]),
        }
        found["requests"].sort(key=lambda one: one["started_at"] or 0)
        own_steps = {
            id: steps_among((steps[call.stored.id] for call in own if call.stored.id in steps), ids)
            for id, own in conversations.items()
        }
        return Run(found, {id: own for id, own in own_steps.items() if own}, list(ids))

    async def _with_bodies(
        self, calls: list[Call], steps: dict[str, Step]
    ) -> AsyncIterator[tuple[Call, Step, Exchange | None]]:
        """One that has just gone has none."""
        query, ids = self._query, {call.stored.id for call in calls}
        pages = self._store.pages([call.member.seq for call in calls if call.member.seq], with_bodies=True)
        page, last_page = dict[str, Stored](), dict[str, Stored]()
        for call in calls:
            id = call.stored.id
            if call.member.seq and id not in page and id not in last_page:
                page, last_page = {stored.id: stored for stored in (await anext(pages, {})).values()}, page
            step = (
                steps.get(id) or await self._records.step_in_flight(id) or Step(0, id, Digest(call.stored.started_at))
            )
            outside = None if step.previous_id in ids or self._scope.keeps_all else step.previous_id
            if outside and not await query.view(outside, self._scope.matches):
                (step,) = steps_among([step], [id])  # it must not show what the filter hides
            if (stored := page.get(id) or await query.view(id, lambda stored: stored)) is None:
                yield call, step, None
                continue
            previous = page.get(step.previous_id or "") or last_page.get(step.previous_id or "")
            exchange = await query.linked.exchange(step, stored, previous)
            await query.pace.yield_if_due()
            yield call, step, exchange


def _first_tries(calls: list[Call], steps: dict[str, Step]) -> Iterator[tuple[str, Step]]:
    """A gateway's call has the history of the request that caused it, and is no retry of that."""
    for call in calls:
        own, cause = steps.get(call.stored.id), steps.get(call.stored.cause_id or "")
        if own and cause and own.previous_id and not cause.is_retry:
            yield own.id, own._replace(is_retry=False)


def _twins(calls: list[Call], sent_ids: dict[str, str]) -> Iterator[tuple[str, Json]]:
    """By the id of a call that was sent: the fields of the served side of it, or of the gateway's request."""
    fields = {call.stored.id: call.fields for call in calls}
    pairs = [(call.stored.cause_id, call.stored.id) for call in calls] + list(sent_ids.items())
    return ((sent, fields[other]) for other, sent in pairs if other and other in fields)


def _sent_id(call: Call) -> str:
    """Of the second record of a call that was both sent and served."""
    return call.stored.id if served_id(call.fields) != call.stored.id else str(call.fields["same_call"]["id"])


def _texts_of(request: Stored | None) -> Json:
    if request is None:
        return {"error": None, "annotations": {}}
    error = request.error.decode(errors="replace") if request.error else None
    return {"error": error, "annotations": jsonlib.loads_object(request.annotations, keeps_digits=True)}


def _conversation(id: str, calls: list[Call], by_key: Json) -> Json:
    """One that goes on from a compaction has the role of what follows that."""
    steps = [by_key[call.stored.id] for call in calls]
    first = next((step for step in steps if step["role"] != "compaction"), steps[0])
    totals = Totals()
    for call in calls:
        totals.add(call.stored, Counted(0, 0, False), call.fields)
    result = totals.result()
    own = {"role": first["role"], "parent": first["parent"], "exchanges": [call.stored.id for call in calls]}
    return {"id": id, **{key: result[key] for key in _CONVERSATION_KEYS}, **own}
