"""All that is done to a backend in threads: writing, deleting, syncing, tidying and linking. Every call blocks.

A record waits in a queue until the queue's thread has written it, which gives it its number. One more thread runs while
there is a reason: it syncs ten times a second for subscribers, tidies, and links what was written. A backend that no
other process shares has no queue, and is written by whoever adds a record.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from asgi_recorder._record.erasure import Erasure
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import UnreadCall
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.process import no_fork
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend, State, Unavailable
from asgi_recorder._store.cache import Cache
from asgi_recorder._store.erasures import Batch, Erasures
from asgi_recorder._store.health import Health
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.waiting import QueuedRequest, Unwritten

if TYPE_CHECKING:
    from asgi_recorder._store.links.linker import Linker

T = TypeVar("T")

_POLL_SECONDS = 0.1
_TIDY_SECONDS = 0.5
_RETRY_SECONDS = 0.2
_READER_SECONDS = 10.0
_DELETED_AT_ONCE = 500
_QUIET_SECONDS = 0.35
"""Linking begins this long after the last write, so that a file is left alone within a second of the last request."""
_LINK_AFTER_SECONDS = 3.0
"""Or after this long in steady traffic, once somebody has asked. To link a record costs as much as to record it."""
_MAX_LINKED_AT_SHUTDOWN = 2000
_LINK_SECONDS_IN_TRAFFIC, _LINK_SECONDS_WHEN_QUIET, _LINK_SECONDS_AT_SHUTDOWN = 0.02, 0.1, 3.0
"""The first two are spent after each poll's wait."""


class Keeper:
    def __init__(self, backend: Backend, state: State, settings: Settings, hub: Hub, faults: Faults) -> None:
        self.backend, self.state, self._hub, self._faults = backend, state, hub, faults
        self.unwritten, self.cache, self.health = Unwritten(settings), Cache(), Health(backend, hub, faults)
        self.changing, self._erasures = threading.RLock(), Erasures(backend)
        self._syncing = threading.RLock() if backend.is_shared else self.changing
        self._linking, self._starting, self._watching = threading.Lock(), threading.Lock(), threading.Lock()
        self._watcher: threading.Thread | None = None
        self._has_max_age, self._reported_lost = bool(settings.max_age), self.health.dropped
        self._tried_at = self._synced_at = self._tidied_at = self._written_at = -math.inf
        self._link_at = math.inf
        self.elsewhere: dict[str, Stored] = {}
        """The calls that other processes had in flight with `state`. They are fetched only while somebody reads."""
        self.read_at = -math.inf
        self._was_asked, self._unlinked = False, 0
        """Whether a question has come, and how many records this process has written since all were linked."""

    @property
    def is_behind(self) -> bool:
        """Whether `state` may lack records that this process has written."""
        return self._written_at > self._synced_at

    @property
    def unreported(self) -> int:
        """Dropped records that the backend has not been told of."""
        return self.health.dropped - self._reported_lost

    def sync(self, asked_at: float = math.inf) -> None:
        with contextlib.suppress(Unavailable), self._syncing:
            if asked_at >= self._tried_at:  # else one that began later has answered this caller too
                self._sync()
        self.keep_watch()

    def write_now(self, records: list[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        with self.changing:
            kept = self._erasures.screened(Batch(records, requests))
            self.backend.write(kept.records, lost, kept.requests)
            self._erase_calls()
            self.sync()

    def write(self, batch: list[Stored | QueuedRequest | UnreadCall]) -> None:
        """Of the queue. It returns when they are written or dropped."""
        requests = {item.stored.id: item.stored for item in batch if isinstance(item, QueuedRequest)}
        records = [item for item in batch if isinstance(item, Stored)]
        unread = [item.stored for item in batch if isinstance(item, UnreadCall)]
        if self._write_or_drop(records, list(requests.values()), unread) and self.unreported:
            self._write_or_drop([], [])
        if self._hub.wakers:
            self.sync()
        self.keep_watch()

    def delete(self, ids: list[str]) -> None:
        """Raises `Unavailable`. With no ids it still counts as a deletion, which may have been of records in flight."""
        try:
            for start in range(0, len(ids) or 1, _DELETED_AT_ONCE):
                self._delete(ids[start : start + _DELETED_AT_ONCE])
                time.sleep(0.001)  # or this thread would take the lock again before any other
        finally:
            self.sync()

    def add_unread_now(self, call: Stored) -> None:
        with self.changing:
            self.backend.add_unread(self._erasures.screened(Batch(unread=[call])).unread)
            self.sync()

    def delete_unread(self, ids: Collection[str]) -> None:
        with self.changing:
            self.backend.delete_unread(ids)

    def rewrite(self) -> None:
        with self.changing:
            self.backend.rewrite()

    def add_erasure(self, erasure: Erasure) -> None:
        with self.changing:
            self._erasures.add(erasure)
            self._forget_erased()

    def show_in_flight(self, ids: Collection[str], calls: Sequence[Stored]) -> dict[str, bool]:
        """As with records, it reads the erasures before the write and after it. It passes over what they cover."""
        erased = self._erased_among(calls)
        found = self.backend.show_in_flight({*ids} - erased, [call for call in calls if call.id not in erased])
        if late := self._erased_among(calls) - erased:
            found = self.backend.show_in_flight(found.keys() - late, [])
        return dict.fromkeys(erased | late, False) | found

    def ask_linker(self, question: Callable[["Linker"], T]) -> T:
        with self._linking:
            answer = question(self._linker)
        self._was_asked = True
        self._link_soon()
        self.keep_watch()
        return answer

    def close(self) -> None:
        """The watcher must not begin a write at once: uvicorn ends by a signal, which would cut it short."""
        with self._watching:
            with contextlib.suppress(Unavailable), self.changing:
                if lost := self.unreported:
                    self.backend.write([], lost)
                    self._reported_lost += lost
            if self._link_at < math.inf and 0 < self._unlinked <= _MAX_LINKED_AT_SHUTDOWN:
                self._link(_LINK_SECONDS_AT_SHUTDOWN)
            with self.changing:
                self.backend.close()
            self._tidied_at, self._link_at = time.monotonic(), math.inf
        self.health.log_dropped()

    def keep_watch(self) -> None:
        with self._starting:
            if self._watcher is None and self._needs_watching:
                name, arguments = "asgi-recorder store watcher", [weakref.ref(self)]
                self._watcher = threading.Thread(target=Keeper._watch, args=arguments, name=name, daemon=True)
                with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                    self._watcher.start()

    def _sync(self) -> None:
        with self._syncing:
            self._tried_at = time.monotonic()
            try:
                state = self.backend.sync()
                is_read = self._hub.wakers or self._tried_at - self.read_at < _READER_SECONDS
                elsewhere = self.backend.in_flight() if is_read else {}
            except Unavailable as problem:
                self.elsewhere = {}
                self.health.fail("reading", problem)
                raise
            before, self.state, self._synced_at = self.state, state, self._tried_at
            were_elsewhere, self.elsewhere = self.elsewhere.keys(), elsewhere
            has_expired = self._has_max_age and state.first_seq != before.first_seq
            if not self.backend.is_in_memory and (has_expired or state.gaps != before.gaps):
                self.cache = Cache()
        if state.deletions != before.deletions and self.unwritten.all():
            with contextlib.suppress(Unavailable):
                self._erasures.refresh()
                self._forget_erased()
        self.health.succeed("reading")
        for id in elsewhere.keys() - were_elsewhere if self._hub.watchers else ():
            self._hub.announce(id)
        if state != before or elsewhere.keys() != were_elsewhere:
            self._hub.publish()

    def _write_or_drop(self, records: list[Stored], requests: list[Stored], unread: Sequence[Stored] = ()) -> bool:
        lost = self.unreported
        while True:
            try:
                with self.changing:
                    self._erasures.refresh()
                    # One that is not among the unwritten has been deleted.
                    waiting = [stored for stored in records if stored.id in self.unwritten]
                    batch = self._erasures.screened(Batch(waiting, requests, unread))
                    if batch.unread:
                        self.backend.add_unread(batch.unread)
                    self.backend.write(batch.records, lost, batch.requests)
                    self._written_at = time.monotonic()
                    self._reported_lost += lost
                    self.unwritten.remove([stored.id for stored in records])
            except Unavailable as problem:
                self.health.fail("writing", problem)
                if not problem.is_temporary:
                    break
            except Exception as error:
                self._faults.log(f"records could not be written to {self.backend.title}", error)
                break
            else:
                self.health.succeed("writing")
                self._unlinked += len(records)
                self._link_soon()
                self._erase_after_writing(batch)
                return True
            time.sleep(_RETRY_SECONDS)
        self._faults.count(self.backend.name, len(records))
        self.unwritten.note_dropped(records)
        return False

    def _erase_after_writing(self, batch: Batch) -> None:
        """What a deletion in another worker may have missed, since it was being written meanwhile."""
        while True:
            try:
                with self.changing:
                    self._erasures.refresh()
                    if (kept := self._erasures.screened(batch)) != batch:
                        self._remove(Batch(*(_not_in(*pair) for pair in zip(batch, kept, strict=True))))
                        self.backend.write([], 0, kept.requests)
                    self._erase_calls()
                    return self._erasures.forget_old()
            except Unavailable as problem:
                self.health.fail("writing", problem)
                if not problem.is_temporary:
                    return
            time.sleep(_RETRY_SECONDS)

    def _erase_calls(self) -> None:
        """Those that were stored before it was known that an erasure covers their cause."""
        if self._erasures.new_causes:
            self._sync()
            self._remove(self._erasures.stored_calls(self.state))
            self._erasures.new_causes.clear()

    def _remove(self, batch: Batch) -> None:
        if batch.records:
            self._delete([stored.id for stored in batch.records])
            self._sync()
        if batch.unread:
            self.backend.delete_unread([call.id for call in batch.unread])

    def _erased_among(self, calls: Sequence[Stored]) -> set[str]:
        if calls:
            self._erasures.refresh()
        return {call.id for call in calls if any(map(self._erasures.covers, filter(None, (call, call.cause_request))))}

    def _forget_erased(self) -> None:
        self.unwritten.remove([stored.id for stored in self.unwritten.all() if self._erasures.covers(stored)])

    def _delete(self, ids: Collection[str]) -> None:
        with self.changing:  # so that each record either has its number, or will never be written
            self._sync()
            self.backend.delete(ids)
            self.unwritten.remove(ids)

    @cached_property
    def _linker(self) -> "Linker":
        with no_fork:
            from asgi_recorder._store.links.linker import Linker

        return Linker(self.backend, self._faults)

    def _link_soon(self) -> None:
        """Only where the links are kept with the records. Any others are made when somebody asks."""
        if self.backend.tables:
            self._link_at = min(self._link_at, time.monotonic() + _LINK_AFTER_SECONDS)

    def _link(self, seconds: float) -> None:
        if not self._linking.acquire(blocking=False):  # a question is doing it
            return
        due, unlinked, self._link_at = self._link_at, self._unlinked, math.inf
        try:
            self._sync()
            if self._linker.advance(self.state, seconds):
                self._unlinked -= unlinked
            else:
                self._link_at = due
        except Unavailable:
            pass  # the next write or question tries again
        except Exception as error:
            self._faults.log("records could not be linked", error)
        finally:
            self._linking.release()

    @property
    def _has_subscribers(self) -> bool:
        return self.backend.is_shared and bool(self._hub.wakers)

    @property
    def _needs_watching(self) -> bool:
        return self._has_subscribers or self.backend.needs_tidying or self._link_at < math.inf

    @staticmethod
    def _watch(reference: "weakref.ref[Keeper]") -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if (self := reference()) is None:
                return
            try:
                with self._watching:
                    self._do_what_is_due()
            except Exception as error:
                self._faults.log(f"{self.backend.title} could not be watched", error)
            with self._starting:
                if not self._needs_watching:
                    self._watcher = None
                    return
            del self

    def _do_what_is_due(self) -> None:
        now = time.monotonic()
        if is_untidy := self.backend.needs_tidying and now - self._tidied_at > _TIDY_SECONDS:
            self._tidy()
        if is_untidy or self._has_subscribers:
            self.sync()
        is_quiet = now - self._written_at > _QUIET_SECONDS
        if self._link_at < math.inf and (is_quiet or (self._was_asked and now >= self._link_at)):
            self._link(_LINK_SECONDS_WHEN_QUIET if is_quiet else _LINK_SECONDS_IN_TRAFFIC)

    def _tidy(self) -> None:
        self.unwritten.expire()
        try:
            with self.changing:
                has_more = self.backend.tidy()
        except Unavailable as problem:
            self.health.fail("writing", problem)
            has_more = False
        self._tidied_at = -math.inf if has_more else time.monotonic()


def _not_in(records: Sequence[Stored], kept: Sequence[Stored]) -> list[Stored]:
    ids = {stored.id for stored in kept}
    return [stored for stored in records if stored.id not in ids]
