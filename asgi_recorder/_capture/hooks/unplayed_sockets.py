"""Keeps models' sockets off the network in playback, for the clients whose sockets are not recorded or played."""

import sys
from typing import Any
from urllib.parse import unquote, urlsplit

from ..call import Head
from .hook import Hook, Library


def _head_at(url: str) -> Head:
    parts = urlsplit(url)
    scheme = "https" if parts.scheme == "wss" else "http"
    return Head("GET", scheme, parts.hostname or "", parts.port, unquote(parts.path), parts.query.encode(), [])


def _install_legacy(client: Any, hook: Hook) -> None:
    def wrap(original: Any) -> Any:
        async def connect(connector: Any) -> Any:
            if (player := hook.player) is not None and player.plays_socket(head := _head_at(connector._uri)):
                player.stop_socket(head)
            return await original(connector)

        return connect

    hook.patch(client.Connect, "__await_impl__", wrap)


def _install_websocket_client(core: Any, hook: Hook) -> None:
    def wrap(original: Any) -> Any:
        def connect(socket: Any, url: str, **options: Any) -> Any:
            if (player := hook.player) is not None and player.plays_socket(head := _head_at(url)):
                player.stop_socket(head._replace(proxy=_proxy_for(head, options)))
            return original(socket, url, **options)

        return connect

    hook.patch(core.WebSocket, "connect", wrap)


def _proxy_for(head: Head, options: dict[str, Any]) -> tuple[str, int] | None:
    """Under `run` it finds the proxy in the environment, and its socket is played there."""
    given = (options.get(f"http_{name}") for name in ("proxy_host", "proxy_port", "proxy_auth", "no_proxy"))
    host, port, _ = sys.modules["websocket._url"].get_proxy_info(head.host, head.scheme == "https", *given)
    return (host, port) if host else None


CLIENTS = (
    Library("websockets.legacy.client", (10, 0), (18, 0), _install_legacy),
    Library("websocket._core", (0, 50), (2, 0), _install_websocket_client),
)
