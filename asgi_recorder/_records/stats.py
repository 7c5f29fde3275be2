"""Counts and percentiles per model, over any records."""

import math
from collections import defaultdict
from typing import Any

from asgi_recorder._records.record import STATES

_MEASURES = ("duration_ms", "ttft_ms", "tokens_per_second")
_TOKENS = ("input_tokens", "output_tokens")
_PERCENTILES = (50, 90, 95, 99)


class _Tally:
    def __init__(self) -> None:
        self.states = dict.fromkeys(STATES, 0)
        self.tokens: dict[str, int | None] = dict.fromkeys(_TOKENS)
        self.measures: dict[str, list[float]] = {name: [] for name in _MEASURES}

    def add(self, fields: dict[str, Any]) -> None:
        self.states[fields["state"]] = self.states.get(fields["state"], 0) + 1
        for name in _TOKENS:
            if isinstance(count := (fields.get("usage") or {}).get(name), int):
                self.tokens[name] = (self.tokens[name] or 0) + count
        # A refusal that took a millisecond says nothing about how fast the model is.
        if fields["state"] == "completed":
            for name, values in self.measures.items():
                if fields.get(name) is not None:
                    values.append(fields[name])

    def result(self) -> dict[str, Any]:
        return {
            "count": sum(self.states.values()),
            "errors": self.states["failed"],
            **self.states,
            **self.tokens,
            **{name: _percentiles(values) for name, values in self.measures.items()},
        }


class Stats:
    def __init__(self) -> None:
        self._models: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._total = _Tally()

    def add(self, fields: dict[str, Any]) -> None:
        """Takes a record's fields, as in the feed's JSON."""
        self._models[fields["model"]].add(fields)
        self._total.add(fields)

    def result(self) -> dict[str, Any]:
        models = [{"model": model, **tally.result()} for model, tally in self._models.items()]
        return {"models": models, "total": self._total.result()}


def _percentiles(values: list[float]) -> dict[str, float] | None:
    """By nearest rank, so each is a value that was really measured."""
    values.sort()
    return {f"p{rank}": values[math.ceil(rank * len(values) / 100) - 1] for rank in _PERCENTILES} if values else None
