"""The interface of what takes finished records out of the process."""

from typing import Any

from asgi_recorder._record.captured import Headers
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.queues import WriteQueue


class Output:
    counts_every_exchange = False
    """Whether it also gets those that sampling or `redact` dropped, with no text that `redact` has not passed."""
    queue: WriteQueue[tuple[Stored, Any]] | None = None
    """Where records wait to be written, each with its context. An output that has none has a `send` of its own."""

    def context(self, known: Any, headers: Headers) -> Any:
        """What `send` needs from the request's own context. Called when it starts, and again when its reply does."""
        return None

    def send(self, stored: Stored, context: Any) -> None:
        """Called from any thread, often the event loop's, so it must not wait."""
        assert self.queue
        self.queue.put((stored, context), stored.size)

    def refresh(self) -> None:
        """Called when an exchange has been stored or dropped."""
