"""`redis_url`: one feed for many workers.

A finished record goes to Redis. Reads are answered from a copy in this worker's memory, under Redis's sequence
numbers, which also serves during an outage. The copy is brought up to date by `refresh`, and kept so by one thread
while the worker has subscribers. A worker that nobody asks reads nothing.
"""

import itertools
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import anyio

from asgi_recorder._cost.seen_elsewhere import RecentCalls
from asgi_recorder._record.captured import Captured, Packed
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._runtime.loops import Pace, result_of
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.base import CannotDelete, Cursor, Held, Key, RecordStore, Row
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.memory import MemoryStore
from asgi_recorder._store.redis_stream import RedisStream, State

_RETRY_SECONDS = 0.5
_OWN_WRITES_SECONDS = 0.5
_DEGRADED_WAIT_SECONDS = 0.25
_START = "0-0"


class _Copy(MemoryStore):
    """Its numbers are given to it."""

    state: State | None = None
    """Of Redis, when the copy was last whole."""
    _epoch: str | None = None

    @cached_property
    def _recent(self) -> RecentCalls:
        return RecentCalls()

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._epoch, self._last_seq) if self._epoch else super().cursor

    def seqs_of(self, ids: Collection[str]) -> list[int]:
        return [seq for id in ids if (seq := self._seqs.get(id))]

    def update(self, stream: RedisStream) -> None:
        state = stream.state()
        before = self.state if self.state and self.state.epoch == state.epoch else None
        if self._epoch != state.epoch:
            self._retain(set())
            self._last_seq, self._epoch = 0, state.epoch
        elif before is None or before.deletes != state.deletes:
            self._retain(stream.seqs())
        with self._lock:
            while self._entries and (oldest := next(iter(self._entries))) < state.first_seq:
                self._remove(oldest)
        for page in stream.pages(before.last_id if before else _START, state):
            with self._lock:
                for seq, age, stored in page:
                    if seq > self._last_seq:
                        self._insert(seq, self._recent.count_once(stored), age)
                self._evict()
            self._hub.publish()
        self._last_seq, self.state = max(self._last_seq, state.last_seq), state
        self._hub.publish()

    def _retain(self, seqs: set[int]) -> None:
        with self._lock:
            for seq in self._entries.keys() - seqs:
                self._remove(seq)


class RedisStore(RecordStore):
    queue: WriteQueue[Stored]

    def __init__(self, settings: Settings, hub: Hub, worker: Worker, faults: Faults) -> None:
        self._settings, self._hub, self._worker, self._faults = settings, hub, worker, faults
        self.queue = WriteQueue("redis", self._write, faults, settings.max_bytes)
        self._start()
        renew_after_fork(self._start)

    def _start(self) -> None:
        self._stream = RedisStream(self._settings.redis_url or "", self._settings)
        self._copy = _Copy(self._settings, self._hub, self._worker, self._faults)
        self._waiting: dict[str, Stored] = {}
        """The records in the queue, which have no number yet."""
        self._batches = itertools.count(1)
        self._reported_lost = self._faults.counts["redis"]
        self._reading = threading.Lock()
        self._writing = threading.Lock()
        self._starting = threading.Lock()
        self._follower: threading.Thread | None = None
        self._reader = ThreadPoolExecutor(1, "asgi-recorder redis reader")
        self._refreshed_at = 0.0
        self._failing: set[str] = set()

    def add(self, entry: Stored | Captured | Packed, may_block: bool = False) -> bool:
        assert isinstance(entry, Stored)
        self._waiting[entry.id] = entry
        if not self.queue.put(entry, entry.size):
            self._waiting.pop(entry.id, None)
        return True

    async def refresh(self) -> None:
        """While Redis is known to be away, a reader hardly waits for it."""
        with anyio.move_on_after(_DEGRADED_WAIT_SECONDS if self.degraded else None):
            await result_of(self._reader.submit(self._refresh, time.monotonic()))
        with self._starting:
            if self._hub.wakers and not (self._follower and self._follower.is_alive()):
                self._follower = threading.Thread(target=self._follow, name="asgi-recorder redis follower", daemon=True)
                self._follower.start()

    @property
    def cursor(self) -> Cursor:
        return self._copy.cursor

    async def numbers(self, after: int = 0, limit: int | None = None) -> list[int]:
        return await self._copy.numbers(after, limit)

    async def get(self, key: Key, with_bodies: bool = True) -> Stored | None:
        return await self._copy.get(key) or self._waiting.get(str(key))

    async def query(self, filter: Filter) -> list[Row]:
        waiting, pace = list(self._waiting.values()), Pace()
        rows = {row.id: row for row in await self._copy.query(filter)}
        for stored in waiting:
            await pace.yield_if_due()
            if stored.id not in rows and await self._worker.run(
                filter.matches, stored, is_heavy=filter.is_heavy_for(stored)
            ):
                rows[stored.id] = Row.of(stored.id, stored)
        return list(rows.values())

    async def delete(self, ids: Collection[str]) -> None:
        """It is tried also while writes fail, since that is how a full server gets room."""
        if "reading" in self._failing or not await result_of(self._reader.submit(self._delete, ids)):
            raise CannotDelete("Redis is away, so its records cannot be removed now.")

    @property
    def deletions(self) -> int:
        return self._copy.state.deletes if self._copy.state else 0

    @property
    def held(self) -> Held:
        return self._copy.held

    @property
    def degraded(self) -> bool:
        return bool(self._failing)

    def figures(self) -> dict[str, Any]:
        state = self._copy.state
        dropped = self._faults.counts | {"redis": self._unreported() + (state.dropped if state else 0)}
        figures = super().figures() | {"scope": "shared", "dropped": dropped, "queued": self.queue.queued}
        return figures | ({"evicted": state.evicted} if state else {})

    def _write(self, records: list[Stored]) -> None:
        self._add(records)
        if self._unreported():
            self._add([])

    def _unreported(self) -> int:
        """Records that overflowed the queue, and that Redis has not been told of."""
        return self._faults.counts["redis"] - self._reported_lost

    def _add(self, records: list[Stored]) -> None:
        batch = next(self._batches)
        lost = 0 if records else self._unreported()
        while True:
            try:
                with self._writing:
                    # One that is no longer waiting has been deleted.
                    self._stream.add(batch, [stored for stored in records if stored.id in self._waiting], lost)
                    for stored in records:
                        self._waiting.pop(stored.id, None)
                break
            except Exception as error:
                self._set_health("writing", error)
                time.sleep(_RETRY_SECONDS)
        self._reported_lost += lost
        self._set_health("writing", None)

    def _refresh(self, asked_at: float) -> None:
        if asked_at < self._refreshed_at:  # one that began later has answered this reader too
            return
        self._refreshed_at = time.monotonic()
        if not self.degraded:
            self.queue.flush(_OWN_WRITES_SECONDS)
        self._update_copy()

    def _delete(self, ids: Collection[str]) -> bool:
        with self._writing:  # so that each record either has its number, or has yet to be sent
            self._update_copy()
            if "reading" in self._failing:
                return False
            try:
                self._stream.delete(self._copy.seqs_of(ids))
            except Exception as error:
                self._set_health("reading", error)
                return False
            for id in ids:
                self._waiting.pop(id, None)
        self._update_copy()
        return True

    def _follow(self) -> None:
        while True:
            with self._starting:
                if not self._hub.wakers:
                    self._follower = None
                    return
            try:
                if "reading" in self._failing:
                    time.sleep(_RETRY_SECONDS)
                else:
                    self._stream.wait(self._copy.state.last_id if self._copy.state else _START)
            except Exception as error:
                self._set_health("reading", error)
            self._update_copy()

    def _update_copy(self) -> None:
        try:
            with self._reading:
                self._copy.update(self._stream)
        except Exception as error:
            self._set_health("reading", error)
        else:
            self._set_health("reading", None)

    def _set_health(self, activity: str, error: Exception | None) -> None:
        was_degraded = self.degraded
        if error is None:
            self._failing.discard(activity)
        else:
            self._failing.add(activity)
        if self.degraded == was_degraded:
            return
        if error is None:
            logger.warning("asgi-recorder: Redis is back.")
        else:
            # Only the error's type, since its words may hold the URL.
            logger.warning(
                "asgi-recorder: Redis failed (%s). Records wait, and the feed is degraded.", type(error).__name__
            )
        self._hub.publish()
