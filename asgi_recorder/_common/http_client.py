"""An HTTP/1.1 client, for the proxy's upstream and the engine's runners.

A general client costs many times what the rest of the proxy or the engine spends on a token, mostly in parsing each
chunk in Python. Here llhttp parses, and whatever one read of the socket brought is handed on as one piece.
"""

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Callable

import httptools

CONNECT_SECONDS = 10.0
MAX_HEAD_BYTES = 256 * 1024

Headers = list[tuple[bytes, bytes]]


class Connection(asyncio.Protocol):
    """One exchange at a time: `begin`, `write`, then `read`, or `wait` and `take`, until `is_done` or `failure`."""

    def __init__(self) -> None:
        self.max_unread_bytes = math.inf
        """Past this, the socket is not read until `take` is called."""
        self.on_end: Callable[[], None] | None = None
        """Called once, when the reply is whole or the connection has closed."""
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
        self.was_reset = False

    @property
    def went_unread(self) -> bool:
        """A peer that closes with our request unread resets the connection. One that has read it does not."""
        return self.was_reset and not self.received

    def close_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.close)

    def begin(self, is_head: bool = False) -> None:
        self._is_head, self.is_done, self._keeps_alive = is_head, False, False
        self.status = self.received = 0
        self.headers = []

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def write_eof(self) -> bool:
        """Closes our half. False where that cannot be done, as with TLS."""
        with contextlib.suppress(OSError, RuntimeError):
            if not self.is_closed and self._transport.can_write_eof():
                self._transport.write_eof()
                return True
        return False

    async def drain(self) -> None:
        await self._writable.wait()

    async def wait(self) -> None:
        """Until more of the reply has come."""
        self._reader = self._loop.create_future()
        await self._reader

    async def read(self) -> bytes:
        """What has come of the body. Empty at its end, whole or not."""
        while not self.has_data_or_ended:
            await self.wait()
        return self.take()

    async def read_all(self) -> bytes:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        return b"".join(pieces)

    @property
    def has_data_or_ended(self) -> bool:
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
        if self.on_end and (self.is_done or self.is_closed):
            on_end, self.on_end = self.on_end, None
            on_end()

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
        if self._unread > self.max_unread_bytes and self._chunks and not self._is_paused and not self.is_closed:
            self._is_paused = True
            self._transport.pause_reading()
        return self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self.was_reset = isinstance(error, ConnectionError)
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


async def connect(host: str, port: int, tls: ssl.SSLContext | bool | None = None) -> Connection:
    async with asyncio.timeout(CONNECT_SECONDS):
        return (await asyncio.get_running_loop().create_connection(Connection, host, port, ssl=tls or None))[1]


async def connect_unix(path: str) -> Connection:
    with contextlib.ExitStack() as on_failure:
        client = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        client.setblocking(False)
        async with asyncio.timeout(CONNECT_SECONDS):
            while True:
                with contextlib.suppress(BlockingIOError):
                    client.connect(path)
                    break
                # The listener's backlog is full. asyncio would take that for a connection under way.
                await asyncio.sleep(0.005)
            _, connection = await asyncio.get_running_loop().create_unix_connection(Connection, sock=client)
        on_failure.pop_all()
    return connection
