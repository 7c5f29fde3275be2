"""One HTTP exchange with a runner, on a connection of its own, since closing that is what cancels a generation.

It is asyncio and llhttp, with no general client. None can close its own half before the reply has begun, by which we
learn when a slot is free again, and a recorder's `outbound=True` would record their calls.
"""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import httptools

from gguf_engine._errors import RunnerLost

CONNECT_TIMEOUT = 10.0
HANG_UP_TIMEOUT = 30.0


@dataclass(frozen=True)
class Address:
    key: str = field(repr=False)
    socket: str | None = None
    host: str = "127.0.0.1"
    port: int = 80
    tls: bool = False
    prefix: str = ""

    @classmethod
    def from_url(cls, url: str) -> "Address":
        parts = urlsplit(url)
        key = unquote(parts.password or parts.username or "") or os.environ.get("LLAMA_API_KEY", "").strip()
        if not parts.hostname or not key.isprintable():
            raise ValueError("it needs a host, and a key can hold only printable characters")
        tls = parts.scheme == "https"
        prefix = parts.path.rstrip("/").removesuffix("/v1")
        return cls(key, host=parts.hostname, port=parts.port or (443 if tls else 80), tls=tls, prefix=prefix)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Connection(asyncio.Protocol):
    """The reply is taken in as it comes, whether or not anybody reads it."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.status = 0
        """0 until the reply's head has come."""
        self.has_ended = self.went_unread = self._has_received = False
        self.on_end: Callable[[], None] | None = None
        """Called once, when the reply is whole or the connection has closed."""
        self._loop, self._body = asyncio.get_running_loop(), asyncio.StreamReader()
        self._parser = httptools.HttpResponseParser(self)

    async def read(self) -> bytes:
        """What has come of the body. Empty at its end, whole or not."""
        return await self._body.read(sys.maxsize)

    async def read_all(self) -> bytes:
        return await self._body.read()

    def close(self) -> None:
        self.transport.abort()
        self._end()

    def close_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.close)

    def _end(self) -> None:
        self.has_ended = True
        self._body.feed_eof()
        if on_end := self.on_end:
            self.on_end = None
            on_end()

    # What the event loop and llhttp call.

    def data_received(self, data: bytes) -> None:
        self._has_received = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        # A peer that closes with our request unread resets the connection. One that has read it does not.
        self.went_unread = error is not None and not self._has_received
        self._end()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._body.feed_data(data)

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self._end()


async def send(address: Address, path: str, body: bytes | None) -> Connection:
    """GETs, or POSTs a JSON body. The status is known after the first `read`."""
    head = [
        f"{'GET' if body is None else 'POST'} {address.prefix}{path} HTTP/1.1",
        f"Host: {address.authority}",
        "Connection: close",
    ]
    if address.key:
        head.append(f"Authorization: Bearer {address.key}")
    if body is not None:
        head += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            transport, connection = await _connect(address)
    except OSError as error:
        raise RunnerLost(unread=True) from error
    connection.transport = transport
    if not transport.is_closing():
        transport.write("\r\n".join([*head, "", ""]).encode() + (body or b""))
    return connection


async def hang_up(connection: Connection) -> None:
    """Cancels the request, and returns when the runner has noticed and so no longer needs the slot."""
    try:
        if not connection.has_ended and connection.transport.can_write_eof():
            with contextlib.suppress(OSError, RuntimeError):  # it has been closed, or has not noticed in time
                connection.transport.write_eof()
                async with asyncio.timeout(HANG_UP_TIMEOUT):
                    await connection.read_all()
    finally:
        connection.close()


async def _connect(address: Address) -> tuple[asyncio.Transport, Connection]:
    loop = asyncio.get_running_loop()
    if not address.socket:
        return await loop.create_connection(Connection, address.host, address.port, ssl=address.tls or None)
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        while True:
            with contextlib.suppress(BlockingIOError):
                client.connect(address.socket)
                return await loop.create_unix_connection(Connection, sock=client.dup())
            # The listener's backlog is full. asyncio would take that for a connection under way.
            await asyncio.sleep(0.005)
