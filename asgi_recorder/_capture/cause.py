"""Begins the exchange of an outbound call, and ties it to the inbound request during which it is made."""

from dataclasses import dataclass

from starlette.types import Scope

from asgi_recorder._build.credentials import fingerprints
from asgi_recorder._build.headers import WEBSOCKET
from asgi_recorder._build.run_ids import sent_run_id
from asgi_recorder._capture.asgi import is_read_once
from asgi_recorder._capture.call import Head
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.inbound import Inbound, current
from asgi_recorder._record.captured import Captured, Cause
from asgi_recorder._record.record import label, url_of


@dataclass(frozen=True, slots=True)
class CaptureSink:
    """A recorder as the `Sink` of calls."""

    capture: Capture[InFlight]
    is_inbound: bool = False
    """As the calls through `proxy` are."""
    only_model_calls: bool = False
    """Leaves out a call to a path that any app may have, such as `/api/chat`, unless its bodies are a model's."""

    def may_select(self, method: str, path: str) -> object:
        return self.capture.may_select_outbound({"method": method, "path": path})

    def begin(self, head: Head) -> InFlight | None:
        if not self.capture.selects_outbound(scope := head.scope()):
            return None
        captured = self.capture.captured_from(scope)
        captured.upstream, captured.is_outbound = head.address, not self.is_inbound
        captured.needs_known_api = self.only_model_calls and not self.capture.is_named(scope)
        captured.collectors = tuple(self.capture.collectors)
        captured.is_needed = bool(captured.collectors) or captured.needs_known_api
        if head.is_websocket:
            captured.request_headers[WEBSOCKET] = b""
        if (inbound := current.get()) and (served := inbound.scope) is not None:
            self._set_cause(captured, inbound, served)
        call = InFlight(self.capture, captured, head.query)
        if inbound and (annotations := inbound.annotations):
            call.annotate(annotations)
        return call

    def report(self, error: Exception) -> None:
        self.capture.faults.report("internal", error)

    def _set_cause(self, call: Captured, inbound: Inbound, scope: Scope) -> None:
        scope = {**scope, "path": inbound.path, "root_path": inbound.root_path or ""}
        if (request := inbound.captured) is None:
            made = inbound.capture.captured_from(
                scope | {"headers": ()} if is_read_once(scope.get("headers")) else scope
            )
            request = inbound.captured = inbound.captured or made  # another of its threads may have been here meanwhile
        is_excluded = any(one.excludes(scope) for one in {self.capture, inbound.capture})
        url = None if is_excluded else url_of(request.root_path, request.path)
        call.cause = Cause(request.id, label(request.method), url, sent_run_id(request.request_headers) or request.id)
        # Its record is also scrubbed of the request's keys, which may be annotated.
        call.fingerprints = fingerprints.join(call.fingerprints, request.fingerprints)
        if call.is_outbound and inbound.capture is self.capture:
            if request.gateway is None and inbound.tap and not inbound.tap.has_ended:
                request.gateway = {}
            call.gateway = request.gateway
