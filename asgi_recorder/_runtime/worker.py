"""The recorder's one thread for heavy work, which takes nothing from the host's thread pool."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from asgi_recorder._runtime.backlogs import Backlog, flush_at_exit_of_pool_worker
from asgi_recorder._runtime.loops import result_of
from asgi_recorder._runtime.process import renew_after_fork

T = TypeVar("T")

MAX_DEFERRED = 2048


class Worker(Backlog):
    def __init__(self) -> None:
        super().__init__("the recorder's thread")
        self._start()
        renew_after_fork(self._start)

    def _start(self) -> None:
        self._pool = ThreadPoolExecutor(1, "asgi-recorder")
        self._deferred: set[Future[Any]] = set()

    @property
    def queued(self) -> int:
        return len(self._deferred)

    async def run(self, function: Callable[..., T], *arguments: Any, is_heavy: bool = True) -> T:
        """Work that is not heavy is done on the spot."""
        if not is_heavy:
            return function(*arguments)
        return await result_of(self._pool.submit(_after_a_pause, function, *arguments))

    def defer(self, function: Callable[..., object], *arguments: Any) -> bool:
        """False, with nothing done, if too much waits already."""
        if self.queued >= MAX_DEFERRED:
            return False
        flush_at_exit_of_pool_worker()
        try:
            self._deferred.add(future := self._pool.submit(function, *arguments))
            future.add_done_callback(self._deferred.discard)
        except RuntimeError:  # the interpreter is shutting down
            function(*arguments)
        return True

    async def catch_up(self) -> None:
        """Waits for all that has been deferred."""
        if self._deferred:
            await self.run(bool)

    def flush(self, timeout: float) -> bool:
        return not wait(self._deferred.copy(), timeout).not_done


def _after_a_pause(function: Callable[..., T], *arguments: Any) -> T:
    """Lets the event loop end its turn. Each system call in the rest of it would wait 5 ms to get the GIL back."""
    time.sleep(0.0002)
    return function(*arguments)
