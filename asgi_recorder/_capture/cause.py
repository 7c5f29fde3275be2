"""Begins the exchange of an outbound call, and ties it to the inbound request during which it is made."""

from dataclasses import dataclass, field
from functools import partial

from starlette.types import Scope

from asgi_recorder._apis import OTHER, dialect_for_path, needs_shape
from asgi_recorder._apis.sorting import Sort
from asgi_recorder._apis.unread import is_provider, may_cost
from asgi_recorder._build.annotations import Annotations
from asgi_recorder._build.credentials import fingerprints
from asgi_recorder._build.run_ids import sent_run_id
from asgi_recorder._capture.annotated import blocks
from asgi_recorder._capture.call import Exchange, Head
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.inbound import Inbound, current
from asgi_recorder._capture.marks import AnyHeaders
from asgi_recorder._capture.undecided import Undecided
from asgi_recorder._record.captured import OVERHEAD, Captured, Cause, Served
from asgi_recorder._record.record import label, url_of
from asgi_recorder._record.unread import MAX_ANNOTATION_BYTES


@dataclass(frozen=True, slots=True)
class CaptureSink:
    """A recorder as the `Sink` of calls."""

    capture: Capture[InFlight]
    is_inbound: bool = False
    """As the calls through `proxy` are."""
    only_model_calls: bool = False
    """Leaves out a call to a path that any app may have, such as `/api/chat`, unless its bodies are a model's."""
    command_id: str | None = None
    """Of the command under `run`."""
    takes_late_calls: bool = field(default=False, compare=False)
    """Only the hooks can tell a task that a request has left behind from a queue's worker that it has started."""

    def __post_init__(self) -> None:
        Inbound.are_calls_recorded = True

    def may_select(self, method: str, path: str, host: str, headers: AnyHeaders) -> object:
        return self.capture.may_select_outbound({"method": method, "path": path}) or (
            method == "POST" and (is_provider(host) or self.capture.has_mark(headers))
        )

    def begin(self, head: Head) -> Exchange | None:
        if self.capture.selects_outbound(scope := head.scope()):
            return self._begin(head, scope)
        if head.method == "POST" and self.capture.is_marked(scope):
            return Undecided(partial(self._begin_marked, head, scope), self.report)
        if head.method == "POST" and dialect_for_path(head.path) is OTHER:
            self.count_unread(head)
        return None

    def _begin_marked(self, head: Head, scope: Scope, sort: Sort) -> InFlight | None:
        if sort is Sort.OTHER and dialect_for_path(head.path) is OTHER:
            self.count_unread(head)
        return self._begin(head, scope) if sort is Sort.CALL else None

    def _begin(self, head: Head, scope: Scope) -> InFlight:
        captured = self.capture.captured_from(scope)
        captured.upstream, captured.is_outbound = head.address, not self.is_inbound
        captured.needs_known_api = not self.capture.is_named(scope) and (
            self.only_model_calls or needs_shape(head.path)
        )
        captured.command_id = self.command_id
        captured.collectors = tuple(self.capture.collectors)
        captured.is_needed = bool(captured.collectors) or captured.needs_known_api
        captured.note_socket(head.socket)
        if inbound := self._inbound():
            self.tie(captured, inbound)
        return InFlight(self.capture, captured, head.query, _annotations(inbound))

    def tie(self, call: Captured, inbound: Inbound) -> None:
        call.served = self._served(inbound)
        _set_cause(call, inbound, call.served.is_excluded)
        self._note_gateway(call, inbound)

    def count_unread(self, head: Head) -> None:
        """Of a call that no dialect reads, if it goes to a provider. Nothing of it is held. This may raise."""
        capture = self.capture
        if not (capture.counts_unread and may_cost(head.host, head.path)) or capture.excludes(scope := head.scope()):
            return
        captured, annotations = capture.captured_from(scope), Annotations(MAX_ANNOTATION_BYTES)
        captured.upstream, captured.is_outbound, captured.command_id = (
            head.address,
            not self.is_inbound,
            self.command_id,
        )
        captured.is_unread, captured.is_needed, captured.held = True, True, OVERHEAD
        if inbound := self._inbound():
            _set_cause(captured, inbound, self._is_excluded(inbound))
        for given in _annotations(inbound):
            annotations.update(given, lambda growth: True)
        annotations.write_to(captured)
        if capture.ended.put(captured, None):
            capture.ended.advance(OVERHEAD)

    def report(self, error: Exception) -> None:
        self.capture.faults.report("internal", error)

    def _inbound(self) -> Inbound | None:
        """The request that a call which begins now is made for."""
        if (inbound := current.get()) and inbound.returned_at:
            return inbound if self.takes_late_calls and inbound.takes_late_call(blocks.get()) else None
        return inbound

    def _is_excluded(self, inbound: Inbound) -> bool:
        return any(_excludes(one, inbound) for one in {self.capture, inbound.capture})

    def _note_gateway(self, call: Captured, inbound: Inbound) -> None:
        request = inbound.head()
        if call.is_outbound and inbound.capture is self.capture:
            if request.gateway is None and inbound.tap and not inbound.tap.has_ended:
                request.gateway = {}
            call.gateway = request.gateway

    def _served(self, inbound: Inbound) -> Served:
        tap = inbound.tap if inbound.capture is self.capture else None
        if (served := inbound.served.get(self.capture)) is None:
            is_excluded = self._is_excluded(inbound)
            is_settled = bool(inbound.returned_at or (tap and tap.has_ended))
            served = inbound.served.setdefault(self.capture, Served(None, is_excluded, is_settled=is_settled))
        served.candidate = inbound.candidate if tap else None
        if tap and not tap.has_ended:
            inbound.head().served = served
        if tap is None or served.candidate:
            self.capture.requests[inbound.head().id] = served
            served.request = inbound.so_far()
            if inbound.returned_at and not served.request.end_time:  # it has just ended, in another thread
                served.request = inbound.so_far()
        return served


def _set_cause(call: Captured, inbound: Inbound, is_excluded: bool) -> None:
    request = inbound.head()
    url = None if is_excluded else url_of(request.root_path, request.path)
    call.cause = Cause(request.id, label(request.method), url, sent_run_id(request.request_headers) or request.id)
    # Its record is also scrubbed of the request's keys, which may be annotated.
    call.fingerprints = fingerprints.join(call.fingerprints, request.fingerprints)


def _annotations(inbound: Inbound | None) -> list[Annotations]:
    return inbound.values_for_call(blocks.get()) if inbound else [block.values for block in blocks.get()]


def _excludes(capture: Capture[InFlight], inbound: Inbound) -> bool:
    """Once the app has returned, a rule that is a function could no longer be given the whole scope."""
    is_unknown = inbound.returned_at and capture.excludes_by_function
    return bool(is_unknown or capture.excludes(inbound.as_it_came()))
