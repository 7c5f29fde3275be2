"""Ties settings, store, hub and sinks together: what happens to an exchange when it ends.

An exchange is stored raw when nothing needs its record yet. When something does (`redact`, a sink, metrics,
room in the store), a small one is finished on the spot and a large one in the recorder's one worker thread.
"""

import math
import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any, Protocol, TypeVar

from asgi_recorder import _json
from asgi_recorder._annotations import take_config
from asgi_recorder._describe import without_bodies, without_text
from asgi_recorder._exchange import Exchange
from asgi_recorder._hub import Follow, Hub
from asgi_recorder._log import Faults
from asgi_recorder._loops import SLICE_SECONDS, current_loop, result_of
from asgi_recorder._record import Stored
from asgi_recorder._selection import selector
from asgi_recorder._settings import Redact, Settings
from asgi_recorder._sinks import FLUSH_SECONDS, Sink, flush_all
from asgi_recorder._store import Entry, Store

T = TypeVar("T")

_WORTH_COMPACTING = 8 * 1024


class Shared(Protocol):
    """A store that many workers share, and that `Core.store` mirrors."""

    @property
    def degraded(self) -> bool: ...

    def figures(self) -> dict[str, Any]: ...

    async def catch_up(self) -> None: ...

    async def delete(self, ids: list[str]) -> bool: ...


class Core:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.body_limit = settings.body_limit
        self.selects = selector(settings.include, settings.exclude)
        self.store = Store(settings)
        self.hub = Hub(has_deltas=settings.record_bodies and not settings.redact)
        self.faults = Faults()

        # Filled in by the `Recorder`, as the settings ask.
        self.sinks: list[Sink[Any]] = []
        self.consumers: list[Callable[[Stored, Exchange], object]] = []
        """Given each record that is kept."""
        self.observers: list[Callable[[Stored, Any], object]] = []
        """Given every exchange, sampled or not, but no text that `redact` has not passed."""
        self.find_parent: Callable[[Exchange], None] | None = None
        self.shared: Shared | None = None
        self.metrics_text: Callable[[], bytes] | None = None

        self._is_eager = bool(settings.redact or settings.max_records_per_model or not settings.record_bodies)
        self._small = min(_WORTH_COMPACTING, self.body_limit)
        self._share = settings.max_bytes // settings.max_records
        self._worker = ThreadPoolExecutor(1, "asgi-recorder")
        self._last_deferred: Future[None] | None = None

    @property
    def degraded(self) -> bool:
        return bool(self.shared and self.shared.degraded)

    # For carriers. Nothing here raises.

    def begin(self, scope: Any, upstream: str | None = None) -> Exchange | None:
        """Starts to capture a request that `selects` chose. An `upstream` makes it outbound."""
        exchange = None
        try:
            rate = self.settings.sample_rate
            sampled = rate == 1 or _random() < rate
            if sampled or self.observers:
                exchange = Exchange(self, scope, upstream, sampled)
                if self.find_parent:
                    self.find_parent(exchange)
            return exchange
        except Exception as error:
            self.lose(exchange, error)
            return None

    def lose(self, exchange: Exchange | None, error: Exception) -> None:
        self.faults.report("internal", error)
        try:
            if exchange:
                self.store.close(exchange)
                self.store.remove([exchange.id])
        except Exception as second:
            self.faults.report("internal", second, 0)

    # For exchanges.

    def finish(self, exchange: Exchange) -> None:
        exchange.size = size = exchange.measure()
        exchange.is_raw = size > _WORTH_COMPACTING or exchange.response.streamed is not False
        is_needed = self._is_eager or self.sinks or self.observers
        if not is_needed and (size <= self._small or self._can_wait(exchange)):
            self._keep(exchange, exchange)
            return
        exchange.loop = current_loop()
        if exchange.is_heavy:
            self._defer(exchange, self._settle)
        else:
            self._settle(exchange)

    def _can_wait(self, exchange: Exchange) -> bool:
        """Whether an exchange may go into the store as it is, to be read if somebody asks."""
        if exchange.is_oversize:
            return False
        if not self.hub.wakers:
            exchange.pack()
            exchange.size = exchange.measure()
        # A stream over its share would soon be folded for room, and the heap keeps the holes that this leaves.
        return exchange.response.streamed is False or exchange.size <= self._share

    def _settle(self, exchange: Exchange, patient: bool = False) -> None:
        stored = exchange.stored() if self.settings.record_bodies else without_bodies(exchange.stored())
        redact = self.settings.redact
        kept = None if not exchange.sampled else self._redact(stored, redact) if redact else stored
        if kept:
            for consume in self.consumers:
                consume(kept, exchange)
            self._keep(exchange, kept, patient)
        else:
            self.store.close(exchange)
        for observe in self.observers:
            try:
                observe(kept or (without_text(stored) if redact else stored), exchange.context)
            except Exception as error:
                self.faults.log("an exchange was not measured", error)

    def _redact(self, stored: Stored, redact: Redact) -> Stored | None:
        try:
            original = stored.to_record()
            if stored.config:
                original.annotations["config"] = _json.loads(stored.config)
            if (record := redact(original)) is None:
                self.faults.count("redact")
                return None
            record.id, record.annotations = stored.id, dict(record.annotations or {})
            config = take_config(record.annotations)
            return Stored.from_record(record, self.body_limit, config)
        except Exception as error:
            self.faults.report("redact", error)
            return None

    def _keep(self, exchange: Exchange, entry: Entry, patient: bool = False) -> None:
        if not self.store.close(exchange, entry) and not self._make_room_and_close(exchange, entry, patient):
            self._defer(exchange, lambda exchange, patient: self._keep(exchange, entry, patient))
            return
        if self.hub.wakers:
            self.hub.publish()

    def _make_room_and_close(self, exchange: Exchange, entry: Entry, patient: bool) -> bool:
        """Folds raw entries, so that none is evicted for their sake. False means that this needs more time."""
        deadline = math.inf if patient else perf_counter() + SLICE_SECONDS
        while True:
            raw = self.store.next_raw() or entry
            if isinstance(raw, Exchange):
                if perf_counter() > deadline or (not patient and raw.is_slow_to_compact):
                    return False
                self._compact(raw)
                if raw is entry:
                    raw.size = raw.measure()
            if self.store.close(exchange, entry):
                return True

    def _compact(self, exchange: Exchange) -> None:
        try:
            self.store.update(exchange, exchange.compact())
        except Exception as error:
            self.lose(exchange, error)

    def _defer(self, exchange: Exchange, step: Callable[[Exchange, bool], None]) -> None:
        def run() -> None:
            try:
                step(exchange, True)
            except Exception as error:
                self.lose(exchange, error)

        try:
            self._last_deferred = self._worker.submit(run)
        except RuntimeError:  # the interpreter is shutting down
            run()

    # For readers.

    def resolve(self, entry: Entry, follow: Follow | None = None) -> Stored | None:
        """The record of an entry, as far as it may be shown. `None` if it cannot be made."""
        if isinstance(entry, Stored):
            return entry
        try:
            stored = entry.stored(follow)
            if self.settings.redact:
                return without_text(stored)
            if not self.settings.record_bodies:
                return without_bodies(stored)
            if entry.ended:
                self.store.update(entry, entry.stored())
            return stored
        except Exception as error:
            entry.abandon(error)
            return None

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs heavy work in the recorder's own thread, which takes nothing from the host's thread pool."""
        return await result_of(self._worker.submit(function, *arguments))

    async def catch_up(self) -> None:
        """Waits until every exchange that has ended is in the store."""
        if self._last_deferred and not self._last_deferred.done():
            await self.offload(bool)
        if self.shared:
            await self.shared.catch_up()

    def flush(self) -> None:
        """Waits, for a few seconds at most, until the sinks have written what they hold."""
        if self._last_deferred:
            wait([self._last_deferred], FLUSH_SECONDS)
        flush_all(self.sinks)


# A generator of our own leaves the sequence of a host that seeds `random` as it was, and forks safely.
_random = random.SystemRandom().random
