"""The handle that users hold. It makes every part, and gives each the others that it uses."""

import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from functools import cached_property, partial
from typing import Any, Self, Unpack

from starlette.types import ASGIApp

from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.pipeline import Pipeline
from asgi_recorder._outputs.base import Output
from asgi_recorder._outputs.callbacks import Callback
from asgi_recorder._outputs.history import History
from asgi_recorder._reader.reader import NewRecords, Query
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._runtime.backlogs import flush_all
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Options, Settings, read_settings
from asgi_recorder._store.base import RecordStore
from asgi_recorder._store.conversations import Conversations, IndexedConversations
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.memory import MemoryStore
from asgi_recorder._web.feed import Feed


class Recorder:
    """A bounded store of recorded exchanges, and the ways to read it. A bad option raises, and names itself."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._assemble(read_settings(options))

    @property
    def app(self) -> ASGIApp:
        """The feed as an app of its own, to mount anywhere. The same access rule guards it."""
        return self._feed

    async def records(self, **filters: Any) -> list[Record]:
        """The records that match the feed's filters, oldest first, those in flight included."""
        return [record async for record in self._query(Filter.from_keywords(filters)).each(Stored.to_record)]

    @asynccontextmanager
    async def subscribe(self, **filters: Any) -> AsyncIterator[AsyncIterator[Record]]:
        """Finished records from now on. A reader that falls behind misses those that were evicted meanwhile."""
        query = self._query(Filter.from_keywords(filters))
        with self._hub.subscribe() as waker:
            await query.catch_up()
            await query.place_before()
            yield NewRecords(query, waker)

    def capture(self) -> AbstractContextManager[Sequence[Record]]:
        """Records the model calls of the whole process while it is open, and gives those that have finished."""
        from asgi_recorder._capture.block import Block

        return Block(self._capture)

    @classmethod
    def _from_settings(cls, settings: Settings, is_read_only: bool = False) -> Self:
        """Obeys no `ASGI_RECORDER_*` variable. `is_read_only` is for a `database`, and may raise `Unavailable`."""
        self = cls.__new__(cls)
        self._assemble(settings, is_read_only)
        return self

    def _assemble(self, settings: Settings, is_read_only: bool = False) -> None:
        """The parts that need an extra are imported only when their keyword is set."""
        self._settings = settings
        self._faults, self._worker = faults, worker = Faults(), Worker()
        self._hub = hub = Hub(has_deltas=settings.record_bodies and not settings.redact)
        conversations: Conversations | None = None
        if settings.redis_url:
            from asgi_recorder._store.redis import RedisStore

            self._store: RecordStore = RedisStore(settings, hub, worker, faults)
        elif settings.database:
            from asgi_recorder._store.sqlite.conversations import FileConversations
            from asgi_recorder._store.sqlite.store import SqliteStore

            self._store = database = SqliteStore(settings, hub, worker, faults, is_read_only)
            conversations = FileConversations(database, worker, faults)
        else:
            self._store = MemoryStore(settings, hub, worker, faults)

        outputs: list[Output] = [Callback(callback, settings, faults) for callback in settings.on_record]
        if settings.save_to:
            outputs.append(History(settings.save_to, settings, faults))
        self._metrics = spans = None
        if settings.metrics:
            from asgi_recorder._outputs.prometheus import Metrics

            outputs.append(metrics := Metrics(self._store, faults))
            self._metrics = metrics
        if settings.otel:
            from asgi_recorder._outputs.otel import Spans

            outputs.append(spans := Spans(settings, faults))
        self._queues = [part.queue for part in (*outputs, self._store) if part.queue]

        pipeline = Pipeline(settings, self._store, outputs, hub, faults)
        self._capture = capture = Capture[InFlight](settings, pipeline, hub, worker, faults)
        capture.find_parent = spans.find_parent if spans else None
        if self._metrics:
            self._metrics.in_flight, capture.on_release = capture.levels, self._metrics.refresh
        conversations = conversations or IndexedConversations(self._store, worker, faults)
        self._query = partial(Query, self._store, conversations, capture.exchanges, worker)
        if settings.outbound and not is_read_only:
            from asgi_recorder._capture.hooks.attached import attach

            detach = attach(capture)
            # One that writes its records somewhere is of use even when nobody holds it.
            if not (outputs or self._store.queue):
                weakref.finalize(self, detach).atexit = False

    @cached_property
    def _feed(self) -> Feed:
        """Made on first use, so that a recorder that serves nothing needs no token."""
        metrics = self._metrics.text if self._metrics else None
        return Feed(self._settings, self._query, self._hub, self._worker, self._faults, self._capture.levels, metrics)

    def _flush(self) -> None:
        """Waits, for a few seconds at most, until all that has ended is written."""
        flush_all([self._worker, *self._queues])
