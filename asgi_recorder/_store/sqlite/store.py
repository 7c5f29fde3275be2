"""The store itself. The event loop never touches the file: threads read and write it.

A record waits in memory until the queue's thread has written it, which gives it its number. While the worker has
subscribers, one more thread looks at the file ten times a second for what other workers have done.
"""

import contextlib
import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from sqlite3 import Connection
from typing import Any, TypeVar

from asgi_recorder._record.captured import Captured, Packed
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import Pace, result_of
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.base import CannotDelete, Cursor, Held, Key, RecordStore, Row, Selection, row_of_fields
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.health import NAME, Health
from asgi_recorder._store.sqlite.in_memory import Cache, Unwritten
from asgi_recorder._store.sqlite.problems import Unavailable
from asgi_recorder._store.sqlite.reading import (
    PAGE_RECORDS,
    State,
    find_places,
    has_gone_back,
    read_gaps,
    read_numbers,
    read_records,
    read_state,
)
from asgi_recorder._store.sqlite.scan import FIRST, WINDOW_RECORDS, Scan
from asgi_recorder._store.sqlite.selection import FileSelection
from asgi_recorder._store.sqlite.stats import FileStats
from asgi_recorder._store.sqlite.upkeep import PATIENCE_SECONDS, RETRY_SECONDS, ClosingQueue, Upkeep

T = TypeVar("T")

_POLL_SECONDS = 0.1
_TIDY_SECONDS = 0.5
_OWN_WRITES_SECONDS = 0.25
_BACKLOG_SECONDS = 5.0


class SqliteStore(RecordStore):
    queue: ClosingQueue

    def __init__(
        self, settings: Settings, hub: Hub, worker: Worker, faults: Faults, is_read_only: bool = False
    ) -> None:
        """A read-only one raises `Unavailable` if it cannot read the file. Any other logs that, and goes on."""
        self._settings, self._hub, self._worker, self._faults = settings, hub, worker, faults
        self._max_age = None if is_read_only else settings.max_age
        self.default_limit, self.is_read_only = settings.max_records, is_read_only
        self.file = DatabaseFile(settings.database or "", is_read_only)
        self.queue = ClosingQueue(NAME, self._write, faults, settings.max_bytes)
        self.queue.has_subscribers = lambda: bool(hub.wakers)
        self.state = State(secrets.token_hex(6), 1, 0, 0, 0, 0, 0, 0)
        self._start()
        renew_after_fork(self._start)
        if is_read_only:
            with self.file.connection() as db:
                self.state = read_state(db, None)
        else:
            self._update_state()
            self._keep_watch()

    def _start(self) -> None:
        self._unwritten, self._cache = Unwritten(self._settings), Cache()
        self._health = Health(self.file, self._hub, self._faults)
        self._upkeep = Upkeep(self.file, self._settings, self._unwritten, self._health, self._faults)
        self.queue.close = self._close
        self._quick = ThreadPoolExecutor(2, "asgi-recorder database reader")
        self._slow = ThreadPoolExecutor(2, "asgi-recorder database search")
        self._updating, self._starting, self._looking = threading.Lock(), threading.Lock(), threading.Lock()
        self._watcher: threading.Thread | None = None
        self._tidied_at = -math.inf
        self._gaps: tuple[object, list[tuple[int, int]]] = (None, [])
        """With what they depend on."""

    def add(self, entry: Stored | Captured | Packed, may_block: bool = False) -> bool:
        assert isinstance(entry, Stored)
        if not self.is_read_only:
            # Meanwhile the rest of a burst waits with the exchanges in flight, within their budget.
            if may_block and not self.degraded:
                self.queue.wait_for_room(entry.size)
            self._unwritten.add(entry, self.queue.bytes)
            if not self.queue.put(entry, entry.size):
                self._unwritten.remove([entry.id])
        return True

    async def refresh(self) -> None:
        if self.queue.queued and not self.degraded:
            self.queue.wait_until_written(0)
            await result_of(self._quick.submit(self._wait_for_own_writes, time.monotonic() + _OWN_WRITES_SECONDS))
        await result_of(self._quick.submit(self._update_state))
        self._keep_watch()

    async def wait_for_backlog(self) -> None:
        """For a reader that sees only the file, and so must wait longer for this worker's records than a list does."""
        if not (self.queue.queued and (waiting := self._unwritten.all())):
            return
        newest, deadline = waiting[-1].id, time.monotonic() + _BACKLOG_SECONDS
        while newest in self._unwritten and self.queue.queued and not self.degraded and time.monotonic() < deadline:
            await self.refresh()
        await result_of(self._quick.submit(self._update_state))

    async def read(self, function: Callable[[Connection], T], default: T, is_slow: bool = False) -> T:
        """`function` of a connection, in a thread. `default` if the file cannot be read, and the store is degraded."""
        return await result_of((self._slow if is_slow else self._quick).submit(self._read, function, default))

    @property
    def cursor(self) -> Cursor:
        state = self.state
        return Cursor(state.epoch, state.last_seq)

    async def numbers(self, after: int = 0, limit: int | None = None) -> list[int]:
        state = self.state
        after = max(after, state.first_seq - 1)
        if after >= state.last_seq or not _holes(state):
            return list(range(after + 1, state.last_seq + 1)[:limit])
        numbers = await self.read(lambda db: read_numbers(db, after, limit), list[int]())
        return list(itertools.takewhile(state.last_seq.__ge__, numbers))

    async def ranges(self) -> list[tuple[int, int]]:
        state = self.state
        if not state.records:
            return []
        if self._gaps[0] != (key := _gaps_key(state)):
            gaps: list[tuple[int, int]] = []
            if _holes(state):
                gaps = await self.read(lambda db: self._gaps_of(db, state), gaps, is_slow=True)
            self._gaps = key, gaps
        ends = [state.first_seq, *(end for gap in self._gaps[1] for end in gap), state.last_seq]
        return [(first, last) for first, last in zip(ends[::2], ends[1::2], strict=True) if first <= last]

    async def get(self, key: Key, with_bodies: bool = True) -> Stored | None:
        if isinstance(key, str) and (stored := self._unwritten.get(key)):
            return stored
        cache = self._cache

        def fetch(db: Connection) -> tuple[int, Stored | None]:
            seq = key if isinstance(key, int) else find_places(db, [key]).get(key, FIRST)[1]
            cache.put(records := read_records(db, [int(seq)], with_bodies), with_bodies)
            return next(iter(records.items()))

        found: tuple[int, Stored | None] | None = cache.get(key, with_bodies)
        if found is None:
            found = await self.read(fetch, (0, None))
        return found[1] if found and found[0] >= self.state.first_seq else None

    async def preload(self, keys: Sequence[Key], with_bodies: bool = True) -> None:
        cache = self._cache
        if isinstance(keys[0], int) and not cache.get(keys[0], with_bodies):
            seqs = [key for key in keys[:PAGE_RECORDS] if isinstance(key, int)]
            await self.read(lambda db: cache.put(read_records(db, seqs, with_bodies), with_bodies), None)

    async def place_of(self, id: str) -> Place | None:
        unwritten = self._unwritten.get(id)
        place = await self.read(lambda db: find_places(db, [id]).get(id), None)
        return place or (Row.of(id, unwritten).place if unwritten else None)

    async def query(self, filter: Filter) -> list[Row]:
        selection = await self.select(filter, [], None)
        rows = [row async for page in selection.pages() for row in page]
        return sorted(rows, key=lambda row: row.place[1])

    async def select(self, filter: Filter, others: list[Row], limit: int | None) -> Selection:
        others = others + [Row.of(stored.id, stored) for stored in await self._matching_unwritten(filter)]
        scan, written = await self._begin(filter, [row.id for row in others])
        return await self._select(scan, {row.id: row for row in others if row.id not in written}.values(), limit)

    async def stats(self, filter: Filter, others: list[dict[str, Any]]) -> dict[str, Any]:
        others = others + [stored.fields() for stored in await self._matching_unwritten(filter)]
        scan, written = await self._begin(filter, [fields["id"] for fields in others])
        by_id = {fields["id"]: fields for fields in others if fields["id"] not in written}
        rows = list(map(row_of_fields, by_id.values()))
        lowest = (await self._select(scan, rows, filter.limit)).lowest if filter.limit else FIRST
        stats, high = FileStats(), scan.top
        await self._worker.run(stats.add_fields, [by_id[row.id] for row in rows if lowest <= row.place < scan.top])

        def add_range_below(db: Connection) -> Place:
            low = max(scan.low_end(db, high, WINDOW_RECORDS), lowest)
            stats.add_range(db, scan, low, high)
            return low

        while high > lowest:
            high = await self.read(add_range_below, FIRST, scan.is_slow)
        return await result_of(self._slow.submit(stats.result))

    async def delete(self, ids: Collection[str]) -> None:
        def delete() -> None:
            try:
                self._upkeep.delete(ids)
            finally:
                self._update_state()
                self._keep_watch()

        if self.is_read_only:
            raise CannotDelete("The database is open read-only.")
        try:
            await result_of(self._slow.submit(delete))
        except Unavailable as problem:
            raise CannotDelete(f"The database's records cannot be removed now: {problem}.") from None

    @property
    def deletions(self) -> int:
        return self.state.deletions

    @property
    def held(self) -> Held:
        state = self.state
        return Held(state.records, state.bytes if state.records else 0, state.evicted)

    @property
    def degraded(self) -> bool:
        return self._health.problem is not None

    def figures(self) -> dict[str, Any]:
        dropped = self._faults.counts | {NAME: self.state.dropped + self._upkeep.dropped_but_not_in_file}
        database = {
            "bytes": self.state.bytes,
            "max_bytes": None if self.is_read_only else self._settings.database_max_bytes,
            "read_only": self.is_read_only,
            "problem": self._health.problem,
        }
        shared = {"scope": "shared", "dropped": dropped, "queued": self.queue.queued, "database": database}
        return super().figures() | shared

    async def _matching_unwritten(self, filter: Filter) -> list[Stored]:
        matching, pace = [], Pace()
        for stored in self._unwritten.all():
            await pace.yield_if_due()
            if await self._worker.run(filter.matches, stored, is_heavy=filter.is_heavy_for(stored)):
                matching.append(stored)
        return matching

    async def _begin(self, filter: Filter, ids: list[str]) -> tuple[Scan, set[str]]:
        """A scan of the file as it is now, and those of the ids that it will come to."""

        def begin() -> tuple[Scan, set[str]]:
            self._update_state()  # a record that the scan leaves out as expired must be gone for `get` too
            state = self.state
            places = self._read(lambda db: find_places(db, ids), dict[str, tuple[float, int]]())
            return Scan(filter, state), {id for id, (_, seq) in places.items() if seq <= state.last_seq}

        return await result_of(self._quick.submit(begin))

    async def _select(self, scan: Scan, others: Collection[Row], limit: int | None) -> Selection:
        async def read(low: Place | None, high: Place, count: int) -> tuple[Place, list[Row]]:
            def find(db: Connection) -> tuple[Place, list[Row]]:
                low_end = low or scan.low_end(db, high, count)
                return low_end, scan.rows(db, low_end, high)

            return await self.read(find, (low or FIRST, []), scan.is_slow)

        async def read_ids(ids: set[str]) -> list[Row]:
            return await self.read(lambda db: scan.of_ids(ids).rows(db, FIRST, scan.top), list[Row](), scan.is_slow)

        selection = FileSelection(read, read_ids, sorted(others, key=attrgetter("place")))
        await selection.find(scan.top, limit, min(limit or WINDOW_RECORDS, WINDOW_RECORDS))
        return selection

    # These block.

    def change(self, function: Callable[[Connection], object]) -> None:
        """Writes what is not a record, such as an index. Raises `Unavailable`."""
        self._upkeep.change(function)
        self._keep_watch()

    def _write(self, records: list[Stored]) -> None:
        self._upkeep.write(records)
        self._update_state()
        self._keep_watch()

    def _close(self) -> None:
        """The watcher must not begin a write at once: uvicorn ends by a signal, which would cut it short."""
        if self.is_read_only:
            return
        with self._looking:
            self._upkeep.close()
            self._tidied_at = time.monotonic()

    def _wait_for_own_writes(self, deadline: float) -> None:
        self.queue.wait_until_written(deadline - time.monotonic())

    def _read(self, function: Callable[[Connection], T], default: T) -> T:
        patient_until = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with self.file.connection() as db:
                    return function(db)
            except Unavailable as problem:
                if not problem.is_busy or self.degraded or time.monotonic() > patient_until:
                    self._health.fail("reading", problem)
                    return default
            time.sleep(RETRY_SECONDS)

    def _update_state(self) -> None:
        with self._updating:
            before = self.state

            def read(db: Connection) -> tuple[State | None, bool]:
                return (state := read_state(db, self._max_age)), has_gone_back(db, before, state)

            unknown: tuple[State | None, bool] = None, False
            state, is_earlier_copy = self._read(read, unknown)
            if is_earlier_copy and not self.is_read_only:
                self._upkeep.renew_epoch(before.epoch)
                state = self._read(read, unknown)[0]
            if state is None:
                return
            has_expired = self._max_age and state.first_seq != before.first_seq
            if is_earlier_copy or has_expired or _gaps_key(state) != _gaps_key(before):
                self._cache = Cache()
            self.state = state
        if state.epoch != before.epoch and before.records:
            self._health.log_replaced(before.records)
        self._health.succeed("reading")
        if state != before:
            self._hub.publish()

    def _gaps_of(self, db: Connection, state: State) -> list[tuple[int, int]]:
        gaps = [gap for gap in read_gaps(db, state.first_seq) if gap[1] <= state.last_seq]
        newest = db.execute("SELECT max(seq) FROM records WHERE seq <= ?", [state.last_seq]).fetchone()[0]
        return gaps if newest == state.last_seq else [*gaps, (newest or 0, state.last_seq + 1)]

    @property
    def _needs_watching(self) -> bool:
        return bool(self._hub.wakers) or (not self.is_read_only and self._upkeep.has_work)

    def _keep_watch(self) -> None:
        with self._starting:
            if self._watcher is None and self._needs_watching:
                name, arguments = "asgi-recorder database watcher", [weakref.ref(self)]
                self._watcher = threading.Thread(target=SqliteStore._watch, args=arguments, name=name, daemon=True)
                with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                    self._watcher.start()

    @staticmethod
    def _watch(reference: "weakref.ref[SqliteStore]") -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if (store := reference()) is None or not store._look():
                return
            del store

    def _look(self) -> bool:
        """False when there is nothing more to watch for."""
        try:
            with self._looking:
                has_work = not self.is_read_only and self._upkeep.has_work
                is_due = has_work and time.monotonic() - self._tidied_at > _TIDY_SECONDS
                if is_due and not self._upkeep.tidy():
                    self._tidied_at = time.monotonic()
                if is_due or self._hub.wakers:
                    self._update_state()
        except Exception as error:
            self._faults.log("the database could not be watched", error)
        with self._starting:
            if not self._needs_watching:
                self._watcher = None
            return self._watcher is not None


def _gaps_key(state: State) -> object:
    """Changes when a record goes that was not the oldest."""
    return state.epoch, state.deletions, _holes(state)


def _holes(state: State) -> int:
    """How many numbers from the first record's on have none."""
    return state.last_seq - state.first_seq + 1 - state.records
