"""Counts, tokens, cost and percentiles, per model or by any other key."""

import math
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from asgi_recorder._apis import dialect_named
from asgi_recorder._apis.tokens import NAMES, Tokens, as_count
from asgi_recorder._record.filters import LAST, Place
from asgi_recorder._record.record import STATES

MEASURES = ("duration_ms", "ttft_ms", "tokens_per_second")
SUMMED_TOKENS = ("input", "output", "cached", "cache_write")
_PERCENTILES = (50, 90, 95, 99)
_LEAST_RUN = 512
_SORTED_AT_ONCE = 4096
"""To sort keeps the GIL, and these take about half a millisecond."""


def counts_of(tokens: Any) -> Tokens:
    """A record's `tokens` with every name, whatever `redact` or a file put there."""
    return {name: as_count(tokens.get(name)) for name in NAMES} if isinstance(tokens, dict) else dict.fromkeys(NAMES)


def as_cost(value: Any) -> float | None:
    return value if (type(value) is int or isinstance(value, float)) and 0 <= value < 2**53 else None


def as_number(value: Any) -> float | None:
    return value if type(value) in (int, float) and abs(value) < 2**63 else None


def sample_rate_of(fields: dict[str, Any]) -> float:
    return rate if (rate := as_number(fields.get("sample_rate"))) is not None and 0 <= rate < 1 else 1


def as_sampled(rate: float) -> dict[str, Any]:
    """What a total says when some of its records are from a sample."""
    return {"sampled": True, "sample_rate": rate} if rate < 1 else {}


def is_unpriced(fields: dict[str, Any]) -> bool:
    """Whether a total of costs leaves out this record, or a part of it.

    Nothing is billed for one whose counts are all 0, or for one that failed with no counts.
    """
    if fields["state"] == "in_flight" or not dialect_named(fields.get("api", "")).is_billed:
        return False
    if fields.get("cost_missing") or as_cost(fields.get("cost")) is not None:
        return bool(fields.get("cost_missing"))
    reported = [count for count in counts_of(fields.get("tokens")).values() if count is not None]
    return any(reported) if reported else fields["state"] != "failed"


def is_uncounted(fields: dict[str, Any]) -> bool:
    """Whether a total of tokens leaves out this record, or its output. A whole reply may have no output."""
    tokens = counts_of(fields.get("tokens"))
    return (
        tokens["output"] is None and (tokens["input"] is None or fields["state"] != "completed") and is_unpriced(fields)
    )


def counted_reply_id(fields: dict[str, Any]) -> str | None:
    """Of a reply that can be fetched again, if this record has its tokens."""
    reply_id = fields.get("reply_id")
    return reply_id if isinstance(reply_id, str) and any(counts_of(fields.get("tokens")).values()) else None


class Sums:
    """Tokens and cost. A sum is `None` until a record has a value for it."""

    def __init__(self) -> None:
        self.tokens: Tokens = dict.fromkeys(NAMES)
        self.cost: float | None = None
        self.unpriced = self.uncounted = 0

    def add_sums(self, tokens: Tokens, cost: float | None, unpriced: int, uncounted: int) -> None:
        for name, count in tokens.items():
            if count is not None:
                self.tokens[name] = (self.tokens[name] or 0) + count
        if cost is not None:
            self.cost = round((self.cost or 0) + cost, 12)
        self.unpriced += unpriced
        self.uncounted += uncounted


class RecordSums(Sums):
    """A call that left before its reply was finished is not left out, once a fetch of that reply is added too."""

    def __init__(self) -> None:
        super().__init__()
        self._unfinished, self._finished = Counter[str](), set[str]()

    def add(self, fields: dict[str, Any]) -> None:
        self.add_sums(*_sums_of(fields))
        if not isinstance(reply_id := fields.get("reply_id"), str):
            return
        if is_uncounted(fields):
            self._unfinished[reply_id] += 1
        elif counted_reply_id(fields):
            self._finished.add(reply_id)
        settled = self._unfinished.pop(reply_id, 0) if reply_id in self._finished else 0
        self.add_sums({}, None, -settled, -settled)


class Group(NamedTuple):
    """Some records with one key and one state, added up."""

    key: Any
    """A model's name, or the values that they were grouped by."""
    state: str
    records: int
    first: Place
    tokens: Tokens
    cost: float | None
    unpriced: int
    uncounted: int
    measures: Sequence[Sequence[float]]
    """The values of each of `MEASURES`."""
    sample_rate: float = 1
    """The lowest."""


class Stats:
    """Percentiles are exact, so it holds 8 bytes for each measure of each completed record."""

    def __init__(self) -> None:
        self._totals: dict[Any, _Totals] = {}

    def __len__(self) -> int:
        return len(self._totals)

    def add(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if group.key not in self._totals:
                self._totals[group.key] = _Totals()
            self._totals[group.key].add(group)

    @property
    def count(self) -> int:
        return sum(totals.states.total() for totals in self._totals.values())

    @property
    def uncounted(self) -> int:
        return sum(totals.sums.uncounted for totals in self._totals.values())

    def by_key(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """In the order in which the keys first come."""
        for key, totals in sorted(self._totals.items(), key=lambda item: item[1].first):
            yield key, _json_of([totals])

    def result(self) -> dict[str, Any]:
        """Where the keys are models. Calls to tool servers have none."""
        models = [{"model": model, **totals} for model, totals in self.by_key() if model]
        tools = {"tools": _json_of([self._totals[""]])} if "" in self._totals else {}
        return {"models": models, **tools, "total": _json_of(list(self._totals.values()))}


class _Totals:
    def __init__(self) -> None:
        self.first, self.states, self.sums = LAST, Counter[str](), Sums()
        self.sample_rate = 1.0
        self._unsorted: dict[str, list[float]] = {name: [] for name in MEASURES}
        self._runs: dict[str, list[Sequence[float]]] = {name: [] for name in MEASURES}

    def add(self, group: Group) -> None:
        self.first, self.sample_rate = min(self.first, group.first), min(self.sample_rate, group.sample_rate)
        self.states[group.state] += group.records
        self.sums.add_sums(group.tokens, group.cost, group.unpriced, group.uncounted)
        # A refusal that took a millisecond says nothing about how fast the model is.
        for name, values in zip(MEASURES, group.measures, strict=True) if group.state == "completed" else ():
            self._unsorted[name] += values
            if len(self._unsorted[name]) >= _LEAST_RUN:
                self.runs(name)

    def runs(self, name: str) -> list[Sequence[float]]:
        """All values of a measure, in lists that are each sorted."""
        if self._unsorted[name]:
            self._runs[name].append(array("d", sorted(self._unsorted[name])))
            self._unsorted[name] = []
        return self._runs[name]


def _sums_of(fields: dict[str, Any]) -> tuple[Tokens, float | None, int, int]:
    return counts_of(fields.get("tokens")), as_cost(fields.get("cost")), is_unpriced(fields), is_uncounted(fields)


def _json_of(models: list[_Totals]) -> dict[str, Any]:
    states, sums = Counter(dict.fromkeys(STATES, 0)), Sums()
    for one in models:
        states.update(one.states)
        sums.add_sums(one.sums.tokens, one.sums.cost, one.sums.unpriced, one.sums.uncounted)
    return {
        "count": states.total(),
        "errors": states["failed"],
        **states,
        **{f"{name}_tokens": sums.tokens[name] for name in SUMMED_TOKENS},
        "cost": sums.cost,
        "unpriced": sums.unpriced,
        "uncounted": sums.uncounted,
        **as_sampled(min((one.sample_rate for one in models), default=1)),
        **{name: _percentiles([run for one in models for run in one.runs(name)]) for name in MEASURES},
    }


def _percentiles(runs: list[Sequence[float]]) -> dict[str, float] | None:
    """By nearest rank, so each is a value that was really measured."""
    if (count := sum(map(len, runs))) <= _SORTED_AT_ONCE and len(runs) > 1:
        runs = [sorted(chain.from_iterable(runs))]
    return {f"p{rank}": _value_at(runs, math.ceil(rank * count / 100) - 1) for rank in _PERCENTILES} if count else None


def _value_at(runs: list[Sequence[float]], index: int) -> float:
    """Of the list that merging the runs would give. It halves the range of values until few are left in it."""
    if len(runs) == 1:
        return runs[0][index]
    above, up_to = math.nextafter(min(run[0] for run in runs), -math.inf), max(run[-1] for run in runs)
    starts, ends = [0] * len(runs), list(map(len, runs))
    while sum(ends) - sum(starts) > _SORTED_AT_ONCE:
        if not above < (middle := (above + up_to) / 2) < up_to:
            return up_to
        places = list(map(bisect_right, runs, repeat(middle), starts, ends))
        if sum(places) > index:
            up_to, ends = middle, places
        else:
            above, starts = middle, places
    left = chain.from_iterable(run[start:end] for run, start, end in zip(runs, starts, ends, strict=True))
    return sorted(left)[index - sum(starts)]
