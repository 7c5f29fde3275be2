"""The columns and the totals of each full block of records, kept so that a large total need not read each row.

SQLite takes seconds to hand over the figures of a million rows, and longer for their annotations. What is kept of a
block goes with any of its records, and is made again later. It has annotations, so it is overwritten as their rows are.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from sqlite3 import Connection
from typing import Any

import orjson

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._record.columns import FOR_TOTALS, PLACE, Columns, groups_of, is_as_in_a_column, microseconds, only
from asgi_recorder._record.filters import ANNOTATION, Filter, Place, is_annotation
from asgi_recorder._record.stats import Group
from asgi_recorder._store.backend import State
from asgi_recorder._store.sqlite.columns import annotation_columns, read_columns
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.schema import has_table, padding_for

BLOCK_RECORDS = 4096
"""A power of two. Users' files depend on it, and on the form of what is kept: a change needs another table."""

_CREATE = (
    """CREATE TABLE block_columns (  -- can be made again from `records` and `contents`
    first_seq INTEGER NOT NULL,
    name INTEGER NOT NULL,  -- its hash
    padding BLOB,
    data TEXT NOT NULL,
    UNIQUE (first_seq, name)
)""",
    """CREATE TRIGGER block_columns_changed AFTER DELETE ON records BEGIN
    DELETE FROM block_columns WHERE first_seq = old.seq - old.seq % {};
END""",
)
_OUTLINE, _TOTALS = "outline", "totals"
_TEXTS = ("model", "api", "state", "run_id", "direction", "upstream", "route")
_MAX_ANNOTATIONS = 16
_MAX_ANNOTATION_BYTES = 40 * BLOCK_RECORDS
"""An annotation that takes more is read from the rows."""


def block_of(seq: int) -> range:
    start = seq - seq % BLOCK_RECORDS
    return range(start, start + BLOCK_RECORDS)


def split(seqs: range) -> Iterator[range]:
    """Into one part for each block."""
    for start in range(block_of(seqs.start).start, seqs.stop, BLOCK_RECORDS):
        yield range(max(start, seqs.start), min(start + BLOCK_RECORDS, seqs.stop))


class Blocks:
    """For one question. Its methods give `None` where the rows have to be read."""

    def __init__(self, filter: Filter, state: State, low: Place, high: Place) -> None:
        self._filter, self._state = filter, state
        low, high = max(low, (filter.since, 0)), min(high, (filter.until, float("inf")))
        self._low, self._high = (microseconds(low[0]), low[1]), (microseconds(high[0]), high[1])
        self._wanted: dict[str, set[str | None]] = {name: {*values} for name, values in filter.exact.items()}
        for key, values in filter.annotations.items():
            self._wanted[ANNOTATION + key] = {*values, *(jsonlib.dumps(value).decode() for value in values)}
        self._wanted |= {name: {None} for name in filter.without}
        rest = replace(filter, exact={}, annotations={}, without=set(), since=Filter.since, until=Filter.until)
        self._is_usable = (
            rest.keeps_all
            and all(name in _TEXTS for name in filter.exact)
            and not filter.without & {*filter.exact, *(ANNOTATION + key for key in filter.annotations)}
            and all(is_as_in_a_column(value) for values in filter.annotations.values() for value in values)
        )

    def totals(self, db: Connection, block: range) -> list[Group] | None:
        """By model."""
        found = self._read(db, block, [_TOTALS]) if self._wanted.keys() <= {"model", "state"} else None
        if not (found and self._covers(found[_OUTLINE])):
            return None
        groups = (Group(*values) for values in found[_TOTALS])
        models, states = self._wanted.get("model"), self._wanted.get("state")
        kept = (one for one in groups if (not models or one.key in models) and (not states or one.state in states))
        return [one._replace(first=(*one.first,)) for one in kept]

    def columns(self, db: Connection, block: range, names: Collection[str]) -> Columns | None:
        needed = {*PLACE, *names, *self._wanted}
        if not (found := self._read(db, block, needed)):
            return None
        outline = found.pop(_OUTLINE)
        for name in needed - found.keys():
            if not (is_annotation(name) and outline["has_all_annotations"]):
                return None
            found[name] = [None] * len(found["seq"])
        columns = {name: _unpacked(data) for name, data in found.items()}
        if any(column is None for column in columns.values()):
            return None
        for name, values in self._wanted.items():
            columns = only(columns, list(map(values.__contains__, columns[name])))
        if self._covers(outline):
            return columns
        places = zip(columns["started_us"], columns["seq"], strict=True)
        return only(columns, [self._low <= place < self._high for place in places])

    def _covers(self, outline: dict[str, Any]) -> bool:
        return bool(self._low[0] < outline["earliest"] and outline["latest"] < self._high[0])

    def _read(self, db: Connection, block: range, names: Collection[str]) -> dict[str, Any] | None:
        is_whole = self._state.first_seq <= block.start and block[-1] <= self._state.last_seq
        if not (self._is_usable and is_whole and has_table(db, "block_columns")):
            return None
        by_hash = {hash_json(name): name for name in (_OUTLINE, *names)}
        hashes, text = db.execute(
            f"""SELECT json_group_array(name), CAST(group_concat(data, char(10)) AS BLOB) FROM block_columns
            WHERE first_seq = ? AND name {IN_LIST}""",
            [block.start, as_list(by_hash)],
        ).fetchone()
        lines = text.split(b"\n") if text else []
        return {by_hash[name]: orjson.loads(line) for name, line in zip(orjson.loads(hashes), lines, strict=True)}


def first_not_kept(db: Connection, after: int) -> range | None:
    """The first full block. Not the oldest, from which each eviction would take what is kept."""
    has_any = has_table(db, "block_columns")
    while True:
        seq, last_seq = db.execute(
            f"""SELECT (SELECT min(seq) FROM records WHERE seq > max(?, (SELECT min(seq) FROM records))
            | {BLOCK_RECORDS - 1}), last_seq FROM store""",
            [after],
        ).fetchone()
        if seq is None or (end := seq | BLOCK_RECORDS - 1) > last_seq:
            return None
        block = range(end + 1 - BLOCK_RECORDS, end + 1)
        if not (has_any and db.execute("SELECT 1 FROM block_columns WHERE first_seq = ?", [block.start]).fetchone()):
            return block
        after = block[-1]


def keep(db: Connection, block: range) -> None:
    if not has_table(db, "block_columns"):
        for statement in _CREATE:
            db.execute(statement.format(BLOCK_RECORDS))
    condition = "WHERE seq BETWEEN ?1 AND ?2 AND ?2 <= (SELECT last_seq FROM store)", [block.start, block[-1]]
    columns = read_columns(db, condition, {*FOR_TOTALS, *_TEXTS})
    if not (starts := columns["started_us"]):
        return
    annotations = annotation_columns(db, columns["seq"], None, _MAX_ANNOTATIONS)
    outline = {
        "earliest": min(starts),
        "latest": max(starts),
        "has_all_annotations": len(annotations) < _MAX_ANNOTATIONS,
    }
    totals = [
        (*one._replace(measures=list(map(sorted, one.measures))),) for one in groups_of(columns, columns["model"])
    ]
    kept = {name: jsonlib.dumps(_packed(column)) for name, column in (columns | annotations).items()}
    kept |= {name: b"null" for name in annotations if len(kept[name]) > _MAX_ANNOTATION_BYTES}
    kept |= {_OUTLINE: jsonlib.dumps(outline), _TOTALS: jsonlib.dumps(totals)}
    db.execute(
        f"INSERT OR REPLACE INTO block_columns VALUES {','.join(['(?, ?, ?, ?)'] * len(kept))}",
        [
            one
            for name, data in kept.items()
            for one in (block.start, hash_json(name), padding_for(len(data)), data.decode())
        ],
    )


def _packed(column: list[Any]) -> Any:
    """Where values repeat, each stands once, and the column has their places."""
    values = {value: place for place, value in enumerate(dict.fromkeys(column))}
    if len(values) > len(column) // 2:
        return column
    return {"values": list(values), "places": list(map(values.__getitem__, column)) if len(values) > 1 else len(column)}


def _unpacked(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    values, places = data["values"], data["places"]
    return values * places if isinstance(places, int) else list(map(values.__getitem__, places))
