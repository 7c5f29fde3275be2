"""Bounds what the feed's readers hold, however many there are and however slowly they read.

A reader holds one rendered record at a time, and readers of the same one hold the same bytes. Large ones count
against a budget, and a reader that finds it used up waits. One that has stopped reading is cut off, but only when
another needs its place or its memory.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from time import monotonic

import anyio

from asgi_recorder._reader.answers import Render, View
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.loops import Waker
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._settings import Settings
from asgi_recorder._web.replies import Refusal

MAX_REPLIES = 128
"""Lists, single records, turns, exports and stats that are being sent. Streams have `max_subscribers`."""
STALLED_SECONDS = 10.0
SMALL_BYTES = 64 * 1024
"""What any reader may hold, outside the budget."""

_LEAST_BUDGET = 32 * 2**20
_RETRY_SECONDS = 0.05


class Slot:
    """One reader's place among the others, and what it holds."""

    def __init__(self, budget: "Budget", is_stream: bool) -> None:
        self._budget = budget
        self.is_stream = is_stream
        self.holding: tuple[Hashable, bytes] | None = None
        self.blocked_since = math.inf
        """When the send that it waits in began."""
        self.cut_off = Waker()

    async def fetch(self, view: View, render: Render, form: Hashable) -> bytes | None:
        """`view(render)`, within the budget. `form` names `render`. The bytes count until `release`."""
        self.release()
        has_room = True

        def render_if_room(stored: Stored) -> bytes:
            nonlocal has_room
            data = self._budget.render(self, stored, render, form)
            has_room = data is not None
            return data or b""

        while (data := await view(render_if_room)) is not None and not has_room:
            await self._budget.wait_for_room()
            has_room = True
        return data

    def release(self) -> None:
        self.holding = None


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._max_streams = settings.max_subscribers
        self._max_bytes = max(_LEAST_BUDGET, settings.max_bytes // 2)
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._open: tuple[Slot, ...] = ()

    def count(self, is_stream: bool) -> int:
        return sum(slot.is_stream == is_stream for slot in self._open)

    @contextmanager
    def admit(self, is_stream: bool) -> Iterator[Slot]:
        slot = Slot(self, is_stream)
        with self._lock:
            if is_stream and self.count(True) >= self._max_streams:
                raise _busy(
                    f"The feed has its {self._max_streams} subscribers already. Close one, or raise max_subscribers."
                )
            if not is_stream and self.count(False) >= MAX_REPLIES and not self._cut_off(lambda one: not one.is_stream):
                raise _busy(f"The feed is sending {MAX_REPLIES} replies already. Try again shortly.")
            self._open += (slot,)
        try:
            yield slot
        finally:
            with self._lock:
                self._remove(slot)

    def render(self, slot: Slot, stored: Stored, render: Render, form: Hashable) -> bytes | None:
        """`None` if there is no room. Heavy records are rendered in one thread, so each is rendered once."""
        key: Hashable = (stored.head, form)  # a confined caller is shown other fields
        data = (self._held().get(key) if stored.is_heavy else None) or render(stored)
        if len(data) > SMALL_BYTES:
            key = object() if stored.fields()["state"] == "in_flight" else key
            with self._lock:
                held = self._held()
                data = held.get(key, data)
                if self._is_full() and not any(data is other for other in held.values()):
                    return None
                slot.holding = key, data
        return data

    async def wait_for_room(self) -> None:
        while self._is_full():
            with self._lock:
                self._cut_off(lambda slot: slot.holding is not None)
            await anyio.sleep(_RETRY_SECONDS)

    def _held(self) -> dict[Hashable, bytes]:
        return dict(filter(None, [slot.holding for slot in self._open]))

    def _is_full(self) -> bool:
        return sum({id(data): len(data) for data in self._held().values()}.values()) >= self._max_bytes

    # These need the lock.

    def _cut_off(self, is_in_the_way: Callable[[Slot], bool]) -> bool:
        """Ends the reply of the one that has been stalled longest, if any is."""
        slot = min(filter(is_in_the_way, self._open), key=lambda slot: slot.blocked_since, default=None)
        if slot is None or monotonic() - slot.blocked_since < STALLED_SECONDS:
            return False
        self._remove(slot)
        slot.cut_off.wake()
        return True

    def _remove(self, slot: Slot) -> None:
        self._open = tuple(other for other in self._open if other is not slot)


def _busy(message: str) -> Refusal:
    return Refusal(503, message, headers={"retry-after": "5"})
