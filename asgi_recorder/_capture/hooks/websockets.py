"""The hook for the clients of the `websockets` library.

The client's messages are taken in `send`. The server's are taken in `process_event` as they arrive, so no way to read
them matters, nor how late the caller does so. The connectors are patched only for playback, since SDKs subclass them.
"""

import asyncio
import contextlib
import inspect
import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextvars import Context, copy_context
from functools import partial
from typing import Any
from urllib.parse import unquote

from ..call import Head
from ..socket import Data, HandshakeRefused, Socket, WebSocketClosed
from .hook import Hook, Library
from .sockets import Sockets, proxy_at

_LAST_DATA_OPCODE = 2
_TIMED_OUT = "keepalive ping timeout"


class _Connections:
    """Of one of the library's clients."""

    def __init__(self, hook: Hook, client: Any, when_closed: str) -> None:
        """`when_closed` is the method of a connection that is called once it has ended, in any way."""
        self.rerouted: weakref.WeakSet[Any] = weakref.WeakSet()
        """Connections, or for the sync client their sockets."""
        self.sockets = Sockets(hook, self._head_of)
        self._contexts: weakref.WeakKeyDictionary[Any, Context] = weakref.WeakKeyDictionary()
        """Of each handshake that is under way."""
        self._fragments: weakref.WeakKeyDictionary[Socket, list[bytes]] = weakref.WeakKeyDictionary()
        is_async = inspect.iscoroutinefunction(client.ClientConnection.handshake)
        hook.patch(client.ClientConnection, "handshake", self._wrap_handshake)
        hook.patch(client.ClientConnection, "send", self._wrap_async_send if is_async else self._wrap_send)
        hook.patch(client.ClientConnection, "process_event", self._wrap_process_event)
        hook.patch(client.ClientConnection, when_closed, self._wrap_closed)

    def _head_of(self, connection: Any) -> Head:
        protocol, request, peer = connection.protocol, connection.request, None
        head = _head_at(getattr(protocol, "uri", None) or protocol.wsuri)
        headers = _as_pairs(request.headers) if request else []
        with contextlib.suppress(OSError):
            peer = connection.remote_address
        is_rerouted = connection in self.rerouted or getattr(connection, "socket", None) in self.rerouted
        return head._replace(headers=headers, proxy=proxy_at(peer), is_rerouted=is_rerouted)

    def _wrap_handshake(self, original: Any) -> Any:
        def handshake(connection: Any, *args: Any, **options: Any) -> Any:
            try:
                self.sockets.check(connection)
            except BaseException:
                # The sync client has started a thread, which it stops only after an `Exception`.
                if hasattr(connection, "close_socket"):
                    connection.close_socket()
                raise
            self._contexts[connection] = copy_context()  # the reply is read in another thread, or by the loop
            return original(connection, *args, **options)

        return handshake

    def _wrap_send(self, original: Any) -> Any:
        def send(connection: Any, message: Any, *args: Any, **options: Any) -> Any:
            self.sockets.check(connection)
            if (socket := self.sockets.of(connection)) is None:
                return original(connection, message, *args, **options)
            try:
                return original(connection, _added(socket, message), *args, **options)
            finally:
                socket.read()

        return send

    def _wrap_async_send(self, original: Any) -> Any:
        async def send(connection: Any, message: Any, *args: Any, **options: Any) -> Any:
            self.sockets.check(connection)
            if (socket := self.sockets.of(connection)) is None:
                return await original(connection, message, *args, **options)
            try:
                return await original(connection, _added(socket, message), *args, **options)
            finally:
                socket.read()

        return send

    def _wrap_process_event(self, original: Any) -> Any:
        def process_event(connection: Any, event: Any) -> Any:
            if connection.response is None:
                if (status := getattr(event, "status_code", 0)) == 101 or status >= 400:
                    socket = self._contexts.pop(connection, Context()).run(self.sockets.of, connection)
                    if socket and status != 101:
                        socket.close(HandshakeRefused(status, _as_pairs(event.headers), bytes(event.body or b"")))
            elif socket := self.sockets.of(connection):
                try:
                    self._take_frame(socket, event)
                except Exception as error:
                    socket.abandon(error)
            return original(connection, event)

        return process_event

    def _take_frame(self, socket: Socket, frame: Any) -> None:
        if frame.opcode > _LAST_DATA_OPCODE or not socket.is_open:
            return
        if not frame.fin:
            self._fragments.setdefault(socket, []).append(frame.data)
        else:
            socket.from_server(b"".join([*self._fragments.pop(socket, ()), frame.data]))
            socket.read()

    def _wrap_closed(self, original: Any) -> Any:
        def closed(connection: Any, *args: Any, **options: Any) -> Any:
            self._contexts.pop(connection, None)
            if socket := self.sockets.opened(connection):
                try:
                    socket.close(_why_closed(connection.protocol))
                except Exception as error:
                    socket.abandon(error)
            return original(connection, *args, **options)

        return closed


def _head_at(uri: Any) -> Head:
    scheme = "https" if uri.secure else "http"
    return Head("GET", scheme, uri.host, uri.port, unquote(uri.path), uri.query.encode(), [])


def _as_pairs(headers: Any) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode(errors="replace")) for name, value in headers.raw_items()]


def _why_closed(protocol: Any) -> Exception | None:
    """`None` if the caller has left. The library closes by itself for a message that it refuses, or a silent server."""
    sent, received = protocol.close_sent, protocol.close_rcvd
    if sent and not protocol.close_rcvd_then_sent:
        has_failed = sent.reason == _TIMED_OUT or (
            protocol.parser_exc and not isinstance(protocol.parser_exc, EOFError)
        )
        return WebSocketClosed.by("The client's library", sent.code, sent.reason) if has_failed else None
    return WebSocketClosed.by("The server", *((received.code, received.reason) if received else ()))


def _added(socket: Socket, message: Any) -> Any:
    """What to send in its place. One that comes in fragments is added after the last of them."""
    if isinstance(message, Data):
        socket.from_client(message)
    elif isinstance(message, Iterable) and not isinstance(message, Mapping):
        return _copied(message, partial(_add_joined, socket))
    elif isinstance(message, AsyncIterable):
        return _copied_async(message, partial(_add_joined, socket))
    return message


def _copied(fragments: Iterable[Any], take: Callable[[list[bytes]], None]) -> Iterator[Any]:
    copies = []
    for fragment in fragments:
        copies.append(_as_bytes(fragment))
        yield fragment
    take(copies)


async def _copied_async(fragments: AsyncIterable[Any], take: Callable[[list[bytes]], None]) -> AsyncIterator[Any]:
    copies = []
    async for fragment in fragments:
        copies.append(_as_bytes(fragment))
        yield fragment
    take(copies)


def _add_joined(socket: Socket, copies: list[bytes]) -> None:
    socket.from_client(b"".join(copies))


def _as_bytes(fragment: Any) -> bytes:
    if isinstance(fragment, str):
        return fragment.encode(errors="replace")
    return bytes(fragment) if isinstance(fragment, bytes | bytearray | memoryview) else b""


def _install_asyncio(client: Any, hook: Hook) -> None:
    connections = _Connections(hook, client, "connection_lost")

    def wrap(original: Any) -> Any:
        async def open_connection(connector: Any) -> Any:
            if hook.player is None:
                return await original(connector)
            uri = sys.modules["websockets.uri"].parse_uri(connector.uri)
            if (played := connections.sockets.reroute(_head_at(uri))) is None:
                return await original(connector)
            factory = partial(getattr(connector, "protocol_factory", None) or connector.factory, uri)
            _, connection = await asyncio.get_running_loop().create_connection(factory, sock=played)
            connections.rerouted.add(connection)
            return connection

        return open_connection

    is_renamed = hasattr(client.connect, "open_tcp_connection")  # from 17
    hook.patch(client.connect, "open_tcp_connection" if is_renamed else "create_connection", wrap)


def _install_sync(client: Any, hook: Hook) -> None:
    connections = _Connections(hook, client, "close_socket")

    def wrap_open(original: Any) -> Any:
        def open_socket(connector: Any, *args: Any) -> Any:
            if hook.player is None or (played := connections.sockets.reroute(_head_at(connector.ws_uri))) is None:
                return original(connector, *args)
            connections.rerouted.add(played)
            return played

        return open_socket

    def wrap_tls(original: Any) -> Any:
        return lambda connector, sock, *args: sock if sock in connections.rerouted else original(connector, sock, *args)

    if hasattr(client, "reconnect"):  # before 17 it connects in a function, which others have imported by name
        hook.patch(client.reconnect, "open_socket", wrap_open)
        hook.patch(client.reconnect, "enable_tls", wrap_tls)


def _install_trio(client: Any, hook: Hook) -> None:
    _Connections(hook, client, "close_stream")


CLIENTS = (
    Library("websockets.asyncio.client", (13, 1), (18, 0), _install_asyncio),
    Library("websockets.sync.client", (13, 1), (18, 0), _install_sync),
    Library("websockets.trio.client", (17, 0), (18, 0), _install_trio),
)
