"""What the hooks for WebSocket clients share."""

import socket
import weakref
from collections.abc import Callable
from typing import Any

from ..._runtime.own_work import is_own_work
from ..call import Head
from ..socket import HandshakeRefused, Socket
from .hook import Hook


class Sockets:
    """The `Socket` of each of a library's connections. Once the hook has gone, their open calls end as left."""

    def __init__(self, hook: Hook, head_of: Callable[[Any], Head]) -> None:
        self._hook, self._head_of = hook, head_of
        self._known: weakref.WeakKeyDictionary[Any, Socket | None] = weakref.WeakKeyDictionary()
        self._allowed: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        """The player that has let each connection send."""

    def of(self, connection: Any) -> Socket | None:
        """It is opened when it is first asked for, since a connection may be older than the hook."""
        try:
            return self._known[connection]
        except KeyError:
            return self._known.setdefault(connection, self._open(lambda: self._head_of(connection)))

    def opened(self, connection: Any) -> Socket | None:
        return self._known.get(connection)

    def refuse(self, head: Head, refusal: HandshakeRefused) -> None:
        """Of a handshake for which the library makes no connection."""
        if socket := self._open(lambda: head):
            socket.close(refusal)

    def reroute(self, head: Head) -> socket.socket | None:
        """A connection to the player, if that is to answer in the place of this socket's server."""
        player = self._hook.player
        return player.reroute(head) if player is not None and player.plays_socket(head) else None

    def check(self, connection: Any) -> None:
        """Before anything is sent. It raises for a connection that leads to a server, but was to be played."""
        if (player := self._hook.player) is not None and self._allowed.get(connection) is not player:
            if not (head := self._head_of(connection)).is_rerouted and player.plays_socket(head):
                player.stop_socket(head)
            self._allowed[connection] = player

    def _open(self, head: Callable[[], Head]) -> Socket | None:
        hook = self._hook
        try:
            if hook.sinks and hook.open_socket and not is_own_work.get():
                return hook.open_socket(head(), lambda: hook.sinks)
        except Exception as error:
            hook.report(error)
        return None


def proxy_at(peer: Any) -> tuple[str, int | None] | None:
    """By the address of a connection's other end. It is the server's own where there is no proxy."""
    return (peer[0], peer[1]) if isinstance(peer, tuple) else None
