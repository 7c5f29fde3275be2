"""One try of one outbound request, whichever library sends it, for all the recorders that select it.

Nothing here fails a call.
"""

import _thread
import contextlib
import gc
import re
import socket
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from .._record.socket_call import SocketCall
from .call_errors import for_record
from .marks import AnyHeaders

SELECTED_AS = "asgi_recorder.method"
"""In a scope, what the default rule takes for its method. A call over a WebSocket is a POST in all else."""

_CARRIES_RECORDS = re.compile(b"OTel-OTLP-Exporter|^asgi-recorder-client$")
"""The user agents that export spans and read the feed. With a wide `include`, each record would lead to another."""

_phases = OrderedDict.fromkeys(("start", "stop"))
_COLLECTING = OrderedDict.fromkeys(("stop", "start"))
_note_phase: Any = _phases.move_to_end
"""The garbage collector calls it with its phase. A callback in Python could swallow the host's KeyboardInterrupt."""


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
    proxy: tuple[str, int | None] | None = None
    """The one that it is sent through, where a hook knows that."""
    client: tuple[str, int] | None = None
    """Where it came from, for `proxy`."""
    socket: SocketCall | None = None
    """Of a call over a WebSocket."""
    is_rerouted: bool = False
    """Whether a hook has led its WebSocket to the player."""

    @property
    def server(self) -> tuple[str, int]:
        return self.host, self.port or (443 if self.scheme == "https" else 80)

    @property
    def address(self) -> str:
        host, port = self.server
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def scope(self) -> dict[str, Any]:
        """For `include` and `exclude`."""
        return {
            "type": "http",
            "method": self.method,
            "scheme": self.scheme,
            "server": self.server,
            "client": self.client,
            "root_path": "",
            "path": self.path,
            "query_string": self.query,
            "headers": self.headers,
            **({SELECTED_AS: "WEBSOCKET"} if self.socket else {}),
        }


class Exchange(Protocol):
    """What a call is written to: an `InFlight`, or under `run` a socket that leads to one."""

    def request_data(self, chunk: bytes, is_last: bool) -> None: ...
    def annotate(self, values: dict[str, Any], is_cut: bool = False) -> object: ...
    def response_start(self, status: int, headers: Any) -> None: ...
    def response_data(self, chunk: bytes) -> bool: ...
    def drain(self) -> None: ...
    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None: ...
    def discard(self) -> None: ...
    def abandon(self, error: Exception) -> None: ...


class Sink(Protocol):
    """One recorder, as those who carry calls see it. Two for the same recorder are equal."""

    def may_select(self, method: str, path: str, host: str, headers: AnyHeaders) -> object:
        """A cheap test, which is all that most requests pay."""

    def begin(self, head: Head) -> Exchange | None:
        """`None` for a request that it does not select. This may raise."""

    def report(self, error: Exception) -> None:
        """A fault of ours has cost a record."""


Sinks = Sequence[Sink]


class Answer(NamedTuple):
    """A recorded reply, to be given in place of the server's."""

    status: int
    """0 if no reply came."""
    headers: list[tuple[str, str]]
    """With names in lower case, and none about the body's length or coding."""
    chunks: list[bytes]
    """One for each event of a stream, or else the whole body."""
    failure: str | None = None
    """What follows the chunks, unless the reply is whole: `broken` for a connection lost or refused, or `timeout`."""


class Player(Protocol):
    def may_answer(self, head: Head) -> bool:
        """A cheap test. If it holds, the whole body is needed before anything is sent."""

    def answer(self, head: Head, body: bytes) -> Answer | None:
        """`None` if the request is to be sent. What it raises is no `Exception`, and must reach the caller."""


class LocalPlayer(Player, Protocol):
    """As the hooks have it. Its methods for a WebSocket take the head of the handshake."""

    def plays_socket(self, head: Head) -> bool: ...

    def reroute(self, head: Head) -> socket.socket:
        """A connection, without TLS, that it serves in the place of the request's server."""

    def stop_socket(self, head: Head) -> None:
        """For one that it plays, but that could not be rerouted. It raises, unless the socket may send."""


_Claim = set[tuple[Sink | Player, tuple[str, int], str]]
_claims: ContextVar[tuple[_Claim, ...]] = ContextVar("asgi_recorder_claims", default=())


@contextlib.contextmanager
def claiming(sinks: Sequence[Sink | Player], head: Head) -> Iterator[None]:
    """Meanwhile these recorders or players have been offered this request, and the layers below leave it to them.

    An httpx client may send through a transport of ours, and that through aiohttp.
    """
    outer, claim = _claims.get(), {(sink, head.server, head.path) for sink in sinks}
    _claims.set(claims := (*outer, claim))
    try:
        yield
    finally:
        claim.clear()  # a task that was started meanwhile keeps its copy of the context
        if _claims.get() is claims:  # the garbage collector closes a coroutine in another context
            _claims.set(outer)


def is_claimed(taker: Sink | Player, head: Head) -> bool:
    return any((taker, head.server, head.path) in claim for claim in _claims.get())


def begin(sinks: Sinks, head: Head) -> "Call | None":
    """`None` if no recorder selects the request."""
    return Call(exchanges) if (exchanges := exchanges_of(sinks, head)) else None


def exchanges_of(sinks: Sinks, head: Head) -> list[Exchange]:
    for name, value in head.headers:
        if name == b"user-agent" and _CARRIES_RECORDS.search(value):
            return []
    exchanges = []
    for sink in sinks:
        if is_claimed(sink, head):
            continue
        try:
            if (exchange := sink.begin(head)) is not None:
                exchanges.append(exchange)
        except Exception as error:
            sink.report(error)
    return exchanges


class Call:
    """Takes the bytes as they are on the wire, less the chunked framing. No method raises or waits.

    If it is dropped before `end`, as with a response that is never closed, it ends as one that the caller left.
    """

    def __init__(self, exchanges: list[Exchange]) -> None:
        self.exchanges, self.is_sent = exchanges, False
        self._finalizer = weakref.finalize(self, _end_abandoned, exchanges)
        self._finalizer.atexit = False
        if _note_phase not in gc.callbacks:
            gc.callbacks.append(_note_phase)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    def request_data(self, chunk: bytes | bytearray | memoryview, is_last: bool) -> None:
        self.is_sent |= is_last
        for exchange in self.exchanges:
            exchange.request_data(bytes(chunk), is_last)

    def request_cut(self) -> None:
        """No more of the request will be sent. Unless it is whole, the record says so."""
        for exchange in () if self.is_sent else self.exchanges:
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
        if not (complete or isinstance(error, Exception)) and _phases == _COLLECTING:
            self._finalizer()  # a generator that was dropped closes its response
        elif self._finalizer.detach():
            for exchange in self.exchanges:
                exchange.end(complete, for_record(error) if isinstance(error, Exception) else None)

    def discard(self) -> None:
        if self._finalizer.detach():
            for exchange in self.exchanges:
                exchange.discard()

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs the record and nothing else."""
        if self._finalizer.detach():
            for exchange in self.exchanges:
                exchange.abandon(error)

    def guard(self, step: Callable[..., object], *arguments: Any) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self.abandon(error)


def _end_abandoned(exchanges: list[Exchange]) -> None:
    # The garbage collector may have interrupted code that holds one of our locks, or those of `threading`.
    with contextlib.suppress(RuntimeError):
        for exchange in exchanges:
            _thread.start_new_thread(exchange.end, ())
