"""One WebSocket as its carriers see it: the middleware, a hook or the proxy. No method raises.

A carrier adds a message before it sends it, so that its answer cannot come first, and calls `read` once it is sent. A
socket may have a thread for each direction. Whichever is reading then reads the other's messages too.

A large message is read by a thread of its own, with those that come meanwhile, so that it is passed on at once. Where
that thread falls far behind, the carrier waits for it, since records would else be lost.
"""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from functools import partial
from typing import NamedTuple

Data = str | bytes | bytearray | memoryview

_LARGE_BYTES = 512 * 1024
_MAX_WAITING_BYTES = 16 * 2**20
"""Behind the message that a thread is reading."""
_STEP_BYTES = 8192
"""Counted for each message besides its own size, which also keeps their number small."""
_MAX_THREADS = 2
_WAIT_SECONDS = 5.0

_threads: list[threading.Thread] = []


def is_reading_aside() -> bool:
    return any(thread.is_alive() for thread in _threads)


def wait_for_sockets() -> None:
    """Until the large messages that have passed so far are read."""
    for thread in _threads.copy():
        if thread is not threading.current_thread():
            thread.join(_WAIT_SECONDS)


class _Step(NamedTuple):
    take: Callable[[], None]
    size: int


class WebSocketClosed(Exception):
    """By the server, or by the network."""

    @classmethod
    def by(cls, who: str, code: int | None = None, reason: str = "") -> "WebSocketClosed":
        detail = f" ({code}{': ' if reason else ''}{reason})" if code else ""
        return cls(f"{who} closed the WebSocket before the reply ended{detail}.")


class HandshakeRefused(Exception):
    """The server's reply in the place of a socket. A carrier gives it to `close`."""

    def __init__(self, status: int, headers: Iterable[tuple[bytes, bytes]] = (), body: bytes = b"") -> None:
        self.status, self.headers, self.body = status, list(headers), body


class Socket(ABC):
    def __init__(self) -> None:
        self.is_open = True
        self.may_read_aside = True
        """False in the recorder's own process, where a message has been passed on before it is seen."""
        self._steps: deque[_Step] = deque()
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
            self._steps.append(_Step(partial(self._context.run, self._end, error), 0))
            self._context = Context()
        self.read()

    def read(self) -> None:
        self._read(self.may_read_aside)

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs this socket's records and nothing else."""
        self.is_open = False
        self._steps.clear()
        with contextlib.suppress(Exception):
            self._fail(error)

    def _read(self, may_read_aside: bool) -> None:
        while self._steps and (self._lock.acquire(False) or self._wait_if_far_behind()):
            if not self._take_steps(may_read_aside):
                return

    def _take_steps(self, may_read_aside: bool) -> bool:
        """With the lock, which it releases. False if it has passed the lock on to a thread."""
        has_lock = True
        try:
            while self._steps and has_lock:
                if may_read_aside and self._steps[0].size > _LARGE_BYTES and self._start_thread():
                    has_lock = False
                else:
                    self._steps.popleft().take()
        except Exception as error:
            self.abandon(error)
        finally:
            if has_lock:
                self._lock.release()
        return has_lock

    def _start_thread(self) -> bool:
        def read() -> None:
            time.sleep(0.001)  # lets the carrier go on, which would else wait for the GIL
            self._take_steps(False)
            self._read(False)

        _threads[:] = [thread for thread in _threads if thread.is_alive()]
        if len(_threads) >= _MAX_THREADS:
            return False
        try:
            (thread := threading.Thread(target=read, name="asgi-recorder socket", daemon=False)).start()
        except RuntimeError:  # the interpreter is shutting down
            return False
        _threads.append(thread)
        return True

    def _wait_if_far_behind(self) -> bool:
        """True once it has the lock."""
        waiting = sum(step.size + _STEP_BYTES for step in self._steps.copy())
        if waiting <= _MAX_WAITING_BYTES:
            return False
        if not (has_lock := self._lock.acquire(timeout=_WAIT_SECONDS)):
            self.abandon(TimeoutError("The thread that reads this socket's messages has stopped."))
        return has_lock

    def _add(self, read: Callable[[bytes], None], message: Data) -> None:
        # The caller may use a buffer again. A text is encoded later, since it cannot change.
        fixed = message if isinstance(message, str) else bytes(message)
        self._steps.append(_Step(partial(self._context.run, _read_encoded, read, fixed), len(fixed)))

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
