"""A WebSocket as a row of calls, each told as the same call over HTTP would be."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Protocol


class CallWriter(Protocol):
    """Takes the reply of one call."""

    def response_start(self, status: int, headers: Iterable[tuple[bytes, bytes]], /) -> None: ...

    def response_data(self, chunk: bytes, /) -> None: ...

    def end(self, error: BaseException | None = None, complete: bool = False) -> None: ...


class SocketReplies(ABC):
    """The reverse of a `Session`, for one socket: it tells replies over HTTP as the server's messages."""

    @abstractmethod
    def request_in(self, message: bytes) -> bytes | None:
        """The body of the call that a client's message begins, if it begins one."""

    @abstractmethod
    def messages(self, asked: bytes, status: int, chunks: list[bytes]) -> list[bytes]:
        """In answer to the message `asked`."""

    @abstractmethod
    def for_server(self, message: bytes) -> bytes:
        """A client's message, for a server that has seen none of the calls that were answered here."""


class Session(ABC):
    """It is given whole messages, in the order in which they were sent. No message may make it raise."""

    replies: ClassVar[type[SocketReplies]]

    def __init__(self, begin: Callable[[bytes], CallWriter | None]) -> None:
        """`begin` takes the body of a request, and gives `None` for a call that is not to be recorded."""
        self._begin = begin

    @abstractmethod
    def from_client(self, message: bytes) -> None: ...

    @abstractmethod
    def from_server(self, message: bytes) -> None: ...

    @abstractmethod
    def close(self, error: Exception | None = None) -> None:
        """Ends the calls that are under way: with `error` as failed, and without it as left by the client."""
