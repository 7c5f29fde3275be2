"""`GET {path}`: the list."""

from functools import partial

from starlette.types import ASGIApp

from asgi_recorder._query import Query
from asgi_recorder._store.base import Row
from asgi_recorder._web.frames import group_head
from asgi_recorder._web.readers import Reader, Render
from asgi_recorder._web.replies import degraded_headers
from asgi_recorder._web.streaming import Streamed, Writer


async def list_reply(query: Query, render: Render, reader: Reader) -> ASGIApp:
    groups: dict[str, list[Row]] = {}
    for row in await query.rows():
        groups.setdefault(row.model, []).append(row)

    async def produce(out: Writer) -> None:
        """A record that is evicted meanwhile is left out, and so is a group that has none left."""
        opener = b"["
        for model, rows in groups.items():
            config = next((row.config for row in reversed(rows) if row.config), None)
            count = 0
            for row in rows:
                before = b"," if count else opener + group_head(model, config)
                if await out.write_record(before, partial(query.view, row.key), render, render):
                    count, opener = count + 1, b","
            if count:
                await out.write(b'],"count":%d}' % count)
        await out.write(b"[]" if opener == b"[" else b"]")

    return Streamed(reader, produce, "application/json", degraded_headers(query.store.degraded))
