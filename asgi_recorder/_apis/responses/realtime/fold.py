"""The events of one Realtime response, folded into the shape of a Response.

Its whole items have the transcript of their audio, but not the audio. So that is held apart, and put in at the end.
"""

from typing import Any

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import as_index, as_label, as_object, objects
from asgi_recorder._apis.folding.fold import Signals
from asgi_recorder._apis.folding.values import Fields, Media, Parts
from asgi_recorder._apis.responses.fold import STREAMS, ResponsesFold

RESPONSE_OBJECT = "realtime.response"

_TRANSCRIPT = STREAMS["output_text"]._replace(key="transcript", part="output_audio")
_BETA_EVENTS = {"text": "output_text", "audio": "output_audio", "audio_transcript": "output_audio_transcript"}
_OUTPUT_PARTS = {"text": "output_text", "audio": "output_audio"}


class RealtimeFold(ResponsesFold):
    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._audio = Parts(budget)
        """By the index of the item."""
        self._media_type = ""

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return as_label(member(event.get("response"), "object")) == RESPONSE_OBJECT

    def apply(self, event: dict[str, Any]) -> bool:
        if not (kind := as_label(event.get("type"))).startswith("response."):
            return False
        subject, _, step = kind.removeprefix("response.").rpartition(".")
        subject = _BETA_EVENTS.get(subject, subject)
        if subject == "output_audio":
            if step == "delta":
                self.signals.has_token = True
                self.signals.fragments += 1
                audio = self._audio.at(as_index(event.get("output_index")) or 0)
                audio.node("audio", Media).add(as_label(event.get("delta")))
            return True
        if subject == "output_audio_transcript":
            return step != "delta" or self._add_delta(_TRANSCRIPT, event)
        self._media_type = self._media_type or as_label(event.get("media_type"))[:64]
        response = as_object(event.get("response"))
        _as_response(response)
        for item in objects([event.get("item"), *objects(response.get("output"))]):
            item.pop("object", None)
            for part in objects(item.get("content")):
                _as_output(part)
        _as_output(as_object(event.get("part")))
        return super().apply(event | {"type": f"response.{subject}.{step}"} if subject else event)

    def reply(self) -> dict[str, Any]:
        reply = super().reply()
        items = dict(zip(map(id, self.blocks.parts), reply["output"], strict=True))
        for index, audio in self._audio.by_key.items():
            if (item := items.get(id(self.blocks.by_key.get(index)))) is None or item.get("type") != "message":
                reply["output"].append(item := {"type": "message", "role": "assistant"})
            self._put_audio(item, audio)
        return reply

    def _put_audio(self, item: dict[str, Any], audio: Fields) -> None:
        parts = objects(item.get("content"))
        if (part := next((part for part in parts if part.get("type") == "output_audio"), None)) is None:
            item["content"] = [*parts, part := {"type": "output_audio"}]
        part |= {"media_type": self._media_type, **audio.value()}


def _as_response(response: dict[str, Any]) -> None:
    if not response:
        return
    response["object"], details = "response", as_object(response.get("status_details"))
    if response.get("status") == "incomplete":
        response["incomplete_details"] = {"reason": details.get("reason")}
    if details.get("error"):
        response["error"] = details["error"]


def _as_output(part: dict[str, Any]) -> None:
    """Some events, and the beta API, name a part's type in short."""
    if name := _OUTPUT_PARTS.get(as_label(part.get("type"))):
        part["type"] = name
