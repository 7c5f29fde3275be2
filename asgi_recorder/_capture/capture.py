"""What the exchanges in flight of one recorder share: the rule that selects them, their table and their memory."""

import random
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from asgi_recorder._capture.selection import selector
from asgi_recorder._live.hub import Hub
from asgi_recorder._pipeline import Pipeline
from asgi_recorder._records import headers
from asgi_recorder._records.captured import OVERHEAD, Headers
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings

E = TypeVar("E")

FIRST_ALLOWANCE = 2048
"""The bytes of its bodies that an exchange may hold before it reserves any."""
_FIRST_RESERVATION = OVERHEAD + FIRST_ALLOWANCE

# A generator of our own leaves the sequence of a host that seeds `random` as it was, and forks safely.
chance = random.SystemRandom().random


class Capture(Generic[E]):
    def __init__(self, settings: Settings, pipeline: Pipeline, hub: Hub, worker: Worker, faults: Faults) -> None:
        self.pipeline, self.hub, self.worker, self.faults = pipeline, hub, worker, faults
        self.body_limit = settings.body_limit
        self.request_headers, self.query_names = headers.request_headers(), headers.query_names()
        self.selects = selects = selector(settings.include, settings.exclude)
        self.sample_rate = rate = settings.sample_rate
        """Of the exchanges that `selects` chose."""
        if rate < 1 and not any(output.counts_every_exchange for output in pipeline.outputs):
            self.selects, self.sample_rate = lambda scope: selects(scope) and chance() < rate, 1.0
        self.find_parent: Callable[[Any, Headers], Any] | None = None
        """For spans: given the parent found so far and the request's headers, in the request's own context."""
        self.on_release: Callable[[], None] | None = None

        self.exchanges: dict[str, E] = {}
        """By id. An exchange adds itself, with no lock."""
        self.room_for = settings.max_bytes // _FIRST_RESERVATION
        """How many of them get a first allowance."""
        self._max_bytes = settings.max_bytes
        self._lock = threading.Lock()
        self._reservations: dict[str, int] = {}
        self._reserved = 0

    def levels(self) -> tuple[int, int]:
        """The exchanges in flight, and the bytes that are reserved for them."""
        return len(self.exchanges), len(self.exchanges) * _FIRST_RESERVATION + self._reserved

    def reserve(self, id: str, growth: int) -> bool:
        with self._lock:
            if growth > 0 and self.levels()[1] + growth > self._max_bytes:
                return False
            if id in self.exchanges:
                self._reservations[id] = self._reservations.get(id, 0) + growth
                self._add_reserved(growth)
            return True

    def release(self, id: str) -> None:
        with self._lock:
            self.exchanges.pop(id, None)
            if id in self._reservations:
                self._add_reserved(-self._reservations.pop(id))
        if self.on_release:
            self.on_release()

    def _add_reserved(self, growth: int) -> None:
        self._reserved += growth
        self.room_for = (self._max_bytes - self._reserved) // _FIRST_RESERVATION
