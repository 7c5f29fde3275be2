"""The exchanges of a run in the order in which they are read, each beside the one that it continues."""

from collections.abc import Callable

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.steps import steps_among
from asgi_recorder._conversations.views import Exchange, Json
from asgi_recorder._exports.run import reading_order
from asgi_recorder._reader.answers import Items
from asgi_recorder._reader.query import Query
from asgi_recorder._reader.runs import Run
from asgi_recorder._record.record import Stored


async def add_exchanges(query: Query, items: Items, run: Run, render: Callable[[Json, Stored], bytes]) -> None:
    """`render` is given each one's JSON, with its new `turns` and its `annotations`, and its record."""
    steps = {step.id: step for conversation in run.conversations.values() for step in conversation}
    ids = set(run.ids)

    def render_exchange(exchange: Exchange) -> bytes:
        annotations = jsonlib.loads_object(exchange.stored.annotations, keeps_digits=True)
        return render(exchange.to_json(with_turns=True) | {"annotations": annotations}, exchange.stored)

    for id in reading_order(run.json):
        if id in steps:
            await items.add_exchange(steps[id], render_exchange)
        elif stored := await query.view(id, lambda stored: stored):  # in flight, or in no conversation
            (step,) = steps_among([await query.linked.step_of(stored)], ids)
            exchange = await query.linked.exchange(step, stored)
            await items.add(await query.worker.run(render_exchange, exchange, is_heavy=exchange.is_heavy))
