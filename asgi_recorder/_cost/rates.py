"""The rates at which a record's prompt was priced, and so what a stretch of it cost."""

import math
from collections import Counter
from collections.abc import Hashable
from importlib.util import find_spec
from typing import Any, NamedTuple

from asgi_recorder._apis import billed, dialect_for_reply, dialect_named, facts
from asgi_recorder._apis.bills import Line, read_bill
from asgi_recorder._apis.sales import sale_of
from asgi_recorder._apis.tokens import NAMES, Tokens
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import as_cost
from asgi_recorder._runtime.process import no_fork

_LEAST_LONG_PROMPT, _LONG_PROMPT_STEP = 128_000, 8000
"""List prices change with a prompt's length only at these lengths."""
_LONG_WRITES = (billed.CACHE_1H.name, billed.CACHE_12H.name)


class Rates(NamedTuple):
    """In dollars per token."""

    input: float
    cached: float
    cache_write: float


class PricedPrompt(NamedTuple):
    """A prompt begins with what was read from the cache. What was written to it follows, and then the rest."""

    rates: Rates
    cached: int
    written: int

    def cost_of(self, start: int, end: int) -> float:
        """Of the tokens from one place up to another."""
        cached = max(0, min(end, self.cached) - start)
        written = max(0, min(end, self.cached + self.written) - start) - cached
        plain = end - start - cached - written
        return cached * self.rates.cached + written * self.rates.cache_write + plain * self.rates.input


class RateFinder:
    """A record has the user's own rates. List prices count only if they give the cost that the record has."""

    def __init__(self) -> None:
        self._listed: dict[Hashable, Rates | None] = {}

    def may_block(self, fields: dict[str, Any], tokens: Tokens) -> bool:
        return _needs_list(fields, tokens) and _kind_of(fields, tokens) not in self._listed

    def priced(self, stored: Stored, fields: dict[str, Any], tokens: Tokens) -> PricedPrompt | None:
        """`tokens` are the server's counts, also where another record of the same call has the cost."""
        kind = _kind_of(fields, tokens)
        if self.may_block(fields, tokens):
            self._listed[kind] = _listed(stored, fields, tokens)
        rates = self._listed[kind] if _needs_list(fields, tokens) else _own(fields.get("rates"))
        return rates and PricedPrompt(rates, tokens["cached"] or 0, tokens["cache_write"] or 0)


def _own(rates: Any) -> Rates | None:
    found = [as_cost(rates.get(name)) for name in Rates._fields] if isinstance(rates, dict) else [None]
    return None if None in found else Rates(*((rate or 0) / 1e6 for rate in found))


def _needs_list(fields: dict[str, Any], tokens: Tokens) -> bool:
    return bool(tokens["input"] and as_cost(fields.get("cost")) and "rates" not in fields)


def _kind_of(fields: dict[str, Any], tokens: Tokens) -> Hashable:
    length = max((tokens["input"] or 0) - 1, _LEAST_LONG_PROMPT - 1) // _LONG_PROMPT_STEP
    return fields["model"], str(fields.get("upstream")), length, bool(tokens["cache_write"])


def _listed(stored: Stored, fields: dict[str, Any], tokens: Tokens) -> Rates | None:
    if not find_spec("genai_prices"):
        return None
    with no_fork:
        from asgi_recorder._cost import list_prices
    reply, count = jsonlib.loads_object(stored.response or b""), tokens["input"] or 1
    dialect = dialect_for_reply(dialect_named(fields["api"]), reply)
    models = tuple(name for name in (stored.model, facts(dialect, reply).model) if name)
    sale = sale_of(fields["url"], fields.get("upstream") or fields.get("proxy_to"), models, dialect.provider)
    bill = read_bill(dialect, reply, tokens, {}, " ".join(models).lower())

    def price(line: Line) -> float:
        own = sale and sale._replace(models=(line.model,) if line.model else models)
        cost = own and list_prices.cost(own, line, bill.tiers, stored.started_at)
        return (cost and cost.dollars) or 0.0

    def rate(name: str, *units: str) -> float:
        counts: Tokens = dict.fromkeys(NAMES) | {"input": count, name: count}
        return price(Line(counts, units=Counter(dict.fromkeys(units, count)))) / count

    if not math.isclose(sum(map(price, bill.lines)), fields["cost"], rel_tol=0.01):
        return None
    long_writes = [name for name in _LONG_WRITES if 2 * bill.lines[0].units[name] > (tokens["cache_write"] or 0)]
    return Rates(rate("input"), rate("cached"), rate("cache_write", *long_writes))
