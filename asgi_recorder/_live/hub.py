"""Tells subscribers that there is something new. Publishing never waits, and never copies a record.

A subscriber is a cursor into the store, so for finished records the hub only wakes it. Live text has no store to
come from: each watcher has a small backlog in which the deltas of one exchange merge while they wait. When it
is full, text is dropped and the next delta says so; the finished record has it all in any case.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asgi_recorder._folding.fold import Delta
from asgi_recorder._runtime.loops import Waker

BACKLOG_BYTES = 256 * 1024

_ITEM_OVERHEAD = 256
_PIECE_OVERHEAD = 64
_MAX_UNREAD = 2048


class Follow:
    """One watcher's interest in one exchange."""

    __slots__ = ("_watcher", "has_gap", "id", "matches")

    def __init__(self, watcher: "Watcher", id: str) -> None:
        self._watcher = watcher
        self.id = id
        self.matches = True
        self.has_gap = False

    @property
    def is_wanted(self) -> bool:
        return self.matches and self._watcher.is_open

    def notify(self) -> None:
        self._watcher.notify(self.id)

    def add(self, delta: Delta) -> None:
        self._watcher.add(self, delta)


class Watcher:
    """The backlog of a subscriber with `live=true`."""

    def __init__(self, waker: Waker) -> None:
        self._waker = waker
        self._lock = threading.Lock()
        self._backlog: dict[tuple[Any, ...], tuple[Follow, dict[str, Any] | None]] = {}
        self._size = 0
        self._unread: dict[str, None] = {}
        self.is_open = True

    def start(self, id: str) -> Follow | None:
        with self._lock:
            if self._size > BACKLOG_BYTES:
                return None
            follow = Follow(self, id)
            self._backlog[follow,] = (follow, None)
            self._size += _ITEM_OVERHEAD
        self._waker.wake()
        return follow

    def notify(self, id: str) -> None:
        """Notes that an exchange has chunks that nobody has read. The watcher's own task will read them."""
        with self._lock:
            if len(self._unread) < _MAX_UNREAD:
                self._unread[id] = None
        self._waker.wake()

    def take_unread(self) -> list[str]:
        with self._lock:
            unread, self._unread = self._unread, {}
        return list(unread)

    def add(self, follow: Follow, delta: Delta) -> None:
        key = (follow, delta.kind, delta.choice, delta.index)
        with self._lock:
            if self._size > BACKLOG_BYTES or len(delta.text) > BACKLOG_BYTES:
                follow.has_gap = True
                return
            _, event = self._backlog.get(key, (follow, None))
            if event is None:
                event = {"id": follow.id, "text": [], "kind": delta.kind, "choice": delta.choice, "index": delta.index}
                self._backlog[key] = (follow, event)
                self._size += _ITEM_OVERHEAD
            if delta.name:
                event["name"] = delta.name[:256]
            if follow.has_gap:
                event["gap"], follow.has_gap = True, False
            event["text"].append(delta.text)
            self._size += _PIECE_OVERHEAD + len(delta.text) * (1 if delta.text.isascii() else 4)
        self._waker.wake()

    def take(self) -> list[tuple[Follow, dict[str, Any] | None]]:
        """What happened since the last call, in order. `None` stands for the start of an exchange."""
        with self._lock:
            backlog, self._backlog, self._size = self._backlog, {}, 0
        return [(follow, event and event | {"text": "".join(event["text"])}) for follow, event in backlog.values()]


class Hub:
    def __init__(self, has_deltas: bool) -> None:
        self.has_deltas = has_deltas
        self._lock = threading.Lock()
        # Tuples, replaced whole, so that publishers in any thread read them with no lock.
        self.wakers: tuple[Waker, ...] = ()
        self.watchers: tuple[Watcher, ...] = ()

    @contextmanager
    def subscribe(self) -> Iterator[Waker]:
        waker = Waker()
        with self._lock:
            self.wakers += (waker,)
        try:
            yield waker
        finally:
            with self._lock:
                self.wakers = tuple(other for other in self.wakers if other is not waker)

    @contextmanager
    def watch(self, waker: Waker) -> Iterator[Watcher]:
        watcher = Watcher(waker)
        with self._lock:
            self.watchers += (watcher,)
        try:
            yield watcher
        finally:
            watcher.is_open = False
            watcher.take()
            with self._lock:
                self.watchers = tuple(other for other in self.watchers if other is not watcher)

    def publish(self) -> None:
        for waker in self.wakers:
            waker.wake()

    def announce(self, id: str) -> tuple[Follow, ...]:
        """Tells the watchers of a new exchange, and returns those that are to get its deltas."""
        follows = [watcher.start(id) for watcher in self.watchers]
        return tuple(follow for follow in follows if follow and self.has_deltas)
