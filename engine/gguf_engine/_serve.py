"""Runs an app under uvicorn for a person at a terminal, who gets a sentence and not a traceback if it cannot start."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asgi_recorder._common.addresses import origin_of
from asgi_recorder._common.server import Server
from gguf_engine._errors import ModelError


def serve(app: ASGIApp, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """`announce` is called in a thread, once the server answers at the URL. A failed start is a `ModelError`."""
    server = _Server(app, announce)
    try:
        with contextlib.suppress(SystemExit):
            server.run([listener])
    except KeyboardInterrupt:
        return
    if not server.started:
        raise ModelError(server.failure)


class _Server(Server):
    def __init__(self, app: ASGIApp, announce: Callable[[str], None]) -> None:
        super().__init__(self._call)
        self.failure = "The server did not start."
        self._app = app
        self._announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and sockets:
            await asyncio.to_thread(self._announce, origin_of(sockets[0]))

    async def _call(self, scope: Scope, receive: Receive, send: Send) -> None:
        # When the grace period ends, uvicorn cancels what still runs and would print a traceback for each.
        with contextlib.suppress(asyncio.CancelledError):
            await (self._lifespan if scope["type"] == "lifespan" else self._app)(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def keep_cause(message: Message) -> None:
            if message["type"] == "lifespan.startup.failed":
                _, ours, cause = message.get("message", "").rpartition(f"{ModelError.__qualname__}: ")
                self.failure = cause.strip() if ours else self.failure
                if ours or self.should_exit:
                    message = {"type": message["type"]}
            await send(message)

        watcher = asyncio.create_task(self._interrupt_start(asyncio.current_task()))
        try:
            await self._app(scope, receive, keep_cause)
        finally:
            watcher.cancel()

    async def _interrupt_start(self, lifespan: asyncio.Task[None] | None) -> None:
        """uvicorn itself would not heed Ctrl-C until a large model had loaded."""
        while not (self.started or self.should_exit):
            await asyncio.sleep(0.1)
        if lifespan and not self.started:
            lifespan.cancel()
