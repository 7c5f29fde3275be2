"""One exchange while it is captured, whoever carries it: the middleware, a transport or the proxy.

The carrier writes the `Captured`, with no lock, and its calls never raise and never wait. Mostly they append a chunk to
a list. All else is done under the lock of a `Reading`, which is made when first needed, so a small exchange has none.

A reader takes that lock and then checks the state. The carrier sets `ENDED` and then checks for a `Reading`. So either
the reader leaves the chunks alone, or whoever makes the record gets the `Reading`, and waits for its lock.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from time import perf_counter
from typing import Any

from asgi_recorder._build import errors
from asgi_recorder._build.annotations import Annotations
from asgi_recorder._build.headers import keep_of_reply
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.reading import Reading
from asgi_recorder._record.captured import CHUNK_OVERHEAD, NO_BODY, OVERHEAD, Captured
from asgi_recorder._record.record import HEAVY_BYTES, Stored
from asgi_recorder._runtime.loops import SLICE_SECONDS
from asgi_recorder._store.hub import Follow


class State(IntEnum):
    RECEIVING = 1
    """The app is reading the request."""
    REPLYING = 2
    """The request is whole, or the reply has begun. Watchers have been told of it."""
    SENDING_LAST = 3
    """The reply's last message is being sent, so a disconnect no longer means that the client left."""
    ENDED = 4
    """It has gone to the queue, or was discarded."""


RECEIVING, REPLYING, SENDING_LAST, ENDED = State  # globals are read several times faster than members


class InFlight:
    def __init__(
        self, capture: "Capture[InFlight]", captured: Captured, query: bytes, given: Sequence[Annotations]
    ) -> None:
        """The `query` is held until the end, since an exception may quote it. This call may raise."""
        capture.pipeline.note(captured)
        self.id, self._capture, self._query = captured.id, capture, query
        self.state, self.is_deleted, self._is_sampled = RECEIVING, False, capture.sampler.rate == 1
        self._annotations: Annotations | None = None
        self._first_allowance = capture.budget.first_allowance()
        self._checkpoint = self._first_allowance
        """When the `Captured` passes this size, `drain` is due. Any thread may set it to 0."""
        self._captured: Captured | None = captured
        """`None` once it has ended, since the host may keep this object for much longer."""
        self._reading: Reading | None = None
        capture.exchanges[self.id] = self
        if capture.on_begin:
            capture.on_begin()
        for annotations in given:
            self.annotate(annotations)
        if capture.sampler.rate < 1:
            self._is_sampled = captured.is_sampled = capture.sampler.guess(self.annotations or b"{}", captured)

    # What the carrier calls.

    def request_data(self, chunk: bytes, is_last: bool) -> None:
        if chunk and (captured := self._captured):
            captured.request += (0.0, chunk)
            captured.size += len(chunk) + CHUNK_OVERHEAD
            if captured.size > self._checkpoint:
                self.drain(is_response=False)
        if is_last and self.state is RECEIVING:
            self.state = REPLYING
            if self._capture.hub.watchers and self.is_listed and (reading := self._get_reading()):
                reading.follows += self._capture.hub.announce(self.id)
                self._checkpoint = 0

    def response_start(self, status: int, headers: Any) -> None:
        if not (captured := self._captured):
            return
        try:
            captured.response_headers = kept = keep_of_reply(headers or ())
            captured.size += sum(map(len, kept.values())) + CHUNK_OVERHEAD * len(kept)
            captured.status = int(status)
            if self.state is RECEIVING:
                self.request_data(b"", True)
            if captured.contexts:
                self._capture.pipeline.note(captured)
        except Exception as error:
            self.abandon(error)

    def response_data(self, chunk: bytes) -> bool:
        """True means that `drain` is due, which is best done once the chunk is sent."""
        if not (chunk and (captured := self._captured)):
            return False
        captured.response += (perf_counter(), chunk)
        captured.size += len(chunk) + CHUNK_OVERHEAD
        return captured.size > self._checkpoint

    def unsend(self, chunk: object) -> None:
        """Takes back the last chunk, which the connection refused."""
        if (reading := self._get_reading()) and reading.lock.acquire(False):
            if (chunks := reading.captured.response) and chunks[-1] == chunk:
                del chunks[-2:]
            reading.lock.release()

    def drain(self, is_response: bool = True) -> None:
        """Reads chunks for one slice of time, reserves memory and wakes watchers, unless the lock is taken."""
        if not ((reading := self._get_reading()) and reading.lock.acquire(False)):
            return
        try:
            if self.state < ENDED:
                self._checkpoint = reading.captured.size + reading.drain(is_response, self._capture.budget)
        except Exception as error:
            self.abandon(error)
        finally:
            reading.lock.release()
        for follow in reading.follows:
            follow.notify()

    def annotate(self, values: dict[str, Any] | Annotations, is_cut: bool = False) -> Annotations | None:
        """`is_cut` marks the record as truncated. Returns all that it has been given so far."""
        try:
            if self.state < ENDED:
                self._annotations = annotations = self._annotations or Annotations(self._capture.body_limit)
                annotations.update(values, partial(self._capture.budget.reserve, self.id))
                annotations.truncated |= is_cut
        except Exception as error:
            self.abandon(error)
        return self._annotations

    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None:
        """`is_complete`: the last byte was sent. With neither argument, the client left. The first call counts."""
        if self.state is RECEIVING:
            self.request_data(b"", True)
        if self.state is ENDED or not (captured := self._captured):
            return
        self.state = ENDED
        try:
            captured.end_time, captured.is_complete, captured.is_deleted = perf_counter(), is_complete, self.is_deleted
            reading = self._reading
            # It may be the last to hold its request, which waits with it unless that is larger than this.
            captured.held = (3 * OVERHEAD if captured.served else OVERHEAD) + (
                reading.held if reading else captured.size
            )
            if error is not None:
                captured.exception = errors.from_exception(error, captured.fingerprints, self._query)
                captured.held += len(captured.exception)
            if self._annotations:
                self._annotations.write_to(captured)
            is_due = self._capture.ended.put(captured, reading)
            self._close()
            if is_due:
                self._capture.ended.advance(captured.work(captured.size))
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
    def has_ended(self) -> bool:
        return self.state is ENDED

    @property
    def is_listed(self) -> bool:
        return self._is_sampled and not self.is_deleted

    @property
    def annotations(self) -> bytes | None:
        """As JSON. `None` if it has none yet, or has ended."""
        return notes.to_json() if (notes := self._annotations) else None

    @property
    def is_heavy(self) -> bool:
        """Whether `record_so_far` might take more than a few milliseconds."""
        reading = self._get_reading()
        return reading is not None and (reading.lock.locked() or reading.captured.work(reading.held) > HEAVY_BYTES)

    def send_deltas(self) -> None:
        """Gives watchers the deltas of what has been sent, and has the next chunk wake them."""
        self._checkpoint = 0
        if (reading := self._get_reading()) and reading.lock.acquire(False):
            try:
                if self.state < ENDED and reading.captured.status:
                    reading.read(True, perf_counter() + SLICE_SECONDS)
            except Exception as error:
                self.abandon(error)
            finally:
                reading.lock.release()

    def record_so_far(self, follow: Follow | None = None) -> Stored | None:
        """`None` once it has ended, or while it lacks a shape that it needs. A `follow` gets the later deltas."""
        if not (reading := self._get_reading()):
            return None
        with reading.lock:
            # Copied before the state is checked, so that the copy has nothing that is set at the end.
            captured, annotations = dataclasses.replace(reading.captured), self._annotations
            if self.state is ENDED:
                return None
            try:
                if annotations:
                    annotations.write_to(captured)
                response = reading.read(True).decoded() if captured.status else NO_BODY
                request = reading.read(False).decoded()
                if follow:
                    reading.follows += (follow,)
                    self._checkpoint = 0
                    follow.notify()  # of a chunk that was sent since the read above
                return self._capture.pipeline.record_so_far(captured, request, response)
            except Exception as error:
                self._fail(error)
                return None

    def forget(self) -> None:
        self.state, self._query = ENDED, b""
        self._captured = self._reading = self._annotations = None

    def _get_reading(self) -> Reading | None:
        """`None` once it has ended."""
        if not self._reading and (captured := self._captured):
            limits = self._capture.body_limit, self._capture.media_limit
            with self._capture.budget.lock:
                self._reading = self._reading or Reading(captured, *limits, self._first_allowance)
        return self._reading if self.state < ENDED else None

    def _close(self) -> None:
        self.forget()
        self._capture.exchanges.pop(self.id, None)
        self._capture.budget.release(self.id)

    def _fail(self, error: BaseException) -> None:
        self._capture.faults.report("internal", error)
        with contextlib.suppress(Exception):
            self._close()
            self._capture.pipeline.refresh_outputs()
        if not isinstance(error, Exception):
            raise error
