"""The server's side of a Realtime socket, for calls that are answered from a recording.

A recording has only calls, so the events that confirm a client's settings and items are made up here.
"""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.unfold import pieces, without
from asgi_recorder._apis.responses.realtime.conversation import Conversation, is_apart
from asgi_recorder._apis.responses.realtime.fold import RESPONSE_OBJECT
from asgi_recorder._apis.session import (
    VOICE_SECONDS,
    Recording,
    Reply,
    SocketReplies,
    audio_pieces,
    error_in,
    events_in,
    id_of,
)
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

TRANSCRIPTION = "conversation.item.input_audio_transcription."

Event = dict[str, Any]

_CONFIRMATIONS = {
    "input_audio_buffer.clear": "input_audio_buffer.cleared",
    "conversation.item.truncate": "conversation.item.truncated",
    "conversation.item.delete": "conversation.item.deleted",
}
_TOO_LATE = ("response.cancel", "output_audio_buffer.clear")
"""All of a reply is sent at once."""
_UNFOLDED_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class RealtimeReplies(SocketReplies):
    def __init__(self, recording: Recording, query: dict[str, str]) -> None:
        super().__init__(recording, query)
        self._conversation, self._numbers = Conversation(query, keeps_media=True), itertools.count(1)
        self._is_beta = "api-version" in query

    def greeting(self) -> list[bytes]:
        return self._written({"type": "session.created", "session": self._session()})

    def answer(self, message: bytes) -> list[bytes]:
        kind, conversation = as_label((read := Message(message)).value.get("type")), self._conversation
        if kind == "input_audio_buffer.append":
            conversation.add_audio(read)
            self.deadline = self.deadline or (time.monotonic() + VOICE_SECONDS if conversation.detects_voice else None)
            return []
        if kind in ("input_audio_buffer.commit", "input_audio_buffer.clear"):
            self.deadline = None
        if kind == "input_audio_buffer.commit":
            return self._commit()
        if kind == "response.create":
            return self._tell(message, self._recording.reply_to(conversation.request(read).to_json())) or []
        if kind == "session.update":
            conversation.update(read)
            return self._written({"type": "session.updated", "session": self._session()})
        if kind == "conversation.item.create":
            conversation.add_item(read)
            return self._written(*self._item_events(as_object(jsonlib.loads_object(message).get("item"))))
        if kind == "input_audio_buffer.clear":
            conversation.next.speech.clear()
        if kind in _CONFIRMATIONS:
            return self._written(jsonlib.loads_object(message) | {"type": _CONFIRMATIONS[kind]})
        if kind in _TOO_LATE:
            return []
        return self._tell(message, self._recording.refuse(f"The event {id_of(kind)!r} cannot be played.")) or []

    def messages(self, asked: bytes, reply: Reply) -> list[bytes]:
        if reply.status >= 400:
            # A client takes an error for a remark, and would wait on.
            self._close_with(as_label(member(error_in(reply), "message")))
            return self._written({"type": "error", "error": error_in(reply)})
        apart, events, id = is_apart(as_object(Message(asked).value.get("response"))), list[Event](), ""
        for event in (jsonlib.loads_object(data, keeps_digits=True) for data in events_in(reply)):
            id = id_of(as_object(event.get("response")).get("id")) or id
            events += self._as_realtime(event, id, apart)
        if id and not apart:
            self._conversation.previous_id = id
        return self._written(*events)

    def _commit(self) -> list[bytes]:
        conversation = self._conversation
        if not conversation.next.speech.length:
            error = {"type": "invalid_request_error", "code": "input_audio_buffer_commit_empty"}
            return self._written({"type": "error", "error": error | {"message": "The buffer is empty."}})
        spoken, id = conversation.commit(), f"item_played_{next(self._numbers)}"
        item = {"id": id, "type": "message", "role": "user", "content": [{"type": "input_audio", "transcript": None}]}
        told = self._written({"type": "input_audio_buffer.committed", "item_id": id}, *self._item_events(item))
        request = spoken.transcription_request(conversation.transcriber)
        if not (conversation.transcriber and (reply := self._recording.reply_to(request))):
            return told
        if reply.status >= 400:
            return told + self.messages(b"", reply)
        events = (_of_transcription(jsonlib.loads_object(data), id) for data in events_in(reply))
        return told + self._written(*filter(None, events))

    def _session(self) -> Event:
        settings = {key: jsonlib.loads_exact(value) for key, value in self._conversation.next.settings.items()}
        own = {"type": "realtime", "object": "realtime.session", "id": "sess_played"}
        return own | {"model": self._conversation.model or None} | settings

    def _item_events(self, item: Event) -> list[Event]:
        item = {"id": f"item_played_{next(self._numbers)}", "object": "realtime.item", "status": "completed"} | item
        steps = ("created",) if self._is_beta else ("added", "done")
        return [{"type": f"conversation.item.{step}", "item": item} for step in steps]

    def _as_realtime(self, event: Event, id: str, apart: bool) -> Iterator[Event]:
        """A playback file has the events as they came. Those of a record have been unfolded as a Response's."""
        kind = as_label(event.get("type"))
        event.pop("media_type", None)
        _drop_audio(event)
        if response := as_object(event.get("response")):
            response["object"] = RESPONSE_OBJECT
            for item in objects(response.get("output")):
                item.setdefault("object", "realtime.item")
            if kind != "response.in_progress":
                yield event | {"type": "response.done" if kind in _UNFOLDED_ENDS else kind}
            return
        if kind == "response.content_part.added" and as_object(event.get("part")).get("audio"):
            yield from _audio_in_deltas({"response_id": id} | event)
            return
        yield {"response_id": id} | event if kind.startswith("response.") else event
        if kind.startswith("response.output_item.") and not apart:
            step = kind.rpartition(".")[2]
            if step == "added" or not self._is_beta:
                yield {"type": f"conversation.item.{'created' if self._is_beta else step}", "item": event.get("item")}

    def _written(self, *events: Event) -> list[bytes]:
        return [jsonlib.dumps({"event_id": f"event_played_{next(self._numbers)}"} | event) for event in events]


def _drop_audio(event: Event) -> None:
    """Realtime sends audio in deltas alone, and a client may refuse a message as large as all of it."""
    items = objects([event.get("item"), *objects(as_object(event.get("response")).get("output"))])
    parts = [part for item in items for part in objects(item.get("content"))]
    for part in parts + objects(event.get("part") if event.get("type") == "response.content_part.done" else None):
        if part.pop("media_type", None):
            part.pop("audio", None)


def _audio_in_deltas(added: Event) -> Iterator[Event]:
    """Of a record, whose part has all its audio and its transcript."""
    part, place = added["part"], without(added, "type", "part")
    yield added | {"part": {"type": "audio", "transcript": ""}}
    audio, transcript = as_label(part["audio"]), as_label(part.get("transcript"))
    for delta in pieces(transcript):
        yield {"type": "response.output_audio_transcript.delta", **place, "delta": delta}
    for delta in audio_pieces(audio):
        yield {"type": "response.output_audio.delta", **place, "delta": delta}
    yield {"type": "response.output_audio.done", **place}
    yield {"type": "response.output_audio_transcript.done", **place, "transcript": transcript}


def _of_transcription(event: Event, item_id: str) -> Event | None:
    place, kind = {"item_id": item_id, "content_index": 0}, event.get("type")
    if kind == "transcript.text.delta":
        return {"type": f"{TRANSCRIPTION}delta", **place, "delta": event.get("delta")}
    if kind == "transcript.text.done":
        return {
            "type": f"{TRANSCRIPTION}completed",
            **place,
            "transcript": event.get("text"),
            "usage": event.get("usage"),
        }
    return {"type": f"{TRANSCRIPTION}failed", **place, "error": event["error"]} if "error" in event else None
