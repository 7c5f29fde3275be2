"""Counts a call once where a recorder sees it twice.

A gateway serves a request with the reply of a call that it makes, and a service may call itself. The record that is
made first has the tokens and the cost, so neither depends on the other being recorded at all.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from asgi_recorder._apis import content_reader, dialect_for_reply, dialect_named
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.tokens import NAMES
from asgi_recorder._apis.turns import Text, ToolCall
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import as_cost, counts_of
from asgi_recorder._runtime.process import renew_after_fork

_MAX_ENTRIES = 16_384
"""Keys and sightings together, which make some 4,000 records or more."""
_MAX_IN_GROUP = 256


@dataclass(slots=True, frozen=True)
class Spent:
    input: int | None
    output: int | None
    cost: float | None
    is_partial: bool


@dataclass(slots=True)
class _Sighting:
    id: str
    is_sent: bool
    is_in_gateway: bool
    """Whether it is a recorded request that made calls, or one of those calls."""
    start: float
    end: float
    marks: tuple[int, ...]
    """Hashes of its reply's id and content."""
    spent: Spent
    counted: Spent | None = None
    """What earlier records have of it."""
    is_paired: bool = False


class Ledger:
    """The latest calls of one recorder, from when it begins its first outbound one."""

    def __init__(self) -> None:
        self._has_calls = False
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock = threading.RLock()
        self._groups: OrderedDict[int | str, list[_Sighting]] = OrderedDict()
        """By the id of a request that made calls, and by the hash of what was on the wire."""
        self._sightings = 0

    def expect_call(self, cause_id: str | None) -> None:
        """`cause_id` is that of the request being served, if that is recorded."""
        self._has_calls = True
        if cause_id:
            with self._lock:
                self._group(cause_id)

    def count_once(self, stored: Stored, whole: Stored, captured: Captured, reply: Any = None) -> Stored:
        """`whole` is the same record before `redact`, with its bodies. It gives the same again for the same record."""
        if not self._has_calls or not 0 < captured.status < 400 or captured.end_time is None:
            return stored
        fields, is_sent = stored.fields(), captured.upstream is not None
        reply = reply if type(reply) is dict else jsonlib.loads_object(whole.response or b"")
        dialect = dialect_for_reply(dialect_named(fields["api"]), reply)
        request_id = (captured.cause and captured.cause[0]) if is_sent else captured.id
        is_in_gateway = request_id in self._groups
        reply_id = dialect.reply_id(reply)
        marks = _marks(dialect, reply, reply_id) if is_in_gateway else ()
        times = captured.start_time, captured.end_time
        new = _Sighting(captured.id, is_sent, is_in_gateway, *times, marks, spent_of(fields))
        wire_key = hash((fields["api"], reply_id, whole.request or whole.model))
        with self._lock:
            wire = self._group(wire_key)
            if known := next((one for one in wire if one.id == new.id), None):
                new = known
            else:
                related = self._groups.get(request_id or "")
                new.counted = _in_gateway(new, related or []) or _on_wire(new, wire)
                for group in (wire,) if related is None else (wire, related):
                    self._sightings += len(group) < _MAX_IN_GROUP
                    group.append(new)
                    del group[:-_MAX_IN_GROUP]
                if request_id and related is not None:
                    self._groups.move_to_end(request_id)
        return stored if new.counted is None else stored.with_fields(less(fields, new.counted))

    def _group(self, key: int | str) -> list[_Sighting]:
        group = self._groups.setdefault(key, [])
        self._groups.move_to_end(key)
        while len(self._groups) + self._sightings > _MAX_ENTRIES:
            self._sightings -= len(self._groups.popitem(last=False)[1])
        return group


def spent_of(fields: dict[str, Any]) -> Spent:
    tokens = counts_of(fields.get("tokens"))
    return Spent(tokens["input"], tokens["output"], as_cost(fields.get("cost")), bool(fields.get("cost_missing")))


def _marks(dialect: Dialect, reply: Json, reply_id: str) -> tuple[int, ...]:
    """A gateway may translate a reply to another API, give it a new id, and drop or estimate its counts."""
    turns = dialect.reply_turns(reply, {}, content_reader(dialect)) if dialect.claims_reply(reply) else []
    parts = [part for turn in turns for part in turn.parts]
    text = "".join(part.text for part in parts if isinstance(part, Text)).strip()
    calls = tuple(part.name for part in parts if isinstance(part, ToolCall))
    return tuple(hash(mark) for mark in (reply_id, (text or calls) and (text, calls)) if mark)


def _in_gateway(new: _Sighting, related: list[_Sighting]) -> Spent | None:
    """A request that asks a model on the side, and then answers by itself, has a reply of its own."""
    others = [one for one in related if one.is_sent != new.is_sent]
    counts = new.spent.input, new.spent.output
    if not new.is_sent and len(others) > 1 and any(counts):
        whole = _sum([one.spent for one in others])
        if (whole.input, whole.output) == counts:
            return whole
    for other in reversed(others):
        has_same_counts = any(counts) and counts == (other.spent.input, other.spent.output)
        if has_same_counts or not set(new.marks).isdisjoint(other.marks):
            # A request stands for one call, however many of them had the same reply.
            if new.is_sent and (other.counted or any(one.counted for one in related if one.is_sent)):
                return None
            return other.spent
    is_uncounted = not new.is_sent and others and not any(counts)
    return _sum([one.spent for one in others]) if is_uncounted and new.spent.is_partial else None


def _on_wire(new: _Sighting, wire: list[_Sighting]) -> Spent | None:
    """The same request and reply, which were served while they were being sent."""
    found = [other for other in wire if _is_pair(*((new, other) if new.is_sent else (other, new)))]
    if not found:
        return None
    other = min(found, key=lambda one: abs(one.start - new.start) + abs(one.end - new.end))
    new.is_paired = other.is_paired = True
    return other.spent


def _is_pair(sent: _Sighting, served: _Sighting) -> bool:
    is_free = not (sent.is_paired or served.is_paired or (sent.is_in_gateway and served.is_in_gateway))
    return is_free and sent.is_sent and not served.is_sent and sent.start <= served.start <= sent.end


def _sum(spent: list[Spent]) -> Spent:
    costs = [one.cost for one in spent if one.cost is not None]
    is_partial = len(costs) < len(spent) or any(one.is_partial for one in spent)
    input, output = sum(one.input or 0 for one in spent), sum(one.output or 0 for one in spent)
    return Spent(input, output, sum(costs) if costs else None, is_partial)


def less(fields: dict[str, Any], counted: Spent) -> dict[str, Any]:
    """It keeps only what the other record lacks. With no count of cached tokens, it is not taken for a cache miss."""
    own = spent_of(fields)
    tokens = dict.fromkeys(NAMES) | {
        "input": 0 if counted.input is not None else own.input or 0,
        "output": 0 if counted.output is not None else own.output or 0,
    }
    cost = None if own.cost is None and counted.cost is None else 0.0
    if own.cost is not None and (counted.cost is None or counted.is_partial):
        cost = round(max(own.cost - (counted.cost or 0), 0.0), 12)
    if not cost:
        fields.pop("cost_missing", None)
    return fields | {"tokens": tokens, "cost": cost}
