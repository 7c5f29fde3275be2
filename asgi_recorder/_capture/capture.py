"""What the exchanges in flight of one recorder share: the rule that selects them, their table and their memory."""

import random
import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from asgi_recorder._build import headers
from asgi_recorder._capture.pipeline import Pipeline
from asgi_recorder._capture.selection import excluder, selector
from asgi_recorder._outputs.base import Collector, Origin
from asgi_recorder._record.captured import OVERHEAD, Headers
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.hub import Hub


class Exchange(Protocol):
    @property
    def is_being_stored(self) -> bool: ...
    def wait_for_lock(self) -> None: ...
    def end(self) -> None: ...
    def forget(self) -> None: ...


E = TypeVar("E", bound=Exchange)

FIRST_ALLOWANCE = 2048
"""The bytes of its bodies that an exchange may hold before it reserves any."""
_FIRST_RESERVATION = OVERHEAD + FIRST_ALLOWANCE

# A generator of our own leaves the sequence of a host that seeds `random` as it was, and forks safely.
_chance = random.SystemRandom().random


def _sampled(selects: Callable[[Any], object], share: float) -> Callable[[Any], object]:
    return selects if share == 1 else lambda scope: selects(scope) and _chance() < share


class Capture(Generic[E]):
    def __init__(self, settings: Settings, *parts: Any) -> None:
        """Takes the store, the outputs, the hub, the worker and the faults. The first two may be a pipeline."""
        *first, hub, worker, faults = parts
        pipeline: Pipeline = first[0] if len(first) == 1 else Pipeline(settings, first[0], first[1], hub, faults)
        self.pipeline = pipeline
        self.hub: Hub = hub
        self.worker: Worker = worker
        self.faults: Faults = faults
        self.body_limit = settings.body_limit
        self.request_headers, self.query_names = headers.RequestHeaders(), headers.query_names()
        self.has_outputs = bool(pipeline.outputs)
        self.run_ids = settings.build_context.run_ids
        self.may_select_outbound: Callable[[Any], object] = bool
        """For a scope that has only a method and a path. A rule that is a function needs the whole one."""
        if not callable(settings.include):
            exclude = () if callable(settings.exclude) else settings.exclude
            self.may_select_outbound = selector(settings.include, exclude, True)
        counts_all = any(output.counts_every_exchange for output in pipeline.outputs)
        share, self._sample_rate = (1.0, settings.sample_rate) if counts_all else (settings.sample_rate, 1.0)
        self.selects, self.selects_outbound = (
            _sampled(selector(settings.include, settings.exclude, is_outbound), share) for is_outbound in (False, True)
        )
        self.excludes = excluder(settings.exclude)
        self.collectors: list[Collector] = []
        """One for each `capture()` block that is open."""
        self.find_parent: Callable[[Any, Headers], Any] | None = None
        """For spans: given the parent found so far and the request's headers, in the request's own context."""
        self.on_release: Callable[[], None] | None = None
        for output in pipeline.outputs:
            self.find_parent = getattr(output, "find_parent", self.find_parent)
            self.on_release = getattr(output, "refresh", self.on_release)

        self.exchanges: dict[str, E] = {}
        """By id. An exchange adds itself, with no lock."""
        self._max_bytes = settings.max_bytes
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        """The exchanges under way at a fork are the parent's to record."""
        while self.exchanges:
            self.exchanges.popitem()[1].forget()
        self.room_for = self._max_bytes // _FIRST_RESERVATION
        """How many exchanges get a first allowance."""
        self.lock = threading.Lock()
        self._reservations: dict[str, int] = {}
        self._reserved = 0

    def origin(self, headers: Headers, known: Origin | None = None) -> Origin:
        """For the outputs. Called when a request starts, and again when its reply does."""
        parent = self.find_parent and self.find_parent(known and known.parent_span, headers)
        if known:
            return Origin(known.is_sampled, None, parent, known.collectors)
        return Origin(self._sample_rate == 1 or _chance() < self._sample_rate, None, parent)

    async def catch_up(self) -> None:
        """Waits until the store has every exchange that has ended."""
        await self.worker.catch_up()

    async def wait_for(self, id: str) -> None:
        """Waits until the store has this exchange, if it has ended."""
        while (exchange := self.exchanges.get(id)) and exchange.is_being_stored:
            await self.worker.run(exchange.wait_for_lock)

    def unstored_ids(self) -> list[str]:
        """Of the exchanges in flight, and of those that have ended and may not be in the store yet."""
        return list(self.exchanges)

    def end_all(self) -> None:
        """As if every caller had left."""
        for exchange in list(self.exchanges.values()):
            exchange.end()

    def levels(self) -> tuple[int, int]:
        """The exchanges in flight, and the bytes that are reserved for them."""
        return len(self.exchanges), len(self.exchanges) * _FIRST_RESERVATION + self._reserved

    @property
    def is_nearly_empty(self) -> bool:
        return self._reserved < self._max_bytes // 16

    def reserve(self, id: str, growth: int) -> bool:
        with self.lock:
            if growth > 0 and self.levels()[1] + growth > self._max_bytes:
                return False
            self._reservations[id] = self._reservations.get(id, 0) + growth
            self._add_reserved(growth)
        if id not in self.exchanges:  # another thread has released it meanwhile
            self.release(id)
        return True

    def release(self, id: str) -> None:
        self.exchanges.pop(id, None)
        if id in self._reservations:
            with self.lock:
                self._add_reserved(-self._reservations.pop(id, 0))
        if self.on_release:
            self.on_release()

    def _add_reserved(self, growth: int) -> None:
        self._reserved += growth
        self.room_for = (self._max_bytes - self._reserved) // _FIRST_RESERVATION
