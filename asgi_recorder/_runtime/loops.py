"""Crossing between threads and event loops, on asyncio and trio, with no need of a lifespan."""

import asyncio
import contextlib
import sys
import threading
from concurrent.futures import Future
from time import perf_counter, sleep
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

SLICE_SECONDS = 0.002
"""How long the recorder works before it lets the event loop go on."""


def current_loop() -> Any:
    """The running asyncio loop, or trio's token, or `None`."""
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop()
    with contextlib.suppress(RuntimeError, KeyError):
        return sys.modules["trio"].lowlevel.current_trio_token()
    return None


class Waker:
    """Lets any thread wake one task. Wakes that come while it is awake merge into one."""

    def __init__(self) -> None:
        loop = current_loop()
        self._call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._thread = threading.get_ident()
        self._event = anyio.Event()
        self._woken = False

    def wake(self) -> None:
        if self._woken:
            return
        if threading.get_ident() != self._thread:
            return self.wake_soon()
        self._woken = True
        with contextlib.suppress(RuntimeError):  # its loop has ended
            self._event.set()

    def wake_soon(self) -> None:
        """Safe in a signal handler too."""
        self._woken = True
        with contextlib.suppress(RuntimeError):
            self._call_soon(lambda: self._event.set())

    async def wait(self) -> None:
        await self._event.wait()
        self._event = anyio.Event()
        self._woken = False


async def result_of(future: Future[T]) -> T:
    waker = Waker()
    future.add_done_callback(lambda _: waker.wake())
    try:
        while not future.done():
            await waker.wait()
    finally:
        future.cancel()
    return future.result()


class Pace:
    """In a long loop, `await pace.yield_if_due()` lets other tasks run once a slice of time is used."""

    def __init__(self) -> None:
        self._until = perf_counter() + SLICE_SECONDS

    async def yield_if_due(self) -> None:
        if perf_counter() > self._until:
            await anyio.sleep(0)
            self._until = perf_counter() + SLICE_SECONDS


class ThreadPace:
    """The same for a long loop in another thread.

    Without it, each system call of the event loop waits 5 ms to get the GIL back. It waits far longer for a thread that
    lets go of the GIL often and briefly, as `zlib` and `sqlite3` do, since that is never asked to give it up.
    """

    def __init__(self) -> None:
        self._until = perf_counter() + SLICE_SECONDS / 2

    def pause_if_due(self) -> None:
        if perf_counter() > self._until:
            sleep(0.0001)
            self._until = perf_counter() + SLICE_SECONDS / 2
