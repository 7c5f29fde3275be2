"""`GET {path}`: the list."""

from functools import partial

from starlette.types import ASGIApp

from asgi_recorder._reader.reader import Query
from asgi_recorder._web.frames import group_head
from asgi_recorder._web.readers import Reader, Render
from asgi_recorder._web.replies import degraded_headers
from asgi_recorder._web.streaming import Streamed, Writer


async def list_reply(query: Query, render: Render, reader: Reader) -> ASGIApp:
    selection = await query.select(is_list=True)
    more = {"x-recorder-more": "true"} if await query.has_older_than(selection) else {}

    async def produce(out: Writer) -> None:
        """A record that is evicted meanwhile is left out, and so is a group that has none left."""
        opener = b"["
        for model, config in selection.configs.items():
            count = 0
            async for row in query.rows(selection, model):
                before = b"," if count else opener + group_head(model, config)
                if await out.write_record(before, partial(query.view_row, row), render, render):
                    count, opener = count + 1, b","
            if count:
                await out.write(b'],"count":%d}' % count)
        await out.write(b"[]" if opener == b"[" else b"]")

    return Streamed(reader, produce, "application/json", degraded_headers(query.store.degraded) | more)
