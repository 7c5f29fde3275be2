"""A stream of an Interaction: it is created, its steps start, grow and stop, and it is completed with its usage.

A stream that is resumed begins anywhere, so a delta opens its step where the start never came.
"""

import re
from typing import Any

from asgi_recorder._apis.folding.deltas import as_index, as_label, as_object, objects
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.values import Fields, Items, Media, Parts
from asgi_recorder._common.jsonlib import dumps, loads_exact

LISTS = {"content": "text", "summary": "reasoning"}
"""The members of a step that are lists of content, each with the kind of its live delta."""
MEDIA = ("image", "audio", "video", "document")

_IMPLIED_STEPS = {
    **dict.fromkeys(("text", "text_annotation_delta", "image_annotation_delta", *MEDIA), "model_output"),
    **dict.fromkeys(("thought_summary", "thought_signature"), "thought"),
    "arguments_delta": "function_call",
}
_FORCED = ("id", "status", "model", "agent", "object")


class InteractionsFold(Fold):
    counters = re.compile(rb'"event_id": ?"[^"\\]*+"')

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        kind = as_label(event.get("event_type"))
        if kind.startswith("step."):
            return "index" in event
        return kind.startswith("interaction.") and ("interaction" in event or "interaction_id" in event)

    def apply(self, event: dict[str, Any]) -> bool:
        kind, index = event.get("event_type"), as_index(event.get("index")) or 0
        if kind == "step.delta" and type(event.get("delta")) is dict:
            self._add_delta(index, event["delta"])
        elif kind == "step.start" and type(event.get("step")) is dict:
            self._start(index, event["step"])
        elif kind == "step.stop":
            self.add_usage(event.get("usage"))
        elif kind == "interaction.status_update":
            said = {key: event[key] for key in ("status", "continuation_token", "usage") if key in event}
            self._merge({"id": event.get("interaction_id")} | said)
        elif kind in ("interaction.created", "interaction.completed") and type(event.get("interaction")) is dict:
            if kind == "interaction.completed":
                self.head.discard("continuation_token")  # an earlier one was only a place to resume from
                self.signals.closed = True
            self._merge(event["interaction"])
        else:
            return False
        return True

    def reply(self) -> dict[str, Any]:
        steps = list(map(_with_arguments_parsed, self.blocks.value()))
        return self.with_usage(
            {"object": "interaction", "status": "in_progress"} | self.head.value() | {"steps": steps}
        )

    def _merge(self, interaction: dict[str, Any]) -> None:
        for key, value in interaction.items():
            if key == "usage":
                self.add_usage(value)
            elif key != "steps":
                self.head.merge(key, value, force=key in _FORCED)
            elif not self.blocks.parts:
                for index, step in enumerate(objects(value)):
                    self._start(index, step)

    def _start(self, index: int, start: dict[str, Any]) -> None:
        step = self.blocks.open(index)
        for key, value in start.items():
            if key in LISTS and objects(value):
                for part in objects(value):
                    self._add_part(step.node(key, Parts).open(), part, LISTS[key], index)
            else:
                step.set(key, value)
        if (kind := as_label(start.get("type"))).endswith("_call"):
            arguments = dumps(start["arguments"]).decode() if start.get("arguments") else ""
            self.signals.token("tool", arguments, 0, index, as_label(start.get("name")) or kind.removesuffix("_call"))

    def _add_delta(self, index: int, delta: dict[str, Any]) -> None:
        kind = as_label(delta.get("type"))
        step = self.blocks.at(index)
        if "type" not in step.entries:
            step.set("type", _IMPLIED_STEPS.get(kind, kind))
        if kind == "text" or kind in MEDIA:
            self._add_part(_part_for(step.node("content", Parts), delta), delta, "text", index)
        elif kind == "thought_summary":
            content = as_object(delta.get("content"))
            self._add_part(_part_for(step.node("summary", Parts), content), content, "reasoning", index)
        elif kind.endswith("_annotation_delta"):
            parts = step.node("content", Parts)
            if annotations := objects(delta.get("annotations")):
                (parts.parts[-1] if parts.parts else parts.open()).node("annotations", Items).add(annotations)
        elif kind == "arguments_delta":
            if fragment := as_label(delta.get("arguments")):
                self.add_text(step, "arguments", fragment, "tool", 0, index)
        else:
            for key in [key for key in delta if key != "type"]:
                step.merge(key, delta[key])

    def _add_part(self, part: Fields, delta: dict[str, Any], live_kind: str, index: int) -> None:
        for key, value in delta.items():
            if key == "text" and type(value) is str:
                self.add_text(part, key, value, live_kind, 0, index)
            elif key == "data" and type(value) is str:
                self.signals.has_token = True
                part.node(key, Media).add(value)
            elif key == "annotations" and objects(value):
                part.node(key, Items).add(objects(value))
            else:
                part.merge(key, value)


def _part_for(parts: Parts, delta: dict[str, Any]) -> Fields:
    """Text and audio go on in the part before them. Any other content comes whole."""
    kind, last = delta.get("type"), parts.by_key.get(None)
    goes_on = last is not None and kind in ("text", "audio") and last.entries.get("type") == kind
    return last if last is not None and goes_on else parts.open()


def _with_arguments_parsed(step: dict[str, Any]) -> dict[str, Any]:
    """Those that were cut off, or are not JSON, stay as text under `partial_json`."""
    if type(text := step.get("arguments")) is not str:
        return step
    try:
        return step | {"arguments": loads_exact(text)}
    except ValueError:
        return step | {"arguments": {}, "partial_json": text}
