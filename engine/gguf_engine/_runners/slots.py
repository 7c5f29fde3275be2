"""Admits generations to a runner, first come first served.

llama.cpp fails every running request when a cache that its slots share fills up. So a generation gets in only with a
free slot and room for all the tokens that it may come to hold.

The engine also chooses which slot. llama.cpp would give two agents with one system prompt the same slot, where each
turn of one overwrites the history of the other.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

RESERVATION = 60.0
"""Seconds after an agent's turn in which its slot goes to another request only if no other is free."""
LEAST_SHARED = 0.1
"""The share of a prompt that a slot must hold to be preferred to the one least recently used."""
LEAST_COPIED = 256
"""The tokens of reading that a copy of a slot must save. It must also save half as many as it copies."""


def _pending() -> Future[None]:
    """A future that no waiter can cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


@dataclass
class Copy:
    source: int
    done: Future[None] = field(default_factory=_pending)


@dataclass
class _Contents:
    prompt: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    agent: int | None = None
    last_used: float = float("-inf")

    def shared_with(self, prompt: NDArray[np.int32]) -> int:
        length = min(len(prompt), len(self.prompt))
        differences = np.flatnonzero(prompt[:length] != self.prompt[:length])
        return int(differences[0]) if len(differences) else length


class Slot:
    def __init__(self, slots: "Slots", tokens: int) -> None:
        self.tokens = tokens
        self.number: int | None = None
        self.granted = _pending()
        self.copy: Copy | None = None
        """Set if the holder should first copy another slot into this one."""
        self.waits_for: list[Copy] = []
        """The copies that are being made of this slot, which a generation in it would hold up."""
        self._slots = slots

    def release(self) -> None:
        """May be called more than once."""
        self._slots.release(self)


class Slots:
    def __init__(self, count: int, tokens: int, *, ours: bool = False) -> None:
        """`ours` says that nobody else sends requests to the runner."""
        self.count = count
        self.tokens = tokens
        self.longest_copy = 0
        """In tokens. With 0, no slot is copied."""
        self._lock = threading.RLock()
        self._held: set[Slot] = set()
        self._line: deque[Slot] = deque()
        self._contents = [_Contents() for _ in range(count if ours else 0)]

    def has_others(self, own: set[Slot]) -> bool:
        with self._lock:
            return not self._held <= own

    @property
    def full(self) -> bool:
        return bool(self._line) or len(self._held) >= self.count

    async def acquire(self, tokens: int, waiting: AbstractContextManager[None]) -> Slot:
        """`waiting` is entered only if there is a wait."""
        slot = Slot(self, min(tokens, self.tokens))
        with self._lock:
            self._line.append(slot)
            self._admit()
        try:
            if not slot.granted.done():
                with waiting:
                    await asyncio.wrap_future(slot.granted)
        except BaseException:
            slot.release()
            raise
        return slot

    def place(self, slot: Slot, tokens: Sequence[int], agent: int | None, *, may_copy: bool) -> None:
        """Gives the slot its number, if the runner is ours. `agent` tells an agent's run from others."""
        prompt, now = np.array(tokens, np.int32), time.monotonic()
        with self._lock:
            taken = {other.number for other in self._held}
            if not (free := {n: contents for n, contents in enumerate(self._contents) if n not in taken}):
                return
            shared = {number: contents.shared_with(prompt) for number, contents in free.items()}
            unreserved = [
                n for n, one in free.items() if one.agent in (None, agent) or now - one.last_used > RESERVATION
            ]
            best = max(unreserved, key=shared.__getitem__, default=None)
            if best is None or not (shared[best] > LEAST_SHARED * len(prompt) or (agent and free[best].agent == agent)):
                best = min(unreserved or free, key=lambda number: free[number].last_used)
            source = max(free, key=shared.__getitem__)
            saved, copied = shared[source] - shared[best], len(free[source].prompt)
            if may_copy and saved >= max(LEAST_COPIED, copied / 2) and copied <= self.longest_copy:
                slot.copy = Copy(source)
            slot.waits_for = [other.copy for other in self._held if other.copy and other.copy.source == best]
            slot.number, self._contents[best] = best, _Contents(prompt, agent, now)

    def release(self, slot: Slot) -> None:
        with self._lock:
            if slot.number is not None and slot in self._held:
                self._contents[slot.number].last_used = time.monotonic()
            self._held.discard(slot)
            if not slot.granted.done() and slot in self._line:
                self._line.remove(slot)
            self._admit()

    def _admit(self) -> None:
        free = self.tokens - sum(slot.tokens for slot in self._held)
        while self._line and len(self._held) < self.count and self._line[0].tokens <= free:
            slot = self._line.popleft()
            free -= slot.tokens
            self._held.add(slot)
            slot.granted.set_result(None)
