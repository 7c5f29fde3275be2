"""The event loop, the listeners, and the feed's server, for both proxies."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import uvicorn
from starlette.responses import RedirectResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from asgi_recorder._capture.selection import is_below
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._runtime.log import Faults
from asgi_recorder._web.feed import Feed
from asgi_recorder._web.replies import Refusal

_POLL_SECONDS = 0.005


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


async def until(condition: Callable[[], object], seconds: float) -> None:
    """Or for that long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(_POLL_SECONDS)


class Listener:
    """Gives each connection to `serve`, in a task of its own, and closes it afterwards."""

    def __init__(self, serve: Callable[[Stream], Awaitable[None]], faults: Faults) -> None:
        self.tasks: dict[asyncio.Task[None], Stream] = {}
        self._serve, self._faults = serve, faults

    @property
    def has_clients(self) -> bool:
        return not all(client.has_ended for client in self.tasks.values())

    async def start(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: Stream(self._accept), sock=listening, backlog=socket.SOMAXCONN)

    def stop_listening(self) -> None:
        self._server.close()

    async def close(self) -> None:
        self.stop_listening()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    def _accept(self, client: Stream) -> None:
        self.tasks[task := asyncio.create_task(self._serve_and_close(client))] = client
        task.add_done_callback(self.tasks.pop)

    async def _serve_and_close(self, client: Stream) -> None:
        try:
            await self._serve(client)
            client.close()
        except Exception as error:
            self._faults.log("a connection was dropped", error)
        finally:
            client.reset()


class FeedServer:
    """uvicorn's side of the connections that ask for the feed or the dashboard."""

    def __init__(self, feed: Feed | None, path: str | None, keeps_alive: bool) -> None:
        """There is no `feed` where the settings give it no `path`."""
        self._feed, self._path = feed, path
        options: Any = {"log_config": None, "access_log": False, "proxy_headers": False, "ws": "none"}
        self._config = uvicorn.Config(self._app, interface="asgi3", lifespan="off", http=HttpToolsProtocol, **options)
        self._config.load()
        self._state = ServerState()
        self._state.default_headers = [] if keeps_alive else [(b"connection", b"close")]

    def serves(self, path: str) -> bool:
        return bool(self._path and is_below(path, self._path))

    def protocol(self) -> asyncio.Protocol:
        return HttpToolsProtocol(self._config, self._state, {})

    @contextlib.asynccontextmanager
    async def listening(self, listener: socket.socket) -> AsyncIterator[None]:
        with contextlib.closing(await asyncio.get_running_loop().create_server(self.protocol, sock=listener)):
            yield
        await self.close()

    async def close(self) -> None:
        for connection in list(self._state.connections):
            connection.transport.abort()
        await until(lambda: not self._state.tasks, 1.0)

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._feed and self._path and self.serves(scope["path"]):
            await self._feed.serve(scope["path"][len(self._path) :], scope, receive, send)
        elif self._path and scope["path"] == "/":
            await RedirectResponse(f"{self._path}/ui")(scope, receive, send)
        else:
            await Refusal(404, "This port only shows records.").response(scope, receive, send)
