"""`GET {path}/export`."""

from starlette.requests import Request
from starlette.types import ASGIApp

from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.resend import DEFAULT_ORIGIN, is_base_url
from asgi_recorder._query import Query
from asgi_recorder._records.filters import BadParameter
from asgi_recorder._web.streaming import Streamed, Writer


async def export_reply(query: Query, request: Request) -> ASGIApp:
    if (chosen := FORMATS.get(request.query_params.get("format") or "jsonl")) is None:
        raise BadParameter("format", f"must be one of {', '.join(FORMATS)}")
    if not is_base_url(base_url := _base_url(request)):
        raise BadParameter("base_url", "must be an http or https URL with no user, query or fragment")

    async def produce(out: Writer) -> None:
        await out.write(chosen.head)
        separator = b""
        async for entry in query.each(lambda stored: chosen.entry(stored, base_url)):
            await out.write(separator + entry)
            separator = chosen.separator
        await out.write(chosen.tail)

    headers = {"content-disposition": f'attachment; filename="records.{chosen.extension}"'}
    return Streamed(produce, chosen.content_type, headers)


def _base_url(request: Request) -> str:
    """A record keeps no host, so unless the caller names one it is the host that the caller reached."""
    origin = f"{request.scope.get('scheme', 'http')}://{request.headers.get('host', '')}"
    return request.query_params.get("base_url") or (origin if is_base_url(origin) else DEFAULT_ORIGIN)
