"""One try of one outbound request, whichever library sends it, for all the recorders that select it.

Nothing here fails a call.
"""

import _thread
import contextlib
import re
import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from asgi_recorder._capture.call_errors import for_record
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.cause import begin_call
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._runtime import garbage

Captures = Sequence[Capture[InFlight]]

_CARRIES_RECORDS = re.compile(b"OTel-OTLP-Exporter|^asgi-recorder-client$")
"""The user agents that export spans and read the feed. With a wide `include`, each record would lead to another."""


class Head(NamedTuple):
    """A request without its body."""

    method: str
    scheme: str
    host: str
    """Without the brackets of an IPv6 address."""
    port: int | None
    path: str
    """With its percent-escapes decoded."""
    query: bytes
    headers: list[tuple[bytes, bytes]]
    """With names in lower case."""

    @property
    def server(self) -> tuple[str, int]:
        return self.host, self.port or (443 if self.scheme == "https" else 80)


class Claim:
    """While it is entered, these recorders have been offered this request, and the layers below leave it to them.

    An httpx client may send through a transport of ours, and that through aiohttp.
    """

    def __init__(self, captures: Captures, head: Head) -> None:
        self.captures, self.head = captures, head

    def __enter__(self) -> None:
        self._outer = _claims.get()
        _claims.set((*self._outer, self))

    def __exit__(self, *details: object) -> None:
        self.captures = ()  # a task that was started meanwhile keeps its copy of the context
        # `reset` would raise when the garbage collector closes a coroutine, in another context.
        if self in _claims.get():
            _claims.set(self._outer)

    def covers(self, capture: Capture[InFlight], head: Head) -> bool:
        return capture in self.captures and (head.server, head.path) == (self.head.server, self.head.path)


_claims: ContextVar[tuple[Claim, ...]] = ContextVar("asgi_recorder_claims", default=())


def begin(captures: Captures, head: Head) -> "Call | None":
    """`None` if no recorder selects the request."""
    for name, value in head.headers:
        if name == b"user-agent" and _CARRIES_RECORDS.search(value):
            return None
    host, port = server = head.server
    scope = {
        "type": "http",
        "method": head.method,
        "scheme": head.scheme,
        "server": server,
        "root_path": "",
        "path": head.path,
        "query_string": head.query,
        "headers": head.headers,
    }
    upstream = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    claims, exchanges = _claims.get(), []
    for capture in captures:
        if claims and any(claim.covers(capture, head) for claim in claims):
            continue
        try:
            if capture.selects_outbound(scope):
                exchanges.append(begin_call(capture, scope, upstream))
        except Exception as error:
            capture.faults.report("internal", error)
    return Call(exchanges) if exchanges else None


class Call:
    """Takes the bytes as they are on the wire, less the chunked framing. No method raises or waits.

    If it is dropped before `end`, as with a response that is never closed, it ends as one that the caller left.
    """

    def __init__(self, exchanges: list[InFlight]) -> None:
        self.exchanges = exchanges
        self._finalizer = weakref.finalize(self, _end_abandoned, exchanges)
        self._finalizer.atexit = False
        garbage.watch()

    def request_data(self, chunk: bytes | bytearray | memoryview, is_last: bool) -> None:
        for exchange in self.exchanges:
            exchange.request_data(bytes(chunk), is_last)

    def request_cut(self) -> None:
        """The reply or an error came before the whole body was sent."""
        for exchange in self.exchanges:
            exchange.annotate({}, is_cut=True)

    def response_start(self, status: int, headers: Iterable[tuple[bytes, bytes]], is_decoded: bool = False) -> None:
        """`is_decoded`: the library has undone the body's Content-Encoding before `response_data` gets it."""
        kept = [(name, value) for name, value in headers if not (is_decoded and name.lower() == b"content-encoding")]
        for exchange in self.exchanges:
            exchange.response_start(status, kept)

    def response_data(self, chunk: bytes | bytearray | memoryview) -> None:
        # Drained before the caller has the chunk, since the time that the caller then takes is not the model's.
        for exchange in self.exchanges:
            if exchange.response_data(bytes(chunk)):
                exchange.drain()

    def end(self, error: BaseException | None = None, complete: bool = False) -> None:
        """The first call counts. A cancellation or an interrupt is the caller leaving, not a failure."""
        if not (complete or isinstance(error, Exception)) and garbage.is_collecting():
            self._finalizer()  # a generator that was dropped closes its response
        elif self._finalizer.detach():
            for exchange in self.exchanges:
                exchange.end(complete, for_record(error) if isinstance(error, Exception) else None)

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs the record and nothing else."""
        if self._finalizer.detach():
            for exchange in self.exchanges:
                exchange.abandon(error)


def _end_abandoned(exchanges: list[InFlight]) -> None:
    # The garbage collector may have interrupted code that holds one of our locks, or those of `threading`.
    with contextlib.suppress(RuntimeError):
        for exchange in exchanges:
            _thread.start_new_thread(exchange.end, ())
