"""Finds a phrase in the file. SQLite tells which texts have it as it was typed, and which cannot have it at all.

Only the rest are read here, and a piece that several bodies share is read once.
"""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection

import orjson

from asgi_recorder._records.pieces import Piece, SharedBody
from asgi_recorder._records.search import CachingPhrase, Phrase
from asgi_recorder._store.sqlite.file import transaction
from asgi_recorder._store.sqlite.pieces import LEAST_CUT_BODY
from asgi_recorder._store.sqlite.problems import DAMAGED, Unavailable
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list, read_records

_BODIES = ("request", "response", "error")
_MAX_PATTERN_BYTES = 64
"""LIKE may take as long as the text times the pattern."""
_RECORDS_AT_ONCE = 200
_MAX_HELD_BYTES = 4 * 2**20
_HAS_IT, _TOO_LONG = 1, 2

_Cut = dict[int, list[list[int]]]
"""By a record's number, the ids of the pieces of each body that has some."""


class Search:
    def __init__(self, phrase: Phrase) -> None:
        self._phrase, self._is_first_clue_rare = phrase, True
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
        found = db.execute(
            f"""SELECT json_group_array(json_array(
                seq, request_pieces, response_pieces, {", ".join(map(self._verdict_on, _BODIES))}))
            FROM contents WHERE seq IN (SELECT value FROM json_each(:seqs))""",
            self._patterns | {"seqs": as_list(seqs)},
        )
        too_long, cut = [], {}
        for seq, request, response, *verdicts in orjson.loads(found.fetchone()[0]):
            if _HAS_IT in verdicts or any(self._phrase.is_in(text.encode()) for text in verdicts if type(text) is str):
                yield seq
            elif _TOO_LONG in verdicts:
                too_long.append(seq)
            elif request or response:
                cut[seq] = [orjson.loads(ids) for ids in (request, response) if ids]
        while too_long:
            records = read_records(db, too_long)
            yield from (seq for seq, stored in records.items() if stored and stored.contains(self._phrase))
            del too_long[: len(records)]
        if cut:
            yield from self._among_cut(db, cut)

    def _verdict_on(self, body: str) -> str:
        """SQL for one of the two verdicts, or else the text if it must be read, or else NULL."""
        has_clues = " AND ".join([f"{body} IS NOT NULL", *(_like_any(body, names) for names in self._clues)])
        return f"""CASE WHEN typeof({body}) = 'blob' THEN {_TOO_LONG} WHEN {has_clues} THEN CASE
            WHEN {body} LIKE :typed ESCAPE '\\' THEN {_HAS_IT}
            WHEN length({body}) > {LEAST_CUT_BODY} THEN {_TOO_LONG} ELSE {body} END END"""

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
        self._phrase = CachingPhrase(phrase.text)
        self._pieces: dict[int, Piece] = {}
        self.size = 0

    def have_phrase(self, db: Connection, ids: list[int]) -> bool:
        if missing := set(ids) - self._pieces.keys():
            found = db.execute(f"SELECT json_group_object(id, text) FROM pieces WHERE id {IN_LIST}", [as_list(missing)])
            for id, text in orjson.loads(found.fetchone()[0]).items():
                self._pieces[int(id)] = Piece(data := text.encode())
                self.size += len(data)
            if missing - self._pieces.keys():
                raise Unavailable(DAMAGED)
        return self._phrase.is_in_shared(SharedBody(map(self._pieces.__getitem__, ids), 0))


def _like_any(column: str, names: Iterable[str]) -> str:
    return "(" + " OR ".join(f"{column} LIKE :{name}" for name in names) + ")"
