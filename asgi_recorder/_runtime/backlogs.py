"""Waits, at shutdown and at the end of the process, for the records that are still on their way."""

import atexit
import functools
import multiprocessing.util
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable

from asgi_recorder._runtime.log import logger
from asgi_recorder._runtime.process import process

_FLUSH_SECONDS = 5.0

_backlogs: "weakref.WeakKeyDictionary[Backlog, None]" = weakref.WeakKeyDictionary()
"""In the order in which they were made. So a recorder's worker comes before the queues that it fills."""


class Backlog(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        _backlogs[self] = None
        # Handlers run last first, and this must run before those of what it writes to, such as a tracer provider.
        atexit.unregister(_flush_at_exit)
        atexit.register(_flush_at_exit)

    @property
    @abstractmethod
    def queued(self) -> int: ...

    @abstractmethod
    def flush(self, timeout: float) -> bool:
        """Waits until all that is queued now is done."""


def flush_all(backlogs: Iterable[Backlog]) -> None:
    """Waits a few seconds at most, and says what is left."""
    deadline = time.monotonic() + _FLUSH_SECONDS
    for one in list(backlogs):
        if not one.flush(deadline - time.monotonic()):
            logger.error("asgi-recorder: %d records were still waiting for %s at shutdown.", one.queued, one.name)
            _backlogs.pop(one, None)


def linger(seconds: float) -> float:
    """How long to wait for a batch to fill. A pool may kill its workers as soon as a task is done."""
    return 0 if multiprocessing.current_process().daemon else seconds


def flush_at_exit_of_pool_worker() -> None:
    """`multiprocessing` skips `atexit` in its children. It also forgets what was registered before they began."""
    if multiprocessing.parent_process():
        _register_finalizer(process.prefix)


@functools.cache
def _register_finalizer(process_prefix: str) -> None:
    # The priority puts it before the finalizers of managers and queues, which a callback may use.
    multiprocessing.util.Finalize(None, _flush_at_exit, exitpriority=100)


def _flush_at_exit() -> None:
    flush_all(_backlogs)
