"""Every question is one method here. A route sends its answer, and a command over files prints the same one.

A method checks what it was asked before it returns, and raises `BadParameter` or `NotFound`. What may be large comes
as an `Answer`, which reads the records only as it is written.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from asgi_recorder._apis.turns import to_plain
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Json
from asgi_recorder._exports import Format
from asgi_recorder._reader.analysis import context_of
from asgi_recorder._reader.answers import Answer, Fetch, Items, Render, Write, each, fetch_at_once, group_head
from asgi_recorder._reader.export import Export
from asgi_recorder._reader.findings import dearest_findings
from asgi_recorder._reader.html_media import MediaEmbedder
from asgi_recorder._reader.media import content_of, entries_of, with_contents
from asgi_recorder._reader.new_records import NewRecords
from asgi_recorder._reader.query import PRELOADED, Query
from asgi_recorder._reader.ranking import largest_of
from asgi_recorder._reader.run_records import RunRecords, numbers_in
from asgi_recorder._reader.run_turns import add_exchanges
from asgi_recorder._reader.runs import Run, Runs
from asgi_recorder._record import unread
from asgi_recorder._record.filters import BadParameter, Filter
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.media import with_inline
from asgi_recorder._record.record import Stored
from asgi_recorder._record.turns import turns_of
from asgi_recorder._runtime.loops import Waker
from asgi_recorder._store.selection import Ranking

T = TypeVar("T")

_RECORDS_FOR_KEYS, _MAX_KEYS = 200, 64
_FEW_UNREAD = 100
_NOT_STORED = "is the id of no stored exchange. It may have been evicted, so ask again without it"


class NotFound(Exception):
    """No record has the id, or the one that has it does not match the filters."""

    def __init__(self, parameter: str | None = None, what: str = "record") -> None:
        advice = f"It may have been evicted, or a filter may hide it. List the {what}s to see their ids."
        super().__init__(f"{parameter} {_NOT_STORED}." if parameter else f"No {what} has this id. {advice}")
        self.parameter = parameter


class NoMedia(NotFound):
    def __init__(self, number: int, why: str) -> None:
        super().__init__()
        self.args = (f"No media {number} is stored for this record. {why}",)


class Reader:
    """Answers for the records that match one query's filter."""

    def __init__(self, query: Query, fetch: Fetch = fetch_at_once, is_confined: bool = False) -> None:
        """A caller that `is_confined` may have been admitted for any of its filters, and sees nothing beyond them."""
        self._query, self._fetch, self._is_confined = query, fetch, is_confined
        self._store, self._linked, self._filter = query.store, query.linked, query.filter
        self._scope = self._filter if is_confined else Filter(annotations=self._filter.annotations)
        """Where the filter chooses conversations, the exchanges of them that are shown and counted."""

    @property
    def is_indexing(self) -> bool:
        """Whether the last answer about conversations may lack links, as when a large database is first opened."""
        return self._linked.is_indexing

    async def ids(self) -> list[str]:
        """Of all that match, oldest first."""
        return [row.id async for page in (await self._query.select()).pages() for row in page]

    async def records(self, render: Callable[[Stored], T], is_summary: bool = False) -> AsyncIterator[T]:
        """`render` of each record of the list, oldest first."""
        query = self._query
        query.is_for_summaries = is_summary
        async for row in query.rows(await query.select(is_list=True)):
            if (item := await query.view_row(row, render)) is not None:
                yield item

    async def listing(self, is_summary: bool) -> Answer:
        """The list as JSON, in one group for each model. A group whose records have all gone is left out."""
        query, render = self._query, _as_json(is_summary)
        query.is_for_summaries = is_summary
        selection = await query.select(is_list=True)

        async def write_to(write: Write) -> None:
            opening = b"["
            for model, config in selection.configs.items():
                group = Items(query, self._fetch, write, b",", opening + group_head(model, config))
                async for row in query.rows(selection, model):
                    await group.add_row(row, render, render)
                if group.count:
                    await write(b'],"count":%d}' % group.count)
                    opening = b","
            await write(b"[]" if opening == b"[" else b"]")

        if isinstance(selection, Ranking):
            return Answer(write_to, selection.count, has_older=selection.has_more and not self._filter.limit)
        if self._filter.limit or selection.count != self._store.default_limit:
            return Answer(write_to, selection.count)
        older = await self._store.select(replace(self._filter, before_place=selection.lowest), [], 1)
        return Answer(write_to, selection.count, has_older=older.count > 0)

    async def record(self, id: str, is_summary: bool) -> bytes:
        return await self._one(id, _as_json(is_summary), _as_json(is_summary))

    async def record_with_media(self, id: str) -> bytes:
        """Its bodies have the media that was kept in place of their stubs."""

        async def view(bounded: Render) -> bytes:
            whole = await with_contents(self._query, await self._find(id), ["request", "response"])
            return await self._query.worker.run(bounded, whole, is_heavy=whole.is_heavy)

        return await self._fetch(view, Stored.to_json, "with media") or b""

    async def list_media(self, id: str) -> list[Json]:
        return await entries_of(self._query, await self._find(id))

    async def media(self, id: str, number: int) -> tuple[str, bytes]:
        """Its type, which is not yet known to be safe, and its content."""
        entries = await entries_of(self._query, stored := await self._find(id))
        if number >= len(entries):
            raise NoMedia(number, f"It has {len(entries)}, and they are numbered from 0.")
        if not (content := await content_of(self._query, self._fetch, stored, number)):
            raise NoMedia(number, entries[number].get("message", "It has just been removed."))
        return entries[number]["type"], content

    async def turns(self, id: str, with_settings: bool) -> bytes:
        def render(stored: Stored) -> bytes:
            turns = turns_of(stored.to_record(), with_settings)
            return jsonlib.dumps(to_plain(with_inline(turns, stored, has_whole_request=True)))

        # Turns cost far more for each byte than a record's JSON does.
        return await self._one(id, render, ("turns", with_settings), is_slow=True)

    async def stats(self, by: Sequence[str] = ()) -> Json:
        """With `by`, it has `groups` too."""
        filter, grouping = self._filter, Grouping(by, self._filter.zone) if by else None
        in_flight = await self._query.matching_in_flight(Stored.as_summary)
        if filter.sort and filter.limit:
            filter = Filter({"id": set(await self.ids())})
            in_flight = [stored for stored in in_flight if filter.matches(stored)]
        stats = await self._store.stats(filter, in_flight, grouping)
        if not (self._filter.limit or self._filter.before):  # those choose among records
            stats["total"] |= await self.unread()
        return stats

    async def unread(self) -> Json:
        """What a total gains for the calls that match and that no dialect reads, of those that are stored."""
        calls, counted_from = await self._store.unread(self._filter)
        is_partial = counted_from > self._filter.since and bool(calls or not self._is_confined)
        return await self._query.worker.run(unread.counted, calls, is_partial, is_heavy=len(calls) > _FEW_UNREAD)

    async def annotation_keys(self) -> list[str]:
        """Of the newest records that match, the commonest first."""
        selection = await self._store.select(self._filter, [], _RECORDS_FOR_KEYS)
        seqs = [seq async for page in selection.pages() for seq in numbers_in(page)]
        keys = Counter[str]()
        async for page in self._store.pages(seqs, with_bodies=False):
            for stored in page.values():
                keys.update(await self._query.worker.run(_keys_of, stored, is_heavy=stored.is_heavy))
        return [key for key, _ in keys.most_common(_MAX_KEYS)]

    async def conversations(self) -> Answer:
        """The totals of each in which any stored exchange matches. `limit` and `before` count conversations."""
        query, before = self._query, self._filter.before
        await query.catch_up()
        await self._linked.update()
        if before and not await self._store.get(before):
            raise BadParameter("before", _NOT_STORED)
        scope = replace(self._scope, before=None)

        async def listed(filter: Filter) -> AsyncIterator[Json]:
            async for totals in self._linked.listed(filter, before):
                if totals["count"] > 1 and not scope.keeps_all:
                    whole = await self._linked.conversation(totals["id"])
                    totals = await self._totals(await query.matching_steps(whole, scope), whole)
                if totals:
                    yield totals
                await query.pace.yield_if_due()

        if sort := self._filter.sort:
            return self._streamed_list(
                each(await largest_of(listed(replace(self._filter, limit=None)), sort, self._filter.limit))
            )
        return self._streamed_list(listed(self._filter))

    async def steps(self, id: str) -> list[Step]:
        """The links of all stored exchanges in the conversation of this one. Empty if it has gone or does not match."""
        await self._query.prepare()
        return await self._query.conversation(id) if await self._query.find(id, lambda _: True) else []

    async def conversation(self, id: str, with_turns: bool, after: str | None = None) -> Answer:
        """Its totals, and its exchanges that come `after` one that the caller has."""
        whole = await self.steps(id)
        steps = await self._query.matching_steps(whole, self._filter)
        if not (totals := await self._totals(steps, whole)):
            raise NotFound
        ids = [step.id for step in steps]

        async def write_to(write: Write) -> None:
            # Each exchange has a line of its own, so that the dashboard can draw it before the rest has come.
            items = Items(self._query, self._fetch, write, b",\n", b"\n")
            await write(jsonlib.dumps(totals)[:-1] + b',"exchanges":[')
            for index in range(ids.index(after) + 1 if after in ids else 0, len(steps)):
                later = [] if with_turns else steps[index : index + PRELOADED]
                await items.add_exchange(steps[index], lambda one: jsonlib.dumps(one.to_json(with_turns)), later)
            await write(b"\n]}")

        return Answer(write_to)

    async def runs(self) -> Answer:
        """The totals of each in which anything matches. `limit` and `before` count runs."""
        await (runs := Runs(self._query, self._is_confined)).update()
        limit, before = self._filter.limit, self._filter.before
        id = before and await runs.find(before)
        place = await runs.order.place_of(id) if id else None
        if before and not place:
            raise BadParameter("before", "is the id of no run. It may have been evicted, so ask again without it")
        if self.is_indexing and (self._filter.sort or not limit):
            await self._linked.update(may_stop=False)
        if sort := self._filter.sort:
            return self._streamed_list(each(await runs.largest(sort, limit)))
        return self._streamed_list(runs.listed(limit, place))

    async def run(self, id: str) -> Json:
        """By its own id, or that of one of its exchanges or requests."""
        return (await self._run(id)).json

    async def run_with_turns(self, id: str) -> Answer:
        """The same with its `exchanges`, conversation by conversation, each with the turns that are new in it."""
        run = await self._run(id)

        async def write_to(write: Write) -> None:
            items = Items(self._query, self._fetch, write, b",\n", b"\n")
            await write(jsonlib.dumps(run.json)[:-1] + b',"exchanges":[')
            await add_exchanges(self._query, items, run, lambda exchange, _: jsonlib.dumps(exchange))
            await write(b"\n]}")

        return Answer(write_to)

    async def findings(self) -> Json:
        """Those that wasted most, in the runs in which anything matches. `limit` counts findings."""
        if self._filter.before:
            raise BadParameter(
                "before", "cannot be applied to findings, which are ordered by what they wasted. Use until"
            )
        await (runs := Runs(self._query, self._is_confined)).update()
        return await dearest_findings(runs, self._filter.limit, self.is_indexing)

    async def context(self, id: str) -> Json:
        """What fills its prompt."""
        await self._query.prepare()
        await self._linked.update()
        if (stored := await self._query.find(id, lambda stored: stored)) is None:
            raise NotFound
        return await context_of(self._query, stored)

    async def changes(self, id: str, against: str | None = None) -> Json:
        """From the exchange that it continues, or from `against`."""
        query = self._query
        await query.prepare()
        other = await query.find(against, lambda stored: stored) if against else None
        if against and other is None:
            raise NotFound("against")
        await self._linked.update()
        if (stored := await query.find(id, lambda stored: stored)) is None:
            raise NotFound
        step = await self._linked.step_of(stored, other)
        if other is None and self._filter != Filter():
            others = [one for one in await query.conversation(id) if one.id != id]
            steps = sorted([*others, step], key=lambda one: one.digest.started_at)
            matching = {one.id: one for one in await query.matching_steps(steps, self._filter)}
            if id not in matching:
                raise NotFound
            step = matching[id]
        exchange = await self._linked.exchange(step, stored, other)
        return await query.worker.run(exchange.changes, is_heavy=exchange.is_heavy)

    async def export(self, format: Format, base_url: str, run_id: str | None = None) -> Answer:
        chosen = await (self._query.select() if run_id is None else self._run(run_id))

        async def write_to(write: Write) -> None:
            write = MediaEmbedder(self._query, self._fetch, write).write if format.embeds_media else write
            items = Items(self._query, self._fetch, write, format.separator)
            await write(format.head)
            records = RunRecords(self._query, self._is_confined)
            export = Export(self._query, self._scope, items, self._fetch, format, base_url, records)
            await (export.write_run(chosen) if isinstance(chosen, Run) else export.write(chosen))
            await write(format.tail)

        return Answer(write_to, len(chosen.ids) if isinstance(chosen, Run) else chosen.count)

    async def new_records(self, waker: Waker) -> NewRecords:
        """`waker` is subscribed to the store's hub already, so that none is missed."""
        await self._query.prepare()
        return NewRecords(self._query, waker)

    async def _run(self, id: str) -> Run:
        await (runs := Runs(self._query, self._is_confined)).update()
        if not ((found := await runs.find(id)) and (run := await runs.run(found))):
            raise NotFound(what="run")
        return run

    def _streamed_list(self, values: AsyncIterator[Json]) -> Answer:
        async def write_to(write: Write) -> None:
            items = Items(self._query, self._fetch, write, b",")
            await write(b"[")
            async for value in values:
                await items.add(jsonlib.dumps(value))
            await write(b"]")

        return Answer(write_to)

    async def _find(self, id: str) -> Stored:
        await self._query.prepare()
        if (stored := await self._query.find(id, lambda stored: stored)) is None:
            raise NotFound
        return stored

    async def _one(self, id: str, render: Render, form: Hashable, is_slow: bool = False) -> bytes:
        await self._query.prepare()
        if (data := await self._fetch(partial(self._query.find, id, is_slow=is_slow), render, form)) is None:
            raise NotFound
        return data

    async def _totals(self, steps: list[Step], whole: list[Step]) -> Json:
        """Of some of a conversation's exchanges. Empty if there are none."""
        totals = await self._linked.totals(steps) if steps else {}
        return totals | {"partial": True} if totals and len(steps) < len(whole) else totals


def _keys_of(stored: Stored) -> list[str]:
    return list(jsonlib.loads_object(stored.annotations))


def _as_json(is_summary: bool) -> Render:
    return Stored.to_summary if is_summary else Stored.to_json
