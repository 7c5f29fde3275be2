"""Reads and changes the tables of links through one session.

Each statement costs a wait for the GIL or for the network, so what a batch of searches will probably read is fetched
for all of them together.

A batch is held as text and bytes, and only one search's digests as objects: hundreds of those would start full runs of
the garbage collector, which stop the loop.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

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
from asgi_recorder._store.links.session import ALL, Packed, Session
from asgi_recorder._store.sqlite.reading import as_list

BATCH_RECORDS = 200

_OWN = f"seq, root, {ORDER}, is_listed, prompt, attempt"
_OF_RUN = "run, command, served_id, called_by, correlation, asks, has_tools, past"
_LINKED = "seq, is_stale, parent, depth, is_missed, tool_errors, tool_errors_if_retry, keys_read"
_MEMBERS = f"(SELECT * FROM links WHERE root IN ? ORDER BY {ORDER} {ALL})"

# These are about the row that is called `this`.
_SAME_PROMPTS = (
    f"FROM link_keys CROSS JOIN links WHERE hash = this.prompt AND links.seq = link_keys.seq AND {IS_EARLIER}"
)
_SINCE_SIBLING = f"started_us - (SELECT max(started_us) {SIBLINGS} AND rank < {FETCH_RANK})"
_STEP = f"seq, parent, depth, EXISTS (SELECT 1 {_SAME_PROMPTS}), {IS_RETRY}, {_SINCE_SIBLING}"


def packed(entry: Entry, fields: dict[str, Any]) -> Packed:
    digest = entry.digest
    row = as_list(_own(entry) + _of_run(digest, fields))
    return Packed(entry.seq, entry.id, row, as_list(keys_of(digest)), pack(digest), as_list(likely_keys_of(digest)))


class Links:
    """It remembers what it has read, so it serves one question or one transaction."""

    def __init__(self, db: Session) -> None:
        self._db, self._rows, self._entries = db, db.rows, dict[int, Entry]()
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
        ranges = orjson.loads(self._column("missing", "FROM link_state")[0])
        return list(filter(None, (range(max(first, low), min(last, high) + 1) for first, last in ranges)))

    def needs_relinking(self, first_seq: int) -> bool:
        stale, oldest = "SELECT min(started_us) FROM links WHERE is_stale", "SELECT min(seq) FROM links"
        has_work = f"({stale}) IS NOT NULL OR ({oldest}) < ? OR {self._db.has_gone}"
        return bool(self._rows(has_work, "link_state", first_seq)[0][0])

    def add(self, records: Sequence[Packed], span: range, first_seq: int) -> None:
        """All that have these numbers, a batch at most. Those that another worker has added are passed over.

        It also removes a batch of the records below `first_seq`.
        """
        self._db.remove(
            self._column("seq", f"FROM links WHERE seq < ? ORDER BY seq DESC LIMIT {BATCH_RECORDS}", first_seq)
        )
        missing = self.missing(first_seq, span.start - 1) + self.missing(max(first_seq, span.stop), 2**62)
        self._db.set_missing(as_list((one[0], one[-1]) for one in missing))
        if records:
            self._db.add(f"{_OWN}, {_OF_RUN}", records)
        for one in records:
            self._ids[one.seq], self._digests[one.seq] = one.id, one.digest
        self._load_holders({key for one in records for key in orjson.loads(one.likely_keys)})

    def keep_only(self, seqs: Iterable[int]) -> None:
        self._db.remove(self._column("seq", "FROM links WHERE seq NOT IN ?", seqs))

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
        if self._unwritten:
            self._db.set_links(_LINKED, self._unwritten)
        self._unwritten = []

    def _set_roots(self, old_roots: Collection[int]) -> None:
        """Of all that had one of these. A parent comes before its children."""
        columns = "seq, parent, root, (SELECT root FROM links WHERE seq = this.parent)"
        roots, moved = dict[int, int](), dict[int, int]()
        for seq, parent, old_root, parents_root in self._rows(columns, _MEMBERS, old_roots):
            roots[seq] = roots.get(parent) or parents_root or seq
            if roots[seq] != old_root:
                moved[seq] = roots[seq]
        if moved:
            self._db.set_roots(moved)

    # Questions. A conversation is named by its root.

    @property
    def runs(self) -> Runs:
        return Runs(self._db)

    def roots_of(self, seqs: Iterable[int]) -> list[int]:
        return list(set(self._column("root", "FROM links WHERE seq IN ?", seqs)))

    def newest_roots(self, limit: int | None, before: int | None, among: Iterable[int] | None) -> list[int]:
        """Oldest first, without the exchanges that are no conversation, such as embeddings."""
        chosen = "parent IS NULL" if among is None else "+parent IS NULL AND root IN ?"
        chosen += f" AND ({ORDER}) < (SELECT {ORDER} FROM links WHERE seq = {before})" if before else ""
        chosen += " AND (is_listed OR (SELECT 1 FROM links WHERE parent = this.seq LIMIT 1) IS NOT NULL)"
        source = (
            f"FROM links AS this WHERE {chosen} ORDER BY started_us DESC, rank DESC, id DESC LIMIT {limit or 2**62}"
        )
        roots = self._column("root", source, *([] if among is None else [among]))
        # From a deletion until the next `relink`, the parts of a conversation have one root.
        return list(dict.fromkeys(reversed(roots)))

    def ids(self, roots: Iterable[int]) -> list[str]:
        return [id for (id,) in self._rows("id", _MEMBERS, roots)]

    def counted(self, roots: Iterable[int], enough: int) -> list[list[Counted]]:
        """The exchanges of as many of the first conversations as have `enough` of them together."""
        found: dict[int, list[Counted]] = {}
        sizes = self._rows("value, (SELECT count(*) FROM links WHERE root = value)", self._db.numbers, roots)
        for root, size in sizes:
            if enough > 0:
                found[root], enough = [], enough - size
        for root, seq, count, missed in self._rows(f"root, seq, {TOOL_ERRORS}, is_missed", _MEMBERS, found):
            found[root].append(Counted(seq, count or 0, bool(missed)))
        return list(found.values())

    def steps(self, roots: Iterable[int]) -> list[Step]:
        return self._steps(_MEMBERS, roots)

    def step_of(self, entry: Entry) -> Step:
        """Of any record, such as one in flight."""
        parent, depth, _ = link_of(entry, self)
        self._entries[entry.seq], row = entry, [*_own(entry), parent and parent.seq, depth]
        return self._step(*self._db.row_of(_STEP, f"{_OWN}, parent, depth", row))

    def lines_of(self, seqs: Iterable[int]) -> list[str]:
        """Their ids and those of their ancestors."""
        line = f"SELECT value FROM {self._db.numbers} AS given UNION SELECT parent FROM line JOIN links USING (seq)"
        ancestors = f"WITH RECURSIVE line(seq) AS ({line}) SELECT seq FROM line"
        return self._column("id", f"FROM links WHERE seq IN ({ancestors})", seqs)

    def steps_of(self, seqs: Iterable[int]) -> list[Step]:
        return self._steps(f"(SELECT * FROM links WHERE seq IN ? ORDER BY {ORDER} {ALL})", seqs)

    def _steps(self, source: str, keys: Iterable[int]) -> list[Step]:
        rows = self._rows(_STEP, source, keys)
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
            for seq, id, digest in self._db.digests(unknown):
                self._ids[seq], self._digests[seq] = id, digest

    def _load_holders(self, keys: Collection[int]) -> None:
        if keys:
            self._holders |= self._db.holders(keys)

    def _column(self, name: str, source: str, *parameters: Any) -> list[Any]:
        return [value for (value,) in self._rows(name, f"(SELECT {name} {source})", *parameters)]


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
