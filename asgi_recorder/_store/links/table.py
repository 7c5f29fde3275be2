"""Reads and changes the tables of links through one connection.

sqlite3 lets go of the GIL for each statement and each row. So rows come and go as JSON lists, and what a batch of
searches will probably read is fetched for all of them together. A batch is held as text and bytes, and only one
search's digests as objects: hundreds of those would start full runs of the garbage collector, which stop the loop.
"""

from collections.abc import Collection, Iterable, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

import orjson

from asgi_recorder._conversations.cache import is_missed
from asgi_recorder._conversations.digest import Digest, pack, unpack
from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._conversations.links import link_of
from asgi_recorder._conversations.runs import served_id
from asgi_recorder._conversations.steps import Step, attempt_of, step_after
from asgi_recorder._conversations.table import CROWD, FETCH_RANK, Entry, keys_of, likely_keys_of
from asgi_recorder._conversations.views import Counted
from asgi_recorder._runtime.loops import ThreadPace
from asgi_recorder._store.links.runs import Runs
from asgi_recorder._store.links.schema import IS_EARLIER, IS_RETRY, ORDER, SIBLINGS, TOOL_ERRORS
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list

BATCH_RECORDS = 200

_OWN = f"seq, root, {ORDER}, is_listed, prompt, attempt"
_OF_RUN = "run, command, served_id, called_by, correlation, asks, has_tools, past"
_LINKED = "seq, is_stale, parent, depth, is_missed, tool_errors, tool_errors_if_retry, keys_read"
_MEMBERS = f"(SELECT * FROM links WHERE root {IN_LIST} ORDER BY {ORDER} LIMIT -1)"
"""Without a limit, SQLite may ignore the order of a subquery."""

# These are about the row that is called `this`.
_SAME_PROMPTS = f"FROM link_keys CROSS JOIN links USING (seq) WHERE hash = this.prompt AND {IS_EARLIER}"
_SINCE_SIBLING = f"started_us - (SELECT max(started_us) {SIBLINGS} AND rank < {FETCH_RANK})"
_STEP = f"seq, parent, depth, EXISTS (SELECT 1 {_SAME_PROMPTS}), {IS_RETRY}, {_SINCE_SIBLING}"


class Packed(NamedTuple):
    """A record that is ready to be added."""

    seq: int
    id: str
    row: str
    keys: str
    digest: bytes
    likely_keys: str

    @classmethod
    def of(cls, entry: Entry, fields: dict[str, Any]) -> "Packed":
        digest = entry.digest
        return cls(
            entry.seq,
            entry.id,
            as_list(_own(entry) + _of_run(digest, fields)),
            as_list(keys_of(digest)),
            pack(digest),
            as_list(likely_keys_of(digest)),
        )


class Links:
    """It remembers what it has read, so it serves one question or one transaction."""

    def __init__(self, db: Connection) -> None:
        self._db, self._entries = db, dict[int, Entry]()
        self._ids, self._digests = dict[int, str](), dict[int, bytes]()
        self._holders: dict[str, str] = {}
        """By each key, a JSON list."""
        self._unwritten: list[str] = []

    # The `Table` that a search reads.

    def entry(self, seq: int) -> Entry:
        if seq not in self._entries:
            self._load_digests([seq])
            self._entries[seq] = Entry(seq, self._ids[seq], unpack(self._digests[seq]))
        return self._entries[seq]

    def holders(self, key: int) -> Sequence[int]:
        if str(key) not in self._holders:
            self._load_holders([key])
        return list(orjson.loads(self._holders[str(key)]))

    def parent(self, seq: int) -> int | None:
        self._write_links()
        return next(iter(self._column("parent", "FROM links WHERE seq = ?", seq)), None)

    def children(self, seq: int) -> Sequence[int]:
        self._write_links()
        return self._column("seq", f"FROM links WHERE parent = ? ORDER BY {ORDER} LIMIT {CROWD}", seq)

    # Filling it.

    def missing(self, low: int, high: int) -> list[range]:
        """The sequence numbers from one to another that `add` has not been given."""
        ranges = self._fetch("SELECT missing FROM link_state", [])
        return list(filter(None, (range(max(first, low), min(last, high) + 1) for first, last in ranges)))

    def needs_relinking(self, first_seq: int) -> bool:
        query = "SELECT 1 FROM links WHERE is_stale UNION ALL SELECT 1 FROM links WHERE seq < ? LIMIT 1"
        return bool(self._db.execute(query, [first_seq]).fetchall())

    def add(self, records: Sequence[Packed], span: range, first_seq: int) -> None:
        """All that have these numbers, a batch at most. Those that another worker has added are passed over.

        It also removes a batch of the records below `first_seq`.
        """
        expired = f"SELECT seq FROM links WHERE seq < ? ORDER BY seq DESC LIMIT {BATCH_RECORDS}"
        self._db.execute(f"DELETE FROM link_digests WHERE seq IN ({expired})", [first_seq])
        missing = self.missing(first_seq, span.start - 1) + self.missing(max(first_seq, span.stop), 2**62)
        self._db.execute("UPDATE link_state SET missing = ?", [as_list((one[0], one[-1]) for one in missing)])
        if records:
            rows, marks = as_list(orjson.Fragment(one.row) for one in records), ",".join(["(?, ?, ?)"] * len(records))
            columns = f"{_OWN}, {_OF_RUN}"
            self._db.execute(f"INSERT OR IGNORE INTO links ({columns}) {_rows_of(columns)}", [rows])
            values = [value for one in records for value in (one.seq, one.keys, one.digest)]
            self._db.execute(f"INSERT OR IGNORE INTO link_digests VALUES {marks}", values)
        for one in records:
            self._ids[one.seq], self._digests[one.seq] = one.id, one.digest
        self._load_holders({key for one in records for key in orjson.loads(one.likely_keys)})

    def keep_only(self, seqs: Iterable[int]) -> None:
        self._db.execute(f"DELETE FROM link_digests WHERE seq NOT {IN_LIST}", [as_list(seqs)])

    def relink(self) -> None:
        """The oldest of the stale links. Later ones that depend on them may become stale."""
        oldest = f"(SELECT * FROM links WHERE is_stale ORDER BY {ORDER} LIMIT {2 * BATCH_RECORDS})"
        stale, changed_roots = self._rows("seq, parent, root", oldest), set()
        sole_holders = [int(seqs[1:-1]) for seqs in self._holders.values() if seqs[1:-1].isdigit()]
        self._load_digests([seq for seq, _, _ in stale] + sole_holders)
        pace = ThreadPace()
        for seq, old_parent, root in stale:
            pace.pause_if_due()
            self._entries.clear()
            parent, depth, keys_read = link_of(entry := self.entry(seq), self)
            step = step_after(entry, parent, depth)
            counts = is_missed(step), step.count_failed_tools(), step._replace(is_retry=True).count_failed_tools()
            self._unwritten.append(as_list([seq, False, parent and parent.seq, depth, *counts, keys_read]))
            if parent is None or parent.seq != old_parent:
                changed_roots.add(root)
        self._write_links()
        self._set_roots(changed_roots)

    def _write_links(self) -> None:
        self._update(_LINKED, list(map(orjson.Fragment, self._unwritten)))
        self._unwritten = []

    def _set_roots(self, old_roots: Collection[int]) -> None:
        """Of all that had one of these. A parent comes before its children."""
        columns = "seq, parent, root, (SELECT root FROM links WHERE seq = this.parent)"
        roots, moved = dict[int, int](), []
        for seq, parent, old_root, parents_root in self._rows(columns, _MEMBERS, as_list(old_roots)):
            roots[seq] = roots.get(parent) or parents_root or seq
            if roots[seq] != old_root:
                moved.append([seq, roots[seq]])
        self._update("seq, root", moved)

    # Questions. A conversation is named by its root.

    @property
    def runs(self) -> Runs:
        return Runs(self._rows)

    def roots_of(self, seqs: Iterable[int]) -> list[int]:
        return list(set(self._column("root", f"FROM links WHERE seq {IN_LIST}", as_list(seqs))))

    def newest_roots(self, limit: int | None, before: int | None, among: Iterable[int] | None) -> list[int]:
        """Oldest first, without the exchanges that are no conversation, such as embeddings."""
        chosen = "parent IS NULL" if among is None else f"+parent IS NULL AND root {IN_LIST}"
        chosen += f" AND ({ORDER}) < (SELECT {ORDER} FROM links WHERE seq = {before})" if before else ""
        chosen += " AND (is_listed OR EXISTS (SELECT 1 FROM links WHERE parent = this.seq))"
        source = f"FROM links AS this WHERE {chosen} ORDER BY started_us DESC, rank DESC, id DESC LIMIT {limit or -1}"
        roots = self._column("root", source, *([] if among is None else [as_list(among)]))
        # From a deletion until the next `relink`, the parts of a conversation have one root.
        return list(dict.fromkeys(reversed(roots)))

    def ids(self, roots: Iterable[int]) -> list[str]:
        return self._column("id", f"FROM {_MEMBERS}", as_list(roots))

    def counted(self, roots: Iterable[int], enough: int) -> list[list[Counted]]:
        """The exchanges of as many of the first conversations as have `enough` of them together."""
        found: dict[int, list[Counted]] = {}
        sizes = self._rows("value, (SELECT count(*) FROM links WHERE root = value)", "json_each(?)", as_list(roots))
        for root, size in sizes:
            if enough > 0:
                found[root], enough = [], enough - size
        for root, seq, count, missed in self._rows(f"root, seq, {TOOL_ERRORS}, is_missed", _MEMBERS, as_list(found)):
            found[root].append(Counted(seq, count or 0, bool(missed)))
        return list(found.values())

    def steps(self, roots: Iterable[int]) -> list[Step]:
        return self._steps(_MEMBERS, roots)

    def step_of(self, entry: Entry) -> Step:
        """Of any record, such as one in flight."""
        parent, depth, _ = link_of(entry, self)
        self._entries[entry.seq], row = entry, [*_own(entry), parent and parent.seq, depth]
        return self._step(*self._rows(_STEP, f"({_rows_of(f'{_OWN}, parent, depth')})", as_list([row]))[0])

    def lines_of(self, seqs: Iterable[int]) -> list[str]:
        """Their ids and those of their ancestors."""
        line = "line(seq) AS (SELECT value FROM json_each(?) UNION SELECT parent FROM line JOIN links USING (seq))"
        return self._column(
            "id", f"FROM links WHERE seq IN (WITH RECURSIVE {line} SELECT seq FROM line)", as_list(seqs)
        )

    def steps_of(self, seqs: Iterable[int]) -> list[Step]:
        return self._steps(f"(SELECT * FROM links WHERE seq {IN_LIST} ORDER BY {ORDER} LIMIT -1)", seqs)

    def _steps(self, source: str, keys: Iterable[int]) -> list[Step]:
        rows = self._rows(_STEP, source, as_list(keys))
        self._load_digests(seq for row in rows for seq in row[:2] if seq)
        return [self._step(*row) for row in rows]

    def _step(
        self, seq: int, parent: int | None, depth: int | None, is_repeated: int, is_retry: int, idle_us: int | None
    ) -> Step:
        step = step_after(self.entry(seq), self.entry(parent) if parent else None, depth)
        return step._replace(
            is_repeated=step.is_repeated or bool(is_repeated),
            is_retry=step.is_retry or bool(is_retry),
            idle_seconds=step.idle_seconds if idle_us is None else idle_us / 1e6,
        )

    def _load_digests(self, seqs: Iterable[int]) -> None:
        if unknown := [seq for seq in seqs if seq not in self._ids]:
            query = f"SELECT seq, id, digest FROM links JOIN link_digests USING (seq) WHERE seq {IN_LIST}"
            for seq, id, digest in self._db.execute(query, [as_list(unknown)]):
                self._ids[seq], self._digests[seq] = id, digest

    def _load_holders(self, keys: Iterable[int]) -> None:
        holders = f"SELECT json_group_array(seq) FROM (SELECT seq FROM link_keys WHERE hash = value LIMIT {CROWD + 1})"
        query = f"SELECT json_group_object('' || value, '' || ({holders})) FROM json_each(?)"
        self._holders |= self._fetch(query, [as_list(keys)])

    def _update(self, columns: str, rows: list[Any]) -> None:
        """Of rows that it has. `UPDATE FROM` would need SQLite 3.33."""
        if rows:
            changes = ", ".join(f"{name} = excluded.{name}" for name in columns.split(", ")[1:])
            upsert = f"INSERT INTO links ({columns}) {_rows_of(columns)} ON CONFLICT (seq) DO UPDATE SET {changes}"
            self._db.execute(upsert, [as_list(rows)])

    def _rows(self, columns: str, source: str, *parameters: Any) -> list[Any]:
        return list(self._fetch(f"SELECT json_group_array(json_array({columns})) FROM {source} AS this", parameters))

    def _column(self, name: str, source: str, *parameters: Any) -> list[Any]:
        return list(self._fetch(f"SELECT json_group_array({name}) FROM (SELECT {name} {source})", parameters))

    def _fetch(self, query: str, parameters: Sequence[Any]) -> Any:
        return orjson.loads(self._db.execute(query, parameters).fetchone()[0])


def _own(entry: Entry) -> list[Any]:
    """The values of `_OWN`, for a record that is not linked yet."""
    digest = entry.digest
    return [entry.seq, entry.seq, *entry.order, digest.is_listed, digest.prompt.whole, attempt_of(digest)]


def _of_run(digest: Digest, fields: dict[str, Any]) -> list[Any]:
    """The values of `_OF_RUN`."""
    prompt = digest.prompt
    past = prompt.previous_reply_id or next(
        (context for depth, context in prompt.said_contexts().items() if depth), None
    )
    ids = [fields.get("run_id") or None, fields.get("command_id"), served_id(fields)]
    ids.append(None if fields.get("run_id") else fields.get("called_by"))
    return [*ids, hash_json(id) if (id := fields.get("correlation_id")) else None, digest.asks, prompt.has_tools, past]


def _rows_of(columns: str) -> str:
    """A query for the rows in a JSON list of lists."""
    values = [f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(columns.split(", "))]
    return f"SELECT {', '.join(values)} FROM json_each(?) WHERE true"
