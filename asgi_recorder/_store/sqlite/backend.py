"""`database`: the records in a SQLite file, which any number of processes on one host may share."""

import contextlib
import errno
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from sqlite3 import Connection
from typing import Any, TypeVar

from asgi_recorder._record.columns import FOR_TOTALS, Columns, groups_of
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import Group
from asgi_recorder._record.unread import Unread, most_kept
from asgi_recorder._store.backend import Backend, Row, State, Unavailable
from asgi_recorder._store.sqlite import blocks, causes, erasures, reading, unread
from asgi_recorder._store.sqlite.columns import read_columns
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.scan import Scan
from asgi_recorder._store.sqlite.schema import PAGE_BYTES
from asgi_recorder._store.sqlite.writing import Limits, Writer
from asgi_recorder._wire.stubs import Kept

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0
"""A lock that is held for less is taken for another worker's turn."""
_RETRY_SECONDS = 0.02
_TRIM_SECONDS = 0.1
_LAST_CHECKPOINT_SECONDS = 0.5
_WINDOW_RECORDS = 2000
_MAX_BATCH_BYTES = 4 * 2**20


class SqliteBackend(Backend):
    name, is_shared, is_in_memory = "database", True, False

    def __init__(self, file: DatabaseFile, limits: Limits, default_limit: int | None = None) -> None:
        self._file, self._limits, self._writer = file, limits, Writer(file, limits)
        self.title = f"the database {file.path}"
        self.is_read_only, self.default_limit = file.is_read_only, default_limit
        self.batch_bytes = min(limits.batch_bytes, _MAX_BATCH_BYTES)
        self.tables = self
        self.connection, self.change = file.connection, self._writer.change
        self._state = State("")
        self._last_id: str | None = None
        """Of the record that was the newest at the last `sync`."""
        self._earlier_copies = 0
        self._has_old_ids = False
        """Whether the last `rewrite` failed."""
        self._totals_from: int | None = 0
        """Blocks after this number may lack their totals."""

    def sync(self) -> State:
        before = self._state
        state, last_id, has_gone_back = self._read(self._look)
        if has_gone_back and self.is_read_only:
            self._earlier_copies += 1
        elif has_gone_back:  # so that every worker takes it for a new file. Another may have just done it
            renewal = "UPDATE store SET epoch = ? WHERE epoch = ?"
            _patiently(self.change, lambda db: db.execute(renewal, [secrets.token_hex(6), before.epoch]))
            state, last_id, _ = self._read(self._look)
        self._state, self._last_id = state, last_id
        if _blocks_key(state) != _blocks_key(before):
            self._totals_from = 0 if state.last_seq >= blocks.BLOCK_RECORDS else None
        epoch = f"{state.epoch}.{self._earlier_copies}" if self._earlier_copies else state.epoch
        return state._replace(epoch=epoch, bytes=state.bytes if state.records else 0)

    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        if any(stored.size_with_media > self._limits.pages * PAGE_BYTES for stored in records):
            raise OSError(errno.EFBIG, "a record is larger than database_max_bytes allows")
        _patiently(self._writer.add, records, lost, requests)

    def delete(self, ids: Collection[str]) -> None:
        _patiently(self._writer.delete, ids)
        self._empty_log(_PATIENCE_SECONDS)

    def add_unread(self, calls: Sequence[Stored]) -> None:
        _patiently(self.change, partial(unread.add, calls=calls, most=most_kept(self._limits.max_bytes)))

    def delete_unread(self, ids: Collection[str]) -> None:
        _patiently(self.change, partial(unread.delete, ids=ids))
        self._empty_log(_PATIENCE_SECONDS)

    def rewrite(self) -> None:
        try:
            _patiently(self._writer.rewrite)
            self._has_old_ids = False
        except Unavailable:
            self._has_old_ids = True
        self._empty_log(_PATIENCE_SECONDS)

    def add_erasure(self, data: bytes) -> None:
        _patiently(self._writer.remove_with, partial(erasures.add, data=data))

    def forget_erasures(self, until: int) -> None:
        _patiently(self.change, partial(erasures.forget, until=until))

    @property
    def needs_tidying(self) -> bool:
        has_work = self._file.had_log or self._writer.may_be_too_large or self._totals_from is not None
        return not self.is_read_only and bool(has_work or self._limits.max_age)

    def tidy(self) -> bool:
        """Removes what is over a limit, empties a log that was left, and adds up a full block."""
        deadline = time.monotonic() + _TRIM_SECONDS
        try:
            while self._writer.trim():
                if time.monotonic() > deadline:
                    return True
            if (age := self._limits.max_age) and (old := self.unread(Filter(until=time.time() - age)).calls):
                self.delete_unread([call.id for call in old])
            if self._file.had_log:
                self._file.checkpoint()
            return self._total_a_block()
        except Unavailable as problem:
            if problem.is_temporary:
                return False
            self._writer.may_be_too_large, self._file.had_log, self._totals_from = False, False, None
            raise

    def close(self) -> None:
        self._empty_log(_LAST_CHECKPOINT_SECONDS)
        self._writer.may_be_too_large, self._totals_from = False, None

    def numbers(self, after: int, limit: int | None) -> list[int]:
        return self._read(reading.read_numbers, after, limit)

    def places(self, ids: Collection[str]) -> dict[str, Place]:
        return self._read(reading.find_places, ids)

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        return self._read(reading.read_records, seqs, with_bodies)

    def media(self, seq: int, wanted: Collection[int]) -> list[Kept]:
        return self._read(reading.read_media, seq, wanted)

    def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        return self._read(reading.read_requests, ids)

    def find_requests(self, filter: Filter) -> Iterator[list[Row]]:
        below = None
        while page := self._read(causes.read_page, filter, below):
            yield [Row.of(request.id, request) for request in page if filter.matches(request)]
            below = page[-1].started_at, page[-1].id

    def unread(self, filter: Filter) -> Unread:
        return self._read(unread.read, filter)

    def erasures(self, after: int) -> dict[int, bytes]:
        return self._read(erasures.read, after)

    def unreached(self) -> list[str]:
        return [*["sqlite_log"] * self._file.had_log, *["sqlite_ids"] * self._has_old_ids, "sqlite"]

    def ranges(self, state: State) -> list[tuple[int, int]]:
        return self._read(reading.read_ranges, state)

    def select(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[tuple[Place, list[Row]]]:
        scan, count = Scan(filter, state), min(filter.limit or _WINDOW_RECORDS, _WINDOW_RECORDS)

        def window_below(db: Connection, high: Place, count: int) -> tuple[Place, list[Row]]:
            start = scan.low_end(db, low, high, count)
            return start, sorted(scan.rows(db, start, high), key=attrgetter("place"))

        while high > low:
            high, rows = self._read(window_below, high, count)
            yield high, rows
            count = _WINDOW_RECORDS

    def columns(
        self, filter: Filter, state: State, low: Place, high: Place, names: Collection[str]
    ) -> Iterator[Columns]:
        scan, kept = Scan(filter, state), blocks.Blocks(filter, state, low, high)
        for part in blocks.split(self._read(scan.numbers, low, high)):
            yield self._read(_columns_of, part, kept, scan, low, high, names)

    def columns_at(self, seqs: Sequence[int], names: Collection[str]) -> Columns:
        return self._read(read_columns, (f"WHERE seq {reading.IN_LIST}", [reading.as_list(seqs)]), names)

    def aggregate(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[list[Group]]:
        scan, kept = Scan(filter, state), blocks.Blocks(filter, state, low, high)
        for part in blocks.split(self._read(scan.numbers, low, high)):
            if (groups := self._read(kept.totals, blocks.block_of(part.start))) is None:
                columns = self._read(_columns_of, part, kept, scan, low, high, FOR_TOTALS)
                groups = list(groups_of(columns, columns["model"]))
            yield groups

    def figures(self) -> dict[str, Any]:
        most = None if self.is_read_only else self._limits.max_bytes
        return {"bytes": self._state.bytes, "max_bytes": most, "read_only": self.is_read_only}

    def _read(self, function: Callable[..., T], *arguments: Any) -> T:
        def read() -> T:
            with self._file.connection() as db:
                return function(db, *arguments)

        return _patiently(read)

    def _look(self, db: Connection) -> tuple[State, str | None, bool]:
        """Also whether an earlier copy has been put in the file's place, so that its numbers are being used again."""
        before, state = self._state, reading.read_state(db, None if self.is_read_only else self._limits.max_age)
        self._writer.note_seen(state.epoch, state.records)
        is_other_record = reading.id_at(db, before.last_seq) not in (None, self._last_id)
        has_gone_back = state.epoch == before.epoch and (state.last_seq < before.last_seq or is_other_record)
        return state, reading.id_at(db, state.last_seq), has_gone_back

    def _total_a_block(self) -> bool:
        block = None if self._totals_from is None else self._read(blocks.first_not_kept, self._totals_from)
        self._totals_from = block[-1] if block else None
        if block:
            self.change(partial(blocks.keep, block=block))
        return bool(block)

    def _empty_log(self, seconds: float) -> None:
        """Until then the file lacks its last records, and may have text that was removed."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Unavailable):
            while self._file.log_bytes and time.monotonic() < deadline and not _patiently(self._file.checkpoint):
                time.sleep(_RETRY_SECONDS)


def load(path: str, records: Iterable[Stored], unread: Sequence[Stored] = ()) -> None:
    """Adds those with a new id to a file, which may be new, with no limit."""
    backend = SqliteBackend(DatabaseFile(path, survives_power_loss=False), Limits())

    def write(batch: list[Stored]) -> None:
        requests = {request.id: request for stored in batch if (request := stored.cause_request)}
        backend.write(batch, 0, list(requests.values()))

    batch, size = list[Stored](), 0
    for stored in records:
        batch.append(stored)
        if (size := size + stored.size_with_media) >= backend.batch_bytes:
            write(batch)
            batch, size = [], 0
    write(batch)
    if unread:
        backend.add_unread(unread)
    while backend.tidy():
        pass


def _columns_of(
    db: Connection, part: range, kept: blocks.Blocks, scan: Scan, low: Place, high: Place, names: Collection[str]
) -> Columns:
    found = kept.columns(db, blocks.block_of(part.start), names)
    return found or read_columns(db, scan.matching(db, low, high, part), names)


def _blocks_key(state: State) -> object:
    """Changes when a block has become full, or has lost its totals to a deletion."""
    return state.epoch, state.deletions, (state.last_seq + 1) // blocks.BLOCK_RECORDS


def _patiently(function: Callable[..., T], *arguments: Any) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return function(*arguments)
        except Unavailable as problem:
            if not problem.is_temporary or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)
