"""Tells subscribers that there is something new. Publishing never waits, and never copies a record.

A subscriber is a cursor into the store, so for finished records the hub only wakes it. Live text has no store to
come from. Deltas merge while they wait in the hub. The first watcher to run encodes them, and puts the same bytes in
the backlog of each watcher that follows their exchange. Where there is no room, text is dropped and the next delta
says so; the finished record has it all in any case.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from asgi_recorder._apis.folding.fold import Delta
from asgi_recorder._common import jsonlib, sse
from asgi_recorder._runtime.loops import Waker
from asgi_recorder._runtime.process import renew_after_fork

BACKLOG_BYTES = 256 * 1024

_ITEM_OVERHEAD = 256
_PIECE_OVERHEAD = 64
_MAX_UNREAD = 2048
_MAX_DELTA_CHARS = 8000  # at six bytes each, the longest escape, still a short enough line


class Follow:
    """The interest of some watchers in one exchange, from one point in its text on."""

    __slots__ = ("_hub", "has_gap", "id", "lagging", "watchers")

    def __init__(self, hub: "Hub", id: str, watchers: Iterable["Watcher"]) -> None:
        self._hub = hub
        self.id = id
        self.watchers = set(watchers)
        self.lagging: set[Watcher] = set()
        """Those that had no room for its last delta."""
        self.has_gap = False
        """Whether the hub itself had none."""

    @property
    def is_wanted(self) -> bool:
        return any(watcher.is_open for watcher in tuple(self.watchers))

    def notify(self) -> None:
        self._hub.notify(self.id)

    def add(self, delta: Delta) -> None:
        self._hub.add(self, delta)


class Watcher:
    """The backlog of a subscriber with `live=true`. The hub's lock guards it."""

    def __init__(self, waker: Waker) -> None:
        self.waker = waker
        self.backlog: list[tuple[Follow, bytes | None]] = []
        """Encoded deltas. `None` stands for the start of an exchange."""
        self.size = 0
        self.is_open = True

    def put(self, follow: Follow, data: bytes | None) -> bool:
        if not self.is_open or self.size > BACKLOG_BYTES:
            return False
        self.backlog.append((follow, data))
        self.size += _ITEM_OVERHEAD if data is None else _PIECE_OVERHEAD + len(data)
        return True


class Hub:
    def __init__(self, has_deltas: bool) -> None:
        self.has_deltas = has_deltas
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        # Tuples, replaced whole, so that publishers in any thread read them with no lock.
        self.wakers: tuple[Waker, ...] = ()
        self.watchers: tuple[Watcher, ...] = ()
        self._unread: dict[str, None] = {}
        self._deltas: dict[tuple[Follow, str, int, int], dict[str, Any]] = {}
        self._size = 0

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
            with self._lock:
                watcher.is_open, watcher.backlog = False, []
                self.watchers = tuple(other for other in self.watchers if other is not watcher)
                if not self.watchers:
                    self._unread, self._deltas, self._size = {}, {}, 0

    def publish(self) -> None:
        for waker in self.wakers:
            waker.wake()

    def announce(self, id: str) -> tuple[Follow, ...]:
        """Tells the watchers of a new exchange, and returns what is to get its deltas."""
        follow = Follow(self, id, ())
        with self._lock:
            follow.watchers.update(watcher for watcher in self.watchers if watcher.put(follow, None))
        self._wake_watchers()
        return (follow,) if self.has_deltas else ()

    def notify(self, id: str) -> None:
        """Notes that an exchange has chunks that nobody has read. A watcher's own task will read them."""
        with self._lock:
            if len(self._unread) < _MAX_UNREAD:
                self._unread[id] = None
        self._wake_watchers()

    def add(self, follow: Follow, delta: Delta) -> None:
        key = (follow, delta.kind, delta.choice, delta.index)
        with self._lock:
            if self._size > BACKLOG_BYTES or len(delta.text) > BACKLOG_BYTES or not self.watchers:
                follow.has_gap = True
                return
            is_first = not self._deltas
            if (event := self._deltas.get(key)) is None:
                event = {"id": follow.id, "text": [], "kind": delta.kind, "choice": delta.choice, "index": delta.index}
                self._deltas[key] = event
                self._size += _ITEM_OVERHEAD
            if delta.name:
                event["name"] = delta.name[:256]
            if follow.has_gap:
                event["gap"], follow.has_gap = True, False
            event["text"].append(delta.text)
            self._size += _PIECE_OVERHEAD + len(delta.text) * (1 if delta.text.isascii() else 4)
        if is_first:
            self._wake_watchers()

    def unread(self) -> Iterator[str]:
        """Takes the ids one at a time, so that a watcher that leaves halfway leaves the rest to the others."""
        for id in list(self._unread):
            with self._lock:
                if id not in self._unread:
                    continue
                del self._unread[id]
            yield id

    def take(self, watcher: Watcher) -> list[tuple[Follow, bytes | None]]:
        """What happened since the watcher's last call, in order."""
        with self._lock:
            deltas, self._deltas, self._size = self._deltas, {}, 0
            watcher.size = 0  # its backlog is about to be taken, so it has room
            for (follow, *_), event in deltas.items():
                _hand_out(follow, event | {"text": "".join(event["text"])})
            backlog, watcher.backlog, watcher.size = watcher.backlog, [], 0
        return backlog

    def _wake_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.waker.wake()


def _hand_out(follow: Follow, event: dict[str, Any]) -> None:
    data = _encode(event)
    after_gap = _encode(event | {"gap": True}) if follow.lagging else data
    follow.lagging = {
        watcher
        for watcher in tuple(follow.watchers)
        if not watcher.put(follow, after_gap if watcher in follow.lagging else data) and watcher.is_open
    }


def _encode(event: dict[str, Any]) -> bytes:
    text = event["text"]
    pieces = (text[start : start + _MAX_DELTA_CHARS] for start in range(0, len(text) or 1, _MAX_DELTA_CHARS))
    return b"".join(sse.encode("delta", jsonlib.dumps(event | {"text": piece})) for piece in pieces)
