"""The handle that users hold."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, Self, Unpack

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
            yield _Finished(query, waker)

    @cached_property
    def _feed(self) -> Feed:
        """Made on first use, so that a recorder that serves nothing needs no token."""
        return Feed(self._core)


class _Finished:
    """Not a generator, so that a wait that is cancelled, as by a timeout, loses no record and does not end it."""

    def __init__(self, query: Query, waker: Waker) -> None:
        self._query, self._waker, self._store = query, waker, query.core.store
        self._epoch, self._position = self._store.epoch, self._store.last_seq
        self._unread: deque[int] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        while True:
            if self._epoch != self._store.epoch:
                self._epoch, self._position, self._unread = self._store.epoch, 0, deque()
            self._unread = self._unread or deque(self._store.seqs(after=self._position))
            if not self._unread:
                await self._waker.wait()
                continue
            record = await self._query.view(self._unread[0], self._render)
            self._position = self._unread.popleft()
            if record:
                return record

    def _render(self, stored: Stored) -> Record | None:
        return stored.to_record() if self._query.filter.matches(stored) else None
