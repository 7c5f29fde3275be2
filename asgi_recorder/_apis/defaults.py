"""Usage, failures and the preview, as servers and gateways spell them on any path. A dialect may read its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import as_object
from asgi_recorder._apis.tokens import Tokens, Usage, as_count, from_usage, total

COUNTS_IN_HEADERS = {
    "input_tokens": b"x-amzn-bedrock-input-token-count",
    "output_tokens": b"x-amzn-bedrock-output-token-count",
    "cached_tokens": b"x-amzn-bedrock-cache-read-input-token-count",
    "cache_write_tokens": b"x-amzn-bedrock-cache-write-input-token-count",
}
_TEXT_KEYS = ("content", "text", "parts", "guardContent", "transcript")
_NOT_ASKED = ("tool_result", "reasoning")
_COUNTS = {
    # Our name: the servers' names, first match first. A dot leads into an object.
    "input_tokens": (
        *("prompt_tokens", "input_tokens", "tokens.input_tokens", "billed_units.input_tokens", "promptTokenCount"),
        *("inputTokens", "inputTokenCount", "inputTextTokenCount", "prompt_eval_count", "tokens_evaluated"),
        "total_input_tokens",
    ),
    "output_tokens": (
        *("completion_tokens", "output_tokens", "tokens.output_tokens", "billed_units.output_tokens"),
        *("candidatesTokenCount", "outputTokens", "outputTokenCount", "eval_count", "tokens_predicted"),
        *("responseTokenCount", "total_output_tokens"),
    ),
    "total_tokens": ("total_tokens", "totalTokenCount", "totalTokens"),
    "cached_tokens": (
        *("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "cache_read_input_tokens"),
        *("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cachedContentTokenCount"),
        *("cacheReadInputTokens", "cacheReadInputTokenCount", "prompt_eval_cached_count"),
        *("input_token_details.cached_tokens", "total_cached_tokens"),
    ),
    "cache_write_tokens": (
        *("cache_creation_input_tokens", "prompt_tokens_details.cache_write_tokens"),
        *("input_tokens_details.cache_write_tokens", "prompt_tokens_details.cache_creation_input_tokens"),
        *("cacheWriteInputTokens", "cacheWriteInputTokenCount"),
    ),
    "reasoning_tokens": (
        *("completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens"),
        *("output_tokens_details.thinking_tokens", "reasoning_tokens", "thoughtsTokenCount"),
        *("output_token_details.reasoning_tokens", "tokens.reasoning_tokens", "total_thought_tokens"),
    ),
}


def counts_in(place: Any) -> Usage | None:
    place = as_object(place)
    inner = {f"{key}.{name}": n for key, value in place.items() if type(value) is dict for name, n in value.items()}
    stated, counts = place | inner, Usage()
    for name, spellings in _COUNTS.items():
        for spelling in spellings:
            if spelling in stated and (count := as_count(stated[spelling])) is not None:
                counts.setdefault(name, count)
    return {"input_tokens": None, "output_tokens": None} | counts if counts else None


def tokens(reply: dict[str, Any], usage: Usage) -> Tokens | None:
    """Gateways mix APIs, so the spelling tells whether the input has the cached tokens in it. Anthropic's has not."""
    own = as_object(reply.get("usage"))
    is_anthropics = "cache_read_input_tokens" in own or "cache_creation_input_tokens" in own
    is_apart = is_anthropics and own.get("prompt_tokens") is None and not own.get("input_tokens_details")
    usage = _with_timings(usage, as_object(reply.get("timings")))
    found = from_usage(usage, is_apart or (INVOCATION_METRICS in reply and not own))
    return _with_hidden_reasoning(found, usage) if found and "choices" in reply else found


def _with_hidden_reasoning(tokens: Tokens, usage: Usage) -> Tokens:
    """On OpenAI's path, Gemini has its thoughts in the total alone."""
    hidden = (usage.get("total_tokens") or 0) - (tokens["input"] or 0) - (tokens["output"] or 0)
    if hidden <= 0 or tokens["input"] is None or tokens["reasoning"]:
        return tokens
    output = tokens["output"]
    return tokens | {"output": (output or 0) + hidden, "reasoning": None if output is None else hidden}


def _with_timings(usage: Usage, timings: dict[str, Any]) -> Usage:
    """llama.cpp's, whose `prompt_n` leaves out the cached tokens."""
    fresh, cached, generated = (as_count(timings.get(name)) for name in ("prompt_n", "cache_n", "predicted_n"))
    if fresh is not None and usage.get("input_tokens") is None:
        usage = usage | {"input_tokens": total(fresh, cached), "output_tokens": generated}
    if usage.get("cached_tokens") is not None or cached is None:
        return usage
    return usage | {"input_tokens": max(usage.get("input_tokens") or 0, (fresh or 0) + cached), "cached_tokens": cached}


def tokens_in_headers(headers: Mapping[bytes, bytes]) -> Tokens | None:
    """Bedrock's `invoke` gives them for every model, whatever its body says."""
    if COUNTS_IN_HEADERS["input_tokens"] not in headers:
        return None
    values = {name: headers.get(header, b"") for name, header in COUNTS_IN_HEADERS.items()}
    return from_usage({name: int(value[:15]) if value.isdigit() else None for name, value in values.items()}, True)


def malformed_output(reason: Any) -> dict[str, str] | None:
    """The error in a finish reason such as Bedrock's `malformed_tool_use`, or one of Gemini's behind another API."""
    if type(reason) is not str or "malformed_" not in reason[:64].lower():
        return None
    return {"type": reason[:64], "message": f"The model ended with {reason[:64]}."}


def user_texts(value: Any, depth: int = 6) -> Iterator[str]:
    """The user's texts, best first: turns and their parts from the end, a batch of inputs from the start."""
    if type(value) is str:
        yield value
    elif type(value) is list and value and depth:
        if type(value[0]) in (str, dict):
            for item in value if type(value[0]) is str else reversed(value):
                yield from user_texts(item, depth - 1)
    elif type(value) is dict and depth and value.get("role") in (None, "user") and value.get("type") not in _NOT_ASKED:
        yield from user_texts(next(filter(None, map(value.get, _TEXT_KEYS)), None), depth - 1)
