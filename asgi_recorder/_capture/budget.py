"""The memory of the exchanges that the store does not count: `max_bytes` for all of them."""

import threading

from asgi_recorder._record.captured import OVERHEAD
from asgi_recorder._runtime.process import renew_after_fork

_FIRST_ALLOWANCE = 2048


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._by_id: dict[str, int] = {}
        self.reserved = 0
        """By the exchanges in flight."""
        self.waiting = 0
        """By those that have ended. Their queue sets it."""

    def open(self, id: str) -> int:
        """Returns the bytes that the exchange may hold before it reserves more."""
        with self._lock:
            allowance = _FIRST_ALLOWANCE if self.reserved + self.waiting + OVERHEAD < self.max_bytes else 0
            self._by_id[id] = OVERHEAD + allowance
            self.reserved += OVERHEAD + allowance
        return allowance

    def reserve(self, id: str, growth: int) -> bool:
        with self._lock:
            if growth > 0 and self.reserved + self.waiting + growth > self.max_bytes:
                return False
            if id in self._by_id:  # another thread may have released it
                self._by_id[id] += growth
                self.reserved += growth
        return True

    def release(self, id: str) -> None:
        with self._lock:
            self.reserved -= self._by_id.pop(id, 0)
