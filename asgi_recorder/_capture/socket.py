"""One WebSocket as its carriers see it: the middleware, a hook or the proxy. No method raises or waits.

A carrier adds a message before it sends it, so that its answer cannot come first, and calls `read` once it is sent. A
socket may have a thread for each direction. Whichever is reading then reads the other's messages too.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial

Data = str | bytes | bytearray | memoryview


class WebSocketClosed(Exception):
    """By the server, or by the network."""

    @classmethod
    def by(cls, who: str, code: int | None = None, reason: str = "") -> "WebSocketClosed":
        detail = f" ({code}{': ' if reason else ''}{reason})" if code else ""
        return cls(f"{who} closed the WebSocket before the reply ended{detail}.")


class Socket(ABC):
    def __init__(self) -> None:
        self.is_open = True
        self._steps: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._context = copy_context()
        """Of the client's latest message. A call that the server begins has its cause and annotations from there."""

    def from_client(self, message: Data) -> None:
        if self.is_open:
            self._context = copy_context()
            self._add(self._read_client, message)

    def from_server(self, message: Data) -> None:
        if self.is_open:
            self._add(self._read_server, message)

    def close(self, error: Exception | None = None) -> None:
        """With no `error`, the client has left. The first call counts."""
        if self.is_open:
            self.is_open = False
            self._steps.append(partial(self._context.run, self._end, error))
            self._context = type(self._context)()
        self.read()

    def read(self) -> None:
        while self._steps and self._lock.acquire(False):
            try:
                while self._steps:
                    self._steps.popleft()()
            except Exception as error:
                self.abandon(error)
            finally:
                self._lock.release()

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs this socket's records and nothing else."""
        self.is_open = False
        self._steps.clear()
        self._fail(error)

    def _add(self, read: Callable[[bytes], None], message: Data) -> None:
        # The caller may use a buffer again. A text is encoded later, since it cannot change.
        fixed = message if isinstance(message, str) else bytes(message)
        self._steps.append(partial(self._context.run, _read_encoded, read, fixed))

    @abstractmethod
    def _read_client(self, message: bytes) -> None: ...

    @abstractmethod
    def _read_server(self, message: bytes) -> None: ...

    @abstractmethod
    def _end(self, error: Exception | None) -> None: ...

    @abstractmethod
    def _fail(self, error: Exception) -> None: ...


def _read_encoded(read: Callable[[bytes], None], message: str | bytes) -> None:
    read(message.encode(errors="replace") if isinstance(message, str) else message)
