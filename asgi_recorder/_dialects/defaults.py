"""Usage and the preview, in the spellings that servers and gateways use on any path. A dialect may read its own."""

from collections.abc import Iterator
from typing import Any

from asgi_recorder._common.jsonlib import fix_surrogates
from asgi_recorder._dialects.tokens import Tokens, Usage, from_usage

PREVIEW_CHARS = 200

_NOT_ASKED = ("tool_result", "reasoning")
_USAGE_PLACES = (
    ("usage",),
    ("x_groq", "usage"),
    ("meta",),
    ("usageMetadata",),
    ("amazon-bedrock-invocationMetrics",),
    (),
)
_COUNTS = {
    # Our name: the servers' names, first match first.
    "input_tokens": (
        ("prompt_tokens",),
        ("input_tokens",),
        ("tokens", "input_tokens"),
        ("billed_units", "input_tokens"),
        ("promptTokenCount",),
        ("inputTokens",),
        ("inputTokenCount",),
        ("prompt_eval_count",),
        ("tokens_evaluated",),
    ),
    "output_tokens": (
        ("completion_tokens",),
        ("output_tokens",),
        ("tokens", "output_tokens"),
        ("billed_units", "output_tokens"),
        ("candidatesTokenCount",),
        ("outputTokens",),
        ("outputTokenCount",),
        ("eval_count",),
        ("tokens_predicted",),
    ),
    "total_tokens": (("total_tokens",), ("totalTokenCount",), ("totalTokens",)),
    "cached_tokens": (
        ("prompt_tokens_details", "cached_tokens"),
        ("input_tokens_details", "cached_tokens"),
        ("cache_read_input_tokens",),
        ("prompt_cache_hit_tokens",),
        ("cached_tokens",),
        ("num_cached_tokens",),
        ("cachedContentTokenCount",),
    ),
    "cache_write_tokens": (
        ("cache_creation_input_tokens",),
        ("prompt_tokens_details", "cache_write_tokens"),
        ("input_tokens_details", "cache_write_tokens"),
        ("prompt_tokens_details", "cache_creation_input_tokens"),
    ),
    "reasoning_tokens": (
        ("completion_tokens_details", "reasoning_tokens"),
        ("output_tokens_details", "reasoning_tokens"),
        ("output_tokens_details", "thinking_tokens"),
        ("reasoning_tokens",),
        ("thoughtsTokenCount",),
    ),
}
_PATHS: dict[str, list[tuple[str, int, str]]] = {}
"""The same table by a server's key: our name, the rank of this spelling, and the key inside it if any."""
for _name, _spellings in _COUNTS.items():
    for _rank, _path in enumerate(_spellings):
        _PATHS.setdefault(_path[0], []).append((_name, _rank, "".join(_path[1:])))


def usage(reply: dict[str, Any]) -> dict[str, int | None] | None:
    for path in _USAGE_PLACES:
        place: Any = reply
        for key in path:
            place = place.get(key) if type(place) is dict else None
        if type(place) is dict and (counts := _counts(place)):
            return {"input_tokens": None, "output_tokens": None} | {
                name: counts[name][1] for name in _COUNTS if name in counts
            }
    return None


def tokens(reply: dict[str, Any], usage: Usage) -> Tokens | None:
    own = reply["usage"] if type(reply.get("usage")) is dict else {}
    is_apart = "input_tokens" in own and "prompt_tokens" not in own and "input_tokens_details" not in own
    return from_usage(usage, is_apart)


def _counts(usage: dict[str, Any]) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    for key, value in usage.items():
        for name, rank, inner in _PATHS.get(key, ()):
            count = (value.get(inner) if type(value) is dict else None) if inner else value
            if type(count) is float and count.is_integer():
                count = int(count)
            if type(count) is int and 0 <= count < 2**53 and (name not in found or rank < found[name][0]):
                found[name] = rank, count
    return found


def preview(request: dict[str, Any]) -> str:
    for key in ("messages", "query", "input", "prompt", "contents", "inputs", "texts", "content"):
        for text in _texts(request.get(key), 4):
            if words := text.lstrip()[: 4 * PREVIEW_CHARS].split():
                return fix_surrogates(" ".join(words)[:PREVIEW_CHARS])
    return ""


def _texts(value: Any, depth: int) -> Iterator[str]:
    """The user's texts, best first: turns and their parts from the end, a batch of inputs from the start."""
    if type(value) is str:
        yield value
    elif type(value) is list and value and depth:
        if type(value[0]) in (str, dict):
            for item in value if type(value[0]) is str else reversed(value):
                yield from _texts(item, depth - 1)
    elif type(value) is dict and depth and value.get("role") in (None, "user") and value.get("type") not in _NOT_ASKED:
        yield from _texts(value.get("content") or value.get("text") or value.get("parts"), depth - 1)
