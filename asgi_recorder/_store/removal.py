"""The steps of a deletion that change the store. Each raises `CannotDelete`."""

from collections.abc import Callable, Sequence

from asgi_recorder._record.erasure import Erasure
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored, is_hidden_request
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._store.keeper import Keeper

_QUEUE_SECONDS = 5.0


class CannotDelete(OSError):
    """Its text is a sentence for the user."""


class Removal:
    """For one deletion. It is tried also while writes fail, since that is how a full backend gets room."""

    def __init__(self, store: BufferedStore) -> None:
        self._store, self._failures_before = store, store.health.read_failures

    def check_readable(self) -> None:
        """While the store cannot be read, a search would miss records."""
        if cause := self._store.health.problems.get("reading"):
            raise CannotDelete(f"The records cannot be removed now: {cause}.")

    def check_no_read_failed(self) -> None:
        """At the end. A read that fails gives nothing, and the next may work again."""
        if self._store.health.read_failures != self._failures_before:
            raise CannotDelete("The store could not be read for a moment, so records may have been missed. Try again.")

    async def add_erasure(self, erasure: Erasure | None) -> None:
        """From now on no worker stores what it covers."""
        if erasure:
            await self._change(lambda keeper: keeper.add_erasure(erasure))

    async def delete(self, ids: list[str]) -> None:
        await self._change(lambda keeper: keeper.delete(ids))

    async def delete_unread(self, filter: Filter) -> None:
        await self._store.refresh()
        if ids := [call.id for call in (await self._store.unread(filter)).calls]:
            await self._change(lambda keeper: keeper.delete_unread(ids))

    async def replace_requests(self, requests: Sequence[Stored]) -> None:
        """Through the queue, so that no earlier form of one is written after it."""
        for request in requests:
            self._store.add_request(request)
        if requests and (queue := self._store.queue):
            await self._store.ask_keeper(lambda _: queue.wait_until_written(_QUEUE_SECONDS))
            found = await self._store.requests([request.id for request in requests])
            if not all(map(is_hidden_request, found.values())):
                raise CannotDelete("The records are removed, but not yet all of their requests. Try again.")

    async def rewrite(self) -> None:
        await self._change(Keeper.rewrite)

    async def _change(self, function: Callable[[Keeper], None]) -> None:
        if self._store.is_read_only:
            raise CannotDelete("The records are open read-only.")
        self.check_readable()
        try:
            await self._store.ask_keeper(function)
        except Unavailable as problem:
            raise CannotDelete(f"The records cannot be removed now: {problem}.") from None
