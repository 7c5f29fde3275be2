"""Reads the file's state, and records by their keys. Every call blocks."""

import itertools
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

import orjson

from asgi_recorder._record.filters import Place
from asgi_recorder._record.pieces import SharedBody
from asgi_recorder._record.record import Stored
from asgi_recorder._store.backend import State, Unavailable, ranges_around
from asgi_recorder._store.media import ALL, read_list
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.problems import Cause
from asgi_recorder._store.sqlite.schema import PAGE_BYTES, has_table
from asgi_recorder._wire.stubs import Kept

IN_LIST = "IN (SELECT value FROM json_each(?))"
"""Its parameter is made by `as_list`."""
PAGE_RECORDS = 250

_PAGE_TEXT_BYTES = 2**20
_MAX_GAPS = 10_000
_ROW_BYTES, _PIECE_BYTES = 1500, 4096
"""About what each takes in memory, beside a row's text."""
_SMALL_COLUMNS = ("fields", "config", "preview", "annotations", "error")
_BODY_COLUMNS = ("request", "request_pieces", "response", "response_pieces")


class _Row(NamedTuple):
    request_bytes: int
    response_bytes: int | None
    fields: bytes
    config: bytes | None
    preview: bytes
    annotations: bytes
    error: bytes | None
    request: bytes | None = None
    request_pieces: bytes | None = None
    response: bytes | None = None
    response_pieces: bytes | None = None


def as_list(items: Iterable[Any]) -> str:
    return orjson.dumps(list(items)).decode()


def read_state(db: Connection, max_age: float | None) -> State:
    found = db.execute(
        """SELECT epoch, first_seq, last_seq, (SELECT count(*) FROM records WHERE seq < first_seq), records, evicted,
            deletions, dropped, (SELECT page_count FROM pragma_page_count)
        FROM store, (SELECT ifnull((SELECT seq FROM records WHERE stored_at > ? ORDER BY seq LIMIT 1), last_seq + 1)
            AS first_seq FROM store)""",
        [time.time() - (max_age or math.inf)],
    ).fetchone()
    if found is None:
        raise Unavailable(Cause.UNREADABLE)
    epoch, first_seq, last_seq, expired, records, evicted, deletions, dropped, pages = found
    size = pages * PAGE_BYTES
    return State(epoch, first_seq, last_seq, records - expired, size, evicted + expired, deletions, dropped)


def id_at(db: Connection, seq: int) -> str | None:
    id: str | None = db.execute("SELECT max(id) FROM records WHERE seq = ?", [seq]).fetchone()[0]
    return id


def read_numbers(db: Connection, after: int, limit: int | None) -> list[int]:
    numbers = "SELECT seq FROM records WHERE seq > ? ORDER BY seq LIMIT ?"
    found = db.execute(f"SELECT json_group_array(seq) FROM ({numbers})", [after, limit or -1])
    return sorted(orjson.loads(found.fetchone()[0]))


def read_ranges(db: Connection, state: State) -> list[tuple[int, int]]:
    gaps, newest = db.execute(
        f"""SELECT json_group_array(json_array((SELECT max(seq) FROM records WHERE seq < after), after)),
            (SELECT max(seq) FROM records WHERE seq <= ?2)
        FROM (SELECT seq AS after FROM records AS this WHERE seq > max(?1, (SELECT min(seq) FROM records)) AND seq <= ?2
            AND NOT EXISTS (SELECT 1 FROM records WHERE seq = this.seq - 1) ORDER BY seq DESC LIMIT {_MAX_GAPS})""",
        [state.first_seq, state.last_seq],
    ).fetchone()
    return ranges_around(orjson.loads(gaps), state.first_seq, newest)


def find_places(db: Connection, ids: Iterable[str]) -> dict[str, Place]:
    found = db.execute(f"SELECT id, started_at, seq FROM records WHERE id {IN_LIST}", [as_list(ids)])
    return {id: (started_at, seq) for id, started_at, seq in found}


def read_records(db: Connection, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
    """As many of the first as make a megabyte, with `None` for those that have gone. They share their pieces.

    Without bodies, a record is good for its fields, its annotations and its summary alone.
    """
    seqs = seqs[:PAGE_RECORDS]
    columns = [*_SMALL_COLUMNS, *(_BODY_COLUMNS if with_bodies else ())]
    found = db.execute(
        f"""SELECT seq, request_bytes, response_bytes, {", ".join(f"CAST({name} AS BLOB)" for name in columns)}
        FROM json_each(?) CROSS JOIN contents ON seq = value""",
        [as_list(seqs)],
    )
    rows, piece_ids, size = dict[int, _Row](), set[int](), 0
    for seq, *values in found:
        rows[seq] = row = _Row(*values)
        piece_ids.update(_ids(row.request_pieces), _ids(row.response_pieces))
        size += _ROW_BYTES + sum(len(value) for value in values[2:] if value)
        if size + _PIECE_BYTES * len(piece_ids) > _PAGE_TEXT_BYTES:
            seqs = seqs[: seqs.index(seq) + 1]
            break
    found.close()
    pieces = _read_pieces(db, piece_ids)
    return {seq: _record(rows[seq], pieces if with_bodies else None) if seq in rows else None for seq in seqs}


def read_media(db: Connection, seq: int, wanted: Collection[int], known: Mapping[str, bytes] = {}) -> list[Kept]:
    """The contents that are `known`, by their digests, are not read again."""

    def read_contents(digests: list[str]) -> dict[str, bytes]:
        query = f"SELECT digest, CAST(text AS BLOB) FROM piece_uses CROSS JOIN pieces USING (id) WHERE digest {IN_LIST}"
        return {**known, **dict(db.execute(query, [as_list(set(digests).difference(known))]))}

    found = has_table(db, "media") and db.execute("SELECT list FROM media WHERE seq = ?", [seq]).fetchone()
    return read_list(found[0], wanted, read_contents) if found else []


def read_requests(db: Connection, ids: Collection[str]) -> dict[str, Stored]:
    return {request.id: request for request in select_requests(db, f"id {IN_LIST}", [as_list(ids)])}


def select_requests(db: Connection, condition: str, parameters: Sequence[Any]) -> list[Stored]:
    if not has_table(db, "requests"):
        return []
    columns = "0, NULL, CAST(fields AS BLOB), NULL, x'', CAST(annotations AS BLOB), CAST(error AS BLOB)"
    found = db.execute(f"SELECT {columns} FROM requests WHERE {condition}", parameters)
    return [_record(_Row(*row), {}) for row in found]


def all_records(file: DatabaseFile, after: int = 0) -> Iterator[tuple[int, Stored]]:
    """With their numbers, their `cause_request` and their `media`, in the order of writing."""
    contents: dict[str, bytes] = {}
    while True:
        with file.connection() as db:
            page = read_records(db, read_numbers(db, after, PAGE_RECORDS))
            found = {seq: stored for seq, stored in page.items() if stored}
            requests = read_requests(db, {stored.cause_id for stored in found.values() if stored.cause_id})
            listed = f"SELECT seq FROM media WHERE seq {IN_LIST}"
            with_media = {seq for (seq,) in db.execute(listed, [as_list(found)])} if has_table(db, "media") else set()
        if not page:
            return
        for seq, stored in found.items():
            stored.cause_request = requests.get(stored.cause_id or "")
            if seq in with_media:
                with file.connection() as db:
                    stored = stored.with_media(read_media(db, seq, ALL, contents))
                contents = stored.contents
            yield seq, stored
        after = max(page)


def _ids(pieces: bytes | None) -> list[int]:
    return list(orjson.loads(pieces)) if pieces else []


def _read_pieces(db: Connection, ids: set[int]) -> dict[int, bytes]:
    """In one row, since sqlite3 lets go of the GIL for each."""
    if not ids:
        return {}
    found, sizes, text = db.execute(
        f"""SELECT json_group_array(id), json_group_array(length(CAST(text AS BLOB))),
        CAST(group_concat(text, '') AS BLOB) FROM pieces WHERE id {IN_LIST}""",
        [as_list(ids)],
    ).fetchone()
    bounds = itertools.pairwise(itertools.accumulate(orjson.loads(sizes), initial=0))
    return {id: text[start:end] for id, (start, end) in zip(orjson.loads(found), bounds, strict=True)}


def _record(row: _Row, pieces: dict[int, bytes] | None) -> Stored:
    def body(text: bytes | None, ids: bytes | None, size: int | None) -> bytes | SharedBody | None:
        if pieces is None:
            return None if size is None else SharedBody((), size)
        parts = [pieces[id] for id in _ids(ids)]
        if sum(map(len, parts)) + len(text or b"") != (size or 0):
            raise ValueError
        return SharedBody(parts, size or 0) if parts else text

    try:
        stored = Stored(orjson.loads(row.fields), b"", None, row.error, row.annotations, row.config)
        stored.note_preview(row.preview.decode())
        request = body(row.request, row.request_pieces, row.request_bytes) or b""
        stored.set_bodies(request, body(row.response, row.response_pieces, row.response_bytes), pieces is not None)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unavailable(Cause.UNREADABLE) from None
    return stored
