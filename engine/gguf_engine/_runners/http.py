"""One HTTP exchange with a runner, on a connection of its own, since closing that is what cancels a generation.

Every token passes through here. A general client costs several times what the rest of the engine spends on a token,
so this is a bare protocol around httptools.
"""

import asyncio
import contextlib
import os
import socket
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


class Response(asyncio.Protocol):
    def __init__(self) -> None:
        self.status = 0
        self.on_close: Callable[[], None] | None = None
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport
        self._chunks: list[bytes] = []
        self._reader: asyncio.Future[None] | None = None
        self._closed = False

    async def read(self) -> bytes:
        """What has arrived of the body. Empty once the connection has closed, whether or not the body was whole."""
        while not self._chunks and not self._closed:
            self._reader = self._loop.create_future()
            await self._reader
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    async def read_all(self) -> bytes:
        parts = []
        while part := await self.read():
            parts.append(part)
        return b"".join(parts)

    async def hang_up(self) -> None:
        """Cancels the request, and returns when the runner has noticed and so no longer needs the slot."""
        try:
            if not self._closed and self._transport.can_write_eof():
                with contextlib.suppress(TimeoutError, OSError, RuntimeError):
                    self._transport.write_eof()
                    async with asyncio.timeout(HANG_UP_TIMEOUT):
                        await self.read_all()
        finally:
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._transport.abort()
            self.connection_lost(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._closed:
            self._closed = True
            self._wake()
            if self.on_close:
                self.on_close()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._wake()

    def on_message_complete(self) -> None:
        self.close()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


async def send(address: Address, path: str, body: bytes | None) -> Response:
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
            transport, response = await _connect(address)
    except OSError as error:
        raise RunnerLost from error
    if not transport.is_closing():
        transport.write("\r\n".join([*head, "", ""]).encode() + (body or b""))
    return response


async def _connect(address: Address) -> tuple[asyncio.Transport, Response]:
    loop = asyncio.get_running_loop()
    if address.socket is None:
        return await loop.create_connection(Response, address.host, address.port, ssl=address.tls or None)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        while True:
            try:
                connection.connect(address.socket)
                break
            except BlockingIOError:
                # The listener's backlog is full. asyncio would take that for a connection under way.
                await asyncio.sleep(0.005)
        return await loop.create_unix_connection(Response, sock=connection)
    except BaseException:
        connection.close()
        raise
