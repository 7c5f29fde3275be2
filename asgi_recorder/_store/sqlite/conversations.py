"""The conversations of a database. A thread of its own reads only the records that a question is about.

After the first question that thread also indexes the rest of the file, at half its speed and between questions.
"""

import dataclasses
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.views import Json, Totals
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import Pace, result_of
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._store.conversations import Conversations
from asgi_recorder._store.sqlite.found import Found, Page
from asgi_recorder._store.sqlite.indexer import SMALL_FILE_RECORDS, Indexer
from asgi_recorder._store.sqlite.neighbours import Neighbours
from asgi_recorder._store.sqlite.problems import Unavailable
from asgi_recorder._store.sqlite.reading import find_places
from asgi_recorder._store.sqlite.scan import FIRST
from asgi_recorder._store.sqlite.store import SqliteStore

T = TypeVar("T")

_PAGE_RECORDS = 128
_MAX_NEIGHBOURS = 2048
"""A list begins a new index when it has more."""
_HEAD_START_SECONDS = 1.0
"""For the question that began it."""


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
        await self._store.wait_for_backlog()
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
        found = await result_of(self._thread.submit(Found))
        start: Place | None = await self._find_newest(filter, end, found)
        while start:
            page = await self._run(partial(found.page, start, _PAGE_RECORDS), Page({}, None))
            for totals in await self._run(partial(self._totals_of, page), list[Json]()):
                yield totals
            start = page.next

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

    async def _find_newest(self, filter: Filter, end: Place, found: Found) -> Place:
        """Goes back through the records that match, until none that is left can be in a newer conversation.

        Returns where the list starts.
        """

        def add(seqs: list[int], neighbours: Neighbours) -> Place:
            new = self._conversations_with(seqs, neighbours, found)
            found.add({seq: totals for seq, totals in new.items() if (totals["started_at"], seq) < end})
            return found.start_of_newest(filter.limit)

        start = FIRST
        neighbours = Neighbours(self._indexer)
        top = end if filter.keeps_all else filter.before_place
        count = min(filter.limit or _PAGE_RECORDS, _PAGE_RECORDS)
        while True:
            selection = await self._store.select(dataclasses.replace(filter, before_place=top), [], count)
            seqs = [row.key async for page in selection.pages() for row in page if isinstance(row.key, int)]
            seqs = [seq for seq in seqs if seq <= self._indexer.state.last_seq]
            if len(neighbours.seqs) > _MAX_NEIGHBOURS:
                neighbours = Neighbours(self._indexer)
            start, top = await self._run(partial(add, seqs, neighbours), start), selection.lowest
            if top <= start or selection.count < count:
                return start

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
        self, seqs: Iterable[int], neighbours: Neighbours, known: Found | None = None
    ) -> dict[int, Json]:
        """The totals of those that have one of these records and are not known, by their first exchanges' numbers."""
        neighbours.load(wanted := set(seqs))
        ids = {id for id, seq in neighbours.seqs.items() if seq in wanted}
        neighbours.link_conversations_of(ids)
        by_seq = {neighbours.seqs[members[0]]: members for members in neighbours.index.conversations(ids)}
        skipped = known.among(by_seq) if known else ()
        steps = [list(map(neighbours.index.step, members)) for seq, members in by_seq.items() if seq not in skipped]
        return {neighbours.seqs[totals["id"]]: totals for totals in self._add_up(steps, neighbours.seqs)}

    def _totals_of(self, page: Page) -> list[Json]:
        again = self._conversations_with(
            [seq for seq, one in page.totals.items() if not one], Neighbours(self._indexer)
        )
        return list(filter(None, (totals or again.get(seq) for seq, totals in page.totals.items())))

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
