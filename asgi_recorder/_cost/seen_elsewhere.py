"""Counts a call once in a shared store, where one process sent it, such as `proxy`, and another served it."""

from dataclasses import dataclass
from typing import Any

from asgi_recorder._apis.bills import measures_in
from asgi_recorder._cost.seen_twice import MAX_RECENT, Pairs, Sighting, early_by, less, same_call, spent_of
from asgi_recorder._record.record import Stored

CLOCK_SLACK_SECONDS = 0.25
"""By which the clocks of two hosts may differ."""

_LATE_SECONDS = 1.0
"""An app may finish this long after its client has the whole reply."""


@dataclass(slots=True, eq=False)
class _Call(Sighting):
    instance: Any
    usage: Any
    request_bytes: int
    response_bytes: int


class RecentCalls(Pairs[_Call]):
    def __init__(self, most: int | None = MAX_RECENT) -> None:
        super().__init__(_is_same, most)

    def note(self, fields: dict[str, Any], request_bytes: int, response_bytes: int | None) -> None:
        """Of a record that is stored already."""
        if call := sighting_of(fields, request_bytes, response_bytes or 0):
            self.add(call)

    def count_once(self, stored: Stored, is_noted: bool = True) -> Stored:
        new = sighting_of(fields := stored.fields(), stored.request_size, len(stored.bodies[1] or b""))
        if new and (other := self.take_other(new)):
            return stored.with_fields(less(fields | {"same_call": same_call(fields, other)}, other.spent))
        if new and is_noted:
            self.add(new)
        return stored

    def _clock_slack(self, sent: _Call, served: _Call) -> float:
        sender, server = (str(call.instance).rpartition(":")[0] for call in (sent, served))
        return 0.0 if sender == server else CLOCK_SLACK_SECONDS


def sighting_of(fields: dict[str, Any], request_bytes: int, response_bytes: int) -> _Call | None:
    spent, start, duration = spent_of(fields), fields.get("started_at"), fields.get("duration_ms")
    has_used = spent.input or (spent.input is None and measures_in(fields.get("usage")))
    if not (has_used and isinstance(start, int | float) and isinstance(duration, int | float)):
        return None
    is_sent = "proxy_to" in fields or fields.get("direction") == "outbound"
    seen = (
        hash((fields["model"], spent.input)),
        is_sent,
        start - is_sent * early_by(fields),
        start + duration / 1000,
        spent,
    )
    return _Call(fields["id"], *seen, fields.get("instance"), fields.get("usage"), request_bytes, response_bytes)


def _is_same(sent: _Call, served: _Call) -> bool:
    """Each process may have its own `redact` and limits, so that their bodies differ."""
    has_no_bodies = not (sent.request_bytes and served.request_bytes)
    has_same_size = sent.request_bytes == served.request_bytes or sent.response_bytes == served.response_bytes
    is_cut_short = sent.spent.output is None and sent.spent.is_partial
    has_same_end = served.end <= sent.end + _LATE_SECONDS and sent.usage == served.usage
    return sent.instance != served.instance and (has_no_bodies or has_same_size) and (is_cut_short or has_same_end)
