"""The request that the host is serving, recorded or not, for `annotate` and for the calls that are made during it.

Whether a request will call a model is not known when it begins. So once the process records any outbound call, each
request's status and end are noted. All else is done when its first call begins.
"""

import math
import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter, time
from typing import Any, ClassVar

from starlette.types import Message, Receive, Scope, Send

from asgi_recorder._build import errors
from asgi_recorder._build.annotations import Annotations
from asgi_recorder._build.headers import keep_of_reply
from asgi_recorder._capture import annotated
from asgi_recorder._capture.annotated import Block
from asgi_recorder._capture.asgi import BODY_MESSAGES, is_read_once
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import ENDED, SENDING_LAST, InFlight
from asgi_recorder._record.captured import OVERHEAD, Captured, Served

LATE_SECONDS = 60.0
"""A task that a request has started may begin calls for it this long after the app has returned."""


@dataclass(slots=True, eq=False)
class Inbound:
    are_calls_recorded: ClassVar[bool] = False

    scope: Scope | None
    """The host's tasks and timers may keep this object for long, so little of it is left once the app has returned."""
    path: str
    root_path: str | None
    """Both as they came. Routers change them in the scope."""
    capture: Capture[InFlight]
    tap: InFlight | None
    captured: Captured | None
    """The tap's, or for a request that is not recorded, one that is made when a call needs it."""
    blocks: tuple[Block, ...]
    """Those that it began in."""
    start_time: float
    annotations: Annotations | None = None
    served: dict[Capture[InFlight], Served] = field(default_factory=dict)
    """For each recorder that has a call of it."""
    returned_at: float | None = None
    candidate: Captured | None = None
    """As in `Served`."""

    # Of a request that is not recorded. `Watch` sets them.
    is_watched: bool = False
    status: int = 0
    reply_headers: Any = ()
    end_time: float | None = None
    is_complete: bool = False
    has_client_left: bool = False
    """Whether a send was refused. The exception that follows is no failure of the app's."""

    def is_serving(self, scope: Scope) -> bool:
        """Whether a recorder further in is handling this same request. uvicorn may pass on the last one's context."""
        if (own := self.scope) is None or self.returned_at:
            return False
        return own.get("headers") is scope.get("headers") or bool(self.tap and self.tap.state < SENDING_LAST)

    def takes_late_call(self, blocks: Sequence[Block]) -> bool:
        """A block that names a run after the request has ended is another job."""
        ended = self.returned_at or math.inf
        is_other_job = any(block.names_run and block.opened_at > ended for block in blocks)
        return self.scope is not None and perf_counter() - ended < LATE_SECONDS and not is_other_job

    def annotate(self, values: dict[str, Any] | Annotations) -> None:
        if self.tap and not self.tap.has_ended:
            self.annotations = self.tap.annotate(values)
        elif not self.returned_at:
            try:
                self.annotations = self.annotations or Annotations(min(self.capture.body_limit, annotated.LIMIT))
                self.annotations.update(values, lambda growth: True)
            except Exception as error:
                self.capture.faults.report("internal", error)

    def values_for_call(self, blocks: Sequence[Block]) -> list[Annotations]:
        """Later ones win. Its own annotations have those of the blocks that it began in."""
        own = [self.annotations] if self.annotations else []
        return own + [block.values for block in blocks if block not in self.blocks]

    def as_it_came(self) -> dict[str, Any]:
        """A WebSocket's scope has no method."""
        return {"method": "GET", **(self.scope or {}), "path": self.path, "root_path": self.root_path or ""}

    def head(self) -> Captured:
        if self.captured is None:
            scope = self.as_it_came()
            made = self.capture.captured_from(scope | {"headers": ()} if is_read_once(scope.get("headers")) else scope)
            made.started_at, made.start_time = time() - (perf_counter() - self.start_time), self.start_time
            self.captured = self.captured or made  # another of its threads may have been here meanwhile
        return self.captured

    def so_far(self) -> Captured:
        copy = self.head().without_bodies()
        if not self.tap:
            copy.status, copy.is_complete = self.status, self.is_complete or not self.is_watched
            copy.response_headers = keep_of_reply(() if is_read_once(self.reply_headers) else self.reply_headers)
        copy.end_time = self.returned_at and (self.end_time or copy.end_time or self.returned_at)
        copy.held = OVERHEAD + len(copy.exception or b"")
        if self.annotations:
            self.annotations.write_to(copy)
        return copy

    def end(self, error: BaseException | None) -> None:
        """When the app has returned, or has raised."""
        failure = error if isinstance(error, Exception) else None
        if self.tap and self.tap.state is not ENDED:
            self.tap.end(error=failure if error else errors.incomplete_reply())
        self.returned_at = perf_counter()
        if not (self.are_calls_recorded and (scope := self.scope)):
            self.scope = self.annotations = self.captured = self.candidate = None
            return
        query = scope.get("query_string") or b""
        try:
            if self.is_watched and not (error or self.end_time):
                failure = errors.incomplete_reply()
            if self.tap:
                self.captured = self.head().without_bodies()
            if failure and (self.head().is_complete if self.tap else not self.has_client_left):
                self.head().exception = errors.from_exception(failure, self.head().fingerprints, query)
            for capture, served in list(self.served.items()) if self.served else ():
                if served.request:
                    served.request = self.so_far()
                    capture.ended.put_request(served)
        except Exception as fault:
            self.capture.faults.report("internal", fault)
        finally:
            self.scope = {"method": scope.get("method", "GET"), "query_string": query, "headers": scope.get("headers")}


class Watch:
    """Passes on the messages of a request that is not recorded, and notes how its reply goes."""

    __slots__ = ("_inbound", "_receive", "_send")

    def __init__(self, inbound: Inbound, receive: Receive, send: Send) -> None:
        self._inbound, self._receive, self._send, inbound.is_watched = inbound, receive, send, True

    async def receive(self) -> Message:
        message = await self._receive()
        if message.get("type") == "http.disconnect" and not self._inbound.end_time:
            self._inbound.end_time = perf_counter()
        return message

    async def send(self, message: Message) -> None:
        inbound = self._inbound
        if (kind := message.get("type")) == "http.response.start":
            inbound.status, inbound.reply_headers = message.get("status", 0), message.get("headers") or ()
        elif kind in BODY_MESSAGES and not (inbound.end_time or message.get("more_body")):
            inbound.end_time, inbound.is_complete = perf_counter(), True
        try:
            await self._send(message)
        except OSError:  # how servers of ASGI 2.4 say that the client has gone
            inbound.end_time, inbound.is_complete, inbound.has_client_left = perf_counter(), False, True
            raise


current: ContextVar[Inbound | None] = ContextVar("asgi_recorder", default=None)


def own_blocks(scope: Scope) -> tuple[Block, ...]:
    """For a request that begins. uvicorn may have given it the context of the last one on its connection."""
    last = current.get()
    since = 0 if last is None or last.is_serving(scope) else last.returned_at or last.end_time or math.inf
    return tuple(block for block in annotated.blocks.get() if block.is_open and block.opened_at > since)


def _forget_context() -> None:
    """A pool's process outlives the request and the block in which it was forked."""
    current.set(None)
    annotated.blocks.set(())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_context)


def annotate(**values: Any) -> None:
    """Adds JSON values to the record of the request being served, and to those of the calls that it goes on to make.

    Does nothing where there is no request. A dict under the key `config` becomes the `config` of the model's group.
    """
    if inbound := current.get():
        inbound.annotate(values)
