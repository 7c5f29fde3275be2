"""A stream of Ollama's own API. Each line has the shape of a whole reply, and the last has the counts."""

import re
from typing import Any, ClassVar

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.folding.objects import ObjectFold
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

    def add_member(self, fields: Fields, key: str, value: Any) -> None:
        if key == "message" and type(value) is dict and fields is self.head:
            self.add(fields.node(key, Fields, force=True), value)
        elif key in ("tool_calls", "images") and type(value) is list and value:
            fields.node(key, Items).add(value)
            for call in objects(value) if key == "tool_calls" else ():
                arguments, name = (member(call.get("function"), one) for one in ("arguments", "name"))
                self.signals.token("tool", dumps(arguments or {}).decode(), 0, self._calls, as_label(name) or None)
                self._calls += 1
        else:
            super().add_member(fields, key, value)
