"""Responses over a WebSocket.

A call begins with the client's `response.create`, and its events are those of a stream over HTTP. Calls with the same
`stream_id` form a lane, in which the server answers them in order, and each event names its lane. So an event belongs
to the oldest open call of its lane.

The exception is steering. After `response.steer` the server may begin a response that no `response.create` asked for.
Its request is then what the server says it is: the steering input, after the response that was steered.
"""

from collections import deque
from typing import Any, NamedTuple

import orjson

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.paths import WEBSOCKET, Path
from asgi_recorder._apis.responses.socket_replies import ResponsesReplies, as_items, request_of
from asgi_recorder._apis.session import MAX_OPEN_CALLS, CallWriter, OpenCall, Opened, Session, id_of
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

ENDS = ("/v1/responses", "/openai/responses", "/backend-api/codex/responses")

_MAX_STEERS = 64
_LAST_EVENTS = ("response.completed", "response.failed", "response.incomplete", "error")


class _Call(OpenCall):
    def __init__(self, writer: CallWriter, previous_id: str) -> None:
        super().__init__(writer)
        self.previous_id, self.id = previous_id, ""


class _Steer(NamedTuple):
    """The id of a response, and input for it that no later response has taken."""

    previous_id: str
    items: list[bytes]


class ResponsesSession(Session):
    paths = (*(Path(end, WEBSOCKET) for end in ENDS), Path("/responses", WEBSOCKET, is_common=True))
    replies = ResponsesReplies
    is_one_run = False
    fallback_statuses = (404, 405, 426, 501)

    def __init__(self, opened: Opened) -> None:
        super().__init__(opened)
        self._lanes: dict[str, deque[_Call]] = {}
        self._steers: deque[_Steer] = deque(maxlen=_MAX_STEERS)
        self._ended_id = ""
        self._has_lost_steers = False

    @property
    def size(self) -> int:
        return sum(len(item) for steer in self._steers for item in steer.items) if self._steers else 0

    def shrink(self) -> None:
        self._steers.clear()
        self._has_lost_steers = True

    def from_client(self, message: bytes) -> None:
        event = (read := Message(message)).value
        if (kind := event.get("type")) == "response.steer":
            self._steers.append(_steer_in(read, event))
        elif kind == "response.create" and sum(map(len, self._lanes.values())) < MAX_OPEN_CALLS:
            call = _Call(self._opened.begin(0.0), id_of(event.get("previous_response_id")))
            call.writer.request_data(request_of(read), True)
            self._lanes.setdefault(id_of(event.get("stream_id")), deque()).append(call)

    def from_server(self, message: bytes) -> None:
        event = Message(message, jsonlib.loads).value
        kind, name = as_label(event.get("type")), id_of(event.get("stream_id"))
        if kind == "response.steer.failed":
            steer = _steer_in(read := Message(message), read.value.get("steer"))
            self._steers = deque((one for one in self._steers if not _is_same(one, steer)), _MAX_STEERS)
        if not _is_of_a_call(kind, event):
            return
        if kind == "response.created":
            self._apply_steers(name, event.get("response"))
        id = id_of(member(event.get("response"), "id"))
        # A stream's `error` may be followed by its `response.failed`.
        if not (lane := self._lanes.get(name)) or (kind == "response.failed" and id and id == self._ended_id):
            return
        call, status = lane[0], event.get("status")
        if kind == "error" and not call.has_reply and type(status) is int and 400 <= status < 600:
            read = Message(message)
            call.writer.response_start(status, [(b"content-type", b"application/json")])
            call.writer.response_data(read.written({"error": read.value.get("error")}))
        else:
            call.add(message)
        call.id = id or call.id
        if kind in _LAST_EVENTS:
            call.writer.end(complete=True)
            self._ended_id = lane.popleft().id
            if not lane:
                del self._lanes[name]

    def close(self, error: Exception | None = None) -> None:
        lanes, self._lanes = self._lanes, {}
        for call in (call for lane in lanes.values() for call in lane):
            call.writer.end(error)

    def _apply_steers(self, name: str, response: Any) -> None:
        """Begins the call of a response that the server has begun by itself."""
        previous_id, lane = id_of(member(response, "previous_response_id")), self._lanes.get(name)
        steers = [steer for steer in self._steers if steer.previous_id == previous_id]
        self._steers = deque((steer for steer in self._steers if steer.previous_id != previous_id), _MAX_STEERS)
        is_asked_for = lane and (not steers or lane[0].previous_id == previous_id)
        if is_asked_for or len(self._lanes) >= MAX_OPEN_CALLS:
            return
        items = [orjson.Fragment(item) for steer in steers for item in steer.items]
        request = {"model": id_of(member(response, "model")) or None, "previous_response_id": previous_id or None}
        call = _Call(self._opened.begin(0.0), previous_id)
        if self._has_lost_steers:
            call.writer.request_cut()
        call.writer.request_data(jsonlib.dumps(request | {"input": items}), True)
        self._lanes.setdefault(name, deque()).appendleft(call)


def _steer_in(message: Message, steer: Any) -> _Steer:
    items = [message.written(item) for item in as_items(member(steer, "input"))]
    return _Steer(id_of(member(steer, "previous_response_id")), items)


def _is_same(one: _Steer, other: _Steer) -> bool:
    """A server may give the input back with its keys in another order."""
    if one.previous_id != other.previous_id:
        return False
    return list(map(jsonlib.loads, one.items)) == list(map(jsonlib.loads, other.items))


def _is_of_a_call(kind: str, event: dict[str, Any]) -> bool:
    """Others are about steering, uploads or rate limits."""
    if kind == "error":
        return not member(member(event.get("error"), "details"), "buffer_id")
    return kind.startswith("response.") and not kind.startswith("response.steer.")
