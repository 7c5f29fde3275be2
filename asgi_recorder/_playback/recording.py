"""Collects a run's calls as they go over the wire, and makes of them the calls that its file is to have."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

from asgi_recorder._apis.sorting import Sort
from asgi_recorder._build.credentials import find
from asgi_recorder._capture.call import Exchange, Head
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.marks import AnyHeaders
from asgi_recorder._capture.undecided import Undecided
from asgi_recorder._common import jsonlib
from asgi_recorder._playback.wire import Headers, reply_of, request_of
from asgi_recorder._recordings import replies
from asgi_recorder._recordings.matching import Matcher
from asgi_recorder._recordings.recorded import Clock, Recorded, Reply

_OF_ONE_REPLY = ("id", "created", "created_at", "responseId", "createTime", "system_fingerprint", "obfuscation")
"""The members at the top of a reply that differ each time, though it says the same."""


@dataclass
class Collected:
    """One call, as the `Exchange` that a hook writes to."""

    head: Head
    started_at: float = field(default_factory=time.time)
    ended_at: float = math.inf
    request: list[bytes] = field(default_factory=list)
    status: int = 0
    headers: Headers = field(default_factory=list)
    response: list[bytes] = field(default_factory=list)
    is_complete: bool = False
    error: str | None = None
    """The name of its class."""
    is_discarded: bool = False
    fault: Exception | None = None

    def request_data(self, chunk: bytes, is_last: bool) -> None:
        self.request.append(chunk)

    def annotate(self, values: dict[str, Any], is_cut: bool = False) -> None:
        pass

    def response_start(self, status: int, headers: Any) -> None:
        self.status, self.headers = status, list(headers)

    def response_data(self, chunk: bytes) -> bool:
        self.response.append(chunk)
        return False

    def drain(self) -> None:
        pass

    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None:
        self.ended_at, self.is_complete = time.time(), is_complete
        self.error = None if error is None else type(error).__name__

    def discard(self) -> None:
        self.is_discarded = True

    def abandon(self, error: Exception) -> None:
        self.fault = error

    def recorded(self, since: float, secrets: list[str]) -> Recorded:
        request = request_of(self.head, b"".join(self.request), Clock.of(since, self.started_at))
        reply = reply_of(self.status, self.headers, b"".join(self.response))
        read = replies.read(reply, request)
        has_all = self.is_complete or read.closed or not (read.streamed or read.value is None or reply.is_binary)
        if self.error and not read.closed:
            reply.failure = "timeout" if "timeout" in self.error.lower() else "broken"
        elif not has_all:  # its caller left, and the rest is unknown
            reply.failure = "broken" if self.status else "timeout"
        # A key that a model writes out a few characters at a time would not be found in the events.
        keys = [*find.by_shape(read.data), *(secret for secret in secrets if secret.encode() in read.data)]
        if read.streamed and any(key not in "".join(reply.events) for key in keys):
            reply = replace(reply, events=[], folded=replies.fold(reply, request))
        return Recorded(request, reply)


class Collector:
    """A `Sink`. It takes the calls that are played too."""

    def __init__(self, capture: Capture[InFlight], is_on: bool) -> None:
        self._capture, self._is_on = capture, is_on
        self.calls: list[Collected] = []
        self.faults: list[Exception] = []

    def may_select(self, method: str, path: str, host: str, headers: AnyHeaders) -> object:
        return self._is_on and (method == "POST" or self._capture.may_select_outbound({"method": method, "path": path}))

    def begin(self, head: Head) -> Exchange | None:
        if self._is_on and self._capture.selects_calls(head.scope()):
            return self._collect(head)
        if self._is_on and head.method == "POST" and self._capture.is_marked_call(head.scope()):
            return Undecided(lambda sort: None if sort is Sort.OTHER else self._collect(head), self.report)
        return None

    def _collect(self, head: Head) -> Collected:
        self.calls.append(collected := Collected(head))
        return collected

    def report(self, error: Exception) -> None:
        self.faults.append(error)


def calls_for_file(sent: list[tuple[Collected, Recorded]], old: Matcher, played: set[Recorded]) -> list[Recorded]:
    """A call that the file had stays as it was, unless its reply now says something else.

    Calls that overlapped may begin in any order, so they keep that of the file, or else get one by their content.
    """
    places = {call: place for place, call in enumerate(old.calls)}
    ordered: list[tuple[int, float, bytes, int, Recorded]] = []
    group, group_end = 0, -math.inf
    for number, (collected, call) in enumerate(sent):
        match = old.take(call.request)
        is_played = match and match.call in played and _said(match.call.reply, call, match.values) is not None
        is_kept = match and (is_played or _says_the_same(match.call, call, match.values, sent[number + 1 :]))
        group, group_end = group + (collected.started_at >= group_end), max(group_end, collected.ended_at)
        content = b"" if match else _content(call)
        place = places[match.call] if match else math.inf
        ordered.append((group, place, content, number, match.call if match and is_kept else call))
    return [item[-1] for item in sorted(ordered, key=lambda item: item[:-1])]


def _content(call: Recorded) -> bytes:
    """Shorter requests come first, so that a conversation stays in its order."""
    written = jsonlib.dumps(call.request.body)
    return b"%012d%s" % (len(written), written[-200:])


def _says_the_same(
    old: Recorded, new: Recorded, values: dict[str, str], later: list[tuple[Collected, Recorded]]
) -> bool:
    """A new id counts where a later request names it."""
    before, after = (_said(call.reply, new, own) for call, own in ((old, values), (new, {})))
    if (
        before is None
        or after is None
        or (old.reply.status, old.reply.failure) != (new.reply.status, new.reply.failure)
    ):
        return False
    id = after.get("id") if isinstance(after, dict) else None
    is_named = id and any(id in call.request.body.values() for _, call in later if type(call.request.body) is dict)
    return bool(before == after if is_named else _without_own(before) == _without_own(after))


def _said(reply: Reply, call: Recorded, values: dict[str, str]) -> Any:
    try:
        headers, chunks = replies.chunks_of(reply, call.request, values)
    except replies.Unplayable:
        return None
    read = replies.read(replace(reply, headers=headers), call.request, chunks)
    return b"".join(chunks) if read.value is None or read.error or b"...[truncated" in read.data else read.value


def _without_own(reply: Any) -> Any:
    return {key: value for key, value in reply.items() if key not in _OF_ONE_REPLY} if type(reply) is dict else reply
