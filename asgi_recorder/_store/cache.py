"""The records that were just read from a backend on disk or on the network."""

import threading
from collections import OrderedDict

from asgi_recorder._record.record import Stored

_MAX_CACHE_BYTES = 4 * 2**20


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
