"""The runs in the table of links.

A run is named by its `run_id`. Exchanges with none are a run for each conversation, named by its earliest exchange.
That run also has the tool calls that the conversation's replies asked for.
Under `run`, calls that name no run have their command's id, and join the run that its other calls name if there is one.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._conversations.runs import Member
from asgi_recorder._store.links.schema import TOOL_ERRORS
from asgi_recorder._store.links.session import ALL, Session

_MAX_NAMED = 1000

# These are about the row that is called `this`. For `EXISTS`, PostgreSQL might first read the whole table.
_ROOT_ID = "(SELECT id FROM links WHERE seq = this.root)"
_CALLERS_ROOT = "(SELECT root FROM links WHERE id = this.called_by AND run IS NULL)"
_RUN_ROOT = f"CASE WHEN called_by IS NULL THEN root ELSE coalesce({_CALLERS_ROOT}, root) END"
_IS_SERVED_COPY = "((SELECT 1 FROM links WHERE served_id = this.id LIMIT 1) IS NOT NULL)"
_SHARED_PAST = "SELECT 1 FROM links WHERE past = this.past AND parent IS NULL AND NOT is_stale AND seq != this.seq"
"""As the calls with the same examples in their prompts do."""
_MEMBER = f"""seq, {_ROOT_ID}, started_us, coalesce({TOOL_ERRORS}, 0), coalesce(is_missed, false), asks, has_tools,
    depth, CASE WHEN parent IS NULL AND past IS NOT NULL THEN ({_SHARED_PAST} LIMIT 1) IS NULL ELSE false END"""


class Runs:
    def __init__(self, db: Session) -> None:
        self._db, self._rows = db, db.rows

    def of(self, seqs: Iterable[int], is_for_list: bool) -> set[str]:
        """A list leaves out what is in no conversation, such as embeddings, unless it has a `run_id`.

        A call that was both sent and served is in the run of its sender.
        """
        sender = "(SELECT seq FROM links WHERE served_id = this.id AND seq != this.seq LIMIT 1)"
        root_id = f"(SELECT id FROM links WHERE seq = coalesce({_CALLERS_ROOT}, this.root))"
        listed = f"is_listed OR parent IS NOT NULL OR {_CALLERS_ROOT} IS NOT NULL"
        columns = f"run, {root_id}, {listed}, {_IS_SERVED_COPY}, {sender}"
        found, senders = set[str](), []
        for run, root, is_listed, is_copy, sent in self._rows(columns, _where("seq IN ?"), seqs):
            if run or not (is_copy or (is_for_list and not is_listed)):
                found.add(run or root)
            elif sent and not is_for_list:
                senders.append(sent)
        return set(self.joined(found).values()) | (self.of(senders, is_for_list=True) if senders else set())

    def correlated(self, correlation_ids: Iterable[str]) -> set[str] | None:
        """The ids of the exchanges that may have one of these, unless they are too many to be worth naming."""
        source = _where(f"correlation IN ? LIMIT {_MAX_NAMED}")
        found = {id for (id,) in self._rows("id", source, map(hash_json, correlation_ids))}
        return found if len(found) < _MAX_NAMED else None

    def conversation_of(self, seqs: Iterable[int]) -> str | None:
        return next((id for (id,) in self._rows(_ROOT_ID, _where("seq IN ?"), seqs)), None)

    def joined(self, ids: Collection[str]) -> dict[str, str]:
        """For each, the run that it is part of: itself, unless it is a command whose other calls name one run."""
        others = "FROM links WHERE command = value AND run != value"
        rows = self._rows(f"value, (SELECT min(run) {others}), (SELECT max(run) {others})", self._db.texts, ids)
        return {id: first if first is not None and first == last else id for id, first, last in rows}

    def members(self, ids: Collection[str], seqs: dict[str, int], only_first: bool) -> dict[str, list[Member]]:
        """Oldest first. `seqs` has those of the ids that are an exchange's. A run with no member is left out."""
        found: dict[str, list[Member]] = {}
        for id, values in self._of_members(_MEMBER, ids, seqs, only_first):
            found.setdefault(id, []).append(Member(*values))
        return found

    def numbers(self, ids: Collection[str], seqs: dict[str, int]) -> tuple[dict[str, list[int]], set[str]]:
        """Of their members, and the runs in which one is the second record of a call."""
        found, with_seconds = dict[str, list[int]](), set[str]()
        for id, (seq, is_second) in self._of_members("seq, served_id IS NOT NULL", ids, seqs, only_first=False):
            found.setdefault(id, []).append(seq)
            if is_second:
                with_seconds.add(id)
        return found, with_seconds

    def _of_members(
        self, columns: str, ids: Collection[str], seqs: dict[str, int], only_first: bool
    ) -> Iterator[tuple[str, list[Any]]]:
        commands = "(SELECT DISTINCT command FROM links WHERE run IN ? AND command != run)"
        found = [command for (command,) in self._rows("command", commands, ids)]
        joined = self.joined(found) if found else {}
        by_run_id = {id: id for id in ids} | {command: id for command, id in joined.items() if id in ids}
        by_root = {seq: id for id, seq in seqs.items()}
        unnamed = "run || '' IS NULL"  # which keeps SQLite from the indexes of runs and of ids
        of_run, of_root = "run {}", f"root {{}} AND {unnamed} AND {_RUN_ROOT} = root AND NOT {_IS_SERVED_COPY}"
        of_caller = f"called_by IN (SELECT id FROM links WHERE root {{}} AND {unnamed}) AND NOT {_IS_SERVED_COPY}"
        first = "SELECT (SELECT seq FROM links AS this WHERE {} ORDER BY started_us LIMIT 1) FROM {} AS wanted"
        chosen = " UNION ALL ".join(
            first.format(condition.format("= wanted.value"), values)
            if only_first
            else f"SELECT seq FROM links AS this WHERE {condition.format('IN ?')}"
            for condition, values in (
                (of_run, self._db.texts),
                (of_root, self._db.numbers),
                (of_caller, self._db.numbers),
            )
        )
        source = _where(f"seq IN ({chosen}) ORDER BY started_us, rank, id {ALL}")
        for run, root, *values in self._rows(f"run, {_RUN_ROOT}, {columns}", source, by_run_id, by_root, by_root):
            yield by_run_id[run] if run else by_root[root], values


def _where(condition: str) -> str:
    return f"(SELECT * FROM links WHERE {condition})"
