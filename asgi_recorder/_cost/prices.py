"""The user's own prices."""

import fnmatch
import math
import re
from collections.abc import Mapping
from typing import Any

from asgi_recorder._apis import billed
from asgi_recorder._apis.bills import Cost, Line

_REQUIRED = ("input", "output")
_NAMES = (*_REQUIRED, "cached", "cache_write")
_EXAMPLE = '{"my-model*": {"input": 0.5, "output": 1.5}}'


class Prices:
    """A copy, so that a later change to the user's dict changes no record."""

    def __init__(self, table: Any) -> None:
        """Raises `ValueError` with what it must be."""
        if not isinstance(table, Mapping) or not all(isinstance(glob, str) and glob for glob in table):
            raise ValueError(f"model globs, each with its dollars per million tokens, such as {_EXAMPLE}")
        self._exact = {glob: _rates(glob, rates) for glob, rates in table.items()}
        globs = sorted(self._exact, key=lambda glob: glob.count("*") - len(glob))
        self._globs = [(re.compile(fnmatch.translate(glob)).match, self._exact[glob]) for glob in globs]

    def rates_of(self, models: tuple[str, ...]) -> dict[str, float] | None:
        """By the longest glob that matches any of these names of one model."""
        exact = (self._exact[model] for model in models if model in self._exact)
        matching = (rates for matches, rates in self._globs if any(map(matches, models)))
        return next(exact, None) or next(matching, None)


def cost_at(rates: dict[str, float], line: Line, tiers: dict[str, str]) -> Cost:
    counts = {name: line.tokens[name] or 0 for name in _NAMES}
    counts["input"] = max(0, counts["input"] - counts["cached"] - counts["cache_write"])
    dollars = math.fsum(count * rates[name] for name, count in counts.items()) / 1e6
    return without_rates(Cost(dollars), [name for name, count in line.units.items() if count], tiers)


def without_rates(plain: Cost, units: list[str], tiers: dict[str, str]) -> Cost:
    """What is known of a cost for which these units and tiers have no rate."""
    dollars, missing = plain.dollars, [*plain.missing, *filter(None, map(billed.UNIT_WORDS.get, units))]
    for name, tier in tiers.items():
        if tier:
            missing.append(f"the rate of the {name.replace('_', ' ')} {tier}")
            dollars = dollars if tier in billed.DEARER_TIERS or name == billed.REGION.name else None
    return Cost(dollars, tuple(missing))


def _rates(glob: str, rates: Any) -> dict[str, float]:
    if not isinstance(rates, Mapping) or not rates.keys() >= set(_REQUIRED):
        raise ValueError(f"a table in which {glob!r} has an input and an output price, such as {_EXAMPLE}")
    for name, rate in rates.items():
        if name not in _NAMES:
            raise ValueError(f"a table in which {glob!r} has no {name!r}: its prices are {', '.join(_NAMES)}")
        if isinstance(rate, bool | str) or not hasattr(rate, "__float__") or not 0 <= rate < 1e9:
            raise ValueError(f"a table in which the {name} price of {glob!r} is a number of 0 or more")
    return {name: float(rates.get(name, rates["input"])) for name in _NAMES}
