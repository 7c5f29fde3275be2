"""The tables of links on the server. All workers share them, so a new one has nothing to link again."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any

import orjson

from asgi_recorder._conversations.table import CROWD
from asgi_recorder._store.backend import State, Unavailable
from asgi_recorder._store.links.schema import NOTHING_LINKED, VERSION
from asgi_recorder._store.links.session import Packed, Session
from asgi_recorder._store.postgres.problems import Cause
from asgi_recorder._store.postgres.server import Connection, Server
from asgi_recorder._store.postgres.text import as_array, as_json, escaped

_TABLES = files(__package__).joinpath("links.sql").read_text().replace("{crowd}", str(CROWD))
_BY_INDEXES = dict.fromkeys(("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "enable_bitmapscan"), "off")
"""Every statement here looks a few rows up by their keys, whatever the statistics of the tables say."""

CANNOT_BE_WRITTEN = (Cause.NOT_ALLOWED, Cause.READ_ONLY, Cause.FULL)


class LinkTables:
    def __init__(self, server: Server) -> None:
        self._server = server

    @contextlib.contextmanager
    def connection(self) -> Iterator[Session]:
        with self._server.transaction(is_writing=False, **_BY_INDEXES) as db:
            yield LinkSession(db)

    def change(self, function: Callable[[Session], object]) -> None:
        """Where they can only be read, the problem is not temporary, so that the linker makes tables of its own."""
        try:
            with self._server.transaction(is_writing=True, synchronous_commit="off", **_BY_INDEXES) as db:
                db.execute("SELECT FROM link_state FOR UPDATE")
                function(LinkSession(db))
        except Unavailable as problem:
            problem.is_temporary &= problem.cause not in CANNOT_BE_WRITTEN
            raise


class LinkSession(Session):
    numbers, texts = "(SELECT unnest(?::bigint[]) AS value)", "(SELECT unnest(?::text[]) AS value)"
    has_gone = "EXISTS (SELECT FROM link_gone)"

    def __init__(self, db: Connection) -> None:
        self._db = db

    def rows(self, columns: str, source: str, *parameters: Any) -> list[Any]:
        return self._rows(columns, source, [one if isinstance(one, int) else as_array(one) for one in parameters])

    def row_of(self, columns: str, source_columns: str, values: list[Any]) -> list[Any]:
        row = as_json(_named(source_columns, values))
        return list(self._rows(columns, "json_populate_record(NULL::links, ?)", [row])[0])

    def digests(self, seqs: Collection[int]) -> Iterable[tuple[int, str, bytes]]:
        query = "SELECT seq, id, digest FROM links JOIN link_digests USING (seq) WHERE seq = ANY(%s)"
        return self._db.rows(query, as_array(seqs))

    def holders(self, keys: Collection[int]) -> dict[str, str]:
        seqs = f"array_to_json(ARRAY(SELECT seq FROM link_keys WHERE hash = value LIMIT {CROWD + 1}))::text"
        return dict(self.rows(f"value::text, {seqs}", self.numbers, keys))

    def has_tables(self) -> bool:
        return bool(self._db.value("SELECT version FROM link_state") == VERSION)

    def stored(self, span: range, state: State) -> set[int] | None:
        seqs = "ARRAY(SELECT seq FROM records WHERE seq >= %s AND seq < %s)"
        query = f"SELECT {seqs} FROM store WHERE epoch = %s AND last_seq >= %s"
        found = self._db.rows(query, span.start, span.stop, state.epoch.partition(".")[0], state.last_seq)
        return set(found[0][0]) if found else None

    def create(self) -> None:
        self._db.execute(_TABLES)
        self._db.execute("UPDATE link_state SET version = %s, missing = %s", [VERSION, NOTHING_LINKED])

    def set_missing(self, ranges: str) -> None:
        self._db.execute("UPDATE link_state SET missing = %s", [ranges])

    def add(self, columns: str, records: Sequence[Packed]) -> None:
        links = [_named(columns, orjson.loads(one.row)) | {"is_stale": True} for one in records]
        digests = [
            {"seq": one.seq, "keys": orjson.Fragment(one.keys), "digest": f"\\x{one.digest.hex()}"} for one in records
        ]
        self._db.execute("SELECT add_links(%s, %s)", [as_json(links), as_json(digests)])

    def remove(self, seqs: Collection[int]) -> None:
        self._db.execute("SELECT unlink(%s), unlink_gone(true)", [as_array(seqs)])

    def set_links(self, columns: str, rows: Sequence[str]) -> None:
        self._db.execute("SELECT set_links(%s)", [as_json([_named(columns, orjson.loads(row)) for row in rows])])

    def set_roots(self, roots: dict[int, int]) -> None:
        moved = "unnest(%s::bigint[], %s::bigint[]) AS moved (seq, root)"
        statement = f"UPDATE links SET root = moved.root FROM {moved} WHERE links.seq = moved.seq"
        self._db.execute(statement, [as_array(roots), as_array(roots.values())])

    def _rows(self, columns: str, source: str, parameters: list[Any]) -> list[Any]:
        query = f"SELECT json_agg(json_build_array({columns})) FROM {source} AS this"
        query = query.replace("NOT IN ?", "<> ALL(?)").replace("IN ?", "= ANY(?)").replace("?", "%s")
        return list(self._db.json(query, *parameters))


def _named(columns: str, values: list[Any]) -> dict[str, Any]:
    return dict(zip(columns.split(", "), map(escaped, values), strict=True))
