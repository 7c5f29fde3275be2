"""The records that finish from now on, for `Recorder.subscribe`."""

from collections import deque
from typing import Self

from asgi_recorder._reader.query import NUMBERS_AT_ONCE, Query
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._runtime.loops import Waker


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
