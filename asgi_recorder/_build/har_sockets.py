"""The calls on a WebSocket whose messages a HAR file has, as Chrome and mitmproxy save them."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from asgi_recorder._apis.session import Opened, Session
from asgi_recorder._build import errors
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.socket_call import SocketCall

_BINARY = 2


class _Clock:
    now = 0.0
    """When the message that is being read was sent, in Unix seconds."""


class _SavedCall:
    """The `CallWriter` of one call."""

    def __init__(self, captured: Captured, clock: _Clock, socket: SocketCall) -> None:
        self.captured, self._clock, self._socket = captured, clock, socket
        captured.started_at = captured.start_time = clock.now
        captured.note_socket(socket)

    def request_data(self, chunk: bytes, is_last: bool, /) -> None:
        self.captured.request += (0.0, chunk)

    def request_cut(self) -> None:
        self.captured.is_cut = True

    def response_start(self, status: int, headers: Iterable[tuple[bytes, bytes]], /) -> None:
        self.captured.status, self.captured.response_headers = status, dict(headers)

    def response_data(self, chunk: bytes, /) -> None:
        self.captured.response += (self._clock.now, chunk)

    def note_generating(self, is_generating: bool, /) -> None:
        self._socket.generated_at = None if is_generating else self._socket.generated_at or self._clock.now

    def end(self, error: BaseException | None = None, complete: bool = False) -> None:
        if (captured := self.captured).end_time is None:
            captured.end_time, captured.is_complete = self._clock.now, complete
            captured.exception = errors.from_exception(error, captured.fingerprints, b"") if error else None


def calls_on_socket(
    handshake: Captured, session: type[Session], query: dict[str, str], messages: list[Any]
) -> list[Captured]:
    clock, calls = _Clock(), list[Captured]()
    headers = handshake.request_headers | {b"content-type": b"application/json"}
    first = replace(handshake, method="POST", request_headers=headers, status=0, end_time=None, exception=None)

    def begin(waited: float | None) -> _SavedCall:
        calls.append(replace(first, id=f"{handshake.id}_{len(calls)}", request=[], response=[]))
        return _SavedCall(calls[-1], clock, SocketCall(handshake.id if session.is_one_run else "", waited))

    reader = session(Opened(begin, query, handshake.id, keeps_media=True, clock=lambda: clock.now))
    for message in messages:
        clock.now, text = float(message["time"]), message["data"]
        data = base64.b64decode(text) if message.get("opcode") == _BINARY else text.encode(errors="replace")
        (reader.from_client if message["type"] == "send" else reader.from_server)(data)
    reader.close()
    return calls
