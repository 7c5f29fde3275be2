"""The server's side of a Live socket, for calls that are answered from a recording."""

import time
from collections.abc import Iterator
from typing import Any

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.gemini.live.conversation import Conversation
from asgi_recorder._apis.gemini.live.fold import INTERRUPTED, OWN_KEY
from asgi_recorder._apis.gemini.parts import field
from asgi_recorder._apis.session import (
    VOICE_SECONDS,
    Recording,
    Reply,
    SocketReplies,
    audio_pieces,
    error_in,
    events_in,
)
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

Event = dict[str, Any]


class LiveReplies(SocketReplies):
    def __init__(self, recording: Recording, query: dict[str, str]) -> None:
        super().__init__(recording, query)
        self._conversation = Conversation(keeps_media=True)
        self._goes_on = False
        """Whether the model said that it would begin another turn unasked."""

    def answer(self, message: bytes) -> list[bytes]:
        conversation, read = self._conversation, Message(message)
        is_asked = conversation.take(read)
        if "setup" in read.value:
            return [b'{"setupComplete":{}}']
        has_stopped = conversation.has_speech and field(field(read.value, "realtimeInput"), "audioStreamEnd")
        if not (is_asked or has_stopped):
            if conversation.has_speech and conversation.detects_voice:
                self.deadline = self.deadline or time.monotonic() + VOICE_SECONDS
            return []
        told: list[bytes] = []
        self.deadline, self._goes_on = None, True
        while self._goes_on and not self.is_over:
            self._goes_on = False
            told += self._tell(message, self._recording.reply_to(conversation.request().to_json())) or []
        return told

    def messages(self, asked: bytes, reply: Reply) -> list[bytes]:
        if reply.status >= 400:  # Live tells of an error only by closing
            self._close_with(as_label(member(error_in(reply), "message")))
            return []
        recorded = [jsonlib.loads_object(data, keeps_digits=True) for data in events_in(reply)]
        is_spoken = any(_audio_of(part) for event in recorded for part in _parts_of(event))
        events = [one for event in recorded if OWN_KEY not in event for one in _as_live(event, is_spoken)]
        for event in events:
            self._goes_on = field(field(event, "serverContent"), "interactionStatus") == "IN_PROGRESS"
            if calls := field(field(event, "toolCall"), "functionCalls"):
                self._conversation.note_tool_calls(calls)
        return list(map(jsonlib.dumps, events))


def _parts_of(event: Event) -> list[Event]:
    return [part for one in objects(event.get("candidates")) for part in objects(member(one.get("content"), "parts"))]


def _audio_of(part: Event) -> str:
    blob = part.get("inlineData")
    return as_label(member(blob, "data")) if as_label(member(blob, "mimeType")).startswith("audio/") else ""


def _as_content(part: Event, is_spoken: bool) -> list[Event]:
    if is_spoken and part.keys() == {"text"}:
        return [{"outputTranscription": part}]
    pieces = [{"inlineData": part["inlineData"] | {"data": data}} for data in audio_pieces(_audio_of(part))]
    return [{"modelTurn": {"role": "model", "parts": [piece]}} for piece in pieces or [part]]


def _as_live(event: Event, is_spoken: bool) -> Iterator[Event]:
    """A playback file has the messages as they came. Those of a record have been unfolded as `generateContent`'s."""
    if not (candidates := objects(event.get("candidates"))):
        yield event
        return
    parts, reason = _parts_of(event), candidates[0].get("finishReason")
    for part in (part for part in parts if "functionCall" not in part):
        yield from ({"serverContent": content} for content in _as_content(part, is_spoken))
    if calls := [part["functionCall"] for part in parts if "functionCall" in part]:
        yield {"toolCall": {"functionCalls": calls}}
    usage = as_object(event.get("usageMetadata"))
    if reason and (usage.get("promptTokenCount") or not calls):
        yield {"serverContent": {"interrupted" if reason == INTERRUPTED else "generationComplete": True}}
        yield {"serverContent": {"turnComplete": True}} | ({"usageMetadata": usage} if usage else {})
