"""For a subscriber with `updates=true`: which of the records that it was sent have changed or gone.

Finished records are named by their numbers, so only the ids of those that have none yet are remembered.
"""

from typing import Any

import anyio

from asgi_recorder._reader.query import Query

_SWEEP_SECONDS = 2.0


class Updates:
    def __init__(self, query: Query) -> None:
        self._query, self._store = query, query.store
        self._unnumbered: dict[str, bool] = {}
        """By id, whether it was in flight when it was last sent. With Redis, an ended one waits for its number."""
        self._deletions = self._store.state.deletions
        self._missing: int | None = None
        self._has_lost = False
        self.sweep_at = anyio.current_time() + _SWEEP_SECONDS

    def note_sent(self, id: str, is_in_flight: bool) -> None:
        self._unnumbered[id] = is_in_flight

    def note_numbered(self, id: str, seq: int, started_at: float) -> None:
        self._unnumbered.pop(id, None)

    def note_gone(self, id: str) -> None:
        self._has_lost |= self._unnumbered.pop(id, None) is not None

    async def stale_ids(self) -> list[str]:
        """To be sent again: those that have ended, and at each sweep all in flight, since any may match by now."""
        listed = self._query.listed_in_flight()
        stale = [id for id, was_in_flight in self._unnumbered.items() if was_in_flight and id not in listed]
        is_sweep, deletions = anyio.current_time() >= self.sweep_at, self._store.state.deletions
        if is_sweep or deletions != self._deletions:
            self._deletions = deletions
            self._has_lost |= await self._has_lost_numbers()
            for id, was_in_flight in list(self._unnumbered.items()):
                if not was_in_flight and not await self._store.get(id):
                    self.note_gone(id)
        if is_sweep:
            self.sweep_at = anyio.current_time() + _SWEEP_SECONDS
        return [*stale, *listed] if is_sweep else stale

    async def held(self, knows_numbers: bool) -> dict[str, Any] | None:
        """The data of a `held` event: at first, and then whenever something has gone."""
        if self._missing is not None and not self._has_lost:
            return None
        self._missing, self._has_lost = self._count_missing(), False
        numbers = await self._ranges() if knows_numbers else None
        return {"numbers": numbers, "ids": list(self._unnumbered)}

    async def _has_lost_numbers(self) -> bool:
        return self._missing is not None and self._count_missing() != self._missing

    async def _ranges(self) -> list[tuple[int, int]]:
        return await self._store.ranges()

    def _count_missing(self) -> int:
        return self._store.cursor.seq - self._store.state.records
