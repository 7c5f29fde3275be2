"""Reads the messages out of a WebSocket's bytes, for its `Socket`. No I/O."""

import logging
from collections.abc import Callable

from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side

from asgi_recorder._capture.call import Head, Sinks
from asgi_recorder._capture.socket import Socket, WebSocketClosed
from asgi_recorder._capture.socket_tap import open_tap
from asgi_recorder._proxy.replies import Headers
from asgi_recorder._runtime.log import logger

MAX_MESSAGE_BYTES = 64 * 2**20

# The library would log whole frames, wherever the host's level is DEBUG.
_SILENT = logging.Logger("websockets", logging.CRITICAL + 1)


class UnreadMessage(Exception):
    pass


class WebSocketTap:
    """No method raises."""

    @classmethod
    def open(cls, sinks: Sinks, handshake: Head, reply_headers: Headers) -> "WebSocketTap | None":
        """`None` if no call on this socket could be recorded."""
        if (socket := open_tap(handshake, lambda: sinks)) is None:
            return None
        extensions = b"".join(value for name, value in reply_headers if name == b"sec-websocket-extensions")
        return cls(socket, handshake.address, b"permessage-deflate" in extensions)

    def __init__(self, socket: Socket, address: str, is_compressed: bool) -> None:
        self._socket, self._address, socket.may_read_aside = socket, address, False
        self._uploads = Messages(Side.SERVER, socket.from_client, is_compressed)
        self._downloads = Messages(Side.CLIENT, socket.from_server, is_compressed)

    def from_client(self, data: bytes) -> None:
        self._read(self._uploads, data)

    def from_server(self, data: bytes) -> None:
        self._read(self._downloads, data)

    def close(self, has_server_left: bool) -> None:
        detail = (frame.code, frame.reason) if (frame := self._downloads.protocol.close_rcvd) else ()
        self._socket.close(WebSocketClosed.by(f"The upstream {self._address}", *detail) if has_server_left else None)

    def _read(self, messages: "Messages", data: bytes) -> None:
        try:
            if self._socket.is_open and not messages.feed(data):
                if messages.protocol.parser_exc:
                    raise UnreadMessage(f"A message was not valid, or had over {MAX_MESSAGE_BYTES} bytes.")
                self.close(has_server_left=messages is self._downloads)
            messages.protocol.data_to_send()  # its answers to pings, which are not ours to give
            self._socket.read()
        except UnreadMessage as error:
            logger.warning("asgi-recorder: calls on a WebSocket to %s are no longer recorded: %s", self._address, error)
            self._socket.close(error)
        except Exception as error:
            self._socket.abandon(error)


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
