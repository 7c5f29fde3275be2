"""The request that each response of a Realtime session would have over HTTP.

The server keeps the history, so a request has the session's settings, the items since the last response, and that
response's id. It is made from the client's messages, so that playback makes the same one with no server.
"""

from typing import Any

import orjson

from asgi_recorder._apis.content import first, member
from asgi_recorder._apis.folding.deltas import as_object
from asgi_recorder._apis.next_request import Item, NextRequest, Request
from asgi_recorder._apis.session import id_of
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

PCM = "audio/pcm;rate=24000"

_NOT_SETTINGS = ("type", "object", "id", "model", "expires_at", "client_secret", "input", "conversation")
_MEDIA_TYPES = {
    "audio/pcmu": "audio/pcmu",
    "g711_ulaw": "audio/pcmu",
    "audio/pcma": "audio/pcma",
    "g711_alaw": "audio/pcma",
}
_MAX_AUDIO_SETTINGS_BYTES = 16 * 1024


class Conversation:
    def __init__(self, query: dict[str, str], keeps_media: bool) -> None:
        self.next = NextRequest(keeps_media)
        self.model = id_of(query.get("model") or query.get("deployment"))
        self.previous_id = ""
        self.transcriber = ""
        """The model that transcribes the input, if any does."""
        self.detects_voice = True
        self.input_type = self.output_type = PCM

    def update(self, message: Message) -> None:
        """With the `session` that it has."""
        session = as_object(message.value.get("session"))
        self.note(session)
        for key, value in session.items():
            data, old = message.written(value), self.next.settings.get(key)
            if key == "audio" and old and len(old) + len(data) < _MAX_AUDIO_SETTINGS_BYTES:
                data = message.written(_merged(jsonlib.loads_exact(old), value))
            if key not in _NOT_SETTINGS:
                self.next.set(id_of(key), data)

    def note(self, session: dict[str, Any]) -> None:
        """What is needed to read later events. The beta API has these settings at the top."""
        self.model = self.model or id_of(session.get("model"))
        given = session | as_object(member(session.get("audio"), "input"))
        if "transcription" in given or "input_audio_transcription" in given:
            self.transcriber = id_of(member(first(given, "transcription", "input_audio_transcription"), "model"))
        if "turn_detection" in given:
            self.detects_voice = bool(given["turn_detection"])
        self.input_type = _media_type(first(given, "format", "input_audio_format")) or self.input_type
        self.output_type = output_type(session) or self.output_type

    def add_item(self, message: Message) -> None:
        self.next.add(Item.of(message.written(message.value.get("item"))))

    def add_audio(self, message: Message) -> None:
        if type(audio := message.value.get("audio")) is str:
            self.next.speech.add(message.written(audio))

    def begin_speech(self, milliseconds: int) -> None:
        self.next.speech.begin_at(milliseconds * (48 if self.input_type == PCM else 8))

    def commit(self) -> "Spoken":
        """Makes an item of the audio since the last one."""
        part = {"type": "input_audio", "media_type": self.input_type, "audio": (audio := self.next.speech.take())}
        spoken = Spoken({"type": "message", "role": "user", "content": [part]}, len(audio) + 1024)
        self.next.add(spoken)
        return spoken

    def request(self, create: Message | None) -> Request:
        """For a `response.create`, or for a response that the server has begun by itself."""
        given = as_object(create and create.value.get("response"))
        own = {key: value for key, value in given.items() if key != "conversation" and value is not None}
        members = {key: orjson.Fragment(create.written(value)) for key, value in own.items()} if create else {}
        if self.previous_id and "input" not in own:
            members["previous_response_id"] = orjson.Fragment(jsonlib.dumps(self.previous_id))
        request = self.next.request("input", members, takes_items=not is_apart(given) and "input" not in own)
        request.members = {"model": self.model or None} | request.members
        request.items = [] if "input" in own else request.items
        return request


class Spoken(Item):
    """The user's audio, whose transcript comes later."""

    __slots__ = ()

    @property
    def part(self) -> dict[str, Any]:
        part: dict[str, Any] = self.value["content"][0]
        return part

    def transcription_request(self, model: str) -> bytes:
        audio = self.part["audio"]
        return jsonlib.dumps({"model": model or None, "file": f"data:{self.part['media_type']};base64,{audio}"})


def is_apart(params: dict[str, Any]) -> bool:
    """Whether a response is to stay out of the session's conversation."""
    return params.get("conversation") == "none"


def output_type(settings: dict[str, Any]) -> str:
    """Of the audio, by a session or a response. Empty if it does not say."""
    return _media_type(member(member(settings.get("audio"), "output"), "format") or settings.get("output_audio_format"))


def _media_type(format: Any) -> str:
    name = id_of(member(format, "type") or format)
    return name and _MEDIA_TYPES.get(name, PCM)


def _merged(old: Any, new: Any, depth: int = 2) -> Any:
    """An update of `audio.input` or `audio.output` changes only the members that it has."""
    if not (depth and type(old) is dict and type(new) is dict):
        return new
    return old | {key: _merged(old.get(key), value, depth - 1) for key, value in new.items()}
