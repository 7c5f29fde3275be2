"""What providers' prompt caches take for the same prompt, and when they keep one."""

import re
from typing import Any, NamedTuple

from asgi_recorder._dialects.base import Dialect, Json
from asgi_recorder._dialects.content import member

MODEL, TOOLS, SYSTEM, MESSAGES, SETTINGS = "model", "tools", "system", "messages", "settings"
"""The parts of a prompt."""

UNMARKED, MARKED, MARKED_FOR_AN_HOUR = range(3)

NOT_OF_THE_PROMPT = frozenset(
    (
        *("model", "stream", "stream_options", "background", "store", "include", "keep_alive", "anthropic_version"),
        *("previous_response_id", "context", "diagnostics", "prompt_cache_options", "prompt_cache_retention"),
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
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_PLAIN_TYPES = ("text", "input_text", "output_text", "message")
_BILLING_BLOCK = "x-anthropic-billing-header:"
_MINUTE, _HOUR = 60, 3600


class Rules(NamedTuple):
    """The defaults claim nothing, and serve for local engines and for models that we do not know."""

    minimum: int = 0
    """The tokens of the shortest prompt that is cached."""
    step: int = 16
    """By how many tokens a full hit may fall short."""
    needs_mark: bool = False
    lifetime: tuple[int, int] | None = None
    """For how many seconds an unused prompt is kept, at least and at most."""
    drops_billing_block: bool = False


_UNKNOWN = Rules()
_ANTHROPIC = Rules(1024, 16, True, (5 * _MINUTE, 5 * _MINUTE), True)
_RULES = [
    (re.compile(models), rules)
    for models, rules in (
        (r"claude-opus-5", _ANTHROPIC._replace(minimum=512)),
        (r"claude-(opus-4[-.][56]|haiku-4[-.]5)\b", _ANTHROPIC._replace(minimum=4096)),
        (r"claude-(opus-4[-.]7|3([-.]5)?-haiku)\b", _ANTHROPIC._replace(minimum=2048)),
        (r"claude", _ANTHROPIC),
        (r"\bgpt-(5\.([6-9]|\d\d)|[6-9]\b)", Rules(1024, 128, lifetime=(30 * _MINUTE, 12 * _HOUR))),
        (r"\b(gpt-[45]|o[134]\b|codex)", Rules(1024, 256, lifetime=(5 * _MINUTE, _HOUR))),
        (r"gemini", Rules(1024, 4096)),
        (r"deepseek", Rules(step=128)),
    )
]


def is_conversational(dialect: Dialect) -> bool:
    return dialect.operation not in ("embeddings", "rerank")


def rules_for(model: str, reply: Json, is_local: bool = False) -> Rules:
    """By the model, since gateways serve each on every API. A local engine answers to any name."""
    rules = next((rules for models, rules in _RULES if not is_local and models.search(model.lower())), _UNKNOWN)
    is_kept_longer = rules.lifetime and reply.get("prompt_cache_retention") == "24h"
    return rules._replace(lifetime=(_HOUR, 24 * _HOUR)) if is_kept_longer else rules


def lifetime_of(rules: Rules, mark: int) -> tuple[int, int] | None:
    return rules.lifetime and ((_HOUR, _HOUR) if mark == MARKED_FOR_AN_HOUR else rules.lifetime)


def stated_cause(reply: Json) -> str:
    """A provider's own word for why its cache missed, which it gives when the request asks."""
    ours = member(member(reply.get("diagnostics"), "cache_miss_reason"), "type")
    cause = ours or member(reply.get("prompt_cache_diagnostics"), "reason")
    return cause if isinstance(cause, str) and re.fullmatch(r"[a-z_]{1,40}_(changed|compacted)", cause) else ""


def mark_in(value: Any, depth: int = 4) -> int:
    """The longest-lived cache mark in a message, a system prompt or a list of tools."""
    if isinstance(value, list):
        return max((mark_in(item, depth - 1) for item in value), default=UNMARKED) if depth else UNMARKED
    if not isinstance(value, dict):
        return UNMARKED
    for key in _MARK_KEYS:
        if value.get(key):
            return MARKED_FOR_AN_HOUR if member(value[key], "ttl") == "1h" else MARKED
    return mark_in(value.get("content") or value.get("tools"), depth)


def is_mark(block: Any) -> bool:
    return isinstance(block, dict) and len(block) == 1 and next(iter(block)) in _MARK_KEYS


def is_billing_block(block: Any) -> bool:
    """Claude Code's first system block, which changes and which Anthropic's API takes out."""
    return isinstance(text := member(block, "text"), str) and text.startswith(_BILLING_BLOCK)


def as_cached(value: Any) -> Any:
    """A part of a request without what no cache sees: marks, empty members, and a string in place of a text block.

    Keys are sorted, but for those of a tool's schema, which is written into the prompt as it stands.
    """
    if isinstance(value, list):
        return [as_cached(item) for item in value if not is_mark(item)]
    if not isinstance(value, dict):
        return value
    plain = {}
    for key, item in sorted(value.items()):
        if item in (None, "", []) or key in _MARK_KEYS or (key == "type" and item in _PLAIN_TYPES):
            continue
        plain[key] = item if key in _SCHEMA_KEYS else as_blocks(item) if key == "content" else as_cached(item)
    return plain


def as_blocks(content: Any) -> Any:
    """`as_cached`, for a message's content or a system prompt."""
    return [{"text": content}] if isinstance(content, str) else as_cached(content)


def as_message(item: Any) -> Any:
    """`as_cached`, for an item of a history."""
    return as_cached({"role": "user", "content": item} if isinstance(item, str) else item)
