"""A stream of Bedrock's Converse: blocks that start, grow and stop, then the stop reason, then the usage."""

import re
from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import Parts, as_index, as_label, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.values import Fields, Items, Media, Text
from asgi_recorder._common.jsonlib import loads_exact

_EVENTS = ("contentBlockDelta", "contentBlockStart", "contentBlockStop", "messageStart", "messageStop", "metadata")


class ConverseFold(Fold):
    """While it grows, a block is one flat object with its `kind`. `_nested` gives it the API's shape."""

    padding = re.compile(rb'\w*"\}\}')

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._blocks = Parts(budget)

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
                self.repeatable = self.repeatable if len(delta) == 1 and not event else None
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
        message = {"role": "assistant", "content": [_nested(block) for block in self._blocks.value()]}
        return self.with_usage(self.head.value() | {"output": {"message": message}})

    def _block(self, index: int, kind: str, is_new: bool = False) -> Fields | None:
        """Text and reasoning have no start event."""
        block = self._blocks.by_key.get(index)
        if is_new or block is None or block.entries.get("kind") != kind[:32]:
            self._blocks.by_key.pop(index, None)
            if block := self._blocks.open(index):
                block.set("kind", kind[:32], force=True)
        return block

    def _start_block(self, index: int, kind: str, start: Any) -> None:
        if type(start) is not dict:
            return
        if kind == "toolUse":
            self.signals.token("tool", "", 0, index, as_label(start.get("name")) or None)
        if block := self._block(index, kind, is_new=True):
            for key in sorted(start.keys() - {"kind"}):
                block.set(key, start[key])

    def _add_delta(self, index: int, kind: str, value: Any) -> None:
        if kind == "text":
            self._add_text(index, kind, "text", "text", value)
        elif kind == "citation":
            self._append(self._block(index, "text"), "citations", [value])
        elif type(value) is list:
            self._append(self._block(index, kind), "content", value)
        elif type(value) is dict:
            for key, item in value.items():
                if (kind, key) == ("toolUse", "input"):
                    self._add_text(index, kind, key, "tool", item)
                elif (kind, key) == ("reasoningContent", "text"):
                    self._add_text(index, kind, key, "reasoning", item)
                elif item and key != "kind":
                    self._add_other(self._block(index, kind), key, item)
            self.repeatable = self.repeatable if len(value) == 1 else None

    def _add_text(self, index: int, kind: str, key: str, live_kind: str, fragment: Any) -> None:
        if type(fragment) is str and fragment:
            self.signals.token(live_kind, fragment, 0, index)
            if (block := self._block(index, kind)) and (text := block.node(key, Text)):
                text.add(fragment)
                self.repeatable = key, text

    def _add_other(self, block: Fields | None, key: str, value: Any) -> None:
        self.signals.has_token = True
        if block is None:
            return
        if key in ("signature", "redactedContent") and type(value) is str:
            if text := block.node(key, Text):
                text.add(value)
        elif key == "source" and type(value) is dict and type(value.get("bytes")) is str:
            if (source := block.node(key, Fields)) and (media := source.node("bytes", Media)):
                media.add(value["bytes"])
        else:
            block.merge(key, value)

    def _append(self, block: Fields | None, key: str, values: list[Any]) -> None:
        if block and (items := block.node(key, Items)):
            for value in values:
                items.append(value)


def _nested(block: dict[str, Any]) -> dict[str, Any]:
    kind = block.pop("kind", "")
    if kind == "text":
        text = {"text": block.get("text", "")}
        return (
            {"citationsContent": {"content": [text], "citations": block["citations"]}} if "citations" in block else text
        )
    if kind == "reasoningContent" and "redactedContent" not in block:
        return {kind: {"reasoningText": {"text": ""} | block}}
    if kind == "toolUse" and type(written := block.setdefault("input", {})) is str:
        # Input that was cut off, or is not JSON, stays as text.
        try:
            block["input"] = loads_exact(written)
        except ValueError:
            block |= {"input": {}, "partial_json": written}
    return {kind: block}
