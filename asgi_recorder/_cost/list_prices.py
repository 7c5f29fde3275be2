"""`cost=True`: providers' list prices, from the data that comes with `genai-prices`. Nothing is fetched."""

import functools
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

# The library imports these three on first use. They are loaded here, while no child can be forked to hang on them.
import genai_prices.data_units
import genai_prices.decompose
import genai_prices.validation  # noqa: F401
from genai_prices import Usage
from genai_prices.data_snapshot import find_provider_by_id
from genai_prices.types import ModelInfo, ModelPrice, Provider

from asgi_recorder._apis import billed
from asgi_recorder._apis.bills import Cost, Line
from asgi_recorder._apis.providers import PRICE_LISTS
from asgi_recorder._apis.sales import HUGGING_FACE, LEAST_BILLED, Sale, may_be_self_hosted, regional_factor
from asgi_recorder._cost.list_prices_data import read_providers
from asgi_recorder._cost.prices import without_rates

_PROVIDERS = read_providers()
_UNITS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cached": "cache_read_tokens",
    "cache_write": "cache_write_tokens",
    "reasoning": "output_reasoning_tokens",
}
_FEES = (billed.WEB_SEARCHES.name, billed.FILE_SEARCHES.name)
_AS_TEXT = (billed.AUDIO_IN.name, billed.CACHED_AUDIO.name)
"""The list has a rate for these only where it differs."""
_MAKES_ONLY_MEDIA = re.compile(r"-tts|^gpt-image")
_RESELLERS = ("groq", "together", "fireworks", "cerebras", "novita", "baseten", "openrouter", "aws", "azure")
"""Before a model's name, any other may be its author's, as in `openai/gpt-oss-20b`."""
_NAMES_A_SELLER = ("@cf/", "accounts/fireworks/")
_MAX_REMEMBERED = 512


def cost(sale: Sale, line: Line, tiers: dict[str, str], started_at: float) -> Cost | None:
    """`None` where the list has no price for the model."""
    if (found := _look_up(sale)) is None:
        return None
    provider, model = found
    rates, unlisted = _rates(provider, model, tiers, datetime.fromtimestamp(started_at, UTC))
    factor, region = regional_factor(sale, provider.id, model.id, unlisted.pop(billed.REGION.name, ""))
    if (measured := _measured(provider, rates, line)) is not None:
        return without_rates(Cost(measured * factor), [], unlisted | {billed.REGION.name: region})
    units = {name: count for name, count in line.units.items() if count}
    fees = {name: units.pop(name) for name in _FEES if name in units}
    for_12h = units.pop(billed.CACHE_12H.name, 0)
    counts = {unit: count for name, unit in _UNITS.items() if (count := line.tokens[name])}
    lacking = [name for name in (*units, *fees) if not _has_rate(rates, model, name)]
    missing = [] if rates.output_mtok is not None or not line.tokens["output"] else ["the output"]
    if (dollars := _price(rates, counts | units)) is None:
        dollars, lacking = _price(rates, counts), [*units, *lacking]
    if not dollars:
        return None
    if for_12h and rates.cache_write_mtok is not None:
        dollars += _price_of_writes(rates, counts, for_12h)  # they cost twice as much
    elif for_12h:
        lacking.append(billed.CACHE_12H.name)
    dollars = dollars * factor + sum(count * _fee(rates, name) for name, count in fees.items())
    return without_rates(Cost(dollars, tuple(missing)), lacking, unlisted | {billed.REGION.name: region})


def _measured(provider: Provider, rates: ModelPrice, line: Line) -> float | None:
    """The price of a model that is not priced by tokens. The list has a model of moderation with no rate, as free."""
    if rates.input_mtok is not None:
        return None
    if "moderations" in line.measures and rates == ModelPrice():
        return 0.0
    amounts = {
        unit: max(amount, LEAST_BILLED.get((provider.id, name), 0))
        for name, amount in line.measures.items()
        for unit in billed.MEASURES[name].listed
    }
    return _price(rates, amounts) or None


@functools.lru_cache(_MAX_REMEMBERED)  # the library's own lookup remembers every name, and clients choose the names
def _look_up(sale: Sale) -> tuple[Provider, ModelInfo] | None:
    """Where the seller is known, only its own list counts: it may resell another's model at another price."""
    by_address = (one for one in _PROVIDERS if re.match(one.api_pattern, f"https://{sale.host}{sale.path}"))
    seller = next(by_address, None) or _named(sale.provider)
    if sale.host == HUGGING_FACE and not seller:
        # On its common path, the seller follows the model's name.
        ids = [f"huggingface_{model.rpartition(':')[2].lower()}" for model in sale.models]
        if not (seller := next((one for one in _PROVIDERS if one.id in ids), None)):
            return None
        sale = sale._replace(models=tuple(model.partition(":")[0] for model in sale.models))
    for model in map(str.lower, sale.models):
        # A gateway puts the provider before the name, and an ARN ends in it.
        name = model.rpartition("/")[2]
        if provider := seller or _seller_in(model, sale):
            for one in dict.fromkeys((model, name) if seller or model.startswith(_NAMES_A_SELLER) else (name,)):
                if found := provider.find_model(one, all_providers=_PROVIDERS):
                    return provider, found
    return None


def _seller_in(model: str, sale: Sale) -> Provider | None:
    prefix, _, name = model.rpartition("/")
    if model.startswith(_NAMES_A_SELLER):
        return _maker(model, "")
    provider = _named(prefix) if prefix else _maker(name, sale.usual_provider)
    is_named = prefix and provider and provider.id in _RESELLERS
    return provider if is_named or not may_be_self_hosted(model, sale) else None


def _maker(model: str, usual: str) -> Provider | None:
    matching = (one for one in _PROVIDERS if one.model_match and one.model_match.is_match(model))
    return next(matching, None) or _named(usual)


def _named(provider: str) -> Provider | None:
    return find_provider_by_id(_PROVIDERS, PRICE_LISTS.get(provider, provider)) if provider else None


def _rates(
    provider: Provider, model: ModelInfo, tiers: dict[str, str], when: datetime
) -> tuple[ModelPrice, dict[str, str]]:
    """Also the tiers that the list has no rates for. The library would give those the plain ones."""
    plain, context, unlisted = model.get_prices(when), dict[str, str](), dict[str, str]()
    for name, tier in tiers.items():
        asked = {"processing" if tier == "batch" else name: tier}
        if any(model is own for own in provider.models) and model.get_prices(when, asked) != plain:
            context |= asked
        else:
            unlisted[name] = tier
    return model.get_prices(when, context), unlisted


def _has_rate(rates: ModelPrice, model: ModelInfo, unit: str) -> bool:
    if unit in _AS_TEXT or (unit.startswith("output") and _MAKES_ONLY_MEDIA.search(model.id)):
        return True
    return getattr(rates, f"{unit}_kcount" if unit in _FEES else unit.replace("_tokens", "_mtok"), None) is not None


def _fee(rates: ModelPrice, unit: str) -> float:
    per_thousand = getattr(rates, f"{unit}_kcount")
    return float(getattr(per_thousand, "base", per_thousand) or 0) / 1000


def _price(rates: ModelPrice, counts: Mapping[str, Any]) -> float | None:
    """`None` where the counts contradict each other."""
    try:
        return float(rates.calc_price(Usage(**counts))["total_price"])
    except ValueError:
        return None


def _price_of_writes(rates: ModelPrice, counts: dict[str, int], written: int) -> float:
    """At the rate for the whole prompt's length."""
    only_writes = ModelPrice(input_mtok=rates.cache_write_mtok)
    whole = counts.get("input_tokens", written)
    return (_price(only_writes, {"input_tokens": whole}) or 0) * min(written / whole, 1)
