"""The memory of the exchanges that the store does not count: `max_bytes` for all of them."""

import threading
from collections.abc import Callable, Collection

from asgi_recorder._record.captured import OVERHEAD
from asgi_recorder._runtime.process import renew_after_fork

_FIRST_ALLOWANCE = 2048
"""The bytes that an exchange may hold before it reserves any. So a small one never takes the lock."""


class Budget:
    def __init__(self, max_bytes: int, in_flight: Collection[str]) -> None:
        self.max_bytes, self._in_flight = max_bytes, in_flight
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self.lock = threading.Lock()
        self._by_id: dict[str, int] = {}
        self._media_droppers: dict[str, Callable[[], None]] = {}
        self.reserved = 0
        self._for_sockets = 0
        """The part of `reserved` that WebSockets hold for calls that have not begun."""
        self.waiting = 0
        """The bytes of the exchanges that have ended. Their queue sets it."""

    def used(self) -> int:
        return len(self._in_flight) * (OVERHEAD + _FIRST_ALLOWANCE) + self.reserved + self.waiting

    def first_allowance(self) -> int:
        return _FIRST_ALLOWANCE if self.used() + OVERHEAD + _FIRST_ALLOWANCE <= self.max_bytes else 0

    def reserve(self, id: str, growth: int) -> bool:
        with self.lock:
            if growth > 0 and self.used() + growth > self.max_bytes:
                return False
            self._by_id[id] = self._by_id.get(id, 0) + growth
            self.reserved += growth
        if id not in self._in_flight:  # another thread has released it meanwhile
            self.release(id)
        return True

    def note_media(self, id: str, drop: Callable[[], None]) -> None:
        """`drop` gives up the media that this exchange holds. It never waits."""
        self._media_droppers[id] = drop
        if id not in self._in_flight:
            self.release(id)

    def make_room(self, growth: int) -> None:
        """Media gives way to text, that of the newest exchanges first."""
        for drop in reversed(list(self._media_droppers.values())):
            if self.used() + growth <= self.max_bytes:
                return
            drop()

    def reserve_for_socket(self, growth: int) -> bool:
        """Sockets get half at most, so that idle ones cannot cut the text of calls short."""
        with self.lock:
            if growth > 0 and max(self.used() + growth, 2 * (self._for_sockets + growth)) > self.max_bytes:
                return False
            growth = max(growth, -self._for_sockets)  # after a fork, what was the parent's is not counted
            self._for_sockets += growth
            self.reserved += growth
        return True

    def release(self, id: str) -> None:
        """Once it is no longer in flight."""
        self._media_droppers.pop(id, None)
        if id in self._by_id:
            with self.lock:
                self.reserved -= self._by_id.pop(id, 0)
