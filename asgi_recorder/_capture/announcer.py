"""Shows this process's calls in flight to the others that share its store, from a thread.

A call is written once it has outlasted a round, so a short one costs nothing, and again if its annotations change. It
has what may be shown before `redact`, and no reply. The store drops it when its record comes, or this process has gone.
"""

import contextlib
import threading
import time
import weakref
from itertools import islice

from asgi_recorder._build.build import as_started
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import REPLYING, InFlight
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.loops import ThreadPace
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._wire.shorten import shorten

_ROUND_SECONDS, _RENEW_SECONDS, _IDLE_SECONDS = 0.2, 1.0, 5.0
_MAX_CALLS, _NEW_AT_ONCE = 1000, 200
_MAX_REQUEST_BYTES, _MAX_ANNOTATION_BYTES = 16 * 1024, 4 * 1024


class Announcer:
    def __init__(self, capture: Capture[InFlight], store: BufferedStore) -> None:
        self._capture, self._store = weakref.proxy(capture), store
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._running = threading.Lock()
        self._seen: set[str] = set()
        """The ids of the last round."""
        self._shown: dict[str, int] = {}
        """By id, the hash of the annotations that the store has."""
        self._renewed_at = 0.0

    def wake(self) -> None:
        """For each exchange that begins, once it is in the table. It never waits."""
        if not self._running.locked() and self._running.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                threading.Thread(target=self._run, name="asgi-recorder calls in flight", daemon=True).start()

    def _run(self) -> None:
        with contextlib.suppress(ReferenceError):  # the recorder has gone
            busy_at = time.monotonic()
            while time.monotonic() - busy_at < _IDLE_SECONDS:
                time.sleep(_ROUND_SECONDS)
                try:
                    self._announce()
                except Unavailable:
                    time.sleep(_RENEW_SECONDS)  # the next write of a record tells of it
                except Exception as error:
                    self._capture.faults.log("calls in flight could not be shown to other hosts", error)
                if self._capture.exchanges:
                    busy_at = time.monotonic()
            self._running.release()
            if self._capture.exchanges:  # one began while the lock was still held
                self.wake()

    def _announce(self) -> None:
        capture, exchanges = self._capture, self._capture.exchanges.copy()
        listed = ((id, one) for id, one in exchanges.items() if one.is_listed and one.state >= REPLYING)
        calls = dict(islice(listed, _MAX_CALLS))
        lasting, self._seen = {id: hash(one.annotations) for id, one in calls.items() if id in self._seen}, set(calls)
        changed = [id for id, notes in lasting.items() if self._shown.get(id) != notes][:_NEW_AT_ONCE]
        # One that has ended stays until its record takes its place.
        kept = [id for id in self._shown if id in exchanges or capture.ended.has(id) or self._store.is_waiting(id)]
        is_due = bool(self._shown) and time.monotonic() - self._renewed_at > _RENEW_SECONDS
        if not (changed or is_due or len(kept) < len(self._shown)):
            return
        pace, written = ThreadPace(), []
        for id in changed:
            pace.pause_if_due()
            if stored := calls[id].record_so_far():
                written.append(self._to_show(stored))
        found = self._store.show_in_flight(kept, written)
        notes = self._shown | {id: lasting[id] for id in changed}
        self._shown, self._renewed_at = {id: notes.get(id, 0) for id in found}, time.monotonic()
        for id, is_deleted in found.items():
            if is_deleted and id in exchanges:
                exchanges[id].is_deleted = True

    def _to_show(self, stored: Stored) -> Stored:
        call = _shortened(as_started(stored))
        call.note_preview(jsonlib.loads(stored.preview))
        served = self._capture.requests.get(stored.cause_id or "")
        if served and (request := self._capture.pipeline.requests.so_far(served)):
            call.cause_request = _shortened(request)
        return call


def _shortened(stored: Stored) -> Stored:
    request, notes = shorten(stored.request, _MAX_REQUEST_BYTES), shorten(stored.annotations, _MAX_ANNOTATION_BYTES)
    if (len(request), len(notes)) == (stored.request_size, len(stored.annotations)):
        return stored
    return Stored(stored.fields() | {"truncated": True}, request, annotations=notes, config=stored.config)
