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


class WebSocketTap:
    """No method raises."""

    @classmethod
    def open(cls, sinks: Sinks, handshake: Head, reply_headers: Headers) -> "WebSocketTap | None":
        """`None` if no call on this socket could be recorded."""
        session = dialect_for_path(handshake.path).session
        if session is None or not any(sink.may_select("POST", handshake.path) for sink in sinks):
            return None
        headers = [*handshake.headers, (b"content-type", b"application/json")]
        head = handshake._replace(method="POST", headers=headers, is_websocket=True)

        def begin_call(body: bytes) -> Call | None:
            if call := begin(sinks, head):
                call.request_data(body, True)
            return call

        extensions = b"".join(value for name, value in reply_headers if name == b"sec-websocket-extensions")
        return cls(session(begin_call), head.address, b"permessage-deflate" in extensions, sinks)

    def __init__(self, session: Session, address: str, is_compressed: bool, sinks: Sinks) -> None:
        self._session, self._address, self._sinks = session, address, sinks
        self._uploads = _Messages(Side.SERVER, is_compressed, session.from_client)
        self._downloads = _Messages(Side.CLIENT, is_compressed, session.from_server)
        self._is_open = True

    def from_client(self, data: bytes) -> None:
        self._read(self._uploads, data)

    def from_server(self, data: bytes) -> None:
        self._read(self._downloads, data)

    def close(self, has_server_left: bool) -> None:
        message = f"The upstream {self._address} closed the WebSocket before the reply ended."
        self._close(WebSocketClosed(message) if has_server_left else None)

    def _read(self, messages: "_Messages", data: bytes) -> None:
        try:
            if self._is_open and not messages.feed(data):
                self.close(has_server_left=messages is self._downloads)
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


class _Messages:
    """Of one direction. `side` is that of its receiver."""

    def __init__(self, side: Side, is_compressed: bool, take: Callable[[bytes], None]) -> None:
        self._parser = Protocol(side, max_size=MAX_MESSAGE_BYTES, logger=_SILENT)
        # The largest window, kept between messages, reads whatever the two sides have agreed on.
        self._parser.extensions = [PerMessageDeflate(False, False, 15, 15)] if is_compressed else []
        self._take, self._message = take, bytearray()

    def feed(self, data: bytes) -> bool:
        """False once the sender has closed."""
        self._parser.receive_data(data)
        self._parser.data_to_send()  # its answers to pings, which are not ours to give
        for frame in self._parser.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._message += frame.data
                if frame.fin:
                    message, self._message = bytes(self._message), bytearray()
                    self._take(message)
        if self._parser.parser_exc:
            raise UnreadMessage(f"A message was not valid, or had over {MAX_MESSAGE_BYTES} bytes.")
        return self._parser.close_rcvd is None
