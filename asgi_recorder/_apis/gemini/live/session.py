"""Finds the calls in a Live socket. One is under way at a time.

A call begins when the client ends its turn, or with the model's first output where the server detects the end of
speech. It ends with `turnComplete`, which brings the usage, or when the client answers its tool calls. The server then
reports one usage for the tool call and the answer together, which the later call has.

The transcript of the user's audio may come after the reply has begun. The request then waits for it.
"""

import uuid
from time import perf_counter
from typing import Any

from asgi_recorder._apis.folding.deltas import as_label, as_object
from asgi_recorder._apis.gemini.live.conversation import TRANSCRIBED, Conversation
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
        self.has_output = self.has_tool_calls = self.has_usage = False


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
        self._note_input(event, content)
        has_output = bool(calls or field(content, "modelTurn") or field(content, "outputTranscription"))
        has_usage, is_last = bool(event.get("usageMetadata")), bool(field(content, "turnComplete"))
        if (turn := self._turn) is None:
            if not (has_output or has_usage):
                return
            turn = self._begin(None if self._asked_at is None else perf_counter() - self._asked_at)
            is_last = is_last or not has_output  # usage that came after its turn had ended
        if not (content or calls or has_usage):
            return
        if not turn.has_reply:
            self._begin_reply(turn)
        if is_last or (has_output and self._transcript):
            self._write_request(turn)
        if not field(content, "inputTranscription") or len(content) > 1:
            turn.add(message)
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
                self._asked_at = perf_counter()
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
            self._asked_at = perf_counter()

    def _begin(self, waited: float | None) -> _Turn:
        conversation, self._count = self._conversation, self._count + 1
        awaits_transcript = conversation.transcribes and conversation.has_speech
        id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._opened.id} {self._count}"))
        turn = self._turn = _Turn(self._opened.begin(waited), conversation.request(self._previous_id), id)
        self._is_asked, self._asked_at = False, None
        if not awaits_transcript:
            self._write_request(turn)
        return turn

    def _begin_reply(self, turn: _Turn) -> None:
        own = {"responseId": turn.id, "modelVersion": self._conversation.model.rpartition("models/")[2]}
        turn.add(jsonlib.dumps({OWN_KEY: own}))
        self._previous_id = turn.id

    def _write_request(self, turn: _Turn) -> None:
        if not (request := turn.request):
            return
        turn.request = None
        text, self._transcript = self._transcript, ""
        if text:
            request.items.append(Item({"role": "user", "parts": [{"text": text, TRANSCRIBED: True}]}, len(text)))
        if text and turn.has_reply:  # playback gives it to the client from here
            turn.add(jsonlib.dumps({"serverContent": {"inputTranscription": {"text": text}}}))
        if request.is_cut:
            turn.writer.request_cut()
        turn.writer.request_data(request.to_json(), True)

    def _end(self, turn: _Turn, error: Exception | None = None, complete: bool = False) -> None:
        self._write_request(turn)
        self._turn = None
        turn.writer.end(error, complete)
