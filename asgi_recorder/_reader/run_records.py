"""Finds the exchanges and requests of runs, stored or in flight, and leaves out those that a caller may not see."""

from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.runs import Member
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Json
from asgi_recorder._reader.query import Query
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._store.backend import Row

if TYPE_CHECKING:
    from asgi_recorder._store.links.table import Links

T = TypeVar("T")

REQUEST_FILTERS = ("correlation_id", "state")
"""With annotations and times, those that look at a request too."""


class Request(NamedTuple):
    stored: Stored
    is_live: bool
    is_exchange: bool


class Call(NamedTuple):
    run: str
    member: Member
    stored: Stored
    fields: Json
    request: Request | None
    """Its cause, if that is known."""


class Running(NamedTuple):
    """An exchange in flight. It is held without its bodies."""

    stored: Stored
    run: str
    is_match: bool
    is_listed: bool = True


def request_filter(filter: Filter) -> Filter | None:
    """The part of a filter that looks at requests, if it has one."""
    exact = {name: values for name, values in filter.exact.items() if name in REQUEST_FILTERS}
    part = Filter(exact, filter.annotations, since=filter.since, until=filter.until)
    return part if exact or filter.annotations else None


def call_filter(filter: Filter) -> Filter:
    """The rest."""
    exact = {name: values for name, values in filter.exact.items() if name not in REQUEST_FILTERS}
    return replace(filter, exact=exact, annotations={}, since=Filter.since, until=Filter.until)


def numbers_in(rows: list[Row]) -> list[int]:
    return [row.key for row in rows if isinstance(row.key, int)]


class RunRecords:
    """Call `update` first."""

    def __init__(self, query: Query, is_confined: bool) -> None:
        self._query, self._store, self._is_confined = query, query.store, is_confined
        self.filter = replace(query.filter, before=None, limit=None, sort=None)
        self.running: list[Running] = []
        self._live: dict[str, Request] = {}

    async def update(self) -> None:
        """What is in flight is taken first, so that nothing is missed that ends meanwhile."""
        query, capture = self._query, self._query.capture
        served = {id: one for id in capture.request_ids() if (one := capture.requests.get(id))}
        await query.catch_up()
        self.filter.members = query.filter.members
        in_flight = [pair for id in query.listed_in_flight() if (pair := await query.view(id, self._without_bodies))]
        await query.catch_up()
        await query.linked.update()
        stored_since = await self._store.numbers_of([stored.id for stored, _ in in_flight])
        if stored_since:
            await query.linked.update()
        for stored, is_match in in_flight:
            if stored.id not in stored_since:
                self.running.append(await self._placed(stored, is_match))
                self._live[stored.id] = Request(stored, is_live=True, is_exchange=True)
        for id, one in served.items():
            await query.pace.yield_if_due()
            if request := query.request_so_far(one):
                self._live[id] = Request(request, is_live=True, is_exchange=False)

    def live_requests(self) -> list[Stored]:
        return [request.stored for request in self._live.values() if not request.is_exchange]

    async def ask(self, question: Callable[["Links"], T], default: T) -> T:
        return await self._store.ask_linker(lambda linker: linker.ask(question), default)

    async def seqs(self, filter: Filter, limit: int | None = None) -> list[int]:
        selection = await self._store.select(filter, [], limit)
        return [seq async for page in selection.pages() for seq in numbers_in(page)]

    async def runs_of(self, seqs: Collection[int], is_for_list: bool) -> set[str]:
        await self._query.linked.link_near(list(seqs))
        return await self.ask(lambda links: links.runs.of(seqs, is_for_list), set()) if seqs else set()

    async def members(self, ids: Collection[str], only_first: bool = False) -> dict[str, list[Member]]:
        seqs = await self._store.numbers_of(ids)
        return await self.ask(lambda links: links.runs.members(ids, seqs, only_first), {}) if ids else {}

    async def numbers(self, ids: Collection[str]) -> tuple[dict[str, list[int]], set[str]]:
        """Those of each run's records, and the runs that have a call which was counted on another record."""
        seqs = await self._store.numbers_of(ids)
        return await self.ask(lambda links: links.runs.numbers(ids, seqs), ({}, set()))

    async def calls(self, runs: dict[str, list[Member]], with_bodies: bool = False) -> AsyncIterator[Call]:
        """The stored ones, run by run."""
        members = {member.seq: (id, member) for id, own in runs.items() for member in own}
        with_bodies |= self._is_confined and bool(self.filter.texts)
        async for page in self._store.pages(list(members), with_bodies):
            requests = await self.requests({stored.cause_id for stored in page.values() if stored.cause_id})
            for seq, stored in page.items():
                await self._query.pace.yield_if_due()
                yield Call(*members[seq], stored, stored.fields(), requests.get(stored.cause_id or ""))

    async def running_calls(self, ids: Collection[str] | None = None) -> list[Call]:
        """Of these runs, or of all that are listed."""
        own = [one for one in self.running if (one.is_listed if ids is None else one.run in ids)]
        requests = await self.requests({one.stored.cause_id for one in own if one.stored.cause_id})
        return [
            Call(
                one.run,
                Member(0, one.stored.id),
                one.stored,
                one.stored.fields(),
                requests.get(one.stored.cause_id or ""),
            )
            for one in sorted(own, key=lambda one: one.stored.started_at)
        ]

    async def requests(self, ids: set[str]) -> dict[str, Request]:
        """The store has the last word on one that has ended, since `redact` has passed that."""
        found = {id: Request(one, False, False) for id, one in (await self._store.requests(ids)).items()}
        for id in ids & self._live.keys():
            if id not in found or found[id].stored.fields()["state"] == "in_flight":
                found[id] = self._live[id]
        seqs = await self._store.numbers_of(ids - found.keys())
        async for page in self._store.pages(list(seqs.values()), with_bodies=False):
            found |= {stored.id: Request(stored, False, True) for stored in page.values()}
        return found

    def matches(self, call: Call) -> bool:
        """Itself, or by its request."""
        return self._matches_itself(call, self.filter) or (
            self._request_matches(call) and self._matches_itself(call, call_filter(self.filter))
        )

    def is_shown(self, call: Call) -> bool:
        """Without `authorize`, a filter chooses runs, and hides only what has another value of an annotation."""
        if not self._is_confined:
            return not self._has_other_annotation(call.stored) or self._request_matches(call)
        return self.filter.matches_annotations(call.stored.annotations) and self.matches(call)

    def shows_request(self, request: Request) -> bool:
        if not self._is_confined:
            return not self._has_other_annotation(request.stored)
        if request.is_exchange:
            return not self.filter.texts and self.filter.matches(request.stored)
        return self.filter.matches_annotations(request.stored.annotations)

    def _request_matches(self, call: Call) -> bool:
        return bool(call.request and (part := request_filter(self.filter)) and part.matches(call.request.stored))

    def _matches_itself(self, call: Call, filter: Filter) -> bool:
        if call.member.seq or not filter.texts:
            return filter.matches(call.stored)
        return any(one.is_match for one in self.running if one.stored.id == call.stored.id)

    def _has_other_annotation(self, stored: Stored) -> bool:
        if not self.filter.annotations:
            return False
        found = jsonlib.loads_object(stored.annotations)
        own = {key: values for key, values in self.filter.annotations.items() if key in found}
        return not Filter(annotations=own).matches_annotations(stored.annotations)

    def _without_bodies(self, stored: Stored) -> tuple[Stored, bool]:
        return stored.as_summary(), self.filter.matches(stored)

    async def _placed(self, stored: Stored, is_match: bool) -> Running:
        """Until `redact` has passed it, its `run_id` is hidden. It is then taken to be in the run of its request."""
        fields = stored.fields()
        if named := fields.get("run_id"):
            joined = (
                await self.ask(lambda links: links.runs.joined([named]), dict[str, str]())
                if "command_id" in fields
                else {}
            )
            return Running(stored, joined.get(named, named), is_match)
        if unnamed := stored.cause_id or fields.get("command_id"):
            seqs = await self.seqs(Filter({"cause": {unnamed}}), limit=1)
            return Running(stored, min(await self.runs_of(seqs, False), default=unnamed), is_match)
        if caller := fields.get("called_by"):
            runs = await self.runs_of((await self._store.numbers_of([caller])).values(), is_for_list=True)
            return Running(stored, min(runs, default=stored.id), is_match, bool(runs))
        step = await self.step_in_flight(stored.id)
        conversation = await self.conversation_of(step) if step else stored.id
        return Running(stored, conversation, is_match, bool(step and step.digest.is_listed))

    async def step_in_flight(self, id: str) -> Step | None:
        whole = await self._query.view(id, lambda stored: stored)
        return await self._query.linked.step_of(whole) if whole else None

    async def conversation_of(self, step: Step) -> str:
        """Of an exchange in flight."""
        seqs = await self._store.numbers_of([id for id in (step.previous_id, step.tried_id) if id])
        return (
            await self.ask(lambda links: links.runs.conversation_of(seqs.values()), None) if seqs else None
        ) or step.id
