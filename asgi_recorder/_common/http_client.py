"""An HTTP/1.1 client, for the proxy's upstream and the engine's runners.

A general client costs many times what the rest of the proxy or the engine spends on a token, mostly in parsing each
chunk in Python. Here llhttp parses, and whatever one read of the socket brought is handed on as one piece.
"""

import asyncio
import contextlib
import math
import os
import select
import socket
import ssl
from collections.abc import Callable
from time import monotonic

from asgi_recorder._common.http_reply import BadReply, Headers, ReplyParser
from asgi_recorder._common.tls import Tls

CONNECT_SECONDS = 10.0


class Connection(asyncio.Protocol):
    """One exchange at a time: `begin`, `write`, then `read`, or `wait` and `take`, until `is_done` or `failure`."""

    def __init__(self) -> None:
        self.max_unread_bytes = math.inf
        """Past this, the socket is not read until `take` is called."""
        self.on_end: Callable[[], None] | None = None
        """Called once, when the reply is whole or the connection has closed."""
        self._loop = asyncio.get_running_loop()
        self._reply = ReplyParser(is_head=False)
        self._transport: asyncio.Transport
        self._tls: Tls | None = None
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._unread = self.received = 0
        self._is_paused = self.is_closed = self.was_reset = False
        self.closed_at = math.inf
        self.failure = ""

    @property
    def status(self) -> int:
        """0 until the reply's head has come."""
        return self._reply.status

    @property
    def headers(self) -> Headers:
        return self._reply.headers

    @property
    def is_done(self) -> bool:
        return self._reply.is_done

    @property
    def is_readable(self) -> bool:
        """Whether the peer has sent something, or closed, and the event loop has yet to notice."""
        if self.is_closed or self._transport.is_closing() or not hasattr(select, "poll"):
            return self._transport.is_closing()
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(0))

    @property
    def went_unread(self) -> bool:
        """A peer that closes with our request unread resets the connection. One that has read it does not."""
        return self.was_reset and not self.received

    def close_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.close)

    def begin(self, is_head: bool = False) -> None:
        self._reply, self.received = ReplyParser(is_head), 0

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(self._tls.encrypt(data) if self._tls else data)

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._tls = Tls(context, host)
        self.data_received(b"")
        while not (self._tls.is_ready or self.is_closed):
            await self.wait()
        if self.is_closed:
            raise OSError(self.failure)

    def write_eof(self) -> bool:
        """Closes our half. False where that cannot be done, as with TLS."""
        with contextlib.suppress(OSError, RuntimeError):
            if not (self.is_closed or self._tls) and self._transport.can_write_eof():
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
        return bool(self._reply.chunks or self.is_done or self.is_closed)

    @property
    def is_reusable(self) -> bool:
        return self._reply.allows_reuse and not self.is_closed and not self._reply.chunks

    def take(self) -> bytes:
        data = b"".join(self._reply.chunks)
        self._reply.chunks.clear()
        self._unread = 0
        if self._is_paused and not self.is_closed:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    def close(self, failure: str = "") -> None:
        if not self.is_closed:
            self.is_closed, self.closed_at = True, monotonic()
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
        self._descriptor: int = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        if not self._tls:
            return self._take_plain(data)
        try:
            self._take_plain(self._tls.decrypt(data))
            self.write(b"")
        except ssl.SSLError as error:
            self.close(str(error))
        if self._tls.has_ended and not self.is_closed:
            self.connection_lost(None)
        return self._wake()

    def _take_plain(self, data: bytes) -> None:
        self.received += len(data)
        self._unread += len(data)
        try:
            self._reply.feed(data)
        except BadReply as error:
            return self.close(str(error))
        if not self.status:
            return None
        if self._unread > self.max_unread_bytes and self._reply.chunks and not self._is_paused and not self.is_closed:
            self._is_paused = True
            self._transport.pause_reading()
        return self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self.was_reset = isinstance(error, ConnectionError)
        if self.was_reset and not self.is_closed:
            self._read_rest()
        elif not error and not self.is_closed:
            self._reply.feed_end()
        self.close("it closed the connection " + ("before its reply ended" if self.status else "without a reply"))

    def _read_rest(self) -> None:
        """When a write fails, the loop leaves unread what the peer sent before it closed, such as a 413."""
        self.max_unread_bytes = math.inf
        with contextlib.suppress(OSError):
            while not (self.is_done or self.is_closed) and (data := os.read(self._descriptor, 2**16)):
                self.data_received(data)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


async def connect(host: str, port: int, tls: ssl.SSLContext | bool | None = None) -> Connection:
    async with asyncio.timeout(CONNECT_SECONDS):
        _, connection = await asyncio.get_running_loop().create_connection(Connection, host, port)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            if tls:
                await connection.start_tls(ssl.create_default_context() if tls is True else tls, host)
            on_failure.pop_all()
    return connection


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
