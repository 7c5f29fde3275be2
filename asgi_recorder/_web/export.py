"""`GET {path}/export`."""

from starlette.types import ASGIApp

from asgi_recorder._exports import jsonl
from asgi_recorder._filters import BadParameter
from asgi_recorder._query import Query
from asgi_recorder._web.streaming import Streamed, Writer


def export_reply(query: Query, format: str) -> ASGIApp:
    if format != "jsonl":
        raise BadParameter("format", "must be jsonl")

    async def produce(out: Writer) -> None:
        async for line in query.each(jsonl.line):
            await out.write(line)

    return Streamed(produce, "application/x-ndjson")
