"""`GET {path}/export`."""

from functools import partial
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.types import ASGIApp

from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.resend import DEFAULT_ORIGIN, is_base_url
from asgi_recorder._query import Query
from asgi_recorder._records.filters import BadParameter
from asgi_recorder._records.record import Stored
from asgi_recorder._web.readers import Reader
from asgi_recorder._web.replies import count_headers
from asgi_recorder._web.streaming import Streamed, Writer


async def export_reply(query: Query, request: Request, reader: Reader) -> ASGIApp:
    if (chosen := FORMATS.get(request.query_params.get("format") or "jsonl")) is None:
        raise BadParameter("format", f"must be one of {', '.join(FORMATS)}")
    base_url, rows = _base_url(request), await query.rows()

    def render(stored: Stored) -> bytes:
        return chosen.entry(stored, base_url)

    async def produce(out: Writer) -> None:
        await out.write(chosen.head)
        separator = b""
        for row in rows:
            if await out.write_record(separator, partial(query.view, row.key), render, (chosen, base_url)):
                separator = chosen.separator
        await out.write(chosen.tail)

    headers = {"content-disposition": f'attachment; filename="records.{chosen.extension}"', **count_headers(len(rows))}
    return Streamed(reader, produce, chosen.content_type, headers)


def _base_url(request: Request) -> str:
    """A record keeps no host, so unless the caller names one it is the host that the caller reached."""
    origin = f"{request.scope.get('scheme', 'http')}://{request.headers.get('host', '')}"
    base_url = request.query_params.get("base_url") or (origin if is_base_url(origin) else DEFAULT_ORIGIN)
    if not is_base_url(base_url):
        raise BadParameter("base_url", "must be an http or https URL with no user, query or fragment")
    # A record's path begins with the root path already.
    base_url, root = base_url.rstrip("/"), request.scope.get("root_path", "").rstrip("/")
    return base_url.removesuffix(root) if urlsplit(base_url).path.endswith(root) else base_url
