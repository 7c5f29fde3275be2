"""Reads the store and the exchanges in flight as one, with no stall of the event loop, a record at a time."""

import dataclasses
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self, TypeVar

from asgi_recorder._capture.in_flight import ENDED, InFlight
from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.subset import steps_among
from asgi_recorder._conversations.views import Json
from asgi_recorder._reader.conversations import Conversations
from asgi_recorder._record.filters import BadParameter, Filter
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._runtime.loops import Pace, Waker
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._store.backend import Row
from asgi_recorder._store.buffered import BufferedStore, CannotDelete, Cursor, Key
from asgi_recorder._store.hub import Follow
from asgi_recorder._store.selection import Selection

T = TypeVar("T")

NUMBERS_AT_ONCE = 1000

_PRELOADED = 250


class Query:
    def __init__(
        self,
        store: BufferedStore,
        linked: Conversations,
        in_flight: dict[str, InFlight],
        worker: Worker,
        filter: Filter,
    ) -> None:
        self.store, self.linked, self.in_flight, self.filter = store, linked, in_flight, filter
        self.pace = Pace()
        self.scope = Filter(annotations=filter.annotations)
        """Where `filter` chooses conversations, the exchanges of them that are shown and counted."""
        self.is_for_summaries = False
        """Whether `view` will be asked for nothing that needs the bodies of a record that is named by its number."""
        self._worker = worker
        self._members_at: Cursor | None = None
        """Where the store was when the filter's `members` were found."""
        self._stored_members: list[str] = []

    async def catch_up(self) -> None:
        """Waits until every exchange that has ended can be read from the store."""
        await self._worker.catch_up()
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
                return [render(stored)] if (stored := exchange.record_so_far(follow)) else []

            rendered = await self._worker.run(render_so_far, is_heavy=is_slow or exchange.may_block)
            await self._wait_if_ended(exchange)
            if rendered:
                return rendered[0]
        if (stored := await self.store.get(key, self._needs_bodies or isinstance(key, str))) is None:
            return None
        if stored.id not in self.filter.members:
            await self._update_members(key)
        return await self._worker.run(render, stored, is_heavy=is_slow or self.filter.is_heavy_for(stored))

    async def find(self, key: Key, render: Callable[[Stored], T], is_slow: bool = False) -> T | None:
        """As `view`, and `None` too if the record does not match."""
        return await self.view(key, _if_it_matches(self.filter, render), is_slow=is_slow)

    async def view_row(self, row: Row, render: Callable[[Stored], T]) -> T | None:
        """One that was in flight when it was selected may no longer match."""
        return await (self.find if isinstance(row.key, str) else self.view)(row.key, render)

    async def has_annotations(self, id: str) -> bool:
        """Whether an exchange that matched in flight still has the filter's. It builds no record while that is so."""
        if not self.filter.annotations:
            return True
        notes = exchange._annotations if (exchange := self.in_flight.get(id)) else None
        if notes is not None:
            return self.filter.matches_annotations(notes.to_json())
        return bool(await self.view(id, lambda stored: self.filter.matches_annotations(stored.annotations)))

    async def prepare(self) -> None:
        """Before `find`. Raises `BadParameter` as `place_before` does."""
        await self.catch_up()
        await self.place_before()

    def listed_in_flight(self) -> dict[str, InFlight]:
        return {id: exchange for id, exchange in list(self.in_flight.items()) if exchange.is_listed}

    async def place_before(self) -> None:
        """Makes the filter `before` act. Raises `BadParameter` if no record has that id."""
        if (id := self.filter.before) is None:
            return
        in_flight = await self.view(id, lambda stored: Row.of(id, stored).place) if id in self.in_flight else None
        if (place := await self.store.place_of(id) or in_flight) is None:
            raise BadParameter("before", "is the id of no record. It may have been evicted")
        self.filter.before_place = place

    async def select(self, is_list: bool = False) -> Selection:
        """The records that match, those in flight included. A list has a limit also where the filter gives none."""
        in_flight = await self._matching_in_flight(lambda stored: Row.of(stored.id, stored))
        limit = self.filter.limit or (self.store.default_limit if is_list else None)
        return await self.store.select(self.filter, in_flight, limit)

    async def has_older_than(self, selection: Selection) -> bool:
        """Whether a list that was given no limit leaves out records that match."""
        if self.filter.limit or selection.count != self.store.default_limit:
            return False
        older = dataclasses.replace(self.filter, before_place=selection.lowest)
        return (await self.store.select(older, [], 1)).count > 0

    async def rows(self, selection: Selection, model: str | None = None) -> AsyncIterator[Row]:
        """Each is ready for `view` when it is yielded."""
        async for page in selection.pages(model):
            keys = [row.key for row in page]
            for index, row in enumerate(page):
                await self.preload(keys, index)
                yield row

    async def preload(self, keys: Sequence[Key], index: int) -> None:
        """Before a `view` of the key at this index, which the others will follow."""
        await self.store.preload(keys[index : index + _PRELOADED], self._needs_bodies)

    async def each(self, render: Callable[[Stored], T]) -> AsyncIterator[T]:
        async for row in self.rows(await self.select(is_list=True)):
            if (item := await self.view_row(row, render)) is not None:
                yield item

    async def stats(self) -> dict[str, Any]:
        return await self.store.stats(self.filter, await self._matching_in_flight(Stored.fields))

    async def delete(self) -> int:
        """Returns how many went, or raises `CannotDelete`. One in flight is not stored when it ends."""
        selection = await self.select()
        try:
            async for page in selection.pages():
                await self._delete([row.id for row in page])
        finally:
            await self.linked.forget_deleted()
        return selection.count

    async def conversations(self, before: str | None = None) -> AsyncIterator[Json]:
        """Once awaited, the totals of those in which any stored exchange matches. `limit` counts conversations."""
        await self.catch_up()
        await self.linked.update()
        return self._in_scope(self.linked.listed(self.filter, before))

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

    async def totals(self, steps: list[Step], whole_count: int) -> Json:
        """Of some of a conversation's exchanges. Empty if there are none."""
        totals = await self.linked.totals(steps, self.pace) if steps else {}
        return totals | {"partial": True} if totals and len(steps) < whole_count else totals

    async def changes(self, id: str, against: Stored | None = None) -> Json | None:
        """From the exchange that it continues, or from `against`. `None` if it has gone or does not match."""
        await self.linked.update()
        if (stored := await self.find(id, lambda stored: stored)) is None:
            return None
        step = await self.linked.step_of(stored, against)
        if against is None and self.filter != Filter():
            others = [other for other in await self.conversation(id) if other.id != id]
            steps = sorted([*others, step], key=lambda one: one.digest.started_at)
            matching = {one.id: one for one in await self.matching_steps(steps, self.filter)}
            if id not in matching:
                return None
            step = matching[id]
        exchange = await self.linked.exchange(step, stored, against)
        return await self._worker.run(exchange.changes, is_heavy=exchange.is_heavy)

    async def _in_scope(self, conversations: AsyncIterator[Json]) -> AsyncIterator[Json]:
        scope = dataclasses.replace(self.scope, before=None)  # which counts conversations here
        async for totals in conversations:
            if totals["count"] > 1 and not scope.keeps_all:
                steps = await self.linked.conversation(totals["id"])
                totals = await self.totals(await self.matching_steps(steps, scope), len(steps))
            if totals:
                yield totals

    async def _stored_relative(self, id: str) -> str:
        """For an exchange in flight, the one that it continues. Else the id itself."""
        if (exchange := self.in_flight.get(id)) is None or not exchange.is_listed:
            return id
        if (stored := await self._worker.run(exchange.record_so_far, None)) is None:
            return id
        return (await self.linked.step_of(stored)).previous_id or id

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

    async def _wait_if_ended(self, exchange: InFlight) -> None:
        """Another thread is then storing it."""
        while exchange.state is ENDED:
            await self._worker.run(exchange.wait_for_lock)

    @property
    def _needs_bodies(self) -> bool:
        return not self.is_for_summaries or bool(self.filter.texts)

    async def _matching_in_flight(self, render: Callable[[Stored], T]) -> list[T]:
        await self.prepare()
        named = self.filter.exact.get("id")
        ids = [id for id in list(self.in_flight) if not named or id in named]
        return [item for id in ids if (item := await self.find(id, render))]

    async def _delete(self, ids: list[str]) -> None:
        exchanges = list(filter(None, map(self.in_flight.get, ids)))
        for exchange in exchanges:
            exchange.is_deleted = True
            await self._wait_if_ended(exchange)
        try:
            await self.store.delete(ids)
        except CannotDelete:
            for exchange in exchanges:
                exchange.is_deleted = False
            raise


class NewRecords:
    """Not a generator, so that a wait that is cancelled, as by a timeout, loses no record and does not end it."""

    def __init__(self, query: Query, waker: Waker) -> None:
        self._query, self._waker, self._store = query, waker, query.store
        self._epoch, self._position = self._store.cursor
        self._unread: deque[int] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        while True:
            if self._epoch != (epoch := self._store.cursor.epoch):
                self._epoch, self._position, self._unread = epoch, 0, deque()
            self._unread = self._unread or deque(await self._store.numbers(self._position, NUMBERS_AT_ONCE))
            if not self._unread:
                await self._waker.wait()
                continue
            record = await self._query.find(self._unread[0], Stored.to_record)
            self._position = self._unread.popleft()
            if record:
                return record


def _if_it_matches(filter: Filter, render: Callable[[Stored], T]) -> Callable[[Stored], T | None]:
    return lambda stored: render(stored) if stored.id != filter.before and filter.matches(stored) else None
