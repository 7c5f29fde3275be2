"""One exchange while it is captured, whoever carries it: the middleware, a transport or the proxy.

The carrier writes what was sent, with no lock: it appends chunks to lists. Its calls never raise and never wait.
Whoever holds the exchange's lock may take chunks from the front of those lists, and owns the readers and the
allowance. The carrier does so too when the chunks pass a checkpoint, unless another thread has the lock.
"""

import math
from enum import IntEnum
from functools import partial
from threading import Lock
from time import perf_counter, time
from typing import Any

from asgi_recorder._capture.capture import FIRST_ALLOWANCE, Capture, chance
from asgi_recorder._dialects import dialect_for_path
from asgi_recorder._folding.fold import Delta
from asgi_recorder._live.hub import Follow
from asgi_recorder._outputs.base import Origin
from asgi_recorder._records import errors
from asgi_recorder._records.annotations import Annotations
from asgi_recorder._records.body_reader import BodyReader
from asgi_recorder._records.captured import (
    CHUNK_OVERHEAD,
    OVERHEAD,
    Captured,
    Headers,
    held_by,
    is_heavy,
    may_be_stream,
)
from asgi_recorder._records.headers import MAX_VALUE_BYTES, RESPONSE_HEADERS, pick_query
from asgi_recorder._records.record import MAX_LABEL_CHARS, Stored
from asgi_recorder._runtime.loops import SLICE_SECONDS, current_loop
from asgi_recorder._runtime.process import process
from asgi_recorder._wire.media import may_hold_large_media

_BATCH_BYTES = 128 * 1024
"""The bytes of one body that may wait before they are read."""
_SEQUENCES = (list, tuple)  # ASGI allows any iterable of headers, and reading a generator would use it up
_NO_HEADERS: Headers = {}


class State(IntEnum):
    RECEIVING = 1
    """The app is reading the request."""
    REPLYING = 2
    """The request is whole, or the reply has begun. Watchers have been told of it."""
    ENDED = 3
    """The carrier is done, and the pipeline has yet to take it."""
    CLOSED = 4
    """The pipeline took it, or it was discarded. It holds no body."""


RECEIVING, REPLYING, ENDED, CLOSED = State  # a global is read several times faster than an enum's member


class InFlight:
    __slots__ = (
        *("_capture", "_lock", "id", "is_deleted", "is_sampled", "state"),
        # The carrier's.
        *("_method", "_path", "_query", "_request_headers", "_start_time", "_started_at", "_upstream"),
        *("_queued", "_request", "_response", "_response_headers", "_status", "_times"),
        *("_annotations", "_end_time", "_exception", "_is_complete", "_is_cut", "_origin", "_parent_span"),
        # The lock holder's. Anybody may set the checkpoint to 0, to have the next chunk call `drain`.
        *("_allowance", "_checkpoint", "_follows", "_readers"),
    )

    def __init__(self, capture: "Capture[InFlight]", scope: Any, upstream: str | None = None) -> None:
        """For a request that `capture.selects` chose. An `upstream` makes it outbound. This call may raise."""
        self._capture = capture
        self._start_time = perf_counter()
        self._started_at = time()
        self._method: str = scope["method"]
        path: str = scope["path"]
        if (root := scope.get("root_path")) and not path.startswith(root):  # as in a mount of Starlette before 0.33
            path = root.rstrip("/") + path
        # The end of a path names its API.
        self._path = path if len(path) <= MAX_LABEL_CHARS else f"{path[: MAX_LABEL_CHARS - 35]}...{path[-32:]}"
        self._query = pick_query(query, capture.query_names) if (query := scope.get("query_string")) else None
        kept: Headers = {}
        if isinstance(headers := scope.get("headers"), _SEQUENCES):
            names = capture.request_headers
            for name, value in headers:  # servers give the names in lower case
                if name in names:
                    kept[name] = value[:MAX_VALUE_BYTES]
        self._request_headers, self._upstream = kept, upstream
        self._status = self._queued = 0
        self._response_headers = _NO_HEADERS
        self._request: list[bytes] = []
        self._response: list[bytes] = []
        self._times: list[float] = []
        self._annotations: Annotations | None = None
        self._is_cut = self.is_deleted = False
        self._parent_span = capture.find_parent and capture.find_parent(None, kept)
        self._lock = Lock()
        self._readers: dict[bool, BodyReader] | None = None
        self._follows: tuple[Follow, ...] = ()
        self._allowance = self._checkpoint = FIRST_ALLOWANCE if len(capture.exchanges) < capture.room_for else 0
        self.is_sampled = capture.sample_rate == 1.0 or chance() < capture.sample_rate
        self.state = RECEIVING
        self.id = id = next(process.ids)
        capture.exchanges[id] = self

    # What the carrier calls.

    def request_data(self, chunk: bytes, is_last: bool) -> None:
        if self.state >= ENDED:
            return
        if chunk:
            self._request.append(chunk)
            self._queued += len(chunk) + CHUNK_OVERHEAD
            if self._queued > self._checkpoint:
                self.drain(is_response=False)
        if is_last and self.state is RECEIVING:
            self._begin_replying()

    def response_start(self, status: int, headers: Any) -> None:
        if self.state >= ENDED:
            return
        try:
            kept = {}
            if isinstance(headers, _SEQUENCES):
                for name, value in headers:  # apps may give the names in any case
                    if name in RESPONSE_HEADERS or (name := name.lower()) in RESPONSE_HEADERS:
                        kept[name] = value[:MAX_VALUE_BYTES]
            self._response_headers = kept
            self._status = int(status)  # last, since another thread takes it to mean that the headers are there
            if self.state is RECEIVING:
                self._begin_replying()
            if find_parent := self._capture.find_parent:
                self._parent_span = find_parent(self._parent_span, self._request_headers)
        except Exception as error:
            self.abandon(error)

    def response_data(self, chunk: bytes) -> bool:
        """True means that `drain` is due, which is best done once the chunk is sent."""
        if self.state >= ENDED or not chunk:
            return False
        self._times.append(perf_counter())
        self._response.append(chunk)
        self._queued += len(chunk) + CHUNK_OVERHEAD
        return self._queued > self._checkpoint

    def unsend(self, chunk: bytes) -> None:
        """Takes back the last chunk, which the connection refused."""
        if self.state < ENDED and self._lock.acquire(False):
            if self._response and self._response[-1] is chunk:
                self._queued -= len(self._response.pop()) + CHUNK_OVERHEAD
                self._times.pop()
            self._lock.release()

    def drain(self, is_response: bool = True) -> None:
        """Reads, for one slice of time, the chunks of a body that has grown, reserves its memory and wakes watchers."""
        if self.state >= ENDED or not self._lock.acquire(False):
            return
        try:
            try:
                self._drain(is_response)
            finally:
                self._lock.release()
            for follow in self._follows:
                follow.notify()
        except Exception as error:
            self.abandon(error)

    def annotate(self, values: dict[str, Any]) -> None:
        if self.state >= ENDED:
            return
        try:
            self._annotations = annotations = self._annotations or Annotations(self._capture.body_limit)
            annotations.update(values, partial(self._capture.reserve, self.id))
        except Exception as error:
            self.abandon(error)

    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None:
        """`is_complete`: the last byte was sent. With neither argument, the client left. The first call counts."""
        if self.state >= ENDED:
            return
        try:
            self._end_time, self._is_complete = perf_counter(), is_complete
            self._exception = None if error is None else errors.from_exception(error)
            has_outputs = self._capture.pipeline.outputs
            self._origin = Origin(self.is_sampled, current_loop(), self._parent_span) if has_outputs else None
            if self.state is RECEIVING:
                self._begin_replying()
            self.state = ENDED
            if not self._hand_over(False):
                self._capture.worker.defer(self._hand_over, True)
        except Exception as fault:
            self.abandon(fault)

    def discard(self) -> None:
        if self.state < ENDED:
            self._close()

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs this record and nothing else."""
        self._capture.faults.report("internal", error)
        try:
            self._close()
        except Exception as second:
            self._capture.faults.report("internal", second, 0)

    # What readers call, from any thread.

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    @property
    def is_heavy(self) -> bool:
        return is_heavy(self._held(), self._request_headers, self._response_headers)

    def wait_until_free(self) -> None:
        with self._lock:
            pass

    def send_deltas(self) -> None:
        """Gives watchers the deltas of what has been sent, and has the next chunk wake them."""
        self._checkpoint = 0
        if self._lock.acquire(False):
            try:
                if self.state < ENDED and self._status:
                    self._read(True, perf_counter() + SLICE_SECONDS)
            except Exception as error:
                self.abandon(error)
            finally:
                self._lock.release()

    def record_so_far(self, follow: Follow | None = None) -> Stored | None:
        """`None` once it is closed. A `follow` is given every delta that comes after this record."""
        with self._lock:
            if self.state is CLOSED:
                return None
            try:
                status = self._status
                request, response = self._read(False), self._read(True) if status else self._new_reader(True)
                if follow:
                    self._follows += (follow,)
                    self._checkpoint = 0
                    follow.notify()  # of a chunk that was sent since the read above
                captured = self._freeze(request.decoded(), response.decoded(), (), 0, None, False, None)
                return self._capture.pipeline.record_so_far(captured._replace(status=status))
            except Exception as error:
                self.abandon(error)
                return None

    def _close(self) -> None:
        self.state = CLOSED
        # The host's tasks and timers keep the request's context, and so this object, alive.
        self._request, self._response, self._times = [], [], []
        self._readers = self._annotations = None
        self._capture.release(self.id)

    def _begin_replying(self) -> None:
        self.state = REPLYING
        if self._capture.hub.watchers and self.is_sampled:
            self._follows += self._capture.hub.announce(self.id)
            self._checkpoint = 0

    def _hand_over(self, may_block: bool) -> bool:
        """Gives the pipeline the `Captured`. False asks for the call again from a thread that may block."""
        if not self._lock.acquire(may_block):
            return False
        try:
            if self.state is CLOSED:
                return True
            ending = self._end_time, self._is_complete, self._exception
            if self._readers is None and not self._follows:
                bodies = tuple(self._request), tuple(self._response), tuple(self._times), self._queued
                captured = self._freeze(*bodies, *ending)
            elif may_block or not self.is_heavy:
                captured = self._freeze(self._read(False).finish(), self._finish_response(), (), 0, *ending)
            else:
                return False
            if not self._capture.pipeline.accept(captured, self._origin, self.is_deleted, may_block):
                return False
            self._close()
        except Exception as error:
            self.abandon(error)
        finally:
            self._lock.release()
        return True

    # These need the lock.

    def _freeze(
        self,
        request: Any,
        response: Any,
        times: tuple[float, ...],
        size: int,
        end_time: float | None,
        is_complete: bool,
        exception: bytes | None,
    ) -> Captured:
        notes = self._annotations
        return Captured(
            self.id,
            self._started_at,
            self._method,
            self._path,
            self._query,
            self._upstream,
            self._request_headers,
            self._status,
            self._response_headers,
            request,
            response,
            times,
            self._start_time,
            end_time,
            is_complete,
            exception,
            notes.to_json() if notes else b"{}",
            notes.config if notes else None,
            self._is_cut or (notes is not None and notes.truncated),
            OVERHEAD + size + (notes.size if notes else 0),
        )

    def _finish_response(self) -> Any:
        return self._read(True).finish(self._emit if self._follows else None)

    def _held(self) -> int:
        readers = list(self._readers.values()) if self._readers else ()
        return held_by(self._request) + held_by(self._response) + sum(reader.size for reader in readers)

    def _new_reader(self, is_response: bool) -> BodyReader:
        dialect, limit = dialect_for_path(self._path), self._capture.body_limit
        if is_response:
            return BodyReader(dialect, limit, self._response_headers, self._status)
        return BodyReader(dialect, limit, self._request_headers)

    def _read(self, is_response: bool, deadline: float = math.inf) -> BodyReader:
        self._readers = readers = self._readers or {}
        reader = readers[is_response] = readers.get(is_response) or self._new_reader(is_response)
        if is_response:
            reader.read(self._response, self._times, deadline, self._emit if self._follows else None)
        else:
            reader.read(self._request, None, deadline)
        return reader

    def _emit(self, delta: Delta) -> None:
        for follow in self._follows:
            follow.add(delta)

    def _drain(self, is_response: bool) -> None:
        deadline = perf_counter() + SLICE_SECONDS
        self._follows = self._follows and tuple(follow for follow in self._follows if follow.is_wanted)
        headers = self._response_headers if is_response else self._request_headers
        batch = _BATCH_BYTES // 16 if b"content-encoding" in headers else _BATCH_BYTES
        if (self._readers or self._queued > batch) and self._is_worth_reading(is_response, batch):
            self._read(is_response, deadline)

        held = self._held() if self._readers else self._queued
        spare = min(8 * held, batch // 2)
        if not self._allow(held + spare):
            reader, spare = self._read(is_response, deadline), 0
            if not self._allow(held := self._held()):
                reader.lower(max(self._allowance - (held - reader.size), 0))
                self._allow(min(self._held(), self._allowance))
        self._checkpoint = self._queued + spare

    def _is_worth_reading(self, is_response: bool, batch: int) -> bool:
        """Whether reading a body now frees memory. A plain one within the limit can wait until somebody wants it."""
        chunks, reader = self._response if is_response else self._request, (self._readers or {}).get(is_response)
        if (unread := held_by(chunks)) <= batch:
            return bool(reader and reader.backlog)
        if reader or batch < _BATCH_BYTES or unread > self._capture.body_limit:
            return True
        is_stream = is_response and may_be_stream(self._path, self._status, self._response_headers)
        return is_stream or may_hold_large_media(chunks)

    def _allow(self, size: int) -> bool:
        if not self._capture.reserve(self.id, size - self._allowance):
            return False
        self._allowance = size
        return True
