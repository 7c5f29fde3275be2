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
_KINDS = {
    # A kind of token with a rate of its own: its unit, and the rate that it has otherwise.
    "audio_input": (billed.AUDIO_IN.name, "input"),
    "audio_cached": (billed.CACHED_AUDIO.name, "cached"),
    "audio_output": (billed.AUDIO_OUT.name, "output"),
    "image_input": (billed.IMAGE_IN.name, "input"),
    "image_cached": (billed.CACHED_IMAGE.name, "cached"),
    "image_output": (billed.IMAGE_OUT.name, "output"),
}
_BY_MEASURE = tuple(measure.rate for measure in billed.MEASURES.values())
_ALL = (*_NAMES, *_KINDS, *_BY_MEASURE)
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
    """By the call's measure if that has a rate, and else by its tokens."""
    measured = {billed.MEASURES[name]: amount for name, amount in line.measures.items()}
    if prices := [rates[one.rate] * amount / one.per for one, amount in measured.items() if one.rate in rates]:
        return without_rates(Cost(math.fsum(prices)), [], tiers)
    if "input" not in rates or line.tokens["input"] is line.tokens["output"] is None:
        return Cost(None if any(rates.values()) else 0.0)
    counts = {name: line.tokens[name] or 0 for name in _NAMES}
    counts["input"] = max(0, counts["input"] - counts["cached"] - counts["cache_write"])
    for name, (unit, plain) in _KINDS.items():
        if name in rates:
            # The count of a kind of input includes its cached tokens.
            cached = line.units[_KINDS[name.replace("input", "cached")][0]] if plain == "input" else 0
            counts[name] = max(0, min(line.units[unit] - cached, counts[plain]))
            counts[plain] -= counts[name]
    dollars = math.fsum(count * rates[name] for name, count in counts.items()) / 1e6
    priced = {line.usual_unit, *(unit for name, (unit, _) in _KINDS.items() if name in rates)}
    return without_rates(Cost(dollars), [name for name, n in line.units.items() if n and name not in priced], tiers)


def without_rates(plain: Cost, units: list[str], tiers: dict[str, str]) -> Cost:
    """What is known of a cost for which these units and tiers have no rate."""
    dollars, missing = plain.dollars, [*plain.missing, *filter(None, map(billed.UNIT_WORDS.get, units))]
    for name, tier in tiers.items():
        if tier:
            missing.append(f"the rate of the {name.replace('_', ' ')} {tier}")
            dollars = dollars if tier in billed.DEARER_TIERS or name == billed.REGION.name else None
    return Cost(dollars, tuple(missing))


def _rates(glob: str, rates: Any) -> dict[str, float]:
    is_by_measure = isinstance(rates, Mapping) and rates and rates.keys() <= set(_BY_MEASURE)
    if not (is_by_measure or (isinstance(rates, Mapping) and rates.keys() >= set(_REQUIRED))):
        raise ValueError(
            f"a table in which {glob!r} has an input and an output price, such as {_EXAMPLE}, "
            f"or else one of {', '.join(_BY_MEASURE)}"
        )
    for name, rate in rates.items():
        if name not in _ALL:
            raise ValueError(f"a table in which {glob!r} has no {name!r}: its prices are {', '.join(_ALL)}")
        if isinstance(rate, bool | str) or not hasattr(rate, "__float__") or not 0 <= rate < 1e9:
            raise ValueError(f"a table in which the {name} price of {glob!r} is a number of 0 or more")
    whole = dict(rates) if is_by_measure else dict.fromkeys(_NAMES, rates["input"]) | dict(rates)
    for kind in ("audio", "image"):
        if f"{kind}_input" in whole:
            whole.setdefault(f"{kind}_cached", whole[f"{kind}_input"])
    return {name: float(rate) for name, rate in whole.items()}
