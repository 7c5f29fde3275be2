"""The replies that go over many records: the list, and the stats."""

from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp

from asgi_recorder._process import process
from asgi_recorder._query import Query, Row
from asgi_recorder._record import Stored
from asgi_recorder._stats import Stats
from asgi_recorder._web.frames import group_head
from asgi_recorder._web.replies import json_reply
from asgi_recorder._web.streaming import Streamed, Writer


async def list_reply(query: Query, render: Callable[[Stored], bytes]) -> ASGIApp:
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
                if record := await query.view(row.key, render):
                    await out.write(b"," if count else opener + group_head(model, config))
                    await out.write(record)
                    count, opener = count + 1, b","
            if count:
                await out.write(b'],"count":%d}' % count)
        await out.write(b"[]" if opener == b"[" else b"]")

    return Streamed(produce, "application/json", {"x-recorder-degraded": "true"} if query.core.degraded else {})


async def stats_reply(query: Query, subscribers: int) -> ASGIApp:
    stats, core = Stats(), query.core
    async for fields in query.each(Stored.fields):
        stats.add(fields)
    recorder: dict[str, Any] = {
        "scope": "process",
        "degraded": core.degraded,
        "instance": process.name,
        "records": len(core.store),
        "max_records": core.settings.max_records,
        "bytes": core.store.bytes,
        "max_bytes": core.settings.max_bytes,
        "in_flight": len(core.store.in_flight),
        "in_flight_bytes": core.store.in_flight_bytes,
        "subscribers": subscribers,
        "evicted": core.store.evicted,
        "dropped": core.faults.counts,
        **(core.shared.figures() if core.shared else {}),
    }
    return json_reply({**await core.offload(stats.result), "recorder": recorder})
