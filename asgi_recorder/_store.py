"""The bounded store: finished records in the order they ended, and the memory budget of those in flight.

Each finished record has a sequence number, which is all that a reader holds. So a reader that stalls pins
nothing, and a gap in the numbers is what it missed. Every method is safe from any thread, and none does slow
work under the lock.
"""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from time import monotonic

from asgi_recorder._exchange import FIRST_RESERVATION, Exchange
from asgi_recorder._process import process
from asgi_recorder._record import Stored
from asgi_recorder._settings import Settings

Entry = Exchange | Stored

_serials = itertools.count(1)


class Store:
    def __init__(self, settings: Settings) -> None:
        self._max_records = settings.max_records
        self._max_per_model = settings.max_records_per_model
        self._max_bytes = settings.max_bytes
        self._max_age = settings.max_age
        self._serial = next(_serials)
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._seqs: dict[str, int] = {}
        self._raw: OrderedDict[int, Exchange] = OrderedDict()
        self._by_model: dict[str, OrderedDict[int, None]] = {}
        self._deadlines: dict[int, float] = {}
        self._timer: threading.Timer | None = None
        self._hidden: set[str] = set()
        self._epoch: str | None = None
        self.outbox: Callable[[Stored], None] | None = None
        """Where finished records go instead, when this store mirrors a shared one."""
        self.waiting: dict[str, Stored] = {}
        """Records that are in the outbox's queue."""
        self.in_flight: dict[str, Exchange] = {}
        """An exchange adds itself, with no lock."""
        self._reserved = 0
        self.bytes = 0
        self.last_seq = 0
        self.evicted = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def epoch(self) -> str:
        """Names this run of sequence numbers."""
        return self._epoch or f"{process.mark}.{self._serial}"

    # Exchanges in flight.

    @property
    def in_flight_bytes(self) -> int:
        return len(self.in_flight) * FIRST_RESERVATION + self._reserved

    def has_room_in_flight(self) -> bool:
        return (len(self.in_flight) + 1) * FIRST_RESERVATION + self._reserved <= self._max_bytes

    def reserve(self, exchange: Exchange, growth: int) -> bool:
        with self._lock:
            if growth > 0 and self.in_flight_bytes + growth > self._max_bytes:
                return False
            if exchange.id in self.in_flight:
                self._reserved += growth
                exchange.reserved += growth
            return True

    def close(self, exchange: Exchange, entry: Entry | None = None) -> bool:
        """Ends an exchange's flight and, in the same step, stores what became of it.

        False, with nothing done, means that a record would be evicted for size while compacting could make room.
        """
        id = exchange.id
        with self._lock:
            if id not in self.in_flight:
                return True
            if self._hidden and id in self._hidden:
                self._hidden.remove(id)
            elif self.outbox and isinstance(entry, Stored):
                self.outbox(entry)
            elif entry is not None:
                if self.bytes + entry.size > self._max_bytes and self._needs_compacting(entry):
                    return False
                self._add(self.last_seq + 1, entry)
            del self.in_flight[id]
            self._reserved -= exchange.reserved
            return True

    def unnumbered(self) -> list[str]:
        """The ids of the records that have no sequence number yet."""
        exchanges = list(self.in_flight.values())
        in_flight = [exchange.id for exchange in exchanges if exchange.sampled and exchange.id not in self._hidden]
        return list(self.waiting) + in_flight

    # Finished records.

    def next_raw(self) -> Exchange | None:
        """The newest entry that folding would shrink, which has the longest to stay."""
        with self._lock:
            return next(reversed(self._raw.values()), None)

    def update(self, exchange: Exchange, stored: Stored | None = None) -> None:
        """Counts an entry again after it was compacted, or puts its record in its place."""
        with self._lock:
            seq = self._seqs.get(exchange.id, 0)
            if self._entries.get(seq) is not exchange:
                return
            self._raw.pop(seq, None)
            self.bytes -= exchange.size
            exchange.size = exchange.measure()
            self._entries[seq] = entry = stored or exchange
            self.bytes += entry.size
            self._evict()

    def get(self, key: int | str) -> Entry | None:
        """An entry by its sequence number, or by its id, which also finds those in flight."""
        self.expire()
        if isinstance(key, int):
            return self._entries.get(key)
        with self._lock:
            exchange = self.in_flight.get(key)
            if exchange and exchange.sampled and key not in self._hidden:
                return exchange
            return self._entries.get(self._seqs.get(key, 0)) or self.waiting.get(key)

    def seqs(self, after: int = 0) -> list[int]:
        self.expire()
        with self._lock:
            return list(itertools.takewhile(after.__lt__, reversed(self._entries)))[::-1]

    def remove(self, ids: Iterable[str]) -> None:
        """One that is in flight leaves the lists now, and is not stored when it ends."""
        with self._lock:
            for id in ids:
                if id in self.in_flight:
                    self._hidden.add(id)
                elif id in self._seqs:
                    self._remove(self._seqs[id])

    def expire(self) -> None:
        if self._deadlines:
            with self._lock:
                now = monotonic()
                while self._entries and self._deadlines[oldest := next(iter(self._entries))] <= now:
                    self._remove(oldest)
                    self.evicted += 1

    # A mirror's changes.

    def seqs_of(self, ids: Iterable[str]) -> list[int]:
        return [seq for id in ids if (seq := self._seqs.get(id))]

    def restart(self, epoch: str) -> None:
        self.retain(set())
        self.last_seq, self._epoch = 0, epoch

    def insert(self, seq: int, stored: Stored, age: float) -> None:
        with self._lock:
            if seq > self.last_seq:
                self._add(seq, stored, age)

    def retain(self, seqs: set[int]) -> None:
        with self._lock:
            for seq in self._entries.keys() - seqs:
                self._remove(seq)

    def drop_before(self, first: int) -> None:
        with self._lock:
            while self._entries and (oldest := next(iter(self._entries))) < first:
                self._remove(oldest)

    def _needs_compacting(self, entry: Entry) -> bool:
        is_full = len(self._entries) >= self._max_records  # then the oldest goes in any case
        freed = next(iter(self._entries.values())).size if is_full else 0
        is_raw = isinstance(entry, Exchange) and entry.is_raw
        return self.bytes + entry.size - freed > self._max_bytes and (is_raw or bool(self._raw))

    def _add(self, seq: int, entry: Entry, age: float = 0.0) -> None:
        self.last_seq = seq
        if entry.size > self._max_bytes:
            self.evicted += 1
            return
        self._entries[seq] = entry
        self._seqs[entry.id] = seq
        self.bytes += entry.size
        if isinstance(entry, Exchange):
            if entry.is_raw:
                self._raw[seq] = entry
        elif self._max_per_model:
            siblings = self._by_model.setdefault(entry.model, OrderedDict())
            siblings[seq] = None
            if len(siblings) > self._max_per_model:
                self._remove(next(iter(siblings)))
                self.evicted += 1
        if self._max_age:
            self._deadlines[seq] = monotonic() + self._max_age - age
            self._set_timer()
        self._evict()

    def _evict(self) -> None:
        entries = self._entries
        while len(entries) > self._max_records or self.bytes > self._max_bytes:
            seq, entry = entries.popitem(False)
            self._forget(seq, entry)
            self.evicted += 1

    def _remove(self, seq: int) -> None:
        self._forget(seq, self._entries.pop(seq))

    def _forget(self, seq: int, entry: Entry) -> None:
        self.bytes -= entry.size
        self._seqs.pop(entry.id, None)
        if self._raw:
            self._raw.pop(seq, None)
        if self._deadlines:
            del self._deadlines[seq]
        if self._by_model and isinstance(entry, Stored):
            del self._by_model[entry.model][seq]
            if not self._by_model[entry.model]:
                del self._by_model[entry.model]

    def _set_timer(self) -> None:
        """Old records must leave memory also when no request comes to notice them."""
        if self._entries and not (self._timer and self._timer.is_alive()):
            wait = self._deadlines[next(iter(self._entries))] - monotonic()
            self._timer = threading.Timer(min(max(wait, 1.0), 3600.0), Store._on_timer, (weakref.ref(self),))
            self._timer.daemon = True
            self._timer.start()

    @staticmethod
    def _on_timer(reference: "weakref.ref[Store]") -> None:
        if (store := reference()) is not None:
            store.expire()
            with store._lock:
                store._timer = None
                store._set_timer()
