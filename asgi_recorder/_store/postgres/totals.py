"""The columns and the totals of some records, from the short rows of `records`. The server adds them up."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

from asgi_recorder._record.columns import Columns
from asgi_recorder._record.filters import ANNOTATION, is_annotation
from asgi_recorder._record.grouping import PERIODS, QUARTER_SECONDS, Grouping
from asgi_recorder._record.stats import MEASURES, SUMMED_TOKENS, Group
from asgi_recorder._store.postgres.rows import FIGURE_COLUMNS, TEXT_COLUMNS
from asgi_recorder._store.postgres.scan import Condition
from asgi_recorder._store.postgres.server import Connection
from asgi_recorder._store.postgres.text import as_array, as_text, original

_SECONDS = "greatest(-1e12, least(1e12, started_at))"
_REPLY_ID = """substring(fields FROM '"reply_id":"([^"]*)"')"""
_EXPRESSIONS = TEXT_COLUMNS | FIGURE_COLUMNS | {"started_us": f"({_SECONDS} * 1e6::float8)::bigint"}
_EXPRESSIONS["reply_id"] = f"(SELECT {_REPLY_ID} FROM asgi_recorder.contents WHERE contents.seq = records.seq)"
_SUMS = ", ".join(
    [
        *("count(*)", "min(ARRAY[started_at, seq])", "sum(cost)", "min(sample_rate)"),
        *(f"count(*) FILTER (WHERE {name})" for name in ("unpriced", "uncounted")),
        *(f"sum({name}_tokens)" for name in SUMMED_TOKENS),
        *(f"array_agg({name}) FILTER (WHERE {name} IS NOT NULL)" for name in MEASURES),
    ]
)


def read_columns(db: Connection, where: Condition, names: Collection[str]) -> Columns:
    expressions = {name: _expression(name) for name in {"seq", *names}}
    lists = ", ".join(f"array_agg({one.sql})" for one in expressions.values())
    parameters = [value for one in (*expressions.values(), where) for value in one.parameters]
    (found,) = db.rows(f"SELECT {lists} FROM asgi_recorder.records WHERE {where.sql}", *parameters)
    columns = {name: column or [] for name, column in zip(expressions, found, strict=True)}
    for name in columns.keys() & TEXT_COLUMNS.keys():
        if "\x01" in "".join(filter(None, columns[name])):
            columns[name] = original(columns[name])
    return columns


def read_groups(db: Connection, where: Condition, grouping: Grouping | None) -> list[Group]:
    """In a transaction. By model. With a grouping they are smaller, and are added to it under its own keys."""
    keys = grouping.keys if grouping else []
    periods = {key: _periods(db, where, grouping, key) for key in keys if grouping and key in PERIODS}
    expressions = [
        Condition("width_bucket(started_at, %s::float8[])", (as_array(periods[key]),))
        if key in periods
        else _expression(key)
        for key in ("model", "state", *keys)
    ]
    db.execute("SET LOCAL enable_sort = off")  # to sort the rows into groups takes three times as long as to hash them
    found = db.rows(
        f"""SELECT {_SUMS}, {", ".join(one.sql for one in expressions)} FROM asgi_recorder.records WHERE {where.sql}
        GROUP BY {", ".join(str(_SUMS_COUNT + 1 + at) for at in range(len(expressions)))}""",
        *(value for one in (*expressions, where) for value in one.parameters),
    )
    groups, names = [], {key: [None, *own.values()] for key, own in periods.items()}
    for row in found:
        model, state, *values = original(list(row[_SUMS_COUNT:]))
        groups.append(group := _group(model, state, *row[:_SUMS_COUNT]))
        if grouping:
            key = (names[name][value] if name in names else value for name, value in zip(keys, values, strict=True))
            grouping.add_groups([group._replace(key=tuple(key))])
    return groups


_SUMS_COUNT = 6 + len(SUMMED_TOKENS) + len(MEASURES)


def _group(
    model: str,
    state: str,
    count: int,
    first: list[float],
    cost: float | None,
    sample_rate: float,
    unpriced: int,
    uncounted: int,
    *rest: Any,
) -> Group:
    tokens = {name: None if total is None else int(total) for name, total in zip(SUMMED_TOKENS, rest, strict=False)}
    # Both the model's total and the key's sort them again, which is then only a merge.
    measures = [sorted(values or ()) for values in rest[len(SUMMED_TOKENS) :]]
    return Group(model, state, count, (first[0], first[1]), tokens, cost, unpriced, uncounted, measures, sample_rate)


def _periods(db: Connection, where: Condition, grouping: Grouping, kind: str) -> dict[int, str | None]:
    """The name of each hour or day that has records, by a time from which it has. The server's zones may differ."""
    quarters = f"SELECT DISTINCT floor({_SECONDS} / {QUARTER_SECONDS})::bigint FROM asgi_recorder.records"
    found = db.value(f"SELECT ARRAY({quarters} WHERE {where.sql} ORDER BY 1)", *where.parameters)
    starts = [quarter * QUARTER_SECONDS for quarter in found]
    named = zip(starts, grouping.periods(kind, [start * 10**6 for start in starts]), strict=True)
    return {next(own)[0]: name for name, own in groupby(named, lambda pair: pair[1])}


def _expression(name: str) -> Condition:
    if is_annotation(name):
        return Condition('(notes ->> %s::text) COLLATE "C"', (as_text(name.removeprefix(ANNOTATION)),))
    return Condition(_EXPRESSIONS[name])
