"""What providers put into a prompt besides the text of its turns, and what a reply or a result says of itself."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asgi_recorder._apis import caches
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import as_list, first, member
from asgi_recorder._apis.turns import Data, Part, ToolDefinition, as_text

TOKEN_LIMIT_REASONS = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "limit",
    "model_context_window_exceeded",
    "incomplete",
)
"""Finish reasons, in lower case."""
SEARCHES = ("web_search", "file_search", "google_search")
"""A provider runs these within a call, and counts their results as input without showing them."""

_KEPT_BY_SERVER = ("conversation", "conversation_id", "cachedContent", "cached_content", "context")
_SCHEMAS = (
    *(("response_format", "json_schema"), ("text", "format"), ("output_config", "format")),
    *(("generationConfig", "responseSchema"), ("generationConfig", "responseJsonSchema")),
    ("response_format", "schema"),
)
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_FUNCTION_TYPES = (None, "function", "custom")
_COMPACTED = ("compaction", "compaction_summary", "encrypted_content")
_LEAST_ENCRYPTED_CHARS = 200
_TOOL_REFERENCE = re.compile(r'"tool_name":"([^"\\]{1,200})"')
_VARYING = re.compile(
    r'Wall time:? [\d.]+ seconds|Chunk ID: \w+|"chunk_id":"\w+"|"(?:wall_time|duration)_seconds":[\d.e-]+'
    r"|Process Group PGID: \d+"
)


class Offered(NamedTuple):
    """A tool in a request."""

    definition: ToolDefinition
    is_deferred: bool
    """It is in the prompt only once a search has found it."""
    is_built_in: bool
    """The provider writes its definition, which we do not see."""


def offered(dialect: Dialect, tools: list[Any], is_deferred: bool = False, depth: int = 2) -> Iterator[Offered]:
    """A namespace stands for its tools, which are called by their own names."""
    for tool in tools:
        defers = is_deferred or member(tool, "defer_loading") is True
        if member(tool, "type") == "namespace" and depth:
            yield from offered(dialect, as_list(tool.get("tools")), defers, depth - 1)
        elif isinstance(tool, dict) and not caches.is_mark(tool):
            definition = dialect.tool_definition(tool)
            is_nameless = not (first(tool, "name", "function", "custom", "toolSpec"))
            yield Offered(definition, defers, is_nameless or tool.get("type") not in _FUNCTION_TYPES)


def tools_in(item: Any) -> list[Any] | None:
    """Those that an item of a history adds to the prompt, if it is such an item."""
    return as_list(item.get("tools")) if member(item, "type") in _ITEMS_WITH_TOOLS else None


def tools_found_by(part: Part) -> list[str]:
    """The names of the deferred tools that a part of a search's result loads."""
    is_search = isinstance(part, Data) and part.name in ("tool_reference", "tool_search_tool_search_result")
    return _TOOL_REFERENCE.findall(part.text) if isinstance(part, Data) and is_search else []


def reply_schema(request: Json) -> str:
    schemas = (member(request.get(key), inner) for key, inner in _SCHEMAS)
    return next((as_text(one) for one in schemas if isinstance(one, dict) and len(one) > 1), "")


def leans_on_server(request: Json) -> bool:
    """Whether it names a history, a cache or a template that the server keeps, and that no exchange gave."""
    return any(map(request.get, _KEPT_BY_SERVER)) or bool(member(request.get("prompt"), "id"))


def is_reference(part: Part) -> bool:
    return isinstance(part, Data) and part.name == "item_reference"


def is_compacted(part: Part) -> bool:
    """Whether it is a summary or a message that the provider has encrypted."""
    return isinstance(part, Data) and part.name in _COMPACTED


def encrypted_chars(item: Any) -> int:
    """Of the reasoning in an item of a history."""
    redacted = [
        one.get("data") for one in as_list(member(item, "content")) if member(one, "type") == "redacted_thinking"
    ]
    sizes = (len(text) for text in (*caches.ids_in(item), *redacted) if isinstance(text, str))
    return sum(size for size in sizes if size >= _LEAST_ENCRYPTED_CHARS)


def without_timings(result: str) -> str:
    """Codex and Gemini CLI add a time or a random id to each result of a command."""
    return _VARYING.sub("", result)
