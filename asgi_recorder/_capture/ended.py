"""The queue of exchanges that have ended. It alone decides when their records are made, and in which thread.

An exchange waits unread, in the store's spare room, while nothing needs its record. Most are evicted so, and cost
little. Any other is due, and with it all that ended before it, so that records keep their order.

The worker makes the records that are due. The carrier, often the event loop, does in two cases:
- The exchange is alone in the queue and quick to read. Handing it over would cost more.
- The worker is far behind, as beside a busy loop, where it gets only part of the time. Records would soon be lost.
"""

import sys
import threading
import time
from collections import OrderedDict
from dataclasses import replace

from asgi_recorder._capture.budget import Budget
from asgi_recorder._capture.pipeline import Pipeline
from asgi_recorder._capture.reading import Reading
from asgi_recorder._record.captured import OVERHEAD, Captured, Served
from asgi_recorder._record.record import HEAVY_BYTES
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import SLICE_SECONDS, ThreadPace
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._store.hub import Hub

_MAX_PAST_BUDGET = 2048
"""So many may wait though the budget is used up. Their bodies have then been cut to a few KiB."""
_BATCH_EXCHANGES = 32


class EndedQueue:
    def __init__(
        self,
        settings: Settings,
        pipeline: Pipeline,
        store: BufferedStore,
        budget: Budget,
        hub: Hub,
        worker: Worker,
        faults: Faults,
    ) -> None:
        self._pipeline, self._store, self._budget = pipeline, store, budget
        self._hub, self._worker, self._faults = hub, worker, faults
        self._max_records, self._max_bytes, self._limit = settings.max_records, settings.max_bytes, settings.body_limit
        self._media_limit = settings.media_limit
        self._share = min(settings.max_bytes // settings.max_records, HEAVY_BYTES)
        """A larger exchange is read at once, so that the store holds only once what it has in common with others."""
        self._needs_all = bool(
            (pipeline.outputs or store.is_shared or settings.redact or not settings.record_bodies)
            or (settings.max_age or settings.max_records_per_model or settings.sample_rate < 1)
        )
        self._works_in_batches = settings.cost or store.is_shared
        """List prices are slow to load and to look up, and a shared store's queue would make a record wait anyway."""
        self._has_redact = bool(settings.redact)
        self._waiting: OrderedDict[str, Captured] = OrderedDict()
        self._readings: dict[str, Reading] = {}
        """Of those whose bodies are partly read."""
        self._evicted = 0
        """Those that went unread since the store was last told."""
        self._start()
        renew_after_fork(self._start)

    def _start(self) -> None:
        """A forked child keeps those that stand for the store's records. The others are its parent's to record."""
        self._lock = threading.Lock()
        self._done = threading.Condition(self._lock)
        for id, captured in list(self._waiting.items()):
            if captured.is_needed or (id in self._readings and self._readings[id].lock.locked()):
                del self._waiting[id]
                self._readings.pop(id, None)
        self._taken: set[str] = set()
        """Those whose records are being made."""
        self._bytes = sum(captured.held for captured in self._waiting.values())

    def __len__(self) -> int:
        return len(self._waiting) + len(self._taken)

    def ids(self) -> list[str]:
        with self._lock:
            return [*self._taken, *self._waiting]

    def has(self, id: str) -> bool:
        with self._lock:
            return id in self._waiting or id in self._taken

    def put(self, captured: Captured, reading: Reading | None) -> bool:
        """True if it is due. The carrier must then call `advance`."""
        work = captured.work(captured.size)
        captured.is_needed |= self._needs_all or captured.is_deleted
        with self._lock:
            is_full = self._budget.waiting + captured.held > self._max_bytes and len(self) >= _MAX_PAST_BUDGET
            if is_full and work > self._most_help():
                self._faults.count("backlog")
                self._pipeline.skip(captured)
                return False
            self._waiting[captured.id] = captured
            self._bytes += captured.held
            if reading:
                self._readings[captured.id] = reading
            # Under the lock, so that a new subscriber either is seen here or finds this exchange when it catches up.
            is_due = captured.is_needed or bool(self._hub.wakers)
            if not is_due and len(self._waiting) > self._max_records:
                oldest = next(iter(self._waiting.values()))
                if not oldest.is_needed:
                    del self._waiting[oldest.id]
                    self._readings.pop(oldest.id, None)
                    self._bytes -= oldest.held
                    self._evicted += 1
                    self._pipeline.skip(oldest)
            self._update_budget()
        return is_due or captured.held > self._share or work > HEAVY_BYTES or self._budget.waiting > 0

    def put_request(self, served: Served) -> None:
        """Of a cause that has ended, and is not an exchange. While its calls wait unread, it waits with them."""
        assert served.request
        if self._needs_all or served.last_call or served.request.held > 2 * OVERHEAD:
            id = served.request.id + " end" * bool(served.candidate)  # which may still wait under its own
            self.put(end := replace(served.request, id=id, served=served, is_request=True, is_needed=True), None)
            self.advance(end.work(end.size))

    def advance(self, work: int) -> None:
        """`work` is that of the carrier's own exchange."""
        if len(self) == 1 and not self._works_in_batches:
            self._process_oldest(HEAVY_BYTES)
        elif work <= self._most_help():
            deadline = time.perf_counter() + SLICE_SECONDS
            while self._budget.waiting > self._max_bytes // 4 and self._process_oldest(self._most_help()):
                if time.perf_counter() > deadline:
                    break
        if len(self):  # also one that another thread has taken, so that a flush waits for it
            self._worker.defer(self, self._works_in_batches and len(self) < _BATCH_EXCHANGES and work <= HEAVY_BYTES)

    def drain(self) -> None:
        """In the worker. When it returns, the store has every exchange that had ended when it was called."""
        pace = ThreadPace()
        for _ in range(len(self._waiting)):
            pace.pause_if_due()
            self._process_oldest(None)
        with self._done:
            taken = self._taken.copy()
            self._done.wait_for(lambda: taken.isdisjoint(self._taken))

    def _most_help(self) -> int:
        """The most work that a carrier takes from the worker: some 10 ms of ours, and less for a `redact`.

        It cannot wait for room in a shared store's queue, so it leaves room there for the worker's record too.
        """
        room = (self._max_bytes - self._store.queue.bytes) // 2 if self._store.queue else sys.maxsize
        return min(room, HEAVY_BYTES if self._has_redact else 8 * HEAVY_BYTES)

    def _process_oldest(self, most_work: int | None) -> bool:
        """False if there was none. A carrier gives `most_work`, and passes over those that it could be held up by."""
        with self._lock:
            for id, captured in self._waiting.items():
                is_locked = id in self._readings and self._readings[id].lock.locked()
                # By its whole size: one that was cut behind a slow `redact` must not move that to the event loop.
                if most_work is None or (captured.work(captured.size) <= most_work and not is_locked):
                    break
            else:
                return False
            self._taken.add(id)
            del self._waiting[id]
            reading, evicted, self._evicted = self._readings.pop(id, None), self._evicted, 0
        try:
            if evicted:
                self._store.count_evicted(evicted)
            if captured.is_request and captured.served:
                self._pipeline.end_request(captured.served, may_wait=most_work is None)
            elif captured.is_unread:
                self._pipeline.count_unread(captured)
            else:
                bodies = (reading or Reading(captured, self._limit, self._media_limit)).finish()
                self._pipeline.process(captured, *bodies, may_wait=most_work is None)
        except BaseException as error:
            self._faults.report("internal", error)
            if not isinstance(error, Exception) and most_work is not None:
                raise
        finally:
            with self._lock:
                self._taken.discard(id)
                self._bytes -= captured.held
                self._update_budget()
                self._done.notify_all()
        self._pipeline.refresh_outputs()
        return True

    def _update_budget(self) -> None:
        """What does not fit the store's spare room is counted with the exchanges in flight."""
        spare = 0 if self._needs_all else self._max_bytes - self._store.state.bytes
        self._budget.waiting = self._bytes - spare if self._bytes > spare else 0
