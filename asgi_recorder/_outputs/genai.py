"""The OpenTelemetry GenAI names that metrics and spans share.

These conventions are still in development. We follow `open-telemetry/semantic-conventions-genai` at commit
0088897 for spans, and the bucket bounds of `semantic-conventions` v1.41.0.
"""

from typing import Any

from asgi_recorder._apis import dialect_named, provider_of
from asgi_recorder._build import errors
from asgi_recorder._record.record import Stored

DURATION_BUCKETS = tuple(0.01 * 2**step for step in range(14))
FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
PER_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)

REQUEST_WORDS = ("reasoning.level", "previous_response.id")
REQUEST_LISTS = ("stop_sequences", "encoding_formats")
"""A request's other settings are numbers."""
USAGE = {
    "input": "gen_ai.usage.input_tokens",
    "output": "gen_ai.usage.output_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens",
    "cached": "gen_ai.usage.cache_read.input_tokens",
    "cache_write": "gen_ai.usage.cache_write.input_tokens",
}
"""By the names of a record's `tokens`, which have the conventions' meanings."""


def operation_and_provider(fields: dict[str, Any]) -> tuple[str, str]:
    api, url = fields["api"], fields["url"]
    return dialect_named(api).operation_of(url), provider_of(api, url, fields["upstream"])


def error_class(fields: dict[str, Any]) -> str:
    """One of a bounded few; empty for a success."""
    if fields["state"] != "failed":
        return "disconnected" if fields["state"] == "disconnected" else ""
    return str(fields["status_code"]) if 400 <= fields["status_code"] < 600 else "stream_error"


def error_type(stored: Stored, fields: dict[str, Any]) -> str:
    """The error's own type where it has one."""
    return str(errors.type_and_code(stored.error or b"").get("type") or error_class(fields))
