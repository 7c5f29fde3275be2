"""Sends one exchange of a conversation, within the readers' memory budget."""

from collections.abc import Callable

from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.views import Exchange
from asgi_recorder._reader.reader import Query
from asgi_recorder._web.readers import Render
from asgi_recorder._web.streaming import Writer


async def write_exchange(
    query: Query, out: Writer, before: bytes, step: Step, render: Callable[[Exchange], bytes]
) -> bool:
    """False, with nothing written, if its record has gone."""
    exchange: Exchange

    async def view(render_within_budget: Render) -> bytes | None:
        def render_found(found: Exchange) -> bytes:
            nonlocal exchange
            exchange = found
            return render_within_budget(found.stored)

        await query.pace.yield_if_due()
        return await query.linked.view(step, render_found)

    # The bytes depend on its links too, so no other reader's copy will do.
    return await out.write_record(before, view, lambda _: render(exchange), form=object())
