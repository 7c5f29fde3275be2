"""Waits for a library to be imported. A Python that imports none loads no more than this."""

import contextlib
import sys

from ...._capture.hooks.imports import ImportWatcher

_NAMES = (
    *("urllib.request", "httpx2", "httpx", "aiohttp", "urllib3", "requests", "pip._vendor.requests"),
    *("websockets.asyncio.client", "websockets.sync.client", "websockets.trio.client"),
    *("websockets.legacy.client", "websocket._core"),
)


def start() -> None:
    ImportWatcher(_NAMES, _hook).start()
    for name in _NAMES:
        if name in sys.modules:
            _hook(name)


def _hook(name: str) -> None:
    with contextlib.suppress(Exception):  # the proxy still sees what it can
        from .libraries import hook

        hook(name)
