"""Finished records leave for the outside from a thread of each sink's own, through a bounded queue."""

import asyncio
import atexit
import concurrent.futures
import inspect
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from asgi_recorder._log import Faults
from asgi_recorder._loops import current_loop
from asgi_recorder._record import Stored
from asgi_recorder._settings import OnRecord
from asgi_recorder._store import Entry

MAX_QUEUE_BYTES = 16 * 2**20
FLUSH_SECONDS = 5.0

_BATCH_BYTES = 1024 * 1024
_LINGER_SECONDS = 0.01
_IDLE_SECONDS = 5.0

_sinks: "weakref.WeakSet[Sink]" = weakref.WeakSet()


class Sink:
    """A subclass gives `write`. When the queue is full, new records are dropped and counted under `name`."""

    name: str

    def __init__(self, resolve: Callable[[Entry], Stored | None], faults: Faults, max_bytes: int) -> None:
        self._resolve = resolve
        self._max_bytes = max_bytes
        self._queue: deque[tuple[Entry, int]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self.faults = faults
        self.queued_bytes = 0
        faults.count(self.name, 0)
        if not _sinks:
            atexit.unregister(_flush_all)
            atexit.register(_flush_all)
        _sinks.add(self)

    def write(self, records: list[Stored]) -> None:
        raise NotImplementedError

    def put(self, entry: Entry) -> None:
        size = entry.size
        with self._changed:
            if self.queued_bytes and self.queued_bytes + size > self._max_bytes:
                self.faults.count(self.name)
                return
            self._queue.append((entry, size))
            self.queued_bytes += size
            if len(self._queue) > 1:
                return
            if self._thread and self._thread.is_alive():
                self._changed.notify_all()
            else:
                self._thread = threading.Thread(target=self._run, name=f"asgi-recorder {self.name}", daemon=True)
                self._thread.start()

    def flush(self, timeout: float = FLUSH_SECONDS) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.queued_bytes, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                    self._thread = None
                    return
            time.sleep(_LINGER_SECONDS)  # waking once for many records costs far less
            while self._queue:
                self._write_batch()

    def _write_batch(self) -> None:
        records, size = [], 0
        while self._queue and size < _BATCH_BYTES:
            entry, entry_size = self._queue.popleft()
            size += entry_size
            if stored := self._resolve(entry):
                records.append(stored)
        try:
            self.write(records)
        except BaseException as error:
            self.faults.report(self.name, error, len(records))
        with self._changed:
            self.queued_bytes -= size
            self._changed.notify_all()


class CallbackSink(Sink):
    """One `on_record` callable. An async one runs on the host's event loop, where its clients and pools live."""

    name = "on_record"

    def __init__(self, callback: OnRecord, resolve: Callable[[Entry], Stored | None], faults: Faults, max_bytes: int):
        super().__init__(resolve, faults, max_bytes)
        self._callback = callback
        self.loop: Any = None

    def write(self, records: list[Stored]) -> None:
        for stored in records:
            try:
                result = self._callback(stored.to_record())
                if inspect.isawaitable(result):
                    _complete(result, self.loop)
            except BaseException as error:
                self.faults.report(self.name, error)

    def put(self, entry: Entry) -> None:
        self.loop = current_loop() or self.loop
        super().put(entry)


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


def _flush_all() -> None:
    deadline = time.monotonic() + FLUSH_SECONDS
    for sink in list(_sinks):
        sink.flush(deadline - time.monotonic())
