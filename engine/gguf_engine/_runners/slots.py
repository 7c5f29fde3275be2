"""Admits generations to a runner, first come first served.

llama.cpp fails every running request when a cache that its slots share fills up. So a generation gets in only with a
free slot and room for all the tokens that it may come to hold.
"""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import AbstractContextManager


class Slot:
    def __init__(self, slots: "Slots", tokens: int) -> None:
        self.tokens = tokens
        self.granted: Future[None] = Future()
        self.granted.set_running_or_notify_cancel()
        self._slots = slots

    def release(self) -> None:
        """May be called more than once."""
        self._slots.release(self)


class Slots:
    def __init__(self, count: int, tokens: int) -> None:
        self.count = count
        self.tokens = tokens
        self._lock = threading.RLock()
        self._held: set[Slot] = set()
        self._line: deque[Slot] = deque()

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

    def release(self, slot: Slot) -> None:
        with self._lock:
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
