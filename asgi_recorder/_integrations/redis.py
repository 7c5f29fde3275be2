"""`redis_url`: one feed for many workers.

A finished record goes to Redis, and not into this worker's store. The store becomes a mirror of Redis, under
Redis's sequence numbers, so lists, filters and `Last-Event-ID` are the same code with or without it. The mirror is
brought up to date before each read, and kept so by one thread while the worker has subscribers. A worker that
nobody asks reads nothing.
"""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio

from asgi_recorder._core import Core
from asgi_recorder._integrations.redis_stream import RedisStream, State
from asgi_recorder._log import logger
from asgi_recorder._loops import result_of
from asgi_recorder._record import Stored
from asgi_recorder._sinks import Sink

_RETRY_SECONDS = 0.5
_OWN_WRITES_SECONDS = 0.5
_DEGRADED_WAIT_SECONDS = 0.25
_START = "0-0"


class RedisLink(Sink[Stored]):
    name = "redis"

    def __init__(self, url: str, core: Core) -> None:
        super().__init__(core.faults, core.settings.max_bytes)
        self._stream = RedisStream(url, core.settings)
        self._store, self._hub = core.store, core.hub
        self._batches = itertools.count(1)
        self._reported_lost = 0
        self._reading = threading.Lock()
        self._starting = threading.Lock()
        self._follower: threading.Thread | None = None
        self._reader = ThreadPoolExecutor(1, "asgi-recorder redis reader")
        self._mirrored: State | None = None
        self._refreshed_at = 0.0
        self._failing: set[str] = set()
        self._store.outbox = self._send

    @property
    def degraded(self) -> bool:
        return bool(self._failing)

    def figures(self) -> dict[str, Any]:
        """What `stats` says in place of this process's own figures."""
        state = self._mirrored
        lost = self._unreported() + (state.dropped if state else 0)
        figures = {"scope": "shared", "dropped": self.faults.counts | {self.name: lost}, "queued": self.queued}
        return figures | ({"evicted": state.evicted} if state else {})

    async def catch_up(self) -> None:
        """Brings the mirror up to date. While Redis is known to be away, a reader hardly waits for it."""
        with anyio.move_on_after(_DEGRADED_WAIT_SECONDS if self.degraded else None):
            await result_of(self._reader.submit(self._refresh, time.monotonic()))
        with self._starting:
            if self._hub.wakers and not (self._follower and self._follower.is_alive()):
                self._follower = threading.Thread(target=self._follow, name="asgi-recorder redis follower", daemon=True)
                self._follower.start()

    async def delete(self, ids: list[str]) -> bool:
        """False if Redis could not be reached."""
        return not self.degraded and await result_of(self._reader.submit(self._delete, ids))

    def write(self, items: list[Stored]) -> None:
        self._add(items)
        for stored in items:
            self._store.waiting.pop(stored.id, None)
        if self._unreported():
            self._add([])

    def _unreported(self) -> int:
        """Records that overflowed the queue, and that Redis has not been told of."""
        return self.faults.counts[self.name] - self._reported_lost

    def _add(self, records: list[Stored]) -> None:
        batch = next(self._batches)
        lost = 0 if records else self._unreported()
        while True:
            try:
                self._stream.add(batch, records, lost)
                break
            except Exception as error:
                self._note("writing", error)
                time.sleep(_RETRY_SECONDS)
        self._reported_lost += lost
        self._note("writing", None)

    def _send(self, stored: Stored) -> None:
        self._store.waiting[stored.id] = stored
        if not self.put(stored, stored.size):
            del self._store.waiting[stored.id]

    def _refresh(self, asked_at: float) -> None:
        if asked_at < self._refreshed_at:  # one that began later has answered this reader too
            return
        self._refreshed_at = time.monotonic()
        if not self.degraded:
            self.flush(_OWN_WRITES_SECONDS)
        self._mirror()

    def _delete(self, ids: list[str]) -> bool:
        try:
            self._stream.delete(self._store.seqs_of(ids))
        except Exception as error:
            self._note("reading", error)
            return False
        self._mirror()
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
                    self._stream.wait(self._mirrored.last_id if self._mirrored else _START)
            except Exception as error:
                self._note("reading", error)
            self._mirror()

    def _mirror(self) -> None:
        try:
            with self._reading:
                self._copy(self._stream.state())
        except Exception as error:
            self._note("reading", error)
        else:
            self._note("reading", None)

    def _copy(self, state: State) -> None:
        store = self._store
        before = self._mirrored if self._mirrored and self._mirrored.epoch == state.epoch else None
        if store.epoch != state.epoch:
            store.restart(state.epoch)
        elif before is None or before.deletes != state.deletes:
            store.retain(self._stream.seqs())
        store.drop_before(state.first_seq)
        for page in self._stream.pages(before.last_id if before else _START, state):
            for seq, age, stored in page:
                store.insert(seq, stored, age)
            self._hub.publish()
        store.last_seq = max(store.last_seq, state.last_seq)
        self._mirrored = state
        self._hub.publish()

    def _note(self, activity: str, error: Exception | None) -> None:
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
