"""What an exchange used and cost. A reply that is fetched again uses nothing more."""

from typing import Any, Protocol

from asgi_recorder._dialects import dialect_for_reply
from asgi_recorder._dialects.base import Dialect, Facts, Json
from asgi_recorder._dialects.defaults import stated_cost, tokens_in_headers
from asgi_recorder._dialects.providers import Sale, is_local_engine, sale_of
from asgi_recorder._dialects.tokens import Tokens
from asgi_recorder._records.captured import Captured
from asgi_recorder._records.prices import Prices
from asgi_recorder._records.record import label

_MAX_COUNTED = 4096


class PriceList(Protocol):
    def cost(
        self, sale: Sale, tokens: Tokens, apart: dict[str, int | None], tier: dict[str, str], started_at: float, /
    ) -> float | None: ...


class Billing:
    def __init__(self, prices: Prices | None = None, uses_list: bool = False) -> None:
        self._prices = prices
        self.price_list: PriceList | None = None
        if uses_list:
            from asgi_recorder._records.list_prices import ListPrices

            self.price_list = ListPrices()
        self._counted: dict[int, str] = {}
        """By the hash of the id of a reply that can be fetched again: the record that has its tokens."""

    def charge(
        self, captured: Captured, upstream: str | None, dialect: Dialect, model: str, reply: Json, found: Facts
    ) -> tuple[Tokens | None, float | None]:
        """A record's `tokens` and `cost`."""
        tokens = found.tokens or tokens_in_headers(captured.response_headers)
        if captured.end_time is None:
            return tokens, None
        dialect = dialect_for_reply(dialect, reply)
        models = tuple(label(name) for name in (model, found.model) if name)
        is_countable = tokens and (tokens["input"] is not None or tokens["output"] is not None)
        cost = self._prices.cost(models, tokens) if self._prices and tokens and is_countable else None
        if cost is None:
            cost = stated_cost(reply, captured.response_headers)
        if cost is None and tokens and is_countable:
            cost = self._list_cost(captured, upstream, dialect, models, reply, tokens)
        if tokens and self._is_counted(captured, dialect, reply):
            return dict.fromkeys(tokens, 0), None if cost is None else 0.0
        return tokens, cost and round(cost, 12)

    def _is_counted(self, captured: Captured, dialect: Dialect, reply: Json) -> bool:
        """Records may be made in any order, and more than once. The first that is made has the tokens."""
        if not dialect.can_be_fetched or not (id := dialect.reply_id(reply)):
            return False
        is_fetch, is_background = captured.method == "GET", dialect.is_background(reply)
        if is_background is False:  # the call that made it had its tokens
            return is_fetch
        if len(self._counted) >= _MAX_COUNTED:
            self._counted = dict(list(self._counted.items())[_MAX_COUNTED // 4 :])
        is_first = self._counted.setdefault(hash(id), captured.id) == captured.id
        return not is_first and (is_fetch or bool(is_background))

    def _list_cost(
        self,
        captured: Captured,
        upstream: str | None,
        dialect: Dialect,
        models: tuple[str, ...],
        reply: Any,
        tokens: Tokens,
    ) -> float | None:
        if self.price_list is None or is_local_engine(captured.path, upstream, reply, captured.response_headers):
            return None
        sale = sale_of(captured.path, upstream, models, dialect.provider)
        apart, tier = dialect.billed_apart(reply), dialect.price_tier(reply)
        return self.price_list.cost(sale, tokens, apart, tier, captured.started_at)
