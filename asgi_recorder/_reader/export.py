"""Writes the entries of an export: each record whole, or a run or each conversation with its turns once."""

from dataclasses import dataclass

from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Exchange, Json
from asgi_recorder._exports import Document, Format
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.run import RunOutline
from asgi_recorder._reader.answers import Items
from asgi_recorder._reader.query import PRELOADED, Query
from asgi_recorder._reader.run_turns import Run, add_exchanges
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._store.backend import Row
from asgi_recorder._store.selection import Selection


@dataclass
class Export:
    query: Query
    scope: Filter
    items: Items
    format: Format
    base_url: str

    async def write(self, selection: Selection) -> None:
        document = self.format.document
        if document and (document.is_default or self.query.filter.conversations):
            return await self._write_by_conversation(selection, document)
        async for row in self.query.rows(selection):
            await self._write_whole(row)

    async def write_run(self, run: Run) -> None:
        if (document := self.format.document) is None:
            for id in run.ids:
                await self._write_whole(Row(0, id, id, "", None), run.json["partial"])
            return
        outline = RunOutline(run.json)

        def render(exchange: Json, stored: Stored) -> bytes:
            return document.exchange(outline, outline.entry(exchange, stored))

        await self.items.add(await self.query.worker.run(document.run_opening, outline))
        await add_exchanges(self.query, self.items, run, render)

    async def _write_whole(self, row: Row, is_partial: bool = False) -> None:
        format, base_url = self.format, self.base_url

        def render(stored: Stored) -> bytes:
            stored = stored.with_fields(stored.fields() | {"partial_run": True}) if is_partial else stored
            return format.entry(stored, None, base_url)

        await self.items.add_row(row, render, (format, base_url, is_partial))

    async def _write_by_conversation(self, selection: Selection, document: Document) -> None:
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
                await self._write_whole(row)

    async def _write_conversation(self, steps: list[Step], wanted: set[str], document: Document) -> None:
        query = self.query
        if not (totals := await query.linked.totals(steps)):
            return
        outline = Outline(totals)
        for index, step in enumerate(steps):
            await query.pace.yield_if_due()
            if exchange := await query.linked.view(step, Exchange.to_json, steps[index : index + PRELOADED]):
                outline.add(exchange, is_shown=step.id in wanted)
        await self.items.add(document.opening(outline))

        def render(exchange: Exchange) -> bytes:
            return document.exchange(outline, outline.entry(exchange.to_json(with_turns=True), exchange.stored))

        for step in steps:
            if step.id in wanted and step.id in outline.numbers:
                await self.items.add_exchange(step, render)
