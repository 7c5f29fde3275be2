"""A record's turns. Every view of a conversation draws these."""

import dataclasses
from collections import deque
from typing import Any

from asgi_recorder._apis import content_reader, dialect_for_reply, dialect_for_request, dialect_named
from asgi_recorder._apis.content import first, member, rest
from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from asgi_recorder._apis.turns import (
    Data,
    Error,
    Part,
    Raw,
    Setting,
    Text,
    ToolCall,
    ToolResult,
    Turn,
    as_text,
    json_text,
)
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import Record


def turns_of(record: Record, with_settings: bool = False) -> list[Turn]:
    """The request's turns, then the reply's, then the error's. The settings and tools may stand before them."""
    request = _parse(record.request)
    turns = _request_turns(record, request, with_settings)
    turns += response_turns(record, request if isinstance(request, dict) else {})
    name_results(turns)
    return turns


def response_turns(record: Record, request: dict[str, Any]) -> list[Turn]:
    """The reply's turns, then the error's."""
    turns = _reply_turns(record, request) + _error_turns(record.error)
    for turn in turns:
        turn.source = "response"
    return turns


def _request_turns(record: Record, request: Any, with_settings: bool) -> list[Turn]:
    if not isinstance(request, dict):
        return _unknown("request", request)
    dialect = dialect_for_request(dialect_named(record.api), request)
    if not (turns := dialect.request_turns(request, content_reader(dialect))):
        return _unknown("request", request)
    if not with_settings or dialect.calls_tools:
        return turns
    opened, shown = dialect.opened(request), ["model", *dialect.input_keys]
    if opened is not request:
        shown.append(dialect.envelope_key)
    settings = {name: value for name, value in (request | opened).items() if name not in shown}
    for name in dialect.tool_keys:
        # Tools may be wrapped in an object, beside settings of their own.
        if isinstance(wrapper := settings.pop(name, None), dict) and "tools" in wrapper:
            settings |= {key: value for key, value in wrapper.items() if key != "tools"}
    parts: list[Part] = [Setting(name, json_text(value)) for name, value in settings.items()]
    parts += map(dialect.tool_definition, dialect.tools(request))
    return [Turn("settings", parts), *turns] if parts else turns


def _reply_turns(record: Record, request: dict[str, Any]) -> list[Turn]:
    if not isinstance(reply := _parse(record.response), dict):
        if record.response and dialect_named(record.api).has_text_replies:
            return [Turn("assistant", [Text(record.response)])]
        return _unknown("response", reply)
    dialect = dialect_for_reply(dialect_named(record.api), reply)
    if not dialect.claims_reply(reply):
        return [] if reply == _parse(record.error) else _unknown("response", reply)
    turns = dialect.reply_turns(reply, request, content_reader(dialect))
    if unknown := reply.get(UNKNOWN_KEY):
        turns.append(Turn("other", [Data(as_text(unknown))], label="unrecognized events"))
    return turns


def _error_turns(error: str | None) -> list[Turn]:
    if not error:
        return []
    outer = _parse(error)
    body = outer if isinstance(outer, Raw) else Data(json_text(outer))
    inner = first(member(outer, "response"), "error") or member(outer, "error") or outer
    if not isinstance(inner, dict):
        return [Turn("error", [Error(error if inner is body else as_text(inner) or error, [], "", body)])]
    key = next((key for key in ("message", "detail") if isinstance(inner.get(key), str)), "message")
    message, names = inner.get(key), ("type", "code", "status", "param")
    codes = list(dict.fromkeys(code for name in names if (code := as_text(inner.get(name)))))
    if isinstance(message, str):
        return [Turn("error", [Error(message, codes, rest(inner, key, *names), body)])]
    return [Turn("error", [Error("", codes, rest(inner, *names), body)])]


def name_results(turns: list[Turn]) -> None:
    """Some servers give every call the same id, or none. Results then answer the latest such calls in their order."""
    waiting: dict[str, deque[str]] = {}
    batch: set[str] = set()  # the ids of the calls since the last result or user's turn
    for turn in turns:
        if turn.role == "user":
            batch = set()
        for position, part in enumerate(turn.parts):
            if isinstance(part, ToolCall):
                if part.id not in batch:
                    batch.add(part.id)
                    waiting[part.id] = deque()
                waiting[part.id].append(part.name)
            elif isinstance(part, ToolResult):
                batch, names = set(), waiting.get(part.id) or deque([""])
                called = names.popleft() if len(names) > 1 else names[0]
                turn.parts[position] = dataclasses.replace(part, name=part.name or turn.name or called)


def _parse(body: str | None) -> Any:
    try:
        return jsonlib.loads_exact(body or "")
    except ValueError:
        return Raw(body or "")


def _unknown(label: str, value: Any) -> list[Turn]:
    part = value if isinstance(value, Raw) else Data(json_text(value))
    return [Turn("other", [part], label=label)] if part.text else []
