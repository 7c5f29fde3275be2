"""Reads the store's state, and records by their keys. Every call blocks, and each statement is a transaction."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import orjson

from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.pieces import SharedBody
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import Unread, from_lines
from asgi_recorder._store.backend import State, Unavailable, ranges_around
from asgi_recorder._store.media import read_list
from asgi_recorder._store.postgres import in_flight, schema
from asgi_recorder._store.postgres.problems import Cause
from asgi_recorder._store.postgres.server import Connection
from asgi_recorder._store.postgres.text import as_array, loads, original, original_bytes
from asgi_recorder._wire.stubs import Kept

PAGE_RECORDS = 250

_PAGE_TEXT_BYTES = 2**20
_PIECE_BYTES = 4096
"""About what each takes in memory."""
_MAX_GAPS = 10_000
_SMALL_COLUMNS = ("fields", "config", "preview", "annotations", "error")
_STATE = f"""
SELECT epoch, first_seq, last_seq, records, bytes, evicted, deletions, dropped,
    (SELECT count(*) FROM asgi_recorder.records WHERE seq >= oldest AND seq < first_seq),
    (SELECT max(version) FROM asgi_recorder.migrations),
    (SELECT id FROM asgi_recorder.records WHERE seq = %s), (SELECT id FROM asgi_recorder.records WHERE seq = last_seq),
    textsend(({in_flight.VERSIONS})::text)
FROM asgi_recorder.store, LATERAL (
    SELECT (SELECT min(seq) FROM asgi_recorder.records) AS oldest, coalesce((
        SELECT seq FROM asgi_recorder.records WHERE (stored_at > date_part('epoch', now()) - %s) IS NOT FALSE
        ORDER BY seq LIMIT 1
    ), last_seq + 1) AS first_seq OFFSET 0
) AS kept"""


class Look(NamedTuple):
    state: State
    earlier_id: str | None
    """Of the record that has the number which was the last one at the look before."""
    last_id: str | None
    in_flight: dict[str, int]
    """The version of each call that another process has in flight, by its id."""


class _Row(NamedTuple):
    request_bytes: int
    response_bytes: int | None
    has_escapes: bool
    fields: bytes
    config: bytes | None
    preview: bytes
    annotations: bytes
    error: bytes | None
    request: bytes | None = None
    response: bytes | None = None
    request_pieces: list[int] | None = None
    response_pieces: list[int] | None = None


def look(db: Connection, earlier_seq: int, writer: str, max_age: float | None) -> Look:
    ((*figures, expired, version, earlier_id, last_id, calls),) = db.rows(_STATE, earlier_seq, writer, max_age)
    schema.check(version)
    state, versions = State(*figures), dict(loads(calls))
    state = state._replace(records=state.records - expired, evicted=state.evicted + expired)
    return Look(state, earlier_id, last_id, versions)


def read_numbers(db: Connection, after: int, limit: int | None) -> list[int]:
    numbers = "SELECT seq FROM asgi_recorder.records WHERE seq > %s ORDER BY seq LIMIT %s"
    return list(db.value(f"SELECT ARRAY({numbers})", after, limit))


def read_ranges(db: Connection, state: State) -> list[tuple[int, int]]:
    gaps = db.rows(
        f"""SELECT older, seq FROM (
            SELECT seq, lead(seq) OVER (ORDER BY seq DESC) AS older FROM asgi_recorder.records
            WHERE seq BETWEEN %s AND %s
        ) AS pairs WHERE seq > older + 1 LIMIT {min(state.holes, _MAX_GAPS)}""",
        state.first_seq,
        state.last_seq,
    )
    newest = db.value("SELECT max(seq) FROM asgi_recorder.records WHERE seq <= %s", state.last_seq)
    return ranges_around(gaps, state.first_seq, newest)


def find_places(db: Connection, ids: Collection[str]) -> dict[str, Place]:
    found = db.rows("SELECT id, started_at, seq FROM asgi_recorder.records WHERE id = ANY(%s)", as_array(ids))
    return {original(id): (started_at, seq) for id, started_at, seq in found}


def read_records(db: Connection, seqs: Sequence[int], with_bodies: bool) -> dict[int, Stored | None]:
    """As many of the first as make a megabyte, with `None` for those that have gone. They share their pieces."""
    seqs = seqs[:PAGE_RECORDS]
    texts = [*_SMALL_COLUMNS, *(("request", "response") if with_bodies else ())]
    lists = ["request_pieces", "response_pieces"] if with_bodies else []
    sizes = [*(f"octet_length({name})" for name in texts), *(f"8 * cardinality({name})" for name in lists)]
    size = " + ".join(f"coalesce({one}, 0)" for one in sizes)
    found = db.rows(
        f"""SELECT seq, size_so_far, request_bytes, response_bytes, has_escapes,
            {", ".join([*(f"textsend({name})" for name in texts), *lists])}
        FROM (
            SELECT own.*, sum(size) OVER (ORDER BY place) AS size_so_far
            FROM unnest(%s::bigint[]) WITH ORDINALITY AS wanted (number, place),
                LATERAL (SELECT *, {size} AS size FROM asgi_recorder.contents WHERE seq = number OFFSET 0) AS own
        ) AS summed WHERE size_so_far - size <= {_PAGE_TEXT_BYTES}""",
        as_array(seqs),
    )
    rows, piece_ids = dict[int, _Row](), set[int]()
    for seq, size_so_far, *values in found:
        rows[seq] = row = _Row(*values)
        piece_ids.update(row.request_pieces or (), row.response_pieces or ())
        if size_so_far + _PIECE_BYTES * len(piece_ids) > _PAGE_TEXT_BYTES:
            seqs = seqs[: seqs.index(seq) + 1]
            break
    pieces = read_pieces(db, piece_ids) if with_bodies else None
    return {seq: _record(rows[seq], pieces) if seq in rows else None for seq in seqs}


def read_pieces(db: Connection, ids: Collection[int]) -> dict[int, bytes]:
    return dict(db.rows("SELECT id, data FROM asgi_recorder.pieces WHERE id = ANY(%s)", as_array(ids))) if ids else {}


def read_media(db: Connection, seq: int, wanted: Collection[int]) -> list[Kept]:
    def read_contents(digests: list[str]) -> dict[str, bytes]:
        source = "asgi_recorder.piece_uses JOIN asgi_recorder.pieces USING (id) WHERE digest = ANY(%s)"
        return {digest.hex: data for digest, data in db.rows(f"SELECT digest, data FROM {source}", as_array(digests))}

    listed = db.value("SELECT (SELECT media FROM asgi_recorder.contents WHERE seq = %s)", seq)
    return read_list(listed, wanted, read_contents)


def select_requests(db: Connection, condition: str, parameters: Sequence[Any]) -> list[Stored]:
    columns = "0, NULL, false, textsend(fields), NULL, ''::bytea, textsend(annotations), textsend(error)"
    found = db.rows(f"SELECT {columns} FROM asgi_recorder.requests WHERE {condition}", *parameters)
    return [request for row in found if (request := _record(_Row(*row), {}))]


def read_unread(db: Connection, filter: Filter) -> Unread:
    """Those that may match."""
    where, parameters = "started_at BETWEEN %s AND %s", list[Any]((filter.since, filter.until))
    if "run_id" in filter.exact:
        where += " AND run_id = ANY(%s)"
        parameters.append(as_array(filter.exact["run_id"]))
    calls = f"ARRAY(SELECT textsend(lines) FROM asgi_recorder.unread WHERE {where})"
    ((found, counted_from),) = db.rows(f"SELECT {calls}, unread_from FROM asgi_recorder.store", *parameters)
    return Unread([from_lines(original_bytes(lines)) for lines in found], counted_from or -math.inf)


def _record(row: _Row, pieces: dict[int, bytes] | None) -> Stored | None:
    """`None` if it has gone, and a piece with it, since its row was read."""

    def body(text: bytes | None, ids: list[int] | None, size: int | None) -> bytes | SharedBody | None:
        if pieces is None:
            return None if size is None else SharedBody((), size)
        if not ids:
            return text and original_bytes(text)
        parts = list(map(pieces.__getitem__, ids))
        return original_bytes(b"".join(parts)) if row.has_escapes else SharedBody(parts, size or 0)

    if pieces is not None and not pieces.keys() >= {*(row.request_pieces or ()), *(row.response_pieces or ())}:
        return None
    try:
        error, config = row.error and original_bytes(row.error), row.config and original_bytes(row.config)
        stored = Stored(orjson.loads(row.fields), b"", None, error, original_bytes(row.annotations), config)
    except (ValueError, KeyError, TypeError):
        raise Unavailable(Cause.UNREADABLE) from None
    stored.note_preview(original(row.preview.decode()))
    request = body(row.request, row.request_pieces, row.request_bytes) or b""
    stored.set_bodies(request, body(row.response, row.response_pieces, row.response_bytes), pieces is not None)
    return stored
