"""Finds the records that match a filter, in a range of places at a time, so that no read holds the file for long."""

import math
from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any

import orjson

from asgi_recorder._records.filters import Filter, Place
from asgi_recorder._records.search import Phrase
from asgi_recorder._store.base import Row
from asgi_recorder._store.sqlite.reading import IN_LIST, State, as_list, read_records

FIRST: Place = (-math.inf, 0)
WINDOW_RECORDS = 2000

_COLUMNS = ("id", "model", "api", "state", "run_id")
_INDEXED = ("run_id", "model")
_MAX_PATTERN_BYTES = 64
"""LIKE may take as long as the text times the pattern."""
_BODIES = ("request", "response", "error")

Condition = tuple[str, list[Any]]
"""SQL and its parameters."""


class Scan:
    """Sees no record that came after `state`. A range includes its low end, and not its high one."""

    def __init__(self, filter: Filter, state: State) -> None:
        self._filter, self._lowest = filter, (filter.since, 0)
        self.top = min(filter.before_place, (filter.until, math.inf))
        # A `+` keeps SQLite from an index that does not give the order of time.
        narrow: list[Condition] = [("+seq BETWEEN ? AND ?", [state.first_seq, state.last_seq])]
        wide: list[Condition] = []
        indexed = next((name for name in _INDEXED if len(filter.exact.get(name, ())) == 1), None)
        for name, values in filter.exact.items():
            if name == indexed and "id" not in filter.exact:
                narrow.append((f"{name} = ?", [*values]))
            elif name in _COLUMNS:
                narrow.append((f"{name if name == 'id' else '+' + name} {IN_LIST}", [as_list(values)]))
            else:
                wide.append((f"json_extract(fields, '$.{name}') {IN_LIST}", [as_list(values)]))
        if filter.conversations:
            narrow.append((f"id {IN_LIST}", [as_list(filter.members)]))
        if filter.statuses:
            narrow.append((f"status_code {IN_LIST}", [as_list(filter.statuses)]))
        self._narrow, self._wide = narrow, wide
        self.reads_contents = bool(wide or filter.annotations or filter.texts)

    def low_end(self, db: Connection, high: Place, count: int) -> Place:
        """Of the range below `high` that has at most this many records to look at."""
        where, parameters = self._where(FIRST, high, self._narrow)
        order = "ORDER BY started_at DESC, seq DESC LIMIT 1 OFFSET ?"
        found = db.execute(f"SELECT started_at, seq FROM records WHERE {where} {order}", [*parameters, count - 1])
        return found.fetchone() or FIRST

    def numbers(self, db: Connection, low: Place, high: Place) -> list[int]:
        where, parameters = self._where(low, high, self._narrow + self._wide)
        tables = "records CROSS JOIN contents USING (seq)" if self._wide else "records"
        found = db.execute(f"SELECT json_group_array(seq) FROM {tables} WHERE {where}", parameters)
        seqs: list[int] = orjson.loads(found.fetchone()[0])
        if self._filter.annotations:
            seqs = self._with_annotations(db, seqs)
        for phrase in self._filter.texts:
            seqs = _with_phrase(db, seqs, phrase)
        return seqs

    def rows(self, db: Connection, low: Place, high: Place) -> list[Row]:
        """In no order."""
        found = db.execute(
            f"""SELECT json_group_array(
                json_array(json_extract(fields, '$.started_at', '$.id', '$.model'), seq, config))
            FROM contents WHERE seq {IN_LIST}""",
            [as_list(self.numbers(db, low, high))],
        )
        # From the fields, since SQLite would round a column's number on its way into JSON.
        return [
            Row(started_at or 0, seq, id, model, config and config.encode())
            for (started_at, id, model), seq, config in orjson.loads(found.fetchone()[0])
        ]

    def _where(self, low: Place, high: Place, conditions: list[Condition]) -> Condition:
        low = max(low, self._lowest)
        bounds = "started_at BETWEEN ? AND ? AND (started_at > ? OR +seq >= ?) AND (started_at < ? OR +seq < ?)"
        conditions = [(bounds, [low[0], high[0], *low, *high]), *conditions]
        return " AND ".join(sql for sql, _ in conditions), [value for _, values in conditions for value in values]

    def _with_annotations(self, db: Connection, seqs: list[int]) -> list[int]:
        found = db.execute(
            f"SELECT seq, CAST(annotations AS BLOB) FROM contents WHERE seq {IN_LIST} AND annotations != '{{}}'",
            [as_list(seqs)],
        )
        return [seq for seq, annotations in found if self._filter.matches_annotations(annotations)]


def _with_phrase(db: Connection, seqs: list[int], phrase: Phrase) -> list[int]:
    """SQLite tells which records have the phrase as it was typed, and which cannot have it. The rest are read."""
    clues = [[_pattern(spelling[:_MAX_PATTERN_BYTES]) for spelling in clue] for clue in phrase.clues]
    is_short = len(phrase.as_typed) <= _MAX_PATTERN_BYTES and b"\0" not in phrase.as_typed
    as_typed = _pattern(phrase.as_typed) if is_short else None
    patterns = [pattern for clue in clues for pattern in clue]

    def has_clues(column: str) -> str:
        tests = [" OR ".join([f"{column} LIKE ? ESCAPE '\\'"] * len(clue)) for clue in clues]
        return " AND ".join([f"{column} IS NOT NULL", *(f"({test})" for test in tests)])

    may_have = " OR ".join(f"({has_clues(body)}) OR typeof({body}) = 'blob'" for body in _BODIES)
    has = " OR ".join(f"{body} LIKE ? ESCAPE '\\'" for body in _BODIES)
    found = db.execute(
        f"""SELECT json_group_array(json_array(seq, CASE WHEN {may_have} THEN ifnull({has}, 0) END,
            json(request_pieces), json(response_pieces)))
        FROM contents WHERE seq {IN_LIST}""",
        [*patterns * len(_BODIES), *[as_typed] * len(_BODIES), as_list(seqs)],
    )
    matching, unsure, cut = [], [], {}
    for seq, verdict, request, response in orjson.loads(found.fetchone()[0]):
        if verdict:
            matching.append(seq)
        elif verdict is not None:
            unsure.append(seq)
        elif request or response:
            cut[seq] = [*(request or ()), *(response or ())]

    if cut:
        with_phrase = _pieces_like(db, set().union(*cut.values()), [as_typed]) if as_typed else set()
        matching += [seq for seq, ids in cut.items() if not with_phrase.isdisjoint(ids)]
        cut = {seq: ids for seq, ids in cut.items() if with_phrase.isdisjoint(ids)}
        for clue in clues:
            with_clue = _pieces_like(db, set().union(*cut.values()), clue, or_cut_in_a_word=True)
            cut = {seq: ids for seq, ids in cut.items() if not with_clue.isdisjoint(ids)}
        unsure += cut

    while unsure:
        records = read_records(db, unsure)
        matching += [seq for seq, stored in records.items() if stored and stored.contains(phrase)]
        del unsure[: len(records)]
    return matching


def _pieces_like(db: Connection, ids: Iterable[int], patterns: list[str], or_cut_in_a_word: bool = False) -> set[int]:
    tests = ["text LIKE ? ESCAPE '\\'"] * len(patterns) + (["text GLOB '[0-9A-Za-z]*'"] if or_cut_in_a_word else [])
    found = db.execute(
        f"SELECT json_group_array(id) FROM pieces WHERE id {IN_LIST} AND ({' OR '.join(tests)})",
        [as_list(ids), *patterns],
    )
    return set(orjson.loads(found.fetchone()[0]))


def _pattern(text: bytes) -> str:
    return "%" + text.decode().replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_") + "%"
