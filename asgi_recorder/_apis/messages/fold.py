"""A stream of the Messages API: a message, then blocks that start, grow and stop, then the stop reason."""

import re
from typing import Any

from asgi_recorder._apis.folding.deltas import as_index, as_label, grow, objects, parse_input
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.values import Fields, Items

_EVENTS = frozenset(
    {"message", "message_start", "message_delta", "content_block_start", "content_block_delta", "message_stop"}
)
_TEXT_DELTAS = {
    # The delta's type: its field, the kind of live delta, and the block that it implies.
    "text_delta": ("text", "text", "text"),
    "thinking_delta": ("thinking", "reasoning", "thinking"),
    "input_json_delta": ("partial_json", "tool", "tool_use"),
}
_IMPLIED_BLOCKS = {"signature_delta": "thinking", "citations_delta": "text"}
_FORCED = frozenset({"id", "type", "role", "model", "stop_reason", "stop_sequence"})
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class MessagesFold(Fold):
    type_prefixes = (b"message_", b"content_block_")
    counters = re.compile(rb"\} *+\} *+$")
    _index = 0

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        kind = as_label(event.get("type"))
        return kind in _EVENTS and (kind != "message" or type(event.get("content")) is list)

    def apply(self, event: dict[str, Any]) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta" and type(event.get("delta")) is dict:
            self._add_delta(self._number(event), event["delta"])
        elif kind == "content_block_start" and type(event.get("content_block")) is dict:
            self._start_block(self._number(event), event["content_block"])
        elif kind == "content_block_stop":
            if event.get("incomplete") is True and (block := self.blocks.by_key.get(self._number(event))):
                block.set("incomplete", True)
        elif kind == "message_start" and type(event.get("message")) is dict:
            self.blocks.by_key.clear()
            self._merge(event["message"])
        elif kind == "message" and self.claims(event):
            self._merge(event)
        elif kind in ("message_delta", "message_stop"):
            del event["type"]
            for delta in objects(event.pop("delta", None)):
                self._merge(delta)
            self._merge(event)
            self.signals.closed |= kind == "message_stop"
        else:
            return False
        return True

    def reply(self) -> dict[str, Any]:
        reply = {"type": "message", "role": "assistant", **self.head.value()}
        reply["content"] = []
        for block in self.blocks.value():
            parse_input(block)
            if block.pop("incomplete", None):
                reply["incomplete_content"] = [_incomplete(block)]
            else:
                reply["content"].append(block)
        reply.setdefault("stop_reason", None)
        reply.setdefault("stop_sequence", None)
        return self.with_usage(reply)

    def _number(self, event: dict[str, Any]) -> int:
        index = as_index(event.get("index"))
        if index is not None:
            self._index = index
        return self._index

    def _merge(self, message: dict[str, Any]) -> None:
        for key, value in message.items():
            if key == "usage" and type(value) is dict:
                # All of the input may have come from the cache, but it cannot all be zero.
                self.add_usage(value, trust_zeros=any(value.get(name) for name in _INPUT_COUNTS))
            elif key == "content":
                for index, block in enumerate(objects(value)):
                    self._start_block(index, block)
            else:
                self.head.merge(key, value, force=key in _FORCED)

    def _start_block(self, index: int, start: dict[str, Any]) -> None:
        kind = as_label(start.get("type"))
        block = self.blocks.open(index)
        for key, value in start.items():
            if key in ("text", "thinking", "citations"):
                grow(block, key, value)
            else:
                block.set(key, value)
        if kind.endswith("tool_use"):
            self.signals.token("tool", "", 0, index, as_label(start.get("name")) or None)
        elif kind == "redacted_thinking":
            self.signals.has_token = True
        elif kind in ("text", "thinking") and (text := as_label(start.get(kind))):
            self.signals.token("text" if kind == "text" else "reasoning", text, 0, index)
        elif kind == "fallback" and type(start.get("to")) is dict:
            self.head.merge("model", start["to"].get("model"), force=True)

    def _block(self, index: int, kind: str) -> Fields:
        """The block that a delta is for. One is made where its start never came, or came for another kind."""
        block = self.blocks.by_key.get(index)
        if block is not None:
            found = block.entries.get("type")
            if found == kind or not kind or found not in ("text", "thinking", "tool_use"):
                return block
        block = self.blocks.open(index)
        block.set("type", kind or None)
        return block

    def _add_delta(self, index: int, delta: dict[str, Any]) -> None:
        kind = as_label(delta.pop("type", None))
        if not kind:
            kind = next((name for name, (key, _, _) in _TEXT_DELTAS.items() if key in delta), "")
        if kind in _TEXT_DELTAS:
            key, live_kind, implied = _TEXT_DELTAS[kind]
            fragment = as_label(delta.pop(key, None))
            if not fragment and not delta:
                return
            block = self._block(index, implied)
            if fragment:
                self.add_text(block, key, fragment, live_kind, 0, index)
        else:
            block = self._block(index, _IMPLIED_BLOCKS.get(kind, ""))
        for key, value in delta.items():
            if key == "citation":
                block.node("citations", Items).add([value])
            elif key == "signature" or kind == "compaction_delta":
                block.merge(key, value)
            else:
                grow(block, key, value)


def _incomplete(block: dict[str, Any]) -> dict[str, Any]:
    kind = as_label(block.get("type"))
    if kind.endswith("tool_use"):
        block["tool_use_id"] = block.pop("id", None)
    return block | {"type": f"incomplete_{kind}"}
