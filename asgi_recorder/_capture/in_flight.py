"""One exchange while it is captured, whoever carries it: the middleware, a transport or the proxy.

The carrier writes it, with no lock, and its calls never raise and never wait. Mostly they append a chunk to a list.
All else is done under the lock of a `Reading`, which is made when first needed, so most small exchanges have none.

A reader makes the `Reading` and then checks the state. The carrier sets `ENDED` and then checks for a `Reading`. So
either the reader leaves the chunks alone, or the carrier takes the lock.
"""

import contextlib
from enum import IntEnum
from functools import partial
from time import perf_counter, time
from typing import Any, Self

from asgi_recorder._build import errors
from asgi_recorder._build.annotations import Annotations
from asgi_recorder._build.credentials import fingerprints
from asgi_recorder._build.credentials.find import is_signature, is_signed_query
from asgi_recorder._build.credentials.fingerprints import of_known_header
from asgi_recorder._build.headers import (
    CREDENTIAL,
    KEY,
    MAX_VALUE_BYTES,
    RESPONSE_HEADERS,
    SESSION_HEADERS,
    SHORT_VALUE_BYTES,
    SIGNED,
    WEBSOCKET,
    better_key_header,
    is_rate_limit,
    pick_query,
)
from asgi_recorder._build.run_ids import sent_run_id
from asgi_recorder._capture.capture import FIRST_ALLOWANCE, Capture
from asgi_recorder._capture.reading import Reading
from asgi_recorder._outputs.base import Collector, Origin
from asgi_recorder._record.captured import CHUNK_OVERHEAD, OVERHEAD, Captured, Decoded, Headers, is_heavy
from asgi_recorder._record.record import Stored, label, url_of
from asgi_recorder._runtime.loops import SLICE_SECONDS, current_loop
from asgi_recorder._runtime.process import process
from asgi_recorder._store.hub import Follow

_NO_REPLY: tuple[int, Headers] = (0, {})
_NO_BODY = Decoded(b"", None, False, 0, (), False)


class State(IntEnum):
    RECEIVING = 1
    """The app is reading the request."""
    REPLYING = 2
    """The request is whole, or the reply has begun. Watchers have been told of it."""
    SENDING_LAST = 3
    """The reply's last message is being sent, so a disconnect no longer means that the client left."""
    ENDED = 4
    """The carrier is done, and the pipeline has yet to take it."""
    CLOSED = 5
    """The pipeline took it, or it was discarded. It holds no body."""


RECEIVING, REPLYING, SENDING_LAST, ENDED, CLOSED = State  # globals are read several times faster than members


class InFlight:
    __slots__ = (
        *("_capture", "_head", "_origin", "_reading", "id", "is_deleted", "state"),
        *("_added", "_annotations", "_checkpoint", "_query", "_reply", "_request", "_response"),
    )

    def begin(
        self, capture: "Capture[InFlight]", scope: Any, upstream: str | None = None, is_recorded: bool = True
    ) -> Self:
        """For a request that `capture.selects` chose. An `upstream` makes it outbound. This call may raise.

        It is not `__init__`, since Python calls that by a slower way.
        """
        kept: Headers = {}
        path, uses = scope["path"], capture.request_headers.known
        self._added = len(path)
        prints = b""
        for given, value in scope.get("headers") or ():
            try:
                name = uses[given]
            except KeyError:
                name = capture.request_headers.use_of(given)
            if name:
                if name is KEY or name is CREDENTIAL:
                    if name is KEY and value:
                        kept[KEY] = better_key_header(kept[KEY], given) if KEY in kept else given
                    if (found := of_known_header.get(hash(value))) is None:
                        found = fingerprints.of_header(value)
                        if is_signature(value):
                            kept[SIGNED] = b""
                    prints = fingerprints.join(prints, found) if prints else found
                elif name in SESSION_HEADERS:
                    kept[name] = value and capture.run_ids.digest(value)
                elif len(value) < SHORT_VALUE_BYTES and name not in kept:
                    kept[name] = value
                else:
                    kept[name] = capture.request_headers.value_to_keep(name, kept.get(name), value)
                    self._added += min(len(value), MAX_VALUE_BYTES)
        self._query = query = scope.get("query_string")
        """Held until it ends, since an exception may quote it."""
        if query:
            prints = fingerprints.join(prints, fingerprints.of_query(query))
            if is_signed_query(query):
                kept[SIGNED] = b""
            query = pick_query(query, capture.query_names)
            self._added += len(self._query) if query else 0
        self.id = id = next(process.ids)
        method, root = scope["method"], scope.get("root_path")
        self._head = id, path, kept, method, root, query or None, prints, upstream, time(), perf_counter()
        """The first fields of its `Captured`."""
        self._reply = _NO_REPLY
        self._request: list[Any] = []
        self._response: list[Any] = []
        self._checkpoint = FIRST_ALLOWANCE if len(capture.exchanges) < capture.room_for else 0
        """When `_added` passes this, `drain` is due. Any thread may set it to 0, once there is a `Reading`."""
        self._annotations: Annotations | None = None
        self._reading: Reading | None = None
        self._origin = capture.origin(kept) if capture.has_outputs else None
        self.is_deleted = False
        self._capture = capture
        if is_recorded:
            self.state = RECEIVING
            capture.exchanges[id] = self
        else:
            self.state, self._query = CLOSED, None
        return self

    def set_cause(self, cause: "InFlight", annotations: Annotations | None, shows_url: bool) -> None:
        """Of a call that has just begun. Its record is also scrubbed of the cause's keys, which may be annotated."""
        id, path, headers, method, root, _, prints, *_ = cause._head
        limit, reserve = self._capture.body_limit, partial(self._capture.reserve, self.id)
        self._annotations = annotations.copy(limit, reserve) if annotations else Annotations(limit)
        url = url_of(root, path) if shows_url else None
        self._annotations.cause = id, label("".join(method)), url, sent_run_id(headers) or id
        self._head = (*self._head[:6], fingerprints.join(self._head[6], prints), *self._head[7:])

    def set_websocket(self) -> None:
        """Of a call that has just begun."""
        self._head[2][WEBSOCKET] = b""

    def collect_in(self, collectors: list[Collector]) -> None:
        self._origin = (self._origin or Origin(True, None, None))._replace(collectors=tuple(collectors))

    # What the carrier calls.

    def request_data(self, chunk: bytes, is_last: bool) -> None:
        if chunk and self.state < ENDED:
            self._request.append(0.0)
            self._request.append(chunk)
            self._added += len(chunk) + CHUNK_OVERHEAD
            if self._added > self._checkpoint:
                self.drain(is_response=False)
        if is_last and self.state is RECEIVING:
            self.state = REPLYING
            if self._capture.hub.watchers and self.is_listed:
                self._get_reading().follows += self._capture.hub.announce(self.id)
                self._checkpoint = 0

    def response_start(self, status: int, headers: Any) -> None:
        try:
            kept = {}
            for name, value in headers or ():
                if name in RESPONSE_HEADERS or (name := name.lower()) in RESPONSE_HEADERS:
                    if len(value) >= SHORT_VALUE_BYTES:
                        self._added += len(value := value[:MAX_VALUE_BYTES])
                    kept[name] = value
                elif b"ratelimit" in name and is_rate_limit(name, len(kept)):
                    kept[name] = value = value[:SHORT_VALUE_BYTES]
                    self._added += len(name) + len(value) + CHUNK_OVERHEAD
            self._reply = status if type(status) is int else int(status), kept
            if self.state is RECEIVING:
                self.request_data(b"", True)
            if self._origin:
                self._origin = self._capture.origin(self._head[2], self._origin)
        except Exception as error:
            self.abandon(error)

    def response_data(self, chunk: bytes) -> bool:
        """True means that `drain` is due, which is best done once the chunk is sent."""
        if chunk and self.state < ENDED:
            self._response += (perf_counter(), chunk)
            self._added += len(chunk) + CHUNK_OVERHEAD
        return self._added > self._checkpoint

    def unsend(self, chunk: object) -> None:
        """Takes back the last chunk, which the connection refused."""
        if self.state < ENDED and (lock := self._get_reading().lock).acquire(False):
            if self._response and self._response[-1] == chunk:
                del self._response[-2:]
            lock.release()

    def drain(self, is_response: bool = True) -> None:
        """Reads chunks for one slice of time, reserves memory and wakes watchers, unless the lock is taken."""
        if self.state >= ENDED or not (reading := self._get_reading()).lock.acquire(False):
            return
        try:
            spare = reading.drain(self._reply if is_response else (None, self._head[2]), self._added)
            self._checkpoint = self._added + spare
        except Exception as error:
            self.abandon(error)
        finally:
            reading.lock.release()
        for follow in reading.follows:
            follow.notify()

    def annotate(self, values: dict[str, Any], is_cut: bool = False) -> Annotations | None:
        """`is_cut` marks the record as truncated. Returns all that it has been given so far."""
        try:
            if self.state < ENDED:
                self._annotations = annotations = self._annotations or Annotations(self._capture.body_limit)
                annotations.update(values, partial(self._capture.reserve, self.id))
                annotations.truncated |= is_cut
        except Exception as error:
            self.abandon(error)
        return self._annotations

    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None:
        """`is_complete`: the last byte was sent. With neither argument, the client left. The first call counts."""
        if self.state is not SENDING_LAST:
            self.request_data(b"", True)
            if self.state >= ENDED:
                return
        end_time, self.state = perf_counter(), ENDED
        try:
            ending = end_time, is_complete, error and errors.from_exception(error, self._head[6], self._query or b"")
            self._origin = self._origin and self._origin._replace(loop=current_loop())
            if self._capture.pipeline.works_in_batches:
                is_taken = self._capture.worker.defer_in_batch(partial(self._hand_over, ending))
            else:
                is_taken = self._hand_over(ending, False) or self._capture.worker.defer(self._hand_over, ending, True)
            if not is_taken:
                self._capture.faults.count("backlog")
                self._close()
        except BaseException as fault:
            self._fail(fault)

    def discard(self) -> None:
        if self.state < ENDED:
            self._close()

    def abandon(self, error: Exception) -> None:
        """A fault of ours costs this record and nothing else."""
        if self.state < ENDED:
            self._fail(error)

    # What readers call, from any thread.

    @property
    def is_listed(self) -> bool:
        return not self.is_deleted and (self._origin is None or self._origin.is_sampled)

    @property
    def is_being_stored(self) -> bool:
        return self.state is ENDED

    @property
    def annotations(self) -> bytes | None:
        """As JSON. `None` if it has none yet, or has ended."""
        return notes.to_json() if (notes := self._annotations) else None

    @property
    def is_heavy(self) -> bool:
        return self.may_block

    @property
    def may_block(self) -> bool:
        """Whether `record_so_far` might take more than a few milliseconds."""
        reading = self._get_reading()
        return reading.lock.locked() or is_heavy(reading.held, self._head[2], self._reply[1])

    def wait_for_lock(self) -> None:
        with self._get_reading().lock:
            pass

    def send_deltas(self) -> None:
        """Gives watchers the deltas of what has been sent, and has the next chunk wake them."""
        reading, self._checkpoint = self._get_reading(), 0
        if reading.lock.acquire(False):
            try:
                if self.state < ENDED and self._reply is not _NO_REPLY:
                    reading.read(self._reply, perf_counter() + SLICE_SECONDS)
            except Exception as error:
                self.abandon(error)
            finally:
                reading.lock.release()

    def record_so_far(self, follow: Follow | None = None) -> Stored | None:
        """`None` once it has ended. A `follow` is given every delta that comes after this record."""
        with (reading := self._get_reading()).lock:
            if self.state >= ENDED:
                return None
            try:
                reply = self._reply
                response = _NO_BODY if reply is _NO_REPLY else reading.read(reply).decoded()
                bodies = [reading.read((None, self._head[2])).decoded(), response]
                if follow:
                    reading.follows += (follow,)
                    self._checkpoint = 0
                    follow.notify()  # of a chunk that was sent since the read above
                return self._capture.pipeline.record_so_far(self._freeze(reply, bodies, (None, False, None)))
            except Exception as error:
                self._fail(error)
                return None

    def _get_reading(self) -> Reading:
        if reading := self._reading:
            return reading
        with self._capture.lock:
            chunks = self._request, self._response
            self._reading = reading = self._reading or Reading(self._capture, *self._head[:2], chunks, self._checkpoint)
            return reading

    def _hand_over(self, ending: tuple[Any, ...], may_block: bool) -> bool:
        """Gives the pipeline the `Captured`. False asks for the call again from a thread that may block."""
        if not (reading := self._get_reading()).lock.acquire(may_block):
            return False
        try:
            if self.state is CLOSED:
                return True
            if not (reading.readers or reading.follows):
                captured = self._freeze(self._reply, [self._request, self._response], ending, self._added)
            elif may_block or not is_heavy(
                self._added if reading.was_short else reading.held, self._head[2], self._reply[1]
            ):
                bodies = [reading.finish(start) for start in ((None, self._head[2]), self._reply)]
                captured = self._freeze(self._reply, bodies, ending)
            else:
                return False
            if not self._capture.pipeline.accept(captured, self._origin, self.is_deleted, may_block):
                if not reading.readers and len(self._request) > 2:
                    # Its record can then keep these very bytes. A copy would be made in another thread's heap.
                    self._request[:] = 0.0, b"".join(self._request[1::2])
                return False
            self._close()
        except BaseException as error:
            self._fail(error)
        finally:
            reading.lock.release()
        return True

    def _freeze(
        self, reply: tuple[int, Headers], bodies: list[Any], ending: tuple[Any, ...], size: int = 0
    ) -> Captured:
        notes = self._annotations
        added = (notes.to_json(), notes.config, notes.truncated, notes.cause) if notes else (b"{}", None, False, None)
        size += OVERHEAD + (notes.size if notes else 0)
        return Captured._make((*self._head, *reply, *bodies, *ending, *added, size))

    def _fail(self, error: BaseException) -> None:
        self._capture.faults.report("internal", error)
        with contextlib.suppress(Exception):
            self._close()
        if not isinstance(error, Exception):
            raise error

    def forget(self) -> None:
        """After a fork, when it is the parent's."""
        self.state = CLOSED

    def _close(self) -> None:
        self.state = CLOSED
        # The host's tasks and timers keep the request's context, and so this object, alive.
        self._request = self._response = []
        self._reading = self._annotations = self._query = None
        self._capture.release(self.id)
