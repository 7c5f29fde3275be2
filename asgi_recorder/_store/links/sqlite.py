"""The tables of links in SQLite. It lets go of the GIL for each statement and row, so rows come and go as JSON."""

from collections.abc import Collection, Iterable, Sequence
from sqlite3 import Connection
from typing import Any

import orjson

from asgi_recorder._conversations.table import CROWD
from asgi_recorder._store.backend import State
from asgi_recorder._store.links import schema
from asgi_recorder._store.links.session import Packed, Session
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list

_NUL = "\uffff\ufdd0\uffff"
"""Noncharacters that stand for a NUL in an id, since SQLite's JSON functions may end a string at its first NUL."""


class SqliteSession(Session):
    numbers = texts = "json_each(?)"

    def __init__(self, db: Connection) -> None:
        self._db = db

    def rows(self, columns: str, source: str, *parameters: Any) -> list[Any]:
        query = f"SELECT json_group_array(json_array({columns})) FROM {source} AS this".replace("IN ?", IN_LIST)
        return list(
            self._fetch(query, [one if isinstance(one, int) else _without_nul(as_list(one)) for one in parameters])
        )

    def row_of(self, columns: str, source_columns: str, values: list[Any]) -> list[Any]:
        return list(self.rows(columns, f"({_rows_of(source_columns)})", [values])[0])

    def digests(self, seqs: Collection[int]) -> Iterable[tuple[int, str, bytes]]:
        query = f"SELECT seq, id, digest FROM links JOIN link_digests USING (seq) WHERE seq {IN_LIST}"
        return self._db.execute(query, [as_list(seqs)])

    def holders(self, keys: Collection[int]) -> dict[str, str]:
        holders = f"SELECT json_group_array(seq) FROM (SELECT seq FROM link_keys WHERE hash = value LIMIT {CROWD + 1})"
        query = f"SELECT json_group_object('' || value, '' || ({holders})) FROM json_each(?)"
        return dict(self._fetch(query, [as_list(keys)]))

    def has_tables(self) -> bool:
        return schema.has_tables(self._db)

    def stored(self, span: range, state: State) -> set[int] | None:
        kept = f"SELECT json_group_array(seq) FROM records WHERE seq >= {span.start} AND seq < {span.stop}"
        query = f"SELECT ({kept}) FROM store WHERE epoch = ? AND last_seq >= ?"
        found = self._db.execute(query, [state.epoch, state.last_seq]).fetchone()
        return set(orjson.loads(found[0])) if found else None

    def create(self) -> None:
        schema.create(self._db)
        self._db.execute(schema.FOLLOW_RECORDS)

    def set_missing(self, ranges: str) -> None:
        self._db.execute("UPDATE link_state SET missing = ?", [ranges])

    def add(self, columns: str, records: Sequence[Packed]) -> None:
        rows, marks = as_list(orjson.Fragment(one.row) for one in records), ",".join(["(?, ?, ?)"] * len(records))
        self._db.execute(f"INSERT OR IGNORE INTO links ({columns}) {_rows_of(columns)}", [_without_nul(rows)])
        values = [value for one in records for value in (one.seq, one.keys, one.digest)]
        self._db.execute(f"INSERT OR IGNORE INTO link_digests VALUES {marks}", values)

    def remove(self, seqs: Collection[int]) -> None:
        if seqs:
            self._db.execute(f"DELETE FROM link_digests WHERE seq {IN_LIST}", [as_list(seqs)])

    def set_links(self, columns: str, rows: Sequence[str]) -> None:
        self._update(columns, map(orjson.Fragment, rows))

    def set_roots(self, roots: dict[int, int]) -> None:
        self._update("seq, root", roots.items())

    def _update(self, columns: str, rows: Iterable[Any]) -> None:
        """Of rows that it has. `UPDATE FROM` would need SQLite 3.33."""
        changes = ", ".join(f"{name} = excluded.{name}" for name in columns.split(", ")[1:])
        upsert = f"INSERT INTO links ({columns}) {_rows_of(columns)} ON CONFLICT (seq) DO UPDATE SET {changes}"
        self._db.execute(upsert, [as_list(rows)])

    def _fetch(self, query: str, parameters: Sequence[Any]) -> Any:
        return orjson.loads(self._db.execute(query, parameters).fetchone()[0].replace(_NUL, "\\u0000"))


def _rows_of(columns: str) -> str:
    """A query for the rows in a JSON list of lists."""
    values = [f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(columns.split(", "))]
    return f"SELECT {', '.join(values)} FROM json_each(?) WHERE true"


def _without_nul(json: str) -> str:
    if "\\u0000" not in json:
        return json
    return "\\\\".join(part.replace("\\u0000", _NUL) for part in json.split("\\\\"))
