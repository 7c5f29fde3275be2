"""The conversations of a fixed set of records, such as those of a file."""

from collections.abc import Callable, Container, Iterable

from asgi_recorder._conversations.index import Index
from asgi_recorder._conversations.views import Exchange, Json, Totals
from asgi_recorder._record.record import Stored


class LinkedRecords:
    """It holds no record, and has `read` give one again by its id. Its JSON is that of the routes."""

    def __init__(self, records: Iterable[Stored], read: Callable[[str], Stored]) -> None:
        self._index, self._read = Index(records), read

    def members(self, ids: Iterable[str]) -> list[str]:
        """All exchanges in the conversations of these, oldest first. Unknown ids are passed over."""
        return self._index.conversation_of(*ids)

    def conversations(self, matching: Container[str] | None = None, limit: int | None = None) -> list[list[str]]:
        """The ids of each. With `matching`, of those that have an exchange with one of these ids."""
        return self._index.conversations(matching, limit)

    def totals(self, ids: list[str]) -> Json:
        totals = Totals()
        for id in ids:
            totals.add(self._index.step(id), self._read(id))
        return totals.result()

    def exchange(self, id: str, against: str | None = None) -> Exchange:
        """Beside the exchange that it continues, or beside `against`."""
        stored = self._read(id)
        step = self._index.step_of(stored, self._read(against) if against else None)
        return Exchange(step, stored, self._read(step.previous_id) if step.previous_id else None, self._index.scanner)
