"""Taps a marked inbound request, once the start of its body shows that it is a call."""

from starlette.types import Message, Receive, Scope, Send

from asgi_recorder._apis.sorting import Sort
from asgi_recorder._capture.asgi import Tap
from asgi_recorder._capture.inbound import Inbound
from asgi_recorder._capture.undecided import Undecided


class LateTap:
    """Until then, and if it is no call, it is a request like any other that is not recorded."""

    def __init__(self, inbound: Inbound, scope: Scope, receive: Receive, send: Send) -> None:
        self._inbound, self._scope, self._receive, self._send = inbound, scope, receive, send
        self._undecided = Undecided(self._begin, lambda error: inbound.capture.faults.report("internal", error))
        self._tap: Tap | None = None

    async def receive(self) -> Message:
        if self._tap:
            return await self._tap.receive()
        message = await self._receive()
        try:
            if message["type"] == "http.request":
                self._undecided.request_data(bytes(message.get("body") or b""), not message.get("more_body"))
            elif message["type"] == "http.disconnect":
                self._undecided.end()
        except Exception as error:
            self._undecided.abandon(error)
        return message

    async def send(self, message: Message) -> None:
        if self._tap:
            return await self._tap.send(message)
        self._undecided.discard()
        return await self._send(message)

    def _begin(self, sort: Sort) -> Tap | None:
        if sort is not Sort.CALL:
            return None
        inbound = self._inbound
        given = [inbound.annotations] if inbound.annotations else []
        self._tap = inbound.tap = Tap(inbound.capture, inbound.head(), self._scope, given, self._receive, self._send)
        return self._tap
