"""The store, as the rest of the recorder sees it. It keeps the event loop from ever waiting for a backend.

It shows the backend's records and those that wait for it as one. While the backend is unavailable, reads give what they
can and the store is `degraded`. A forked child gets threads, a queue and a backend of its own.
"""

import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio

from asgi_recorder._record.columns import FOR_SORT, FOR_TOTALS, PLACE, Columns, Largest, columns_of, groups_of
from asgi_recorder._record.filters import FIRST, LAST, Filter, Place
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import Stats
from asgi_recorder._record.unread import Unread, UnreadCall
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import result_of
from asgi_recorder._runtime.process import process, renew_after_fork
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend, Row, State, Unavailable
from asgi_recorder._store.finished_later import finished_later, taken_back
from asgi_recorder._store.health import Health
from asgi_recorder._store.hidden_twins import difference, hidden_twins
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.keeper import Keeper
from asgi_recorder._store.selection import Ranking, Selection
from asgi_recorder._store.waiting import QueuedRequest, StoreQueue
from asgi_recorder._wire.stubs import Kept

if TYPE_CHECKING:
    from asgi_recorder._store.links.linker import Linker

T = TypeVar("T")

Key = int | str
"""A record's sequence number or its id."""

_OWN_WRITES_SECONDS = 0.25
_DEGRADED_WAIT_SECONDS = 0.25
_BACKLOG_SECONDS = 5.0
_ROOM_SECONDS = 5.0


class Cursor(NamedTuple):
    epoch: str
    seq: int


class BufferedStore:
    def __init__(self, open_backend: Callable[[], Backend], settings: Settings, hub: Hub, faults: Faults) -> None:
        """A read-only one raises `Unavailable` if it cannot be read. Any other logs that, and goes on."""
        self._open_backend, self._settings, self._hub, self._faults = open_backend, settings, hub, faults
        backend = open_backend()
        self.is_shared, self.is_read_only = backend.is_shared, backend.is_read_only
        self.default_limit, self.shares_in_flight = backend.default_limit, backend.shares_in_flight
        self.queue: StoreQueue | None = None
        if backend.is_shared and not backend.is_read_only:
            self.queue = StoreQueue(backend.name, lambda batch: self._keeper.write(batch), faults, settings.max_bytes)
            self.queue.close, self.queue.has_subscribers = lambda: self._keeper.close(), lambda: bool(hub.wakers)
            self.queue.batch_bytes = backend.batch_bytes
        self._start(backend, backend.sync() if backend.is_read_only else State(secrets.token_hex(6)))
        renew_after_fork(self._after_fork)
        if backend.is_remote:
            self._keeper.keep_watch()
        else:
            self._keeper.sync()

    def _start(self, backend: Backend, state: State) -> None:
        self._backend, self._keeper = backend, Keeper(backend, state, self._settings, self._hub, self._faults)
        self._quick = ThreadPoolExecutor(2, "asgi-recorder store reader")
        self._slow = ThreadPoolExecutor(2, "asgi-recorder store search")
        self._linking = ThreadPoolExecutor(1, "asgi-recorder store linker")
        self._ranges: tuple[State, list[tuple[int, int]]] = State(""), []

    def _after_fork(self) -> None:
        """A child keeps the records in its parent's memory, unless another thread was changing them."""
        if not self.is_shared and self._keeper.changing.acquire(blocking=False):
            self._start(self._backend, self.state)
        else:
            self._start(self._open_backend(), State(secrets.token_hex(6)))

    # Adding is safe from any thread.

    def add(self, stored: Stored, may_wait: bool = False) -> None:
        """A caller that `may_wait` for room in the queue lets the rest of a burst wait where it is."""
        if not self.is_shared:
            self._keeper.write_now([stored], 0)
        elif queue := self.queue:
            deadline, size = time.monotonic() + _ROOM_SECONDS, stored.size_with_media
            while may_wait and not self.degraded and time.monotonic() < deadline:
                may_wait = not queue.wait_for_room(size, _DEGRADED_WAIT_SECONDS)
            self._keeper.unwritten.add(stored, queue.bytes)
            if not queue.put(stored, size):
                self._keeper.unwritten.remove([stored.id])

    def add_request(self, request: Stored) -> None:
        """After one of its calls."""
        if not self.is_shared:
            self._keeper.write_now([], 0, [request])
        elif self.queue:
            self.queue.put(QueuedRequest(request), request.size)

    def add_unread(self, call: Stored) -> None:
        if not self.is_shared:
            self._keeper.add_unread_now(call)
        elif self.queue:
            self.queue.put(UnreadCall(call), call.size)

    def count_evicted(self, count: int) -> None:
        """Of exchanges that a store which is not shared would have evicted by now. They leave a gap in the numbers."""
        self._keeper.write_now([], count)

    def is_waiting(self, id: str) -> bool:
        return id in self._keeper.unwritten

    def show_in_flight(self, ids: Collection[str], calls: Sequence[Stored]) -> dict[str, bool]:
        """As the backend's. It blocks."""
        return self._keeper.show_in_flight(ids, calls)

    # What it was like at the last `refresh`, or later.

    @property
    def backend(self) -> Backend:
        """For code that runs in the store's threads."""
        return self._backend

    @property
    def state(self) -> State:
        return self._keeper.state

    @property
    def elsewhere(self) -> dict[str, Stored]:
        """The calls that other processes have in flight, by id, with their `cause_request`."""
        return self._keeper.elsewhere

    @property
    def cursor(self) -> Cursor:
        """At the newest number given out. A forked child gives out its parent's again, under another epoch."""
        state = self.state
        return Cursor(state.epoch if self.is_shared else f"{process.prefix}.{state.epoch}", state.last_seq)

    @property
    def health(self) -> Health:
        return self._keeper.health

    @property
    def problem(self) -> str | None:
        """Why the backend cannot be used, so that reads may miss records."""
        return self._keeper.health.problem

    @property
    def degraded(self) -> bool:
        return self.problem is not None

    def figures(self) -> dict[str, Any]:
        """For the `stats` route."""
        state, name = self.state, self._backend.name
        figures: dict[str, Any] = {"scope": "shared" if self.is_shared else "process", "degraded": self.degraded}
        figures |= {"records": state.records, "bytes": state.bytes, "evicted": state.evicted}
        if self.is_shared:
            figures["dropped"] = self._faults.counts | {name: state.dropped + self._keeper.unreported}
            figures["queued"] = self.queue.queued if self.queue else 0
        if own := self._backend.figures():
            figures[name] = own | {"problem": self.problem}
        return figures

    async def refresh(self) -> None:
        """Makes the reads that follow see what has expired, and what other processes have added and deleted."""
        if self.queue and self.queue.queued and not self.degraded:
            deadline, wait = time.monotonic() + _OWN_WRITES_SECONDS, self.queue.wait_until_written
            await result_of(self._quick.submit(lambda: wait(deadline - time.monotonic())))
        self._keeper.read_at = time.monotonic()
        if self.is_shared or self._backend.needs_tidying:
            await self._sync()

    async def wait_for_backlog(self) -> None:
        """For a reader that sees only the backend, and so must wait longer for this worker's records than a list."""
        unwritten, queue, deadline = self._keeper.unwritten, self.queue, time.monotonic() + _BACKLOG_SECONDS
        for newest in unwritten.all()[-1:]:
            while newest.id in unwritten and queue and queue.queued and not self.degraded:
                await self.refresh()
                if time.monotonic() > deadline:
                    break
        if self._keeper.is_behind:
            await self._sync()

    async def numbers(self, after: int = 0, limit: int | None = None) -> list[int]:
        """Of the records that it has, in order."""
        state = self.state
        after = max(after, state.first_seq - 1)
        if after >= state.last_seq or not state.holes:
            return list(range(after + 1, state.last_seq + 1)[:limit])
        numbers = await self._fetch(lambda: self._backend.numbers(after, limit), list[int]())
        return [seq for seq in numbers if seq <= state.last_seq]

    async def ranges(self) -> list[tuple[int, int]]:
        """The first and last of each run of `numbers`. Where there are very many, the oldest may be joined."""
        state = self.state
        if not (state.records and state.holes):
            return [(state.first_seq, state.last_seq)] if state.records else []
        before, ranges = self._ranges
        if before.gaps != state.gaps:
            before, ranges = self._ranges = state, await self._run(self._slow, lambda: self._backend.ranges(state), [])
        # With the same gaps, records have only gone at the start and come at the end.
        if ranges and ranges[-1][1] == before.last_seq:
            ranges = [*ranges[:-1], (ranges[-1][0], state.last_seq)]
        else:
            ranges = [*ranges, (before.last_seq + 1, state.last_seq)]
        return [(max(first, state.first_seq), last) for first, last in ranges if max(first, state.first_seq) <= last]

    async def get(self, key: Key, with_bodies: bool = True) -> Stored | None:
        """Without bodies, it may be good for its fields, its annotations and its summary alone."""
        keeper = self._keeper
        if isinstance(key, str) and (stored := keeper.unwritten.get(key) or keeper.elsewhere.get(key)):
            return stored
        if isinstance(key, str) and keeper.is_behind and not self.degraded:
            await self._sync()

        def fetch() -> tuple[int, Stored | None]:
            seq = key if isinstance(key, int) else int(self._backend.places([key]).get(key, FIRST)[1])
            return seq, self._read([seq], with_bodies)[seq] if seq else None

        gone: tuple[int, Stored | None] = 0, None
        cached = keeper.cache.get(key, with_bodies)
        seq, found = await self._fetch(fetch, gone) if cached is None else cached
        return found if seq >= self.state.first_seq else None

    async def media(self, id: str, wanted: Collection[int] = ()) -> Sequence[Kept]:
        """A record's `media`, with the contents at the wanted numbers."""

        def fetch() -> Sequence[Kept]:
            place = self._backend.places([id]).get(id)
            return self._backend.media(int(place[1]), wanted) if place else ()

        if stored := self._keeper.unwritten.get(id):
            return stored.media
        if not self.is_shared:
            return fetch()
        if self._keeper.is_behind and not self.degraded:
            await self._sync()
        return () if self._is_away else await self._run(self._quick, fetch, ())

    async def preload(self, keys: Sequence[Key], with_bodies: bool = True) -> None:
        """Says what `get` will be asked for next. It is cheap enough to call before each."""
        is_cached = self._backend.is_in_memory or self._keeper.cache.get(keys[0], with_bodies)
        if isinstance(keys[0], int) and not is_cached:
            await self._fetch(lambda: self._read([key for key in keys if isinstance(key, int)], with_bodies), None)

    async def pages(self, seqs: Sequence[int], with_bodies: bool) -> AsyncIterator[dict[int, Stored]]:
        """Those of them that it has."""
        pages = self._backend.read_pages(seqs, with_bodies)
        while seqs and (page := await self._fetch(lambda: next(pages, None), None)) is not None:
            yield page

    async def numbers_of(self, ids: Collection[str]) -> dict[str, int]:
        places = await self._fetch(lambda: self._backend.places(ids), dict[str, Place]()) if ids else {}
        return {id: int(seq) for id, (_, seq) in places.items()}

    async def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        """Of the causes that are not exchanges. Some may be `is_hidden_request`."""
        if not (ids and self.is_shared):
            return self._backend.requests(ids) if ids else {}
        if self._is_away:
            return {}
        found = await self._run(self._quick, lambda: self._backend.requests(ids), dict[str, Stored]())
        return {id: one for id, one in self._causes_elsewhere.items() if id in ids} | found

    async def find_requests(self, filter: Filter, limit: int | None) -> list[Row]:
        """The newest first."""
        found: list[Row] = []
        async for rows in self._steps(iter(()) if self._is_away else self._backend.find_requests(filter)):
            found += rows
            if limit and len(found) >= limit:
                break
        stored = {row.id for row in found}
        causes = (one for id, one in self._causes_elsewhere.items() if id not in stored and filter.matches(one))
        return sorted([*found, *(Row.of(one.id, one) for one in causes)], reverse=True)[:limit]

    async def unread(self, filter: Filter) -> Unread:
        """The calls that match, of those that are only counted."""

        def find() -> Unread:
            found = self._backend.unread(filter)
            return found._replace(calls=[call for call in found.calls if filter.matches(call)])

        return Unread() if self._is_away else await self._run(self._slow, find, Unread())

    async def place_of(self, id: str) -> Place | None:
        unwritten = self._keeper.unwritten.get(id) or self.elsewhere.get(id)
        place = await self._fetch(lambda: self._backend.places([id]).get(id), None)
        return place or (Row.of(id, unwritten).place if unwritten else None)

    async def select(self, filter: Filter, others: list[Row], limit: int | None) -> Selection:
        """The newest that match. `others` are those in flight that do, some of which may have been stored since."""
        others = others + [Row.of(stored.id, stored) for stored in await self.waiting(filter)]
        state, others = await self._not_in_backend({row.id: row for row in others})
        return await self._select(replace(filter, limit=limit), state, others)

    async def largest(self, filter: Filter, others: list[Stored], limit: int | None) -> Ranking:
        """By the filter's `sort`. `others` are those in flight that match."""
        state, others = await self._with_waiting(filter, others)
        best, names = Largest(filter.sort or "", limit), (*PLACE, *FOR_SORT[filter.sort or ""])
        best.add(columns_of(((-number, stored) for number, stored in enumerate(others)), names))
        async for _ in self._steps(map(best.add, self._backend.columns(filter, state, FIRST, LAST, names))):
            pass
        seqs = best.numbers()
        rows = {-number: Row.of(stored.id, stored) for number, stored in enumerate(others)}
        async for page in self.pages([seq for seq in seqs if seq > 0], with_bodies=False):
            rows |= {seq: Row.of(seq, stored) for seq, stored in page.items()}
        return Ranking([rows[seq] for seq in seqs if seq in rows], best.has_more)

    async def stats(
        self, filter: Filter, others: list[Stored], grouping: Grouping | None, seen: Filter | None = None
    ) -> dict[str, Any]:
        """Of what `select` gives. `others` are those in flight that match. A confined caller sees only `seen`."""
        state, others = await self._with_waiting(filter, others)
        rows = [Row.of(stored.id, stored) for stored in others]
        low, high = (await self._select(filter, state, rows)).lowest if filter.limit else FIRST, filter.before_place
        stats, names = Stats(), {*FOR_TOTALS, *(grouping.names if grouping else ())}

        def add_up() -> Iterator[bool]:
            own = [(math.inf, stored) for stored, row in zip(others, rows, strict=True) if low <= row.place < high]
            columns = columns_of(own, names)
            stats.add(groups_of(columns, columns["model"]))
            if grouping:
                grouping.add(columns)
            aggregate = partial(self._backend.aggregate_by, grouping) if grouping else self._backend.aggregate
            for groups in aggregate(filter, state, low, high):
                stats.add(groups)
                yield True
            for found in hidden_twins(self._backend, filter, seen, state, low, high, names) if seen else ():
                if found:
                    stats.add(difference(*(groups_of(columns, columns["model"]) for columns in found)))
                    if grouping:
                        grouping.add_groups(difference(*map(grouping.groups_of, found)))
                yield True
            for seqs in finished_later(self._backend, filter, state, low, high, stats):
                if seqs:
                    columns = self._backend.columns_at(seqs, names)
                    stats.add(taken_back(groups_of(columns, columns["model"])))
                    if grouping:
                        grouping.add_groups(taken_back(grouping.groups_of(columns)))
                yield True

        async for _ in self._steps(add_up()):
            pass
        found = await result_of(self._slow.submit(stats.result))
        return found | {"groups": await result_of(self._slow.submit(grouping.result))} if grouping else found

    def columns(self, filter: Filter, names: Collection[str]) -> AsyncIterator[Columns]:
        """Of the records that match, and that the backend has."""
        return self._steps(self._backend.columns(filter, self.state, FIRST, LAST, names))

    async def columns_at(self, seqs: Sequence[int], names: Collection[str]) -> Columns:
        none: Columns = {name: [] for name in names}
        return await self._run(self._slow, lambda: self._backend.columns_at(seqs, names), none)

    async def ask_keeper(self, function: Callable[[Keeper], T]) -> T:
        """In a thread. It raises what the function does."""
        return await result_of(self._slow.submit(function, self._keeper))

    async def ask_linker(self, question: Callable[["Linker"], T], default: T) -> T:
        """In a thread, one at a time. `default` if the backend cannot be read."""
        return await self._run(self._linking, lambda: self._keeper.ask_linker(question), default)

    @property
    def _causes_elsewhere(self) -> dict[str, Stored]:
        return {request.id: request for call in self.elsewhere.values() if (request := call.cause_request)}

    @property
    def _is_away(self) -> bool:
        """Whether reads come from a copy, and the backend itself would only keep a reader waiting."""
        return self.degraded and self._backend.is_in_memory

    async def _sync(self) -> None:
        with anyio.move_on_after(_DEGRADED_WAIT_SECONDS if self._is_away else None):
            await result_of(self._quick.submit(self._keeper.sync, time.monotonic()))

    async def waiting(self, filter: Filter) -> list[Stored]:
        """The records that match, of those that this worker has not written yet and that others have in flight."""
        waiting = [*self._keeper.unwritten.all(), *self.elsewhere.values()]
        return waiting and await result_of(self._slow.submit(lambda: [one for one in waiting if filter.matches(one)]))

    async def _with_waiting(self, filter: Filter, others: list[Stored]) -> tuple[State, list[Stored]]:
        return await self._not_in_backend({stored.id: stored for stored in others + await self.waiting(filter)})

    async def _not_in_backend(self, by_id: dict[str, T]) -> tuple[State, list[T]]:
        """A state that has all that waited no longer, and the values of the records that it lacks."""
        if self._keeper.is_behind and not self.degraded:
            await self._sync()
        state = self.state
        places = await self._fetch(lambda: self._backend.places(by_id), dict[str, Place]()) if by_id else {}
        return state, [value for id, value in by_id.items() if id not in places or places[id][1] > state.last_seq]

    async def _select(self, filter: Filter, state: State, others: list[Row]) -> Selection:
        def select(filter: Filter, low: Place, high: Place) -> AsyncIterator[tuple[Place, list[Row]]]:
            return self._steps(self._backend.select(filter, state, low, high))

        await (selection := Selection(select, filter, others)).find()
        return selection

    def _read(self, seqs: list[int], with_bodies: bool) -> dict[int, Stored | None]:
        cache = self._keeper.cache  # a deletion meanwhile puts another in its place
        records = self._backend.read(seqs, with_bodies)
        if not self._backend.is_in_memory:
            cache.put(records, with_bodies)
        return records

    async def _fetch(self, read: Callable[[], T], default: T) -> T:
        """Of a few records by their keys."""
        return read() if self._backend.is_in_memory else await self._run(self._quick, read, default)

    async def _steps(self, steps: Iterator[T]) -> AsyncIterator[T]:
        while (step := await self._run(self._slow, lambda: next(steps, None), None)) is not None:
            yield step

    async def _run(self, threads: ThreadPoolExecutor, function: Callable[[], T], default: T) -> T:
        try:
            return await result_of(threads.submit(function))
        except Unavailable as problem:
            self._keeper.health.fail("reading", problem)
            return default
