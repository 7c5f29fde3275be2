"""A stream of Gemini's API. Each event has the shape of a whole reply, with only the new parts in it."""

import re
from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import add_per_token, as_index, as_label, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.values import Fields, Items, Parts, Table, Text
from asgi_recorder._common.jsonlib import dumps

REPLY_KEYS = ("candidates", "promptFeedback", "usageMetadata")

_FORCED = frozenset({"modelVersion", "responseId", "promptFeedback", "finishReason", "index"})
_TEXT_KEYS = frozenset({"text", "thought", "thoughtSignature"})
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,6})\]|\['([^']*)'\]|\["([^"]*)"\]""")
_MAX_STEPS = 32


def opened_reply(reply: dict[str, Any]) -> dict[str, Any]:
    """The API behind Gemini CLI's login wraps each reply and event in `response`."""
    inner = reply.get("response")
    return inner if type(inner) is dict and any(key in inner for key in REPLY_KEYS) else reply


class _Candidate:
    __slots__ = ("calls", "fields", "is_call_open", "parts", "role")

    def __init__(self, budget: Budget) -> None:
        self.fields, self.parts = Fields(budget), Parts(budget)
        self.role = ""
        self.calls = 0
        self.is_call_open = False

    def value(self) -> dict[str, Any]:
        content: dict[str, Any] = {"parts": [_join_arguments(part) for part in self.parts.value()]}
        content = (content if content["parts"] else {}) | ({"role": self.role} if self.role else {})
        return ({"content": content} if content else {}) | self.fields.value()


class GeminiFold(Fold):
    content_keys = ("candidates",)
    counters = re.compile(rb'okenCount": ?\d++')

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._candidates = Table[int, _Candidate](budget, 40, 900)
        self._envelope: Fields | None = None

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        event = opened_reply(event)
        return type(event.get("candidates")) is list or any(type(event.get(key)) is dict for key in REPLY_KEYS[1:])

    def apply(self, event: dict[str, Any]) -> bool:
        if not GeminiFold.claims(event):
            return False
        if (inner := opened_reply(event)) is not event:
            self._envelope = self._envelope or Fields(self.budget)
            for key in event.keys() - {"response"}:
                self._envelope.merge(key, event[key])
        for key, value in inner.items():
            if key == "usageMetadata":
                self.add_usage(value, trust_zeros=True)
            elif key == "candidates":
                for candidate in objects(value):
                    self._add_candidate(candidate)
            else:
                self.head.merge(key, value, force=key in _FORCED)
        return True

    def reply(self) -> dict[str, Any]:
        candidates = [self._candidates[index].value() for index in sorted(self._candidates)]
        reply = self.with_usage(({"candidates": candidates} if candidates else {}) | self.head.value(), "usageMetadata")
        return reply if self._envelope is None else {"response": reply, **self._envelope.value()}

    def _add_candidate(self, delta: dict[str, Any]) -> None:
        index = as_index(delta.get("index")) or 0
        candidate = self._candidates.get(index) or self._candidates.open(index, _Candidate, force=index == 0)
        for key, value in delta.items():
            if key == "content" and type(value) is dict:
                candidate.role = as_label(value.get("role"))[:32] or candidate.role
                for part in objects(value.get("parts")):
                    self._add_part(candidate, index, part)
            elif key == "logprobsResult":
                add_per_token(candidate.fields, key, value)
            elif key == "citationMetadata" and type(value) is dict:
                metadata = candidate.fields.node(key, Fields)
                for name, cited in value.items():
                    if type(cited) is list and cited:
                        metadata.node(name, Items).add(cited, may_repeat=True)
            else:
                candidate.fields.merge(key, value, force=key in _FORCED)

    def _add_part(self, candidate: _Candidate, choice: int, delta: dict[str, Any]) -> None:
        if type(delta.get("text")) is str and _TEXT_KEYS.issuperset(delta):
            self._add_text(candidate, choice, delta)
        elif type(call := delta.get("functionCall")) is dict:
            self._add_call(candidate, choice, delta, call)
        else:
            self.signals.has_token = True
            part = candidate.parts.open()
            for key, value in delta.items():
                part.set(key, value)

    def _add_text(self, candidate: _Candidate, choice: int, delta: dict[str, Any]) -> None:
        fragment, is_thought, signature = delta.pop("text"), bool(delta.get("thought")), delta.get("thoughtSignature")
        if not fragment and not signature:
            return
        part = candidate.parts.parts[-1] if candidate.parts.parts else None
        if not (
            part
            and type(part.entries.get("text")) is Text
            and bool(part.entries.get("thought")) == is_thought
            and not (signature and "thoughtSignature" in part.entries)
        ):
            part = candidate.parts.open()
        self.add_text(part, "text", fragment, "reasoning" if is_thought else "text", choice)
        for key, value in delta.items():
            part.merge(key, value, force=key == "thought")

    def _add_call(self, candidate: _Candidate, choice: int, delta: dict[str, Any], call: dict[str, Any]) -> None:
        """A call comes whole, unless the request asked Vertex to stream its arguments."""
        is_new = not candidate.is_call_open or bool(call.get("name"))
        candidate.calls += is_new
        candidate.is_call_open = call.pop("willContinue", None) is True
        pieces = objects(call.pop("partialArgs", None))
        written = dumps(call["args"]).decode() if "args" in call else ""
        written += "".join(as_label(piece.get("stringValue")) for piece in pieces)
        self.signals.token("tool", written, choice, candidate.calls - 1, as_label(call.get("name")) or None)
        part = candidate.parts.open("call") if is_new else candidate.parts.at("call")
        for key, value in delta.items():
            part.merge(key, value)
        if pieces:
            part.node("partialArgs", Items).add(pieces)


def _join_arguments(part: dict[str, Any]) -> dict[str, Any]:
    """Each piece that Vertex streams is a value, or more of a string, at a JSON path. One that leads nowhere stays."""
    if type(call := part.get("functionCall")) is not dict or type(part.get("partialArgs")) is not list:
        return part
    root: dict[str, Any] = {"args": call.get("args") or {}}
    strings: dict[str, list[str]] = {}
    values: dict[str, Any] = {}
    for piece in part.pop("partialArgs"):
        path = as_label(piece.get("jsonPath"))
        if type(text := piece.get("stringValue")) is str:
            values[path] = strings.setdefault(path, [])
            strings[path].append(text)
        elif piece.keys() & {"numberValue", "boolValue", "nullValue"}:
            values[path] = piece.get("numberValue", piece.get("boolValue"))
    values |= {path: "".join(texts) for path, texts in strings.items()}
    lost = [{"jsonPath": path, "value": value} for path, value in values.items() if not _put(root, path, value)]
    call |= root | ({"partialArgs": lost} if lost else {})
    return part


def _put(place: Any, path: str, value: Any) -> bool:
    steps = [int(found[2]) if found[2] else found[found.lastindex or 0] for found in _STEP.finditer(path)]
    if not 0 < len(steps) <= _MAX_STEPS:
        return False
    for step, following in zip(["args", *steps], [*steps, None], strict=True):
        new = value if following is None else [] if type(following) is int else {}
        if type(place) is dict and type(step) is str:
            place = place.setdefault(step, new)
        elif type(place) is list and type(step) is int and step <= len(place):
            place += [new] * (step == len(place))
            place = place[step]
        else:
            return False
    return place is value
