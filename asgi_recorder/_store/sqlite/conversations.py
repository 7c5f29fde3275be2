"""The conversations of a database. A thread of its own reads only the records that a question is about.

After the first question that thread also indexes the rest of the file, at half its speed and between questions.
"""

import dataclasses
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Container
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.views import Json, Totals
from asgi_recorder._records.filters import Filter, Place
from asgi_recorder._records.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import Pace, result_of
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._store.conversations import Conversations
from asgi_recorder._store.sqlite.indexer import SMALL_FILE_RECORDS, Indexer
from asgi_recorder._store.sqlite.neighbours import Neighbours
from asgi_recorder._store.sqlite.problems import Unavailable
from asgi_recorder._store.sqlite.reading import find_places
from asgi_recorder._store.sqlite.store import SqliteStore

T = TypeVar("T")

_PAGE_RECORDS = 128
_MAX_NEIGHBOURS = 2048
"""A list begins a new index when it has more."""
_MAX_HELD_TOTALS = 1000
_HEAD_START_SECONDS = 1.0
"""For the question that began it."""


class _Found(NamedTuple):
    place: Place
    """Of its first exchange."""
    totals: Json | None
    """`None` if they must be worked out again."""


class FileConversations(Conversations):
    _store: SqliteStore

    def __init__(self, store: SqliteStore, worker: Worker, faults: Faults) -> None:
        super().__init__(store, worker, faults)
        self._start()
        renew_after_fork(self._start)

    def _start(self) -> None:
        self._indexer = Indexer(self._store.file, self._store.change, Scanner(), self._faults)
        self._thread = ThreadPoolExecutor(1, "asgi-recorder conversations")
        self._has_indexing_thread = False

    @property
    def scanner(self) -> Scanner:
        return self._indexer.scanner

    @property
    def is_indexing(self) -> bool:
        return not self._indexer.is_whole and self._indexer.state.records > SMALL_FILE_RECORDS

    async def update(self) -> None:
        await self._run(lambda: self._indexer.update(self._store.state), None)

    async def forget_deleted(self) -> None:
        if self._indexer.state.epoch:
            await self._run(self._indexer.forget, None)

    async def listed(self, filter: Filter, before: str | None) -> AsyncIterator[Json]:
        end = await self._start_of(before) if before else filter.before_place
        if end is None:
            return
        if not (filter.limit or "cause" in filter.exact):
            while await self._run(self._indexer.advance, False):
                pass
        found = await self._find_newest(filter, end)
        for start in range(0, len(found), _PAGE_RECORDS):
            page = found[start : start + _PAGE_RECORDS]
            for totals in await self._run(partial(self._totals_of, page), list[Json]()):
                yield totals

    async def conversation(self, id: str) -> list[Step]:
        def find() -> list[Step]:
            neighbours, ids = self._linked([id])
            return neighbours.steps(ids)

        return await self._run(find, [])

    async def members(self, ids: Collection[str]) -> list[str]:
        return await self._run(lambda: self._linked(ids)[1], [])

    async def step_of(self, stored: Stored, against: Stored | None = None) -> Step:
        step = await self._run(lambda: Neighbours(self._indexer).step_of(stored, against), None)
        return step or Step(stored.id, await self._worker.run(self._indexer.digest_of, stored))

    async def totals(self, steps: list[Step], pace: Pace) -> Json:
        def add_up() -> Json:
            with self._store.file.connection() as db:
                seqs = {id: seq for id, (_, seq) in find_places(db, [step.id for step in steps]).items()}
            return next(iter(self._add_up([[step for step in steps if step.id in seqs]], seqs)), {})

        return await self._run(add_up, {})

    async def _start_of(self, id: str) -> Place | None:
        members = await self.members([id])
        return await self._store.place_of(members[0]) if members else None

    async def _find_newest(self, filter: Filter, end: Place) -> list[_Found]:
        """Goes back through the records that match, until none that is left can be in a newer conversation."""
        found: dict[float, _Found] = {}
        neighbours = Neighbours(self._indexer)
        top = end if filter.keeps_all else filter.before_place
        count = min(filter.limit or _PAGE_RECORDS, _PAGE_RECORDS)
        while True:
            selection = await self._store.select(dataclasses.replace(filter, before_place=top), [], count)
            seqs = [row.key async for page in selection.pages() for row in page if isinstance(row.key, int)]
            seqs = [seq for seq in seqs if seq <= self._indexer.state.last_seq]
            if len(neighbours.seqs) > _MAX_NEIGHBOURS:
                neighbours = Neighbours(self._indexer)
            for one in await self._run(partial(self._conversations_with, seqs, neighbours, found), list[_Found]()):
                if one.place < end:
                    found[one.place[1]] = one if len(found) < _MAX_HELD_TOTALS else _Found(one.place, None)
            top = selection.lowest
            if filter.limit and len(found) >= filter.limit:
                newest = sorted(found.values(), key=_place_of)[-filter.limit :]
                if top <= newest[0].place or selection.count < count:
                    return newest
            elif selection.count < count:
                return sorted(found.values(), key=_place_of)

    async def _run(self, function: Callable[[], T], default: T) -> T:
        """`default` if the file cannot be read. The store's own reads report that."""

        def run() -> T:
            try:
                return function()
            except Unavailable:
                return default
            finally:
                self._keep_indexing()

        return await result_of(self._thread.submit(run))

    # These run in its thread.

    def _linked(self, ids: Collection[str]) -> tuple[Neighbours, list[str]]:
        """With all exchanges in the conversations of these."""
        neighbours = Neighbours(self._indexer)
        neighbours.link_conversations_of(stored := neighbours.load_ids(ids))
        return neighbours, neighbours.index.conversation_of(*stored)

    def _conversations_with(
        self, seqs: list[int], neighbours: Neighbours, known: Container[float] = ()
    ) -> list[_Found]:
        """Those that have one of these records, but for the `known` ones, by the numbers of their first exchanges."""
        neighbours.load(seqs)
        wanted = set(seqs)
        ids = {id for id, seq in neighbours.seqs.items() if seq in wanted}
        neighbours.link_conversations_of(ids)
        conversations = [
            list(map(neighbours.index.step, members))
            for members in neighbours.index.conversations(ids)
            if neighbours.seqs[members[0]] not in known
        ]
        all_totals = self._add_up(conversations, neighbours.seqs)
        return [_Found((totals["started_at"], neighbours.seqs[totals["id"]]), totals) for totals in all_totals]

    def _totals_of(self, page: list[_Found]) -> list[Json]:
        seqs = [int(one.place[1]) for one in page if one.totals is None]
        again = {one.place: one.totals for one in self._conversations_with(seqs, Neighbours(self._indexer))}
        return list(filter(None, (one.totals or again.get(one.place) for one in page)))

    def _add_up(self, conversations: list[list[Step]], seqs: dict[str, int]) -> list[Json]:
        """A conversation whose records have all gone is left out."""
        all_totals = [Totals() for _ in conversations]
        places = {
            seqs[step.id]: (totals, step)
            for totals, steps in zip(all_totals, conversations, strict=True)
            for step in steps
        }
        for seq, stored in self._indexer.records(list(places), with_bodies=False):
            totals, step = places[seq]
            totals.add(step, stored)
        return list(filter(None, map(Totals.result, all_totals)))

    def _keep_indexing(self) -> None:
        if self.is_indexing and not self._has_indexing_thread:
            self._has_indexing_thread = True
            name, arguments = "asgi-recorder conversations indexer", [weakref.ref(self)]
            threading.Thread(target=FileConversations._index_the_rest, args=arguments, name=name, daemon=True).start()

    @staticmethod
    def _index_the_rest(reference: "weakref.ref[FileConversations]") -> None:
        """It gives the work to the one thread a batch at a time, so that a question waits for one batch at most."""
        time.sleep(_HEAD_START_SECONDS)
        while self := reference():
            start = time.monotonic()
            try:
                has_more = self._thread.submit(self._indexer.advance).result()
            except (Unavailable, RuntimeError):  # the second, when the interpreter is shutting down
                has_more = False
            if not has_more:
                self._has_indexing_thread = False
                return
            del self
            time.sleep(min(time.monotonic() - start, 1.0))


def _place_of(found: _Found) -> Place:
    return found.place
