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
        self.granted: Future[None] = Future()
        self.granted.set_running_or_notify_cancel()
        self._slots = slots

    def release(self) -> None:
        """May be called more than once."""
        self._slots.release(self)


class Slots:
    def __init__(self, count: int, tokens: int, *, ours: bool = False) -> None:
        """`ours` says that nobody else sends requests to the runner."""
        self.count = count
        self.tokens = tokens
        self._lock = threading.RLock()
        self._held: set[Slot] = set()
        self._line: deque[Slot] = deque()
        self._contents = [_Contents() for _ in range(count if ours else 0)]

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

    def place(self, slot: Slot, tokens: Sequence[int], agent: int | None) -> None:
        """Gives the slot its number, if the runner is ours. `agent` tells an agent's run from others."""
        prompt, now = np.array(tokens, np.int32), time.monotonic()
        with self._lock:
            taken = {other.number for other in self._held}
            if not (free := {n: contents for n, contents in enumerate(self._contents) if n not in taken}):
                return
            shared = {
                number: contents.shared_with(prompt)
                for number, contents in free.items()
                if contents.agent in (None, agent) or now - contents.last_used > RESERVATION
            }
            best = max(shared, key=shared.__getitem__, default=None)
            if best is None or not (shared[best] > LEAST_SHARED * len(prompt) or (agent and free[best].agent == agent)):
                best = min(shared or free, key=lambda number: free[number].last_used)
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
