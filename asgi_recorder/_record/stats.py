"""Counts, tokens, cost and percentiles per model, over any records."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from asgi_recorder._apis.tokens import NAMES, Tokens, as_count
from asgi_recorder._record.record import STATES

MEASURES = ("duration_ms", "ttft_ms", "tokens_per_second")
SUMMED_TOKENS = ("input", "output", "cached", "cache_write")
_PERCENTILES = (50, 90, 95, 99)

Percentiles = dict[str, float] | None


def counts_of(tokens: Any) -> Tokens:
    """A record's `tokens` with every name, whatever `redact` or a file put there."""
    return {name: as_count(tokens.get(name)) for name in NAMES} if isinstance(tokens, dict) else dict.fromkeys(NAMES)


def as_cost(value: Any) -> float | None:
    return value if (type(value) is int or isinstance(value, float)) and 0 <= value < 2**53 else None


def is_unpriced(fields: dict[str, Any]) -> bool:
    """Whether a total of costs leaves out this record, or a part of it.

    Nothing is billed for one whose counts are all 0, or for one that failed with no counts.
    """
    if fields["state"] == "in_flight":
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


class Sums:
    """Tokens and cost. A sum is `None` until a record has a value for it."""

    def __init__(self) -> None:
        self.tokens: Tokens = dict.fromkeys(NAMES)
        self.cost: float | None = None
        self.unpriced = self.uncounted = 0

    def add(self, fields: dict[str, Any]) -> None:
        self.add_sums(counts_of(fields.get("tokens")), as_cost(fields.get("cost")), is_unpriced(fields))
        self.uncounted += is_uncounted(fields)

    def add_sums(self, tokens: Tokens, cost: float | None, unpriced: int) -> None:
        for name, count in tokens.items():
            if count is not None:
                self.tokens[name] = (self.tokens[name] or 0) + count
        if cost is not None:
            self.cost = round((self.cost or 0) + cost, 12)
        self.unpriced += unpriced


class Totals:
    """One model's part of the stats, or that of all."""

    def __init__(self) -> None:
        self.states = dict.fromkeys(STATES, 0)
        self.sums = Sums()
        self.percentiles: dict[str, Percentiles] = dict.fromkeys(MEASURES)

    def add_group(
        self, state: str, count: int, tokens: Tokens, cost: float | None, unpriced: int, uncounted: int = 0
    ) -> None:
        self.states[state] = self.states.get(state, 0) + count
        self.sums.add_sums(tokens, cost, unpriced)
        self.sums.uncounted += uncounted

    def result(self) -> dict[str, Any]:
        return {
            "count": sum(self.states.values()),
            "errors": self.states["failed"],
            **self.states,
            **{f"{name}_tokens": self.sums.tokens[name] for name in SUMMED_TOKENS},
            "cost": self.sums.cost,
            "unpriced": self.sums.unpriced,
            "uncounted": self.sums.uncounted,
            **self.percentiles,
        }


class _Tally(Totals):
    def __init__(self) -> None:
        super().__init__()
        self._measures: dict[str, list[float]] = {name: [] for name in MEASURES}

    def add(self, fields: dict[str, Any]) -> None:
        self.states[fields["state"]] = self.states.get(fields["state"], 0) + 1
        self.sums.add(fields)
        # A refusal that took a millisecond says nothing about how fast the model is.
        if fields["state"] == "completed":
            for name, values in self._measures.items():
                if fields.get(name) is not None:
                    values.append(fields[name])

    def result(self) -> dict[str, Any]:
        for name, values in self._measures.items():
            values.sort()
            self.percentiles[name] = percentiles(len(values), values.__getitem__)
        return super().result()


class Stats:
    def __init__(self, records: Iterable[dict[str, Any]] = ()) -> None:
        self._models: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._total = _Tally()
        for fields in records:
            self.add(fields)

    def add(self, fields: dict[str, Any]) -> None:
        """Takes a record's fields, as in the feed's JSON."""
        self._models[fields["model"]].add(fields)
        self._total.add(fields)

    def result(self) -> dict[str, Any]:
        models = [{"model": model, **tally.result()} for model, tally in self._models.items()]
        return {"models": models, "total": self._total.result()}


def percentiles(count: int, value_at: Callable[[int], float]) -> Percentiles:
    """Of sorted values. By nearest rank, so each is a value that was really measured."""
    return {f"p{rank}": value_at(math.ceil(rank * count / 100) - 1) for rank in _PERCENTILES} if count else None
