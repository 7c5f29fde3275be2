"""Finds a phrase in the file by a plain scan. Short bodies are read many at a time, and shared pieces once."""

from collections.abc import Collection, Iterator
from functools import partial
from sqlite3 import Connection

import orjson

from asgi_recorder._record.pieces import LEAST_CUT_BODY
from asgi_recorder._record.search import Search
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.sqlite.file import transaction
from asgi_recorder._store.sqlite.problems import Cause
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list, read_records

_RECORDS_AT_ONCE = 100
"""A regular expression keeps the GIL until it has gone through all their text."""
_IS_PLAIN = f"""'blob' NOT IN (typeof(request), typeof(response), typeof(error))
    AND ifnull(length(error), 0) <= {LEAST_CUT_BODY}"""
"""Whether all that a row has of its bodies is short text."""
# UTF-8 never has this byte. To part texts with it is several times quicker than to put them in JSON.
_TEXTS = ", ".join(
    f"CAST(group_concat(ifnull(nullif({body}, ''), char(1)), x'ff') AS BLOB)"  # an old `group_concat` skips empty texts
    for body in ("request", "response", "error")
)


def with_phrase(db: Connection, seqs: list[int], search: Search) -> list[int]:
    matching: list[int] = []
    for start in range(0, len(seqs), _RECORDS_AT_ONCE):
        with transaction(db):
            matching += _with_phrase(db, seqs[start : start + _RECORDS_AT_ONCE], search)
    return matching


def _with_phrase(db: Connection, seqs: list[int], search: Search) -> Iterator[int]:
    listed, *bodies = db.execute(
        f"""SELECT json_group_array(json_array(seq, request_pieces, response_pieces)), {_TEXTS}
        FROM json_each(?) CROSS JOIN contents ON seq = value WHERE {_IS_PLAIN}""",
        [as_list(seqs)],
    ).fetchone()
    rows = orjson.loads(listed)
    columns = [joined.split(b"\xff") for joined in bodies if joined and search.may_be_in(joined)]
    if any(len(column) != len(rows) for column in columns):
        raise Unavailable(Cause.UNREADABLE)
    for (seq, request_pieces, response_pieces), *texts in zip(rows, *columns, strict=True):
        if (texts and any(search.is_in(text) for text in texts if text != b"\1")) or (
            (request_pieces or response_pieces) and _is_in_pieces(db, search, request_pieces, response_pieces)
        ):
            yield seq
    others = sorted(set(seqs).difference(row[0] for row in rows))
    while others:
        records = read_records(db, others)
        yield from (seq for seq, stored in records.items() if stored and stored.contains(search))
        del others[: len(records)]


def _is_in_pieces(db: Connection, search: Search, *bodies: str | None) -> bool:
    return any(search.is_in_pieces(orjson.loads(ids), partial(_read_pieces, db)) for ids in bodies if ids)


def _read_pieces(db: Connection, ids: Collection[int]) -> dict[int, bytes]:
    found = db.execute(f"SELECT json_group_object(id, text) FROM pieces WHERE id {IN_LIST}", [as_list(ids)])
    texts = {int(id): text.encode() for id, text in orjson.loads(found.fetchone()[0]).items()}
    if texts.keys() != set(ids):
        raise Unavailable(Cause.UNREADABLE)
    return texts
