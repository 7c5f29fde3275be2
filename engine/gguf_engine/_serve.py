"""Runs an app under uvicorn for a person at a terminal, who gets a sentence and not a traceback if it cannot start."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
    failures: list[str] = []

    async def quiet_start(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await app(scope, receive, send)

        async def keep_cause(message: Message) -> None:
            if message["type"] == "lifespan.startup.failed":
                _, ours, cause = message.get("message", "").rpartition(f"{ModelError.__qualname__}: ")
                if ours:
                    failures.append(cause.strip())
                    message = {"type": message["type"]}
            await send(message)

        await app(scope, receive, keep_cause)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                host, port = listener.getsockname()[:2]
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
                url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
                await asyncio.to_thread(announce, url)

    server = Server(uvicorn.Config(quiet_start, lifespan="on", ws="none", timeout_graceful_shutdown=SHUTDOWN_GRACE))
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        server.run([listener])
    if not server.started:
        raise ModelError(failures[0] if failures else "The server did not start.")
