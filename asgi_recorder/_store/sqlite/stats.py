"""Adds records up, a block of numbers at a time.

Exact percentiles need every value, and SQLite takes seconds to hand over those of a million records. So the table
`block_totals` keeps the groups of each full block. A block's row goes with any of its records, and is made again later.
"""

from collections.abc import Iterator
from dataclasses import replace
from sqlite3 import Connection

import orjson

from asgi_recorder._common import jsonlib
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.stats import MEASURES, SUMMED_TOKENS, Group
from asgi_recorder._store.backend import State
from asgi_recorder._store.sqlite.scan import Condition, Scan
from asgi_recorder._store.sqlite.schema import has_table

BLOCK_RECORDS = 4096
"""A power of two. Users' files depend on it, and on the form of a `Group`: a change needs a table of another name."""

_TABLE = """CREATE TABLE IF NOT EXISTS block_totals (  -- can be made again from `records`
    first_seq INTEGER PRIMARY KEY,
    earliest REAL NOT NULL,
    latest REAL NOT NULL,
    groups BLOB NOT NULL
)"""
_TRIGGER = """CREATE TRIGGER IF NOT EXISTS block_changed AFTER DELETE ON records BEGIN
    DELETE FROM block_totals WHERE first_seq = old.seq - old.seq % {};
END"""
_GROUPED_BY = ("model", "state")
_IS_UNCOUNTED = "unpriced AND output_tokens IS NULL AND (input_tokens IS NULL OR state IS NOT 'completed')"
# SQLite's sum of integers fails where it overflows, and a reply may claim any count.
_TOKENS = ", ".join(f"sum({name}_tokens + 0.0)" for name in SUMMED_TOKENS)


def blocks_of(seqs: range) -> Iterator[range]:
    """The first and the last may be parts of one."""
    starts = range(seqs.start - seqs.start % BLOCK_RECORDS, seqs.stop, BLOCK_RECORDS)
    return (range(max(start, seqs.start), min(start + BLOCK_RECORDS, seqs.stop)) for start in starts)


def groups_of(
    db: Connection, block: range, scan: Scan, filter: Filter, state: State, low: Place, high: Place
) -> list[Group]:
    others = {name: values for name, values in filter.exact.items() if name not in _GROUPED_BY}
    keeps_whole_groups = replace(filter, exact=others, since=Filter.since, until=Filter.until).keeps_all
    is_whole = len(block) == BLOCK_RECORDS and state.first_seq <= block.start and block[-1] <= state.last_seq
    if keeps_whole_groups and is_whole and has_table(db, "block_totals"):
        kept = "SELECT groups FROM block_totals WHERE first_seq = ? AND earliest > ? AND latest < ?"
        if found := db.execute(kept, [block.start, max(low[0], filter.since), min(high[0], filter.until)]).fetchone():
            groups = [Group(*values) for values in orjson.loads(found[0])]
            for name, wanted in filter.exact.items():
                groups = [one for one in groups if getattr(one, name) in wanted]
            return [one._replace(first=(*one.first,)) for one in groups]
    return _added_up(db, scan.matching(db, low, high, block))


def block_without_totals(db: Connection, after: int) -> range | None:
    """The first full one. Not the oldest, from which each eviction would take them."""
    has_totals = has_table(db, "block_totals")
    while True:
        seq, last_seq = db.execute(
            f"""SELECT (SELECT min(seq) FROM records WHERE seq > max(?, (SELECT min(seq) FROM records))
            | {BLOCK_RECORDS - 1}), last_seq FROM store""",
            [after],
        ).fetchone()
        if seq is None or (end := seq | BLOCK_RECORDS - 1) > last_seq:
            return None
        block = range(end + 1 - BLOCK_RECORDS, end + 1)
        if not (has_totals and db.execute("SELECT 1 FROM block_totals WHERE first_seq = ?", [block.start]).fetchone()):
            return block
        after = block[-1]


def keep_totals(db: Connection, block: range) -> None:
    db.execute(_TABLE)
    db.execute(_TRIGGER.format(BLOCK_RECORDS))
    where, ends = "WHERE seq BETWEEN ?1 AND ?2", [block.start, block[-1]]
    groups = [(*one._replace(measures=list(map(sorted, one.measures))),) for one in _added_up(db, (where, ends))]
    db.execute(
        f"""INSERT OR REPLACE INTO block_totals SELECT * FROM (
            SELECT ?1, min(started_at) AS earliest, max(started_at), ?3 FROM records {where}
        ) WHERE earliest IS NOT NULL AND ?2 <= (SELECT last_seq FROM store)""",
        [*ends, jsonlib.dumps(groups)],
    )


def _added_up(db: Connection, records: Condition) -> list[Group]:
    rate = "(SELECT rate FROM sample_rates WHERE seq = records.seq)" if has_table(db, "sample_rates") else "NULL"
    # `seq` is that of the row with the least `started_at`, as long as there is no other `min`.
    found = db.execute(
        f"""SELECT json_group_array(json_array(model, state, count, first, seq, json(sums), {", ".join(MEASURES)}))
        FROM (SELECT model, state, count(*) AS count, min(started_at) AS first, seq,
                json_array(json_group_array(DISTINCT ifnull({rate}, 1)), sum(cost), sum(unpriced),
                    sum({_IS_UNCOUNTED}), {_TOKENS}) AS sums,
                {", ".join(f"ifnull(group_concat({name}), '') AS {name}" for name in MEASURES)}
            FROM records {records[0]} GROUP BY +model, state)""",
        records[1],
    )
    groups = []
    for model, state, count, first, seq, sums, *measures in orjson.loads(found.fetchone()[0]):
        rates, cost, unpriced, uncounted, *totals = sums
        tokens = {name: None if one is None else int(one) for name, one in zip(SUMMED_TOKENS, totals, strict=True)}
        values = [orjson.loads(f"[{joined}]") for joined in measures]
        groups.append(Group(model, state, count, (first, seq), tokens, cost, unpriced, uncounted, values, min(rates)))
    return groups
