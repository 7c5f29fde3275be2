"""The store as a confined caller sees it: as if it held only the records that match that caller's filters.

Every question of such a caller is put to a `ConfinedStore`, so no route has to remember the filters. It is no subclass
of `BufferedStore`, so a method that is added there is missing here until somebody has decided what it may show.

The shared links cannot be used: another caller's record may be a parent, a root, or the reason for a cache verdict. So
each set of filters has a linker of its own, which is given only the records that match. Sequence numbers stay those of
the whole store, and must never be sent to the caller.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._record.columns import Columns
from asgi_recorder._record.confinement import Confinement
from asgi_recorder._record.filters import FIRST, LAST, Filter, Place
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.record import Stored, caller_id, twin_id
from asgi_recorder._record.unread import Unread
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._store.backend import Backend, Row, State
from asgi_recorder._store.buffered import BufferedStore, Cursor, Key
from asgi_recorder._store.hidden_twins import matching_places, spent_in
from asgi_recorder._store.selection import Ranking, Selection
from asgi_recorder._wire.stubs import Kept

if TYPE_CHECKING:
    from asgi_recorder._store.links.linker import Linker

T = TypeVar("T")

_MAX_LINKERS = 32
_FEW_RECORDS = 2000
"""So many new ones are quicker to read than to search the store for."""


class ConfinedStore:
    """Each method is as that of `BufferedStore`."""

    def __init__(self, whole: BufferedStore, confinement: Confinement, linkers: "Linkers", worker: Worker) -> None:
        self._whole, self.confinement, self._linkers, self._worker = whole, confinement, linkers, worker
        self._filter, self._narrowed = confinement.filter, confinement.narrowed
        self.is_read_only, self.default_limit = whole.is_read_only, whole.default_limit
        self.refresh, self.wait_for_backlog = whole.refresh, whole.wait_for_backlog
        # These give sequence numbers alone, of any caller's records.
        self.numbers, self.ranges = whole.numbers, whole.ranges

    @property
    def state(self) -> State:
        return self._whole.state

    @property
    def cursor(self) -> Cursor:
        return self._whole.cursor

    @property
    def degraded(self) -> bool:
        return self._whole.degraded

    @property
    def elsewhere(self) -> dict[str, Stored]:
        return {id: shown for id, call in self._whole.elsewhere.items() if (shown := self.shown_in_flight(call))}

    def figures(self) -> dict[str, Any]:
        """No count or size, since those are of all callers' records."""
        whole = self._whole.figures()
        database = {"database": {"read_only": self.is_read_only}} if "database" in whole else {}
        return {"scope": whole["scope"], "degraded": whole["degraded"], **database}

    async def get(self, key: Key, with_bodies: bool = True) -> Stored | None:
        stored = await self._whole.get(key, with_bodies or bool(self._filter.texts))
        return stored and await self._shown(stored)

    async def media(self, id: str, wanted: Collection[int] = ()) -> Sequence[Kept]:
        return await self._whole.media(id, wanted) if await self.get(id, with_bodies=False) else ()

    async def unread(self, filter: Filter) -> Unread:
        return await self._whole.unread(self._narrowed(filter))

    async def preload(self, keys: Sequence[Key], with_bodies: bool = True) -> None:
        await self._whole.preload(keys, with_bodies or bool(self._filter.texts))

    async def pages(self, seqs: Sequence[int], with_bodies: bool) -> AsyncIterator[dict[int, Stored]]:
        async for page in self._whole.pages(seqs, with_bodies or bool(self._filter.texts)):
            yield {seq: shown for seq, stored in page.items() if (shown := await self._shown(stored))}

    async def numbers_of(self, ids: Collection[str]) -> dict[str, int]:
        seqs = list((await self._whole.numbers_of(ids)).values())
        return {stored.id: seq async for page in self.pages(seqs, False) for seq, stored in page.items()}

    async def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        found = await self._whole.requests(ids)
        return {id: shown for id, request in found.items() if (shown := self.shown_request(request))}

    def shown_in_flight(self, stored: Stored) -> Stored | None:
        """It cannot wait to look up the records that it names, so it names none."""
        return _without_traces(stored) if self._filter.matches(stored) else None

    def shown_request(self, request: Stored) -> Stored | None:
        return _without_traces(request) if self.confinement.shows_request(request) else None

    async def find_requests(self, filter: Filter, limit: int | None) -> list[Row]:
        if self._filter.annotations:
            own = Confinement(Filter(annotations=self._filter.annotations, without=self._filter.without), None)
            rows = await self._whole.find_requests(own.narrowed(filter), limit)
        else:
            rows = await self._whole.find_requests(filter, None)
        shown = await self.requests([row.id for row in rows])
        return [row for row in rows if row.id in shown][:limit]

    async def place_of(self, id: str) -> Place | None:
        return await self._whole.place_of(id) if await self.get(id, with_bodies=False) else None

    async def select(self, filter: Filter, others: list[Row], limit: int | None) -> Selection:
        return await self._whole.select(self._narrowed(filter), others, limit)

    async def largest(self, filter: Filter, others: list[Stored], limit: int | None) -> Ranking:
        return await self._whole.largest(self._narrowed(filter), others, limit)

    async def stats(self, filter: Filter, others: list[Stored], grouping: Grouping | None) -> dict[str, Any]:
        return await self._whole.stats(self._narrowed(filter), others, grouping, seen=self._filter)

    def columns(self, filter: Filter, names: Collection[str]) -> AsyncIterator[Columns]:
        return self._whole.columns(self._narrowed(filter), names)

    async def columns_at(self, seqs: Sequence[int], names: Collection[str]) -> Columns:
        own = [seq async for page in self.pages(seqs, False) for seq in page]
        return await self._whole.columns_at(own, names)

    async def ask_linker(self, question: Callable[["Linker"], T], default: T) -> T:
        return await self._whole.ask_linker(lambda _: question(self._linkers.of(self.confinement)), default)

    async def runs_with_gaps(self, run_ids: set[str]) -> set[str]:
        """Those that have lost a call. The caller's records have no `run_index`, which counts others' calls too."""
        indexes = defaultdict[tuple[str, Any], set[int]](set)
        async for rows in (await self._whole.select(Filter({"run_id": run_ids}), [], None)).pages():
            await self._whole.preload([row.key for row in rows] or [""], with_bodies=False)
            for row in rows:
                fields = stored.fields() if (stored := await self._whole.get(row.key, with_bodies=False)) else {}
                if type(index := fields.get("run_index")) is int:
                    indexes[fields["run_id"], fields.get("instance")].add(index)
        return {run_id for (run_id, _), found in indexes.items() if len(found) <= max(found)}

    async def _shown(self, stored: Stored) -> Stored | None:
        if not await self._matches(stored):
            return None
        others = [await self._whole.get(id, bool(self._filter.texts)) for id in _named_ids(stored)]
        return _without_traces(stored, [other.id for other in others if other and await self._matches(other)])

    async def _matches(self, stored: Stored) -> bool:
        return await self._worker.run(self._filter.matches, stored, is_heavy=self._filter.is_heavy_for(stored))


Store = BufferedStore | ConfinedStore
"""What a question is put to."""


class Linkers:
    """Those of the callers who asked last. Its methods are for the linker's thread."""

    def __init__(self, store: BufferedStore, faults: Faults) -> None:
        self._store, self._faults = store, faults
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._scanner, self._linkers = Scanner(), OrderedDict[Hashable, "Linker"]()

    def __bool__(self) -> bool:
        return bool(self._linkers)

    def of(self, confinement: Confinement) -> "Linker":
        from asgi_recorder._store.links.linker import Linker  # which the store has imported by now

        if (linker := self._linkers.pop(confinement.key, None)) is None:
            linker = Linker(_Matching(self._store, confinement.filter), self._faults)
            linker.scanner = self._scanner
        self._linkers[confinement.key] = linker
        if len(self._linkers) > _MAX_LINKERS:
            self._linkers.popitem(last=False)
        return linker

    def forget_gone(self) -> None:
        for linker in self._linkers.values():
            linker.forget_gone(self._store.state)


class _Matching(Backend):
    """The records of a backend that match a filter, with only the methods that a linker calls."""

    is_read_only = True

    def __init__(self, store: BufferedStore, filter: Filter) -> None:
        self._store, self._whole, self._filter = store, store.backend, filter
        self.is_in_memory = self._whole.is_in_memory
        self._seqs, self._state = array("q"), State("")

    def sync(self) -> State:
        """Brings the numbers of the matching records up to the store's state."""
        before, state = self._state, self._store.state
        if state.epoch != before.epoch:
            self._seqs, before = array("q"), State(state.epoch)
        del self._seqs[: bisect_left(self._seqs, state.first_seq)]
        if state.gaps != before.gaps or (state.holes and state.evicted != before.evicted):
            parts = (self._seqs[start : start + _FEW_RECORDS] for start in range(0, len(self._seqs), _FEW_RECORDS))
            kept = (seq for part in parts for seq in self._whole.columns_at(list(part), ["seq"])["seq"])
            self._seqs = array("q", sorted(kept))
        new = range(max(before.last_seq + 1, state.first_seq), state.last_seq + 1)
        if len(new) <= _FEW_RECORDS:
            found = [seq for page in self.read_pages(new, with_bodies=False) for seq in page]
        else:
            parts_found = self._whole.columns(self._filter, state._replace(first_seq=new.start), FIRST, LAST, ["seq"])
            found = [seq for columns in parts_found for seq in columns["seq"]]
        self._seqs.extend(sorted(found))
        self._state = state._replace(last_seq=max(state.last_seq, before.last_seq))
        return state

    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        raise TypeError("a confined caller only reads")

    def delete(self, ids: Collection[str]) -> None:
        raise TypeError("a confined caller only reads")

    def count_records(self, state: State) -> int:
        self.sync()
        return len(self._seqs)

    def numbers(self, after: int, limit: int | None) -> list[int]:
        self.sync()
        start = bisect_right(self._seqs, after)
        return list(self._seqs[start : start + limit if limit else None])

    def places(self, ids: Collection[str]) -> dict[str, Place]:
        return matching_places(self._whole, self._filter, ids)

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        page = self._whole.read(list(seqs), with_bodies or bool(self._filter.texts))
        return {seq: stored and self._shown(stored) for seq, stored in page.items()}

    def _shown(self, stored: Stored) -> Stored | None:
        if not self._filter.matches(stored):
            return None
        return _without_traces(stored, self.places(ids) if (ids := _named_ids(stored)) else ())


def _named_ids(stored: Stored) -> list[str]:
    """Of the other records that it names."""
    return list(filter(None, (twin_id(stored), caller_id(stored))))


def _without_traces(stored: Stored, visible: Collection[str] = ()) -> Stored:
    """Without the fields that tell of hidden records. What a hidden twin has of the call's cost comes back to it."""
    if b'"run_index"' not in stored.head and not _named_ids(stored):
        return stored
    fields = stored.fields()
    fields.pop("run_index", None)
    if caller_id(stored) not in visible:
        fields.pop("called_by", None)
    if twin_id(stored) not in visible and isinstance(twin := fields.pop("same_call", None), dict):
        fields |= spent_in(twin)
    shown = stored.with_bodies(*stored.bodies)
    shown.head = jsonlib.dumps(fields)
    return shown
