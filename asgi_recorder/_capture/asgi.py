"""The tap on one request's `receive` and `send`. It passes every message on at once, as it is."""

import sys
from collections.abc import Collection, Iterable
from time import perf_counter
from typing import Any, TypeGuard

from starlette.types import Message, Receive, Send

from asgi_recorder._capture.in_flight import REPLYING, SENDING_LAST, InFlight
from asgi_recorder._record.captured import CHUNK_OVERHEAD


def is_read_once(headers: Any) -> TypeGuard[Iterable[Any]]:
    """ASGI allows any iterable of headers. One that reading would use up has to be passed on as a list."""
    return isinstance(headers, Iterable) and not isinstance(headers, Collection)


class Tap(InFlight):
    __slots__ = ("server_receive", "server_send")

    # The middleware sets these.
    server_receive: Receive
    server_send: Send

    async def receive(self) -> Message:
        message = await self.server_receive()
        try:
            if type(chunk := message.get("body")) is bytes:
                self.request_data(chunk, not message.get("more_body"))
            elif message["type"] == "http.request":
                self.request_data(bytes(chunk or b""), not message.get("more_body"))
            elif message["type"] == "http.disconnect" and self.state < SENDING_LAST:
                self.end()
        except Exception as error:
            self.abandon(error)
        return message

    async def send(self, message: Message) -> None:
        # An outer layer may edit the message, so all that is needed is taken first.
        chunk = message.get("body")
        if type(chunk) is bytes and self.state is REPLYING:
            chunks = self._response  # `response_data`, written out: this runs for every token
            chunks.append(perf_counter())
            chunks.append(chunk)
            self._added += len(chunk) + CHUNK_OVERHEAD
            if not message.get("more_body"):
                self.state = SENDING_LAST
        else:
            if type(headers := message.get("headers")) is not list and is_read_once(headers):
                message = {**message, "headers": (headers := list(headers))}
            try:
                if message["type"] == "http.response.start":
                    self.response_start(message["status"], headers)
                else:
                    self._note_unusual(message)
            except Exception as error:
                self.abandon(error)
        try:
            await self.server_send(message)
        except OSError:  # how servers of ASGI 2.4 say that the client has gone
            self.unsend(chunk)
            self.end()
            raise
        if self._added > self._checkpoint:
            self.drain()
        if self.state is SENDING_LAST:
            # A framework sends its own bare 500 page while it handles the exception that tells more.
            self.end(True, sys.exception() if self._reply[0] == 500 else None)

    def _note_unusual(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            self.response_data(bytes(memoryview(message.get("body") or b"")))
        elif message["type"] in ("http.response.pathsend", "http.response.zerocopysend"):
            self.annotate({}, is_cut=True)
        else:
            return
        self.request_data(b"", True)
        if not message.get("more_body") and self.state is REPLYING:
            self.state = SENDING_LAST
