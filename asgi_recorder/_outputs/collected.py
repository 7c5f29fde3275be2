"""The records of one `capture()` block."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

from asgi_recorder._record.record import Record, Stored


class Calls(Sequence[Record]):
    """The finished calls that began inside the block, oldest first. It has them all, whatever the store keeps."""

    def __init__(self, catch_up: Callable[[], object]) -> None:
        self._catch_up = catch_up
        self._stored: dict[str, Stored] = {}

    def _add(self, stored: Stored) -> None:
        self._stored[stored.id] = stored

    def _finished(self) -> list[Stored]:
        self._catch_up()
        return sorted(self._stored.copy().values(), key=lambda stored: stored.started_at)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        found = self._finished()[index]
        return [stored.to_record() for stored in found] if isinstance(found, list) else found.to_record()

    def __iter__(self) -> Iterator[Record]:
        return map(Stored.to_record, self._finished())

    def __len__(self) -> int:
        self._catch_up()
        return len(self._stored)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Calls | list) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))
