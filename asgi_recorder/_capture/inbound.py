"""The request that the host is serving, recorded or not, for `annotate` and for the calls that are made during it."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from starlette.types import Scope

from asgi_recorder._build.annotations import Annotations
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import SENDING_LAST, InFlight
from asgi_recorder._record.captured import Captured

_UNRECORDED_LIMIT = 64 * 1024
"""Of the annotations of a request that is not recorded, and so has no part of `max_bytes`."""


@dataclass(slots=True, eq=False)
class Inbound:
    scope: Scope | None
    """`None` once the app has returned. The host's tasks and timers may keep this object for much longer."""
    path: str
    root_path: str | None
    """Both as they came. Routers change them in the scope."""
    capture: Capture[InFlight]
    tap: InFlight | None
    captured: Captured | None
    """The tap's, or for a request that is not recorded, one that is made when a call needs an id for its cause."""
    annotations: Annotations | None = None

    def is_serving(self, scope: Scope) -> bool:
        """Whether a recorder further in is handling this same request. uvicorn may pass on the last one's context."""
        if (own := self.scope) is None:
            return False
        return own.get("headers") is scope.get("headers") or bool(self.tap and self.tap.state < SENDING_LAST)

    def annotate(self, values: dict[str, Any]) -> None:
        if self.tap and not self.tap.has_ended:
            self.annotations = self.tap.annotate(values)
        elif self.scope is not None:
            try:
                self.annotations = self.annotations or Annotations(min(self.capture.body_limit, _UNRECORDED_LIMIT))
                self.annotations.update(values, lambda growth: True)
            except Exception as error:
                self.capture.faults.report("internal", error)


current: ContextVar[Inbound | None] = ContextVar("asgi_recorder", default=None)


def annotate(**values: Any) -> None:
    """Adds JSON values to the record of the request being served, and to those of the calls that it goes on to make.

    Does nothing where there is no request. A dict under the key `config` becomes the `config` of the model's group.
    """
    if inbound := current.get():
        inbound.annotate(values)
