"""A Response as events: each item is added empty, grows by deltas and is done, and the last event holds them all."""

from collections.abc import Iterator
from typing import Any

from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, nulled, only, pieces, pieces_with
from asgi_recorder._apis.responses.fold import STREAMS

_ENDED = ("completed", "incomplete", "failed", "cancelled")
_PART_STREAMS = {stream.part: name for name, stream in reversed(STREAMS.items()) if stream.part}
_ITEM_STREAMS = {stream.item: name for name, stream in STREAMS.items() if not stream.part}
_PART_EVENTS = {"summary": "reasoning_summary_part", "content": "content_part"}
_STEPS = {
    "web_search_call": ("in_progress", "searching"),
    "file_search_call": ("in_progress", "searching"),
    "code_interpreter_call": ("in_progress", "interpreting"),
    "image_generation_call": ("in_progress", "generating"),
    "mcp_call": ("in_progress",),
    "mcp_list_tools": ("in_progress",),
}
"""What the tools that the provider runs report before their outcome."""


def unfold_responses(folded: Folded) -> Events | None:
    reply = folded.reply
    if reply.get("object") != "response":
        return None
    # Only a closing event gives one of these statuses.
    status = reply.get("status") or ("completed" if folded.is_whole else None)
    start: Json = reply | {"output": []}
    if has_ended := status in _ENDED:
        start = nulled(start, "usage", "error", "incomplete_details", "completed_at") | {"status": "in_progress"}
    events = [_event("created", response=start), _event("in_progress", response=start)]
    items = objects(reply.get("output"))
    for index, item in enumerate(items):
        is_done = item["status"] in _ENDED if item.get("status") else index < len(items) - 1
        events += _item(item, index, is_done or status in ("completed", "incomplete"))
    closing = [_event(str(status), response=reply)] if has_ended else []
    numbered = [event | {"sequence_number": number} for number, event in enumerate(events + closing)]
    return Events(numbered[: len(events)], numbered[len(events) :])


def _event(name: str, /, **fields: Any) -> Json:
    return {"type": f"response.{name}", **fields}


def _item(item: Json, index: int, is_done: bool) -> Iterator[Json]:
    kind, place = as_label(item.get("type")), {"item_id": item.get("id", ""), "output_index": index}
    lists = [key for key in _PART_EVENTS if kind in ("message", "reasoning") and type(item.get(key)) is list]
    added: Json = item | {key: [] for key in lists}
    if is_done and item.get("status"):
        added["status"] = "in_progress"
    written: list[Json] = []
    if (name := _ITEM_STREAMS.get(kind)) and type(item.get(key := STREAMS[name].key)) is str:
        added[key] = ""
        written += _text(name, item[key], place, is_done, only(item, key, *["name"] * (kind == "function_call")))
    elif kind == "shell_call" and type(commands := as_object(item.get("action")).get("commands")) is list and is_done:
        added["action"] = item["action"] | {"commands": []}
        for number, command in enumerate(commands):
            at = {"output_index": index, "command_index": number}
            written.append(_event("shell_call_command.added", **at, command=""))
            written += _text("shell_call_command", command, at, is_done, {"command": command})
    elif name and is_done and (diff := as_object(item.get("operation")).get("diff")):
        added["operation"] = item["operation"] | {"diff": ""}
        written += _text(name, diff, place, is_done, {"diff": diff})
    yield _event("output_item.added", output_index=index, item=added)
    steps = [_event(f"{kind}.{step}", **place) for step in _STEPS.get(kind, ()) if is_done]
    yield from [*steps[:1], *written, *steps[1:]]
    for key in lists:
        parts = objects(item[key])
        for number, part in enumerate(parts):
            is_whole = is_done or number < len(parts) - 1
            yield from _part(part, kind, _PART_EVENTS[key], place | {f"{key}_index": number}, is_whole)
    if steps:
        has_failed = kind.startswith("mcp_") and item.get("error")
        yield _event(f"{kind}.{'failed' if has_failed else 'completed'}", **place)
    if is_done:
        yield _event("output_item.done", output_index=index, item=item)


def _part(part: Json, item_kind: str, subject: str, place: Json, is_done: bool) -> Iterator[Json]:
    name = _PART_STREAMS.get(as_label(part.get("type")), "")
    stream = STREAMS.get(name)
    if stream is None or stream.item != item_kind or f"{stream.parts}_index" not in place:
        yield _event(f"{subject}.added", **place, part=part)
    else:
        text, annotations, logprobs = part.get(stream.key), objects(part.get("annotations")), part.get("logprobs")
        emptied: Json = {key: [] for key in ("annotations", "logprobs") if part.get(key)}
        yield _event(f"{subject}.added", **place, part=part | emptied | {stream.key: ""})
        if name == "output_text":
            for piece in pieces_with(text, logprobs):
                yield _event("output_text.delta", **place, delta=piece.text, logprobs=piece.logprobs)
            for number, annotation in enumerate(annotations):
                yield _event("output_text.annotation.added", **place, annotation_index=number, annotation=annotation)
            if is_done:
                yield _event("output_text.done", **place, text=text, logprobs=logprobs or [])
        else:
            yield from _text(name, text, place, is_done, {stream.key: text})
    if is_done:
        yield _event(f"{subject}.done", **place, part=part)


def _text(name: str, text: Any, place: Json, is_done: bool, whole: Json) -> Iterator[Json]:
    yield from (_event(f"{name}.delta", **place, delta=piece) for piece in pieces(text))
    if is_done:
        yield _event(f"{name}.done", **place, **whole)
