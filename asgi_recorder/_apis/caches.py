"""What providers' prompt caches take for the same prompt, when they keep one, and what tells two replies apart."""

import re
from typing import Any, NamedTuple

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import member, omitted

MODEL, TOOLS, SYSTEM, MESSAGES, SETTINGS = "model", "tools", "system", "messages", "settings"
"""The parts of a prompt."""

UNMARKED, MARKED, MARKED_FOR_AN_HOUR = range(3)

_NOT_OF_THE_PROMPT = frozenset(
    (
        *("model", "stream", "stream_options", "background", "store", "include", "keep_alive", "anthropic_version"),
        *(
            "previous_response_id",
            "context",
            "diagnostics",
            "prompt_cache_options",
            "prompt_cache_retention",
        ),
        *("previous_interaction_id", "continuation_token", "previousResponseId"),
        *("cache_control", "client_metadata", "labels", "requestMetadata", "session_id", "user_prompt_id"),
    )
)
"""Members of a request that say how it is delivered, kept or accounted for."""
SENDER_KEYS = ("user", "safety_identifier", "metadata")
"""Members that name who asks. They are no part of the prompt either."""
CACHE_SETTINGS = (
    *("prompt_cache_key", "cache_salt", "cachedContent", "lora", "service_tier", "speed", "tool_choice", "toolConfig"),
    *("thinking", "think", "reasoning", "reasoning_effort", "output_config", "verbosity", "text", "response_format"),
    *("additionalModelRequestFields", "chat_template_kwargs", "cache_prompt"),
)
"""The settings that a cache is keyed on, or that are written into the prompt before its messages."""

_MARK_KEYS = ("cache_control", "cachePoint", "prompt_cache_breakpoint")
_VERBATIM_KEYS = (
    *("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema"),
    *("input", "args", "arguments"),
)
_ID_KEYS = ("id", "signature", "thoughtSignature", "thought_signature", "encrypted_content")
_BLOCK_KEYS = ("content", "parts", "message", "reasoningContent", "reasoningText")
_PLAIN_TYPES = ("text", "input_text", "output_text", "message")
_BILLING_BLOCK = "x-anthropic-billing-header:"
_MINUTE, _HOUR = 60, 3600


class Lifetime(NamedTuple):
    """For how many seconds an unused prompt is kept."""

    least: int
    most: int


class Rules(NamedTuple):
    """The defaults claim nothing, and serve for local engines and for models that we do not know."""

    minimum: int = 0
    """The tokens of the shortest prompt that is cached."""
    step: int = 16
    """By how many tokens a full hit may fall short."""
    needs_mark: bool = False
    lifetime: Lifetime | None = None
    drops_billing_block: bool = False


_UNKNOWN = Rules()
_ANTHROPIC = Rules(1024, needs_mark=True, lifetime=Lifetime(5 * _MINUTE, 5 * _MINUTE), drops_billing_block=True)
_RULES = [
    (re.compile(models), rules)
    for models, rules in (
        (r"claude-opus-5", _ANTHROPIC._replace(minimum=512)),
        (r"claude-(opus-4[-.][56]|haiku-4[-.]5)\b", _ANTHROPIC._replace(minimum=4096)),
        (r"claude-(opus-4[-.]7|3([-.]5)?-haiku)\b", _ANTHROPIC._replace(minimum=2048)),
        (r"claude", _ANTHROPIC),
        (r"\bgpt-(5\.([6-9]|\d\d)|[6-9]\b)", Rules(1024, step=128, lifetime=Lifetime(30 * _MINUTE, 12 * _HOUR))),
        (r"\b(gpt-[45]|o[134]\b|codex)", Rules(1024, step=256, lifetime=Lifetime(5 * _MINUTE, _HOUR))),
        (r"gemini", Rules(1024, step=4096)),
        (r"deepseek", Rules(step=128)),
    )
]


def is_setting(dialect: Dialect, key: str) -> bool:
    """Whether a member of a request, other than its history, belongs to the part `SETTINGS`."""
    return key not in _NOT_OF_THE_PROMPT and key not in (*dialect.tool_keys, *dialect.system_keys, *SENDER_KEYS)


def rules_for(model: str, reply: Json, is_local: bool) -> Rules:
    """By the model, since gateways serve each on every API. A local engine answers to any name."""
    if is_local:
        return _UNKNOWN
    rules = next((rules for models, rules in _RULES if models.search(model.lower())), _UNKNOWN)
    if rules.lifetime and reply.get("prompt_cache_retention") == "24h":
        return rules._replace(lifetime=Lifetime(_HOUR, 24 * _HOUR))
    return rules


def lifetime_of(rules: Rules, mark: int) -> Lifetime | None:
    return Lifetime(_HOUR, _HOUR) if rules.lifetime and mark == MARKED_FOR_AN_HOUR else rules.lifetime


def stated_cause(reply: Json) -> str:
    """A provider's own word for why its cache missed, which it gives when the request asks."""
    cause = member(member(reply.get("diagnostics"), "cache_miss_reason"), "type")
    cause = cause or member(reply.get("prompt_cache_diagnostics"), "reason")
    return cause if isinstance(cause, str) and re.fullmatch(r"[a-z_]{1,40}_(changed|compacted)", cause) else ""


def ids_in(item: Any, depth: int = 6) -> list[str]:
    """The ids and signatures in an item of a reply or a history, which a client sends back as they are."""
    if isinstance(item, list) and depth:
        return [id for block in item for id in ids_in(block, depth - 1)]
    if not isinstance(item, dict) or not depth:
        return []
    own = [id for key in _ID_KEYS if isinstance(id := item.get(key), str)]
    return own + [id for key in _BLOCK_KEYS if key in item for id in ids_in(item[key], depth - 1)]


def mark_in(value: Any, depth: int = 6) -> int:
    """The longest-lived cache mark in a message, a system prompt or a list of tools."""
    if isinstance(value, list) and depth:
        return max([mark_in(item, depth - 1) for item in value], default=UNMARKED)
    if not isinstance(value, dict):
        return UNMARKED
    for key in _MARK_KEYS:
        if value.get(key):
            return MARKED_FOR_AN_HOUR if member(value[key], "ttl") == "1h" else MARKED
    return mark_in(value.get("content") or value.get("tools"), depth - 1) if depth else UNMARKED


def is_mark(block: Any) -> bool:
    return isinstance(block, dict) and len(block) == 1 and next(iter(block)) in _MARK_KEYS


def without_billing_block(system: Any) -> Any:
    """Claude Code's first system block changes, and Anthropic's API takes it out.

    An empty mark stands in its place, which counts for nothing and leaves the other blocks their indexes.
    """
    text = member(system[0], "text") if isinstance(system, list) and system else None
    is_billing = isinstance(text, str) and text.startswith(_BILLING_BLOCK)
    return [{_MARK_KEYS[0]: None}, *system[1:]] if is_billing else system


def as_cached(value: Any) -> Any:
    """A part of a request without what no cache sees: marks, empty members, and a string in place of a text block.

    Keys are sorted, but for those of a tool's schema and arguments, which are written into the prompt as they stand.
    """
    if isinstance(value, list):
        return [as_cached(item) for item in value if not is_mark(item)]
    if not isinstance(value, dict):
        return value
    plain = {}
    for key in sorted(value):
        item = value[key]
        is_empty = item in (None, "", []) and not omitted(key)
        if is_empty or key in _MARK_KEYS or (key == "type" and item in _PLAIN_TYPES):
            continue
        if key == "content":
            plain[key] = as_blocks(item)
        else:
            plain[key] = item if key in _VERBATIM_KEYS or isinstance(item, str) else as_cached(item)
    return plain


def as_blocks(content: Any) -> Any:
    """`as_cached`, for a message's content or a system prompt."""
    return [{"text": content}] if isinstance(content, str) else as_cached(content)


def as_message(item: Any) -> Any:
    """`as_cached`, for an item of a history."""
    is_text = isinstance(item, str) and not omitted(item)
    return as_cached({"role": "user", "content": item} if is_text else item)
