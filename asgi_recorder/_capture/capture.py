"""What the exchanges of one recorder share: the rule that selects them, their table, their memory and their queue."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import anyio.to_thread
from starlette.types import Scope

from asgi_recorder._apis import known_marks
from asgi_recorder._build.headers import RequestHeaders, pick_query, query_names
from asgi_recorder._capture.budget import Budget
from asgi_recorder._capture.ended import EndedQueue
from asgi_recorder._capture.marks import mark_finder
from asgi_recorder._capture.pipeline import Pipeline
from asgi_recorder._capture.sampling import Sampler
from asgi_recorder._capture.selection import excluder, has_defaults, mark_selector, namer, selector, selector_at_once
from asgi_recorder._capture.socket import is_reading_aside, wait_for_sockets
from asgi_recorder._outputs.base import Output
from asgi_recorder._record.captured import Captured, Served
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
        self.media_limit = settings.media_limit
        self.exchanges: dict[str, E] = {}
        """Those in flight, by id. Each adds itself, with no lock, and leaves once it is in the queue."""
        self.budget = Budget(settings.max_bytes, self.exchanges)
        self.requests: weakref.WeakValueDictionary[str, Served] = weakref.WeakValueDictionary()
        """The causes that are not exchanges, by id, for as long as they or their calls go on."""
        self.sampler = Sampler(settings)
        self.pipeline = Pipeline(settings, self.sampler, store, outputs, faults)
        self.ended = EndedQueue(settings, self.pipeline, store, self.budget, hub, worker, faults)
        self._headers, self._query_names = RequestHeaders(settings.build_context.run_ids.digest), query_names()

        # Metrics and spans count every exchange, even where none is stored.
        include = settings.include if settings.sample_rate or self.pipeline.is_metered else lambda scope: False
        self.selects, self.selects_outbound = (
            selector_at_once(include, settings.exclude, one) for one in (False, True)
        )
        self.selects_calls = selector(settings.include, settings.exclude, is_outbound=True)
        """Whatever is sampled."""
        self.has_mark = mark_finder(known_marks())
        self.is_marked = mark_selector(include, settings.exclude)
        self.is_marked_call = mark_selector(settings.include, settings.exclude)
        """Likewise."""
        self.counts_unread = has_defaults(settings.include) and settings.sample_rate > 0
        """A narrower `include` has asked for no more than it names."""
        self._has_random_ids = bool(settings.authorize)
        """The gaps in serial ones would tell a confined caller how many calls the others make."""
        self.redact_text = settings.redact_text
        self.excludes, self.excludes_by_function = excluder(settings.exclude), callable(settings.exclude)
        # These two are for a scope that has only a method and a path. A rule that is a function needs the whole one.
        self.may_select_outbound: Callable[[Any], object] = bool
        self.is_named: Callable[[Any], object] = bool
        """False for a path that no glob names, and that any app may have."""
        if not callable(settings.include):
            exclude = () if callable(settings.exclude) else settings.exclude
            self.may_select_outbound = selector(settings.include, exclude, is_outbound=True)
            self.is_named = namer(settings.include)

        self.collectors: list[Callable[[Stored], None]] = []
        """One for each `capture()` block that is open."""
        self.on_begin: Callable[[], None] | None = None
        """Called for each exchange, once it is in the table."""
        renew_after_fork(self._forget_exchanges)

    def _forget_exchanges(self) -> None:
        """Those under way at a fork are the parent's to record."""
        self.requests.clear()
        while self.exchanges:
            self.exchanges.popitem()[1].forget()

    def captured_from(self, scope: Scope) -> Captured:
        """Of a request that has just begun."""
        query = scope.get("query_string") or b""
        headers, fingerprints = self._headers.keep(scope.get("headers") or (), query)
        method, path, root = scope["method"], scope["path"], scope.get("root_path")
        size = len(path) + sum(map(len, headers.values()))
        id = secrets.token_hex(10) if self._has_random_ids else next(process.ids)
        captured = Captured(id, process.name, method, path, root, headers, fingerprints, size)
        if query and (kept := pick_query(query, self._query_names)):
            captured.query, captured.size = kept, size + len(query)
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

    def request_ids(self) -> list[str]:
        """Another thread may add one meanwhile, which iterating would not survive."""
        return [reference.key for reference in self.requests.valuerefs()]

    async def catch_up(self) -> None:
        """Waits until the store has every exchange that has ended."""
        if is_reading_aside():
            await anyio.to_thread.run_sync(wait_for_sockets)
        if self.ended.ids():
            await self.worker.run(self.ended.drain)

    async def wait_for(self, id: str) -> None:
        """Waits until the store has this exchange, if it has ended."""
        while ((exchange := self.exchanges.get(id)) and exchange.has_ended) or self.ended.has(id):
            await self.worker.run(self.ended.drain)
