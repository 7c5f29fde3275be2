"""Records that must be read more than once, and in any order, in little memory."""

import marshal
import os
import tempfile
from collections.abc import Iterator

import click

from asgi_recorder._records.record import Stored

_MAX_IN_MEMORY = 8 * 2**20


class Spool:
    """A temporary file that has no name and goes with the process. The input may be a pipe, or compressed."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY)  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}
        """By id, a record's offset and size."""

    def __iter__(self) -> Iterator[Stored]:
        return map(self.read, self._places)

    def add(self, stored: Stored) -> None:
        parts = stored.fields(), stored.request, stored.response, stored.error, stored.annotations, stored.config
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._places[stored.id] = offset, self._file.write(marshal.dumps(parts))
            self._file.flush()
        except OSError as error:
            reason = f"A temporary copy of the records cannot be written: {error.strerror}. TMPDIR says where it goes."
            raise click.ClickException(reason) from None

    def read(self, id: str) -> Stored:
        offset, size = self._places[id]
        self._file.seek(offset)
        return Stored(*marshal.loads(self._file.read(size)))

    def close(self) -> None:
        self._file.close()
