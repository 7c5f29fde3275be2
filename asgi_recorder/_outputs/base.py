"""The interface of what takes finished records out of the process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.queues import WriteQueue

Collector = Callable[[Stored], None]


class Origin(NamedTuple):
    """What outputs need to know of an exchange beyond its record."""

    is_sampled: bool
    loop: Any
    """The event loop that served it."""
    parent_span: Any
    collectors: tuple[Collector, ...] = ()
    """Of the `capture()` blocks that were open when it began."""


class Output(ABC):
    counts_every_exchange = False
    """Whether it also gets those that sampling or `redact` dropped, with no text that `redact` has not passed."""
    queue: WriteQueue[Any] | None = None
    """Where records wait to be written."""

    @abstractmethod
    def send(self, stored: Stored, origin: Origin) -> None:
        """Called from any thread, often the event loop's, so it must not wait."""
