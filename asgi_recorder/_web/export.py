"""`GET {path}/export`."""

from functools import partial
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.types import ASGIApp

from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.views import Exchange
from asgi_recorder._exports import FORMATS, Document, Format
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.resend import DEFAULT_ORIGIN, is_base_url
from asgi_recorder._reader.reader import Query
from asgi_recorder._record.filters import BadParameter
from asgi_recorder._record.record import Stored
from asgi_recorder._store.backend import Row
from asgi_recorder._store.selection import Selection
from asgi_recorder._web.exchanges import write_exchange
from asgi_recorder._web.readers import Reader
from asgi_recorder._web.replies import count_headers
from asgi_recorder._web.streaming import Streamed, Writer

# Were a browser to show a download in place, it would get no script and none of the feed's origin.
_SANDBOX = {"content-security-policy": "sandbox"}


async def export_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    if (chosen := FORMATS.get(request.query_params.get("format") or "jsonl")) is None:
        raise BadParameter("format", f"must be one of {', '.join(FORMATS)}")
    base_url, selection = _base_url(request), await query.select()
    document = chosen.document_for(query.filter)

    async def produce(out: Writer) -> None:
        export = _Export(query, out, chosen, base_url)
        await out.write(chosen.head)
        if document:
            await export.write_by_conversation(selection, document)
        else:
            async for row in query.rows(selection):
                await export.write_whole(row)
        await out.write(chosen.tail)

    name = "conversation" if query.filter.conversations else "records"
    headers = {"content-disposition": f'attachment; filename="{name}.{chosen.extension}"'}
    return Streamed(reader, produce, chosen.content_type, headers | _SANDBOX | count_headers(selection.count))


class _Export:
    """A record that is evicted while the export is sent is left out."""

    def __init__(self, query: Query, out: Writer, format: Format, base_url: str) -> None:
        self._query, self._out, self._format, self._base_url = query, out, format, base_url
        self._separator = b""

    async def write_whole(self, row: Row) -> None:
        def render(stored: Stored) -> bytes:
            return self._format.entry(stored, self._base_url)

        view = partial(self._query.view_row, row)
        if await self._out.write_record(self._separator, view, render, (self._format, self._base_url)):
            self._separator = self._format.separator

    async def write_by_conversation(self, selection: Selection, document: Document) -> None:
        """An exchange in flight that continues a stored one is left out, as it is from the conversation's JSON."""
        query = self._query
        await query.linked.update()
        written: set[str] = set()
        async for row in (row async for page in selection.pages() for row in page):
            if row.id in written:
                written.remove(row.id)
                continue
            whole = await query.linked.conversation(row.id)
            steps = await query.matching_steps(whole, query.scope)
            if len(steps) > 1:
                wanted = await selection.among({step.id for step in steps})
                written |= wanted - {row.id}
                await self._write_conversation(steps, wanted, document)
            elif whole or not await query.conversation(row.id):
                await self.write_whole(row)

    async def _write_conversation(self, steps: list[Step], wanted: set[str], document: Document) -> None:
        query = self._query
        if not (totals := await query.linked.totals(steps, query.pace)):
            return
        outline = Outline(totals)
        for step in steps:
            await query.pace.yield_if_due()
            if exchange := await query.linked.exchange_json(step):
                outline.add(exchange, is_shown=step.id in wanted)
        await self._out.write(self._separator + document.opening(outline))
        self._separator = self._format.separator

        def render(exchange: Exchange) -> bytes:
            return document.exchange(outline, exchange.to_json(with_turns=True))

        for step in steps:
            if step.id in wanted and step.id in outline.numbers:
                await write_exchange(query, self._out, self._separator, step, render)


def _base_url(request: Request) -> str:
    """A record keeps no host, so unless the caller names one it is the host that the caller reached."""
    origin = f"{request.scope.get('scheme', 'http')}://{request.headers.get('host', '')}"
    base_url = request.query_params.get("base_url") or (origin if is_base_url(origin) else DEFAULT_ORIGIN)
    if not is_base_url(base_url):
        raise BadParameter("base_url", "must be an http or https URL with no user, query or fragment")
    # A record's path begins with the root path already.
    base_url, root = base_url.rstrip("/"), request.scope.get("root_path", "").rstrip("/")
    return base_url.removesuffix(root) if urlsplit(base_url).path.endswith(root) else base_url
