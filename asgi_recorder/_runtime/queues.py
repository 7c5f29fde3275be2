"""A bounded queue with a thread of its own, which writes records in batches."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from asgi_recorder._runtime.log import Faults, logger

T = TypeVar("T")

FLUSH_SECONDS = 5.0

_MAX_QUEUE_BYTES = 32 * 2**20
_BATCH_BYTES = 1024 * 1024
_LINGER_SECONDS = 0.05
_IDLE_SECONDS = 5.0

_queues: "weakref.WeakSet[WriteQueue[Any]]" = weakref.WeakSet()


class WriteQueue(Generic[T]):
    """When it is full, new records are dropped, and counted under `name`."""

    def __init__(self, name: str, write: Callable[[list[T]], None], faults: Faults, max_bytes: int) -> None:
        self.name, self._write, self._faults = name, write, faults
        self._max_bytes = min(max_bytes, _MAX_QUEUE_BYTES)
        self._queue: deque[tuple[T, int]] = deque()
        self._changed = threading.Condition()
        self._write_now = threading.Event()
        self._thread: threading.Thread | None = None
        self._accepted = self._written = 0
        self._bytes = 0
        faults.count(self.name, 0)
        atexit.unregister(_flush_at_exit)
        atexit.register(_flush_at_exit)
        _queues.add(self)

    @property
    def queued(self) -> int:
        return self._accepted - self._written

    def put(self, item: T, size: int) -> bool:
        with self._changed:
            if self._bytes and self._bytes + size > self._max_bytes:
                self._faults.count(self.name)
                return False
            self._queue.append((item, size))
            self._accepted += 1
            self._bytes += size
            if len(self._queue) == 1:
                self._wake_thread()
            return True

    def flush(self, timeout: float) -> bool:
        """Waits until all that is queued now has been written."""
        with self._changed:
            due = self._accepted
            if self._written < due:
                self._write_now.set()
            return self._changed.wait_for(lambda: self._written >= due, timeout)

    def _wake_thread(self) -> None:
        if self._thread and self._thread.is_alive():
            self._changed.notify_all()
        else:
            self._thread = threading.Thread(target=self._run, name=f"asgi-recorder {self.name}", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                    self._thread = None
                    return
            self._write_now.wait(_LINGER_SECONDS)  # waking once for many records costs far less
            self._write_now.clear()
            while self._write_batch() >= _BATCH_BYTES:
                pass

    def _write_batch(self) -> int:
        items, size = [], 0
        while self._queue and size < _BATCH_BYTES:
            item, item_size = self._queue.popleft()
            items.append(item)
            size += item_size
        try:
            if items:
                self._write(items)
        except BaseException as error:
            self._faults.report(self.name, error, len(items))
        with self._changed:
            self._bytes -= size
            self._written += len(items)
            self._changed.notify_all()
        return size


def flush_all(queues: Iterable[WriteQueue[Any]]) -> None:
    """At shutdown: waits a few seconds at most, and says what is left."""
    deadline = time.monotonic() + FLUSH_SECONDS
    for queue in list(queues):
        if not queue.flush(deadline - time.monotonic()):
            logger.error("asgi-recorder: %d records were still waiting for %s at shutdown.", queue.queued, queue.name)
            _queues.discard(queue)


def _flush_at_exit() -> None:
    flush_all(_queues)
