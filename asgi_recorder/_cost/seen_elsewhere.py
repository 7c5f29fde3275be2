"""Counts a call once in a shared store, where one process sent it, such as `proxy`, and another served it."""

from collections import deque
from typing import Any, NamedTuple

from asgi_recorder._cost.seen_twice import Spent, less, spent_of
from asgi_recorder._record.record import Stored

MAX_RECENT = 1024
"""Of each side. The two records end together, so they are stored close to each other."""
_LATE_SECONDS = 1.0
"""An app may finish this long after its client has the whole reply."""


class _Call(NamedTuple):
    is_sent: bool
    model: str
    instance: Any
    start: float
    end: float
    usage: Any
    spent: Spent
    request_bytes: int
    response_bytes: int


class RecentCalls:
    """The record that is stored first has the tokens and the cost. For one thread at a time."""

    def __init__(self) -> None:
        self._calls: tuple[deque[_Call], deque[_Call]] = deque(maxlen=MAX_RECENT), deque(maxlen=MAX_RECENT)
        """Served, and sent."""

    def __bool__(self) -> bool:
        return any(self._calls)

    def note(self, fields: dict[str, Any], request_bytes: int, response_bytes: int | None) -> None:
        """Of a record that is stored already."""
        if call := _call_of(fields, request_bytes, response_bytes or 0):
            self._calls[call.is_sent].append(call)

    def count_once(self, stored: Stored, is_noted: bool = True) -> Stored:
        fields = stored.fields()
        if not (new := _call_of(fields, stored.request_size, len(stored.bodies[1] or b""))):
            return stored
        others = self._calls[not new.is_sent]
        found = [one for one in others if one.spent.input == new.spent.input and _is_same(new, one)]
        if not found:
            self._calls[new.is_sent].extend([new] * is_noted)
            return stored
        others.remove(other := min(found, key=lambda one: abs(one.start - new.start) + abs(one.end - new.end)))
        return stored.with_fields(less(fields, other.spent))


def _call_of(fields: dict[str, Any], request_bytes: int, response_bytes: int) -> _Call | None:
    spent, start, duration = spent_of(fields), fields.get("started_at"), fields.get("duration_ms")
    if not (spent.input and isinstance(start, int | float) and isinstance(duration, int | float)):
        return None
    is_sent = "proxy_to" in fields or fields.get("direction") == "outbound"
    where = is_sent, fields["model"], fields.get("instance")
    return _Call(*where, start, start + duration / 1000, fields.get("usage"), spent, request_bytes, response_bytes)


def _is_same(one: _Call, other: _Call) -> bool:
    """Each process may have its own `redact` and limits, so that their bodies differ."""
    sent, served = (one, other) if one.is_sent else (other, one)
    if not sent.start <= served.start <= sent.end or one.model != other.model or one.instance == other.instance:
        return False
    has_no_bodies = not (one.request_bytes and other.request_bytes)
    is_alike = has_no_bodies or one.request_bytes == other.request_bytes or one.response_bytes == other.response_bytes
    is_cut_short = sent.spent.output is None and sent.spent.is_partial
    return is_alike and (is_cut_short or (served.end <= sent.end + _LATE_SECONDS and one.usage == other.usage))
