"""A stream of `InvokeModel` in a model's own shape: Llama's, Titan's, Mistral's, Cohere's or the older Claude's."""

from typing import Any

from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import objects
from asgi_recorder._apis.folding.objects import ObjectFold
from asgi_recorder._apis.folding.values import Fields

_TEXTS = ("generation", "outputText", "completion", "text")
_LISTS = ("outputs", "generations")


class InvokeFold(ObjectFold):
    texts = dict.fromkeys(_TEXTS, "text")
    forced = (INVOCATION_METRICS, "stop_reason", "completionReason", "finish_reason")

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        """The last event of every model has the metrics."""
        pieces = [event, *(piece for key in _LISTS for piece in objects(event.get(key)))]
        return INVOCATION_METRICS in event or any(type(piece.get(key)) is str for piece in pieces for key in _TEXTS)

    def add_member(self, fields: Fields, key: str, value: Any) -> None:
        if key in _LISTS and fields is self.head and len(objects(value)) == 1:
            self.add(fields.node(key, Fields, force=True), objects(value)[0])
        else:
            super().add_member(fields, key, value)

    def reply(self) -> dict[str, Any]:
        reply = super().reply()
        return reply | {key: [reply[key]] for key in _LISTS if type(reply.get(key)) is dict}
