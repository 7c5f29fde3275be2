"""Finds the calls in a Live socket. One is under way at a time.

A call begins when the client ends its turn, or with the model's first output where the server detects the end of
speech. It ends with `turnComplete`, which brings the usage, or when the client answers its tool calls. The server then
reports one usage for the tool call and the answer together, which the later call has.

The transcript of the user's audio may go on after the reply has begun, so a spoken turn's request is written at its
end. If the user has interrupted the reply, those later words are the next turn's.
"""

import uuid
from typing import Any

from asgi_recorder._apis.folding.deltas import as_label, as_object
from asgi_recorder._apis.gemini.live.conversation import PREVIOUS_ID, TRANSCRIBED, Conversation
from asgi_recorder._apis.gemini.live.fold import OWN_KEY
from asgi_recorder._apis.gemini.live.replies import LiveReplies
from asgi_recorder._apis.gemini.parts import field
from asgi_recorder._apis.next_request import Item, Request
from asgi_recorder._apis.paths import WEBSOCKET, Path
from asgi_recorder._apis.session import CallWriter, OpenCall, Opened, Session
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

_MAX_TRANSCRIPT_CHARS = 16 * 1024
_COUNTED_LATER = jsonlib.dumps({OWN_KEY: {"usageMetadata": {"promptTokenCount": 0, "responseTokenCount": 0}}})


class _Turn(OpenCall):
    def __init__(self, writer: CallWriter, request: Request, id: str) -> None:
        super().__init__(writer)
        self.request: Request | None = request
        """Until it is written."""
        self.id = id
        self.has_output = self.has_tool_calls = self.has_usage = self.is_interrupted = False
        self.heard_chars = 0
        """Of the transcript, when the model began to answer."""


class LiveSession(Session):
    paths = tuple(Path(f"BidiGenerateContent{end}", WEBSOCKET) for end in ("", "Constrained"))
    replies = LiveReplies

    def __init__(self, opened: Opened) -> None:
        super().__init__(opened)
        self._conversation = Conversation(opened.keeps_media)
        self._turn: _Turn | None = None
        self._count, self._previous_id = 0, ""
        self._is_asked = self._is_set_up = False
        self._transcript = ""
        """Of the user's audio, until a request has it."""
        self._asked_at: float | None = None
        """The last sign, from the server, that the model's next turn was due."""

    @property
    def size(self) -> int:
        request = self._turn and self._turn.request
        return self._conversation.size + (request.size if request else 0)

    def shrink(self) -> None:
        if self._turn and self._turn.request:
            self._write_request(self._turn)
        else:
            self._conversation.shrink()

    def from_client(self, message: bytes) -> None:
        if not self._conversation.take(Message(message)):
            return
        if (turn := self._turn) and turn.has_tool_calls and self._conversation.has_results:
            if not turn.has_usage:
                turn.add(_COUNTED_LATER)
            self._end(turn, complete=True)
        if self._turn is None:
            self._begin(0.0)
        else:  # the server ends a turn that it has begun to give, and else answers both inputs in it
            self._is_asked = self._turn.has_output

    def from_server(self, message: bytes) -> None:
        event = Message(message, jsonlib.loads).value
        content, calls = as_object(field(event, "serverContent")), field(field(event, "toolCall"), "functionCalls")
        heard_before = self._transcript
        self._note_input(event, content)
        has_output = bool(calls or field(content, "modelTurn") or field(content, "outputTranscription"))
        has_usage, is_last = bool(event.get("usageMetadata")), bool(field(content, "turnComplete"))
        if (turn := self._turn) is None:
            if not has_output:
                if has_usage:
                    self._add_usage_alone(message)
                return
            turn = self._begin(None if self._asked_at is None else self._opened.clock() - self._asked_at)
        if not (content or calls or has_usage):
            return
        if not turn.has_reply:
            self._begin_reply(turn, heard_before)
        turn.add(message)
        turn.heard_chars = turn.heard_chars if turn.has_output else len(self._transcript)
        turn.is_interrupted |= bool(content.get("interrupted"))
        turn.has_output, turn.has_usage = turn.has_output or has_output, turn.has_usage or has_usage
        if has_output or field(content, "generationComplete"):
            # `turnComplete` waits until the audio would have been played, or the tools have run.
            turn.writer.note_generating(not (calls or field(content, "generationComplete")))
        if calls:
            turn.has_tool_calls = True
            self._conversation.note_tool_calls(calls)
        if is_last:
            self._end(turn, complete=True)
            if field(content, "interactionStatus") == "IN_PROGRESS":
                self._asked_at = self._opened.clock()
            if self._is_asked:
                self._begin(0.0)

    def close(self, error: Exception | None = None) -> None:
        if error and self._conversation.model and not (self._is_set_up or self._count):  # as for a wrong key or model
            self._begin(None)
        if self._turn:
            self._end(self._turn, error)

    def _note_input(self, event: dict[str, Any], content: dict[str, Any]) -> None:
        self._is_set_up |= field(event, "setupComplete") is not None
        self._conversation.forget_tool_calls(field(field(event, "toolCallCancellation"), "ids"))
        if text := as_label(field(field(content, "inputTranscription"), "text")):
            self._transcript = (self._transcript + text)[:_MAX_TRANSCRIPT_CHARS]
        activity = field(event, "voiceActivity")
        if text or "ACTIVITY_END" in (field(activity, "type"), field(activity, "voiceActivityType")):
            self._asked_at = self._opened.clock()

    def _add_usage_alone(self, message: bytes) -> None:
        """It has come after its turn had ended, or for a turn with no output. The input stays for the next turn."""
        call = OpenCall(self._opened.begin(None))
        request = {"model": self._conversation.model or None, PREVIOUS_ID: self._previous_id or None}
        call.writer.request_data(jsonlib.dumps({**request, "contents": []}), True)
        self._previous_id = self._new_id()
        for event in (self._first_event(self._previous_id), message, b'{"serverContent":{"turnComplete":true}}'):
            call.add(event)
        call.writer.end(complete=True)

    def _new_id(self) -> str:
        self._count += 1
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._opened.id} {self._count}"))

    def _first_event(self, id: str) -> bytes:
        model = self._conversation.model.rpartition("models/")[2]
        return jsonlib.dumps({OWN_KEY: {"responseId": id, "modelVersion": model}})

    def _begin(self, waited: float | None) -> _Turn:
        conversation = self._conversation
        awaits_transcript = conversation.transcribes and conversation.has_speech
        turn = self._turn = _Turn(self._opened.begin(waited), conversation.request(self._previous_id), self._new_id())
        self._is_asked, self._asked_at = False, None
        if not awaits_transcript:
            self._write_request(turn)
        return turn

    def _begin_reply(self, turn: _Turn, heard: str) -> None:
        turn.add(self._first_event(turn.id))
        if heard:  # playback gives it to the client from here
            turn.add(jsonlib.dumps({"serverContent": {"inputTranscription": {"text": heard}}}))
        self._previous_id = turn.id

    def _write_request(self, turn: _Turn) -> None:
        if not (request := turn.request):
            return
        turn.request = None
        end = (turn.is_interrupted and turn.heard_chars) or len(self._transcript)
        text, self._transcript = self._transcript[:end], self._transcript[end:]
        if text:
            request.items.append(Item({"role": "user", "parts": [{"text": text, TRANSCRIBED: True}]}, len(text)))
        if request.is_cut:
            turn.writer.request_cut()
        turn.writer.request_data(request.to_json(), True)

    def _end(self, turn: _Turn, error: Exception | None = None, complete: bool = False) -> None:
        self._write_request(turn)
        self._turn, self._asked_at = None, self._asked_at if turn.is_interrupted else None
        turn.writer.end(error, complete)
