"""A reply of Converse, or of InvokeModel in a model's own shape, as events."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from asgi_recorder._apis.bedrock.fold import LISTS, TEXTS, InvokeFold
from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, nulled, only, pieces, without
from asgi_recorder._common.jsonlib import dumps

_IN_STOP = ("stopReason", "additionalModelResponseFields")
_REASONS = ("stop_reason", "stop", "completionReason", "finish_reason")
_COHERE_GOES_ON = {"is_finished": False, "event_type": "text-generation"}


class _Block(NamedTuple):
    start: Json | None
    """Text and reasoning have none."""
    deltas: list[Json]


def unfold_converse(folded: Folded) -> Events:
    reply = folded.reply
    message = reply["output"]["message"]
    has_ended = folded.is_whole or "stopReason" in reply
    events: list[Json] = [{"messageStart": {"role": message.get("role", "assistant")}}]
    blocks = [member for block in objects(message["content"]) for member in block.items()]
    for index, (kind, value) in enumerate(blocks):
        is_open = index == len(blocks) - 1 and not has_ended
        block, place = _block(kind, value, is_open), {"contentBlockIndex": index}
        events += [{"contentBlockStart": place | {"start": block.start}}] if block.start else []
        events += [{"contentBlockDelta": place | {"delta": delta}} for delta in block.deltas]
        events += [] if is_open else [{"contentBlockStop": place}]
    events += [{"messageStop": only(reply, *_IN_STOP)}] if has_ended else []
    if metadata := without(reply, "output", INVOCATION_METRICS, *_IN_STOP):
        events.append({"metadata": metadata})
    events[-1] |= only(reply, INVOCATION_METRICS)
    return Events(events)


def _block(kind: str, value: Any, is_open: bool) -> _Block:
    fields = as_object(value)
    if kind == "text":
        return _Block(None, [{"text": piece} for piece in pieces(value) or [""]])
    if kind == "citationsContent":
        texts = [{"text": piece} for part in objects(fields.get("content")) for piece in pieces(part.get("text"))]
        return _Block(None, [*({"citation": one} for one in objects(fields.get("citations"))), *texts])
    if kind == "reasoningContent":
        fields = as_object(fields.get("reasoningText")) | without(fields, "reasoningText")
        texts = [{"text": piece} for piece in pieces(fields.get("text"))]
        return _Block(None, [{kind: delta} for delta in (*texts, *_each(without(fields, "text")))])
    if kind == "toolUse":
        given = fields.get("input", {})
        text = fields.get("partial_json", dumps(given).decode() if given or not is_open else "")
        return _Block(
            {kind: without(fields, "input", "partial_json")}, [{kind: {"input": one}} for one in pieces(text)]
        )
    deltas = [{kind: fields["content"]}] if "content" in fields else []
    deltas += [{kind: delta} for delta in _each(only(fields, "source", "error"))]
    return _Block({kind: without(fields, "content", "source", "error")}, deltas)


def _each(fields: Json) -> Iterator[Json]:
    """A delta is a union, which has one member."""
    return ({key: value} for key, value in fields.items())


def unfold_invoke(reply: Json) -> Events | None:
    """All the text in one event, and how it ended in the next."""
    if not InvokeFold.claims(reply):
        return None
    first = without(_before_the_end(reply), INVOCATION_METRICS, "response")
    return Events([reply] if first == reply else [first, _without_text(reply)])


def _before_the_end(event: Json) -> Json:
    lists = {key: list(map(_before_the_end, objects(event[key]))) for key in only(event, *LISTS)}
    return nulled(event, *_REASONS) | only(_COHERE_GOES_ON, *event) | lists


def _without_text(event: Json) -> Json:
    lists = {key: list(map(_without_text, objects(event[key]))) for key in only(event, *LISTS)}
    return event | dict.fromkeys(only(event, *TEXTS), "") | lists
