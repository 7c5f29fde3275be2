"""Keeps what a deletion covers out of the backend, though it was in flight or in a queue then, in any worker.

The deleter first adds an `Erasure` to the backend, and then looks for the records. A writer reads the erasures before
each write, and again after it. So either the deleter finds a record, or its writer finds the erasure. Calls block.
"""

import math
import threading
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from asgi_recorder._record.erasure import KEPT_SECONDS, Erasure, erased_request
from asgi_recorder._record.filters import FIRST, LAST, Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._store.backend import Backend, State

_MAX_ERASURES = _MAX_CAUSES = 10_000
_until = attrgetter("until")


class Batch(NamedTuple):
    records: Sequence[Stored] = ()
    requests: Sequence[Stored] = ()
    unread: Sequence[Stored] = ()


class Erasures:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._erasures: list[Erasure] = []
        """In the order of `until`, so that a record which began after them all costs one comparison."""
        self._last_number, self._oldest_number = 0, math.inf
        self._causes: OrderedDict[str, Erasure] = OrderedDict()
        self.new_causes: set[str] = set()
        """Those whose stored calls `stored_calls` has yet to find."""

    def add(self, erasure: Erasure) -> None:
        if self._backend.is_shared:
            self._backend.add_erasure(erasure.to_json())
            self.refresh()
        else:
            self._note(erasure)

    def refresh(self) -> None:
        with self._lock:
            for number, data in sorted(self._backend.erasures(self._last_number).items()):
                self._last_number, self._oldest_number = number, min(number, self._oldest_number)
                # The deleter's clock may be ahead, which must not cost records that have yet to begin.
                self._note(replace(erasure := Erasure.from_json(data), until=min(erasure.until, time.time())))

    def forget_old(self) -> None:
        """A day's worth at a time, so the backend has none that is over two days old."""
        if self._oldest_number < (cutoff := int((time.time() - KEPT_SECONDS) * 1e6)) - KEPT_SECONDS * 1e6:
            self._backend.forget_erasures(cutoff)
            self._oldest_number = cutoff if self._last_number > cutoff else math.inf

    def covers(self, stored: Stored) -> bool:
        of_cause = self._causes.get(stored.cause_id or "")
        return bool(of_cause and of_cause.covers_call(stored)) or any(one.covers(stored) for one in self._after(stored))

    def screened(self, batch: Batch) -> Batch:
        """Without what is covered. It notes the causes among that, since their calls go too."""
        if not self._erasures:
            return batch
        inbound = [one for one in batch.records if self._after(one) and one.fields().get("direction") != "outbound"]
        for cause in (*batch.requests, *inbound):
            if erasure := next((one for one in self._after(cause) if one.covers_cause(cause)), None):
                self._causes[cause.id] = erasure
                self.new_causes.add(cause.id)
        requests = [
            erased_request(one) if one.id in self._causes and self.covers(one) else one for one in batch.requests
        ]
        records, unread = ([one for one in some if not self.covers(one)] for some in (batch.records, batch.unread))
        while len(self._causes) > _MAX_CAUSES:
            self._causes.popitem(last=False)
        return Batch(records, requests, unread)

    def stored_calls(self, state: State) -> Batch:
        """Those of the `new_causes` that are covered."""
        wanted = Filter({"cause": set(self.new_causes)})
        seqs = [int(row.key) for _, rows in self._backend.select(wanted, state, FIRST, LAST) for row in rows]
        calls = [one for page in self._backend.read_pages(seqs, with_bodies=False) for one in page.values()]
        unread = [one for one in self._backend.unread(wanted).calls if wanted.matches(one)]
        return Batch(list(filter(self.covers, calls)), (), list(filter(self.covers, unread)))

    def _after(self, stored: Stored) -> list[Erasure]:
        erasures = self._erasures
        return erasures[bisect_left(erasures, stored.started_at, key=_until) :]

    def _note(self, erasure: Erasure) -> None:
        """The list is replaced whole, since it is read with no lock."""
        cutoff = bisect_left(self._erasures, time.time() - KEPT_SECONDS, key=_until)
        insort(erasures := self._erasures[max(cutoff, len(self._erasures) - _MAX_ERASURES) :], erasure, key=_until)
        self._erasures = erasures
