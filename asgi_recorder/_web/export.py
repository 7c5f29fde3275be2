"""`GET {path}/export`."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_recorder._exports import FORMATS
from asgi_recorder._filters import BadParameter
from asgi_recorder._query import Query
from asgi_recorder._resend import DEFAULT_ORIGIN, is_base_url
from asgi_recorder._web.replies import Refusal
from asgi_recorder._web.streaming import Streamed, Writer


def export_reply(query: Query, format: str) -> ASGIApp:
    if (chosen := FORMATS.get(format)) is None:
        raise BadParameter("format", f"must be one of {', '.join(FORMATS)}")
    headers = {"content-disposition": f'attachment; filename="records.{chosen.extension}"'}

    async def reply(scope: Scope, receive: Receive, send: Send) -> None:
        base_url = _base_url(Request(scope))

        async def produce(out: Writer) -> None:
            await out.write(chosen.head)
            separator = b""
            async for entry in query.each(lambda stored: chosen.entry(stored, base_url)):
                await out.write(separator + entry)
                separator = chosen.separator
            await out.write(chosen.tail)

        if is_base_url(base_url):
            await Streamed(produce, chosen.content_type, headers)(scope, receive, send)
        else:
            message = "base_url must be an http or https URL with no user, query or fragment."
            await Refusal(400, message, "base_url").response(scope, receive, send)

    return reply


def _base_url(request: Request) -> str:
    """A record keeps no host, so unless the caller names one it is the host that the caller reached."""
    origin = f"{request.scope.get('scheme', 'http')}://{request.headers.get('host', '')}"
    return request.query_params.get("base_url") or (origin if is_base_url(origin) else DEFAULT_ORIGIN)
