"""HTTP/1.1 connections to the one upstream, kept for reuse.

A general client costs many times what the rest of the proxy does, mostly in parsing each chunk of a stream in
Python. Here llhttp parses, and whatever one read of the socket brought is handed on as one piece.
"""

import asyncio
import ssl
from time import monotonic
from urllib.parse import urlsplit

import httptools
import httpx2

CONNECT_SECONDS = 10.0
MAX_HEAD_BYTES = 256 * 1024

_MAX_UNREAD_BYTES = 256 * 1024
_MAX_IDLE = 100
_IDLE_SECONDS = 4.0  # uvicorn and llama-server close an idle connection after five
_SETTLE_SECONDS = 0.1  # long enough to hear of a close that followed the last reply

Headers = list[tuple[bytes, bytes]]


class Connection(asyncio.Protocol):
    """One exchange at a time: `begin`, `write`, then `wait` and `take` until `is_done` or `failure`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._chunks: list[bytes] = []
        self._unread = self.received = self.status = 0
        self._is_head = self._is_paused = self._keeps_alive = self.is_closed = False
        self.is_done = True
        self.headers: Headers = []
        self.failure = ""
        self.idle_since = 0.0

    def begin(self, is_head: bool) -> None:
        self._is_head, self.is_done, self._keeps_alive = is_head, False, False
        self.status = self.received = 0
        self.headers = []

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def drain(self) -> None:
        await self._writable.wait()

    async def wait(self) -> None:
        """Until more of the reply has come."""
        self._reader = self._loop.create_future()
        await self._reader

    @property
    def has_news(self) -> bool:
        return bool(self._chunks or self.is_done or self.is_closed)

    @property
    def is_reusable(self) -> bool:
        return self.is_done and self._keeps_alive and not self.is_closed and not self._chunks

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._unread = 0
        if self._is_paused and not self.is_closed:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    def close(self, failure: str = "") -> None:
        if not self.is_closed:
            self.is_closed = True
            self.failure = "" if self.is_done else failure
            self._transport.abort()
            self._writable.set()
            self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.close("its reply is not valid HTTP/1.1")
        if not self.status:
            if self.received > MAX_HEAD_BYTES:
                self.close(f"its headers are longer than {MAX_HEAD_BYTES} bytes")
            return None
        if self._unread > _MAX_UNREAD_BYTES and self._chunks and not self._is_paused and not self.is_closed:
            self._is_paused = True
            self._transport.pause_reading()
        return self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if self.status and not error and not self.is_closed and not self.is_done:
            # A body with no framing of its own ends with the connection.
            self.is_done = not any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self.close("it closed the connection " + ("before its reply ended" if self.status else "without a reply"))

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # What the parser calls.

    def on_message_begin(self) -> None:
        if self.is_done:
            raise ValueError("a reply that nothing asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are left out
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status <= 599:
            raise ValueError("no such status")
        if status < 200:
            self.headers = []
            return
        self.status = status
        # The parser would wait for the body that a HEAD's headers describe, so its connection is not used again.
        self.is_done = self._is_head

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)

    def on_message_complete(self) -> None:
        if self.status and not self._is_head:
            self.is_done, self._keeps_alive = True, self._parser.should_keep_alive()


class Upstream:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.authority = parts.netloc.encode()
        self.prefix = parts.path.rstrip("/")
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if parts.scheme == "https" else 80)
        self._tls: ssl.SSLContext | None = httpx2.create_ssl_context() if parts.scheme == "https" else None
        self._idle: list[Connection] = []

    def reuse(self, can_retry: bool) -> Connection | None:
        """An idle connection. A request that cannot be sent twice gets none that may be about to close."""
        now = monotonic()
        while self._idle:
            connection = self._idle[-1]
            if connection.is_closed or now - connection.idle_since > _IDLE_SECONDS:
                self._idle.pop().close()
            else:
                return self._idle.pop() if can_retry or now - connection.idle_since > _SETTLE_SECONDS else None
        return None

    async def connect(self) -> Connection:
        async with asyncio.timeout(CONNECT_SECONDS):
            loop = asyncio.get_running_loop()
            return (await loop.create_connection(Connection, self.host, self.port, ssl=self._tls))[1]

    def release(self, connection: Connection) -> None:
        if not connection.is_reusable:
            return connection.close()
        connection.idle_since = monotonic()
        self._idle.append(connection)
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(0).close()
        return None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
