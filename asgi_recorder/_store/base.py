"""The interface of a store.

A store gives each record the next sequence number, and a number is all that a reader holds. So a reader that stalls
keeps no record in memory, and a gap in the numbers is what it missed.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

from asgi_recorder._records.captured import Captured, Packed
from asgi_recorder._records.filters import Filter
from asgi_recorder._records.record import Stored
from asgi_recorder._runtime.queues import WriteQueue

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


class Held(NamedTuple):
    """What is in this process's memory, and how many records have left it for a limit."""

    records: int
    bytes: int
    evicted: int


class RecordStore(ABC):
    """Holds finished records within the settings' limits, and tells the hub when there are new ones."""

    takes_captured = False
    """Whether `add` takes an exchange unread, to make its record when somebody asks."""
    queue: WriteQueue[Any] | None = None
    """Where records wait to be written."""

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
    async def numbers(self, after: int = 0) -> list[int]:
        """Of the records that are still held, in order."""

    @abstractmethod
    async def get(self, key: Key) -> Stored | None: ...

    @abstractmethod
    async def query(self, filter: Filter) -> list[Row]:
        """The records that match, in the order in which they were added. `limit` is left to the caller."""

    @abstractmethod
    async def delete(self, ids: Collection[str]) -> bool:
        """False, with nothing removed, if the store cannot be reached."""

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
