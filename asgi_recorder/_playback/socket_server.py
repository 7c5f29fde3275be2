"""Answers a WebSocket of this process from a recording, in a thread at the other end of a socket pair.

So the client's library runs as it always does, whichever it is. The core has no WebSocket library, and this needs
little of the protocol: the client is our own process, and no extension is agreed on.
"""

import base64
import contextlib
import hashlib
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable

from asgi_recorder._apis.session import SocketReplies

_ACCEPT_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_KEY = re.compile(rb"^sec-websocket-key: *(\S+)", re.IGNORECASE | re.MULTILINE)
_TEXT, _CLOSE, _PING, _PONG = 1, 8, 9, 10
_POLICY_VIOLATION = 1008


def serve_in_thread(replies: SocketReplies, on_fault: Callable[[Exception], None]) -> socket.socket:
    """Returns the client's end. The thread ends when that is closed."""
    ours, theirs = socket.socketpair()
    threading.Thread(target=_Server(ours, replies).serve, args=(on_fault,), name="asgi-recorder", daemon=True).start()
    return theirs


class _Server:
    def __init__(self, connection: socket.socket, replies: SocketReplies) -> None:
        self._connection, self._replies = connection, replies
        self._unread, self._unsent = bytearray(), bytearray()

    def serve(self, on_fault: Callable[[Exception], None]) -> None:
        try:
            self._connection.setblocking(False)
            self._accept()
            self._answer()
            self._hang_up()
        except (OSError, EOFError):  # the client has closed its end
            pass
        except Exception as error:
            on_fault(error)
        finally:
            self._connection.close()

    def _hang_up(self) -> None:
        """A close with its bytes unread would be a reset, which can cost the client our last messages."""
        while self._unsent:
            self._wait()
        self._connection.shutdown(socket.SHUT_WR)
        while True:
            self._unread.clear()
            self._wait()

    def _accept(self) -> None:
        while (end := self._unread.find(b"\r\n\r\n")) < 0:
            self._wait()
        key = _KEY.search(self._take(end + 4))
        digest = hashlib.sha1((key[1] if key else b"") + _ACCEPT_SUFFIX, usedforsecurity=False).digest()
        self._unsent += b"HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\nconnection: Upgrade\r\n"
        self._unsent += b"sec-websocket-accept: %b\r\n\r\n" % base64.b64encode(digest)
        self._tell(self._replies.greeting())

    def _answer(self) -> None:
        replies, message = self._replies, b""
        while not replies.is_over:
            if not self._unread:
                self._wait(replies.deadline)
            if not self._unread:
                self._tell(replies.give_up() if replies.deadline and time.monotonic() > replies.deadline else [])
                continue
            first, data = self._read_frame()
            if (opcode := first & 0x0F) == _CLOSE:
                return self._write(_CLOSE, data)
            if opcode == _PING:
                self._write(_PONG, data)
            elif opcode != _PONG:
                message += data
                if first & 0x80:
                    self._tell(replies.answer(message) or [])
                    message = b""
        if reason := replies.close_reason:
            self._write(_CLOSE, _POLICY_VIOLATION.to_bytes(2) + reason.encode())
        return None

    def _read_frame(self) -> tuple[int, bytes]:
        """Its first byte, and its data."""
        first, second = self._take(2)
        length = second & 0x7F
        length = int.from_bytes(self._take(2 if length == 126 else 8)) if length >= 126 else length
        mask = (self._take(4) * (length // 4 + 1))[:length]
        return first, (int.from_bytes(self._take(length)) ^ int.from_bytes(mask)).to_bytes(length)

    def _tell(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            self._write(_TEXT, message)

    def _write(self, opcode: int, data: bytes) -> None:
        size = len(data)
        length = (
            bytes([size]) if size < 126 else b"\x7e" + size.to_bytes(2) if size < 2**16 else b"\x7f" + size.to_bytes(8)
        )
        self._unsent += bytes([0x80 | opcode]) + length + data

    def _take(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._wait()
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _wait(self, deadline: float | None = None) -> None:
        """It reads while it writes, since a client may send much before it reads."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0))
            selector.select(deadline and deadline - time.monotonic())
        with contextlib.suppress(BlockingIOError):
            if self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]
        with contextlib.suppress(BlockingIOError):
            if not (data := self._connection.recv(2**16)):
                raise EOFError
            self._unread += data
