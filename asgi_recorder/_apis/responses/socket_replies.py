"""The server's side of Responses over a WebSocket, for calls that are answered from a recording."""

from typing import Any, NamedTuple

from asgi_recorder._apis.content import as_list, member
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.session import Recording, Reply, SocketReplies, error_in, events_in
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.long_strings import Message

_ONLY_IN_SOCKETS = ("type", "stream_id")


class _Played(NamedTuple):
    previous_id: str
    items: list[Any]
    """Its input, and then its output."""


class ResponsesReplies(SocketReplies):
    can_share_socket = True

    def __init__(self, recording: Recording, query: dict[str, str]) -> None:
        super().__init__(recording, query)
        self._played: dict[str, _Played] = {}

    def answer(self, message: bytes) -> list[bytes] | None:
        read = Message(message)
        # No recording has a message that begins no call. It is a miss too, unless the server may be asked.
        body = request_of(read) if read.value.get("type") == "response.create" else message
        return self._tell(message, self._recording.reply_to(body))

    def messages(self, asked: bytes, reply: Reply) -> list[bytes]:
        create = read_event(asked)
        if reply.status >= 400:
            found = [jsonlib.dumps({"type": "error", "status": reply.status, "error": error_in(reply)})]
        else:
            found = events_in(reply)
        events, lane = list(map(read_event, found)), create.get("stream_id")
        self._remember(create, events)
        return [
            message if event.get("stream_id") == lane else jsonlib.dumps(event | {"stream_id": lane})
            for message, event in zip(found, events, strict=True)
        ]

    def for_server(self, message: bytes) -> bytes:
        """The server has never seen a response that was played, so the call brings that history itself."""
        create = read_event(message)
        previous_id, items = as_label(create.get("previous_response_id")), as_items(create.get("input"))
        if create.get("type") != "response.create" or previous_id not in self._played:
            return message
        unused = self._played.copy()  # a recording's ids may repeat
        while played := unused.pop(previous_id, None):
            previous_id, items = played.previous_id, played.items + items
        return jsonlib.dumps(create | {"previous_response_id": previous_id or None, "input": items})

    def _remember(self, create: dict[str, Any], events: list[dict[str, Any]]) -> None:
        response = member(events[-1], "response") if events else None
        if id := as_label(member(response, "id")):
            done = [event.get("item") for event in events if event.get("type") == "response.output_item.done"]
            items = as_items(create.get("input")) + (done or as_list(member(response, "output")))
            self._played[id] = _Played(as_label(create.get("previous_response_id")), items)


def read_event(message: bytes) -> dict[str, Any]:
    """Empty for what is no JSON object."""
    try:
        event = jsonlib.loads_exact(message.decode(errors="replace"))
    except ValueError:
        return {}
    return event if isinstance(event, dict) else {}


def request_of(create: Message) -> bytes:
    return create.written({key: value for key, value in create.value.items() if key not in _ONLY_IN_SOCKETS})


def as_items(given: Any) -> list[Any]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else as_list(given)
