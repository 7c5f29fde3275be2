"""One exchange while it is captured, whoever carries it: the middleware, a transport or the proxy.

The carrier's calls (`request_data` to `end`) never raise and never wait. Mostly they only queue a chunk. When a
body passes its checkpoint they also read for a slice of time and settle its share of the memory budget; if
another thread holds the lock they leave even that for later. An ended exchange goes into the store as it is, and
becomes a `Stored` when somebody first needs one.
"""

import math
import threading
from functools import partial
from time import perf_counter, time
from typing import TYPE_CHECKING, Any

from asgi_recorder import _errors, _headers
from asgi_recorder._annotations import Annotations, take_config
from asgi_recorder._body import CHUNK_OVERHEAD, Body
from asgi_recorder._describe import describe
from asgi_recorder._dialects import Delta, api_for_path
from asgi_recorder._loops import SLICE_SECONDS
from asgi_recorder._process import process
from asgi_recorder._reader import Reader
from asgi_recorder._record import HEAVY_BYTES, MAX_LABEL_CHARS, Stored

if TYPE_CHECKING:
    from asgi_recorder._core import Core
    from asgi_recorder._hub import Follow

BATCH_BYTES = 128 * 1024
"""Raw bytes that a body may queue before they are read."""

_OVERHEAD = 2048  # the exchange's own objects and headers
_FIRST_SHARE = 1024
FIRST_RESERVATION = _OVERHEAD + 2 * _FIRST_SHARE


class Exchange:
    __slots__ = (
        *("_clock", "_core", "_lock", "_stored", "announced", "ended", "follows", "is_raw", "reserved", "size"),
        *("headers", "id", "method", "path", "query", "request", "sampled", "started_at", "upstream"),
        *("complete", "duration", "exception", "incomplete", "response", "response_headers", "status"),
        *("annotations", "config", "context", "loop"),
    )

    # Set when it ends.
    size: int
    """As the store last counted it."""
    is_raw: bool
    """Whether `compact` may have something to do."""
    loop: Any
    """The event loop that served it, where a sink may need that."""

    def __init__(self, core: "Core", scope: Any, upstream: str | None, sampled: bool) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._clock = perf_counter()
        self._stored: Stored | None = None
        self.id = next(process.ids)
        self.started_at = time()
        self.method: str = scope["method"]
        path: str = scope["path"]
        if (root := scope.get("root_path")) and not path.startswith(root):  # as in a mount of Starlette before 0.33
            path = root.rstrip("/") + path
        # The end of a path names its API.
        self.path = path if len(path) <= MAX_LABEL_CHARS else f"{path[: MAX_LABEL_CHARS - 35]}...{path[-32:]}"
        self.query = _headers.pick_query(query) if (query := scope.get("query_string")) else None
        self.headers = headers = _headers.of_request(scope.get("headers"))
        self.response_headers: dict[bytes, bytes] | None = None
        self.upstream = upstream
        self.sampled = sampled
        self.status = 0
        self.duration = 0.0
        self.exception: bytes | None = None
        self.ended = self.announced = self.complete = False
        self.incomplete = False
        """Something was sent that could not be seen, such as a file by its path."""
        self.follows: tuple[Follow, ...] = ()
        self.annotations: Annotations | None = None
        self.config: bytes | None = None
        self.context: Any = None
        """The parent of its span."""
        self.reserved = 0
        """Of the budget, beyond `FIRST_RESERVATION`."""
        share = _FIRST_SHARE if core.store.has_room_in_flight() else 0
        self.request = Body(share)
        self.response = Body(share)
        if b"content-encoding" in headers:
            self.request.encoding = _headers.text(headers[b"content-encoding"])
        core.store.in_flight[self.id] = self

    @property
    def ttft(self) -> float | None:
        return self.response.first_token_at and self.response.first_token_at - self._clock

    # What the carrier calls.

    def request_data(self, chunk: bytes, last: bool) -> None:
        if self.ended:
            return
        body = self.request
        if chunk:
            body.chunks.append(chunk)
            body.queued += len(chunk) + CHUNK_OVERHEAD
            if body.queued > body.checkpoint:
                self.tend(body)
        if last and not self.announced:
            self.announced = True
            if self._core.hub.watchers:
                self._announce()

    def response_start(self, status: int, headers: Any) -> None:
        if self.ended:
            return
        try:
            self.status = int(status)
            self.response_headers = picked = _headers.of_response(headers)
            # Another thread may be reading the empty body, as one of no type. This one it sees whole or not at all.
            body = Body(self.response.reserved)
            if b"content-encoding" in picked:
                body.encoding = _headers.text(picked[b"content-encoding"])
            kind = picked.get(b"content-type", b"")
            if kind != b"application/json" and status < 400:
                kind = kind.lower()
                is_vague = not kind or kind.startswith(b"text/plain")
                body.streamed = None if is_vague else kind.startswith(b"text/event-stream")
                if body.streamed is not False:
                    body.times = []
            self.response = body
            if self.follows:
                body.checkpoint = 0
            if not self.announced:
                self._announce()
            if self._core.find_parent:
                self._core.find_parent(self)
        except Exception as error:
            self.abandon(error)

    def response_data(self, chunk: bytes) -> bool:
        """Queues a chunk. True means that `tend(response)` is due, which is best done once the chunk is sent."""
        if self.ended or not chunk:
            return False
        body = self.response
        if (times := body.times) is not None:
            times.append(perf_counter())
        body.chunks.append(chunk)
        body.queued += len(chunk) + CHUNK_OVERHEAD
        return body.queued > body.checkpoint

    def unsend(self, chunk: bytes) -> None:
        """Takes back the last chunk, which the connection refused."""
        if not self.ended and self._lock.acquire(blocking=False):
            if self.response.chunks and self.response.chunks[-1] is chunk:
                self.response.queued -= len(self.response.chunks.pop()) + CHUNK_OVERHEAD
            self._lock.release()

    def tend(self, body: Body) -> None:
        if self.ended or not self._lock.acquire(blocking=False):
            return
        try:
            try:
                self._tend(body)
            finally:
                self._lock.release()
            self._nudge()
        except Exception as error:
            self.abandon(error)

    def annotate(self, values: dict[str, Any]) -> None:
        if self.ended:
            return
        try:
            self.config = take_config(values) or self.config
            self.annotations = annotations = self.annotations or Annotations(self._core.body_limit)
            for key, value in values.items():
                annotations.add(key, value, partial(self._core.store.reserve, self))
        except Exception as error:
            self.abandon(error)

    def end(self, complete: bool = False, error: BaseException | None = None) -> None:
        """`complete`: the reply's last byte was sent. With neither argument, the client left. The first call counts."""
        if self.ended:
            return
        try:
            if self.follows and self.pull():
                self.follows = ()
            self.duration = perf_counter() - self._clock
            self.complete = complete
            if error is not None:
                self.exception = _errors.from_exception(error)
            if not self.announced:
                self._announce()
            if not self.ended:
                self.ended = True
                if self.follows:  # their last deltas come when the record is made
                    self._nudge()
                self._core.finish(self)
        except Exception as fault:
            self.abandon(fault)

    def discard(self) -> None:
        self.ended = True
        self._core.store.close(self)

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs this record and nothing else."""
        self.ended = True
        self._core.lose(self, error)

    # What the recorder calls, from any thread.

    def pull(self) -> bool:
        """Gives watchers the deltas of what has been sent, and has the next chunk nudge them. False if some is left."""
        self.response.checkpoint = 0
        if self.ended or not self._lock.acquire(blocking=False):
            return False
        try:
            return not self._read(self.response, perf_counter() + SLICE_SECONDS).backlog
        except Exception as error:
            self.abandon(error)
            return False
        finally:
            self._lock.release()

    def measure(self) -> int:
        if self._stored:
            return self._stored.size
        request, response = self.request, self.response
        size = _OVERHEAD + self.annotations.size if self.annotations else _OVERHEAD
        if request.reader or response.reader:
            return size + request.size + response.size
        return size + request.queued + response.queued

    @property
    def is_heavy(self) -> bool:
        """Whether `stored` might take more than a few milliseconds."""
        size = self.measure()
        is_packed = (self.request.encoding and self.request.chunks) or (self.response.encoding and self.response.chunks)
        return size > (HEAVY_BYTES // 32 if is_packed else HEAVY_BYTES) or self._lock.locked()

    @property
    def is_oversize(self) -> bool:
        """Whether it holds much that its record will not, and so cannot go into the store as it is."""
        limit = self._core.body_limit
        return any(body.size > limit or (body.reader and body.reader.backlog) for body in (self.request, self.response))

    @property
    def is_slow_to_compact(self) -> bool:
        return self._lock.locked() or (self.response.streamed is not False and self.is_heavy)

    def pack(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self.response.pack()
            finally:
                self._lock.release()

    def compact(self) -> Stored | None:
        """Makes an ended exchange smaller: a stream is folded, and of other bodies only the media is cut."""
        self.is_raw = False
        if self.response.streamed is not False:
            return self.stored()
        with self._lock:
            for body in (self.request, self.response):
                if not body.encoding and body.would_shrink(self._core.body_limit):
                    self._read(body)
        return None

    def stored(self, follow: "Follow | None" = None) -> Stored:
        """The record, or the record so far. A `follow` is given every delta that comes after it."""
        with self._lock:
            if self._stored:
                return self._stored
            ended = self.ended
            readers = self._read(self.request), self._read(self.response)
            if ended:
                for reader in readers:
                    reader.finish()
                self.response.has_token()
            elif follow:
                self.follows += (follow,)
                self.response.checkpoint = 0
                follow.nudge()  # for a chunk that was sent since the read above
            stored = describe(self, *readers, ended, self._core.body_limit)
            if ended:
                self._stored = stored
                self.request = self.response = Body(0)
                self.annotations, self.follows = None, ()
            return stored

    def _announce(self) -> None:
        self.announced = True
        if self._core.hub.watchers and self.sampled:
            self.follows += self._core.hub.announce(self.id)
            self.response.checkpoint = 0

    def _nudge(self) -> None:
        for follow in self.follows:
            follow.nudge()

    def _emit(self, delta: Delta) -> None:
        for follow in self.follows:
            follow.add(delta)

    def _read(self, body: Body, deadline: float = math.inf) -> Reader:
        reader = body.reader or Reader(api_for_path(self.path), self._core.body_limit, body.encoding, body.streamed)
        reader.on_delta = self._emit if self.follows else None
        body.read(reader, deadline)
        reader.on_delta = None
        return reader

    def _tend(self, body: Body) -> None:
        deadline = perf_counter() + SLICE_SECONDS
        self.follows = self.follows and tuple(follow for follow in self.follows if follow.is_wanted)
        batch = BATCH_BYTES // 16 if body.encoding else BATCH_BYTES
        is_behind = body.reader and body.reader.backlog
        if is_behind or (body.queued - body.taken > batch and body.would_shrink(self._core.body_limit)):
            self._read(body, deadline)

        size = body.size
        spare = min(8 * size, batch // 2)
        if not self._reserve(body, size + spare):
            reader, spare = self._read(body, deadline), 0
            if not self._reserve(body, body.size):
                reader.lower(body.reserved)
                self._reserve(body, min(body.size, body.reserved))
        body.checkpoint = body.queued + spare

    def _reserve(self, body: Body, size: int) -> bool:
        if not self._core.store.reserve(self, size - body.reserved):
            return False
        body.reserved = size
        return True
