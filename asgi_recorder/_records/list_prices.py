"""`cost=True`: providers' list prices, from the data that comes with `genai-prices`. Nothing is fetched."""

import functools
import re
from datetime import UTC, datetime

from asgi_recorder._common.extras import needs_extra
from asgi_recorder._dialects.providers import PRICE_LISTS, Sale
from asgi_recorder._dialects.tokens import Tokens

with needs_extra("cost", "cost=True"):
    # The library would import these two in our thread, and a child forked meanwhile would hang on them.
    import genai_prices.decompose
    import genai_prices.validation  # noqa: F401
    from genai_prices import Usage
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
    from genai_prices.types import ModelInfo, Provider

_UNITS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cached": "cache_read_tokens",
    "cache_write": "cache_write_tokens",
    "reasoning": "output_reasoning_tokens",
}
_MAX_REMEMBERED = 512


class ListPrices:
    def __init__(self) -> None:
        self._providers = get_snapshot().providers
        # The library's own lookup remembers every name that it is given, and clients choose the names.
        self._find = functools.lru_cache(_MAX_REMEMBERED)(self._look_up)

    def cost(
        self, sale: Sale, tokens: Tokens, apart: dict[str, int | None], tier: dict[str, str], started_at: float
    ) -> float | None:
        """`None` where the list has no price, or the counts contradict each other."""
        if (found := self._find(sale)) is None:
            return None
        provider, model = found
        counts = {unit: tokens[name] for name, unit in _UNITS.items()} | apart
        when, context = datetime.fromtimestamp(started_at, UTC), {key: value for key, value in tier.items() if value}
        try:
            usage = Usage(**{unit: count for unit, count in counts.items() if count})
            price = model.calc_price(usage, provider, genai_request_timestamp=when, price_context=context)
        except ValueError:
            return self.cost(sale, tokens, {}, tier, started_at) if any(apart.values()) else None
        return float(price.total_price) or None

    def _look_up(self, sale: Sale) -> tuple[Provider, ModelInfo] | None:
        """Where the seller is known, only its own list counts: it may resell another's model at another price."""
        by_host = (one for one in self._providers if re.match(one.api_pattern, f"https://{sale.host}/"))
        seller = next(by_host, None) or self._named(sale.provider)
        for model in map(str.lower, sale.models):
            # A gateway puts the provider before the name, and an ARN ends in it.
            prefix, _, name = model.rpartition("/")
            if provider := seller or (self._named(prefix) if prefix else self._maker(name, sale.usual_provider)):
                for one in dict.fromkeys((model, name) if seller else (name,)):
                    if found := provider.find_model(one, all_providers=self._providers):
                        return provider, found
        return None

    def _maker(self, model: str, usual: str) -> Provider | None:
        matching = (one for one in self._providers if one.model_match and one.model_match.is_match(model))
        return next(matching, None) or self._named(usual)

    def _named(self, provider: str) -> Provider | None:
        return find_provider_by_id(self._providers, PRICE_LISTS.get(provider, provider)) if provider else None
