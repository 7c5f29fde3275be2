"""`GET {path}/conversations`, `conversations/{id}` and `{id}/changes`."""

from starlette.requests import Request
from starlette.types import ASGIApp

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.views import Exchange
from asgi_recorder._query import Query
from asgi_recorder._records.filters import BadParameter
from asgi_recorder._web.readers import Reader, Render
from asgi_recorder._web.replies import NO_RECORD, Refusal, degraded_headers, flag
from asgi_recorder._web.streaming import Streamed, Writer, streamed_json

_NOT_STORED = "is the id of no stored exchange. It may have been evicted"


async def conversations_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    before = request.query_params.get("before") or None
    conversations = await query.conversations(before)
    if before and not conversations and not await query.store.get(before):
        raise BadParameter("before", _NOT_STORED)

    async def produce(out: Writer) -> None:
        await out.write(b"[")
        separator = b""
        for steps in conversations:
            if totals := await query.linked.totals(steps, query.pace):
                await out.write(separator + jsonlib.dumps(totals))
                separator = b","
        await out.write(b"]")

    return Streamed(reader, produce, "application/json", degraded_headers(query.store.degraded))


async def conversation_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    with_turns = flag(request, "turns")
    steps = await query.conversation(request.path_params["id"])
    if not (totals := await query.linked.totals(steps, query.pace)):
        raise Refusal(404, NO_RECORD)
    ids, after = [step.id for step in steps], request.query_params.get("after")
    wanted = steps[ids.index(after) + 1 :] if after in ids else steps

    async def write_exchange(out: Writer, separator: bytes, step: Step) -> bool:
        exchange: Exchange

        async def view(render_within_budget: Render) -> bytes | None:
            def render(found: Exchange) -> bytes:
                nonlocal exchange
                exchange = found
                return render_within_budget(found.stored)

            await query.pace.yield_if_due()
            return await query.linked.view(step, render)

        # Its JSON depends on its links too, so no other reader's copy will do.
        return await out.write_record(separator, view, lambda _: jsonlib.dumps(exchange.to_json(with_turns)), object())

    async def produce(out: Writer) -> None:
        await out.write(jsonlib.dumps(totals)[:-1] + b',"exchanges":[')
        separator = b""
        for step in wanted:
            if await write_exchange(out, separator, step):
                separator = b","
        await out.write(b"]}")

    return Streamed(reader, produce, "application/json", degraded_headers(query.store.degraded))


async def changes_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    await query.catch_up()
    against = request.query_params.get("against")
    other = await query.view(against, lambda stored: stored) if against else None
    if against and other is None:
        raise Refusal(404, f"against {_NOT_STORED}.", "against")
    if (changes := await query.changes(request.path_params["id"], other)) is None:
        raise Refusal(404, NO_RECORD)
    return streamed_json(reader, jsonlib.dumps(changes))
