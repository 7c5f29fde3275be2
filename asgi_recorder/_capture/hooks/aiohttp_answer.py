"""Gives a recorded reply to a session of aiohttp.

The session gets a real connection and parser on a transport that has no socket. An event is fed only when the reader
waits for one: a reader joins the chunks that it holds, and drops them once the connection has failed.
"""

import errno
import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..call import Answer
from .answers import BROKEN, on_the_wire
from .once import wrap_once


async def read_body(library: Any, request: Any) -> bytes:
    """A payload that has been read here writes the same chunks once more."""
    body = request.body
    if isinstance(body, library.BytesPayload):
        body = body._value
    if not isinstance(body, library.Payload):
        return bytes(body or b"")
    copy = _Copy()
    if hasattr(body, "write_with_length"):  # from 3.12
        await body.write_with_length(copy, request._get_content_length())
        wrap_once(body, "write_with_length", copy.write_again)
    else:
        await body.write(copy)
        wrap_once(body, "write", copy.write_again)
    return b"".join(copy.chunks)


class _Copy:
    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    async def write(self, chunk: bytes, **options: object) -> None:
        self.chunks.append(bytes(chunk))

    async def drain(self) -> None:
        pass

    async def write_again(self, original: object, writer: Any, *length: object) -> None:
        for chunk in self.chunks:
            await writer.write(chunk)


async def connect(library: Any, answer: Answer, connector: Any, request: Any, *args: object, **options: object) -> Any:
    """Takes and gives what a connector's `connect` does."""
    if not answer.status and answer.failure != "timeout":
        raise library.ClientConnectorError(request.connection_key, ConnectionRefusedError(errno.ECONNREFUSED, BROKEN))
    protocol = connector._factory()
    transport = _Transport(library, answer, protocol, request.loop)
    protocol.connection_made(transport)
    protocol.force_close()  # keeps it out of the pool

    async def send(original: Any, *args: Any, **options: Any) -> Any:
        protocol._read_timeout = None  # it would run while a slow reader asks for nothing
        response = await original(*args, **options)
        if request._continue is not None:
            protocol.data_received(b"HTTP/1.1 100 Continue\r\n\r\n")
        if request._writer is None:
            request.loop.call_soon(transport.feed)
        else:
            request._writer.add_done_callback(lambda writer: transport.feed())
        return response

    wrap_once(request, "send", send)
    return library.connector.Connection(connector, request.connection_key, protocol, request.loop)


class _Transport:
    def __init__(self, library: Any, answer: Answer, protocol: Any, loop: Any) -> None:
        self._library, self._protocol, self._loop = library, protocol, loop
        self._pieces = deque(on_the_wire(answer) if answer.status else ())
        self._times_out = answer.failure == "timeout"
        self._is_closing = False

    def feed(self) -> None:
        if self._is_closing:
            return
        if self._pieces:
            self._protocol.data_received(self._pieces.popleft())
            if type(reader := self._protocol._payload) is self._library.StreamReader:
                reader.__class__ = _asking(self._library)
        elif self._times_out:
            self._protocol._on_read_timeout()
        else:
            self.close()

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            if not self._loop.is_closed():
                self._loop.call_soon(self._protocol.connection_lost, None)

    abort = close

    def is_closing(self) -> bool:
        return self._is_closing

    def get_extra_info(self, name: str, default: object = None) -> object:
        return default

    def write(self, data: bytes) -> None:
        pass

    def writelines(self, data: Iterable[bytes]) -> None:
        pass

    def pause_reading(self) -> None:
        pass

    def resume_reading(self) -> None:
        pass


@functools.cache
def _asking(library: Any) -> Any:
    """A `StreamReader` has slots, so only a change of class can wrap its method."""

    async def _wait(self: Any, name: str) -> None:
        if transport := self._protocol.transport:
            self._loop.call_soon(transport.feed)
        await library.StreamReader._wait(self, name)

    return type("StreamReader", (library.StreamReader,), {"__slots__": (), "_wait": _wait})
