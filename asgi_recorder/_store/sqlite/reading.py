"""Reads the file's state, and records by their keys. Every call blocks."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

import orjson

from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.problems import Cause, Unavailable
from asgi_recorder._store.sqlite.schema import PAGE_BYTES

IN_LIST = "IN (SELECT value FROM json_each(?))"
"""Its parameter is made by `as_list`."""
PAGE_RECORDS = 250

_PAGE_TEXT_BYTES = 2**20
_MAX_GAPS = 10_000
_SMALL_COLUMNS = ("fields", "config", "preview", "annotations", "error")


class State(NamedTuple):
    epoch: str
    first_seq: int
    """Records below it have gone or expired."""
    last_seq: int
    records: int
    bytes: int
    evicted: int
    deletions: int
    dropped: int
    last_id: str | None = None
    """Of the record with `last_seq`, while it is there."""


def as_list(items: Iterable[Any]) -> str:
    return orjson.dumps(list(items)).decode()


def read_state(db: Connection, max_age: float | None) -> State:
    found = db.execute(
        """SELECT epoch, first_seq, last_seq, (SELECT count(*) FROM records WHERE seq < first_seq), records, evicted,
            deletions, dropped, (SELECT page_count FROM pragma_page_count),
            (SELECT id FROM records WHERE seq = last_seq)
        FROM store, (SELECT ifnull((SELECT seq FROM records WHERE stored_at > ? ORDER BY seq LIMIT 1), last_seq + 1)
            AS first_seq FROM store)""",
        [time.time() - (max_age or math.inf)],
    ).fetchone()
    if found is None:
        raise Unavailable(Cause.UNREADABLE)
    epoch, first_seq, last_seq, expired, records, evicted, deletions, dropped, pages, last_id = found
    size = pages * PAGE_BYTES
    return State(epoch, first_seq, last_seq, records - expired, size, evicted + expired, deletions, dropped, last_id)


def has_gone_back(db: Connection, before: State, state: State) -> bool:
    """Whether an earlier copy has been put in the file's place, so that its numbers are being used again."""
    if state.epoch != before.epoch or (state.last_seq, state.last_id) == (before.last_seq, before.last_id):
        return False
    if state.last_seq < before.last_seq:
        return True
    found = db.execute("SELECT id FROM records WHERE seq = ?", [before.last_seq]).fetchone()
    return bool(found) and found[0] != before.last_id


def read_numbers(db: Connection, after: int, limit: int | None) -> list[int]:
    numbers = "SELECT seq FROM records WHERE seq > ? ORDER BY seq LIMIT ?"
    found = db.execute(f"SELECT json_group_array(seq) FROM ({numbers})", [after, limit or -1])
    return sorted(orjson.loads(found.fetchone()[0]))


def read_gaps(db: Connection, first_seq: int) -> list[tuple[int, int]]:
    """The numbers on each side of the newest gaps, in order."""
    found = db.execute(
        f"""SELECT json_group_array(json_array((SELECT max(seq) FROM records WHERE seq < after), after)) FROM (
            SELECT seq AS after FROM records AS this WHERE seq > max(?, (SELECT min(seq) FROM records))
            AND NOT EXISTS (SELECT 1 FROM records WHERE seq = this.seq - 1) ORDER BY seq DESC LIMIT {_MAX_GAPS})""",
        [first_seq],
    )
    return sorted(map(tuple, orjson.loads(found.fetchone()[0])))


def find_places(db: Connection, ids: Iterable[str]) -> dict[str, tuple[float, int]]:
    """The start and the number of each that is there."""
    found = db.execute(f"SELECT id, started_at, seq FROM records WHERE id {IN_LIST}", [as_list(ids)])
    return {id: (started_at, seq) for id, started_at, seq in found}


def read_records(db: Connection, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
    """As many of the first as make a megabyte, with `None` for those that have gone.

    Without bodies, a record is good for its fields, its annotations and its summary alone.
    """
    seqs = seqs[:PAGE_RECORDS]
    columns = [*_SMALL_COLUMNS, *(("request", "response") if with_bodies else ())]
    rows = db.execute(
        f"""SELECT seq, request_bytes, response_bytes, {", ".join(f"CAST({name} AS BLOB)" for name in columns)}
        FROM json_each(?) CROSS JOIN exchanges ON seq = value""",
        [as_list(seqs)],
    )
    found: dict[int, Stored] = {}
    size = 0
    for seq, *values in rows:
        found[seq] = stored = _record(*values)
        size += stored.size
        if size > _PAGE_TEXT_BYTES:
            seqs = seqs[: seqs.index(seq) + 1]
            break
    rows.close()
    return {seq: found.get(seq) for seq in seqs}


def all_records(file: DatabaseFile, after: int = 0) -> Iterator[tuple[int, Stored]]:
    """With their numbers, in the order of writing."""
    while True:
        with file.connection() as db:
            page = read_records(db, read_numbers(db, after, PAGE_RECORDS))
        if not page:
            return
        yield from ((seq, stored) for seq, stored in page.items() if stored)
        after = max(page)


def _record(
    request_bytes: int,
    response_bytes: int | None,
    fields: bytes,
    config: bytes | None,
    preview: bytes,
    annotations: bytes,
    error: bytes | None,
    request: bytes | None = None,
    response: bytes | None = None,
) -> Stored:
    try:
        stored = Stored(orjson.loads(fields), request or b"", response, error, annotations, config)
        stored.note_preview(preview.decode())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unavailable(Cause.UNREADABLE) from None
    if request is None:
        stored.note_body_sizes(request_bytes, response_bytes)
    elif (len(request), len(response or b"")) != (request_bytes, response_bytes or 0):
        raise Unavailable(Cause.UNREADABLE)
    return stored
