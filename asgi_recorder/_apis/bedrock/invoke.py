"""A stream of `InvokeModel` in a model's own shape: Llama's, Titan's, Mistral's, Cohere's or the older Claude's."""

from typing import Any

from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import objects
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.values import Fields, Text

_TEXTS = ("generation", "outputText", "completion", "text")
_LISTS = ("outputs", "generations")
_FORCED = frozenset({INVOCATION_METRICS, "stop_reason", "completionReason", "finish_reason"})


class InvokeFold(Fold):
    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        """The last event of every model has the metrics."""
        pieces = [event, *(piece for key in _LISTS for piece in objects(event.get(key)))]
        return INVOCATION_METRICS in event or any(type(piece.get(key)) is str for piece in pieces for key in _TEXTS)

    def apply(self, event: dict[str, Any]) -> bool:
        if not self.claims(event):
            return False
        for key in _LISTS:
            if len(pieces := objects(event.get(key))) == 1 and (fields := self.head.node(key, Fields, force=True)):
                del event[key]
                self._add(fields, pieces[0])
        self._add(self.head, event)
        return True

    def reply(self) -> dict[str, Any]:
        reply = self.head.value()
        return reply | {key: [reply[key]] for key in _LISTS if type(reply.get(key)) is dict}

    def _add(self, fields: Fields, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            if key not in _TEXTS or type(value) is not str:
                fields.merge(key, value, force=key in _FORCED)
                continue
            if value:
                self.signals.token("text", value)
            if text := fields.node(key, Text, force=True):
                text.add(value)
