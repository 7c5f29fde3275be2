"""The records that a shared backend does not have yet: their queue, and what readers see of them meanwhile."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import UnreadCall
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._settings import Settings

_PAUSE_SECONDS = 0.25


class QueuedRequest(NamedTuple):
    stored: Stored


class StoreQueue(WriteQueue[Stored | QueuedRequest | UnreadCall]):
    """It is flushed at shutdown, and then has the backend put in order."""

    close: Callable[[], None]
    has_subscribers: Callable[[], bool]

    @property
    def bytes(self) -> int:
        return self._bytes

    @property
    def progress(self) -> int:
        return self._written

    def wait_for_room(self, size: int, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._has_room_for(size), timeout)

    def wait_until_written(self, timeout: float) -> bool:
        return super().flush(timeout)

    def flush(self, timeout: float) -> bool:
        if is_written := self.wait_until_written(timeout):
            self.close()
        return is_written

    def _pause_seconds(self) -> float:
        """A write costs as much as dozens of small records, so under steady traffic more of them wait for the next."""
        return 0.0 if self.has_subscribers() else _PAUSE_SECONDS


class Unwritten:
    """One that could not be written is counted as dropped, but this worker shows it while the limits allow."""

    def __init__(self, settings: Settings) -> None:
        self._max_records, self._max_bytes = settings.max_records, settings.max_bytes
        self._max_age = settings.max_age
        self._lock = threading.Lock()
        self._records: dict[str, tuple[Stored, float]] = {}
        """Each with when it was added."""
        self._dropped: OrderedDict[str, int] = OrderedDict()
        self._dropped_bytes = 0

    def __contains__(self, id: str) -> bool:
        return id in self._records

    def add(self, stored: Stored, queued_bytes: int) -> None:
        self._records[stored.id] = stored, monotonic()
        if self._dropped:
            with self._lock:
                self._forget_dropped(self._max_bytes - queued_bytes - stored.size_with_media)

    def get(self, id: str) -> Stored | None:
        self.expire()
        found = self._records.get(id)
        return found[0] if found else None

    def all(self) -> list[Stored]:
        self.expire()
        return [stored for stored, _ in list(self._records.values())]

    def remove(self, ids: Collection[str]) -> None:
        with self._lock:
            for id in ids:
                self._remove(id)

    def note_dropped(self, records: Collection[Stored]) -> None:
        with self._lock:
            for stored in records:
                if stored.id in self._records:
                    self._dropped[stored.id] = stored.size_with_media
                    self._dropped_bytes += stored.size_with_media
            self._forget_dropped(self._max_bytes // 2)

    def expire(self) -> None:
        if self._max_age and self._records:
            cutoff = monotonic() - self._max_age
            self.remove([id for id, (_, added_at) in list(self._records.items()) if added_at <= cutoff])

    def _forget_dropped(self, most_bytes: int) -> None:
        while len(self._dropped) > self._max_records or self._dropped_bytes > max(most_bytes, 0):
            self._remove(next(iter(self._dropped)))

    def _remove(self, id: str) -> None:
        self._records.pop(id, None)
        self._dropped_bytes -= self._dropped.pop(id, 0)
