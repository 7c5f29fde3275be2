"""A WebSocket as a row of calls, each told as the same call over HTTP would be."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Protocol


class CallWriter(Protocol):
    """Takes the reply of one call."""

    def response_start(self, status: int, headers: Iterable[tuple[bytes, bytes]], /) -> None: ...

    def response_data(self, chunk: bytes, /) -> None: ...

    def end(self, error: BaseException | None = None, complete: bool = False) -> None: ...


class Session(ABC):
    """It is given whole messages, in the order in which they were sent. No message may make it raise."""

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
