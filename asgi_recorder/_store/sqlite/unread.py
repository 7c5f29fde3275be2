"""The calls that are only counted. Their table is made when the first is written, and an older release ignores it."""

import math
from collections.abc import Collection, Sequence
from sqlite3 import Connection
from typing import Any

from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import Unread, as_lines, from_lines
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.schema import has_table, padding_for

_TABLES = (
    """CREATE TABLE unread (  -- calls to a provider that are counted, and not recorded
    id TEXT NOT NULL UNIQUE,
    started_at REAL NOT NULL,
    run INTEGER,  -- the hash of its run's id
    padding BLOB,
    lines TEXT NOT NULL  -- the JSON of its fields, and then that of its annotations
)""",
    "CREATE INDEX unread_by_time ON unread (started_at)",
    "CREATE INDEX unread_by_run ON unread (run)",
    "CREATE TABLE unread_limit (counted_from REAL /* earlier ones have left for the limit on their number */)",
    "INSERT INTO unread_limit VALUES (NULL)",
)


def add(db: Connection, calls: Sequence[Stored], most: int) -> None:
    for statement in () if has_table(db, "unread") else _TABLES:
        db.execute(statement)
    db.executemany("INSERT OR IGNORE INTO unread VALUES (?, ?, ?, ?, ?)", map(_columns, calls))
    if last := db.execute("SELECT started_at FROM unread ORDER BY started_at DESC LIMIT 1 OFFSET ?", [most]).fetchone():
        db.execute("DELETE FROM unread WHERE started_at <= ?", last)
        db.execute("UPDATE unread_limit SET counted_from = max(?1, coalesce(counted_from, ?1))", last)


def delete(db: Connection, ids: Collection[str]) -> None:
    if has_table(db, "unread"):
        db.execute(f"DELETE FROM unread WHERE id {IN_LIST}", [as_list(ids)])


def read(db: Connection, filter: Filter) -> Unread:
    """Those that may match."""
    if not has_table(db, "unread"):
        return Unread()
    where, parameters = "started_at BETWEEN ? AND ?", list[Any]((filter.since, filter.until))
    if "run_id" in filter.exact:
        where += f" AND run {IN_LIST}"
        parameters.append(as_list(map(hash_json, filter.exact["run_id"])))
    # One row, since sqlite3 lets go of the GIL for each.
    lines, counted_from = db.execute(
        f"SELECT group_concat(lines, char(30)), (SELECT counted_from FROM unread_limit) FROM unread WHERE {where}",
        parameters,
    ).fetchone()
    calls = list(map(from_lines, lines.encode().split(b"\x1e"))) if lines else []
    return Unread(calls, counted_from or -math.inf)


def _columns(call: Stored) -> list[Any]:
    lines, run_id = as_lines(call), call.fields().get("run_id")
    return [call.id, call.started_at, run_id and hash_json(run_id), padding_for(len(lines)), lines.decode()]
