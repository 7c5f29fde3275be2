"""An Interaction as events: its creation, each step's start, deltas and stop, and its completion."""

from collections.abc import Iterator

from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, only, pieces, without
from asgi_recorder._common.jsonlib import dumps

_AT_THE_START = ("id", "object", "model", "agent")


def unfold_interaction(folded: Folded, is_finished: bool) -> Events:
    reply = folded.reply
    head = without(reply, "steps")
    created = only(head, *_AT_THE_START) | {"status": "in_progress"} if is_finished else head
    events: list[Json] = [{"event_type": "interaction.created", "interaction": created}]
    for index, step in enumerate(objects(reply.get("steps"))):
        deltas = list(_deltas(step))
        events.append({"event_type": "step.start", "index": index, "step": _start(step) if deltas else step})
        events += ({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas)
        events.append({"event_type": "step.stop", "index": index})
    if not is_finished:
        return Events(events)
    return Events(events, [{"event_type": "interaction.completed", "interaction": head}], has_done_marker=True)


def _start(step: Json) -> Json:
    kind = step.get("type")
    if kind == "function_call":
        return without(step, "partial_json") | {"arguments": {}}
    if kind in ("model_output", "thought"):
        return {
            key: value for key, value in step.items() if key not in ("content", "summary", "signature") or not value
        }
    return step


def _deltas(step: Json) -> Iterator[Json]:
    kind = as_label(step.get("type"))
    if kind == "function_call":
        text = step.get("partial_json") or (step.get("arguments") and dumps(step["arguments"]).decode())
        yield from ({"type": "arguments_delta", "arguments": piece} for piece in pieces(text))
    elif kind == "thought":
        for part in objects(step.get("summary")):
            yield from ({"type": "thought_summary", "content": piece} for piece in _pieces_of(part))
        if step.get("signature"):
            yield {"type": "thought_signature", "signature": step["signature"]}
    elif kind == "model_output":
        for part in objects(step.get("content")):
            yield from _pieces_of(without(part, "annotations"))
            if part.get("annotations"):
                yield {"type": f"{as_label(part.get('type'))}_annotation_delta", "annotations": part["annotations"]}


def _pieces_of(part: Json) -> list[Json]:
    return [part | {"text": piece} for piece in pieces(part.get("text"))] or [part]
