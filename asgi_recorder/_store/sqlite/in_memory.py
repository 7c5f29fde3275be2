"""The records that the database's store has in memory: those that are not in the file, and those just read from it."""

import threading
from collections import OrderedDict
from collections.abc import Collection
from time import monotonic

from asgi_recorder._record.record import Stored
from asgi_recorder._settings import Settings

_MAX_CACHE_BYTES = 4 * 2**20


class Unwritten:
    """One that could not be written is counted as dropped, but this worker shows it while the limits allow."""

    def __init__(self, settings: Settings) -> None:
        self._max_records, self._max_bytes, self._max_age = (
            settings.max_records,
            settings.max_bytes,
            settings.max_age,
        )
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
                self._forget_dropped(self._max_bytes - queued_bytes - stored.size)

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
                    self._dropped[stored.id] = stored.size
                    self._dropped_bytes += stored.size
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


class Cache:
    """By number. Subscribers share what one of them has read, and a list reads many records at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: OrderedDict[int, tuple[Stored, bool]] = OrderedDict()
        """Each with whether it has its bodies."""
        self._seqs: dict[str, int] = {}
        self._bytes = 0

    def get(self, key: int | str, with_bodies: bool) -> tuple[int, Stored] | None:
        seq = key if isinstance(key, int) else self._seqs.get(key, 0)
        found = self._records.get(seq)
        return (seq, found[0]) if found and (found[1] or not with_bodies) else None

    def put(self, records: dict[int, Stored | None], with_bodies: bool) -> None:
        with self._lock:
            for seq, stored in records.items():
                self._remove(seq)
                if stored:
                    self._records[seq], self._seqs[stored.id] = (stored, with_bodies), seq
                    self._bytes += stored.size
            while self._bytes > _MAX_CACHE_BYTES and len(self._records) > len(records):
                self._remove(next(iter(self._records)))

    def _remove(self, seq: int) -> None:
        if found := self._records.pop(seq, None):
            self._bytes -= found[0].size
            self._seqs.pop(found[0].id, None)
