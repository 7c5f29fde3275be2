"""Records that must be read more than once, or in another order, in memory that does not grow with their number."""

import marshal
import os
import sqlite3
import tempfile
from collections.abc import Iterator

import click

from asgi_recorder._record.record import Stored

_MAX_IN_MEMORY = 8 * 2**20
_ADD = """
INSERT INTO places VALUES (:id, :started_at, :is_in_flight, :offset, :size)
ON CONFLICT (id) DO UPDATE
SET started_at = :started_at, is_in_flight = :is_in_flight, offset = :offset, size = :size WHERE is_in_flight
"""


class Spool:
    """Temporary files that have no name and go with the process. The input may be a pipe, or compressed."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY)  # noqa: SIM115
        self._places = sqlite3.connect("")
        self._places.execute("CREATE TABLE places (id TEXT UNIQUE, started_at, is_in_flight, offset, size)")

    def __len__(self) -> int:
        count: int = self._places.execute("SELECT count(*) FROM places").fetchone()[0]
        return count

    def __iter__(self) -> Iterator[Stored]:
        return self._select("ORDER BY rowid")

    def oldest_first(self) -> Iterator[Stored]:
        return self._select("ORDER BY started_at, rowid")

    def older_than(self, id: str) -> Iterator[Stored]:
        """Of records that started together, the one that was added first is the older."""
        return self._select(
            "WHERE (started_at, rowid) < (SELECT started_at, rowid FROM places WHERE id = ?) ORDER BY rowid", id
        )

    def add(self, stored: Stored) -> None:
        """Of two with one id the first is kept, unless that was in flight."""
        fields = stored.fields()
        data = marshal.dumps((fields, stored.request, stored.response, stored.error, stored.annotations, stored.config))
        place = {"id": stored.id, "started_at": stored.started_at, "is_in_flight": fields["state"] == "in_flight"}
        try:
            offset = self._file.seek(0, os.SEEK_END)
            if self._places.execute(_ADD, place | {"offset": offset, "size": len(data)}).rowcount:
                self._file.write(data)
                self._file.flush()
        except (OSError, sqlite3.Error) as error:
            raise cannot_copy(error) from None

    def read(self, id: str) -> Stored:
        return next(self._select("WHERE id = ?", id))

    def close(self) -> None:
        self._places.close()
        self._file.close()

    def _select(self, clauses: str, *parameters: str) -> Iterator[Stored]:
        for offset, size in self._places.execute(f"SELECT offset, size FROM places {clauses}", parameters):
            self._file.seek(offset)
            yield Stored(*marshal.loads(self._file.read(size)))


def cannot_copy(error: Exception) -> click.ClickException:
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return click.ClickException(
        f"A temporary copy of the records cannot be written: {cause}. TMPDIR says where it goes."
    )
