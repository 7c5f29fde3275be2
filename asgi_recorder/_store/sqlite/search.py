"""Finds a phrase in the file. SQLite tells which texts cannot have it, for want of one of its words.

Only the rest are read here, and a piece that several bodies share is read once.
"""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection

import orjson

from asgi_recorder._record.pieces import Piece, SharedBody
from asgi_recorder._record.search import CachingPhrase, Phrase
from asgi_recorder._store.sqlite import word_order
from asgi_recorder._store.sqlite.file import transaction
from asgi_recorder._store.sqlite.pieces import LEAST_CUT_BODY
from asgi_recorder._store.sqlite.problems import Cause, Unavailable
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list, read_records

_BODIES = ("request", "response", "error")
_MAX_PATTERN_BYTES = 64
"""LIKE may take as long as the text times the pattern."""
_RECORDS_AT_ONCE = 200
_MAX_HELD_BYTES = 4 * 2**20
_QUICK_TEST_SPEED = 8
_MAX_PIECES_JOINED = 128
"""A regular expression keeps the GIL until it is done."""
_TOO_LONG = b"\1"
"""In place of a body that must be read with its record."""

_Cut = dict[int, list[list[int]]]
"""By a record's number, the ids of the pieces of each body that has some."""


class Search:
    def __init__(self, phrase: Phrase) -> None:
        self._phrase, self._is_first_clue_rare = phrase, True
        self._word_order = word_order.pattern_of(phrase)
        self._patterns: dict[str, str | None] = {"typed": None}
        if len(phrase.as_typed) <= _MAX_PATTERN_BYTES and b"\0" not in phrase.as_typed:
            escaped = phrase.as_typed.decode().replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_")
            self._patterns["typed"] = f"%{escaped}%"
        self._clues: list[list[str]] = []
        """For each, the names of the patterns of its spellings. Those have no character that LIKE gives a meaning."""
        for spellings in phrase.clues:
            self._clues.append(names := [f"clue{len(self._clues)}_{index}" for index in range(len(spellings))])
            for name, spelling in zip(names, spellings, strict=True):
                self._patterns[name] = f"%{spelling[:_MAX_PATTERN_BYTES].decode()}%"

    def among(self, db: Connection, seqs: list[int]) -> list[int]:
        seqs = self._with_first_clue(db, seqs)
        matching: list[int] = []
        for start in range(0, len(seqs), _RECORDS_AT_ONCE):
            with transaction(db):  # the id of a deleted piece may be used again
                matching += self._among(db, seqs[start : start + _RECORDS_AT_ONCE])
        return matching

    def _with_first_clue(self, db: Connection, seqs: list[int]) -> list[int]:
        """A cheaper pass, which leaves few where the phrase is rare. It is given up once it has left most."""
        if not self._clues or not self._is_first_clue_rare:
            return seqs
        tests = " OR ".join(f"{_like_any(body, self._clues[0])} OR typeof({body}) = 'blob'" for body in _BODIES)
        found = db.execute(
            f"""SELECT json_group_array(seq) FROM json_each(:seqs) CROSS JOIN contents ON seq = value
            WHERE {tests} OR typeof(request) = 'null' OR typeof(response_pieces) = 'text'""",
            self._patterns | {"seqs": as_list(seqs)},
        )
        left: list[int] = orjson.loads(found.fetchone()[0])
        self._is_first_clue_rare = len(left) <= max(len(seqs) // 2, _RECORDS_AT_ONCE)
        return left

    def _among(self, db: Connection, seqs: list[int]) -> Iterator[int]:
        # UTF-8 never has this byte. To part texts with it is several times quicker than to put them in JSON.
        lists = ", ".join(f"CAST(group_concat({self._to_read(body)}, x'ff') AS BLOB)" for body in _BODIES)
        pieces, *bodies = db.execute(
            f"""SELECT json_group_array(json_array(seq, request_pieces, response_pieces)), {lists}
            FROM json_each(:seqs) CROSS JOIN contents ON seq = value""",
            self._patterns | {"seqs": as_list(seqs)},
        ).fetchone()
        if not (rows := orjson.loads(pieces)):
            return
        columns = [(joined or b"").split(b"\xff") for joined in bodies]
        if any(len(column) != len(rows) for column in columns):
            raise Unavailable(Cause.UNREADABLE)
        too_long, cut = [], {}
        for (seq, request, response), texts in zip(rows, zip(*columns, strict=True), strict=True):
            if _TOO_LONG in texts:
                too_long.append(seq)
            elif any(self._is_in(text) for text in texts if text != b" "):
                yield seq
            elif request or response:
                cut[seq] = [orjson.loads(ids) for ids in (request, response) if ids]
        while too_long:
            records = read_records(db, too_long)
            yield from (seq for seq, stored in records.items() if stored and stored.contains(self._phrase))
            del too_long[: len(records)]
        if cut:
            yield from self._among_cut(db, cut)

    def _to_read(self, body: str) -> str:
        """SQL for the text, or a space if it cannot have the phrase. An old `group_concat` skips empty texts."""
        has_clue = _like_any(body, self._clues[0]) if self._clues else f"{body} IS NOT NULL"
        is_short = f"length({body}) <= {LEAST_CUT_BODY}" if body == "error" else "true"  # the others would be in pieces
        return f"""CASE WHEN typeof({body}) = 'blob' THEN char(1)
            WHEN {has_clue} THEN CASE WHEN {is_short} THEN ifnull(nullif({body}, ''), ' ') ELSE char(1) END
            ELSE ' ' END"""

    def _is_in(self, text: bytes) -> bool:
        lowered = text.lower()
        return bool(self._word_order.search(lowered)) and (self._phrase.as_typed in lowered or self._phrase.is_in(text))

    def _among_cut(self, db: Connection, cut: _Cut) -> Iterator[int]:
        with_phrase = self._pieces_where(db, cut, "text LIKE :typed ESCAPE '\\'")
        matching = {seq for seq, bodies in cut.items() if not all(map(with_phrase.isdisjoint, bodies))}
        yield from matching
        cut = {seq: bodies for seq, bodies in cut.items() if seq not in matching}
        for names in self._clues:
            # A clue can lie across two pieces only if the second starts within a word.
            with_clue = self._pieces_where(db, cut, f"{_like_any('text', names)} OR text GLOB '[0-9A-Za-z]*'")
            cut = {seq: [ids for ids in bodies if not with_clue.isdisjoint(ids)] for seq, bodies in cut.items()}

        held = _HeldPieces(self._phrase)
        for seq, bodies in cut.items():
            if held.size > _MAX_HELD_BYTES:
                held = _HeldPieces(self._phrase)
            if any(held.have_phrase(db, ids) for ids in bodies):
                yield seq

    def _pieces_where(self, db: Connection, cut: _Cut, condition: str) -> set[int]:
        ids = set[int]().union(*(ids for bodies in cut.values() for ids in bodies))
        found = db.execute(
            f"""SELECT json_group_array(id) FROM pieces
            WHERE id IN (SELECT value FROM json_each(:ids)) AND ({condition})""",
            self._patterns | {"ids": as_list(ids)},
        )
        return set(orjson.loads(found.fetchone()[0]))


class _HeldPieces:
    def __init__(self, phrase: Phrase) -> None:
        self._phrase, self._word_order = CachingPhrase(phrase.text), word_order.pattern_of(phrase)
        self._pieces: dict[int, Piece] = {}
        self.size = 0

    def have_phrase(self, db: Connection, ids: list[int]) -> bool:
        if missing := set(ids) - self._pieces.keys():
            found = db.execute(f"SELECT json_group_object(id, text) FROM pieces WHERE id {IN_LIST}", [as_list(missing)])
            for id, text in orjson.loads(found.fetchone()[0]).items():
                self._pieces[int(id)] = Piece(data := text.encode())
                self.size += len(data)
            if missing - self._pieces.keys():
                raise Unavailable(Cause.UNREADABLE)
        body = SharedBody(map(self._pieces.__getitem__, ids), 0)
        # The quick test reads all of a body, and the full one only what is new in it.
        is_mostly_new = len(ids) <= min(_QUICK_TEST_SPEED * len(missing), _MAX_PIECES_JOINED)
        if is_mostly_new and not self._word_order.search(bytes(body).lower()):
            return False
        return self._phrase.is_in_shared(body)


def _like_any(column: str, names: Iterable[str]) -> str:
    return "(" + " OR ".join(f"{column} LIKE :{name}" for name in names) + ")"
