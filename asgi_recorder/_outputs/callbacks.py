"""`on_record`."""

import asyncio
import concurrent.futures
import inspect
import sys
import threading
from collections.abc import Awaitable
from typing import Any

import anyio

from asgi_recorder._outputs.base import Output
from asgi_recorder._record.captured import Headers
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import current_loop
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._settings import OnRecord, Settings


class Callback(Output):
    """One callable. An async one runs on the event loop that served the request, where the host's pools live."""

    def __init__(self, callback: OnRecord, settings: Settings, faults: Faults) -> None:
        self.queue = WriteQueue("on_record", self._write, faults, settings.max_bytes)
        self._callback, self._faults = callback, faults

    def context(self, known: Any, headers: Headers) -> Any:
        return current_loop() or known

    def _write(self, items: list[tuple[Stored, Any]]) -> None:
        for stored, loop in items:
            try:
                result = self._callback(stored.to_record())
                if inspect.isawaitable(result):
                    _complete(result, loop)
            except BaseException as error:
                self._faults.report("on_record", error)


def _complete(awaitable: Awaitable[object], loop: Any) -> None:
    """Awaits on `loop` from another thread; or on a loop of its own, when there is none or it has ended."""
    once = threading.Lock()

    async def run() -> None:
        if once.acquire(blocking=False):
            await awaitable

    if isinstance(loop, asyncio.AbstractEventLoop):
        done: concurrent.futures.Future[asyncio.Task[None]] = concurrent.futures.Future()
        if loop.is_running():
            loop.call_soon_threadsafe(lambda: loop.create_task(run()).add_done_callback(done.set_result))
        while loop.is_running() and not done.done():
            concurrent.futures.wait([done], 0.1)
        if once.locked():
            done.result(0).result()
    elif loop is not None:
        trio = sys.modules["trio"]
        try:
            trio.from_thread.run(run, trio_token=loop)
        except trio.RunFinishedError:
            if once.locked():
                raise
    if not once.locked():
        anyio.run(run)
