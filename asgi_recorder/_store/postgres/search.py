"""Finds a phrase. The server passes over the bodies that lack its plain words, and the rest are read here."""

from collections.abc import Collection, Iterator
from functools import partial

from asgi_recorder._record.pieces import LEAST_CUT_BODY, LEAST_PIECE
from asgi_recorder._record.search import Search
from asgi_recorder._store.postgres.reading import read_pieces, read_records
from asgi_recorder._store.postgres.server import Connection
from asgi_recorder._store.postgres.text import IN_NUMBERS, as_array, loads

_RECORDS_AT_ONCE = 500
_TESTED_AT_ONCE = 256 * 1024
"""A regular expression keeps the GIL until it has gone through all its text."""
_BODIES = ("request", "response", "error")
# One row is much quicker to take than many. U+0001 parts the texts, since only a body with escapes has one.
_PLAIN_BODIES = f"""
SELECT array_agg(seq), textsend(string_agg(concat(request, chr(1), response, chr(1), error), chr(1))),
    textsend((json_agg(json_build_array(seq, request_pieces, response_pieces))
        FILTER (WHERE request_pieces IS NOT NULL OR response_pieces IS NOT NULL))::text)
FROM asgi_recorder.contents
WHERE seq {IN_NUMBERS} AND NOT has_escapes AND coalesce(octet_length(error), 0) <= {LEAST_CUT_BODY}"""


def may_have(search: Search) -> tuple[str, tuple[str, ...]]:
    """A condition on `contents`, and its parameters."""
    words = sorted(search.words, key=len, reverse=True)
    tests = [" AND ".join([f"strpos(lower({body}), %s) > 0"] * len(words)) or "true" for body in _BODIES]
    sql = " OR ".join(["has_escapes", "request_pieces IS NOT NULL", "response_pieces IS NOT NULL", *tests])
    return sql, tuple(words * len(tests))


def with_phrase(db: Connection, seqs: list[int], search: Search) -> list[int]:
    """In a transaction that sees one moment, so that each record has its pieces."""
    parts = (seqs[start : start + _RECORDS_AT_ONCE] for start in range(0, len(seqs), _RECORDS_AT_ONCE))
    return [seq for part in parts for seq in _with_phrase(db, part, search)]


def _with_phrase(db: Connection, seqs: list[int], search: Search) -> Iterator[int]:
    ((plain, text, in_pieces),) = db.rows(_PLAIN_BODIES, as_array(seqs))
    plain, text, found = plain or [], text or b"", set[int]()
    parts = (text[start : start + _TESTED_AT_ONCE + LEAST_PIECE] for start in range(0, len(text), _TESTED_AT_ONCE))
    if any(map(search.may_be_in, parts)):
        bodies = enumerate(text.split(b"\x01"))
        found.update(plain[at // len(_BODIES)] for at, body in bodies if body and search.is_in(body))
    found.update(seq for seq, *lists in loads(in_pieces) if seq not in found and _is_in_pieces(db, search, *lists))
    yield from found
    others = sorted(set(seqs).difference(plain))
    while others:
        records = read_records(db, others, with_bodies=True)
        yield from (seq for seq, stored in records.items() if stored and stored.contains(search))
        del others[: len(records)]


def _is_in_pieces(db: Connection, search: Search, *bodies: Collection[int] | None) -> bool:
    return any(search.is_in_pieces(list(ids), partial(read_pieces, db)) for ids in bodies if ids)
