"""One question or one transaction on the tables of links, whichever database has them.

`Links` and `Runs` write SQL that both SQLite and PostgreSQL take. A parameter is `?`, and `IN ?` takes a list. What the
two cannot say alike is a method here.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from asgi_recorder._store.backend import State

ALL = f"LIMIT {2**62}"
"""Without a limit, SQLite may ignore the order of a subquery."""


class Packed(NamedTuple):
    """A record that is ready to be added. Its lists are JSON."""

    seq: int
    id: str
    row: str
    keys: str
    digest: bytes
    likely_keys: str


class Session(ABC):
    numbers: str
    """A subquery with one column, `value`, for the items of a parameter."""
    texts: str
    has_gone = "false"
    """A condition: records have gone whose links the next `remove` takes."""

    @abstractmethod
    def rows(self, columns: str, source: str, *parameters: Any) -> list[Any]:
        """In the order of the source, which the columns may call `this`."""

    @abstractmethod
    def row_of(self, columns: str, source_columns: str, values: list[Any]) -> list[Any]:
        """As `rows`, of one row of `links` that is not stored."""

    @abstractmethod
    def digests(self, seqs: Collection[int]) -> Iterable[tuple[int, str, bytes]]:
        """Each with its record's number and id."""

    @abstractmethod
    def holders(self, keys: Collection[int]) -> dict[str, str]:
        """By each key, a JSON list of at most `CROWD + 1` numbers."""

    @abstractmethod
    def has_tables(self) -> bool:
        """Of this version."""

    @abstractmethod
    def stored(self, span: range, state: State) -> set[int] | None:
        """Those of these numbers that have a record. `None` if the records are no longer those of `state`."""

    @abstractmethod
    def create(self) -> None:
        """Empty tables beside the records, in place of any others."""

    @abstractmethod
    def set_missing(self, ranges: str) -> None: ...

    @abstractmethod
    def add(self, columns: str, records: Sequence[Packed]) -> None:
        """Those that it has already are passed over."""

    @abstractmethod
    def remove(self, seqs: Collection[int]) -> None: ...

    @abstractmethod
    def set_links(self, columns: str, rows: Sequence[str]) -> None:
        """Each row is a JSON list."""

    @abstractmethod
    def set_roots(self, roots: dict[int, int]) -> None: ...
