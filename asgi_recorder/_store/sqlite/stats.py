"""Stats over any number of records. Their figures are copied to a temporary table, which SQLite sorts on disk."""

import threading
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from asgi_recorder._dialects.tokens import NAMES
from asgi_recorder._records.filters import Place
from asgi_recorder._records.stats import MEASURES, Percentiles, Totals, percentiles
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.scan import WINDOW_RECORDS, Scan
from asgi_recorder._store.sqlite.writing import FIELD_COLUMNS, field_columns, insert_rows

_TOKENS = [f"{name}_tokens" for name in NAMES]
_COPIED = ["started_at", "model", "state", "cost", "unpriced", *_TOKENS, *MEASURES]
_POSITIONS = [FIELD_COLUMNS.split(", ").index(name) for name in _COPIED]


def stats_of(
    db: Connection, scan: Scan, lowest: Place, others: Sequence[dict[str, Any]], has_left: threading.Event
) -> dict[str, Any]:
    """Of the records from `lowest` on that match, and of those whose fields are in `others`."""
    db.execute("PRAGMA temp_store = FILE")
    db.execute(f"CREATE TEMP TABLE chosen ({', '.join(_COPIED)})")
    insert_rows(db, "chosen", [[columns[at] for at in _POSITIONS] for columns in map(field_columns, others)])
    high = scan.top
    while high > lowest and not has_left.is_set():
        low = max(scan.low_end(db, high, WINDOW_RECORDS), lowest)
        seqs = as_list(scan.numbers(db, low, high))
        db.execute(f"INSERT INTO chosen SELECT {', '.join(_COPIED)} FROM records WHERE seq {IN_LIST}", [seqs])
        high = low
    result = {} if has_left.is_set() else _summed(db)
    db.execute("PRAGMA temp_store = MEMORY")  # which drops the tables
    return result


def _summed(db: Connection) -> dict[str, Any]:
    models: dict[str, Totals] = {}
    total = Totals()
    sums = ", ".join(f"CASE WHEN count({name}) THEN total({name}) END" for name in ("cost", *_TOKENS))
    counts = ", ".join(f"count({name})" for name in MEASURES)
    measured: dict[str, dict[str, int]] = {name: {} for name in MEASURES}
    groups = db.execute(
        f"""SELECT model, state, count(*), sum(unpriced), {sums}, {counts} FROM chosen
        GROUP BY model, state ORDER BY min(started_at)"""
    )
    for model, state, count, unpriced, cost, *rest in groups.fetchall():
        tokens = {name: None if value is None else int(value) for name, value in zip(NAMES, rest, strict=False)}
        for totals in (models.setdefault(model, Totals()), total):
            totals.add_group(state, count, tokens, cost, unpriced)
        if state == "completed":
            for name, with_value in zip(MEASURES, rest[len(NAMES) :], strict=True):
                measured[name][model] = with_value

    for name, counts_by_model in measured.items():
        by_model = _percentiles(db, name, "model", dict(sorted(counts_by_model.items())))
        for model, found in by_model.items():
            models[model].percentiles[name] = found
        if len(by_model) > 1:
            by_model = _percentiles(db, name, "NULL", {"": sum(counts_by_model.values())})
        total.percentiles[name] = next(iter(by_model.values()), None)
    return {"models": [{"model": model, **one.result()} for model, one in models.items()], "total": total.result()}


def _percentiles(db: Connection, measure: str, group: str, counts: dict[str, int]) -> dict[str, Percentiles]:
    """`counts` has the size of each group, in the order in which they sort."""
    db.execute(
        f"""CREATE TEMP TABLE sorted AS SELECT {measure} AS value FROM chosen
        WHERE state = 'completed' AND {measure} IS NOT NULL ORDER BY {group}, {measure}"""
    )
    found, first = {}, 1

    def value_at(index: int) -> float:
        return float(db.execute("SELECT value FROM sorted WHERE rowid = ?", [first + index]).fetchone()[0])

    for name, count in counts.items():
        found[name] = percentiles(count, value_at)
        first += count
    db.execute("DROP TABLE sorted")
    return found
