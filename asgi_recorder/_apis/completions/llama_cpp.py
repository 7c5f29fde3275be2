"""llama.cpp's own completions, which it serves at `/completions` without the `/v1`."""

from typing import Any

from asgi_recorder._apis.folding.deltas import add_per_token
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.values import Text

_PER_TOKEN = frozenset({"tokens", "completion_probabilities"})
_FORCED = frozenset({"model", "stop", "stop_type", "tokens_evaluated", "tokens_predicted", "timings"})


class LlamaCppFold(Fold):
    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return type(event.get("content")) is str and type(event.get("stop")) is bool

    def apply(self, event: dict[str, Any]) -> bool:
        if not self.claims(event):
            return False
        self.signals.closed |= event["stop"]
        if fragment := event.pop("content"):
            self.signals.token("text", fragment)
        if text := self.head.node("content", Text, force=True):
            text.add(fragment)
        for key, value in event.items():
            if key in _PER_TOKEN:
                add_per_token(self.head, key, value)
            else:
                self.head.merge(key, value, force=key in _FORCED)
        return True

    def reply(self) -> dict[str, Any]:
        return self.head.value()
