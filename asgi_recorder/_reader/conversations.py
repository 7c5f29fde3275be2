"""The conversations of a store. Each question is put to its linker, in the linker's thread."""

import math
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from asgi_recorder._conversations.cache import is_missed
from asgi_recorder._conversations.digest import digest_of
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Counted, Exchange, Json, needs_bodies, needs_previous_bodies
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._store.backend import Row
from asgi_recorder._store.confined import Store

if TYPE_CHECKING:
    from asgi_recorder._store.links.linker import Linker
    from asgi_recorder._store.links.table import Links

T = TypeVar("T")

_SLICE_SECONDS = 0.2
"""The linker's thread is then free for another question."""
_PAGE_RECORDS = 100
"""More would keep enough objects alive to set off full passes of the garbage collector, which stop the event loop."""
_NEAR_RECORDS = 128
"""While a file is being linked, a question about an exchange first has at least this many on each side of it linked."""


class Conversations:
    """Call `update` first. The other methods answer for the store as it was then, or later."""

    def __init__(self, store: Store, worker: Worker) -> None:
        self._store, self._worker = store, worker
        self._scanner: Scanner | None = None
        """The linker's, once there is one."""
        self.is_indexing = False
        """Whether the last `update` left records unlinked."""

    async def update(self, may_stop: bool = True) -> None:
        """It `may_stop` early in a large file that has few links yet."""
        await self._store.wait_for_backlog()
        await self._catch_up(may_stop)

    async def forget_deleted(self) -> None:
        if self._scanner:
            await self._store.ask_linker(lambda linker: linker.forget_gone(self._store.state), None)

    async def listed(self, filter: Filter, before: str | None) -> AsyncIterator[Json]:
        """The totals of each, oldest first. One that is not a page of the newest waits until all is linked."""
        if self.is_indexing and (not filter.limit or "cause" in filter.exact):
            await self._catch_up(may_stop=False)
        await self.link_near([self._store.state.last_seq])  # on a slow machine, one slice may not have reached those
        ends = await self._about([before], lambda links, roots: roots) if before else [None]
        roots = await self._newest_roots(filter, ends[0]) if ends else []

        def add_up(start: int, linker: "Linker") -> list[Json]:
            some = roots[start : start + _PAGE_RECORDS]
            return linker.totals(linker.ask(lambda links: links.counted(some, _PAGE_RECORDS)))

        done = 0
        while done < len(roots) and (page := await self._store.ask_linker(partial(add_up, done), list[Json]())):
            done += len(page)
            for totals in page:
                if totals:
                    yield totals

    async def conversation(self, id: str) -> list[Step]:
        """Oldest first."""
        return await self._about([id], lambda links, roots: links.steps(roots))

    async def members(self, ids: Collection[str]) -> list[str]:
        """All exchanges in the conversations of these, oldest first. Unknown ids are passed over."""
        return await self._about(ids, lambda links, roots: links.ids(roots))

    async def steps_of(self, seqs: list[int]) -> list[Step]:
        return await self._ask(lambda links: links.steps_of(seqs))

    async def link_near(self, seqs: list[int]) -> None:
        """While a file is being linked, these records come first, with their neighbours."""
        if self.is_indexing:
            await self._store.ask_linker(partial(self._link_near, seqs), None)

    async def step_of(self, stored: Stored, against: Stored | None = None) -> Step:
        """Also of a record in flight. With `against`, as if it continued that."""
        if self.is_indexing:
            await self.members([stored.id])  # which links the records near it
        step = await self._store.ask_linker(lambda linker: linker.step_of(stored, against), None)
        return step or Step(0, stored.id, await self._worker.run(digest_of, stored, Scanner()))

    async def totals(self, steps: list[Step]) -> Json:
        def add_up(linker: "Linker") -> Json:
            return linker.totals([[Counted(step.seq, step.count_failed_tools(), is_missed(step)) for step in steps]])[0]

        return await self._store.ask_linker(add_up, {})

    async def view(self, step: Step, render: Callable[[Exchange], T], later: Sequence[Step] = ()) -> T | None:
        """`render` of an exchange, or `None` if it has gone.

        Where `render` asks for no turns, `later` may name this step and those that will follow it. Their records are
        then read together, and with their bodies only where a change needs them.
        """
        with_bodies = not later or needs_bodies(step)
        if later and not with_bodies:
            await self._store.preload([one.seq for one in later], with_bodies)
        if (stored := await self._store.get(step.id, with_bodies)) is None:
            return None
        with_previous_bodies = not later or needs_previous_bodies(step)
        previous = await self._store.get(step.previous_id, with_previous_bodies) if step.previous_id else None
        if step.previous_id and not (previous or with_bodies):  # it is then shown as a first one, which may need them
            return await self.view(step, render)
        exchange = Exchange(step, stored, previous, self._scanner or Scanner())
        return await self._worker.run(render, exchange, is_heavy=exchange.is_heavy if with_bodies else stored.is_heavy)

    async def exchange(self, step: Step, stored: Stored, previous: Stored | None = None) -> Exchange:
        if previous is None and step.previous_id:
            previous = await self._store.get(step.previous_id)
        return Exchange(step, stored, previous, self._scanner or Scanner())

    async def _catch_up(self, may_stop: bool) -> None:
        """With what is stored now. Records that come meanwhile must not keep it from ending."""
        last_seq = self._store.state.last_seq

        def work(linker: "Linker") -> bool:
            self.is_indexing = not linker.catch_up(self._store.state, _SLICE_SECONDS, 0, last_seq)
            self._scanner = linker.scanner
            return self.is_indexing and not (may_stop and linker.was_far_behind)

        while await self._store.ask_linker(work, False):
            pass

    def _link_near(self, seqs: list[int], linker: "Linker") -> None:
        for start in {seq - seq % _NEAR_RECORDS for seq in seqs} if self.is_indexing else ():
            linker.catch_up(self._store.state, math.inf, start - _NEAR_RECORDS, start + 2 * _NEAR_RECORDS)

    async def _ask(self, question: Callable[["Links"], list[T]]) -> list[T]:
        return await self._store.ask_linker(lambda linker: linker.ask(question), [])

    async def _about(self, ids: Collection[str], question: Callable[["Links", list[int]], list[T]]) -> list[T]:
        """The question is given the roots of their conversations."""

        def ask(linker: "Linker") -> list[T]:
            self._link_near(seqs := linker.seqs_of(ids), linker)
            return linker.ask(lambda links: question(links, links.roots_of(seqs)))

        return await self._store.ask_linker(ask, [])

    async def _newest_roots(self, filter: Filter, before: int | None) -> list[int]:
        """With a filter it looks at ever more of the newest matches, until no other can be in a newer conversation."""

        async def newest(among: set[int] | None) -> list[int]:
            return await self._ask(lambda links: links.newest_roots(filter.limit, before, among))

        async def roots_of(page: list[Row]) -> list[int]:
            return await self._ask(lambda links: links.roots_of(row.key for row in page if isinstance(row.key, int)))

        if filter.keeps_all:
            return await newest(None)
        count = filter.limit and 8 * filter.limit
        while True:
            selection = await self._store.select(filter, [], count)
            roots = await newest({root async for page in selection.pages() for root in await roots_of(page)})
            if not count or selection.count < count:
                return roots
            first = await self._store.get(roots[0], with_bodies=False) if len(roots) == filter.limit else None
            if first and first.started_at > selection.lowest[0]:
                return roots
            count *= 8
