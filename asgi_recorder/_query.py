"""Reads the store without stalling the event loop, and without holding on to more than one record at a time."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from asgi_recorder._core import Core
from asgi_recorder._filters import Filter
from asgi_recorder._hub import Follow
from asgi_recorder._loops import Pace
from asgi_recorder._record import HEAVY_BYTES, Stored

T = TypeVar("T")


class Row(NamedTuple):
    started_at: float
    key: int | str
    id: str
    model: str
    config: bytes | None


class Query:
    def __init__(self, core: Core, filter: Filter | None = None) -> None:
        self.core = core
        self.filter = filter or Filter()
        self.pace = Pace()

    async def view(self, key: int | str, render: Callable[[Stored], T], follow: Follow | None = None) -> T | None:
        """`render` of the record with this sequence number or id, or `None` if it has gone."""
        await self.pace.breathe()
        entry = self.core.store.get(key)
        if entry is None:
            return None

        def work() -> T | None:
            stored = self.core.resolve(entry, follow)
            return None if stored is None else render(stored)

        is_heavy = entry.size > HEAVY_BYTES if isinstance(entry, Stored) else entry.is_heavy
        return await self.core.offload(work) if is_heavy else work()

    async def rows(self, keys: list[int] | None = None) -> list[Row]:
        """The records that match, oldest first: all of them, in flight too, or those among `keys`, in that order."""
        found: list[Row] = []
        candidates: list[int] | list[int | str] = await self._all_keys() if keys is None else keys
        for key in candidates:
            if row := await self.view(key, partial(self._row, key)):
                found.append(row)
        if keys is None:
            # One that ended while the keys were read is there under both.
            found = sorted({row.id: row for row in found}.values(), key=lambda row: row.started_at)
        return found[-self.filter.limit :] if self.filter.limit else found

    async def each(self, render: Callable[[Stored], T]) -> AsyncIterator[T]:
        for row in await self.rows():
            if (item := await self.view(row.key, render)) is not None:
                yield item

    async def delete(self) -> bool:
        """False, with nothing removed, if the records are shared and their server is away."""
        ids = [row.id for row in await self.rows()]
        if self.core.shared and not await self.core.shared.delete(ids):
            return False
        self.core.store.remove(ids)
        return True

    async def _all_keys(self) -> list[int | str]:
        await self.core.catch_up()
        unnumbered = self.core.store.unnumbered()
        return [*unnumbered, *self.core.store.seqs()]

    def _row(self, key: int | str, stored: Stored) -> Row | None:
        if not self.filter.matches(stored):
            return None
        return Row(stored.started_at, key, stored.id, stored.model, stored.config)
