"""The store in memory. No body is read or compared under its lock."""

import dataclasses
import itertools
import math
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection
from time import monotonic, perf_counter
from typing import Any

from asgi_recorder._build.build import build_record
from asgi_recorder._record.captured import Captured, Packed, pack
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import HEAVY_BYTES, Stored
from asgi_recorder._record.search import CachingPhrase
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import SLICE_SECONDS, Pace
from asgi_recorder._runtime.process import process, renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.base import SMALL_BYTES, Cursor, Held, Key, RecordStore, Row
from asgi_recorder._store.entries import (
    LEAST_SHARED_EXCHANGE,
    Entry,
    SharedCapture,
    keep_unchanged_bodies,
    pooled_bodies,
    shared,
)
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.pool import Pool

_BATCH = 64
_MAX_UNNUMBERED = 1024  # numbering them takes a few milliseconds
_QUICK_SHARING_BYTES = 4 * 2**20

_serials = itertools.count(1)


class MemoryStore(RecordStore):
    def __init__(self, settings: Settings, hub: Hub, worker: Worker, faults: Faults) -> None:
        self.takes_captured = not settings.max_records_per_model  # the model is known only once the body is read
        self._max_records = settings.max_records
        self._max_per_model = settings.max_records_per_model
        self._max_bytes = settings.max_bytes
        self._max_age = settings.max_age
        self._body_limit, self._context = settings.body_limit, settings.build_context
        self._hub, self._worker, self._faults = hub, worker, faults
        self._serial = next(_serials)
        self._evicted = self._deletions = 0
        self._max_unnumbered = settings.max_records if settings.max_records <= _MAX_UNNUMBERED else 0
        most_waiting = _BATCH + self._max_unnumbered
        self._batch_below = -1 if settings.max_age else settings.max_bytes - most_waiting * SMALL_BYTES
        self._empty()
        renew_after_fork(self._after_fork)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._seqs: dict[str, int] = {}
        self._by_model: dict[str, OrderedDict[int, None]] = {}
        self._deadlines: dict[int, float] = {}
        self._timer: threading.Timer | None = None
        self._pool = Pool(self._lock)
        self._own_bytes = self._last_seq = 0
        """The bytes of the entries, less their bodies that are in the pool."""
        self._shrunk_until = 0
        """No entry up to this number would shrink if it were read."""
        # Small exchanges wait in two steps, so that one which nobody reads costs little. They are packed a batch at a
        # time, while the processor's caches are warm, and get numbers and index entries when somebody looks.
        self._batch: list[tuple[Any, ...]] = []
        self._unnumbered: deque[bytes] = deque(maxlen=self._max_records)
        self._unnumbered_count = 0
        """It counts also those that `maxlen` has evicted."""

    def _after_fork(self) -> None:
        """A child keeps its parent's records, unless another thread was changing them."""
        if self._lock.acquire(blocking=False):
            self._lock = self._pool.lock = threading.Lock()
            self._timer = None
        else:
            self._empty()

    def add(self, entry: Stored | Captured | Packed, may_block: bool = False) -> bool:
        if entry.size < LEAST_SHARED_EXCHANGE:
            return self._add(entry, may_block)
        if entry.size > _QUICK_SHARING_BYTES and not may_block and not isinstance(entry, Stored):
            return False
        return self._add(shared(entry, self._pool), may_block)

    def _add(self, entry: Entry, may_block: bool) -> bool:
        self._number_waiting()
        with self._lock:
            if fits := self._fits(entry) or self._fits_in_place_of_oldest(entry):
                self._insert(self._last_seq + 1, entry)
                self._evict()
        if not fits and not self._shrink_and_add(entry, may_block):
            return False
        if self._hub.wakers:
            self._hub.publish()
        return True

    def add_small(self, fields: tuple[Any, ...]) -> bool:
        if self._own_bytes + self._pool.size > self._batch_below:
            return False
        self._batch.append(fields)
        if len(self._batch) >= _BATCH:
            with self._lock:
                self._pack_batch()
            if not self._max_unnumbered:
                self._number_waiting()
        if self._hub.wakers:
            self._hub.publish()
        return True

    @property
    def cursor(self) -> Cursor:
        self._number_waiting()
        return Cursor(f"{process.prefix}.{self._serial}", self._last_seq)

    async def numbers(self, after: int = 0, limit: int | None = None) -> list[int]:
        self._number_waiting()
        self._expire()
        with self._lock:
            return list(itertools.takewhile(after.__lt__, reversed(self._entries)))[::-1][:limit]

    async def get(self, key: Key, with_bodies: bool = True) -> Stored | None:
        self._number_waiting()
        self._expire()
        seq = key if isinstance(key, int) else self._seqs.get(key, 0)
        if isinstance(entry := self._entries.get(seq), Stored | None):
            return entry
        return await self._worker.run(self._build, seq, is_heavy=entry.size > HEAVY_BYTES or entry.unpack().is_heavy)

    async def query(self, filter: Filter) -> list[Row]:
        rows, pace = [], Pace()
        filter = dataclasses.replace(filter, texts=[CachingPhrase(phrase.text) for phrase in filter.texts])
        reads_bodies = bool(filter.texts or filter.annotations)
        seqs = await self.numbers()
        if named := filter.exact.get("id"):
            seqs = sorted(seq for id in named if (seq := self._seqs.get(id)))
        for seq in seqs:
            await pace.yield_if_due()
            if (stored := await self.get(seq)) is None:
                continue
            if await self._worker.run(filter.matches, stored, is_heavy=reads_bodies and filter.is_heavy_for(stored)):
                rows.append(Row.of(seq, stored))
        return rows

    async def delete(self, ids: Collection[str]) -> None:
        self._number_waiting()
        pace = Pace()
        try:
            for id in ids:
                await pace.yield_if_due()
                with self._lock:
                    if id in self._seqs:
                        self._remove(self._seqs[id])
        finally:
            with self._lock:
                self._deletions += 1
            self._hub.publish()

    @property
    def deletions(self) -> int:
        return self._deletions

    @property
    def held(self) -> Held:
        self._number_waiting()
        with self._lock:
            return Held(len(self._entries), self._own_bytes + self._pool.size, self._evicted)

    def _fits(self, entry: Entry, freed: int = 0) -> bool:
        growth = entry.size
        for body in pooled_bodies(entry):
            growth -= len(body) - body.new_bytes
        return self._own_bytes + self._pool.size + growth - freed <= self._max_bytes

    def _fits_in_place_of_oldest(self, entry: Entry) -> bool:
        if len(self._entries) < self._max_records:
            return False
        oldest = next(iter(self._entries.values()))
        return self._fits(entry, oldest.size - sum(map(len, pooled_bodies(oldest))))

    def _shrink_and_add(self, entry: Entry, may_block: bool) -> bool:
        """Folds streams and cuts media, so that no record is evicted to keep an unread one large."""
        deadline = math.inf if may_block else perf_counter() + SLICE_SECONDS
        if captured := _if_it_shrinks(entry):
            if captured.is_heavy and not may_block:
                return False
            entry = self._record_of(entry, captured)
        while True:
            with self._lock:
                seq = max(self._shrunk_until + 1, next(iter(self._entries), self._last_seq + 1))
                if seq > self._last_seq:
                    self._shrunk_until = seq
                if seq > self._last_seq or self._fits(entry):
                    self._insert(self._last_seq + 1, entry)
                    self._evict()
                    return True
            if perf_counter() > deadline:
                return False
            if old := _if_it_shrinks(self._entries.get(seq)):
                if old.is_heavy and not may_block:
                    return False
                self._build(seq)
            self._shrunk_until = seq

    def _build(self, seq: int) -> Stored | None:
        """Puts an entry's record in its place. Two threads may make it at once, with the same result."""
        if isinstance(entry := self._entries.get(seq), Stored | None):
            return entry
        try:
            stored = self._record_of(entry, entry.unpack())
        except Exception as error:
            self._faults.report("internal", error)
            stored = None
        with self._lock:
            if self._entries.get(seq) is entry and stored:
                self._entries[seq] = stored
                self._hold(stored)
                self._release(entry)
                self._evict()
            elif self._entries.get(seq) is entry:
                self._remove(seq)
        return stored

    def _record_of(self, entry: Entry, captured: Captured) -> Stored:
        stored = build_record(captured, self._body_limit, self._context)
        if isinstance(entry, SharedCapture):
            keep_unchanged_bodies(stored, entry)
        if stored.size >= LEAST_SHARED_EXCHANGE:
            shared(stored, self._pool)
        return stored

    # These need the lock.

    def _hold(self, entry: Entry) -> None:
        self._own_bytes += entry.size
        for body in pooled_bodies(entry):
            self._own_bytes -= len(body)
            self._pool.hold(body)

    def _release(self, entry: Entry) -> None:
        self._own_bytes -= entry.size
        for body in pooled_bodies(entry):
            self._own_bytes += len(body)
            self._pool.release(body)

    def _pack_batch(self) -> None:
        batch = self._batch[:]  # other threads may append to it
        try:
            self._unnumbered += pack(*batch)
            self._unnumbered_count += len(batch)
        except Exception as error:
            self._faults.report("internal", error, len(batch))
        del self._batch[: len(batch)]
        self._evict()

    def _insert(self, seq: int, entry: Entry, age: float = 0.0) -> None:
        self._last_seq = seq
        if entry.size > self._max_bytes:
            self._evicted += 1
            return
        self._entries[seq] = entry
        self._seqs[entry.id] = seq
        self._hold(entry)
        if self._shrunk_until == seq - 1 and isinstance(entry, Stored):
            self._shrunk_until = seq
        if self._max_per_model and isinstance(entry, Stored):
            siblings = self._by_model.setdefault(entry.model, OrderedDict())
            siblings[seq] = None
            if len(siblings) > self._max_per_model:
                self._remove(next(iter(siblings)))
                self._evicted += 1
        if self._max_age:
            self._deadlines[seq] = monotonic() + self._max_age - age
            self._set_timer()

    def _evict(self) -> None:
        entries, pool, most = self._entries, self._pool, self._max_records - len(self._unnumbered)
        while len(entries) > most or self._own_bytes + pool.size > self._max_bytes:
            self._remove(next(iter(entries)))
            self._evicted += 1

    def _remove(self, seq: int) -> None:
        entry = self._entries.pop(seq)
        self._release(entry)
        self._seqs.pop(entry.id, None)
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
            self._timer = threading.Timer(min(max(wait, 1.0), 3600.0), MemoryStore._on_timer, (weakref.ref(self),))
            self._timer.daemon = True
            self._timer.start()

    # These take it.

    def _number_waiting(self) -> None:
        if self._batch or self._unnumbered_count:
            with self._lock:
                self._pack_batch()
                evicted = self._unnumbered_count - len(self._unnumbered)
                self._last_seq, self._evicted = self._last_seq + evicted, self._evicted + evicted
                try:
                    while self._unnumbered:
                        self._insert(self._last_seq + 1, Packed(self._unnumbered.popleft()))
                except Exception as error:
                    self._faults.report("internal", error)
                self._unnumbered_count = len(self._unnumbered)  # last, so that other readers wait for the lock
                self._evict()

    def _expire(self) -> None:
        if self._deadlines:
            with self._lock:
                now = monotonic()
                while self._entries and self._deadlines[oldest := next(iter(self._entries))] <= now:
                    self._remove(oldest)
                    self._evicted += 1
                self._set_timer()

    @staticmethod
    def _on_timer(reference: "weakref.ref[MemoryStore]") -> None:
        if (store := reference()) is not None:
            store._expire()
            with store._lock:
                store._timer = None
                store._set_timer()


def _if_it_shrinks(entry: Entry | None) -> Captured | None:
    if isinstance(entry, Stored | None):
        return None
    return captured if (captured := entry.unpack()).shrinks_when_read() else None
