"""The recorder's one thread for heavy work, which takes nothing from the host's thread pool."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from asgi_recorder._runtime.loops import result_of

T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "asgi-recorder")
        self._last_deferred: Future[Any] | None = None

    async def run(self, function: Callable[..., T], *arguments: Any, is_heavy: bool = True) -> T:
        """Work that is not heavy is done on the spot."""
        if not is_heavy:
            return function(*arguments)
        return await result_of(self._pool.submit(_after_a_pause, function, *arguments))

    def defer(self, function: Callable[..., object], *arguments: Any) -> None:
        try:
            self._last_deferred = self._pool.submit(function, *arguments)
        except RuntimeError:  # the interpreter is shutting down
            function(*arguments)

    async def catch_up(self) -> None:
        """Waits for all that has been deferred."""
        if self._last_deferred and not self._last_deferred.done():
            await self.run(bool)

    def flush(self, timeout: float) -> None:
        if self._last_deferred:
            wait([self._last_deferred], timeout)


def _after_a_pause(function: Callable[..., T], *arguments: Any) -> T:
    """Lets the event loop end its turn. Each system call in the rest of it would wait 5 ms to get the GIL back."""
    time.sleep(0.0002)
    return function(*arguments)
