"""Finds a phrase. The server passes over the bodies that lack its plain words, and the rest are read here."""

from collections.abc import Collection, Iterator
from functools import partial

from asgi_recorder._record.pieces import LEAST_CUT_BODY
from asgi_recorder._record.search import Search
from asgi_recorder._store.postgres.reading import read_pieces, read_records
from asgi_recorder._store.postgres.server import Connection
from asgi_recorder._store.postgres.text import as_array

_RECORDS_AT_ONCE, _TESTED_AT_ONCE = 500, 50
_BODIES = ("request", "response", "error")
_PLAIN_ROWS = f"""
SELECT seq, request_pieces, response_pieces, {", ".join(f"textsend(coalesce({body}, ''))" for body in _BODIES)}
FROM asgi_recorder.contents
WHERE seq = ANY(%s) AND NOT has_escapes AND coalesce(octet_length(error), 0) <= {LEAST_CUT_BODY}"""


def may_have(search: Search) -> tuple[str, tuple[str, ...]]:
    """A condition on `contents`, and its parameters."""
    tests = [f"lower({body}) LIKE %s" for body in _BODIES]
    sql = " OR ".join(["has_escapes", "request_pieces IS NOT NULL", "response_pieces IS NOT NULL", *tests])
    return sql, ("%".join(["", *search.words, ""]),) * len(tests)


def with_phrase(db: Connection, seqs: list[int], search: Search) -> list[int]:
    """In a transaction that sees one moment, so that each record has its pieces."""
    parts = (seqs[start : start + _RECORDS_AT_ONCE] for start in range(0, len(seqs), _RECORDS_AT_ONCE))
    return [seq for part in parts for seq in _with_phrase(db, part, search)]


def _with_phrase(db: Connection, seqs: list[int], search: Search) -> Iterator[int]:
    rows = db.rows(_PLAIN_ROWS, as_array(seqs))
    for some in (rows[start : start + _TESTED_AT_ONCE] for start in range(0, len(rows), _TESTED_AT_ONCE)):
        is_possible = search.may_be_in(b"\n".join(text for _, _, _, *texts in some for text in texts))
        for seq, request_pieces, response_pieces, *texts in some:
            if (is_possible and any(map(search.is_in, filter(None, texts)))) or _is_in_pieces(
                db, search, request_pieces, response_pieces
            ):
                yield seq
    others = sorted(set(seqs).difference(seq for seq, *_ in rows))
    while others:
        records = read_records(db, others, with_bodies=True)
        yield from (seq for seq, stored in records.items() if stored and stored.contains(search))
        del others[: len(records)]


def _is_in_pieces(db: Connection, search: Search, *bodies: Collection[int] | None) -> bool:
    return any(search.is_in_pieces(list(ids), partial(read_pieces, db)) for ids in bodies if ids)
