"""Counts a call once where it is seen twice. The first record has the tokens and the cost.

So neither record depends on the other being made at all. `Pairs` finds a call that was served while it was being sent,
as when a service calls itself. A gateway serves a request with the reply of a call that it makes, and `Ledger` finds
those among the request's own calls.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from asgi_recorder._apis import content_reader, dialect_for_reply, dialect_named
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.tokens import NAMES
from asgi_recorder._apis.turns import Text, ToolCall
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import as_cost, counts_of
from asgi_recorder._record.tool_calls import is_tool_call
from asgi_recorder._runtime.process import renew_after_fork

MAX_RECENT = 1024
"""Of each side. The two records of a pair end together, so they come close to each other."""
_MAX_IN_GATEWAY = 256


@dataclass(slots=True, frozen=True)
class Spent:
    input: int | None
    output: int | None
    cost: float | None
    is_partial: bool


@dataclass(slots=True, eq=False)
class Sighting:
    id: str
    key: int
    """The same for both of a pair."""
    is_sent: bool
    start: float
    end: float
    spent: Spent


S = TypeVar("S", bound=Sighting)


class Pairs(Generic[S]):
    """The latest calls that have been seen on one side only. For one thread at a time."""

    def __init__(self, is_same: Callable[[S, S], bool], most: int | None = MAX_RECENT) -> None:
        """`is_same` is given the one that was sent, then the one that was served."""
        self._is_same = is_same
        self._by_is_sent = {side: deque[S](maxlen=most) for side in (False, True)}

    def __bool__(self) -> bool:
        return any(self._by_is_sent.values())

    def add(self, new: S) -> None:
        self._by_is_sent[new.is_sent].append(new)

    def take_other(self, new: S) -> S | None:
        others = self._by_is_sent[not new.is_sent]
        if not (found := [one for one in others if one.key == new.key and self._is_pair(new, one)]):
            return None
        others.remove(other := min(found, key=lambda one: abs(one.start - new.start) + abs(one.end - new.end)))
        return other

    def _is_pair(self, one: S, other: S) -> bool:
        sent, served = (one, other) if one.is_sent else (other, one)
        slack = self._clock_slack(sent, served)
        return sent.start - slack <= served.start <= sent.end + slack and self._is_same(sent, served)

    def _clock_slack(self, sent: S, served: S) -> float:
        return 0.0


@dataclass(slots=True, eq=False)
class _Sighting(Sighting):
    is_in_gateway: bool
    is_served_socket: bool
    marks: tuple[int, ...]
    """Hashes of its reply's id and content."""
    counted: Spent | None = None
    """What earlier records have of it."""


class Ledger:
    """Of one recorder, which gives it each record once."""

    def __init__(self) -> None:
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._pairs = Pairs[_Sighting](lambda sent, served: not (sent.is_in_gateway and served.is_in_gateway))

    def count_once(self, stored: Stored, whole: Stored, captured: Captured, reply: Json) -> Stored:
        """`whole` is the same record before `redact`, with its bodies."""
        if not 0 < captured.status < 400 or captured.end_time is None:
            return stored
        fields, is_in_gateway = stored.fields(), captured.gateway is not None
        dialect = dialect_for_reply(dialect_named(fields["api"]), reply)
        reply_id = dialect.reply_id(reply)
        key = hash((fields["api"], reply_id, whole.request or whole.model))
        marks = _marks(dialect, reply, reply_id) if is_in_gateway else ()
        times = captured.start_time - (early_by(fields) if captured.is_outbound else 0), captured.end_time
        places = is_in_gateway, bool(captured.socket) and not captured.is_outbound
        new = _Sighting(stored.id, key, captured.is_outbound, *times, spent_of(fields), *places, marks)
        with self._lock:
            related = [] if captured.gateway is None else captured.gateway.setdefault(self, [])
            new.counted = _in_gateway(new, related)
            related[:] = *related[1 - _MAX_IN_GATEWAY :], new
            pair = [one for one in related if one is new or one.spent is new.counted]
            if new.counted and any(one.is_served_socket for one in pair):  # a socket stands for many calls
                related[:] = [one for one in related if one not in pair]
            if not new.counted and (other := self._pairs.take_other(new)):
                new.counted, fields["same_call"] = other.spent, same_call(fields, other)
            else:
                self._pairs.add(new)
        return stored if new.counted is None else stored.with_fields(less(fields, new.counted))


def early_by(fields: dict[str, Any]) -> float:
    """In seconds. The server may begin a call on a WebSocket before its client hears of it."""
    return 1.0 if fields.get("transport") else 0.0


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


def _sum(spent: list[Spent]) -> Spent:
    costs = [one.cost for one in spent if one.cost is not None]
    is_partial = len(costs) < len(spent) or any(one.is_partial for one in spent)
    input, output = sum(one.input or 0 for one in spent), sum(one.output or 0 for one in spent)
    return Spent(input, output, sum(costs) if costs else None, is_partial)


def same_call(fields: dict[str, Any], other: Sighting) -> dict[str, Any]:
    """For the second record of a pair. If it is the one that was sent, its run needs what it spent."""
    spent = () if other.is_sent else ("tokens", "cost", "cost_missing")
    return {"id": other.id} | {name: fields[name] for name in spent if name in fields}


def less(fields: dict[str, Any], counted: Spent) -> dict[str, Any]:
    """It keeps only what the other record lacks. With no count of cached tokens, it is not taken for a cache miss."""
    if is_tool_call(fields):
        return fields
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
