"""`database="postgresql://..."`: one history for any number of hosts."""

import contextlib
import errno
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._record.columns import Columns
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import Group
from asgi_recorder._record.unread import Unread, as_lines, most_kept
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend, Row, State, Unavailable
from asgi_recorder._store.postgres import in_flight, reading, schema
from asgi_recorder._store.postgres.links import LinkTables
from asgi_recorder._store.postgres.scan import Condition, Scan, page_of_requests
from asgi_recorder._store.postgres.server import Connection, Server
from asgi_recorder._store.postgres.text import IN_NUMBERS, as_array, as_json, as_text, escaped
from asgi_recorder._store.postgres.totals import read_columns, read_groups
from asgi_recorder._store.postgres.writing import Writer
from asgi_recorder._wire.stubs import Kept

T = TypeVar("T")

_LOOK_SECONDS = 5.0
"""Every question begins with a look, so this is how long it takes to notice a server that has stopped answering."""
_TRIM_SECONDS = 0.1
_REMOVED_AT_ONCE = 500
_MAX_BATCH_BYTES = 2 * 2**20
_ROWS_AT_ONCE = 2000
_LEAST_WINDOW, _COLUMNS_WINDOW, _WINDOW = 500, 20_000, 50_000
"""The records that one statement looks at."""


class PostgresBackend(Backend):
    name, is_shared, is_in_memory, is_remote, shares_in_flight = "database", True, False, True, True

    def __init__(
        self, url: PostgresUrl, settings: Settings, is_read_only: bool = False, server_type: type[Server] = Server
    ) -> None:
        """It does not connect yet. One that `is_read_only` still adds the links that are missing, where it may."""
        self.title, self.is_read_only, self.default_limit = f"the database {url}", is_read_only, settings.max_records
        self.server = server_type(url, partial(schema.prepare, is_read_only=is_read_only))
        self.writer, self.tables = Writer(self.server, settings.max_records_per_model), LinkTables(self.server)
        self._max_bytes, self._max_age = settings.database_max_bytes, None if is_read_only else settings.max_age
        self.batch_bytes = min(self._max_bytes // 16, _MAX_BATCH_BYTES)
        self._look = reading.Look(State(""), None, None, {})
        self._earlier_copies, self._shows_calls = 0, False
        self._may_be_too_large = not is_read_only
        self._in_flight: dict[str, tuple[int, Stored]] = {}
        """Each with its version."""

    def sync(self) -> State:
        before = self._look
        with self.server.connection(is_probe=True, seconds=_LOOK_SECONDS) as db:
            look = reading.look(db, before.state.last_seq, self.writer.name, self._max_age)
            # A backup was restored, or a replica that lagged has taken over, and numbers are being used again.
            has_gone_back = look.state.epoch == before.state.epoch and (
                look.state.last_seq < before.state.last_seq or look.earlier_id not in (None, before.last_id)
            )
            if has_gone_back and self.is_read_only:
                self._earlier_copies += 1
            elif has_gone_back:  # so that every worker takes it for a new history. Another may have just done it
                renewal = "UPDATE asgi_recorder.store SET epoch = %s WHERE epoch = %s"
                db.execute(renewal, [secrets.token_hex(6), before.state.epoch])
                look = reading.look(db, 0, self.writer.name, self._max_age)
        self._look, state = look, look.state
        epoch = f"{state.epoch}.{self._earlier_copies}" if self._earlier_copies else state.epoch
        return state._replace(epoch=epoch, bytes=state.bytes if state.records else 0)

    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        if any(stored.size_with_media > self._max_bytes for stored in records):
            raise OSError(errno.EFBIG, "a record is larger than database_max_bytes allows")
        is_too_large = self.writer.add(records, lost, requests) > self._max_bytes
        self._may_be_too_large |= bool(records and self.writer.max_per_model)  # for the links of those that it evicted
        if is_too_large:
            self.tidy()

    def delete(self, ids: Collection[str]) -> None:
        with self.server.connection() as db:
            db.execute("SELECT asgi_recorder.delete_records(%s)", [as_array(ids)])
            while db.value("SELECT asgi_recorder.unlink_gone(true)"):
                pass

    def add_unread(self, calls: Sequence[Stored]) -> None:
        rows = [
            {"id": as_text(call.id), "started_at": call.started_at, "lines": as_text(as_lines(call))}
            | {"run_id": escaped(call.fields().get("run_id"))}
            for call in calls
        ]
        self._change("SELECT asgi_recorder.add_unread(%s, %s)", as_json(rows), most_kept(self._max_bytes))

    def delete_unread(self, ids: Collection[str]) -> None:
        self._change("DELETE FROM asgi_recorder.unread WHERE id = ANY(%s)", as_array(ids))

    def add_erasure(self, data: bytes) -> None:
        self._change("SELECT asgi_recorder.add_erasure(%s)", data)

    def forget_erasures(self, until: int) -> None:
        self._change("DELETE FROM asgi_recorder.erasures WHERE number <= %s", until)

    def erasures(self, after: int) -> dict[int, bytes]:
        with self.server.connection(is_probe=True, seconds=_LOOK_SECONDS) as db:
            return dict(db.rows("SELECT * FROM asgi_recorder.erasures WHERE number > %s ORDER BY number", after))

    def unreached(self) -> list[str]:
        return ["postgres"]

    def show_in_flight(self, ids: Collection[str], calls: Sequence[Stored]) -> dict[str, bool]:
        with self.server.connection(is_probe=True) as db:
            found = in_flight.show(db, self.writer.name, ids, calls)
        self._shows_calls = bool(found)
        return found

    def in_flight(self) -> dict[str, Stored]:
        versions = self._look.in_flight
        known = {id: one for id, one in self._in_flight.items() if versions.get(id) == one[0]}
        if unknown := versions.keys() - known.keys():
            known |= {id: (versions[id], call) for id, call in self._read(in_flight.read, unknown).items()}
        self._in_flight = known
        return {id: call for id, (_, call) in known.items()}

    @property
    def needs_tidying(self) -> bool:
        return bool(self._may_be_too_large or self._max_age or self.server.has_spares)

    def tidy(self) -> bool:
        """Removes what is over a limit, in short transactions. `sync` tells of a server that cannot be used."""
        self.server.close_idle(keeps_one=True)
        if self.is_read_only:
            return False
        deadline, self._may_be_too_large = time.monotonic() + _TRIM_SECONDS, True
        trim = "SELECT asgi_recorder.trim_records(%s, %s, %s)", self._max_bytes, self._max_age, _REMOVED_AT_ONCE
        try:
            with self.server.connection() as db:
                while db.value(*trim) | db.value("SELECT asgi_recorder.unlink_gone(false)"):
                    if time.monotonic() > deadline:
                        return True
            self._may_be_too_large = False
        except Unavailable as problem:
            self._may_be_too_large = problem.is_temporary
        return False

    def close(self) -> None:
        with contextlib.suppress(Unavailable):
            if self._shows_calls:
                self._read(in_flight.show, self.writer.name, (), ())
        self._may_be_too_large = self._shows_calls = False
        self.server.close_idle(keeps_one=False)

    def numbers(self, after: int, limit: int | None) -> list[int]:
        return self._read(reading.read_numbers, after, limit)

    def places(self, ids: Collection[str]) -> dict[str, Place]:
        return self._read(reading.find_places, ids)

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        return self._read(reading.read_records, seqs, with_bodies)

    def media(self, seq: int, wanted: Collection[int]) -> list[Kept]:
        return self._read(reading.read_media, seq, wanted)

    def with_media(self, seqs: Collection[int]) -> set[int]:
        """Those of the records that have any."""
        query = "SELECT ARRAY(SELECT seq FROM asgi_recorder.contents WHERE seq = ANY(%s) AND media IS NOT NULL)"
        return set(self._read(Connection.value, query, as_array(seqs)))

    def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        return {request.id: request for request in self._read(reading.select_requests, "id = ANY(%s)", [as_array(ids)])}

    def find_requests(self, filter: Filter) -> Iterator[list[Row]]:
        below = None
        while page := self._read(page_of_requests, filter, below):
            yield [Row.of(request.id, request) for request in page if filter.matches(request)]
            below = page[-1]

    def unread(self, filter: Filter) -> Unread:
        return self._read(reading.read_unread, filter)

    def ranges(self, state: State) -> list[tuple[int, int]]:
        return self._read(reading.read_ranges, state)

    def select(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[tuple[Place, list[Row]]]:
        scan, most = Scan(filter, state), min(filter.limit or _ROWS_AT_ONCE, _ROWS_AT_ONCE)
        window = max(_LEAST_WINDOW, most)
        while high > low:
            with self.server.transaction() if scan.reads_text else self.server.connection() as db:
                start = low if scan.is_by_index else scan.low_end(db, low, high, window)
                rows = scan.rows(db, start, high, None if scan.reads_text else most)
            high = rows[0].place if len(rows) == most and not scan.reads_text else start
            yield high, rows
            most, window = _ROWS_AT_ONCE, min(4 * window, 4 * _ROWS_AT_ONCE if scan.reads_text else _WINDOW)

    def columns(
        self, filter: Filter, state: State, low: Place, high: Place, names: Collection[str]
    ) -> Iterator[Columns]:
        return self._parts(Scan(filter, state), low, high, _COLUMNS_WINDOW, read_columns, names)

    def columns_at(self, seqs: Sequence[int], names: Collection[str]) -> Columns:
        return self._read(read_columns, Condition(f"seq {IN_NUMBERS}", (as_array(seqs),)), names)

    def aggregate(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[list[Group]]:
        return self._parts(Scan(filter, state), low, high, _WINDOW, read_groups, None)

    def aggregate_by(
        self, grouping: Grouping, filter: Filter, state: State, low: Place, high: Place
    ) -> Iterator[list[Group]]:
        return self._parts(Scan(filter, state), low, high, _WINDOW, read_groups, grouping)

    def figures(self) -> dict[str, Any]:
        most = None if self.is_read_only else self._max_bytes
        return {"bytes": self._look.state.bytes, "max_bytes": most, "read_only": self.is_read_only}

    def _parts(
        self, scan: Scan, low: Place, high: Place, window: int, read: Callable[[Connection, Condition, Any], T], of: Any
    ) -> Iterator[T]:
        while high > low:
            with self.server.transaction(work_mem="'32MB'") as db:
                start = scan.low_end(db, low, high, 4 * _ROWS_AT_ONCE if scan.reads_text else window)
                part = read(db, scan.matching(db, start, high), of)
            yield part
            high = start

    def _read(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.server.connection() as db:
            return function(db, *arguments)

    def _change(self, statement: str, *parameters: Any) -> None:
        with self.server.connection(is_probe=True) as db:
            db.execute(statement, parameters)
