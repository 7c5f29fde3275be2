"""Responses over a WebSocket.

A call begins with the client's `response.create`, and its events are those of a stream over HTTP. Calls with the same
`stream_id` form a lane, in which the server answers them in order, and each event names its lane. So an event belongs
to the oldest open call of its lane.

The exception is steering. After `response.steer` the server may begin a response that no `response.create` asked for.
Its request is then what the server says it is: the steering input, after the response that was steered.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.responses.socket_replies import ResponsesReplies, as_items, read_event, request_of
from asgi_recorder._apis.session import CallWriter, Session
from asgi_recorder._common import jsonlib

MAX_OPEN_CALLS = 1000
_MAX_STEERS = 64
_LAST_EVENTS = ("response.completed", "response.failed", "response.incomplete", "error")
_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


@dataclass(slots=True)
class _Call:
    writer: CallWriter | None
    previous_id: str
    id: str = ""
    has_reply: bool = False


class ResponsesSession(Session):
    replies = ResponsesReplies

    def __init__(self, begin: Callable[[bytes], CallWriter | None]) -> None:
        super().__init__(begin)
        self._lanes: dict[str, deque[_Call]] = {}
        self._steers: deque[tuple[str, Any]] = deque(maxlen=_MAX_STEERS)
        """The id of a response, and input for it that no later response has taken."""
        self._ended_id = ""

    def from_client(self, message: bytes) -> None:
        event = read_event(message)
        kind, previous_id = member(event, "type"), as_label(member(event, "previous_response_id"))
        if kind == "response.steer":
            self._steers.append((previous_id, event.get("input")))
        elif kind == "response.create" and sum(map(len, self._lanes.values())) < MAX_OPEN_CALLS:
            call = _Call(self._begin(request_of(event)), previous_id)
            self._lanes.setdefault(as_label(event.get("stream_id")), deque()).append(call)

    def from_server(self, message: bytes) -> None:
        event = jsonlib.loads_object(message, keeps_digits=True)
        kind, name = as_label(event.get("type")), as_label(event.get("stream_id"))
        if kind == "response.steer.failed":
            steer = as_label(member(event.get("steer"), "previous_response_id")), member(event.get("steer"), "input")
            self._steers = deque((one for one in self._steers if one != steer), _MAX_STEERS)
        if not _is_of_a_call(kind, event):
            return
        if kind == "response.created":
            self._apply_steers(name, event.get("response"))
        id = as_label(member(event.get("response"), "id"))
        # A stream's `error` may be followed by its `response.failed`.
        if not (lane := self._lanes.get(name)) or (kind == "response.failed" and id and id == self._ended_id):
            return
        if writer := (call := lane[0]).writer:
            _write(writer, call.has_reply, kind, event, message)
        call.has_reply, call.id = True, id or call.id
        if kind in _LAST_EVENTS:
            self._ended_id = lane.popleft().id
            if not lane:
                del self._lanes[name]

    def close(self, error: Exception | None = None) -> None:
        lanes, self._lanes = self._lanes, {}
        for call in (call for lane in lanes.values() for call in lane):
            if call.writer:
                call.writer.end(error)

    def _apply_steers(self, name: str, response: Any) -> None:
        """Begins the call of a response that the server has begun by itself."""
        previous_id, lane = as_label(member(response, "previous_response_id")), self._lanes.get(name)
        inputs = [given for id, given in self._steers if id == previous_id]
        self._steers = deque((one for one in self._steers if one[0] != previous_id), _MAX_STEERS)
        is_asked_for = lane and (not inputs or lane[0].previous_id == previous_id)
        if is_asked_for or len(self._lanes) >= MAX_OPEN_CALLS:
            return
        items = [item for given in inputs for item in as_items(given)]
        request = {"model": member(response, "model"), "previous_response_id": previous_id or None, "input": items}
        self._lanes.setdefault(name, deque()).appendleft(_Call(self._begin(jsonlib.dumps(request)), previous_id))


def _is_of_a_call(kind: str, event: dict[str, Any]) -> bool:
    """Others are about steering, uploads or rate limits."""
    if kind == "error":
        return not member(member(event.get("error"), "details"), "buffer_id")
    return kind.startswith("response.") and not kind.startswith("response.steer.")


def _write(writer: CallWriter, has_reply: bool, kind: str, event: dict[str, Any], message: bytes) -> None:
    status = event.get("status")
    if kind == "error" and not has_reply and type(status) is int and 400 <= status < 600:
        writer.response_start(status, [(b"content-type", b"application/json")])
        writer.response_data(jsonlib.dumps({"error": event.get("error")}))
    else:
        if not has_reply:
            writer.response_start(200, [(b"content-type", b"text/event-stream")])
        writer.response_data(b"data: %b\n\n" % message.translate(_ON_ONE_LINE))
    if kind in _LAST_EVENTS:
        writer.end(complete=True)
