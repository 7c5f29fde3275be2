"""What an exchange used and cost. A reply that is fetched again uses nothing more."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from asgi_recorder._apis import dialect_for_reply
from asgi_recorder._apis.base import Dialect, Facts, Json
from asgi_recorder._apis.bills import Cost, Line, cost_in_headers, named, read_bill, stated_cost
from asgi_recorder._apis.defaults import tokens_in_headers
from asgi_recorder._apis.providers import is_local_engine
from asgi_recorder._apis.sales import Sale, sale_of
from asgi_recorder._apis.tokens import NAMES, Tokens
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._cost.prices import Prices, cost_at
from asgi_recorder._record.captured import Captured, Decoded
from asgi_recorder._record.record import label
from asgi_recorder._runtime.process import no_fork

CUT_SHORT = "the output of a reply that was cut short"

_MAX_COUNTED = 4096
_MAX_REASONS = 3


class Charge(NamedTuple):
    tokens: Tokens | None
    cost: Cost = Cost(None)
    rates: dict[str, float] | None = None
    """The user's own, where they gave the cost. The record keeps them, since whoever reads it may not have them."""

    def fields(self) -> dict[str, Any]:
        dollars, reasons = self.cost.dollars, list(dict.fromkeys(self.cost.missing))
        missing = ", ".join(reasons[:_MAX_REASONS]) + (" and more" if len(reasons) > _MAX_REASONS else "")
        fields: dict[str, Any] = {"tokens": self.tokens, "cost": dollars and round(dollars, 12)}
        fields |= {"rates": self.rates} if self.rates else {}
        return fields | {"cost_missing": label(missing)} if missing else fields


class Use(NamedTuple):
    """What a price is worked out from."""

    dialect: Dialect
    reply: Json
    tokens: Tokens | None
    measures: Mapping[str, float]
    models: tuple[str, ...]
    """The request's name, then the reply's."""
    sale: Sale | None
    """`None` where no list price applies."""
    started_at: float
    is_cut_short: bool
    in_headers: float | None = None
    is_streamed: bool = False


class _Counted(NamedTuple):
    record_id: str
    is_fetch: bool


class Billing:
    def __init__(self, prices: Prices | None = None, uses_list: bool = False) -> None:
        self._prices, self.uses_list, self.has_prices = prices, uses_list, bool(prices or uses_list)
        with needs_extra("cost", "cost=True"):
            if uses_list and not find_spec("genai_prices"):
                raise ModuleNotFoundError(name="genai_prices")
        self._counted: dict[int, _Counted] = {}
        """By the hash of the id of a reply that can be fetched again: the record that has its tokens."""

    def charge(
        self,
        captured: Captured,
        upstream: str | None,
        dialect: Dialect,
        model: str,
        response: Decoded,
        found: Facts,
        measures: Mapping[str, float],
    ) -> Charge:
        if not dialect.is_billed:
            return Charge(None)
        reply, headers = response.value if type(response.value) is dict else {}, captured.response_headers
        tokens = found.tokens
        if not tokens or tokens["output"] is None:
            tokens = tokens_in_headers(headers) or tokens
        dialect = dialect_for_reply(dialect, reply)
        is_cut_short = _lacks_final_counts(captured, response, dialect, tokens is not None)
        if captured.end_time is None:
            return Charge(without_output(tokens) if is_cut_short else tokens)
        if _is_waiting(captured, dialect, reply):
            return Charge(dict.fromkeys(NAMES) | {"input": 0, "output": 0})
        models, sale = tuple(label(name) for name in (model, found.model) if name), None
        if self.uses_list and not is_local_engine(captured.path, upstream, reply, headers):
            sale = sale_of(captured.path, upstream, models, dialect.provider)
        stated = cost_in_headers(headers), response.streamed
        use = Use(dialect, reply, tokens, measures, models, sale, captured.started_at, is_cut_short, *stated)
        charge = self.charge_for(use)
        is_measured = measures or (dialect.usual_unit and 200 <= captured.status < 300)
        if is_measured and self.has_prices and charge.cost == Cost(None):
            return Charge(charge.tokens, Cost(None, (_what_has_no_price(tokens, measures),)))
        if tokens and self._is_counted(captured, dialect, reply):
            return Charge(dict.fromkeys(tokens, 0), Cost(None if charge.cost.dollars is None else 0.0))
        return charge

    def charge_for(self, use: Use) -> Charge:
        if use.is_cut_short:
            use = use._replace(tokens=without_output(use.tokens))
        rates = self._prices.rates_of(use.models) if self._prices else None
        cost = self._worked_out(use, self._prices) if rates else None
        if not cost or cost.dollars is None:
            cost, rates = self._other_cost(use, cost) or Cost(None), None
        return Charge(use.tokens, Cost(cost.dollars, (CUT_SHORT, *cost.missing)) if use.is_cut_short else cost, rates)

    def _other_cost(self, use: Use, own: Cost | None) -> Cost | None:
        """Where the user's prices give none. `own` says what they lack, if they name the model."""
        if stated := stated_cost(use.reply):
            return stated
        if use.in_headers and not use.is_streamed:
            return Cost(use.in_headers)
        cost = own or (self._worked_out(use, None) if use.sale else None)
        # A stream's headers are sent before it is generated, so they hold only what was spent until then.
        if use.in_headers and use.in_headers > ((cost and cost.dollars) or 0):
            return Cost(use.in_headers, ("what was spent after the reply's headers",))
        return cost

    def _worked_out(self, use: Use, prices: Prices | None) -> Cost | None:
        """From the user's prices, or else the list's. Another model that took part may have either."""
        tokens = use.tokens or dict.fromkeys(NAMES)
        if tokens["input"] is None and tokens["output"] is None and not use.measures:
            return None
        bill = read_bill(use.dialect, use.reply, tokens, use.measures, " ".join(use.models).lower())
        costs = [self._cost_of_line(use, line, bill.tiers, prices) for line in bill.lines]
        if costs[0] is None or costs[0].dollars is None:
            return costs[0]
        missing = ["the input, which was not reported"] if tokens["input"] is None and not use.measures else []
        if tokens["output"] is None and use.reply.get("choices") and not use.is_cut_short:
            missing.append("the output, which was not reported")
        for line, cost in zip(bill.lines, costs, strict=True):
            missing += cost.missing if cost else [f"the tokens of {named(line.model)}"]
        return Cost(math.fsum(cost.dollars or 0 for cost in costs if cost), (*missing, *bill.missing))

    def _cost_of_line(self, use: Use, line: Line, tiers: dict[str, str], prices: Prices | None) -> Cost | None:
        if not line.model:
            models, sale = use.models, use.sale
        else:
            models, prices = (label(line.model),), self._prices
            sale = use.sale and use.sale._replace(models=models)
        if prices and (rates := prices.rates_of(models)):
            return cost_at(rates, line, tiers)
        if not sale:
            return None
        with no_fork:  # the first price loads the library, so no price may be asked for on a request's path
            from asgi_recorder._cost import list_prices
        return list_prices.cost(sale, line, tiers, use.started_at)

    def _is_counted(self, captured: Captured, dialect: Dialect, reply: Json) -> bool:
        """Records may be made in any order, and more than once. The first that is made has the tokens."""
        if not dialect.can_be_fetched or not (id := dialect.reply_id(reply)):
            return False
        is_fetch, is_background = dialect.is_fetch(captured.method, captured.path), dialect.is_background(reply)
        if is_background is False:  # the call that made it had its tokens
            return is_fetch
        if len(self._counted) >= _MAX_COUNTED:
            self._counted = dict(list(self._counted.items())[_MAX_COUNTED // 4 :])
        first = self._counted.setdefault(hash(id), _Counted(captured.id, is_fetch))
        return first.record_id != captured.id and (is_fetch or first.is_fetch or bool(is_background))


def _what_has_no_price(tokens: Tokens | None, measures: Mapping[str, float]) -> str:
    """Of a call that may be priced in several units, so that the user knows which rate to give."""
    units = [*measures, *["tokens"] * bool(tokens)]
    return f"a rate for its {' or '.join(units)}" if units else "its usage, which was not reported"


def _is_waiting(captured: Captured, dialect: Dialect, reply: Json) -> bool:
    """Whether it asks for a reply that is still being made. The fetch that finds that finished has all its tokens."""
    is_fetch = dialect.can_be_fetched and dialect.is_fetch(captured.method, captured.path)
    return is_fetch and dialect.claims_reply(reply) and not dialect.is_finished(reply)


def _lacks_final_counts(captured: Captured, response: Decoded, dialect: Dialect, has_counts: bool) -> bool:
    """Whether a model was at work on a reply that has not come to its end. `dialect` is that of the reply."""
    if not 0 < captured.status < 400:
        return False
    if not response.streamed:
        return not (captured.is_complete or has_counts or type(response.value) is dict or not dialect.folds)
    if type(reply := response.value) is dict and dialect.is_finished(reply):
        return not has_counts and not (response.closed or captured.is_complete)
    if response.closed and not response.error:
        return False
    return has_counts or response.first_token_at is not None


def without_output(tokens: Tokens | None) -> Tokens | None:
    """Until a stream ends, its count of output is a placeholder or a part."""
    return tokens | {"output": None, "reasoning": None} if tokens and tokens["input"] is not None else None
