"""The tap on one request's `receive` and `send`. It passes every message on at once, as it is."""

import sys
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from starlette.types import Message, Receive, Send

from asgi_recorder._capture.in_flight import ENDED, REPLYING, InFlight
from asgi_recorder._records.captured import CHUNK_OVERHEAD

current: ContextVar[InFlight | None] = ContextVar("asgi_recorder", default=None)


def annotate(**values: Any) -> None:
    """Adds JSON values to the record of the request being served. Does nothing where there is none.

    A dict under the key `config` becomes the `config` of the model's group.
    """
    if exchange := current.get():
        exchange.annotate(values)


class Tap(InFlight):
    __slots__ = ("is_closing", "server_receive", "server_send")

    # The middleware sets these.
    server_receive: Receive
    server_send: Send
    is_closing: bool

    async def receive(self) -> Message:
        message = await self.server_receive()
        try:
            if message["type"] == "http.request":
                chunk = message.get("body") or b""
                self.request_data(chunk if type(chunk) is bytes else bytes(chunk), not message.get("more_body"))
            # Servers report a disconnect after a normal end too, even while the last send is under way.
            elif message["type"] == "http.disconnect" and not self.is_closing:
                self.end()
        except Exception as error:
            if self.state < ENDED:
                self.abandon(error)
        return message

    async def send(self, message: Message) -> None:
        # An outer layer may edit the message, so all that is needed is taken first.
        if message.get("more_body") and type(chunk := message.get("body")) is bytes and self.state is REPLYING:
            # `response_data`, written out: this runs for every token.
            self._times.append(perf_counter())
            self._response.append(chunk)
            self._queued += len(chunk) + CHUNK_OVERHEAD
            try:
                await self.server_send(message)
            except OSError:
                self._refused(chunk)
                raise
            if self._queued > self._checkpoint:
                self.drain()
            return None

        if self.state >= ENDED:
            return await self.server_send(message)
        chunk, is_due, is_last = b"", False, False
        try:
            kind = message["type"]
            if kind == "http.response.body":
                chunk = message.get("body", b"")
                if type(chunk) is not bytes:
                    chunk = bytes(memoryview(chunk or b""))
                is_due = self.response_data(chunk)
                is_last = not message.get("more_body")
            elif kind == "http.response.start":
                self.response_start(message["status"], message.get("headers"))
            elif kind in ("http.response.pathsend", "http.response.zerocopysend"):
                self._is_cut = True
                is_last = not message.get("more_body")
        except Exception as error:
            self.abandon(error)

        self.is_closing = is_last
        try:
            await self.server_send(message)
        except OSError:
            self._refused(chunk)
            raise
        if is_due:
            self.drain()
        if is_last:
            # A framework sends its own bare 500 page while it handles the exception that tells more.
            self.end(True, sys.exception() if self._status == 500 else None)
        return None

    def _refused(self, chunk: bytes) -> None:
        """An `OSError` is how servers of ASGI 2.4 say that the client has gone."""
        self.unsend(chunk)
        self.end()
