"""Writes the entries of an export: each record whole, or a run or each conversation with its turns once."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Exchange, Json
from asgi_recorder._exports import Document, Format
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.run import RunOutline
from asgi_recorder._reader.answers import Fetch, Items, View, each
from asgi_recorder._reader.media import with_contents
from asgi_recorder._reader.query import PRELOADED, Query
from asgi_recorder._reader.run_records import RunRecords
from asgi_recorder._reader.run_turns import add_exchanges
from asgi_recorder._reader.runs import Run
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored, cause_id
from asgi_recorder._store.buffered import Key
from asgi_recorder._store.selection import Ranking, Selection


@dataclass
class Export:
    query: Query
    scope: Filter
    items: Items
    fetch: Fetch
    format: Format
    base_url: str
    records: RunRecords
    _requests: dict[str, Stored | None] = field(default_factory=dict)
    """Those that were read last, by their ids."""

    async def write(self, selection: Selection | Ranking) -> None:
        if self.format.writer:
            return await self._write_in_turn(row.key async for row in self.query.rows(selection))
        document = self.format.document
        if document and (document.is_default or self.query.filter.conversations):
            return await self._write_by_conversation(selection, document)
        async for page in selection.pages():
            keys = [row.key for row in page]
            for index, row in enumerate(page):
                await self.query.preload(keys, index)
                await self._write_whole(partial(self.query.view_row, row), later=keys[index : index + PRELOADED])

    async def write_run(self, run: Run) -> None:
        if self.format.writer:  # only its steps, since a gateway's own exchanges stand for the same calls
            return await self._write_in_turn(each(step["id"] for step in run.json["steps"] if "id" in step))
        if (document := self.format.document) is None:
            await self.records.update()  # for the requests that are in flight
            for id in run.ids:
                await self._write_whole(partial(self.query.view, id), run)
            return
        outline = RunOutline(run.json)

        def render(exchange: Json, stored: Stored) -> bytes:
            return document.exchange(outline, outline.entry(exchange, stored))

        await self.items.add(await self.query.worker.run(document.run_opening, outline))
        await add_exchanges(self.query, self.items, run, render)

    async def _write_in_turn(self, keys: AsyncIterator[Key]) -> None:
        assert self.format.writer
        entry = self.format.writer()
        async for key in keys:
            if stored := await self.query.view(key, lambda stored: stored):
                stored = await with_contents(self.query, stored, ["response"])
                await self.items.add(await self.query.worker.run(entry, stored, is_heavy=True))

    async def _write_whole(self, view: View, run: Run | None = None, later: Sequence[Key] = ()) -> None:
        format, base_url, is_partial = self.format, self.base_url, run is not None and run.json["partial"]
        cause = await view(lambda stored: (stored.cause_id or "").encode())
        request = await self._request(cause.decode(), run, later) if cause else None

        def render(stored: Stored) -> bytes:
            stored = stored.with_fields(stored.fields() | {"partial_run": True}) if is_partial else stored
            return format.entry(stored, request, base_url)

        await self.items.add(await self.fetch(view, render, (format, base_url, is_partial, request)))

    async def _request(self, id: str, run: Run | None = None, later: Sequence[Key] = ()) -> Stored | None:
        """If the caller may see it. An exchange is a record of its own, unless a run's export lacks that.

        The requests of the records that come `later` are read with it, since each read opens a database anew.
        """
        if id not in self._requests:
            ids = {id}
            async for page in self.query.store.pages([key for key in later if isinstance(key, int)], with_bodies=False):
                ids.update(stored.cause_id for stored in page.values() if stored.cause_id)
            self._requests = dict.fromkeys(ids)
            for found in (await self.records.requests(ids)).values():
                is_a_record = found.is_exchange and (run is None or found.stored.id in run.ids)
                if not is_a_record and self.records.shows_request(found):
                    self._requests[found.stored.id] = found.stored
        return self._requests[id]

    async def _write_by_conversation(self, selection: Selection | Ranking, document: Document) -> None:
        """An exchange in flight that continues a stored one is left out, as it is from the conversation's JSON."""
        query = self.query
        await query.linked.update()
        written: set[str] = set()
        async for row in (row async for page in selection.pages() for row in page):
            if row.id in written:
                written.remove(row.id)
                continue
            whole = await query.linked.conversation(row.id)
            steps = await query.matching_steps(whole, self.scope)
            if len(steps) > 1:
                wanted = await selection.among({step.id for step in steps})
                written |= wanted - {row.id}
                await self._write_conversation(steps, wanted, document)
            elif whole or not await query.conversation(row.id):
                await self._write_whole(partial(query.view_row, row))

    async def _write_conversation(self, steps: list[Step], wanted: set[str], document: Document) -> None:
        query = self.query
        if not (totals := await query.linked.totals(steps)):
            return
        outline, causes = Outline(totals), dict[str, str | None]()
        for index, step in enumerate(steps):
            await query.pace.yield_if_due()
            if exchange := await query.linked.view(step, Exchange.to_json, steps[index : index + PRELOADED]):
                outline.add(exchange, is_shown=step.id in wanted)
                causes[step.id] = cause_id(exchange)
        await self.items.add(document.opening(outline))

        def render(request: Stored | None, exchange: Exchange) -> bytes:
            entry = outline.entry(exchange.to_json(with_turns=True), exchange.stored, request)
            return document.exchange(outline, entry)

        for step in steps:
            if step.id in wanted and step.id in causes:
                request = await self._request(cause) if (cause := causes[step.id]) else None
                await self.items.add_exchange(step, partial(render, request))
