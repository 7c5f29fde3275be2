"""All that changes the file: the queue's thread, deletions, and the removal of what has expired."""

import contextlib
import secrets
import sys
import threading
import time
from collections.abc import Callable, Collection
from sqlite3 import Connection

from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.backlogs import linger
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._settings import Settings
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.health import NAME, Health
from asgi_recorder._store.sqlite.in_memory import Unwritten
from asgi_recorder._store.sqlite.problems import Unavailable
from asgi_recorder._store.sqlite.schema import PAGE_BYTES
from asgi_recorder._store.sqlite.writing import Limits, Writer, batches

PATIENCE_SECONDS = 2.0
"""A lock that is held for less is taken for another worker's turn."""
RETRY_SECONDS = 0.02
_TRIM_SECONDS = 0.1
_PAUSE_SECONDS = 0.1
_ROOM_SECONDS = 5.0
_LAST_CHECKPOINT_SECONDS = 0.5
_SMALL_BATCH_BYTES = 256 * 1024


class ClosingQueue(WriteQueue[Stored]):
    """It may hold all of `max_bytes`. It is flushed at shutdown, and then has the file put in order."""

    most_bytes, batch_bytes = sys.maxsize, 4 * 2**20
    close: Callable[[], None]
    has_subscribers: Callable[[], bool]

    @property
    def bytes(self) -> int:
        return self._bytes

    @property
    def progress(self) -> int:
        return self._written

    def wait_for_room(self, size: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_room_for(size), _ROOM_SECONDS)

    def wait_until_written(self, timeout: float) -> bool:
        return super().flush(timeout)

    def flush(self, timeout: float) -> bool:
        if is_written := self.wait_until_written(timeout):
            self.close()
        return is_written

    def _write_batch(self) -> int:
        """A transaction costs as much as ten small records, so under steady traffic more of them wait for the next."""
        size = super()._write_batch()
        if 0 < size < _SMALL_BATCH_BYTES and not self.has_subscribers():
            self._write_now.wait(linger(_PAUSE_SECONDS))
        return size


class Upkeep:
    def __init__(
        self, file: DatabaseFile, settings: Settings, unwritten: Unwritten, health: Health, faults: Faults
    ) -> None:
        self._file, self._unwritten, self._health, self._faults = file, unwritten, health, faults
        self._limits = Limits(settings.database_max_bytes, settings.max_age, settings.max_records_per_model)
        self._writer = Writer(file, self._limits)
        self._lock = threading.Lock()
        self._dropped_in_file = health.dropped

    @property
    def has_work(self) -> bool:
        """For `tidy`."""
        return bool(self._limits.max_age or self._file.had_log or self._writer.may_be_too_large)

    @property
    def dropped_but_not_in_file(self) -> int:
        return self._health.dropped - self._dropped_in_file

    def write(self, records: list[Stored]) -> None:
        most = self._limits.pages * PAGE_BYTES
        if too_large := [stored for stored in records if stored.size > most]:
            self._faults.log("a record is larger than database_max_bytes allows", OverflowError())
            self._drop(too_large)
        for batch in batches([stored for stored in records if stored.size <= most], self._limits.batch_bytes):
            try:
                self._write_batch(batch)
            except Unavailable as problem:
                self._health.fail("writing", problem)
                self._drop(batch)
            except Exception as error:
                self._faults.log("records could not be written to the database", error)
                self._drop(batch)
            else:
                self._health.succeed("writing", "reading")

    def delete(self, ids: Collection[str]) -> None:
        """Raises `Unavailable`."""
        with self._lock:  # so that each is either in the file, or will never be
            self._unwritten.remove(ids)
        deadline = time.monotonic() + PATIENCE_SECONDS
        steps = self._writer.delete(ids)
        while True:
            try:
                with self._lock:
                    next(steps)
                deadline = time.monotonic() + PATIENCE_SECONDS
            except StopIteration:
                break
            except Unavailable as problem:
                if not problem.is_busy or time.monotonic() > deadline:
                    raise
                steps = self._writer.delete(ids)
            time.sleep(RETRY_SECONDS / 10)  # or this thread would take the lock again before any other
        self._empty_log(PATIENCE_SECONDS)

    def change(self, function: Callable[[Connection], object]) -> None:
        """Raises `Unavailable`."""
        with self._lock:
            self._writer.change(function)

    def renew_epoch(self, old: str) -> None:
        """Has every worker and subscriber take the file for a new one. Another worker may have just done it."""
        renewal = "UPDATE store SET epoch = ? WHERE epoch = ?"
        with contextlib.suppress(Unavailable):
            self.change(lambda db: db.execute(renewal, [secrets.token_hex(6), old]))

    def tidy(self) -> bool:
        """Removes what is over a limit, and empties a log that was left. True if there is more to do at once."""
        self._unwritten.expire()
        deadline = time.monotonic() + _TRIM_SECONDS
        try:
            with self._lock:
                while (has_more := self._writer.trim()) and time.monotonic() < deadline:
                    pass
            if self._file.had_log and not has_more:
                self._file.checkpoint()
        except Unavailable as problem:
            if not problem.is_busy:
                self._writer.may_be_too_large = self._file.had_log = False
                self._health.fail("writing", problem)
            return False
        return has_more

    def close(self) -> None:
        with contextlib.suppress(Unavailable), self._lock:
            if self.dropped_but_not_in_file:
                self._add([])
        self._empty_log(_LAST_CHECKPOINT_SECONDS)
        self._writer.may_be_too_large = False
        self._health.log_dropped()

    def _write_batch(self, batch: list[Stored]) -> None:
        patient_until = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with self._lock:
                    # One that is not among the unwritten has been deleted.
                    self._add([stored for stored in batch if stored.id in self._unwritten])
                    self._unwritten.remove([stored.id for stored in batch])
                return
            except Unavailable as problem:
                if not problem.is_busy:
                    raise
                if time.monotonic() > patient_until:
                    self._health.fail("writing", problem)
            time.sleep(RETRY_SECONDS)

    def _add(self, records: list[Stored]) -> None:
        dropped = self.dropped_but_not_in_file
        self._writer.add(records, dropped)
        self._dropped_in_file += dropped

    def _drop(self, records: list[Stored]) -> None:
        self._faults.count(NAME, len(records))
        self._unwritten.note_dropped(records)

    def _empty_log(self, seconds: float) -> None:
        """Until then the file lacks its last records, and may have text that was removed."""
        deadline = time.monotonic() + seconds
        while self._file.log_bytes and time.monotonic() < deadline:
            try:
                if self._file.checkpoint():
                    return
            except Unavailable as problem:
                if not problem.is_busy:
                    return
            time.sleep(RETRY_SECONDS)
