"""The tap on one WebSocket's `receive` and `send`. It passes every message on at once, as it is.

A socket is the cause of the calls that are made while it is served, and also of those that it carries.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from asgi_recorder._apis import session_for
from asgi_recorder._apis.paths import WEBSOCKET
from asgi_recorder._capture.annotated import Block, blocks
from asgi_recorder._capture.asgi import is_read_once
from asgi_recorder._capture.call import SELECTED_AS, Head
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.inbound import Inbound
from asgi_recorder._capture.socket import Data, HandshakeRefused, WebSocketClosed
from asgi_recorder._capture.socket_tap import SocketTap, head_of_calls, query_of

_MAX_REFUSAL_BYTES = 64 * 1024


class ServedSocket:
    """It also notes how a socket goes that is not recorded."""

    __slots__ = ("_inbound", "_receive", "_refusal", "_send", "_tap")

    def __init__(self, inbound: Inbound, tap: SocketTap | None, receive: Receive, send: Send) -> None:
        self._inbound, self._tap, self._receive, self._send = inbound, tap, receive, send
        self._refusal: HandshakeRefused | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message.get("type") == "websocket.disconnect":
            self._note_client_left()
        elif tap := self._tap:
            _add(tap, tap.from_client, message)
            tap.read()
        return message

    async def send(self, message: Message) -> None:
        # An outer layer may edit the message, so all that is needed is taken first.
        tap = self._tap
        closed: Exception | None = None
        if (kind := message.get("type")) == "websocket.send":
            if tap:
                _add(tap, tap.from_server, message)
        elif kind == "websocket.close":
            code, reason = message.get("code", 1000), message.get("reason") or ""
            if self._inbound.status:
                closed = WebSocketClosed.by("The app", code, reason)
            else:
                self._inbound.status, closed = 403, HandshakeRefused(403, body=str(reason).encode(errors="replace"))
        elif kind in ("websocket.accept", "websocket.http.response.start"):
            self._inbound.status = message.get("status", 101)
        if tap and kind in ("websocket.http.response.start", "websocket.http.response.body"):
            closed = self._note_refusal(tap, message)
        try:
            await self._send(message)
        except OSError:  # how servers of ASGI 2.4 say that the client has gone
            self._note_client_left()
            raise
        if tap:
            tap.close(closed) if closed else tap.read()

    def end(self, error: BaseException | None) -> None:
        """When the app has returned, or has raised. One that was cancelled has not failed."""
        if self._tap and not self._inbound.status and isinstance(error, Exception):
            refusal = HandshakeRefused(500)
            refusal.__cause__ = error
            self._tap.close(refusal)
        elif self._tap:
            self._tap.close(error if isinstance(error, Exception) else None if error else WebSocketClosed.by("The app"))
        self._inbound.end(error)

    def _note_refusal(self, tap: SocketTap, message: Message) -> HandshakeRefused | None:
        """Gives it once it is whole."""
        try:
            if (refusal := self._refusal) is None:
                headers = () if is_read_once(message.get("headers")) else message.get("headers") or ()
                self._refusal = HandshakeRefused(self._inbound.status, headers)
                return None
            refusal.body += bytes(message.get("body") or b"")[: _MAX_REFUSAL_BYTES - len(refusal.body)]
            return None if message.get("more_body") else refusal
        except Exception as error:
            tap.abandon(error)
            return None

    def _note_client_left(self) -> None:
        self._inbound.has_client_left = True
        if self._tap:
            self._tap.close()


def _add(tap: SocketTap, add: Callable[[Data], None], message: Message) -> None:
    try:
        if data := message.get("text") or message.get("bytes"):
            add(data)
    except Exception as error:
        tap.abandon(error)


def open_served_tap(inbound: Inbound, scope: Scope) -> SocketTap | None:
    """`None` for a socket that is not recorded."""
    try:
        return _open_tap(inbound, scope) if session_for(inbound.path, None) else None
    except Exception as error:
        inbound.capture.faults.report("internal", error)
        return None


def _open_tap(inbound: Inbound, scope: Scope) -> SocketTap | None:
    head = Head("GET", "http", "", None, scope["path"], scope.get("query_string") or b"", [])
    if (session := session_for(head.path, query_of(head))) is None:
        return None
    if is_read_once(headers := scope.get("headers")):
        scope["headers"] = headers = list(headers)
    # A rule that is a function is written for HTTP, and is shown the calls as they are recorded.
    as_call = {**scope, "type": "http", "method": "POST", SELECTED_AS: WEBSOCKET}
    if not inbound.capture.selects(as_call):
        return None
    inbound.head().gateway = {}
    sinks = (_ServedSink(inbound.capture, inbound=inbound),)
    head = head._replace(headers=[(bytes(name).lower(), bytes(value)) for name, value in headers or ()])
    return SocketTap(session, head_of_calls(head), lambda: sinks)


@dataclass(frozen=True, slots=True, kw_only=True)
class _ServedSink(CaptureSink):
    inbound: Inbound = field(compare=False)

    def begin(self, head: Head) -> InFlight:
        inbound = self.inbound
        captured = self.capture.captured_from(head.scope() | {"root_path": inbound.root_path})
        captured.note_socket(head.socket)
        self.tie(captured, inbound)
        captured.gateway = inbound.head().gateway
        call = _ServedCall(self.capture, captured, head.query, inbound.values_for_call(blocks.get()))
        call.inbound, call.blocks = inbound, blocks.get()
        return call


class _ServedCall(InFlight):
    """The app can annotate a call only once it has received it, which is after the call has begun."""

    inbound: Inbound
    blocks: tuple[Block, ...]

    def end(self, *arguments: Any, **options: Any) -> None:
        for annotations in self.inbound.values_for_call(self.blocks) if self.inbound.annotations else ():
            self.annotate(annotations)
        super().end(*arguments, **options)
