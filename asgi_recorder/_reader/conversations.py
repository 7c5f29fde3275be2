"""The conversations of a store. Nothing is done until somebody asks, and then only for the records that are new."""

from collections.abc import AsyncIterator, Callable, Collection
from typing import TypeVar

from asgi_recorder._conversations.index import Index, Step
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.views import Exchange, Json, Totals
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import HEAVY_BYTES, Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import SLICE_SECONDS, Pace
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._store.buffered import BufferedStore, Cursor

T = TypeVar("T")

_BATCH_RECORDS = 16


class Conversations:
    """Call `update` first. The other methods answer for the store as it was then."""

    def __init__(self, store: BufferedStore, worker: Worker, faults: Faults) -> None:
        self._store, self._worker, self._faults = store, worker, faults
        self._empty()
        renew_after_fork(self._empty)

    is_indexing = False

    async def exchange_json(self, step: Step, with_turns: bool = False) -> Json | None:
        """Its entry in a conversation's `exchanges`, or `None` if it has gone."""
        return await self.view(step, lambda exchange: exchange.to_json(with_turns))

    async def view(self, step: Step, render: Callable[[Exchange], T]) -> T | None:
        """`render` of an exchange, or `None` if it has gone."""
        if (stored := await self._store.get(step.id)) is None:
            return None
        exchange = await self.exchange(step, stored)
        return await self._worker.run(render, exchange, is_heavy=exchange.is_heavy)

    async def exchange(self, step: Step, stored: Stored, previous: Stored | None = None) -> Exchange:
        if previous is None and step.previous_id:
            previous = await self._store.get(step.previous_id)
        return Exchange(step, stored, previous, self.scanner)

    def _empty(self) -> None:
        self._index = Index()
        self._ids: dict[int, str] = {}
        """Of the records in the index, by their sequence numbers."""
        self._epoch = ""

    @property
    def scanner(self) -> Scanner:
        return self._index.scanner

    async def update(self) -> None:
        await self._store.wait_for_backlog()
        cursor = self._store.cursor
        missing = await self._worker.run(self._keep_only, cursor, await self._store.numbers())
        batch: dict[int, Stored] = {}
        pace = Pace()
        for seq in missing:
            await pace.yield_if_due()
            if seq not in self._ids and (stored := await self._store.get(seq)):
                batch[seq] = stored
            is_full = len(batch) == _BATCH_RECORDS or sum(one.size for one in batch.values()) > HEAVY_BYTES
            if is_full or seq == missing[-1]:
                await self._worker.run(self._add, cursor.epoch, batch)
                batch = {}
        while not await self._worker.run(self._index.link, 2 * SLICE_SECONDS):
            pass

    async def forget_deleted(self) -> None:
        if self._ids:
            await self._worker.run(self._keep_only, self._store.cursor, await self._store.numbers())
            await self._worker.run(self._index.scanner.clear)

    async def listed(self, filter: Filter, before: str | None) -> AsyncIterator[Json]:
        matching = None if filter.keeps_all else await self._matching(filter)

        def find() -> list[list[Step]]:
            conversations = self._index.conversations(matching, filter.limit, before)
            return [list(map(self._index.step, ids)) for ids in conversations]

        pace = Pace()
        for steps in await self._worker.run(find):
            if totals := await self.totals(steps, pace):
                yield totals

    async def conversation(self, id: str) -> list[Step]:
        return await self._worker.run(lambda: list(map(self._index.step, self._index.conversation_of(id))))

    async def members(self, ids: Collection[str]) -> list[str]:
        return await self._worker.run(self._index.conversation_of, *ids)

    async def step_of(self, stored: Stored, against: Stored | None = None) -> Step:
        return await self._worker.run(self._index.step_of, stored, against)

    async def totals(self, steps: list[Step], pace: Pace) -> Json:
        totals = Totals()
        for step in steps:
            await pace.yield_if_due()
            if stored := await self._store.get(step.id):
                await self._worker.run(totals.add, step, stored, is_heavy=totals.is_heavy_for(stored))
        return totals.result()

    async def _matching(self, filter: Filter) -> set[str]:
        selection = await self._store.select(filter, [], None)
        return {row.id async for page in selection.pages() for row in page}

    # These run in the worker's thread.

    def _keep_only(self, cursor: Cursor, numbers: list[int]) -> list[int]:
        """Returns the numbers that the index lacks. Another reader may have added some beyond the cursor."""
        if cursor.epoch != self._epoch:
            self._empty()
            self._epoch = cursor.epoch
        for seq in self._ids.keys() - numbers:
            if seq <= cursor.seq:
                self._index.remove(self._ids.pop(seq))
        return [seq for seq in numbers if seq not in self._ids]

    def _add(self, epoch: str, records: dict[int, Stored]) -> None:
        for seq, stored in records.items():
            if epoch == self._epoch and seq not in self._ids:
                self._ids[seq] = stored.id
                try:
                    self._index.add(stored)
                except Exception as error:  # one record must not cost every conversation
                    self._faults.report("internal", error)
