"""A stream of Ollama's own API. Each line has the shape of a whole reply, and the last has the counts."""

import re
from typing import Any, ClassVar

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.folding.objects import Growth, ObjectFold
from asgi_recorder._apis.folding.values import Fields, Items
from asgi_recorder._common.jsonlib import dumps


class OllamaFold(ObjectFold):
    texts: ClassVar = {"content": "text", "response": "text", "thinking": "reasoning"}
    forced = ("model", "role", "done", "done_reason", "prompt_eval_count", "prompt_eval_cached_count", "eval_count")
    per_token = ("logprobs", "context")
    closing_key = "done"
    counters = re.compile(rb'"created_at": ?"([^"\\]*+)"')
    _calls = 0

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        has_content = type(event.get("message")) is dict or type(event.get("response")) is str
        return type(event.get("done")) is bool and type(event.get("model")) is str and (has_content or event["done"])

    def add_member(self, fields: Fields, key: str, value: Any) -> Growth:
        if key == "message" and type(value) is dict and fields is self.head:
            return self.add(fields.node(key, Fields, force=True) or Fields(Budget(0)), value)
        if key in ("tool_calls", "images") and type(value) is list and value:
            self._append(fields.node(key, Items), value, key == "tool_calls")
            return [None]
        return super().add_member(fields, key, value)

    def _append(self, items: Items | None, values: list[Any], are_calls: bool) -> None:
        for call in objects(values) if are_calls else ():
            function = call.get("function")
            arguments, name = dumps(member(function, "arguments") or {}).decode(), as_label(member(function, "name"))
            self.signals.token("tool", arguments, 0, self._calls, name or None)
            self._calls += 1
        for value in values:
            if items:
                items.append(value)
