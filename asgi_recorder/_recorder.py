"""The handle that users hold, and the parts behind it."""

import os
import re
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from functools import cached_property, partial
from typing import Any, Unpack

from starlette.types import ASGIApp

from asgi_recorder._capture.announcer import Announcer
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._outputs.base import Output
from asgi_recorder._outputs.callbacks import Callback
from asgi_recorder._outputs.history import History
from asgi_recorder._reader.conversations import Conversations
from asgi_recorder._reader.deletion import Deleter
from asgi_recorder._reader.query import query_for
from asgi_recorder._reader.reader import Reader
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._record.strict_filters import parameters_to_delete
from asgi_recorder._record.unreached import log_unreached
from asgi_recorder._runtime.backlogs import flush_all
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Options, Settings, read_settings
from asgi_recorder._store.backend import Backend
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._store.choice import open_backend
from asgi_recorder._store.confined import Linkers
from asgi_recorder._store.hub import Hub
from asgi_recorder._web.feed import Feed


class Recorder:
    """A bounded store of recorded exchanges, and the ways to read it. A bad option raises, and names itself."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._parts = Parts(read_settings(options))

    @property
    def app(self) -> ASGIApp:
        """The feed as an app of its own, to mount anywhere. The same access rule guards it."""
        return self._parts.feed

    async def records(self, **filters: Any) -> list[Record]:
        """The records that match the feed's filters, oldest first, those in flight included."""
        return await self._parts.records(Filter.from_keywords(filters))

    async def delete(self, *, all: bool = False, dry_run: bool = False, **filters: Any) -> int:
        """Removes the records that match, and gives their number. With no filter it needs `all=True`.

        The log names the places that it cannot reach. It raises `OSError` if the store cannot be used.
        """
        count, places = await self._parts.deleter.delete(Filter.parse(parameters_to_delete(filters, all)), dry_run)
        log_unreached(count, places, dry_run)
        return count

    @asynccontextmanager
    async def subscribe(self, **filters: Any) -> AsyncIterator[AsyncIterator[Record]]:
        """Finished records from now on. A reader that falls behind misses those that were evicted meanwhile."""
        reader = self._parts.reader(Filter.from_keywords(filters))
        with self._parts.hub.subscribe() as waker:
            yield await reader.new_records(waker)

    def capture(self) -> AbstractContextManager[Sequence[Record]]:
        """Records the model calls of the whole process while it is open, and gives those that have finished."""
        from asgi_recorder._capture.block import Block

        return Block(self._parts.capture)

    def playback(
        self, path: str | os.PathLike[str], mode: str = "play", ignore: Iterable[str | re.Pattern[str]] = ()
    ) -> AbstractContextManager[Sequence[Record]]:
        """As `capture`, and the calls are answered from a file. `mode` may also be `update` or `record`."""
        from asgi_recorder._playback.block import playing
        from asgi_recorder._playback.session import Session

        how = f'To record it, use playback({os.fspath(path)!r}, mode="update").'
        return playing(Session(path, mode, ignore, self._parts.capture, how), self._parts.capture)


def playback(
    path: str | os.PathLike[str], mode: str = "play", ignore: Iterable[str | re.Pattern[str]] = ()
) -> AbstractContextManager[Sequence[Record]]:
    """Answers the model calls of the whole process from a file while it is open, and gives those that have finished.

    In `play`, any other model call raises `PlaybackMiss`. `update` sends those, and `record` sends all. Both then write
    the file. `ignore` takes regular expressions and JSON pointers, for what may differ.
    """
    return recorder_for_playback().playback(path, mode, ignore)


def recorder_for_playback() -> Recorder:
    """It takes no store from the environment, where played calls would count as money spent."""
    return Recorder(database=None, redis_url=None, save_to=None, sample_rate=1, outbound=False, on_record=None)


class Parts:
    """Makes every part, and gives each the others that it uses. Commands make one of these, and no `Recorder`."""

    def __init__(self, settings: Settings, is_read_only: bool = False, backend: Backend | None = None) -> None:
        """A `backend` takes the place of the one that the settings name. An extra is imported only if it is used."""
        self.settings = settings
        self.faults, self.worker = faults, worker = Faults(), Worker()
        self.hub = hub = Hub(has_deltas=settings.record_bodies and not settings.redact)
        self.store = BufferedStore(lambda: backend or open_backend(settings, is_read_only), settings, hub, faults)

        outputs: list[Output] = [Callback(callback, settings, faults) for callback in settings.on_record]
        if settings.save_to:
            outputs.append(History(settings.save_to, settings, faults))
        self._metrics = None
        if settings.metrics:
            from asgi_recorder._outputs.prometheus import Metrics

            outputs.append(metrics := Metrics(self.store, settings.labels, faults))
            self._metrics = metrics
        if settings.otel:
            from asgi_recorder._outputs.otel import Spans

            outputs.append(Spans(settings, faults))
        self.queues = list(filter(None, [*(output.queue for output in outputs), self.store.queue]))

        self.capture = capture = Capture[InFlight](settings, self.store, outputs, hub, worker, faults)
        if self.store.shares_in_flight:
            capture.on_begin = Announcer(capture, self.store).wake
        if self._metrics:
            self._metrics.in_flight = capture.levels
        linked, linkers = Conversations(self.store, worker), Linkers(self.store, faults)
        self._query = partial(query_for, self.store, linked, linkers, capture)
        self.deleter = Deleter(settings, self.store, linkers, self._query)
        if settings.outbound and not self.store.is_read_only:
            from asgi_recorder._capture.hooks.attached import attach

            detach = attach(capture)
            # One that writes its records somewhere is of use even when nobody holds it.
            if not (outputs or self.store.queue):
                weakref.finalize(self, detach).atexit = False

    @cached_property
    def feed(self) -> Feed:
        """Made on first use, so that a recorder that serves nothing needs no token."""
        metrics = self._metrics.text if self._metrics else None
        levels = self.capture.levels
        return Feed(self.settings, self._query, self.deleter, self.hub, self.worker, self.faults, levels, metrics)

    def reader(self, filter: Filter) -> Reader:
        return Reader(self._query(filter, None))

    async def records(self, filter: Filter) -> list[Record]:
        return [record async for record in self.reader(filter).records(Stored.to_record)]

    def flush(self) -> None:
        """Waits, for a few seconds at most, until all that has ended is written."""
        flush_all([self.worker, *self.queues])
