"""Reads the columns of some records from their rows."""

from collections.abc import Collection
from sqlite3 import Connection

import orjson

from asgi_recorder._record.columns import Columns, annotation_texts
from asgi_recorder._record.filters import is_annotation
from asgi_recorder._record.stats import MEASURES, SUMMED_TOKENS
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.scan import Condition, text_field
from asgi_recorder._store.sqlite.schema import has_table

EXPRESSIONS = {
    **{name: name for name in ("seq", "model", "api", "state", "run_id", "cost", "unpriced", *MEASURES)},
    **{name: f"{name}_tokens" for name in SUMMED_TOKENS},
    **{name: text_field(name) for name in ("direction", "upstream", "route", "reply_id")},
    "cause": "cause_id",
    # SQLite's JSON would round the seconds.
    "started_us": "CAST(round(max(-1e12, min(1e12, started_at)) * 1e6) AS INTEGER)",
    "uncounted": "unpriced AND output_tokens IS NULL AND (input_tokens IS NULL OR state IS NOT 'completed')",
    "sample_rate": "ifnull((SELECT rate FROM sample_rates WHERE seq = records.seq), 1)",
}
_ANNOTATIONS_AT_ONCE = 200


def read_columns(db: Connection, records: Condition, names: Collection[str]) -> Columns:
    own = list({"seq", *(name for name in names if not is_annotation(name))})
    known = EXPRESSIONS if has_table(db, "sample_rates") else EXPRESSIONS | {"sample_rate": "1"}
    lists = ", ".join(f"json_group_array({known[name]})" for name in own)
    found = db.execute(f"SELECT {lists} FROM records {records[0]}", records[1]).fetchone()
    columns = dict(zip(own, map(orjson.loads, found), strict=True))
    if wanted := list(filter(is_annotation, names)):
        columns |= annotation_columns(db, columns["seq"], wanted)
    return columns


def annotation_columns(db: Connection, seqs: list[int], names: Collection[str] | None, most: int = 0) -> Columns:
    """With no `names`, the first `most` that come."""
    columns: Columns = {name: [None] * len(seqs) for name in names or ()}
    for start in range(0, len(seqs), _ANNOTATIONS_AT_ONCE):
        some = seqs[start : start + _ANNOTATIONS_AT_ONCE]
        query = f"SELECT json_group_object(seq, CAST(annotations AS TEXT)) FROM contents WHERE seq {IN_LIST}"
        by_seq = orjson.loads(db.execute(query, [as_list(some)]).fetchone()[0])
        parsed = {text: annotation_texts(text) for text in set(by_seq.values())}
        for index, seq in enumerate(some, start):
            for name, value in parsed[by_seq[str(seq)]].items():
                if names is None and name not in columns and len(columns) < most:
                    columns[name] = [None] * len(seqs)
                if name in columns:
                    columns[name][index] = value
    return columns
