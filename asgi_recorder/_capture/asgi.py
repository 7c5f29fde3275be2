"""The tap on one request's `receive` and `send`. It passes every message on at once, as it is."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeGuard

from starlette.types import Message, Receive, Scope, Send

from asgi_recorder._build.annotations import Annotations
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import RECEIVING, REPLYING, SENDING_LAST, InFlight
from asgi_recorder._record.captured import Captured

BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


def is_read_once(headers: Any) -> TypeGuard[Iterable[Any]]:
    """ASGI allows any iterable of headers. One that reading would use up has to be passed on as a list."""
    return type(headers) is not list and isinstance(headers, Iterable) and not isinstance(headers, Collection)


class Tap(InFlight):
    def __init__(
        self,
        capture: Capture[InFlight],
        captured: Captured,
        scope: Scope,
        given: Sequence[Annotations],
        receive: Receive,
        send: Send,
    ) -> None:
        super().__init__(capture, captured, scope.get("query_string") or b"", given)
        self._receive, self._send, self._status = receive, send, 0

    async def receive(self) -> Message:
        message = await self._receive()
        try:
            if message["type"] == "http.request":
                self.request_data(bytes(message.get("body") or b""), not message.get("more_body"))
            elif message["type"] == "http.disconnect" and self.state < SENDING_LAST:
                self.end()
        except Exception as error:
            self.abandon(error)
        return message

    async def send(self, message: Message) -> None:
        # An outer layer may edit the message, so all that is needed is taken first.
        if "headers" in message and is_read_once(message["headers"]):
            message = {**message, "headers": list(message["headers"])}
        chunk, is_due = message.get("body") or b"", False
        try:
            if (kind := message["type"]) == "http.response.start":
                self._status = message["status"]
                self.response_start(self._status, message.get("headers"))
            elif kind in BODY_MESSAGES:
                if kind != "http.response.body":
                    self.annotate({}, is_cut=True)
                if self.state is RECEIVING:
                    self.request_data(b"", True)
                is_due = self.response_data(chunk if type(chunk) is bytes else bytes(memoryview(chunk)))
                if not message.get("more_body") and self.state is REPLYING:
                    self.state = SENDING_LAST
        except Exception as error:
            self.abandon(error)
        try:
            await self._send(message)
        except OSError:  # how servers of ASGI 2.4 say that the client has gone
            self.unsend(chunk)
            self.end()
            raise
        if is_due:
            self.drain()
        if self.state is SENDING_LAST:
            # A framework sends its own bare 500 page while it handles the exception that tells more.
            self.end(True, sys.exception() if self._status == 500 else None)
