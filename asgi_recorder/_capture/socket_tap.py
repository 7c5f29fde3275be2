"""Gives a WebSocket's messages to the `Session` of its API, and that session's calls to the recorders."""

import _thread
import contextlib
import secrets
import uuid
import weakref
from collections.abc import Callable
from time import perf_counter
from urllib.parse import parse_qsl

from asgi_recorder._apis import session_for
from asgi_recorder._apis.paths import WEBSOCKET
from asgi_recorder._apis.session import Opened, Session
from asgi_recorder._build.credentials.find import MAX_QUERY_BYTES, in_subprotocols
from asgi_recorder._capture.budget import Budget
from asgi_recorder._capture.call import Call, Head, Sinks, exchanges_of
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._capture.socket import HandshakeRefused, Socket
from asgi_recorder._common import jsonlib
from asgi_recorder._record.socket_call import SocketCall

_STEP_BYTES = 4096
"""Memory is reserved in such steps, so that most messages take no lock."""


def head_of_calls(handshake: Head) -> Head:
    """The headers are not kept, but a secret among them is then known where a reply quotes it."""
    offered = b",".join(value for name, value in handshake.headers if name == b"sec-websocket-protocol")
    keys = [(b"subprotocol-secret", key.encode("latin-1")) for key in in_subprotocols(offered.decode("latin-1"))]
    headers = [*handshake.headers, *keys, (b"content-type", b"application/json")]
    return handshake._replace(method="POST", headers=headers, socket=SocketCall())


def query_of(head: Head) -> dict[str, str]:
    return dict(parse_qsl(head.query[:MAX_QUERY_BYTES].decode("latin-1")))


def open_tap(handshake: Head, sinks: Callable[[], Sinks]) -> "SocketTap | None":
    """`None` if no call on this socket could be recorded. Recorders may come and go while it is open."""
    if session := session_for(handshake.path, query_of(handshake)):
        is_wanted = any(sink.may_select(WEBSOCKET, handshake.path, handshake.host, ()) for sink in sinks())
        return SocketTap(session, head_of_calls(handshake), sinks) if is_wanted else None
    for sink in sinks():
        if isinstance(sink, CaptureSink):
            sink.count_unread(head_of_calls(handshake))
    return None


class _Call(Call):
    socket: SocketCall

    def note_generating(self, is_generating: bool) -> None:
        self.socket.generated_at = None if is_generating else self.socket.generated_at or perf_counter()


class _Calls:
    """Apart from the tap, so that a tap that is dropped is freed at once."""

    def __init__(self, head: Head, sinks: Callable[[], Sinks], run_id: str) -> None:
        self._head, self._sinks, self._run_id = head, sinks, run_id
        self.open: weakref.WeakSet[Call] = weakref.WeakSet()

    def begin(self, waited: float | None) -> _Call:
        socket = SocketCall(self._run_id, waited)
        self.open.add(call := _Call(exchanges_of(self._sinks(), self._head._replace(socket=socket))))
        call.socket = socket
        return call


class SocketTap(Socket):
    def __init__(self, session: type[Session], head: Head, sinks: Callable[[], Sinks]) -> None:
        super().__init__()
        key = dict(head.headers).get(b"sec-websocket-key", b"").decode("latin-1") or secrets.token_hex()
        id = uuid.uuid5(uuid.NAMESPACE_OID, key).hex
        captures = {sink.capture for sink in sinks() if isinstance(sink, CaptureSink)}
        self._sinks, self._calls = sinks, _Calls(head, sinks, id if session.is_one_run else "")
        keeps_media = any(capture.media_limit for capture in captures)
        self._session: Session | None = session(Opened(self._calls.begin, query_of(head), id, keeps_media))
        self._head, self._fallback_statuses, self._size = head, session.fallback_statuses, 0
        self._reserved = {capture.budget: 0 for capture in captures}
        self._finalizer = weakref.finalize(self, _release_later, self._reserved)
        self._finalizer.atexit = False

    def begin_refused(self, status: int) -> Call | None:
        """The call that stands for a handshake that got this status, with its request. `None` if it is no failure."""
        if status < 400 or status in self._fallback_statuses:
            return None
        query, call = query_of(self._head), self._calls.begin(None)
        model = query.get("model") or query.get("deployment")
        call.request_data(jsonlib.dumps({"model": model} if model else {}), True)
        return call

    def _read_client(self, message: bytes) -> None:
        if session := self._session:
            session.from_client(message)
            self._reserve(session)

    def _read_server(self, message: bytes) -> None:
        if session := self._session:
            session.from_server(message)
            self._reserve(session)

    def _end(self, error: Exception | None) -> None:
        if isinstance(error, HandshakeRefused):
            if call := self.begin_refused(error.status):
                call.response_start(error.status, error.headers)
                call.response_data(error.body)
                call.end(error.__cause__, complete=True)
        elif self._session:
            self._session.close(error)
        self._forget()

    def _fail(self, error: Exception) -> None:
        if not (calls := [call for call in self._calls.open if call.is_open]):
            for sink in self._sinks():
                sink.report(error)
        for call in calls:
            call.abandon(error)
        self._forget()

    def _forget(self) -> None:
        self._session = None
        if self._finalizer.detach():
            _release(self._reserved)

    def _reserve(self, session: Session) -> None:
        while (size := -(-session.size // _STEP_BYTES) * _STEP_BYTES) != self._size:
            if all(self._reserve_in(budget, size) for budget in self._reserved):
                self._size = size
            else:
                self._size = -1
                session.shrink()

    def _reserve_in(self, budget: Budget, size: int) -> bool:
        if is_reserved := budget.reserve_for_socket(size - self._reserved[budget]):
            self._reserved[budget] = size
        return is_reserved


def _release(reserved: dict[Budget, int]) -> None:
    for budget, size in reserved.items():
        budget.reserve_for_socket(-size)


def _release_later(reserved: dict[Budget, int]) -> None:
    # The garbage collector may have interrupted code that holds a budget's lock.
    with contextlib.suppress(RuntimeError):
        if any(reserved.values()):
            _thread.start_new_thread(_release, (reserved,))
