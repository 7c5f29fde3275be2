"""A stream of Gemini's API. Each event has the shape of a whole reply, with only the new parts in it."""

import re
from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import Parts, add_per_token, as_index, as_label, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.values import Fields, Items, Table, Text
from asgi_recorder._apis.gemini.arguments import join_arguments
from asgi_recorder._common.jsonlib import dumps

REPLY_KEYS = ("candidates", "promptFeedback", "usageMetadata")

_FORCED = frozenset({"modelVersion", "responseId", "promptFeedback", "finishReason", "index"})
_TEXT_KEYS = frozenset({"text", "thought", "thoughtSignature"})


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
        content: dict[str, Any] = {"parts": [join_arguments(part) for part in self.parts.value()]}
        content = (content if content["parts"] else {}) | ({"role": self.role} if self.role else {})
        return ({"content": content} if content else {}) | self.fields.value()


class GeminiFold(Fold):
    content_keys = ("candidates",)
    counters = re.compile(rb'"usageMetadata"\D*+((?s:.*)\d)')

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._candidates = Table[int, _Candidate](budget, 40, 900)
        self._envelope: Fields | None = None

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        event = opened_reply(event)
        return type(event.get("candidates")) is list or any(type(event.get(key)) is dict for key in REPLY_KEYS[1:])

    def apply(self, event: dict[str, Any]) -> bool:
        if not self.claims(event):
            return False
        if (inner := opened_reply(event)) is not event:
            self._envelope = self._envelope or Fields(self.budget)
            for key in event.keys() - {"response"}:
                self._envelope.merge(key, event[key])
        for key, value in inner.items():
            if key == "usageMetadata":
                self.add_usage(value, trust_zeros=True)
            elif key == "candidates":
                for candidate in (candidates := objects(value)):
                    self._add_candidate(candidate, len(candidates) == 1)
            else:
                self.head.merge(key, value, force=key in _FORCED)
        return True

    def reply(self) -> dict[str, Any]:
        candidates = [self._candidates[index].value() for index in sorted(self._candidates)]
        reply = self.with_usage(({"candidates": candidates} if candidates else {}) | self.head.value(), "usageMetadata")
        return reply if self._envelope is None else {"response": reply, **self._envelope.value()}

    def _add_candidate(self, delta: dict[str, Any], is_alone: bool) -> None:
        index = as_index(delta.get("index")) or 0
        candidate = self._candidates.get(index) or self._candidates.open(index, _Candidate, force=index == 0)
        text, is_repeatable = None, is_alone
        for key, value in delta.items():
            if key == "content" and type(value) is dict:
                candidate.role = as_label(value.get("role"))[:32] or candidate.role
                for part in (parts := objects(value.get("parts"))):
                    text = self._add_part(candidate, index, part)
                is_repeatable &= len(parts) == 1
            elif key == "logprobsResult":
                add_per_token(candidate.fields, key, value)
                is_repeatable = False
            elif key == "citationMetadata" and type(value) is dict:
                _add_citations(candidate.fields.node(key, Fields), value)
                is_repeatable = False
            else:
                candidate.fields.merge(key, value, force=key in _FORCED)
        self.repeatable = ("text", text) if text and is_repeatable else None

    def _add_part(self, candidate: _Candidate, choice: int, delta: dict[str, Any]) -> Text | None:
        """Returns the text that it grew, if it did nothing else."""
        if type(delta.get("text")) is str and _TEXT_KEYS.issuperset(delta):
            return self._add_text(candidate, choice, delta)
        self.signals.has_token = True
        if type(call := delta.get("functionCall")) is dict:
            self._add_call(candidate, choice, delta, call)
        elif part := candidate.parts.open():
            for key, value in delta.items():
                part.set(key, value)
        return None

    def _add_text(self, candidate: _Candidate, choice: int, delta: dict[str, Any]) -> Text | None:
        fragment, is_thought, signature = delta["text"], bool(delta.get("thought")), delta.get("thoughtSignature")
        if fragment:
            self.signals.token("reasoning" if is_thought else "text", fragment, choice)
        elif not signature:
            return None
        part = candidate.parts.parts[-1] if candidate.parts.parts else None
        if not (
            part
            and type(part.entries.get("text")) is Text
            and bool(part.entries.get("thought")) == is_thought
            and not (signature and "thoughtSignature" in part.entries)
        ):
            part = candidate.parts.open()
        if part is None or (text := part.node("text", Text)) is None:
            return None
        text.add(fragment)
        for key in delta.keys() - {"text"}:
            part.merge(key, delta[key], force=key == "thought")
        return None if signature else text

    def _add_call(self, candidate: _Candidate, choice: int, delta: dict[str, Any], call: dict[str, Any]) -> None:
        """A call comes whole, unless the request asked Vertex to stream its arguments."""
        is_new = not candidate.is_call_open or bool(call.get("name"))
        candidate.calls += is_new
        candidate.is_call_open = call.pop("willContinue", None) is True
        pieces = objects(call.pop("partialArgs", None))
        written = dumps(call["args"]).decode() if "args" in call else ""
        written += "".join(as_label(piece.get("stringValue")) for piece in pieces)
        self.signals.token("tool", written, choice, candidate.calls - 1, as_label(call.get("name")) or None)
        part = candidate.parts.open("call") if is_new else candidate.parts.by_key.get("call")
        if part is None:
            candidate.parts.by_key.pop("call", None)
            return
        for key, value in delta.items():
            part.merge(key, value)
        if pieces and (held := part.node("partialArgs", Items)):
            for piece in pieces:
                held.append(piece)


def _add_citations(metadata: Fields | None, delta: dict[str, Any]) -> None:
    for key, value in delta.items():
        if metadata and type(value) is list and value and (items := metadata.node(key, Items)):
            items.add(value)
