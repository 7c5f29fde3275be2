"""Finds the records that match a filter, in a range of places at a time, so that no read holds the file for long."""

import math
from collections.abc import Collection
from sqlite3 import Connection
from typing import Any

import orjson

from asgi_recorder._record.filters import Filter, Place, is_annotation
from asgi_recorder._record.search import Search
from asgi_recorder._store.backend import Row, State
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.search import with_phrase

_COLUMNS = {name: name for name in ("id", "model", "api", "state", "run_id")} | {"cause": "cause_id"}
"""By the name of the filter."""
_ANNOTATIONS_AT_ONCE = 200
_INDEXED = ("cause", "run_id", "model")

Condition = tuple[str, list[Any]]
"""SQL and its parameters."""


def text_field(name: str) -> str:
    """The SQL of `value_of`, for a field that has no column."""
    path = "'$.cause.url'" if name == "route" else f"'$.{name}'"
    value = f"CASE json_type(fields, {path}) WHEN 'text' THEN json_extract(fields, {path}) END"
    return f"(SELECT {value} FROM contents WHERE contents.seq = records.seq)"


def _value(name: str) -> str:
    return f"+{_COLUMNS[name]}" if name in _COLUMNS else text_field(name)


def _one_of(expression: str, values: Collection[str]) -> Condition:
    """SQLite's JSON functions may end a string at its first NUL, so such a value is a parameter of its own."""
    with_nul = [value for value in values if "\0" in value]
    listed = as_list(value for value in values if "\0" not in value)
    more = f" UNION ALL VALUES {', '.join(['(?)'] * len(with_nul))}" if with_nul else ""
    return f"{expression} IN (SELECT value FROM json_each(?){more})", [listed, *with_nul]


class Scan:
    """Sees no record that came after `state`. A range includes its low end, and not its high one."""

    def __init__(self, filter: Filter, state: State) -> None:
        self._filter = filter
        self._searches = [Search(phrase.text) for phrase in filter.texts]
        self._indexed: list[Condition] = []
        # A `+` keeps SQLite from an index that does not give the order of time.
        self._others: list[Condition] = [("+seq BETWEEN ? AND ?", [state.first_seq, state.last_seq])]
        if filter.conversations:
            self._indexed.append((f"id {IN_LIST}", [as_list(filter.members)]))
        if "id" in filter.exact:
            self._indexed.append(_one_of("id", filter.exact["id"]))
        for name in _INDEXED:
            if not self._indexed and len(filter.exact.get(name, ())) == 1:
                self._indexed.append((f"{_COLUMNS[name]} = ?", [*filter.exact[name]]))
        for name in ("cause", "run_id"):
            if not self._indexed and name in filter.exact:
                self._indexed.append(_one_of(_COLUMNS[name], filter.exact[name]))
        for name, values in filter.exact.items():
            self._others.append(_one_of(_value(name), values))
        self._others += [(f"{_value(name)} IS NULL", []) for name in filter.without if not is_annotation(name)]
        if filter.statuses:
            self._others.append((f"status_code {IN_LIST}", [as_list(filter.statuses)]))

    def low_end(self, db: Connection, low: Place, high: Place, count: int) -> Place:
        """Of the range below `high` that has at most this many records to look at."""
        where, parameters = self._where(low, high, self._indexed)
        order = "ORDER BY started_at DESC, seq DESC LIMIT 1 OFFSET ?"
        found = db.execute(f"SELECT started_at, seq FROM records WHERE {where} {order}", [*parameters, count - 1])
        return found.fetchone() or low

    def numbers(self, db: Connection, low: Place, high: Place) -> range:
        """Those of all records that match are among them."""
        where, parameters = self._where(low, high, self._indexed)
        least, most = db.execute(f"SELECT min(seq), max(seq) FROM records WHERE {where}", parameters).fetchone()
        return range(least, most + 1) if least else range(0)

    def matching(self, db: Connection, low: Place, high: Place, among: range | None = None) -> Condition:
        """What follows `FROM records`. It finds them by their times, or else `among` these numbers."""
        numbers = [("seq BETWEEN ? AND ?", [among[0], among[-1]])] if among else []
        where, parameters = self._where(low, high, [*numbers, *self._indexed, *self._others])
        where = f"{'NOT INDEXED' if among else ''} WHERE {where}"
        if not (self._filter.has_annotations or self._searches):
            return where, parameters
        found = db.execute(f"SELECT json_group_array(seq) FROM records {where}", parameters)
        seqs: list[int] = orjson.loads(found.fetchone()[0])
        if self._filter.has_annotations:
            seqs = self._with_annotations(db, seqs)
        for search in self._searches:
            seqs = with_phrase(db, seqs, search)
        return f"WHERE seq {IN_LIST}", [as_list(seqs)]

    def rows(self, db: Connection, low: Place, high: Place) -> list[Row]:
        """In no order."""
        where, parameters = self.matching(db, low, high)
        found = db.execute(
            f"""SELECT json_group_array(
                json_array(json_extract(fields, '$.started_at', '$.id', '$.model'), seq, CAST(config AS TEXT)))
            FROM contents WHERE seq IN (SELECT seq FROM records {where})""",
            parameters,
        )
        # From the fields, since SQLite would round a column's number on its way into JSON.
        return [
            Row(started_at or 0, seq, id, model, config and config.encode())
            for (started_at, id, model), seq, config in orjson.loads(found.fetchone()[0])
        ]

    def _where(self, low: Place, high: Place, conditions: list[Condition]) -> Condition:
        low, high = max(low, (self._filter.since, 0)), min(high, (self._filter.until, math.inf))
        bounds = "started_at BETWEEN ? AND ? AND (started_at > ? OR +seq >= ?) AND (started_at < ? OR +seq < ?)"
        conditions = [(bounds, [low[0], high[0], *low, *high]), *conditions]
        return " AND ".join(sql for sql, _ in conditions), [value for _, values in conditions for value in values]

    def _with_annotations(self, db: Connection, seqs: list[int]) -> list[int]:
        matching = []
        for start in range(0, len(seqs), _ANNOTATIONS_AT_ONCE):
            found = db.execute(
                f"""SELECT json_group_object(seq, CAST(annotations AS TEXT)) FROM contents
                WHERE seq {IN_LIST} AND (annotations != '{{}}' OR {int(not self._filter.annotations)})""",
                [as_list(seqs[start : start + _ANNOTATIONS_AT_ONCE])],
            )
            by_seq = orjson.loads(found.fetchone()[0])
            matching += [int(seq) for seq, text in by_seq.items() if self._filter.matches_annotations(text.encode())]
        return matching
