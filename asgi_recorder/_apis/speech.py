"""OpenAI's text to speech. Its reply is the audio itself, or events that hold it."""

from typing import Any

from asgi_recorder._apis import billed
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, first, uploaded
from asgi_recorder._apis.folding import values
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.unfold import Events, Folded, only
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.turns import Turn

_AUDIO_KEYS = ("audio", "audio_data")
"""OpenAI's, and Mistral's."""
_PIECE_CHARS = 32 * 1024
"""A multiple of 4, so that each piece is base64 by itself."""


class SpeechFold(Fold):
    type_prefixes = (b"speech.audio.",)

    @staticmethod
    def claims(event: Json) -> bool:
        return event.get("type") in ("speech.audio.delta", "speech.audio.done")

    def apply(self, event: Json) -> bool:
        if not self.claims(event):
            return False
        for key in _AUDIO_KEYS:
            if audio := as_label(event.get(key)):
                self.signals.has_token = True
                self.head.node(key, values.Media, force=True).add(audio)
        self.add_usage(event.get("usage"))
        self.signals.closed |= event["type"] == "speech.audio.done"
        return True

    def reply(self) -> Json:
        return self.with_usage(self.head.value() or {"audio": ""})


class Speech(Dialect):
    name = "speech"
    paths = (Path("/audio/speech", needs_shape=True),)
    operation = "generate_content"
    folds = (SpeechFold,)
    system_keys = ("instructions",)
    input_keys = ("instructions", "input")
    output_keys = _AUDIO_KEYS
    binary_key = "audio"
    usual_unit = billed.AUDIO_OUT.name
    keeps_to_its_paths = True
    is_conversational = False

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        """Any server's audio looks the same, so the request has to tell."""
        is_asked = type(request.get("input")) is str and ("model" in request or "voice" in request)
        return is_asked and (reply is None or super().has_shape(path, request, reply))

    def measures(self, request: Json, reply: Json) -> dict[str, float | None]:
        return {"characters": len(text) if type(text := request.get("input")) is str else None}

    def unfold(self, folded: Folded) -> Events | None:
        if not self.claims_reply(reply := folded.reply):
            return None
        deltas = [
            {"type": "speech.audio.delta", key: audio[start : start + _PIECE_CHARS]}
            for key, audio in only(reply, *_AUDIO_KEYS).items()
            for start in range(0, len(as_label(audio)), _PIECE_CHARS)
        ]
        done = [{"type": "speech.audio.done"} | only(reply, "usage")] if folded.is_whole else []
        return Events(deltas, done, has_done_marker=True)

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        turns = content.turn("system", request.get("instructions"), "instructions")
        return turns + content.turn("user", request.get("input"), "input")

    def claims_reply(self, reply: Json) -> bool:
        return type(first(reply, *_AUDIO_KEYS)) is str

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        return [Turn("assistant", [uploaded("audio", first(reply, *_AUDIO_KEYS))])]
