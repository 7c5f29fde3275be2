"""The event stream of a confined caller. It sends no sequence number, since the gaps would count others' records.

An event's id is `STORE-POSITION-NUMBER`. The position is encrypted with the store's epoch, which all workers know and
such a caller is never told. A record's number is the microsecond in which it began.
"""

import hmac
import re
import secrets
from bisect import bisect_right
from typing import Any

from asgi_recorder._reader.answers import Render
from asgi_recorder._reader.query import Query
from asgi_recorder._record.columns import microseconds
from asgi_recorder._store.buffered import Cursor, Key
from asgi_recorder._web.events import UNKNOWN, Found, Subscription
from asgi_recorder._web.updates import Updates

_EVENT_ID = re.compile(r"([0-9a-f]{12})-([0-9a-f]{16})([0-9a-f]{16})-[0-9]{1,18}")
_MAX_HELD = 5000


class ConfinedUpdates(Updates):
    """`held` names the caller's newest records one by one, and comes only when one of those has gone."""

    def __init__(self, query: Query) -> None:
        super().__init__(query)
        self._numbers: dict[int, int] = {}
        """By sequence number."""
        self._older = 0
        """Records up to this number are taken to be held."""
        self._has_looked = False

    def note_numbered(self, id: str, seq: int, started_at: float) -> None:
        super().note_numbered(id, seq, started_at)
        self._numbers[seq] = _number(started_at)
        if len(self._numbers) > _MAX_HELD:
            self._older = max(self._older, self._numbers.pop(next(iter(self._numbers))))

    async def _has_lost_numbers(self) -> bool:
        if not await super()._has_lost_numbers() or self._store.degraded:
            return False
        self._missing, newest = self._count_missing(), self._store.cursor.seq
        edges = [edge for first, last in await self._store.ranges() for edge in (first, last + 1)]
        before = len(self._numbers)
        self._numbers = {seq: one for seq, one in self._numbers.items() if bisect_right(edges, seq) % 2 or seq > newest}
        return len(self._numbers) < before

    async def _ranges(self) -> list[tuple[int, int]]:
        if not self._has_looked:  # a caller that resumes has records from earlier connections
            self._has_looked, self._numbers = True, {}
            selection = await self._store.select(self._query.filter, [], _MAX_HELD + 1)
            async for page in selection.pages():
                for row in page:
                    if isinstance(row.key, int):
                        self.note_numbered(row.id, row.key, row.started_at)
        newer = sorted({number for number in self._numbers.values() if number > self._older})
        return [(1, self._older)] * bool(self._older) + [(number, number) for number in newer]


class ConfinedSubscription(Subscription):
    _updates_class = ConfinedUpdates

    def _event_id(self, seq: int, started_at: float | None) -> str:
        nonce = secrets.token_hex(8)
        number = 0 if started_at is None else _number(started_at)
        return f"{_keyed(self._epoch, 'store')[:12]}-{nonce}{seq ^ _pad(self._epoch, nonce):016x}-{number}"

    def _cursor_of(self, event_id: str) -> Cursor:
        epoch, given = self._store.cursor.epoch, _EVENT_ID.fullmatch(event_id)
        if not given or given[1] != _keyed(epoch, "store")[:12]:
            return UNKNOWN
        return Cursor(epoch, int(given[3], 16) ^ _pad(epoch, given[2]))

    async def _send_dropped(self, count: int | None, seq: int) -> None:
        """Whose records have gone cannot be told any more. Where none was ever lost, they were deleted."""
        if count is None or self._store.state.evicted or self._store.state.dropped:
            await super()._send_dropped(None, seq)

    async def _fetch(self, key: Key, render: Render, *more: Any) -> Found | None:
        """Another caller's record is one that the filters leave out, and no loss."""
        found = await super()._fetch(key, render, *more)
        return found or (Found(b"") if isinstance(key, int) and key >= self._store.state.first_seq else None)


def _number(started_at: float) -> int:
    return max(microseconds(started_at), 1)


def _keyed(epoch: str, text: str) -> str:
    return hmac.digest(epoch.encode(), text.encode(), "sha256").hex()


def _pad(epoch: str, nonce: str) -> int:
    return int(_keyed(epoch, nonce)[:16], 16)
