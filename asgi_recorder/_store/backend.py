"""What a kind of store has to do. Every method blocks, and `BufferedStore` decides where and when it is called.

A backend gives each record the next sequence number, and a number is all that a reader holds. So a reader that stalls
keeps no record in memory, and a gap in the numbers is what it missed.

Changes are made one at a time, and so are calls of `sync`. Only a shared backend is synced during a change. Reads may
come at any moment beside either. Any method may raise `Unavailable`. One that could take long is a generator, and holds
no connection or lock between its steps.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from asgi_recorder._record.columns import FOR_TOTALS, Columns, columns_of, groups_of, merged
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.record import Stored
from asgi_recorder._record.search import Search
from asgi_recorder._record.stats import Group
from asgi_recorder._record.unread import Unread
from asgi_recorder._wire.stubs import Kept

_PAGE_RECORDS = 200


class Unavailable(Exception):
    """Its text says why, in words that hold no recorded text and no password."""

    def __init__(self, cause: str, is_temporary: bool = False) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.is_temporary = is_temporary
        """Whether records should wait for the same call to work. Otherwise they are dropped."""


class State(NamedTuple):
    epoch: str
    """Names one run of sequence numbers. A backend that may give out a number again takes a new one."""
    first_seq: int = 1
    """Records below it have gone or expired."""
    last_seq: int = 0
    records: int = 0
    bytes: int = 0
    evicted: int = 0
    """Records that left for a limit."""
    deletions: int = 0
    """Changes with each `delete`, by any process."""
    dropped: int = 0
    """The sum of all that `write` was told were lost."""

    @property
    def holes(self) -> int:
        """How many numbers from the first record's on have none."""
        return self.last_seq - self.first_seq + 1 - self.records

    @property
    def gaps(self) -> object:
        """Changes when a record goes that was not the oldest."""
        return self.epoch, self.deletions, self.holes


def ranges_around(gaps: Iterable[Sequence[int]], first_seq: int, newest: int | None) -> list[tuple[int, int]]:
    """For `Backend.ranges`. Each gap is the number before it and the number after it."""
    ends = [first_seq, *(end for gap in sorted(map(tuple, gaps)) for end in gap), newest or 0]
    return [(first, last) for first, last in zip(ends[::2], ends[1::2], strict=True) if first <= last]


class Row(NamedTuple):
    """What a list needs of a record before it fetches it."""

    started_at: float
    key: int | str
    """Its sequence number, or its id while it has none."""
    id: str
    model: str
    config: bytes | None

    @classmethod
    def of(cls, key: int | str, stored: Stored) -> "Row":
        return cls(stored.started_at, key, stored.id, stored.model, stored.config)

    @property
    def place(self) -> Place:
        return self.started_at, self.key if isinstance(self.key, int) else math.inf


class Tables(Protocol):
    """Room beside the records for the tables of links. Both give a `sqlite3.Connection`, or a `links.Session`."""

    def connection(self) -> AbstractContextManager[Any]:
        """For reading, and for a second at most, since writers wait."""

    def change(self, function: Callable[[Any], object]) -> None:
        """Runs it in one transaction. What it adds counts towards the size limit."""


class Backend(ABC):
    name = "memory"
    """What its dropped records are counted under."""
    title = "the memory store"
    """What the log calls it."""
    is_shared = False
    """Whether other processes use it too. Records then wait in a queue for it, and subscribers have it polled."""
    is_in_memory = True
    """Whether its reads need no I/O. If it is shared too, it has a copy that only `sync` brings up to date."""
    is_remote = False
    """Whether it is on a server, which a start-up must not wait for."""
    shares_in_flight = False
    """Whether the processes that use it see each other's calls before those end."""
    is_read_only = False
    default_limit: int | None = None
    """Of a list, where it has more records than one should."""
    batch_bytes = 2**20
    """The most that one `write` is given, unless that is a single record."""
    tables: Tables | None = None

    @abstractmethod
    def sync(self) -> State:
        """Makes the reads that follow see what has expired, and what other processes have done."""

    # Changes.

    @abstractmethod
    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        """Adds them within its limits. After a failure it may be given some again, and adds each once.

        `lost` records came before these and will never reach it. Each of `requests` takes the place of any with its id,
        and is kept for as long as it is the `cause_id` of a record. It has no number, and no count includes it.

        Each of a record's `contents` is held once, counts towards the size limit, and goes with its last record.
        """

    @abstractmethod
    def delete(self, ids: Collection[str]) -> None:
        """Their text is gone when it returns."""

    def add_unread(self, calls: Sequence[Stored]) -> None:  # noqa: B027
        """Each once, though it may be given again. It keeps the newest `most_kept`, until `max_age` after their start.

        They have no number, and no count of records includes them.
        """

    def delete_unread(self, ids: Collection[str]) -> None:  # noqa: B027
        """As `delete`."""

    def rewrite(self) -> None:  # noqa: B027
        """Leaves no copy of a deleted record's ids either. It may take as long as copying all records."""

    def add_erasure(self, data: bytes) -> None:  # noqa: B027
        """A shared backend keeps it for `erasures`, also when it is full.

        Its number is the time in Unix microseconds, but above all that were given out or could be read before.
        """

    def forget_erasures(self, until: int) -> None:  # noqa: B027
        """Those up to this number."""

    def show_in_flight(self, ids: Collection[str], calls: Sequence[Stored]) -> dict[str, bool]:
        """Of this process's calls it keeps those with the ids, for a few seconds, and writes `calls` over theirs.

        It returns the ids of all that it has, each with whether it was deleted. It may come beside any other change.
        """
        return {}

    @property
    def needs_tidying(self) -> bool:
        """While it does, `tidy` and `sync` are called twice a second."""
        return False

    def tidy(self) -> bool:
        """Does a little of what no request asks for, such as keeping to a lowered limit. True if there is more."""
        return False

    def close(self) -> None:  # noqa: B027
        """At shutdown, when all is written. It may yet be used again."""

    # Reads. A range of places includes its low end, and not its high one.

    @abstractmethod
    def numbers(self, after: int, limit: int | None) -> list[int]:
        """Of the records that it has, in order."""

    @abstractmethod
    def places(self, ids: Collection[str]) -> dict[str, Place]:
        """Of those that it has."""

    @abstractmethod
    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        """The first of them, and as many more as it is cheap to hold. `None` stands for one that has gone.

        Without bodies, a record may be good for its fields, its annotations and its summary alone.
        """

    def media(self, seq: int, wanted: Collection[int]) -> Sequence[Kept]:
        """A record's `media`, with the contents at the wanted numbers. This may need I/O where other reads do not."""
        return ()

    def in_flight(self) -> dict[str, Stored]:
        """The calls of other processes at the last `sync`, by id, with their `cause_request`. Not beside a `sync`."""
        return {}

    def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        """Those that it has. This may need I/O even where other reads do not."""
        wanted = set(ids)
        return {request.id: request for request in self.all_requests() if request.id in wanted}

    def all_requests(self) -> Iterable[Stored]:
        return ()

    def find_requests(self, filter: Filter) -> Iterator[list[Row]]:
        """Those that match, the newest first. The filter has only times, `state`, `correlation_id` and annotations."""
        rows = (Row.of(request.id, request) for request in self.all_requests() if filter.matches(request))
        yield sorted(rows, reverse=True)

    def unread(self, filter: Filter) -> Unread:
        """At least those that match. This may need I/O even where other reads do not."""
        return Unread()

    def erasures(self, after: int) -> dict[int, bytes]:
        """By their numbers. It is asked before and after each `write`, and never answers from a copy."""
        return {}

    def unreached(self) -> list[str]:
        """Where deleted text may remain, as keys of `PLACES`. It needs no connection."""
        return ["process"]

    def count_records(self, state: State) -> int:
        return state.records

    def read_pages(self, seqs: Sequence[int], with_bodies: bool = True) -> Iterator[dict[int, Stored]]:
        """All of them that have not gone, one `read` at a time."""
        done = 0
        while done < len(seqs):
            page = self.read(seqs[done : done + _PAGE_RECORDS], with_bodies)
            done += len(page)
            yield {seq: stored for seq, stored in page.items() if stored}

    def ranges(self, state: State) -> list[tuple[int, int]]:
        """The first and last of each run of `numbers`. Where there are very many, the oldest may be joined."""
        seqs = {seq for seq in self.numbers(state.first_seq - 1, None) if seq <= state.last_seq}
        firsts, lasts = (sorted(seq for seq in seqs if seq + step not in seqs) for step in (-1, 1))
        return list(zip(firsts, lasts, strict=True))

    def select(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[tuple[Place, list[Row]]]:
        """The records of `state` that match, the newest range first: its low end, and its rows oldest first.

        The caller stops when it has the filter's `limit`.
        """
        rows = (Row.of(seq, stored) for seq, stored in self._matching(filter, state, low, high))
        yield low, sorted(rows, key=attrgetter("place"))

    def columns(
        self, filter: Filter, state: State, low: Place, high: Place, names: Collection[str]
    ) -> Iterator[Columns]:
        """The same records, in any order and any number of parts."""
        matching = self._matching(filter, state, low, high)
        while (part := columns_of(islice(matching, _PAGE_RECORDS), {"seq", *names}))["seq"]:
            yield part

    def columns_at(self, seqs: Sequence[int], names: Collection[str]) -> Columns:
        """Of those of a few thousand that it has."""
        return columns_of((pair for page in self.read_pages(seqs, False) for pair in page.items()), names)

    def aggregate(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[list[Group]]:
        """The records that match, added up by model, in any number of groups."""
        for part in self.columns(filter, state, low, high, FOR_TOTALS):
            yield list(groups_of(part, part["model"]))

    def aggregate_by(
        self, grouping: Grouping, filter: Filter, state: State, low: Place, high: Place
    ) -> Iterator[list[Group]]:
        """As `aggregate`, and it adds the same records to the grouping."""
        for part in merged(self.columns(filter, state, low, high, {*FOR_TOTALS, *grouping.names})):
            grouping.add(part)
            yield list(groups_of(part, part["model"]))

    def figures(self) -> dict[str, Any]:
        """Its own, for the `stats` route."""
        return {}

    def _matching(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[tuple[int, Stored]]:
        """Reads every record, or every one that the filter names. A backend with indexes has no use for it."""
        filter = dataclasses.replace(filter, texts=[Search(phrase.text) for phrase in filter.texts])
        named = filter.members if filter.conversations else filter.exact.get("id")
        seqs = self.numbers(0, None) if named is None else [int(seq) for _, seq in self.places(named).values()]
        for seq in seqs:
            stored = self.read([seq])[seq] if state.first_seq <= seq <= state.last_seq else None
            if stored and low <= (stored.started_at, seq) < high and filter.matches(stored):
                yield seq, stored
