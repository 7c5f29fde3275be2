"""A stream of Ollama's own API. Each line has the shape of a whole reply, and the last has the counts."""

import re
from typing import Any

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import add_per_token, as_label, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.values import Fields, Items, Text
from asgi_recorder._common.jsonlib import dumps

_TEXTS = {"content": "text", "response": "text", "thinking": "reasoning"}
_FORCED = frozenset(
    {"model", "role", "done", "done_reason", "prompt_eval_count", "prompt_eval_cached_count", "eval_count"}
)


def is_reply(reply: dict[str, Any]) -> bool:
    has_content = type(reply.get("message")) is dict or type(reply.get("response")) is str
    return type(reply.get("done")) is bool and type(reply.get("model")) is str and (has_content or reply["done"])


class OllamaFold(Fold):
    counters = re.compile(rb'"created_at": ?"([^"\\]*+)"')

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._calls = 0
        self._changes: list[tuple[str, Text] | None] = []
        """What the latest event added: more of a text, or something else."""

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return is_reply(event)

    def apply(self, event: dict[str, Any]) -> bool:
        if type(event.get("done")) is not bool:
            return False
        self.signals.closed |= event["done"]
        self._changes.clear()
        self._add(self.head, event)
        self.repeatable = self._changes[0] if len(self._changes) == 1 else None
        return True

    def reply(self) -> dict[str, Any]:
        return self.head.value()

    def _add(self, fields: Fields, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            if key in _TEXTS and type(value) is str:
                if value:
                    self.signals.token(_TEXTS[key], value)
                if text := fields.node(key, Text, force=True):
                    text.add(value)
                    self._changes += [(key, text)] * bool(value)
            elif key == "message" and type(value) is dict and fields is self.head:
                self._add(fields.node(key, Fields, force=True) or Fields(Budget(0)), value)
            elif key in ("tool_calls", "images") and type(value) is list and value:
                self._changes.append(None)
                self._append(fields.node(key, Items), value, key == "tool_calls")
            elif key in ("logprobs", "context"):
                self._changes.append(None)
                add_per_token(fields, key, value)
            else:
                fields.merge(key, value, force=key in _FORCED)

    def _append(self, items: Items | None, values: list[Any], are_calls: bool) -> None:
        for call in objects(values) if are_calls else ():
            function = call.get("function")
            arguments, name = dumps(member(function, "arguments") or {}).decode(), as_label(member(function, "name"))
            self.signals.token("tool", arguments, 0, self._calls, name or None)
            self._calls += 1
        for value in values:
            if items:
                items.append(value)
