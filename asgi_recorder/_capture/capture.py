"""What the exchanges of one recorder share: the rule that selects them, their table, their memory and their queue."""

import random
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from starlette.types import Scope

from asgi_recorder._build.headers import RequestHeaders, pick_query, query_names
from asgi_recorder._capture.budget import Budget
from asgi_recorder._capture.ended import EndedQueue
from asgi_recorder._capture.pipeline import Pipeline
from asgi_recorder._capture.selection import excluder, selector
from asgi_recorder._outputs.base import Output
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.process import process, renew_after_fork
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._store.hub import Hub


class Exchange(Protocol):
    @property
    def has_ended(self) -> bool: ...
    def end(self) -> None: ...
    def forget(self) -> None: ...


E = TypeVar("E", bound=Exchange)

# A generator of our own leaves the sequence of a host that seeds `random` as it was, and forks safely.
_chance = random.SystemRandom().random


def _sampled(selects: Callable[[Any], object], share: float) -> Callable[[Any], object]:
    return selects if share == 1 else lambda scope: selects(scope) and _chance() < share


class Capture(Generic[E]):
    def __init__(
        self,
        settings: Settings,
        store: BufferedStore,
        outputs: Sequence[Output],
        hub: Hub,
        worker: Worker,
        faults: Faults,
    ) -> None:
        self.hub, self.worker, self.faults, self.body_limit = hub, worker, faults, settings.body_limit
        self.exchanges: dict[str, E] = {}
        """Those in flight, by id. Each adds itself, with no lock, and leaves once it is in the queue."""
        self.budget = Budget(settings.max_bytes, self.exchanges)
        self.pipeline = Pipeline(settings, store, outputs, faults)
        self.ended = EndedQueue(settings, self.pipeline, store, self.budget, hub, worker, faults)
        self._headers, self._query_names = RequestHeaders(settings.build_context.run_ids.digest), query_names()

        self._sample_rate = settings.sample_rate if self.pipeline.is_metered else 1.0
        """Metrics and spans count every exchange. Without them, one that is not sampled is not even selected."""
        share = 1.0 if self.pipeline.is_metered else settings.sample_rate
        self.selects, self.selects_outbound = (
            _sampled(selector(settings.include, settings.exclude, is_outbound), share) for is_outbound in (False, True)
        )
        self.excludes = excluder(settings.exclude)
        # These two are for a scope that has only a method and a path. A rule that is a function needs the whole one.
        self.may_select_outbound: Callable[[Any], object] = bool
        self.is_named: Callable[[Any], object] = bool
        """False for a path that is selected only as an outbound call's, since any app may have one like it."""
        if not callable(settings.include):
            exclude = () if callable(settings.exclude) else settings.exclude
            self.may_select_outbound = selector(settings.include, exclude, is_outbound=True)
            self.is_named = selector(settings.include, (), is_outbound=False)

        self.collectors: list[Callable[[Stored], None]] = []
        """One for each `capture()` block that is open."""
        renew_after_fork(self._forget_exchanges)

    def _forget_exchanges(self) -> None:
        """Those under way at a fork are the parent's to record."""
        while self.exchanges:
            self.exchanges.popitem()[1].forget()

    def captured_from(self, scope: Scope) -> Captured:
        """Of a request that has just begun."""
        query = scope.get("query_string") or b""
        headers, fingerprints = self._headers.keep(scope.get("headers") or (), query)
        method, path, root = scope["method"], scope["path"], scope.get("root_path")
        size = len(path) + sum(map(len, headers.values()))
        captured = Captured(next(process.ids), process.name, method, path, root, headers, fingerprints, size)
        if query and (kept := pick_query(query, self._query_names)):
            captured.query, captured.size = kept, size + len(query)
        captured.is_sampled = self._sample_rate == 1 or _chance() < self._sample_rate
        return captured

    def levels(self) -> tuple[int, int]:
        """The exchanges in flight, and the bytes that are reserved for them."""
        return len(self.exchanges), self.budget.used()

    def end_all(self) -> None:
        """As if every caller had left."""
        for exchange in list(self.exchanges.values()):
            exchange.end()

    # An exchange is in the queue before it leaves the table, and in the store before it leaves the queue. A reader
    # that looks in that order misses none.

    def unstored_ids(self) -> list[str]:
        return list(dict.fromkeys([*self.exchanges, *self.ended.ids()]))

    async def catch_up(self) -> None:
        """Waits until the store has every exchange that has ended."""
        if self.ended.ids():
            await self.worker.run(self.ended.drain)

    async def wait_for(self, id: str) -> None:
        """Waits until the store has this exchange, if it has ended."""
        while ((exchange := self.exchanges.get(id)) and exchange.has_ended) or self.ended.has(id):
            await self.worker.run(self.ended.drain)
