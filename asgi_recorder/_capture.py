"""The tap on one request's `receive` and `send`. It passes every message on at once, as it is."""

import sys
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from starlette.types import Message, Receive, Send

from asgi_recorder._body import CHUNK_OVERHEAD, Body
from asgi_recorder._exchange import Exchange

current: ContextVar["Tap | None"] = ContextVar("asgi_recorder", default=None)


def annotate(**values: Any) -> None:
    """Adds JSON values to the record of the request being served. Does nothing where there is none.

    A dict under the key `config` becomes the `config` of the model's group.
    """
    if (tap := current.get()) and tap.exchange:
        tap.exchange.annotate(values)


class Tap:
    __slots__ = ("_is_closing", "_receive", "_send", "_stream", "exchange")

    def __init__(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        # Let go of at the end: the host's background tasks and timers keep the context, and so this tap, alive.
        self.exchange: Exchange | None = exchange
        self._receive = receive
        self._send = send
        self._is_closing = False
        self._stream: Body | None = None

    def end(self, error: BaseException | None = None) -> None:
        """Ends an exchange whose reply is not whole."""
        if exchange := self.exchange:
            self.exchange = self._stream = None
            exchange.end(False, error)

    async def receive(self) -> Message:
        message = await self._receive()
        if exchange := self.exchange:
            try:
                if message["type"] == "http.request":
                    chunk = message.get("body") or b""
                    exchange.request_data(chunk if type(chunk) is bytes else bytes(chunk), not message.get("more_body"))
                # Servers report a disconnect after a normal end too, even while the last send is under way.
                elif message["type"] == "http.disconnect" and not self._is_closing:
                    self.end()
            except Exception as error:
                exchange.abandon(error)
        return message

    async def send(self, message: Message) -> None:
        # An outer layer may edit the message, so all that is needed is taken first.
        body = self._stream
        if body is not None and type(chunk := message.get("body")) is bytes and message.get("more_body"):
            # `Exchange.response_data`, written out: this runs for every token.
            if (times := body.times) is not None:
                times.append(perf_counter())
            body.chunks.append(chunk)
            body.queued = queued = body.queued + len(chunk) + CHUNK_OVERHEAD
            try:
                await self._send(message)
            except OSError:
                self._refused(chunk)
                raise
            if queued > body.checkpoint:
                self._tend()
            return None

        exchange = self.exchange
        if exchange is None:
            return await self._send(message)
        chunk, is_due, is_last = b"", False, False
        try:
            kind = message["type"]
            if kind == "http.response.body":
                chunk = message.get("body", b"")
                if type(chunk) is not bytes:
                    chunk = bytes(memoryview(chunk or b""))
                is_due = exchange.response_data(chunk)
                is_last = not message.get("more_body")
                self._stream = None if is_last or exchange.ended else exchange.response
            elif kind == "http.response.start":
                self._stream = None
                exchange.response_start(message["status"], message.get("headers"))
            elif kind in ("http.response.pathsend", "http.response.zerocopysend"):
                exchange.incomplete = True
                is_last = not message.get("more_body")
        except Exception as error:
            exchange.abandon(error)

        self._is_closing = is_last
        try:
            await self._send(message)
        except OSError:
            self._refused(chunk)
            raise
        if is_due:
            self._tend()
        if is_last:
            self.exchange = self._stream = None
            # A framework sends its own bare 500 page while it handles the exception that tells more.
            exchange.end(True, sys.exception() if exchange.status == 500 else None)
        return None

    def _tend(self) -> None:
        if exchange := self.exchange:
            exchange.tend(exchange.response)
            if exchange.ended:
                self.exchange = self._stream = None

    def _refused(self, chunk: bytes) -> None:
        """An `OSError` is how servers of ASGI 2.4 say that the client has gone."""
        if self.exchange:
            self.exchange.unsend(chunk)
            self.end()
