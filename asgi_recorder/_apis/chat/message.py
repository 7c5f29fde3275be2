"""A chat message as parts. Messages and Responses use it too: their messages are a subset, and gateways mix them."""

from typing import Any

from asgi_recorder._apis.content import (
    Content,
    as_list,
    by_speaker,
    citations,
    first,
    joined_text,
    member,
    placed,
    placed_items,
    rest,
)
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.turns import (
    Data,
    Media,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    Turn,
    as_text,
    json_text,
)

_PLAIN_KEYS = ("role", "name", "content", "type", "id", "status", "phase")


def history_turns(request: dict[str, Any], content: Content) -> list[Turn]:
    messages = placed_items(request, "messages")
    turns = [turn for message, place in messages for turn in placed(message_turns(message, content), place)]
    return content.turn("system", request.get("system")) + turns


def message_turns(message: Any, content: Content) -> list[Turn]:
    if isinstance(message, dict) and "content" in message and "type" not in message:
        message = {"role": "user"} | message
    if not isinstance(role := member(message, "role"), str):
        parts = content.parts([message])
        return [Turn("user" if parts and isinstance(parts[0], Text) else "other", parts)]
    name = as_label(message.get("name")) or None
    if role in ("tool", "function"):
        result = content.result(message.get("tool_call_id"), message.get("content"), message.get("is_error"))
        return [Turn("tool", [result], name=name)]
    parts = message_parts(message, content)
    if not parts and any(value for key, value in message.items() if key not in _PLAIN_KEYS):
        parts = [Data(json_text(message))]
    return by_speaker(role, parts, name)


def message_parts(message: dict[str, Any], content: Content) -> list[Part]:
    parts: list[Part] = []
    thought = next(
        filter(None, (as_label(message.get(key)) for key in ("reasoning_content", "reasoning", "thinking"))), ""
    )
    blocks = message.get("reasoning_details") or message.get("thinking_blocks")
    if thought or blocks:
        parts.append(Reasoning(thought or joined_text(blocks)))
    parts += content.parts(message.get("content"))
    if cited := citations(message.get("annotations")):
        last = parts.pop() if parts and isinstance(parts[-1], Text) else None
        parts.append(Text(last.text, last.citations + cited) if isinstance(last, Text) else Text("", cited))
    if message.get("refusal"):
        parts.append(Refusal(as_text(message["refusal"])))
    if isinstance(audio := message.get("audio"), dict):
        parts.append(Media("audio", as_text(first(audio, "transcript", "id"))))
    parts += content.parts(message.get("images"))
    return parts + [_call(call) for key in ("tool_calls", "function_call") for call in as_list(message.get(key))]


def _call(call: Any) -> Part:
    spec = first(call, "function", "custom") or call
    if not isinstance(spec, dict):
        return Data(json_text(call))
    id, name = as_text(call.get("id")), as_text(spec.get("name"))
    details = "" if name else rest(call, "id")
    return ToolCall(id, name, as_text(first(spec, "arguments", "input")), details)
