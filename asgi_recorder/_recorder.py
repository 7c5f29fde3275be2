"""The handle that users hold."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import Any, Unpack

from starlette.types import ASGIApp

from asgi_recorder._core import Core
from asgi_recorder._filters import Filter
from asgi_recorder._integrations import attach
from asgi_recorder._loops import Waker
from asgi_recorder._query import Query
from asgi_recorder._record import Record, Stored
from asgi_recorder._settings import Options, read_settings
from asgi_recorder._web.feed import Feed


class Recorder:
    """A bounded store of recorded exchanges, and the ways to read it. A bad option raises, and names itself."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._core = Core(read_settings(options))
        attach(self._core)

    @property
    def app(self) -> ASGIApp:
        """The feed as an app of its own, to mount anywhere. The same access rule guards it."""
        return self._feed

    async def records(self, **filters: Any) -> list[Record]:
        """The records that match the feed's filters, oldest first, those in flight included."""
        query = Query(self._core, Filter.from_keywords(filters))
        return [record async for record in query.each(Stored.to_record)]

    @asynccontextmanager
    async def subscribe(self, **filters: Any) -> AsyncIterator[AsyncIterator[Record]]:
        """Finished records from now on. A reader that falls behind misses those that were evicted meanwhile."""
        query = Query(self._core, Filter.from_keywords(filters))
        with self._core.hub.subscribe() as waker:
            await self._core.catch_up()
            async with aclosing(self._follow(query, waker, self._core.store.last_seq)) as records:
                yield records

    @cached_property
    def _feed(self) -> Feed:
        """Made on first use, so that a recorder that serves nothing needs no token."""
        return Feed(self._core)

    async def _follow(self, query: Query, waker: Waker, position: int) -> AsyncGenerator[Record, None]:
        def render(stored: Stored) -> Record | None:
            return stored.to_record() if query.filter.matches(stored) else None

        while True:
            for seq in self._core.store.seqs(after=position):
                position = seq
                if record := await query.view(seq, render):
                    yield record
            await waker.wait()
