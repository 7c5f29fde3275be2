"""Bedrock's streams. Converse has blocks that start, grow and stop, then the stop reason, then the usage."""

import re
from typing import Any

from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import as_index, as_label, objects, parse_input
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.objects import ObjectFold
from asgi_recorder._apis.folding.values import Fields, Items, Media, Text

_EVENTS = ("contentBlockDelta", "contentBlockStart", "contentBlockStop", "messageStart", "messageStop", "metadata")
_BLOCK_TEXTS = {("text", "text"): "text", ("toolUse", "input"): "tool", ("reasoningContent", "text"): "reasoning"}
TEXTS = ("generation", "outputText", "completion", "text")
LISTS = ("outputs", "generations")


class ConverseFold(Fold):
    """While it grows, a block is one flat object with its `kind`. `_nested` gives it the API's shape."""

    counters = re.compile(rb'"p":"\w*"\}\}$')

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return any(type(event.get(name)) is dict for name in _EVENTS[:-1])

    def apply(self, event: dict[str, Any]) -> bool:
        name = next((name for name in _EVENTS if type(event.get(name)) is dict), None)
        if name is None:
            return False
        payload = event.pop(name)
        index = as_index(payload.get("contentBlockIndex")) or 0
        if name == "contentBlockDelta":
            for delta in objects(payload.get("delta")):
                for kind, value in delta.items():
                    self._add_delta(index, kind, value)
        elif name == "contentBlockStart":
            for start in objects(payload.get("start")):
                for kind, value in start.items():
                    self._start_block(index, kind, value)
        elif name in ("messageStop", "metadata"):
            self.signals.closed |= name == "messageStop"
            self.add_usage(payload.pop("usage", None), trust_zeros=True)
            event |= payload
        for key, value in event.items():
            if key != "p":
                self.head.merge(key, value, force=key == "stopReason")
        return True

    def reply(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": [_nested(block) for block in self.blocks.value()]}
        return self.with_usage(self.head.value() | {"output": {"message": message}})

    def _block(self, index: int, kind: str, is_new: bool = False) -> Fields:
        """Text and reasoning have no start event."""
        block = self.blocks.by_key.get(index)
        if is_new or block is None or block.entries.get("kind") != kind[:32]:
            block = self.blocks.open(index)
            block.set("kind", kind[:32], force=True)
        return block

    def _start_block(self, index: int, kind: str, start: Any) -> None:
        if type(start) is not dict:
            return
        if kind == "toolUse":
            self.signals.token("tool", "", 0, index, as_label(start.get("name")) or None)
        block = self._block(index, kind, is_new=True)
        for key in sorted(start.keys() - {"kind"}):
            block.set(key, start[key])

    def _add_delta(self, index: int, kind: str, value: Any) -> None:
        if kind == "citation":
            self._block(index, "text").node("citations", Items).add([value])
        elif kind == "text":
            self._add_member(index, kind, "text", value)
        elif type(value) is list:
            self._block(index, kind).node("content", Items).add(value)
        elif type(value) is dict:
            for key, item in value.items():
                self._add_member(index, kind, key, item)

    def _add_member(self, index: int, kind: str, key: str, value: Any) -> None:
        live_kind = _BLOCK_TEXTS.get((kind, key))
        if not value or key == "kind" or (live_kind and type(value) is not str):
            return
        self.signals.has_token = True
        block = self._block(index, kind)
        if live_kind:
            self.add_text(block, key, value, live_kind, 0, index)
        elif key in ("signature", "redactedContent") and type(value) is str:
            block.node(key, Text).add(value)
        elif key == "source" and type(value) is dict and type(value.get("bytes")) is str:
            block.node(key, Fields).node("bytes", Media).add(value["bytes"])
        else:
            block.merge(key, value)


class InvokeFold(ObjectFold):
    """`InvokeModel` in a model's own shape: Llama's, Titan's, Mistral's, Cohere's or the older Claude's."""

    texts = dict.fromkeys(TEXTS, "text")
    forced = (INVOCATION_METRICS, "stop_reason", "completionReason", "finish_reason")

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        """The last event of every model has the metrics."""
        pieces = [event, *(piece for key in LISTS for piece in objects(event.get(key)))]
        return INVOCATION_METRICS in event or any(type(piece.get(key)) is str for piece in pieces for key in TEXTS)

    def add_member(self, fields: Fields, key: str, value: Any) -> None:
        if key in LISTS and fields is self.head and len(objects(value)) == 1:
            self.add(fields.node(key, Fields, force=True), objects(value)[0])
        else:
            super().add_member(fields, key, value)

    def reply(self) -> dict[str, Any]:
        reply = super().reply()
        return reply | {key: [reply[key]] for key in LISTS if type(reply.get(key)) is dict}


def _nested(block: dict[str, Any]) -> dict[str, Any]:
    kind = block.pop("kind", "")
    if kind == "text":
        text = {"text": block.get("text", "")}
        return (
            {"citationsContent": {"content": [text], "citations": block["citations"]}} if "citations" in block else text
        )
    if kind == "reasoningContent" and "redactedContent" not in block:
        return {kind: {"reasoningText": {"text": ""} | block}}
    if kind == "toolUse" and type(block.setdefault("input", {})) is str:
        block["partial_json"], block["input"] = block["input"], {}
        parse_input(block)
    return {kind: block}
