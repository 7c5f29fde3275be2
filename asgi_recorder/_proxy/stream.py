"""One connection as bytes, with or without TLS."""

import asyncio
import contextlib
import math
import os
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from asgi_recorder._proxy.tls import Tls

T = TypeVar("T")

MAX_UNREAD_BYTES = 256 * 1024
_CHECK_SECONDS = 1.0


class Stream(asyncio.Protocol):
    """What comes goes to the receiver at once. With no receiver it waits in `unread`, and the socket is read no
    further than `MAX_UNREAD_BYTES`.
    """

    transport: asyncio.Transport

    def __init__(self, on_connection: Callable[["Stream"], None] = lambda stream: None) -> None:
        self._on_connection = on_connection
        self.unread = bytearray()
        self.received = 0
        self.has_ended = False
        """Whether nothing more will come. It may still be possible to write."""
        self.is_closed = self.was_reset = False
        self.ended_at = math.inf
        self._loop = asyncio.get_running_loop()
        self._layers: list[Tls] = []
        """Outermost first. There are two behind an HTTPS proxy."""
        self._receiver: Callable[[bytes], None] | None = None
        self._sink: Stream | None = None
        self._source: Stream | None = None
        self._is_full = self._has_sent_eof = False
        self._pause: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether the peer has neither sent anything nor closed, even if the event loop has yet to notice."""
        if self.has_ended or self.unread or not hasattr(select, "poll"):
            return not (self.has_ended or self.unread)
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return not poll.poll(0)

    def deliver_to(self, receiver: Callable[[bytes], None] | None, sink: "Stream | None" = None) -> None:
        """While `sink`, which the receiver writes to, cannot take more, this stream is not read."""
        self._receiver, self._sink = receiver, sink
        if sink:
            sink._source = self
        if receiver and self.unread:
            receiver(self.take())
        self._control_flow()

    async def peek(self, parse: Callable[[bytearray], T]) -> T:
        """What `parse` makes of the unread bytes, as soon as that is true or no more will come."""
        while not ((found := parse(self.unread)) or self.has_ended):
            await wait_for(self)
        return found

    def take(self, size: int | None = None) -> bytes:
        data = bytes(self.unread[:size])
        del self.unread[:size]
        self._control_flow()
        return data

    def write(self, data: bytes) -> None:
        if self.is_closed or self._has_sent_eof:
            return
        for layer in reversed(self._layers):
            data = layer.encrypt(data)
        if data and not self.transport.is_closing():
            self.transport.write(data)

    async def start_tls(self, tls: Tls) -> None:
        """What is unread belongs to the handshake. A failure closes the connection, and raises `OSError`."""
        self._layers.append(tls)
        try:
            self._take_in(self.take(), len(self._layers) - 1)
            if not await self.peek(lambda _: tls.is_ready):
                raise tls.error or ConnectionError("it closed the connection during the TLS handshake")
        finally:
            if not tls.is_ready:
                self.abort()

    def write_eof(self) -> None:
        if self.is_closed or self._has_sent_eof:
            return
        self._end_tls()
        self._has_sent_eof = True
        with contextlib.suppress(OSError, RuntimeError):
            self.transport.write_eof()

    def close(self) -> None:
        """What has been written is still sent."""
        if not self.is_closed:
            self._end_tls()
            self.transport.close()
            self._set_closed()

    def reset(self) -> None:
        """Closes in a way that no peer can take for the end of a reply."""
        if not self.is_closed:
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._has_sent_eof = True  # so TLS does not announce an end either
            self.close()

    def abort(self) -> None:
        """Closes at once, without sending what is left."""
        self.transport.abort()
        self._set_closed()

    def hand_over(self, protocol: asyncio.Protocol) -> None:
        """Gives the connection, and what is unread, to another protocol."""
        data = self.take()
        self._set_closed()
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        protocol.data_received(data)

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _end_tls(self) -> None:
        if self._layers and self._layers[-1].is_ready and not self._has_sent_eof:
            self._layers[-1].end()
            self.write(b"")

    def _take_in(self, data: bytes, first_layer: int = 0) -> None:
        ended: Tls | None = None
        for layer in self._layers[first_layer:]:
            data = layer.decrypt(data)
            if layer.output.pending:
                self.write(b"")
            if layer.has_ended or layer.error:
                ended = layer
        self.received += len(data)
        if not self._receiver:
            self.unread += data
            self._control_flow()
            self.wake()
        elif data:
            self._receiver(data)
        if ended and ended.error:
            self.was_reset = True
            self.close()
        elif ended:
            self.eof_received()

    def _control_flow(self) -> None:
        is_held = len(self.unread) > MAX_UNREAD_BYTES or bool(self._sink and self._sink._is_full)
        if self.has_ended or self.transport.is_closing() or is_held == bool(self._pause):
            return
        if self._pause:
            self._pause.cancel()
            self._pause = None
            self.transport.resume_reading()
        else:
            self._pause = self._loop.call_later(_CHECK_SECONDS, self._check_for_reset)
            self.transport.pause_reading()

    def _check_for_reset(self) -> None:
        """The event loop does not watch a socket that it is not reading."""
        if self.is_closed or self.transport.is_closing():
            return
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.connection_lost(ConnectionResetError())
            self.transport.abort()
        else:
            self._pause = self._loop.call_later(_CHECK_SECONDS, self._check_for_reset)

    def _set_closed(self) -> None:
        self.is_closed = True
        self.resume_writing()
        self.eof_received()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        self._socket: socket.socket = transport.get_extra_info("socket")
        self._descriptor = self._socket.fileno()
        self.peer: tuple[str, int] = (transport.get_extra_info("peername") or ("", 0))[:2]
        self._on_connection(self)

    data_received = _take_in

    def eof_received(self) -> bool:
        self.has_ended, self.ended_at = True, min(self.ended_at, monotonic())
        self.wake()
        return True

    def connection_lost(self, error: Exception | None) -> None:
        if error and not self.has_ended:
            self.was_reset = self._has_sent_eof = True
            # When a write fails, the loop leaves unread what the peer sent before it closed, such as a 413.
            self.has_ended = True
            with contextlib.suppress(OSError):
                while not self.is_closed and (data := os.read(self._descriptor, 2**16)):
                    self._take_in(data)
        self._set_closed()

    def pause_writing(self) -> None:
        self._is_full = True
        if self._source:
            self._source._control_flow()

    def resume_writing(self) -> None:
        self._is_full = False
        if self._source:
            self._source._control_flow()


async def wait_for(*streams: Stream) -> None:
    """Until one of them has more unread, ends, closes or is woken."""
    waiter = streams[0]._loop.create_future()
    for stream in streams:
        stream._waiter = waiter
    await waiter
