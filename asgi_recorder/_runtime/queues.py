"""A bounded queue with a thread of its own, which writes records in batches."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from asgi_recorder._runtime.backlogs import Backlog, flush_where_atexit_is_skipped, linger
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.own_work import is_own_work
from asgi_recorder._runtime.process import renew_after_fork

T = TypeVar("T")

_LINGER_SECONDS = 0.05
_IDLE_SECONDS = 5.0


class WriteQueue(Backlog, Generic[T]):
    """When it is full, new records are dropped, and counted under `name`."""

    batch_bytes = 2**20

    def __init__(self, name: str, write: Callable[[list[T]], None], faults: Faults, max_bytes: int) -> None:
        super().__init__(name)
        self._write, self._faults, self._max_bytes = write, faults, max_bytes
        faults.count(name, 0)
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        """What waits at a fork is the parent's to write."""
        self._queue: deque[tuple[T, int]] = deque()
        self._changed = threading.Condition()
        self._write_now = threading.Event()
        self._thread: threading.Thread | None = None
        self._accepted = self._written = self._bytes = 0

    @property
    def queued(self) -> int:
        return self._accepted - self._written

    def put(self, item: T, size: int) -> bool:
        with self._changed:
            if not self._has_room_for(size):
                self._faults.count(self.name)
                return False
            self._queue.append((item, size))
            self._accepted += 1
            self._bytes += size
            if self._bytes >= min(self.batch_bytes, self._max_bytes // 4):
                self._write_now.set()
            if len(self._queue) == 1 or not self._thread:
                self._wake_thread()
            return True

    def _has_room_for(self, size: int) -> bool:
        return not self._bytes or self._bytes + size <= self._max_bytes

    def flush(self, timeout: float) -> bool:
        with self._changed:
            due = self._accepted
            if self._written < due:
                self._write_now.set()
            while self._queue and not self._thread:
                self._write_batch()
            return self._changed.wait_for(lambda: self._written >= due, timeout)

    def _wake_thread(self) -> None:
        flush_where_atexit_is_skipped()
        if self._thread and self._thread.is_alive():
            self._changed.notify_all()
        else:
            self._thread = threading.Thread(target=self._run, name=f"asgi-recorder {self.name}", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # the interpreter is shutting down, and `flush` will write them
                self._thread = None

    def _run(self) -> None:
        is_own_work.set(True)  # an async callback gets a copy of this context
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                    self._thread = None
                    return
            # Waking once for many records costs far less.
            self._write_now.wait(linger(_LINGER_SECONDS))
            self._write_now.clear()
            while self._write_batch():
                pass
            self._write_now.wait(linger(self._pause_seconds()))

    def _pause_seconds(self) -> float:
        """After a batch, on top of the wait before the next."""
        return 0.0

    def _write_batch(self) -> bool:
        """True if it was full."""
        items: list[T] = []
        size, is_full = 0, False
        while self._queue and not (is_full := bool(items) and size + self._queue[0][1] > self.batch_bytes):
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
        return is_full
