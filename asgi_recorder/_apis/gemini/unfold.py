"""A reply of Gemini as events. The last of a candidate has its last parts, and its finish reason."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from asgi_recorder._apis.folding.deltas import as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, only, pieces, without
from asgi_recorder._apis.gemini.fold import GeminiFold, opened_reply
from asgi_recorder._apis.gemini.parts import field
from asgi_recorder._common.jsonlib import dumps


def unfold_gemini(folded: Folded) -> Events | None:
    if not GeminiFold.claims(folded.reply):
        return None
    reply, request = opened_reply(folded.reply), as_object(folded.request.get("request")) or folded.request
    calling = field(field(request, "toolConfig"), "functionCallingConfig")
    has_partial_args = bool(field(calling, "streamFunctionCallArguments"))
    head = without(reply, "candidates", "error")
    events = [
        {"candidates": [delta]} | head
        for number, candidate in enumerate(objects(reply.get("candidates")))
        for delta in _candidate(({"index": number} if number else {}) | candidate, has_partial_args)
    ] or [reply]
    events[-1] = events[-1] | only(reply, "error")
    return Events(events if reply is folded.reply else [folded.reply | {"response": event} for event in events])


def _candidate(candidate: Json, has_partial_args: bool) -> list[Json]:
    content = as_object(candidate.get("content"))
    contents = [content | {"parts": parts} for parts in _groups(objects(content.get("parts")), has_partial_args)]
    if not contents:
        return [candidate]
    return [
        *({"content": one} | only(candidate, "index") for one in contents[:-1]),
        candidate | {"content": contents[-1]},
    ]


def _groups(parts: list[Json], has_partial_args: bool) -> Iterator[list[Json]]:
    """The parts of each event. Parallel calls come in one."""
    for is_call, group in groupby(parts, lambda part: "functionCall" in part):
        if is_call and not has_partial_args:
            yield list(group)
            continue
        for part in group:
            yield from ([one] for one in (_call_in_pieces(part) if is_call else _text_in_pieces(part)))


def _text_in_pieces(part: Json) -> list[Json]:
    texts = pieces(part.get("text"))
    if not texts or without(part, "text", "thought", "thoughtSignature"):
        return [part]
    return [part | {"text": texts[0]}, *(only(part, "thought") | {"text": text} for text in texts[1:])]


def _call_in_pieces(part: Json) -> list[Json]:
    """As Vertex streams arguments. A call stays whole if a value of it has no such form, as an empty list has none."""
    call = as_object(part["functionCall"])
    values = list(_partial_args("$", call.get("args")))
    if not call.get("args") or not all(values):
        return [part]
    first = part | {"functionCall": without(call, "args") | {"willContinue": True}}
    return [first, {"functionCall": {"partialArgs": values, "willContinue": True}}, {"functionCall": {}}]


def _partial_args(path: str, value: Any) -> Iterator[Json | None]:
    if type(value) is dict and value:
        for key, item in value.items():
            step = f".{key}" if key.isidentifier() else f"[{dumps(key).decode()}]"
            yield from _partial_args(path + step, item) if key and "\\" not in step else [None]
    elif type(value) is list and value:
        for index, item in enumerate(value):
            yield from _partial_args(f"{path}[{index}]", item)
    elif type(value) in (dict, list):
        yield None
    elif value is None:
        yield {"jsonPath": path, "nullValue": "NULL_VALUE"}
    else:
        yield {"jsonPath": path, {str: "stringValue", bool: "boolValue"}.get(type(value), "numberValue"): value}
