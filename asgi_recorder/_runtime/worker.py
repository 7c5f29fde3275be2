"""The recorder's one thread for heavy work, which takes nothing from the host's thread pool."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

from asgi_recorder._runtime.backlogs import Backlog, flush_where_atexit_is_skipped, linger
from asgi_recorder._runtime.loops import result_of
from asgi_recorder._runtime.process import renew_after_fork

T = TypeVar("T")

_BATCH_SECONDS = 0.08
"""From one batch to the next, so work that comes after a pause does not wait."""


class Queue(Protocol):
    def __len__(self) -> int: ...
    def drain(self) -> None: ...


class Worker(Backlog):
    def __init__(self) -> None:
        super().__init__("the recorder's thread")
        self._start()
        renew_after_fork(self._start)

    def _start(self) -> None:
        self._pool, self._lock = ThreadPoolExecutor(1, "asgi-recorder"), threading.Lock()
        self._batches: dict[Future[None], Queue] = {}
        self._is_batch_due, self._next_batch_at = False, 0.0
        self._is_wanted = threading.Event()

    @property
    def queued(self) -> int:
        return max(map(len, self._batches.copy().values()), default=0)

    async def run(self, function: Callable[..., T], *arguments: Any, is_heavy: bool = True) -> T:
        """Work that is not heavy is done on the spot."""
        if not is_heavy:
            return function(*arguments)
        future = self._pool.submit(_after_a_pause, function, *arguments)
        self._is_wanted.set()
        return await result_of(future)

    def defer(self, queue: Queue, may_linger: bool) -> None:
        """Has the recorder's one queue drained. Work in a row costs much less, as the processor's caches are warm."""
        if not may_linger:
            self._is_wanted.set()
        try:
            with self._lock:
                if not self._is_batch_due:
                    flush_where_atexit_is_skipped()
                    self._batches[future := self._pool.submit(self._run_batch, queue)] = queue
                    self._is_batch_due = True
                    future.add_done_callback(self._batches.pop)
        except RuntimeError:  # the interpreter is shutting down
            queue.drain()

    def flush(self, timeout: float) -> bool:
        self._is_wanted.set()
        return not wait(self._batches.copy(), timeout).not_done

    def _run_batch(self, queue: Queue) -> None:
        self._is_wanted.wait(linger(self._next_batch_at - time.monotonic()))
        with self._lock:
            self._is_wanted.clear()
            self._is_batch_due, self._next_batch_at = False, time.monotonic() + _BATCH_SECONDS
        queue.drain()


def _after_a_pause(function: Callable[..., T], *arguments: Any) -> T:
    """Lets the event loop end its turn. Each system call in the rest of it would wait 5 ms to get the GIL back."""
    time.sleep(0.0002)
    return function(*arguments)
