"""Finds the records that match a filter, in a range of places at a time, so that no statement runs for long."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._record.columns import is_as_in_a_column
from asgi_recorder._record.filters import ANNOTATION, Filter, Place, is_annotation
from asgi_recorder._record.record import Stored
from asgi_recorder._record.search import Search
from asgi_recorder._store.backend import Row, State
from asgi_recorder._store.postgres.reading import select_requests
from asgi_recorder._store.postgres.rows import TEXT_COLUMNS
from asgi_recorder._store.postgres.search import may_have, with_phrase
from asgi_recorder._store.postgres.server import Connection
from asgi_recorder._store.postgres.text import IN_NUMBERS, as_array, as_json, as_text, original, original_bytes

_KEYS = ("id", "cause", "run_id")
"""Few records have any one value of these."""
_ANNOTATIONS_AT_ONCE = _PAGE_REQUESTS = _FEW_RECORDS = 200


class Condition(NamedTuple):
    sql: str
    parameters: tuple[Any, ...] = ()


def all_of(conditions: Iterable[Condition]) -> Condition:
    conditions = list(conditions)
    sql = " AND ".join(f"({one.sql})" for one in conditions) or "true"
    return Condition(sql, tuple(value for one in conditions for value in one.parameters))


class Scan:
    """Sees no record that came after `state`. A range includes its low end, and not its high one."""

    def __init__(self, filter: Filter, state: State) -> None:
        self._filter = filter
        self._searches = [Search(phrase.text) for phrase in filter.texts]
        self._words_are_rare = any(search.words for search in self._searches)
        """Where most bodies have them, it is quicker to read all than to have the server look first."""
        self._checks_annotations = not all(map(_are_plain, filter.annotations.values()))
        exact = [*filter.exact.items(), *([("id", filter.members)] if filter.conversations else [])]
        keys = [(name, values) for name, values in exact if name in _KEYS]
        indexed = keys or [(name, values) for name, values in exact if name == "model" and len(values) == 1]
        self._indexed = [_is_among(TEXT_COLUMNS[name], values) for name, values in indexed]
        # A sum keeps the planner from an index that it would take for its order alone.
        is_in_index_order = all(name != "id" and len(values) == 1 for name, values in keys)
        self._order = f"ORDER BY started_at {'' if is_in_index_order else '+ 0'} DESC, seq DESC"
        self._of_state = Condition("(seq BETWEEN %s AND %s) IS TRUE", (state.first_seq, state.last_seq))
        self._others = [
            _is_among(TEXT_COLUMNS[name], values) for name, values in exact if (name, values) not in indexed
        ]
        self._others += [Condition(f"{TEXT_COLUMNS[name]} IS NULL") for name in filter.without if name in TEXT_COLUMNS]
        self._others += _of_annotations(filter)
        if filter.statuses:
            self._others.append(Condition("status_code = ANY(%s)", (as_array(filter.statuses),)))
        self.reads_text = bool(self._searches or self._checks_annotations)
        """Whether some of the filter is applied here, and not by the server."""
        self.is_by_index = not (self._others or self.reads_text)

    def low_end(self, db: Connection, low: Place, high: Place, count: int) -> Place:
        """Of the range below `high` that has at most this many records to look at."""
        where = all_of([*self._between(low, high), *self._indexed])
        query = f"SELECT started_at, seq FROM asgi_recorder.records WHERE {where.sql} {self._order} LIMIT 1 OFFSET %s"
        found = db.rows(query, *where.parameters, count - 1)
        return (found[0][0], found[0][1]) if found else low

    def matching(self, db: Connection, low: Place, high: Place) -> Condition:
        where = all_of([*self._between(low, high), self._of_state, *self._indexed, *self._others])
        if not self.reads_text:
            return where
        query = f"SELECT ARRAY(SELECT seq FROM asgi_recorder.records WHERE {where.sql} ORDER BY seq + 0)"
        seqs: list[int] = db.value(query, *where.parameters)
        if seqs and self._words_are_rare:
            seqs = self._with_words(db, seqs)
        if self._checks_annotations:
            seqs = self._with_annotations(db, seqs)
        for search in self._searches:
            seqs = with_phrase(db, seqs, search)
        return Condition(f"seq {IN_NUMBERS}", (as_array(seqs),))

    def rows(self, db: Connection, low: Place, high: Place, most: int | None) -> list[Row]:
        """The newest, oldest first."""
        where = self.matching(db, low, high)
        order = "ORDER BY started_at + 0 DESC, seq DESC" if self.reads_text else self._order
        found = db.rows(
            f"""SELECT started_at, seq, id, model,
                (SELECT textsend(config) FROM asgi_recorder.contents WHERE contents.seq = newest.seq)
            FROM (SELECT started_at, seq, id, model FROM asgi_recorder.records WHERE {where.sql} {order} LIMIT %s)
            AS newest""",
            *where.parameters,
            most,
        )
        return [
            Row(started_at, seq, original(id), original(model), config and original_bytes(config))
            for started_at, seq, id, model, config in sorted(found)
        ]

    def _between(self, low: Place, high: Place) -> list[Condition]:
        low, high = max(low, (self._filter.since, 0)), min(high, (self._filter.until, math.inf))
        bounds = []
        if low[0] > -math.inf:
            bounds.append(Condition("(started_at, seq) >= (%s::float8, %s::bigint)", (low[0], min(low[1], 2**62))))
        if high[0] < math.inf:
            bounds.append(Condition("(started_at, seq) < (%s::float8, %s::bigint)", (high[0], min(high[1], 2**62))))
        # Only the index of times has both columns, and only from these does the planner see how narrow the range is.
        return [*bounds, Condition("started_at BETWEEN %s::float8 AND %s::float8", (low[0], high[0]))]

    def _with_words(self, db: Connection, seqs: list[int]) -> list[int]:
        words = all_of(Condition(*may_have(search)) for search in self._searches)
        query = f"SELECT ARRAY(SELECT seq FROM asgi_recorder.contents WHERE seq {IN_NUMBERS} AND {words.sql})"
        found: list[int] = db.value(query, as_array(seqs), *words.parameters)
        self._words_are_rare = len(found) <= max(len(seqs) // 2, _FEW_RECORDS)
        return found

    def _with_annotations(self, db: Connection, seqs: list[int]) -> list[int]:
        query, matching = "SELECT seq, textsend(annotations) FROM asgi_recorder.contents WHERE seq = ANY(%s)", []
        for start in range(0, len(seqs), _ANNOTATIONS_AT_ONCE):
            found = db.rows(query, as_array(seqs[start : start + _ANNOTATIONS_AT_ONCE]))
            matching += [seq for seq, text in found if self._filter.matches_annotations(original_bytes(text))]
        return matching


def page_of_requests(db: Connection, filter: Filter, below: Stored | None) -> list[Stored]:
    """The newest that may match, and that come before this one."""
    conditions = [Condition("started_at BETWEEN %s AND %s", (filter.since, filter.until)), *_of_annotations(filter)]
    conditions += [_is_among(name, filter.exact[name]) for name in ("state", "correlation_id") if name in filter.exact]
    if below:
        conditions.append(Condition("(started_at, id) < (%s::float8, %s)", (below.started_at, as_text(below.id))))
    where, order = all_of(conditions), f"ORDER BY started_at DESC, id DESC LIMIT {_PAGE_REQUESTS}"
    return select_requests(db, f"{where.sql} {order}", where.parameters)


def _is_among(column: str, values: set[str]) -> Condition:
    if len(values) == 1:  # only then does an index of it and the time give their order
        return Condition(f"{column} = %s", tuple(map(as_text, values)))
    return Condition(f"{column} = ANY(%s)", (as_array(values),))


def _of_annotations(filter: Filter) -> list[Condition]:
    """They hold for all that match, and for no other if each annotation's values are plain."""
    absent = [as_text(name.removeprefix(ANNOTATION)) for name in filter.without if is_annotation(name)]
    conditions = [Condition("notes -> %s::text IS NULL", (key,)) for key in absent]
    for key, values in filter.annotations.items():
        if _are_plain(values):
            # A filter's `7` is either the string or the number.
            texts = {*map(as_text, values), *(jsonlib.dumps(value).decode() for value in values)}
            notes = tuple(as_json({as_text(key): text}) for text in texts)
            conditions.append(Condition(" OR ".join(["notes @> %s::jsonb"] * len(notes)) or "false", notes))
    return conditions


def _are_plain(values: set[str]) -> bool:
    return all(map(is_as_in_a_column, values))
