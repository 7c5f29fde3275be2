"""`GET {path}/conversations`, `conversations/{id}` and `{id}/changes`."""

from starlette.requests import Request
from starlette.types import ASGIApp

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.views import Exchange
from asgi_recorder._reader.reader import Query
from asgi_recorder._record.filters import BadParameter
from asgi_recorder._web.exchanges import write_exchange
from asgi_recorder._web.readers import Reader
from asgi_recorder._web.replies import NO_RECORD, Refusal, degraded_headers, flag
from asgi_recorder._web.streaming import Streamed, Writer, streamed_json

_NOT_STORED = "is the id of no stored exchange. It may have been evicted"


async def conversations_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    before = request.query_params.get("before") or None
    conversations = await query.conversations(before)
    if before and not await query.store.get(before):
        raise BadParameter("before", _NOT_STORED)

    async def produce(out: Writer) -> None:
        await out.write(b"[")
        separator = b""
        async for totals in conversations:
            await out.write(separator + jsonlib.dumps(totals))
            separator = b","
            await query.pace.yield_if_due()
        await out.write(b"]")

    return Streamed(reader, produce, "application/json", _headers(query))


async def conversation_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    with_turns = flag(request, "turns")
    id = request.path_params["id"]
    await query.prepare()
    whole = await query.conversation(id) if await query.find(id, lambda _: True) else []
    steps = await query.matching_steps(whole, query.filter)
    if not (totals := await query.totals(steps, len(whole))):
        raise Refusal(404, NO_RECORD)
    ids, after = [step.id for step in steps], request.query_params.get("after")
    wanted = steps[ids.index(after) + 1 :] if after in ids else steps

    def render(exchange: Exchange) -> bytes:
        return jsonlib.dumps(exchange.to_json(with_turns))

    async def produce(out: Writer) -> None:
        """Each exchange has a line of its own, so that the dashboard can draw it before the rest has come."""
        await out.write(jsonlib.dumps(totals)[:-1] + b',"exchanges":[')
        separator = b"\n"
        for step in wanted:
            if await write_exchange(query, out, separator, step, render):
                separator = b",\n"
        await out.write(b"\n]}")

    return Streamed(reader, produce, "application/json", _headers(query))


async def changes_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    await query.prepare()
    against = request.query_params.get("against")
    other = await query.find(against, lambda stored: stored) if against else None
    if against and other is None:
        raise Refusal(404, f"against {_NOT_STORED}.", "against")
    if (changes := await query.changes(request.path_params["id"], other)) is None:
        raise Refusal(404, NO_RECORD)
    return streamed_json(reader, jsonlib.dumps(changes))


def _headers(query: Query) -> dict[str, str]:
    indexing = {"x-recorder-indexing": "true"} if query.linked.is_indexing else {}
    return degraded_headers(query.store.degraded) | indexing
