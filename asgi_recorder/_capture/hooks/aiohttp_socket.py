"""The hook for aiohttp's WebSocket client. It sees the server's messages as the caller receives them."""

import contextlib
import weakref
from contextvars import ContextVar
from typing import Any

from ..call import Head
from ..socket import Data, HandshakeRefused, Socket, WebSocketClosed
from .hook import Hook
from .once import wrap_once
from .sockets import Sockets, proxy_at

_is_receiving = ContextVar("asgi_recorder_receiving", default=False)


class ClientSockets:
    def __init__(self, library: Any, hook: Hook) -> None:
        self._library, self._sockets = library, Sockets(hook, self._head_of)
        self._rerouted: weakref.WeakSet[Any] = weakref.WeakSet()
        """The protocols of connections."""
        response = library.ClientWebSocketResponse
        for name in ("send_str", "send_bytes", "send_frame"):
            if hasattr(response, name):
                hook.patch(response, name, self._wrap_send)
        hook.patch(response, "receive", self._wrap_receive)
        hook.patch(response, "close", self._wrap_close)

    async def connect_to_player(self, connector: Any, request: Any, head: Head) -> Any:
        """What a connector's `connect` gives, or `None` for a request that is to be sent."""
        if request.headers.get("Upgrade", "").lower() != "websocket":
            return None
        if (played := self._sockets.reroute(_with_scheme(head))) is None:
            return None
        _, protocol = await request.loop.create_connection(connector._factory, sock=played)
        self._rerouted.add(protocol)
        return self._library.connector.Connection(connector, request.connection_key, protocol, request.loop)

    def watch_handshake(self, request: Any, head: Head) -> None:
        """The library does not wait for the body of a refusal, so the record has what came with its head."""

        async def send(original: Any, *args: Any, **options: Any) -> Any:
            response = await original(*args, **options)
            wrap_once(response, "start", start)
            return response

        async def start(original: Any, *args: Any, **options: Any) -> Any:
            response = await original(*args, **options)
            if response.status >= 400:
                headers = [pair for pair in response.raw_headers if pair[0].lower() != b"content-encoding"]
                body = b"".join(getattr(response.content, "_buffer", ()))
                self._sockets.refuse(_with_scheme(head), HandshakeRefused(response.status, headers, body))
            return response

        wrap_once(request, "send", send)

    def _head_of(self, response: Any) -> Head:
        info, connection = response._response.request_info, response._conn
        url, peer = info.url, proxy_at(response.get_extra_info("peername"))
        headers = [(name.lower().encode(), value.encode(errors="replace")) for name, value in info.headers.items()]
        head = Head("GET", url.scheme, url.raw_host, url.port, url.path, url.raw_query_string.encode(), headers, peer)
        return _with_scheme(head)._replace(is_rerouted=bool(connection) and connection.protocol in self._rerouted)

    def _wrap_send(self, original: Any) -> Any:
        async def send(response: Any, *args: Any, **options: Any) -> Any:
            self._sockets.check(response)
            if (socket := self._sockets.of(response)) is None:
                return await original(response, *args, **options)
            if isinstance(message := args[0] if args else options.get("data", options.get("message")), Data):
                socket.from_client(message)
            try:
                return await original(response, *args, **options)
            finally:
                socket.read()

        return send

    def _wrap_receive(self, original: Any) -> Any:
        async def receive(response: Any, *args: Any, **options: Any) -> Any:
            if (socket := self._sockets.of(response)) is None:
                return await original(response, *args, **options)
            # It calls `close` itself once the server has left, before it tells why.
            token = _is_receiving.set(True)
            try:
                message = await original(response, *args, **options)
            finally:
                with contextlib.suppress(ValueError):  # the garbage collector closes a coroutine in another context
                    _is_receiving.reset(token)
            try:
                _take(socket, message)
            except Exception as error:
                socket.abandon(error)
            return message

        return receive

    def _wrap_close(self, original: Any) -> Any:
        async def close(response: Any, *args: Any, **options: Any) -> Any:
            if (socket := self._sockets.opened(response)) and not _is_receiving.get():
                socket.close()
            return await original(response, *args, **options)

        return close


def _take(socket: Socket, message: Any) -> None:
    if (kind := message.type.name) in ("TEXT", "BINARY"):
        socket.from_server(message.data)
        socket.read()
    elif kind == "CLOSE":
        socket.close(WebSocketClosed.by("The server", message.data, message.extra or ""))
    elif kind in ("CLOSED", "ERROR"):
        socket.close(message.data if isinstance(message.data, Exception) else WebSocketClosed.by("The server"))


def _with_scheme(head: Head) -> Head:
    return head._replace(scheme={"ws": "http", "wss": "https"}.get(head.scheme, head.scheme))
