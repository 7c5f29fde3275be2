"""An exchange's messages and tools, in the JSON schemas of OpenTelemetry's GenAI conventions."""

import re
from collections import defaultdict
from typing import Any

from asgi_recorder._apis import dialect_for_request, dialect_named
from asgi_recorder._apis import turns as parts
from asgi_recorder._apis.content import member
from asgi_recorder._apis.turns import Part, ToolDefinition, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._exports.transcript import text_of
from asgi_recorder._record.record import Record
from asgi_recorder._record.turns import turns_of

_ROLES = {"developer": "system", "other": "user"}
_FINISH_REASONS = {
    # The conventions' word, and providers' words for the same, in lower case.
    "stop": "end_turn stop_sequence completed complete eos word",
    "length": "max_tokens max_output_tokens model_context_window_exceeded limit incomplete",
    "tool_call": "tool_calls tool_use function_call requires_action",
    "content_filter": "content_filtered refusal guardrail_intervened safety image_safety recitation blocklist "
    "prohibited_content spii model_armor jailbreak",
    "error": "failed malformed_function_call malformed_model_output malformed_tool_use",
}
_CONVENTIONAL_REASON = {word: name for name, words in _FINISH_REASONS.items() for word in (name, *words.split())}
_ADDRESS = re.compile(r"(?:^| · )([a-z][a-z0-9]*://\S+)$")
_SCHEMA_KEYS = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf"}


def content_attributes(record: Record) -> dict[str, str]:
    request = jsonlib.loads_object(record.request)
    dialect = dialect_for_request(dialect_named(record.api), request)
    if dialect.calls_tools:
        return _tool_content(record)
    request = dialect.opened(request)
    turns = [turn for turn in turns_of(record) if _is_message(turn)]
    history = [turn for turn in turns if turn.source == "request"]
    # A system prompt that is one of the messages stays among them.
    is_apart = history and history[0].role == "system" and any(request.get(key) for key in dialect.system_keys)
    instructions = history.pop(0).parts if is_apart else []
    content = {
        "gen_ai.system_instructions": [_part(part) for part in instructions],
        "gen_ai.input.messages": [_message(turn) for turn in history],
        "gen_ai.output.messages": _choices(record, [turn for turn in turns if turn.source == "response"]),
        "gen_ai.tool.definitions": [_tool(tool, dialect.tool_definition(tool)) for tool in dialect.tools(request)],
    }
    return {name: jsonlib.dumps(value).decode() for name, value in content.items() if value}


def _tool_content(record: Record) -> dict[str, str]:
    content = {}
    for part in (part for turn in turns_of(record) for part in turn.parts):
        if isinstance(part, parts.ToolCall):
            content["gen_ai.tool.call.arguments"] = part.arguments
        elif isinstance(part, parts.ToolResult):
            content["gen_ai.tool.call.result"] = text_of(part)
    return content


def _is_message(turn: Turn) -> bool:
    return not any(isinstance(part, parts.Embedding | parts.Error) for part in turn.parts)


def _message(turn: Turn) -> dict[str, Any]:
    name = {"name": turn.name} if turn.name else {}
    return {"role": _ROLES.get(turn.role, turn.role), "parts": [_part(part) for part in turn.parts], **name}


def _choices(record: Record, turns: list[Turn]) -> list[dict[str, Any]]:
    """Exactly one message for each choice, where a reply may have several turns."""
    by_choice: defaultdict[int, list[Turn]] = defaultdict(list)
    for turn in turns:
        if turn.parts or record.state == "completed":
            by_choice[turn.choice or 0].append(turn)
    messages = []
    for group in by_choice.values():
        said = [part for turn in group for part in turn.parts]
        reason = _finish_reason(record, group[0].finish_reason, said)
        messages.append(_message(Turn("assistant", said)) | {"finish_reason": reason})
    return messages


def _finish_reason(record: Record, of_choice: str | None, said: list[Part]) -> str:
    reason = of_choice or record.finish_reason or ("stop" if record.state == "completed" else "error")
    reason = _CONVENTIONAL_REASON.get(str(reason).lower(), reason)
    # Some APIs have no reason of their own for a reply that waits for a tool.
    if reason == "stop" and said and isinstance(said[-1], parts.ToolCall):
        return "tool_call"
    return reason


def _part(part: Part) -> dict[str, Any]:
    match part:
        case parts.Text(text) | parts.Reasoning(text) | parts.Refusal(text):
            return {"type": part.type, "content": text}
        case parts.ToolCall(id, name, arguments):
            return {"type": "tool_call", "id": id or None, "name": name, "arguments": _value(arguments)}
        case parts.ToolResult(id):
            return {"type": "tool_call_response", "id": id or None, "response": text_of(part)}
        case parts.Media(kind, description):
            modality = "document" if kind == "file" else kind
            if address := _ADDRESS.search(description):
                return {"type": "uri", "modality": modality, "uri": address[1]}
            # A `blob` would need the data, which is not kept.
            return {"type": "media", "modality": modality, "description": description}
    return {"type": "text", "content": text_of(part)}


def _value(text: str) -> Any:
    try:
        return jsonlib.loads_exact(text)
    except ValueError:
        return text


def _tool(sent: Any, tool: ToolDefinition) -> dict[str, Any]:
    """A tool with no schema may be one of the provider's own, which has a `type`, or else is a key with its options."""
    found: dict[str, Any] = {"type": "function", "name": tool.name, "description": tool.description}
    schema = jsonlib.loads_object(tool.schema, keeps_digits=True)
    if not _SCHEMA_KEYS.isdisjoint(schema):
        found["parameters"] = schema
    elif isinstance(own_type := member(sent, "type"), str):
        found["type"] = own_type
    elif isinstance(sent, dict) and list(sent) == [tool.name]:
        found["type"] = tool.name
    return {key: value for key, value in found.items() if value}
