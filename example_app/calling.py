"""How the example's routes call the service that they are in."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine

import httpx2
import openai
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from asgi_recorder import Recorder
from asgi_recorder.transport import AsyncRecordingTransport


def own_url(request: Request) -> httpx2.URL:
    """The socket's own address: the Host header is the caller's to choose."""
    host, port = request.scope["server"]
    return httpx2.URL(scheme="http", host=host, port=port)


def recorded_client(
    recorder: Recorder, url: httpx2.URL | None = None, headers: dict[str, str] | None = None
) -> openai.AsyncOpenAI:
    transport = AsyncRecordingTransport(recorder, httpx2.AsyncHTTPTransport())
    http_client = openai.DefaultAsyncHttpxClient(transport=transport)
    return openai.AsyncOpenAI(base_url=url, api_key="unused", default_headers=headers, http_client=http_client)


def watch_route(path: str, recorder: Recorder, work: Callable[[httpx2.URL, str], Coroutine[None, None, None]]) -> Route:
    """It starts the work with the service's URL and a correlation id, and sends the browser to watch it."""
    running: dict[str, asyncio.Task[None]] = {}

    async def start(request: Request) -> Response:
        """One at a time: a second visit watches the one that is under way."""
        if not running:
            new_id = f"trip-{secrets.token_hex(3)}"
            running[new_id] = asyncio.create_task(work(own_url(request), new_id))
            running[new_id].add_done_callback(lambda _: running.clear())
        [(correlation_id, task)] = running.items()
        while not (records := await recorder.records(correlation_id=correlation_id)) and not task.done():
            await asyncio.wait([task], timeout=0.05)
        opened = f"&id={records[0].id}" if records else ""
        return RedirectResponse(f"engines/requests/ui#view=runs{opened}", 303)

    return Route(path, start)
