"""Runs an app under uvicorn for a person at a terminal, who gets a sentence and not a traceback if it cannot start."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asgi_recorder._uvicorn import Protocol
from gguf_engine._errors import ModelError

SHUTDOWN_GRACE = 5
"""Seconds that generations under way get to finish after Ctrl-C or SIGTERM."""


def bind(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is found before a download. Nothing listens until `serve` is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ModelError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --port.") from None
    return listener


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


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, announce: Callable[[str], None]) -> None:
        options = {"lifespan": "on", "interface": "asgi3", "ws": "none", "timeout_graceful_shutdown": SHUTDOWN_GRACE}
        super().__init__(uvicorn.Config(self._call, http=Protocol, **options))  # type: ignore[arg-type]
        self.failure = "The server did not start."
        self._app = app
        self._announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and sockets:
            host, port = sockets[0].getsockname()[:2]
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            await asyncio.to_thread(
                self._announce, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            )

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
