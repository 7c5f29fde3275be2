"""A stream of the Responses API.

Its last event holds the whole reply, but a stream may be cut off before it, and some servers leave its `output`
empty. So the output is also built from the events on the way, and each whole item replaces what was built of it.
Whole values are loaded into the same tree as deltas, so the limit cuts both alike.
"""

import re
from typing import Any, NamedTuple

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import add_per_token, as_index, as_label, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.values import Fields, Items, Media, Parts, Text


class _Stream(NamedTuple):
    """Where a kind of text goes: into an item's field, or into a part in one of its lists."""

    kind: str
    item: str
    key: str
    parts: str = ""
    part: str = ""


STREAMS = {
    "output_text": _Stream("text", "message", "text", "content", "output_text"),
    "refusal": _Stream("refusal", "message", "refusal", "content", "refusal"),
    "reasoning_text": _Stream("reasoning", "reasoning", "text", "content", "reasoning_text"),
    "reasoning": _Stream("reasoning", "reasoning", "text", "content", "reasoning_text"),
    "reasoning_summary_text": _Stream("reasoning", "reasoning", "text", "summary", "summary_text"),
    "function_call_arguments": _Stream("tool", "function_call", "arguments"),
    "mcp_call_arguments": _Stream("tool", "mcp_call", "arguments"),
    "custom_tool_call_input": _Stream("tool", "custom_tool_call", "input"),
    "code_interpreter_call_code": _Stream("tool", "code_interpreter_call", "code"),
    "shell_call_command": _Stream("tool", "shell_call", "partial_command"),
    "apply_patch_call_operation_diff": _Stream("tool", "apply_patch_call", "partial_diff"),
    "audio.transcript": _Stream("text", "output_audio", "transcript"),
}
_DELTAS = {f"response.{name}.delta": stream for name, stream in STREAMS.items()}
_PART_EVENTS = {"content_part": "content", "reasoning_part": "content", "reasoning_summary_part": "summary"}
_CLOSING = frozenset({"completed", "incomplete", "failed", "cancelled", "done"})
_PROGRESS = frozenset({"in_progress", "searching", "generating", "interpreting", "compacting", "completed", "failed"})
_FORCED = frozenset({"id", "object", "created_at", "model", "status", "error", "incomplete_details"})
_TEXT_KEYS = frozenset({"text", "refusal", "arguments", "input", "code", "stdout", "stderr"})
_PARTIAL_KEYS = frozenset({"partial_command", "partial_diff", "partial_image_b64", "partial_image_index"})
_NOT_CONTENT = frozenset({"type", "item_id", "output_index", "sequence_number", "obfuscation"})


class ResponsesFold(Fold):
    content_keys = ("output", "response")
    type_prefixes = (b"response.",)
    counters = re.compile(rb', ?"(?:obfuscation": ?"\w*"|sequence_number": ?\d++)')

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._by_id: dict[int, Fields] = {}
        """By the hash of the id, so that an entry has a fixed size."""
        self._last_place: tuple[Any, ...] = ()
        """Of the latest reasoning or command: its item's index and its kind, then its list and its index there."""

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return as_label(event.get("type")).startswith("response.") or event.get("object") == "response"

    def apply(self, event: dict[str, Any]) -> bool:
        kind = as_label(event.get("type"))
        if stream := _DELTAS.get(kind):
            return self._add_delta(stream, event)
        if not kind.startswith("response."):
            if event.get("object") != "response":
                return False
            self._set_response(event, "")
            return True
        subject, _, step = kind.removeprefix("response.").rpartition(".")
        if not subject:
            self.signals.closed |= step in _CLOSING
            response = event.get("response")
            if step in ("failed", "error"):
                error = response.get("error") if type(response) is dict else None
                self.signals.fail({"type": kind, "error": error or event.get("error") or event.get("message")})
            if type(response) is dict:
                self._set_response(response, step)
            return type(response) is dict or step in _CLOSING
        return self._apply_to_item(subject, step, event)

    @staticmethod
    def empty_event(name: bytes) -> dict[str, Any] | None:
        return {"response": {}} if name in (b"response.completed", b"response.incomplete", b"response.failed") else None

    def reply(self) -> dict[str, Any]:
        return self.with_usage({"object": "response", **self.head.value(), "output": self.blocks.value()})

    def _set_response(self, response: dict[str, Any], step: str) -> None:
        output = objects(response.pop("output", None))
        if step in _CLOSING and step != "done" and not response.get("status"):
            response["status"] = step
        for key, value in response.items():
            if key == "usage" and value:
                self.add_usage(value)
            elif key in _FORCED or not value:
                self.head.merge(key, value, force=key in _FORCED)
            else:
                self.head.set(key, value)
        if response.get("error"):
            self.signals.fail({"error": response["error"]})
        final = step in _CLOSING or not step
        if output and (not self.blocks.parts or (final and not self.budget.is_short)):
            self.blocks.release()
            self._by_id.clear()
            for index, value in enumerate(output):
                self._load_item(self.blocks.open(index), value)
            self.signals.has_token |= final

    def _apply_to_item(self, subject: str, step: str, event: dict[str, Any]) -> bool:
        if subject == "output_item" and type(event.get("item")) is dict:
            self._set_item(event, event["item"], step)
        elif subject in _PART_EVENTS and type(event.get("part")) is dict:
            value, parts = event["part"], _PART_EVENTS[subject]
            reasoning = parts == "summary" or value.get("type") == "reasoning_text"
            part = _part(self._item(event, "reasoning" if reasoning else "message"), parts, event)
            if value.get("text") or value.get("refusal") or not (part.has("text") or part.has("refusal")):
                _load(part, value)
        elif subject in STREAMS and step in ("added", "done"):
            stream = STREAMS[subject]
            if whole := as_label(event.get(stream.key)):
                self.signals.has_token = True
                _load(self._target(stream, event), {stream.key: whole})
        elif subject == "output_text.annotation":
            if annotation := event.get("annotation"):
                self._target(STREAMS["output_text"], event).node("annotations", Items).add([annotation])
        elif subject == "shell_call_output_content":
            return self._add_shell_output(step, event)
        elif step == "partial_image":
            self.signals.has_token = True
            _load(self._item(event, subject), {key: value for key, value in event.items() if key not in _NOT_CONTENT})
        elif subject == "audio":
            if step == "delta":
                self.signals.has_token = True
                self._item(event, "output_audio").node("data", Media).add(as_label(event.get("delta")))
        elif step in _PROGRESS and "output_index" in event:
            self._item(event, subject).set("status", step)
        else:
            return False
        return True

    def _set_item(self, event: dict[str, Any], value: dict[str, Any], step: str) -> None:
        kind, id, index = as_label(value.get("type")), as_label(value.get("id")), as_index(event.get("output_index"))
        item = self._find(id, index, kind)
        if item and step == "added":
            # It is a new item, unless it has the place and the id of a known one.
            is_known = index is None or item is self.blocks.by_key.get(index)
            item = item if is_known and id and item.entries.get("id") == id else None
        self._load_item(item or self.blocks.open(index), value)
        if kind.endswith("_call") and (step == "added" or item is None):
            text = as_label(value.get("arguments"))
            self.signals.token("tool", text, 0, index or 0, as_label(value.get("name")) or kind)
        elif step == "done" and (value.get("content") or value.get("summary")):
            self.signals.has_token = True

    def _load_item(self, item: Fields, value: dict[str, Any]) -> None:
        had_id = item.has("id")
        _load(item, value)
        if (id := as_label(value.get("id"))) and item.has("id") and not had_id:
            self._by_id[hash(id)] = item

    def _find(self, id: str, index: int | None, kind: str) -> Fields | None:
        """By id, since an index may always be 0; else by index, since an id may be new in every event."""
        item = self.blocks.by_key.get(index)
        if item is None or item.entries.get("id") != id:
            item = self._by_id.get(hash(id)) or item
        if item is None and index is None and self.blocks.parts:
            item = self.blocks.parts[-1]
        if item is None or item.entries.get("type") == kind:
            return item
        # Servers stream reasoning under its message's index, but a message never belongs in another kind of item.
        return item if item.entries.get("id") == id and kind != "message" else None

    def _item(self, event: dict[str, Any], kind: str) -> Fields:
        id, index = as_label(event.get("item_id")), as_index(event.get("output_index"))
        item = self._find(id, index, kind)
        if item is None:
            item = self.blocks.open(index)
            implied = {"type": kind, "id": id} if id else {"type": kind}
            self._load_item(item, implied | {"role": "assistant"} if kind == "message" else implied)
        return item

    def _target(self, stream: _Stream, event: dict[str, Any]) -> Fields:
        item = self._item(event, stream.item)
        if not stream.parts:
            return item
        part = _part(item, stream.parts, event)
        if "type" not in part.entries:
            part.set("type", stream.part)
        return part

    def _add_delta(self, stream: _Stream, event: dict[str, Any]) -> bool:
        fragment = event.get("delta")
        if type(fragment) is not str:
            return False
        if not fragment:
            return True
        index = as_index(event.get("output_index")) or 0
        separated = self._separator(stream, index, event) + fragment
        self.signals.token(stream.kind, separated, 0, index)
        target = self._target(stream, event)
        text = target.node(stream.key, Text)
        text.add(fragment if stream.parts else separated)
        self.repeatable = "delta", text
        if logprobs := event.get("logprobs"):
            add_per_token(target, "logprobs", logprobs)
        return True

    def _separator(self, stream: _Stream, index: int, event: dict[str, Any]) -> str:
        """Live text has one index for a whole item, so its parts of reasoning, or its commands, need a break."""
        if stream.kind != "reasoning" and stream.item != "shell_call":
            return ""
        number = as_index(event.get(f"{stream.parts or 'command'}_index")) or 0
        last, self._last_place = self._last_place, (index, stream.kind, stream.parts, number)
        if last == self._last_place or last[:2] != self._last_place[:2]:
            return ""
        return "\n\n" if stream.parts else "\n"

    def _add_shell_output(self, step: str, event: dict[str, Any]) -> bool:
        """What a command printed. The model did not generate it, so it is no token."""
        values = event.get("delta" if step == "delta" else "output")
        if step not in ("delta", "done") or type(values) not in (dict, list):
            return False
        parts = self._item(event, "shell_call_output").node("output", Parts)
        index = as_index(event.get("command_index")) or 0
        for position, value in enumerate(objects(values)):
            part = parts.at((index, position) if position else index)
            if step == "done":
                _load(part, value)
            else:
                for key in ("stdout", "stderr"):
                    part.node(key, Text).add(as_label(value.get(key)))
        return True


def _part(item: Fields, key: str, event: dict[str, Any]) -> Fields:
    return item.node(key, Parts).at(as_index(event.get(f"{key}_index")) or 0)


def _load(fields: Fields, whole: dict[str, Any], nested: bool = False) -> None:
    """Puts whole values in place of what was built. What they leave out, or leave empty, stays."""
    if "type" in whole:
        for key in _PARTIAL_KEYS.intersection(fields.entries):
            fields.discard(key)
    lists = ("output",) if whole.get("type") == "shell_call_output" else ("content", "summary")
    images = ("partial_image_b64", "result") if whole.get("type") == "image_generation_call" else ("partial_image_b64",)
    for key, value in whole.items():
        is_text = type(value) is str
        if not value:
            fields.merge(key, value)
        elif is_text and key in _TEXT_KEYS:
            if not ((text := fields.node(key, Text)).data and fields.budget.is_short):
                text.release()
                text.add(value)
        elif is_text and key in images:
            media = fields.node(key, Media)
            media.release()
            media.add(value)
        elif key in lists and not nested and type(value) is list and objects(value) == value:
            if not ((parts := fields.node(key, Parts)).parts and fields.budget.is_short):
                parts.release()
                for index, part in enumerate(value):
                    _load(parts.open(index), part, nested=True)
        elif key == "logprobs":
            fields.discard(key)
            add_per_token(fields, key, value)
        else:
            # These may come after the text that used up the limit.
            fields.set(key, value, force=is_text and len(value) < 32 and key in ("type", "role", "status"))
