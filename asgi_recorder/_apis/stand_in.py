"""What playback needs to stand in for the server of an API that has no path."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]


class MadeUp(NamedTuple):
    status: int
    body: Json | None = None
    lists_tools: bool = False
    """Whether it gives an agent tools whose real descriptions are unknown."""


class StandIn(ABC):
    """Its methods are given requests as they were sent, but for those that are said to be in one form."""

    @abstractmethod
    def in_one_form(self, request: Json) -> Json:
        """Without what differs between two runs, such as its id."""

    @abstractmethod
    def addressed(self, message: Json, request: Json) -> Json:
        """A recorded reply, or one event of it, as it would be for this request."""

    @abstractmethod
    def reply_headers(self, request: Json) -> dict[str, str]:
        """Those that a client needs and a file does not keep."""

    @abstractmethod
    def opens_session(self, request: Json) -> bool:
        """Whether the server must have had this request before it takes any other."""

    @abstractmethod
    def fixed_reply(self, request: Json) -> MadeUp | None:
        """For a message that always has the same reply. No file keeps those."""

    @abstractmethod
    def session_reply(self, method: str, headers: Mapping[bytes, bytes]) -> MadeUp | None:
        """For a request with no body that is about a session which playback has opened."""

    @abstractmethod
    def set_up(self, request: Json, calls: Sequence[Json]) -> MadeUp | None:
        """For housekeeping, where only the server's `calls` were recorded. Those are in one form."""
