"""Reads the messages out of a WebSocket's bytes, for the `Session` of its API. No I/O."""

import logging
from collections.abc import Callable

from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side

from asgi_recorder._apis import dialect_for_path
from asgi_recorder._apis.session import Session
from asgi_recorder._capture.call import Call, Head, Sinks, begin
from asgi_recorder._proxy.replies import Headers
from asgi_recorder._runtime.log import logger

MAX_MESSAGE_BYTES = 64 * 2**20

# The library would log whole frames, wherever the host's level is DEBUG.
_SILENT = logging.Logger("websockets", logging.CRITICAL + 1)


class WebSocketClosed(Exception):
    pass


class UnreadMessage(Exception):
    pass


def head_of_calls(handshake: Head) -> Head:
    headers = [*handshake.headers, (b"content-type", b"application/json")]
    return handshake._replace(method="POST", headers=headers, is_websocket=True)


class WebSocketTap:
    """No method raises."""

    @classmethod
    def open(cls, sinks: Sinks, handshake: Head, reply_headers: Headers) -> "WebSocketTap | None":
        """`None` if no call on this socket could be recorded."""
        session = dialect_for_path(handshake.path).session
        if session is None or not any(sink.may_select("POST", handshake.path) for sink in sinks):
            return None
        head = head_of_calls(handshake)

        def begin_call(body: bytes) -> Call | None:
            if call := begin(sinks, head):
                call.request_data(body, True)
            return call

        extensions = b"".join(value for name, value in reply_headers if name == b"sec-websocket-extensions")
        return cls(session(begin_call), head.address, b"permessage-deflate" in extensions, sinks)

    def __init__(self, session: Session, address: str, is_compressed: bool, sinks: Sinks) -> None:
        self._session, self._address, self._sinks = session, address, sinks
        self._uploads = Messages(Side.SERVER, session.from_client, is_compressed)
        self._downloads = Messages(Side.CLIENT, session.from_server, is_compressed)
        self._is_open = True

    def from_client(self, data: bytes) -> None:
        self._read(self._uploads, data)

    def from_server(self, data: bytes) -> None:
        self._read(self._downloads, data)

    def close(self, has_server_left: bool) -> None:
        message = f"The upstream {self._address} closed the WebSocket before the reply ended."
        self._close(WebSocketClosed(message) if has_server_left else None)

    def _read(self, messages: "Messages", data: bytes) -> None:
        try:
            if self._is_open and not messages.feed(data):
                if messages.protocol.parser_exc:
                    raise UnreadMessage(f"A message was not valid, or had over {MAX_MESSAGE_BYTES} bytes.")
                self.close(has_server_left=messages is self._downloads)
            messages.protocol.data_to_send()  # its answers to pings, which are not ours to give
        except UnreadMessage as error:
            logger.warning("asgi-recorder: calls on a WebSocket to %s are no longer recorded: %s", self._address, error)
            self._close(error)
        except Exception as error:
            self._close(error)
            for sink in self._sinks:
                sink.report(error)

    def _close(self, error: Exception | None) -> None:
        self._is_open = False
        self._session.close(error)


class Messages:
    """Of one direction. `side` is that of its receiver."""

    def __init__(self, side: Side, take: Callable[[bytes], None], is_compressed: bool = False) -> None:
        self.protocol = Protocol(side, max_size=MAX_MESSAGE_BYTES, logger=_SILENT)
        # The largest window, kept between messages, reads whatever the two sides have agreed on.
        self.protocol.extensions = [PerMessageDeflate(False, False, 15, 15)] if is_compressed else []
        self._take, self._message = take, bytearray()

    def feed(self, data: bytes) -> bool:
        """False once the sender has closed, or has sent what is not valid."""
        self.protocol.receive_data(data)
        for frame in self.protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._message += frame.data
                if frame.fin:
                    message, self._message = bytes(self._message), bytearray()
                    self._take(message)
        return self.protocol.close_rcvd is None and not self.protocol.parser_exc
