"""An answer of any size is written a record at a time, so that whoever asks can bound what it holds."""

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Exchange
from asgi_recorder._reader.query import Query
from asgi_recorder._record.record import Stored
from asgi_recorder._store.backend import Row

T = TypeVar("T")

Write = Callable[[bytes], Awaitable[None]]
Render = Callable[[Stored], bytes]
View = Callable[[Render], Awaitable[bytes | None]]
"""Renders one record, or gives `None` if it has gone."""
Fetch = Callable[[View, Render, Hashable], Awaitable[bytes | None]]
"""Gives `view(render)` when there is room for it. The last argument names `render`, so that bytes can be shared."""


def fetch_at_once(view: View, render: Render, form: Hashable) -> Awaitable[bytes | None]:
    return view(render)


async def each(values: Iterable[T]) -> AsyncIterator[T]:
    for value in values:
        yield value


class Answer(NamedTuple):
    write_to: Callable[[Write], Awaitable[None]]
    records: int = 0
    """How many a list or an export has chosen."""
    has_older: bool = False
    """Whether a list that was given no limit leaves out records that match."""


class Items:
    """Writes `opening` before the first item and `separator` before each other. One that has gone is left out."""

    def __init__(self, query: Query, fetch: Fetch, write: Write, separator: bytes, opening: bytes = b"") -> None:
        self._query, self._fetch, self.write = query, fetch, write
        self._separator, self._opening = separator, opening
        self.count = 0

    async def add(self, data: bytes | None) -> None:
        if data is not None:
            await self.write(self._separator if self.count else self._opening)
            await self.write(data)
            self.count += 1

    async def add_row(self, row: Row, render: Render, form: Hashable) -> None:
        await self.add(await self._fetch(lambda bounded: self._query.view_row(row, bounded), render, form))

    async def add_exchange(self, step: Step, render: Callable[[Exchange], bytes], later: Sequence[Step] = ()) -> None:
        """`later` is as for `Conversations.view`."""
        exchange: Exchange

        async def view(bounded: Render) -> bytes | None:
            def render_found(found: Exchange) -> bytes:
                nonlocal exchange
                exchange = found
                return bounded(found.stored)

            await self._query.pace.yield_if_due()
            return await self._query.linked.view(step, render_found, later)

        # The bytes depend on its links too, so no other reader's copy will do.
        await self.add(await self._fetch(view, lambda _: render(exchange), object()))


def group_head(model: str, config: bytes | None) -> bytes:
    """A group up to its first record. The count comes last, when it is known."""
    return b'{"model":%s,"config":%s,"records":[' % (jsonlib.dumps(model), config or b"{}")
