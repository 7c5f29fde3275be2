"""Finds the calls in a Realtime socket.

A response begins with the client's `response.create`, or with the server's `response.created` where it detects the end
of speech. Responses may overlap, and their events name them. An `error` seldom says what it is about: it fails the
oldest `response.create` that has no response yet, unless it is plainly about something else.

Another model transcribes the user's audio, and is billed by itself, so each transcription is a call too. Its text comes
while the response to that audio is under way. That response's request waits for it, so that it shows what was said.
"""

from collections import deque
from typing import Any

from asgi_recorder._apis.folding.deltas import as_index, as_label, as_object
from asgi_recorder._apis.next_request import Item, Request
from asgi_recorder._apis.paths import WEBSOCKET, Path
from asgi_recorder._apis.responses.realtime.conversation import Conversation, Spoken, is_apart, output_type
from asgi_recorder._apis.responses.realtime.fold import RESPONSE_OBJECT
from asgi_recorder._apis.responses.realtime.replies import TRANSCRIPTION, RealtimeReplies
from asgi_recorder._apis.session import CallWriter, OpenCall, Opened, Session, id_of
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

_MAX_OPEN = 64
"""Of responses, and of transcriptions."""
_MAX_ERROR_BYTES = 8 * 1024
_MAX_WAITING_BYTES = 16 * 1024
"""Of a `response.create` whose request may wait for a transcript."""
_MAX_TRANSCRIPT_CHARS = 16 * 1024
"""A longer one stands only in its own record."""
_OTHER_CODES = ("response_cancel", "input_audio_buffer", "output_audio_buffer", "item_", "cannot_update", "session_")
_OTHER_PARAMS = ("session", "item", "previous_item", "audio", "content_index", "type")


class _Response(OpenCall):
    def __init__(self, writer: CallWriter, request: Request, create: dict[str, Any]) -> None:
        super().__init__(writer)
        params = as_object(create.get("response"))
        self.request: Request | None = request
        """Until it is written."""
        self.is_apart, self.event_id = is_apart(params), id_of(create.get("event_id"))
        self.metadata = _metadata_of(params)
        self.items: list[Item] = [] if self.is_apart else request.items
        """Those that it took from the conversation, until the server has accepted it."""

    def write_request(self) -> None:
        if request := self.request:
            self.request = None
            if request.is_cut:
                self.writer.request_cut()
            self.writer.request_data(request.to_json(), True)


class _Transcription(OpenCall):
    spoken: Spoken | None = None


class RealtimeSession(Session):
    paths = (
        *(Path(end, WEBSOCKET, is_mixed=True) for end in ("/v1/realtime", "/openai/realtime")),
        Path("/realtime", WEBSOCKET, is_common=True),
    )
    replies = RealtimeReplies

    def __init__(self, opened: Opened) -> None:
        super().__init__(opened)
        self._conversation = Conversation(opened.query, opened.keeps_media)
        self._is_sideband = "call_id" in opened.query
        """Whether the session has another connection, such as a browser's, whose messages only the server echoes."""
        self._served_model = ""
        self._asked: deque[_Response] = deque()
        self._responses: dict[str, _Response] = {}
        self._transcriptions: dict[str, _Transcription] = {}
        self._committed: deque[Spoken] = deque(maxlen=_MAX_OPEN)
        """By the client. The server has yet to give them ids."""
        self._unechoed_items = 0
        self._last_error = b""
        """If it is the server's latest message."""
        self._has_calls = False

    @classmethod
    def fits(cls, query: dict[str, str]) -> bool:
        return not query.keys().isdisjoint(("model", "deployment", "intent", "call_id"))

    @property
    def size(self) -> int:
        size = self._conversation.next.size
        if self._asked or self._responses or self._committed or self._transcriptions:
            held: set[Item | None] = {*self._committed, *(one.spoken for one in self._transcriptions.values())}
            for response in self._open_responses():
                held.update(response.request.items if response.request else response.items)
            size += sum(item.size for item in held if item)
        return size

    def shrink(self) -> None:
        if not self._conversation.next.speech.size and self.size > self._conversation.next.size:
            self._committed.clear()
            for transcription in self._transcriptions.values():
                transcription.spoken = None
            for response in self._open_responses():
                response.write_request()
                response.items = []
        else:
            self._conversation.next.shrink()

    def from_client(self, message: bytes) -> None:
        kind, conversation = (read := Message(message)).value.get("type"), self._conversation
        if kind == "input_audio_buffer.append":
            conversation.add_audio(read)
        elif kind == "input_audio_buffer.commit" and conversation.next.speech.length:
            self._committed.append(conversation.commit())
        elif kind == "input_audio_buffer.clear":
            conversation.next.speech.clear()
        elif kind == "conversation.item.create":
            self._unechoed_items += 1
            conversation.add_item(read)
        elif kind in ("session.update", "transcription_session.update"):
            conversation.update(read)
        elif kind == "response.create":
            if len(self._asked) >= _MAX_OPEN:
                _end(self._asked.popleft())
            self._asked.append(response := self._begin(read))
            if len(message) > _MAX_WAITING_BYTES:
                response.write_request()
            self._write_requests()

    def from_server(self, message: bytes) -> None:
        event = (read := Message(message, jsonlib.loads)).value
        kind, self._last_error = as_label(event.get("type")), b""
        if kind.startswith("response."):
            self._add_to_response(kind, read, message)
        elif kind.startswith(TRANSCRIPTION):
            self._add_to_transcription(kind.removeprefix(TRANSCRIPTION), read)
        elif kind == "input_audio_buffer.committed":
            self._note_commit(id_of(event.get("item_id")))
        elif kind == "input_audio_buffer.speech_started":
            self._conversation.begin_speech(as_index(event.get("audio_start_ms")) or 0)
        elif kind in ("conversation.item.added", "conversation.item.created"):
            self._note_item(read)
        elif kind.removeprefix("transcription_") in ("session.created", "session.updated"):
            self._note_session(kind, read)
        elif kind == "error":
            self._note_error(as_object(event.get("error")), message)

    def close(self, error: Exception | None = None) -> None:
        if self._last_error and not self._has_calls:  # as for a wrong key or model
            self._asked.append(self._begin(None))
        for call in (*self._open_responses(), *self._transcriptions.values()):
            if self._last_error and (error or not call.has_reply):
                call.add(self._last_error)
            _end(call, error)
        self._asked, self._responses, self._transcriptions = deque(), {}, {}

    def _open_responses(self) -> list[_Response]:
        return [*self._asked, *self._responses.values()]

    def _begin(self, create: Message | None, waited: float | None = 0.0) -> _Response:
        self._has_calls, request = True, self._conversation.request(create)
        return _Response(self._opened.begin(waited), request, create.value if create else {})

    def _write_requests(self) -> None:
        """Those that wait for no transcript."""
        awaited = {one.spoken for one in self._transcriptions.values()}
        awaited.update(self._committed if self._conversation.transcriber else ())
        for response in self._open_responses():
            if response.request and awaited.isdisjoint(response.request.items):
                response.write_request()

    def _add_to_response(self, kind: str, read: Message, message: bytes) -> None:
        whole = as_object(read.value.get("response"))
        id = id_of(whole.get("id") or read.value.get("response_id"))
        response = self._responses.get(id) if id else next(reversed(self._responses.values()), None)
        if kind == "response.created" or (kind == "response.done" and response is None):
            response = response if response and id else self._accept(id, whole, kind == "response.created")
            # The fold needs these, which the API says only of the session.
            audio = {"media_type": output_type(whole) or self._conversation.output_type}
            whole = {"model": self._served_model or None} | whole | {"object": RESPONSE_OBJECT}
            message = read.written(audio | read.value | {"response": whole})
        if response is None:
            return
        response.add(message)
        if kind == "response.done":
            self._responses = {key: one for key, one in self._responses.items() if one is not response}
            _end(response, complete=True)

    def _accept(self, id: str, whole: dict[str, Any], is_new: bool) -> _Response:
        if len(self._responses) >= _MAX_OPEN or id in self._responses:
            _end(self._responses.pop(id if id in self._responses else next(iter(self._responses))))
        metadata = _metadata_of(whole)
        if response := next((one for one in self._asked if one.metadata == metadata), next(iter(self._asked), None)):
            self._asked.remove(response)
        else:
            response = self._begin(None, 0.0 if is_new else None)
        self._responses[id], response.items = response, []
        if not response.is_apart:
            self._conversation.previous_id = id
        self._write_requests()
        return response

    def _note_error(self, error: dict[str, Any], message: bytes) -> None:
        code, param, event_id = (as_label(error.get(key)) for key in ("code", "param", "event_id"))
        response = next((one for one in self._asked if one.event_id == event_id), None)
        if response and (event_id or not (code.startswith(_OTHER_CODES) or param.startswith(_OTHER_PARAMS))):
            self._asked.remove(response)
            self._conversation.next.put_back(response.items)
            response.add(message)
            _end(response, complete=True)
        elif len(message) <= _MAX_ERROR_BYTES:
            self._last_error = message

    def _note_session(self, kind: str, read: Message) -> None:
        session, conversation = as_object(read.value.get("session")), self._conversation
        self._served_model = id_of(session.get("model")) or self._served_model
        if self._is_sideband:
            conversation.update(read)
        elif kind.endswith(".updated") or not conversation.next.settings:  # the client's update may have come first
            conversation.note(session)
        conversation.model = conversation.model or self._served_model

    def _note_item(self, read: Message) -> None:
        """The server echoes every item. Only those that came over another connection are new."""
        item = as_object(read.value.get("item"))
        is_input = item.get("role") in ("user", "system") or item.get("type") == "function_call_output"
        is_spoken = b'"input_audio"' in jsonlib.dumps(item.get("content"))
        if self._is_sideband and is_input and not is_spoken:
            if not self._unechoed_items:
                self._conversation.add_item(read)
            self._unechoed_items = max(self._unechoed_items - 1, 0)

    def _note_commit(self, item_id: str) -> None:
        spoken = self._committed.popleft() if self._committed else self._conversation.commit()
        if self._conversation.transcriber or item_id in self._transcriptions:
            self._transcription_of(item_id, spoken).spoken = spoken
        self._write_requests()

    def _transcription_of(self, item_id: str, spoken: Spoken | None) -> _Transcription:
        if item_id not in self._transcriptions:
            if len(self._transcriptions) >= _MAX_OPEN:
                _end(self._transcriptions.pop(next(iter(self._transcriptions))))
            self._has_calls, model = True, self._conversation.transcriber
            call = self._transcriptions[item_id] = _Transcription(self._opened.begin(0.0 if spoken else None))
            unseen = jsonlib.dumps({"model": model or None, "file": ""})
            call.writer.request_data(spoken.transcription_request(model) if spoken else unseen, True)
        return self._transcriptions[item_id]

    def _add_to_transcription(self, step: str, read: Message) -> None:
        if step not in ("delta", "completed", "failed"):
            return
        event, item_id = read.value, id_of(read.value.get("item_id"))
        call = self._transcription_of(item_id, None)
        if step == "delta":
            return call.add(read.written({"type": "transcript.text.delta", "delta": event.get("delta")}))
        if step == "failed":
            call.add(read.written({"type": "error", "error": event.get("error") or "The transcription failed."}))
        else:
            text = as_label(event.get("transcript"))
            call.add(read.written({"type": "transcript.text.done", "text": text, "usage": event.get("usage")}))
            if call.spoken and len(text) <= _MAX_TRANSCRIPT_CHARS:
                call.spoken.part["transcript"] = text
        _end(self._transcriptions.pop(item_id), complete=True)
        return self._write_requests()


def _end(call: OpenCall, error: Exception | None = None, complete: bool = False) -> None:
    if isinstance(call, _Response):
        call.write_request()
    call.writer.end(error, complete)


def _metadata_of(params: dict[str, Any]) -> int:
    """Clients set it to know their responses by."""
    return hash(jsonlib.dumps(params.get("metadata") or None, sort_keys=True))
