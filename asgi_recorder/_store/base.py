"""The interface of a store.

A store gives each record the next sequence number, and a number is all that a reader holds. So a reader that stalls
keeps no record in memory, and a gap in the numbers is what it missed.
"""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from asgi_recorder._record.captured import Captured, Packed
from asgi_recorder._record.filters import LAST, Filter, Place
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import Stats
from asgi_recorder._runtime.loops import Pace
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._runtime.worker import Worker

SMALL_BYTES = 8 * 1024

Key = int | str
"""A record's sequence number or its id."""


class Cursor(NamedTuple):
    epoch: str
    """Names one run of sequence numbers. A store that starts again from 1 takes a new one."""
    seq: int


class Row(NamedTuple):
    """What a list needs of a record before it fetches it."""

    started_at: float
    key: Key
    id: str
    model: str
    config: bytes | None

    @classmethod
    def of(cls, key: Key, stored: Stored) -> "Row":
        return cls(stored.started_at, key, stored.id, stored.model, stored.config)

    @property
    def place(self) -> Place:
        return self.started_at, self.key if isinstance(self.key, int) else math.inf


def row_of_fields(fields: dict[str, Any]) -> Row:
    return Row(fields["started_at"], fields["id"], fields["id"], fields["model"], None)


class Selection:
    """The records that a reader asked for, oldest first. One that goes meanwhile may be left out of `pages`."""

    def __init__(self, rows: list[Row]) -> None:
        self._all = rows
        self.count, self.lowest = 0, LAST
        self.configs: dict[str, bytes | None] = {}
        """The latest of each model, in the order in which the models first come."""
        self.note_older(rows)

    def note_older(self, rows: list[Row]) -> None:
        """Counts rows that come before all that it has."""
        configs: dict[str, bytes | None] = {}
        for row in rows:
            configs[row.model] = row.config or configs.get(row.model)
        self.configs = configs | {model: config or configs.get(model) for model, config in self.configs.items()}
        self.count += len(rows)
        self.lowest = rows[0].place if rows else self.lowest

    async def pages(self, model: str | None = None) -> AsyncIterator[list[Row]]:
        """At least one."""
        yield [row for row in self._all if model is None or row.model == model]

    async def among(self, ids: set[str]) -> set[str]:
        """Those of the ids that it has."""
        return ids & self._ids

    @cached_property
    def _ids(self) -> set[str]:
        return {row.id for row in self._all}


class CannotDelete(Exception):
    """Its text is a sentence for the user."""


class Held(NamedTuple):
    """What is in this process's memory or in the database, and how many records have left it for a limit."""

    records: int
    bytes: int
    evicted: int


class RecordStore(ABC):
    """Holds finished records within the settings' limits, and tells the hub when there are new ones."""

    takes_captured = False
    """Whether `add` takes an exchange unread, to make its record when somebody asks."""
    queue: WriteQueue[Any] | None = None
    """Where records wait to be written."""
    default_limit: int | None = None
    """Of a list, where the store has more records than one should."""
    is_read_only = False
    _worker: Worker

    @abstractmethod
    def add(self, entry: Stored | Captured | Packed, may_block: bool = False) -> bool:
        """Safe from any thread. False, with nothing added, asks for the call again from one that may block."""

    def add_small(self, fields: tuple[Any, ...]) -> bool:
        """A cheaper `add`, for the fields of a `Captured` of at most `SMALL_BYTES`. False asks for `add` instead."""
        return False

    async def refresh(self) -> None:  # noqa: B027
        """Makes the reads that follow see what other processes have added and deleted."""

    @property
    @abstractmethod
    def cursor(self) -> Cursor:
        """At the newest number given out."""

    @abstractmethod
    async def numbers(self, after: int = 0, limit: int | None = None) -> list[int]:
        """Of the records that are still held, in order."""

    async def ranges(self) -> list[tuple[int, int]]:
        """The first and last of each run of `numbers`. Where there are very many, the oldest may be joined."""
        numbers, ranges, start = await self.numbers(), [], 0
        while start < len(numbers):
            # Within a run, a number's distance from its index is the same.
            end = bisect.bisect(range(len(numbers)), numbers[start] - start, start, key=lambda at: numbers[at] - at)
            ranges.append((numbers[start], numbers[end - 1]))
            start = end
        return ranges

    @abstractmethod
    async def get(self, key: Key, with_bodies: bool = True) -> Stored | None:
        """Without bodies, it may be good for its fields, its annotations and its summary alone."""

    async def preload(self, keys: Sequence[Key], with_bodies: bool = True) -> None:  # noqa: B027
        """Says what `get` will be asked for next. It is cheap enough to call before each."""

    @abstractmethod
    async def query(self, filter: Filter) -> list[Row]:
        """All records that match, in the order in which they were added. `select` needs less memory."""

    async def place_of(self, id: str) -> Place | None:
        return next((row.place for row in await self.query(Filter(exact={"id": {id}}))), None)

    async def select(self, filter: Filter, others: list[Row], limit: int | None) -> Selection:
        """The newest that match. `others` are those in flight that do, some of which may have been stored since."""
        by_id, pace, place = {}, Pace(), itemgetter(0)
        for row in others + await self.query(filter):
            await pace.yield_if_due()
            by_id[row.id] = row.place, row
        placed = sorted(by_id.values(), key=place)
        await pace.yield_if_due()
        earlier = placed[: bisect.bisect_left(placed, filter.before_place, key=place)]
        return Selection([row for _, row in earlier[-(limit or 0) :]])

    async def stats(self, filter: Filter, others: list[dict[str, Any]]) -> dict[str, Any]:
        """Of what `select` gives. `others` are fields."""
        stats, pace, in_flight = Stats(), Pace(), {fields["id"]: fields for fields in others}
        async for page in (await self.select(filter, list(map(row_of_fields, others)), filter.limit)).pages():
            for row in page:
                await pace.yield_if_due()
                if stored := await self.get(row.key):
                    stats.add(stored.fields())
                elif row.key in in_flight:
                    stats.add(in_flight[row.id])
        return await self._worker.run(stats.result)

    @abstractmethod
    async def delete(self, ids: Collection[str]) -> None:
        """Raises `CannotDelete` if the store cannot be reached."""

    @property
    @abstractmethod
    def deletions(self) -> int:
        """A number that changes after each `delete`, by any process. The hub is told when it does."""

    @property
    @abstractmethod
    def held(self) -> Held: ...

    @property
    def degraded(self) -> bool:
        """Whether it cannot be reached, so that reads may miss records."""
        return False

    def figures(self) -> dict[str, Any]:
        """For the `stats` route."""
        return {"scope": "process", "degraded": self.degraded, **self.held._asdict()}
