"""The server's messages of one Live turn, folded into the shape of a reply of `generateContent`.

The transcript of the audio is the reply's text. The audio comes in many pieces between those of the text, so it is held
apart, and becomes one part at the end.
"""

from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.fold import Signals
from asgi_recorder._apis.folding.values import Media, Parts
from asgi_recorder._apis.gemini.fold import GeminiFold
from asgi_recorder._apis.gemini.parts import field

OWN_KEY = "liveTurn"
"""Of an event that the session adds. Its value has members of the reply that no message of the server has."""
INTERRUPTED = "INTERRUPTED"


class LiveFold(GeminiFold):
    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._streams = Parts(budget)
        """Audio or video, by media type."""
        self._is_interrupted = False

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return type(event.get(OWN_KEY)) is dict

    def apply(self, event: dict[str, Any]) -> bool:
        content, calls = as_object(field(event, "serverContent")), field(field(event, "toolCall"), "functionCalls")
        parts = [part for part in objects(field(field(content, "modelTurn"), "parts")) if not self._add_to_stream(part)]
        parts += [{"text": text} for text in [as_label(field(field(content, "outputTranscription"), "text"))] if text]
        parts += [{"functionCall": call} for call in objects(calls)]
        candidate: dict[str, Any] = {"content": {"role": "model", "parts": parts}}
        candidate |= {key: content[key] for key in ("groundingMetadata", "urlContextMetadata") if key in content}
        self._is_interrupted |= bool(content.get("interrupted"))
        is_complete = bool(field(content, "turnComplete"))
        if self._is_interrupted or is_complete or calls or field(content, "generationComplete"):
            reason = as_label(field(content, "turnCompleteReason"))[:64]
            usual = INTERRUPTED if self._is_interrupted else "STOP"
            candidate["finishReason"] = reason if reason and not reason.endswith("UNSPECIFIED") else usual
        self.signals.closed |= is_complete
        usage = event.get("usageMetadata")
        is_applied = super().apply({"candidates": [candidate], "usageMetadata": usage, **as_object(event.get(OWN_KEY))})
        self.repeatable = None
        return is_applied

    def reply(self) -> dict[str, Any]:
        reply = super().reply()
        if streams := [{"inlineData": stream} for stream in self._streams.value()]:
            reply["candidates"][0].setdefault("content", {}).setdefault("parts", []).extend(streams)
        return reply

    def _add_to_stream(self, part: dict[str, Any]) -> bool:
        blob = field(part, "inlineData")
        if not (media_type := as_label(field(blob, "mimeType"))[:64]).startswith(("audio/", "video/")):
            return False
        self.signals.has_token = True
        self.signals.fragments += 1
        stream = self._streams.at(media_type)
        stream.merge("mimeType", media_type)
        stream.node("data", Media).add(as_label(blob.get("data")))
        return True
