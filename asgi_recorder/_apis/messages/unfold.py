"""A message as events: its start, each block's start, deltas and stop, and the stop reason."""

from collections.abc import Iterator
from typing import NamedTuple

from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, nulled, only, pieces, without
from asgi_recorder._common.jsonlib import dumps

_IN_DELTA = ("stop_reason", "stop_sequence", "stop_details", "container")
_BESIDE_DELTA = ("usage", "context_management")


class _Block(NamedTuple):
    start: Json
    deltas: list[Json]


def unfold_messages(folded: Folded) -> Events | None:
    reply = folded.reply
    if type(reply.get("content")) is not list:
        return None
    has_ended = folded.is_whole or bool(reply.get("stop_reason"))
    start = without(reply, INVOCATION_METRICS, *["incomplete_content"] * bool(reply.get("incomplete_content")))
    end = []
    if has_ended:
        start = nulled(without(start, "context_management"), *_IN_DELTA)
        if (usage := as_object(reply.get("usage"))).get("output_tokens"):
            start["usage"] = usage | {"output_tokens": 1}
        end.append({"type": "message_delta", "delta": only(reply, *_IN_DELTA)} | only(reply, *_BESIDE_DELTA))
    events = [{"type": "message_start", "message": start | {"content": []}}, *_blocks(reply, has_ended), *end]
    return Events(events, [{"type": "message_stop"} | only(reply, INVOCATION_METRICS)] if folded.is_whole else [])


def _blocks(reply: Json, has_ended: bool) -> Iterator[Json]:
    whole = objects(reply["content"])
    blocks = [*whole, *map(_as_begun, objects(reply.get("incomplete_content")))]
    for index, value in enumerate(blocks):
        # The API does not stop a block in the middle of a tool's input, unless it says `incomplete`.
        is_open = index == len(blocks) - 1 and (not has_ended or "partial_json" in value)
        block = _block(value, is_open)
        yield {"type": "content_block_start", "index": index, "content_block": block.start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in block.deltas)
        if index >= len(whole):
            yield {"type": "content_block_stop", "index": index, "incomplete": True}
        elif not is_open:
            yield {"type": "content_block_stop", "index": index}


def _block(block: Json, is_open: bool) -> _Block:
    kind = as_label(block.get("type"))
    if kind.endswith("tool_use"):
        given = block.get("input", {})
        text = block.get("partial_json", dumps(given).decode() if given or not is_open else "")
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(text)]
        return _Block(without(block, "partial_json") | {"input": {}}, deltas)
    if kind == "compaction":
        content = only(block, "content", "encrypted_content")
        return _Block(nulled(block, *content), [{"type": "compaction_delta"} | content])
    if kind not in ("text", "thinking"):
        return _Block(block, [])
    citations = [{"type": "citations_delta", "citation": one} for one in objects(block.get("citations"))]
    start: Json = block | {kind: ""} | ({"citations": []} if citations else {})
    texts = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block.get(kind))]
    if signature := block.get("signature"):
        return _Block(start | {"signature": ""}, [*texts, {"type": "signature_delta", "signature": signature}])
    return _Block(start, [*citations, *texts])


def _as_begun(incomplete: Json) -> Json:
    block = {"id" if key == "tool_use_id" else key: value for key, value in incomplete.items()}
    return block | {"type": as_label(block.get("type")).removeprefix("incomplete_")}
