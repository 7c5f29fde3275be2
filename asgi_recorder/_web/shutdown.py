"""Ends open feeds when the server is told to stop.

uvicorn waits for open connections before it begins lifespan shutdown, so a feed would hold it for ever. While a
feed is open, our handler therefore stands in front of the server's own for SIGTERM and SIGINT. Only the main
thread can set one; a server in another thread needs `max_stream_seconds`.
"""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType
from typing import Any

from asgi_recorder._runtime.loops import Waker

# A client that reconnects at once must not get in before the server has closed its socket.
_REFUSE_SECONDS = 2.0

_wakers: set[Waker] = set()
_signalled_at = -math.inf

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_wakers.clear)


class _Handler:
    def __init__(self, previous: Callable[[int, FrameType | None], Any]) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _signalled_at
        _signalled_at = monotonic()
        for waker in list(_wakers):
            waker.wake_soon()
        self.previous(number, frame)


def is_stopping() -> bool:
    return monotonic() - _signalled_at < _REFUSE_SECONDS


@contextmanager
def on_shutdown() -> Iterator[Waker]:
    """Gives a waker that is woken by the signal."""
    waker = Waker()
    if threading.current_thread() is not threading.main_thread():
        yield waker
        return
    _wakers.add(waker)
    _chain(True)
    try:
        yield waker
    finally:
        _wakers.discard(waker)
        if not _wakers:
            _chain(False)


def _chain(wanted: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        handler = signal.getsignal(number)
        if isinstance(handler, _Handler):
            if not wanted:
                signal.signal(number, handler.previous)
        elif wanted and callable(handler):
            signal.signal(number, _Handler(handler))
