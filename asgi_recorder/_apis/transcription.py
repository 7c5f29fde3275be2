"""OpenAI's speech to text: transcriptions and translations."""

from typing import Any

from asgi_recorder._apis import billed
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, first, member, uploaded
from asgi_recorder._apis.folding.deltas import add_per_token, as_label, objects
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.unfold import Events, Folded, pieces, without
from asgi_recorder._apis.folding.values import Items, Text
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.responses.realtime.session import RealtimeSession
from asgi_recorder._apis.tokens import as_amount
from asgi_recorder._apis.turns import Part, Turn

_DELTAS = {"transcript.text.delta": "delta", "transcription.text.delta": "text"}
"""OpenAI's and Mistral's, each with the key of its text."""
_SEGMENTS = ("transcript.text.segment", "transcription.segment")
_ENDS = ("transcript.text.done", "transcription.done")
_SOURCES = ("file", "url", "file_url", "file_id")
_TEXT_FORMATS = ("text", "srt", "vtt")


class TranscriptionFold(Fold):
    type_prefixes = (b"transcript.", b"transcription.")

    @staticmethod
    def claims(event: Json) -> bool:
        return as_label(event.get("type")) in (*_DELTAS, *_SEGMENTS, *_ENDS, "transcription.language")

    def apply(self, event: Json) -> bool:
        if not self.claims(event):
            return False
        if (kind := event["type"]) in _DELTAS:
            self.add_text(self.head, "text", as_label(event.get(_DELTAS[kind])), "text")
            self.repeatable = self.repeatable and (_DELTAS[kind], self.repeatable[1])
            if event.get("logprobs"):
                add_per_token(self.head, "logprobs", event["logprobs"])
        elif kind in _SEGMENTS:
            self.signals.has_token = True
            self.head.node("segments", Items).add([event])
        elif kind in _ENDS:
            self._end(event)
        return True

    def reply(self) -> Json:
        return self.with_usage({"text": ""} | self.head.value())

    def _end(self, event: Json) -> None:
        """Its text stands, since the deltas may have been drafts."""
        if text := as_label(event.pop("text", None)):
            if not self.head.has("text"):
                self.signals.token("text", text)
            self.head.discard("text")
            self.head.node("text", Text, force=True).add(text)
        self.add_usage(event.get("usage"))
        for key, value in without(event, "type", "usage").items():
            if not self.head.has(key):
                self.head.merge(key, value, force=key == "model")
        self.signals.closed = True


class Transcription(Dialect):
    name = "transcription"
    paths = (
        Path("/audio/transcriptions", needs_shape=True),
        Path("/audio/translations", needs_shape=True),
        *RealtimeSession.paths,
    )
    operation = "generate_content"
    folds = (TranscriptionFold,)
    input_keys = ("prompt", "file")
    output_keys = ("text", "segments", "words")
    binary_key = "file"
    has_text_replies = True
    usual_unit = billed.AUDIO_IN.name
    keeps_to_its_paths = True
    is_conversational = False

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        """Azure names the model in the path."""
        is_asked = first(request, *_SOURCES) is not None and ("model" in request or "/deployments/" in path)
        if type(reply) is dict and not (is_asked and request.get("response_format") in _TEXT_FORMATS):
            return is_asked and self.claims_reply(reply)
        return is_asked

    def preview(self, request: Json) -> str:
        return super().preview({"prompt": request.get("prompt") or member(request.get("file"), "filename")})

    def measures(self, request: Json, reply: Json) -> dict[str, float | None]:
        seconds = first(reply.get("usage"), "seconds", "prompt_audio_seconds")
        return {"seconds": as_amount(reply.get("duration") if seconds is None else seconds)}

    def unfold(self, folded: Folded) -> Events | None:
        if type(text := folded.reply.get("text")) is not str or not self.claims_reply(folded.reply):
            return None
        events = [{"type": "transcript.text.delta", "delta": piece} for piece in pieces(text)]
        done = {"type": "transcript.text.done"} | without(folded.reply, "segments")
        return Events(events + objects(folded.reply.get("segments")), [done] * folded.is_whole, has_done_marker=True)

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        source = first(request, *_SOURCES)
        parts: list[Part] = [] if source is None else [uploaded("audio", source)]
        return content.turn("user", request.get("prompt") or None, "prompt") + [Turn("user", parts)] * bool(parts)

    def claims_reply(self, reply: Json) -> bool:
        return type(reply.get("text")) is str

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        spoken = [one for one in objects(reply.get("segments")) if one.get("speaker")]
        by_speaker = "\n".join(f"{as_label(one['speaker'])}: {as_label(one.get('text')).strip()}" for one in spoken)
        return content.turn("assistant", by_speaker or reply["text"], "transcript")
