"""One use of one file: it answers calls, collects those that are sent, and writes the file at the end."""

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from asgi_recorder._apis import OTHER, dialect_by_shape, dialect_for_exchange, needs_shape
from asgi_recorder._apis.providers import MADE_UP_KEYS
from asgi_recorder._apis.session import Recording, SocketReplies
from asgi_recorder._apis.stand_in import MadeUp, StandIn
from asgi_recorder._apis.unread import is_unread_socket
from asgi_recorder._capture.call import Answer, Head
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.socket_tap import head_of_calls, query_of
from asgi_recorder._common.postgres_url import PostgresUrl, is_postgres_url
from asgi_recorder._exports.printable import one_line
from asgi_recorder._files.problems import BadFile
from asgi_recorder._playback.errors import PlaybackMiss
from asgi_recorder._playback.misses import address_of, why_not
from asgi_recorder._playback.recording import Collector, calls_for_file
from asgi_recorder._playback.socket_server import serve_in_thread
from asgi_recorder._playback.sockets import refusal_for, replies_class
from asgi_recorder._playback.sources import is_playback_file, read_calls, read_recorded_calls, write_whole
from asgi_recorder._playback.stand_ins import TOOL_POINTERS, as_answer, session_reply, worth_keeping
from asgi_recorder._playback.wire import request_of, secrets_of
from asgi_recorder._recordings import file, replies
from asgi_recorder._recordings.compare import Rules
from asgi_recorder._recordings.matching import Matcher
from asgi_recorder._recordings.recorded import Clock, Recorded, Reply, Request
from asgi_recorder._recordings.servers import Servers
from asgi_recorder._wire.decompress import Undecodable

MODES = ("play", "update", "record")
_CONVERT = "Record to another path, or make one with: asgi-recorder export --file FILE --format playback -o NEW.json"
_NOT_REROUTED = "The socket was opened before the block, or by a client whose sockets cannot be played."

Ignore = Iterable[str | re.Pattern[str]]


class Session:
    """It is the `Player` of the hooks, and its `sink` is one of their sinks. Any thread may use it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: str,
        ignore: Ignore,
        capture: Capture[InFlight],
        how_to_update: str,
        repeats: bool = False,
    ) -> None:
        """Raises `ValueError`. With `repeats`, a call that has been played may be played again."""
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
        self._url = PostgresUrl(os.fspath(path)) if is_postgres_url(path) else None
        self.path, self.mode = Path(self._url) if self._url else Path(path).expanduser().absolute(), mode
        self._capture, self._how_to_update, self._repeats = capture, how_to_update, repeats
        self._rules = Rules(ignore, capture.redact_text)
        self._matcher = Matcher(self._read(), self._rules)
        self._servers = Servers(self._matcher.calls, may_be_new=mode != "play")
        self._since, self._lock = time.time(), threading.Lock()
        self.sink = Collector(capture, is_on=mode != "play")
        self.misses: list[PlaybackMiss] = []
        self._played: set[Recorded] = set()

    def missing_keys(self) -> dict[str, str]:
        """The variables that an SDK wants before it makes a call, with made-up values, where they are not set."""
        if self.mode != "play":
            return {}
        paths = "".join(f"{call.request.path} " for call in self._matcher.calls)
        rows = [variables for in_path, variables in MADE_UP_KEYS if in_path in paths]
        unset = [row for row in rows if not any(os.environ.get(name) for name in row)]
        return {name: value for row in unset for name, value in row.items() if value}

    def hosts(self) -> set[str]:
        """Those that its calls reached over TLS, each with its port."""
        return {call.request.host for call in self._matcher.calls if call.request.host}

    def save(self) -> None:
        """Raises `ValueError` or `OSError`, and then leaves the file as it was."""
        if self.mode == "play":
            return
        collected = [one for one in self.sink.calls if not one.is_discarded]
        for fault in filter(None, [*self.sink.faults, *(one.fault for one in collected)]):
            raise ValueError(f"{self.path} was not written, since a call was lost ({type(fault).__name__}).") from fault
        secrets = list({secret for one in collected for secret in secrets_of(one.head, b"".join(one.request))})
        try:
            sent = [(one, one.recorded(self._since, secrets)) for one in collected]
        except Undecodable as reason:
            raise ValueError(f"{self.path} was not written, since a request cannot be read: {reason}.") from None
        for _, call in sent:
            call.request = self._servers.as_recorded(call.request)
        kept = set(worth_keeping([call for one, call in sent if self._is_played(one.head, call.request, call.reply)]))
        sent = [(one, call) for one, call in sent if call in kept]
        calls = calls_for_file(sent, Matcher(self._matcher.calls, self._rules), self._played)
        write_whole(self.path, file.to_bytes(calls, secrets))

    def may_answer(self, head: Head) -> bool:
        capture, scope = self._capture, head.scope()
        return self.mode != "record" and bool(capture.selects_calls(scope) or capture.is_marked_call(scope))

    def answer(self, head: Head, body: bytes) -> Answer | None:
        if made_up := session_reply(head):
            return as_answer(made_up, {})
        try:
            request = request_of(head, body, Clock.of(self._since, time.time()))
        except Undecodable as reason:
            if not self._capture.selects_calls(head.scope()):
                return None
            return self._miss(f"{head.method} {head.path}", [f"Its body cannot be read: {reason}."])
        if not self._is_played(head, request):
            return None
        stand_in = request.dialect.stand_in
        # A new call can be sent only in a session that the real server has opened.
        if (
            stand_in
            and self.mode == "update"
            and (stand_in.opens_session(request.sent) or stand_in.fixed_reply(request.sent))
        ):
            return None
        added = stand_in.reply_headers(request.sent) if stand_in else {}
        with self._lock:
            request = self._servers.as_recorded(request)
            if stand_in and (made_up := self._made_up(stand_in, request)):
                return as_answer(made_up, added)
            match = self._matcher.take(request) or (self._matcher.take_again(request) if self._repeats else None)
            match = match or (self._matcher.last_equal(request) if request.is_housekeeping else None)
            if not match:
                nearest = self._matcher.nearest(request) if self.mode == "play" else None
                exists = self._url or self.path.exists()
                lines = why_not(request, nearest, secrets_of(head, body)) if exists else ["It does not exist."]
                return self._miss(address_of(request), lines)
        try:
            headers, chunks = replies.chunks_of(reply := match.call.reply, request, match.values)
        except replies.Unplayable as reason:
            number = self._matcher.calls.index(match.call) + 1
            return self._miss(address_of(request), [f"Call {number} is the same, but cannot be played. {reason}"])
        self._played.add(match.call)
        return Answer(reply.status, list((headers | added).items()), chunks, reply.failure)

    def refuse(self, head: Head, why: str) -> Answer | None:
        """As `answer`, for a call that no file can have."""
        return self._miss(f"the WebSocket {one_line(head.path)}", [why])

    def replies_for(
        self, handshake: Head, tell: Callable[[Callable[[], Answer | None]], Answer | None]
    ) -> SocketReplies | None:
        """`None` for a socket that is to pass. `tell` is given each step that may miss, and must not raise."""
        head, kind = head_of_calls(handshake), replies_class(handshake)
        if kind is None or self.mode not in ("play", "update" if kind.can_share_socket else ""):
            return None
        if not (self.may_answer(head) or (is_unread_socket(head.path) and not self._capture.excludes(head.scope()))):
            return None
        recording = Recording(
            lambda body: tell(partial(self.answer, head, body)), lambda why: tell(partial(self.refuse, head, why))
        )
        return kind(recording, query_of(handshake))

    def plays_socket(self, head: Head) -> bool:
        """Only its own client could call the server for what the file lacks, so in `update` a socket is sent."""
        return self.mode == "play" and self.replies_for(head, _ending_at_a_miss) is not None

    def reroute(self, head: Head) -> socket.socket:
        """A miss there is raised when the block ends. The socket breaks at once, so that nobody waits on it."""
        replies = self.replies_for(head, _ending_at_a_miss)
        assert replies
        return serve_in_thread(replies, lambda error: self._note_fault(head, error))

    def stop_socket(self, head: Head) -> None:
        self.refuse(head, _NOT_REROUTED)

    def _note_fault(self, head: Head, error: Exception) -> None:
        with contextlib.suppress(PlaybackMiss):
            self.refuse(head, f"Playing it has failed with {type(error).__name__}.")

    def _read(self) -> list[Recorded]:
        try:
            if not (self._url or self.path.exists()):
                return []
            if self._url or not is_playback_file(self.path):
                self._how_to_update = (
                    f"{self._url or self.path} is no playback file, so it is not written over. {_CONVERT}"
                )
                if self.mode != "play":
                    raise ValueError(self._how_to_update)
            return read_recorded_calls(self._url) if self._url else read_calls(self.path)
        except BadFile:
            if self.mode == "record":  # which is how a damaged file is mended
                return []
            raise
        except OSError as error:
            raise ValueError(f"{self.path} cannot be read: {error.strerror}.") from None

    def _made_up(self, stand_in: StandIn, request: Request) -> MadeUp | None:
        """Records have no housekeeping. With tools that are made up, an agent tells its model of others than it did."""
        calls = self._matcher.calls
        if not (self.mode == "play" and calls and all(call.note for call in calls)):
            return stand_in.fixed_reply(request.sent)
        own = [call.request.body for call in calls if call.request.endpoint == request.endpoint]
        made_up = stand_in.fixed_reply(request.sent) or stand_in.set_up(request.sent, own)
        if made_up and made_up.lists_tools:
            self._rules.ignore_pointers(TOOL_POINTERS)
        return made_up

    def _is_played(self, head: Head, request: Request, reply: Reply | None = None) -> bool:
        """Any app may have a path such as `/api/chat`, or send a header that marks another API."""
        if request.api or not self._capture.selects_calls(head.scope()):
            return bool(request.api)
        body = request.body if isinstance(request.body, dict) else {}
        if needs_shape(head.path) and not self._capture.is_named(head.scope()):
            # Where the request alone does not tell, its reply did when it was recorded.
            said = reply and replies.read(reply, request).value
            is_known = dialect_by_shape(head.path, head.address, body, said, is_reply_telling=False) is not OTHER
            return is_known or any(call.request.path == head.path for call in self._matcher.calls)
        is_known = "model" in body or dialect_for_exchange(head.path, body, None) is not OTHER
        return bool(is_known or head.method == "GET" or self._capture.is_named(head.scope()))

    def _miss(self, address: str, why: list[str]) -> Answer | None:
        """It raises, or else lets the call be sent."""
        if self.mode == "play":
            lines = [f"{self._url or self.path} has no reply for this call to {address}.", *why, self._how_to_update]
            self.misses.append(miss := PlaybackMiss("\n".join(lines)))
            raise miss
        return None


def _ending_at_a_miss(step: Callable[[], Answer | None]) -> Answer | None:
    try:
        return step()
    except PlaybackMiss as miss:
        return refusal_for(miss)._replace(failure="broken")
