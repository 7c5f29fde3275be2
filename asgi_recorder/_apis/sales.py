"""Who sold a call and where, and what that means for its list price."""

import re
from typing import NamedTuple

from asgi_recorder._apis.paths import model_in
from asgi_recorder._apis.providers import provider_at

HUGGING_FACE = "router.huggingface.co"
LEAST_BILLED = {("groq", "seconds"): 10}
"""For one call, by the seller and the measure."""

_MAX_PATH_CHARS = 256
_ONLY_HOSTED = re.compile(
    r"claude|gemini|grok|gpt-(?!oss)|codex|(?:^|/)o\d|text-embedding-|computer-use|davinci|babbage|amazon\.|sonar"
    r"|voyage-|deepseek-(?:chat|reasoner)$|mistral-(?:medium|embed)|stral-(?:\w+-)?latest$|moonshot-v1"
    r"|dall-e|(?:^|/)(?:tts|whisper)-1|-moderation"
)
_COHERES = re.compile(r"(?:embed|rerank)-v\d")
_PLAINLY_OPEN = re.compile(r"gpt-oss|gemma|llama|qwen|distill|gguf|\db(?![a-z0-9])|^(?:deepseek-ai|mistralai|zai-org)/")

# The list has no regional prices. These are LiteLLM's, and a test holds them to its table.
_REGIONAL = 1.1
_OPENAI_REGION = re.compile(r"(\w+)\.api\.openai\.com")
_OPENAI_REGIONAL = re.compile(r"gpt-(?:5\.[4-9]|[6-9]|realtime-2\.1)(?!.*cyber)")
_VERTEX_REGION = re.compile(r"/locations/(?!global/)")
_VERTEX_REGIONAL = re.compile(
    r"claude-(?:[a-z]+-(?:4-[5-9]|[5-9])|mythos)|gemini-(?:3\.[5-9]|[4-9]|3\.1-flash-(?:image|lite)$)"
)


class Sale(NamedTuple):
    """What decides which prices apply."""

    models: tuple[str, ...]
    """Names of the model, best first."""
    host: str
    """Empty for an inbound request."""
    path: str
    provider: str
    """As the address tells it; else empty."""
    usual_provider: str
    """That of the API."""


def sale_of(path: str, upstream: str | None, models: tuple[str, ...], usual_provider: str) -> Sale:
    """`models` has the request's name before the reply's."""
    # The reply names the model, where the request may name a deployment. But Bedrock's ids tell the region too.
    best_first = models if model_in(path) else models[::-1]
    host = (upstream or "").rpartition(":")[0].replace("api.together.ai", "api.together.xyz")
    usual_provider = "cohere" if any(map(_COHERES.match, models)) else usual_provider
    return Sale(best_first, host, path[:_MAX_PATH_CHARS], provider_at(path, upstream), usual_provider)


def may_be_self_hosted(model: str, sale: Sale) -> bool:
    """Of a name in lower case, where the address names no seller. Anybody may serve open weights, at any price."""
    if sale.usual_provider == "cohere":  # only Cohere serves its own API
        return False
    return bool(_PLAINLY_OPEN.search(model) or (sale.host and not _ONLY_HOSTED.search(model)))


def regional_factor(sale: Sale, seller: str, model: str, stated: str) -> tuple[float, str]:
    """For the price of tokens; and the region, if its price is not known. `stated` is the reply's own."""
    if stated:
        return (_REGIONAL, "") if stated == "us" else (1, stated)
    if found := _OPENAI_REGION.fullmatch(sale.host):
        if found[1] == "gov" or _OPENAI_REGIONAL.match(model):
            is_known = found[1] in ("eu", "us") and _OPENAI_REGIONAL.match(model)
            return (_REGIONAL, "") if is_known else (1, found[1])
    elif seller == "google" and _VERTEX_REGION.search(sale.path) and _VERTEX_REGIONAL.match(model):
        return _REGIONAL, ""
    return 1, ""
