"""The request that each turn of a Live session would have over HTTP.

The server keeps the history, so a request has the session's setup and what the client has sent since the last turn.
"""

from collections import deque
from typing import Any

from asgi_recorder._apis.content import as_list
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.gemini.parts import field
from asgi_recorder._apis.next_request import Item, NextRequest, Request
from asgi_recorder._apis.session import id_of
from asgi_recorder._wire.long_strings import Message

PREVIOUS_ID = "previousResponseId"
"""Live gives its turns no ids, so this member of a request, and the `responseId` that it names, are the recorder's."""
TRANSCRIBED = "transcribed"
"""Marks the part of a request that has what the server heard, which the client did not send."""

_MAX_FRAMES = 4
_MAX_TOOL_CALLS = 256


class Conversation:
    def __init__(self, keeps_media: bool) -> None:
        self.next = NextRequest(keeps_media)
        self.model = ""
        self.detects_voice, self.transcribes = True, False
        self.has_results = False
        """Whether the next request brings the results of tools."""
        self._awaits_history = False
        self._audio_type = ""
        self._frames: deque[Item] = deque(maxlen=_MAX_FRAMES)
        """The latest of a video."""
        self._frame_count = 0
        self._unanswered: set[str] = set()
        """The ids of tool calls."""

    @property
    def size(self) -> int:
        return self.next.size + (sum(frame.size for frame in self._frames) if self._frames else 0)

    @property
    def has_speech(self) -> bool:
        """For the next request. A microphone stays open while a tool runs, and that audio is the next spoken turn's."""
        return bool(self.next.speech.length) and not self.has_results

    def shrink(self) -> None:
        self._frames.clear() if self._frames and not self.next.speech.size else self.next.shrink()

    def take(self, message: Message) -> bool:
        """Of the client. True if the model is now to answer."""
        event = message.value
        if realtime := field(event, "realtimeInput"):
            return self._take_realtime(message, as_object(realtime))
        if content := field(event, "clientContent"):
            for turn in as_list(field(content, "turns")):
                self.next.add(Item.of(message.written(turn)))
            is_complete, is_history = bool(field(content, "turnComplete")), self._awaits_history
            self._awaits_history &= not is_complete
            return is_complete and not is_history
        if results := objects(field(field(event, "toolResponse"), "functionResponses")):
            self._add_parts(message, [{"functionResponse": result} for result in results])
            self.has_results = True
            self.forget_tool_calls([result.get("id") for result in results])
            return not self._unanswered and any(result.get("scheduling") != "SILENT" for result in results)
        self._set_up(message, as_object(event.get("setup") or field(event, "contextUpdate")))
        return False

    def note_tool_calls(self, calls: Any) -> None:
        """The model goes on once it has all their results."""
        self._unanswered = {id for call in objects(calls)[:_MAX_TOOL_CALLS] if (id := id_of(call.get("id")))}

    def forget_tool_calls(self, ids: Any) -> None:
        self._unanswered.difference_update(map(id_of, as_list(ids)))

    def request(self, previous_id: str = "") -> Request:
        parts: list[Any] = [f"...[truncated {lost} items]"] if (lost := self._frame_count - len(self._frames)) else []
        parts += [frame.value for frame in self._frames]
        size = sum(frame.size for frame in self._frames) + 1024
        if self.has_speech:
            audio = self.next.speech.take()
            parts.append({"inlineData": {"mimeType": self._audio_type, "data": audio}})
            size += len(audio)
        if parts:
            self.next.add(Item({"role": "user", "parts": parts}, size))
        self._frames.clear()
        self._frame_count, self.has_results = 0, False
        request = self.next.request("contents", {PREVIOUS_ID: previous_id} if previous_id else {})
        request.members = {"model": self.model or None} | request.members
        return request

    def _set_up(self, message: Message, setup: dict[str, Any]) -> None:
        for key, value in setup.items():
            if key == "model":
                self.model = id_of(value)
            elif key != "contents":
                # An update wraps the list of tools in an object.
                self.next.set(id_of(key), message.written(field(value, "tools") or value if key == "tools" else value))
        if "model" in setup:
            detection = field(field(setup, "realtimeInputConfig"), "automaticActivityDetection")
            self.detects_voice = not field(detection, "disabled")
            self.transcribes = field(setup, "inputAudioTranscription") is not None
            self._awaits_history = bool(field(field(setup, "historyConfig"), "initialHistoryInClientContent"))

    def _take_realtime(self, message: Message, given: dict[str, Any]) -> bool:
        for blob in objects([given.get("audio"), given.get("video"), *as_list(field(given, "mediaChunks"))]):
            media_type = id_of(field(blob, "mimeType"))
            if not (blob is given.get("audio") or media_type.startswith("audio/")):
                self._frames.append(Item.of(message.written({"inlineData": blob})))
                self._frame_count += 1
            elif type(blob.get("data")) is str:
                self._audio_type = media_type if ";" in media_type else f"{media_type or 'audio/pcm'};rate=16000"
                self.next.speech.add(message.written(blob["data"]))
        if text := as_label(given.get("text")):
            self._add_parts(message, [{"text": text}])
        return (bool(text) and self.detects_voice) or field(given, "activityEnd") is not None

    def _add_parts(self, message: Message, parts: list[dict[str, Any]]) -> None:
        self.next.add(Item.of(message.written({"role": "user", "parts": parts})))
