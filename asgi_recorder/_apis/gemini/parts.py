"""Gemini's parts, which have no `type`. Its servers take each key in camel case or in snake case."""

import functools
import re
from typing import Any

from asgi_recorder._apis.content import Content, as_list, first, member, rest
from asgi_recorder._apis.failures import has_failed
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.turns import (
    Citation,
    Data,
    Media,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    as_text,
    json_text,
)

_CODE = "code_execution"
_MEDIA_KINDS = ("image", "audio", "video")
_HAS_SUCCEEDED = (None, 1, "OUTCOME_OK")


@functools.cache
def spellings(*keys: str) -> tuple[str, ...]:
    snake = [re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", key) for key in keys]
    return tuple(dict.fromkeys((*keys, *snake)))


def field(value: Any, key: str) -> Any:
    return first(value, *spellings(key))


def parts_of(message: Any, content: Content) -> list[Part]:
    """Of a content object; or of a bare part or text, which some clients send in its place."""
    is_content = isinstance(message, dict) and message.keys() <= {"role", "parts"}
    blocks = member(message, "parts") if is_content or member(message, "parts") is not None else message
    return [part for block in as_list(blocks) for part in _part(block, content)]


def citations_of(candidate: dict[str, Any]) -> tuple[Citation, ...]:
    chunks = objects(member(candidate.get("groundingMetadata"), "groundingChunks"))
    sources = [source for chunk in chunks for source in chunk.values()]
    sources += as_list(first(candidate.get("citationMetadata"), "citations", "citationSources"))
    found = (Citation(as_text(member(source, "title")), as_text(member(source, "uri"))) for source in sources)
    return tuple(citation for citation in dict.fromkeys(found) if citation != Citation())


def _part(block: Any, content: Content) -> list[Part]:
    if not isinstance(block, dict):
        return content.parts([block])
    if isinstance(call := field(block, "functionCall"), dict):
        arguments = as_text(call.get("args")) or "{}"
        details = rest(call, "id", "name", "args")
        return [ToolCall(as_text(call.get("id")), as_text(call.get("name")), arguments, details)]
    if isinstance(result := first(block, *spellings("functionResponse", "toolResponse")), dict):
        return [_result(result, content)]
    if isinstance(source := field(block, "inlineData") or field(block, "fileData"), dict):
        kind = as_label(media_type := field(source, "mimeType")).partition("/")[0]
        facts = field(source, "displayName"), media_type, field(source, "fileUri") or source.get("data")
        description = " · ".join(map(as_text, filter(None, facts)))
        return [Media(kind if kind in _MEDIA_KINDS else "file", description, json_text(block))]
    if isinstance(code := field(block, "executableCode"), dict):
        return [ToolCall(as_text(code.get("id")), _CODE, as_text(code.get("code")), rest(code, "id", "code"))]
    if isinstance(ran := field(block, "codeExecutionResult"), dict):
        is_error = ran.get("outcome") not in _HAS_SUCCEEDED
        return [ToolResult(as_text(ran.get("id")), content.parts(ran.get("output")), is_error, _CODE)]
    if isinstance(call := field(block, "toolCall"), dict):
        name = as_text(field(call, "toolName") or field(call, "toolType"))
        return [ToolCall(as_text(call.get("id")), name, as_text(call.get("args")))]
    if isinstance(text := block.get("text"), str):
        return [] if not text else [Reasoning(text)] if block.get("thought") else [Text(text)]
    return content.parts([block]) if block.keys() - {"thought", *spellings("thoughtSignature")} else []


def _result(result: dict[str, Any], content: Content) -> ToolResult:
    """The API asks for a tool's failure under `error`."""
    response = result.get("response")
    inner = content._replace(depth=content.depth + 1)
    parts: list[Part] = [] if response is None else [Data(json_text(response))]
    for block in as_list(result.get("parts")):
        parts += inner.parts([block]) if content.depth else _part(block, inner)
    is_error = has_failed(bool(member(response, "error")) or None, parts)
    return ToolResult(as_text(result.get("id")), parts, is_error, as_text(result.get("name")))
