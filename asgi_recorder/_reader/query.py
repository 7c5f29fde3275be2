"""Reads the store and the exchanges in flight as one, with no stall of the event loop, a record at a time."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, TypeVar

from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import REPLYING, InFlight, State
from asgi_recorder._conversations.steps import Step, steps_among
from asgi_recorder._reader.conversations import Conversations
from asgi_recorder._record.captured import Served
from asgi_recorder._record.confinement import Confinement
from asgi_recorder._record.filters import BadParameter, Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.loops import Pace
from asgi_recorder._store.backend import Row
from asgi_recorder._store.buffered import BufferedStore, Cursor, Key
from asgi_recorder._store.confined import ConfinedStore, Linkers, Store
from asgi_recorder._store.hub import Follow
from asgi_recorder._store.selection import Ranking, Selection

T = TypeVar("T")

NUMBERS_AT_ONCE = 1000
PRELOADED = 250


class Elsewhere(NamedTuple):
    """Stands for an exchange that another process has in flight."""

    annotations: bytes
    state: State = REPLYING


class Query:
    def __init__(self, store: Store, linked: Conversations, capture: Capture[InFlight], filter: Filter) -> None:
        self.store, self.linked, self.capture, self.filter = store, linked, capture, filter
        self.in_flight, self.worker = capture.exchanges, capture.worker
        self.confinement = store.confinement if isinstance(store, ConfinedStore) else None
        """The store applies it to what is stored, and this class to what is in flight."""
        self.pace = Pace()
        self.is_for_summaries = False
        """Whether `view` will be asked for nothing that needs the bodies of a record that is named by its number."""
        self._members_at: Cursor | None = None
        """Where the store was when the filter's `members` were found."""
        self._stored_members: list[str] = []

    async def catch_up(self) -> None:
        """Waits until every exchange that has ended can be read from the store."""
        await self.capture.catch_up()
        await self.store.refresh()
        await self._update_members()

    async def view(
        self, key: Key, render: Callable[[Stored], T], follow: Follow | None = None, is_slow: bool = False
    ) -> T | None:
        """`render` of the record with this key, or `None` if it has gone. A slow one never runs on the event loop."""
        await self.pace.yield_if_due()
        # An exchange is in the store before it leaves the table, so in this order none is missed.
        if isinstance(key, str) and (exchange := self.in_flight.get(key)) and exchange.is_listed:
            await self._add_if_member(key)

            def render_so_far() -> list[T]:
                """In one step, so that no copy of the record waits for its turn in the worker."""
                return [render(stored)] if (stored := self._so_far(exchange, follow)) else []

            rendered = await self.worker.run(render_so_far, is_heavy=is_slow or exchange.is_heavy)
            if rendered:
                return rendered[0]
        if isinstance(key, str):
            await self.capture.wait_for(key)
        if (stored := await self.store.get(key, self._needs_bodies or isinstance(key, str))) is None:
            return None
        if stored.id not in self.filter.members:
            await self._update_members(key)
        return await self.worker.run(render, stored, is_heavy=is_slow or self.filter.is_heavy_for(stored))

    async def find(self, key: Key, render: Callable[[Stored], T], is_slow: bool = False) -> T | None:
        """As `view`, and `None` too if the record does not match."""
        return await self.view(key, _if_it_matches(self.filter, render), is_slow=is_slow)

    async def view_row(self, row: Row, render: Callable[[Stored], T]) -> T | None:
        """One that was in flight when it was selected may no longer match."""
        return await (self.find if isinstance(row.key, str) else self.view)(row.key, render)

    async def has_annotations(self, id: str) -> bool:
        """Whether an exchange that matched in flight still has the filter's. It builds no record while that is so."""
        filter = self.confinement.narrowed(self.filter) if self.confinement else self.filter
        if not filter.has_annotations:
            return True
        if (exchange := self.in_flight.get(id)) and (notes := exchange.annotations) is not None:
            return filter.matches_annotations(notes)
        return bool(await self.view(id, lambda stored: filter.matches_annotations(stored.annotations)))

    def request_so_far(self, served: Served) -> Stored | None:
        request = self.capture.pipeline.requests.so_far(served)
        return self.store.shown_request(request) if request and isinstance(self.store, ConfinedStore) else request

    def listed_in_flight(self) -> dict[str, InFlight | Elsewhere]:
        own = {id: exchange for id, exchange in list(self.in_flight.items()) if exchange.is_listed}
        return {**own, **{id: Elsewhere(call.annotations) for id, call in self.store.elsewhere.items()}}

    async def prepare(self) -> None:
        """Before `find`. It catches up, and makes the filter `before` act or raises `BadParameter`."""
        await self.catch_up()
        if (id := self.filter.before) is None:
            return
        in_flight = await self.view(id, lambda stored: Row.of(id, stored).place) if id in self.in_flight else None
        await self.capture.wait_for(id)
        if (place := await self.store.place_of(id) or in_flight) is None:
            raise BadParameter("before", "is the id of no record. It may have been evicted, so ask again without it")
        self.filter.before_place = place

    async def select(self, is_list: bool = False) -> Selection | Ranking:
        """The records that match, those in flight included. A list has a limit also where the filter gives none."""
        limit = self.filter.limit or (self.store.default_limit if is_list else None)
        if self.filter.sort:
            return await self.store.largest(self.filter, await self.matching_in_flight(Stored.as_summary), limit)
        in_flight = await self.matching_in_flight(lambda stored: Row.of(stored.id, stored))
        return await self.store.select(self.filter, in_flight, limit)

    async def matching_in_flight(self, render: Callable[[Stored], T]) -> list[T]:
        await self.prepare()
        named = self.filter.exact.get("id")
        ids = [id for id in self.capture.unstored_ids() if not named or id in named]
        return [item for id in ids if (item := await self.find(id, render))]

    async def rows(self, selection: Selection | Ranking, model: str | None = None) -> AsyncIterator[Row]:
        """Each is ready for `view` when it is yielded."""
        async for page in selection.pages(model):
            keys = [row.key for row in page]
            for index, row in enumerate(page):
                await self.preload(keys, index)
                yield row

    async def preload(self, keys: Sequence[Key], index: int) -> None:
        """Before a `view` of the key at this index, which the others will follow."""
        await self.store.preload(keys[index : index + PRELOADED], self._needs_bodies)

    async def conversation(self, id: str) -> list[Step]:
        """The stored exchanges of the conversation that this one is in, or will be in when it has ended."""
        await self.catch_up()
        await self.linked.update()
        return await self.linked.conversation(await self._stored_relative(id))

    async def matching_steps(self, steps: list[Step], filter: Filter) -> list[Step]:
        """Those that match, as if the others had never been stored."""
        if filter.keeps_all and not filter.before:
            return steps
        id_of = _if_it_matches(filter, lambda stored: stored.id)
        ids = {await self.view(step.id, id_of) for step in steps}
        return steps_among(steps, ids)

    def _so_far(self, exchange: InFlight, follow: Follow | None = None) -> Stored | None:
        stored = exchange.record_so_far(follow)
        return self.store.shown_in_flight(stored) if stored and isinstance(self.store, ConfinedStore) else stored

    async def _stored_relative(self, id: str) -> str:
        """For an exchange in flight, the one that it continues. Else the id itself."""
        stored = self.store.elsewhere.get(id)
        if (exchange := self.in_flight.get(id)) and exchange.is_listed:
            stored = await self.worker.run(self._so_far, exchange)
        if stored is None:
            return id
        step = await self.linked.step_of(stored)
        return step.previous_id or step.tried_id or id

    async def _update_members(self, key: Key | None = None) -> None:
        """Keeps the filter `conversation` true as the store grows: for the record with this number, or for all."""
        if not (asked := self.filter.conversations):
            return
        cursor, known = self.store.cursor, self._members_at
        if known and known.epoch == cursor.epoch and known.seq >= (key if isinstance(key, int) else cursor.seq):
            return
        await self.linked.update()
        found = await self.linked.members([await self._stored_relative(id) for id in asked])
        if not asked.issubset(found):  # a subscriber goes on after the exchange that it named is evicted
            found = await self.linked.members([*found, *self._stored_members])
        self._members_at, self._stored_members = cursor, found
        self.filter.members = asked.union(found)

    async def _add_if_member(self, in_flight_id: str) -> None:
        if self.filter.conversations:
            await self._update_members()
            if await self._stored_relative(in_flight_id) in self.filter.members:
                self.filter.members.add(in_flight_id)

    @property
    def _needs_bodies(self) -> bool:
        return not self.is_for_summaries or bool(self.filter.texts)


def query_for(
    store: BufferedStore,
    linked: Conversations,
    linkers: Linkers,
    capture: Capture[InFlight],
    filter: Filter,
    confinement: Confinement | None,
) -> Query:
    if confinement is None:
        return Query(store, linked, capture, filter)
    confined = ConfinedStore(store, confinement, linkers, capture.worker)
    return Query(confined, Conversations(confined, capture.worker), capture, filter)


def _if_it_matches(filter: Filter, render: Callable[[Stored], T]) -> Callable[[Stored], T | None]:
    return lambda stored: render(stored) if stored.id != filter.before and filter.matches(stored) else None
