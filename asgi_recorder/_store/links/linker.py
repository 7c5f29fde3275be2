"""Links the records of a backend, and answers from the table of links. Every call blocks, and they come one at a time.

A link is a function of the set of stored records, whatever the order in which they came and went. Each link notes the
keys that its search read. When a record comes or goes, triggers mark the links that read one of its keys as stale, and
those are worked out again. So late records, deletions and a file that is linked from its end are all one case.

The digests of a batch of records are made with no lock held. One transaction then adds them and works out the stale
links. So any number of workers may link one file, and a kill loses one batch.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import groupby
from time import monotonic
from typing import Any, TypeVar

from asgi_recorder._conversations.digest import Digest, digest_of
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.steps import Step, step_against
from asgi_recorder._conversations.table import Entry
from asgi_recorder._conversations.views import Counted, Json, Totals
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.loops import ThreadPace
from asgi_recorder._store.backend import Backend, State, Tables, Unavailable
from asgi_recorder._store.links.private import PrivateTables
from asgi_recorder._store.links.session import Packed, Session
from asgi_recorder._store.links.sqlite import SqliteSession
from asgi_recorder._store.links.table import BATCH_RECORDS, Links, packed
from asgi_recorder._store.sqlite.problems import Cause

T = TypeVar("T")

_MANY_RECORDS = 5000


class Linker:
    def __init__(self, backend: Backend, faults: Faults) -> None:
        self._backend, self._faults, self.scanner = backend, faults, Scanner()
        self._tables: Tables = backend.tables or PrivateTables(backend)
        """Those that answer questions."""
        self._state = State("")
        self.was_far_behind = False
        """Whether the last call found many records of a file unlinked. The newest are then linked first."""

    def advance(self, state: State, seconds: float) -> bool:
        """Works for about this long. True when all the records of `state` are linked."""
        if self._backend.tables is None or self._backend.is_read_only:
            return self.catch_up(state, seconds, 0, state.last_seq)
        self.forget_gone(state)
        if is_done := self._work(self._backend.tables, seconds, 0, state.last_seq):
            self._tables = self._backend.tables
        return is_done

    def catch_up(self, state: State, seconds: float, low: int, high: int) -> bool:
        """As `advance`, for a question about the records from one number to another. It needs no writable tables."""
        self.forget_gone(state)
        if self._tables is self._backend.tables:
            try:
                return self._work(self._tables, seconds, low, high)
            except Unavailable as problem:
                if self._backend.is_remote and problem.is_temporary:  # it has no records to link either
                    raise
            self._tables = PrivateTables(self._backend)
        return self._work(self._tables, seconds, low, high)

    def forget_gone(self, state: State) -> None:
        """Only private tables need it, and not for the oldest records, which `Links.add` removes."""
        before = self._state
        if (state.epoch, state.deletions) != (before.epoch, before.deletions):
            self.scanner.clear()
        if state.epoch != before.epoch:
            self._tables = self._backend.tables or PrivateTables(self._backend)
        may_have_new_gap = state.gaps != before.gaps or (state.holes and state.evicted != before.evicted)
        if may_have_new_gap and self._tables is not self._backend.tables:
            seqs = self._backend.numbers(0, None)
            self._tables.change(lambda db: Links(_session(db)).keep_only(seqs))
        self._state = state

    def ask(self, question: Callable[[Links], T]) -> T:
        with self._tables.connection() as db:
            return question(Links(_session(db)))

    def seqs_of(self, ids: Collection[str]) -> list[int]:
        return [int(seq) for _, seq in self._backend.places(ids).values()]

    def step_of(self, stored: Stored, against: Stored | None) -> Step:
        entry = self._entry_of(max(self.seqs_of([stored.id]), default=0), stored)
        step = self.ask(lambda links: links.step_of(entry))
        if against is None:
            return step
        parents = self.seqs_of([step.previous_id] if step.previous_id else [])
        is_descendant = against.id in (stored.id, *self.ask(lambda links: links.lines_of(parents)))
        return step_against(step, self._entry_of(0, against), is_descendant, stored.request == against.request)

    def totals(self, conversations: Sequence[Sequence[Counted]]) -> list[Json]:
        """Empty for one whose records have all gone."""
        counted = {one.seq: one for own in conversations for one in own}
        owners = {one.seq: index for index, own in enumerate(conversations) for one in own}
        results: list[Json] = [{} for _ in conversations]
        for index, records in groupby(self._read(list(counted), with_bodies=False), lambda pair: owners[pair[0]]):
            totals = Totals()
            for seq, stored in records:
                totals.add(stored, counted[seq], stored.fields())
            results[index] = totals.result()
        return results

    def _work(self, tables: Tables, seconds: float, low: int, high: int) -> bool:
        state, deadline, is_shared = self._state, monotonic() + seconds, tables is self._backend.tables
        low, high = max(low, state.first_seq), min(high, state.last_seq)

        def work_left() -> list[range]:
            """The numbers to add. An empty range stands for other work."""
            with tables.connection() as db:
                if not (session := _session(db)).has_tables():
                    return [range(low, high + 1)]
                links = Links(session)
                return links.missing(low, high) or [range(0)] * links.needs_relinking(state.first_seq)

        spans, is_late = work_left(), False
        count = min(sum(map(len, spans)), self._backend.count_records(state))
        self.was_far_behind = count > _MANY_RECORDS and not self._backend.is_in_memory
        while spans and not is_late:
            if is_shared and self._backend.is_read_only and not self._backend.is_remote:
                raise Unavailable(Cause.READ_ONLY)
            span = spans[-1][-BATCH_RECORDS:] if self.was_far_behind else spans[0]
            tables.change(partial(self._add, *self._entries(span, deadline), is_shared))
            spans, is_late = work_left(), monotonic() > deadline
        return not spans

    def _entries(self, span: range, deadline: float) -> tuple[list[Packed], range]:
        """Of a batch from the start of these numbers, and the numbers that it covers."""
        entries, seqs = [], self._backend.numbers(span.start - 1, BATCH_RECORDS) if span else []
        for seq, stored in self._read([seq for seq in seqs if seq in span], with_bodies=True):
            entries.append(packed(self._entry_of(seq, stored), stored.fields()))
            if monotonic() > deadline:
                return entries, range(span.start, seq + 1)
        return entries, range(span.start, min(span.stop, seqs[-1] + 1)) if seqs else span

    def _entry_of(self, seq: int, stored: Stored) -> Entry:
        try:
            return Entry(seq, stored.id, digest_of(stored, self.scanner))
        except Exception as error:  # one record must not cost every conversation
            self._faults.report("internal", error)
            return Entry(seq, stored.id, Digest(stored.started_at))

    def _add(self, entries: list[Packed], span: range, is_shared: bool, db: Any) -> None:
        state, session = self._state, _session(db)
        if is_shared:  # records may have gone since they were read, and so may the file
            if (seqs := session.stored(span, state)) is None:
                raise Unavailable(Cause.REPLACED, is_temporary=True)
            entries = [entry for entry in entries if entry.seq in seqs]
            if not session.has_tables():
                session.create()
        links = Links(session)
        links.add(entries, span, state.first_seq)
        links.relink()

    def _read(self, seqs: list[int], with_bodies: bool) -> Iterator[tuple[int, Stored]]:
        pace = ThreadPace()
        for page in self._backend.read_pages(seqs, with_bodies):
            for seq, stored in page.items():
                pace.pause_if_due()
                yield seq, stored


def _session(db: Any) -> Session:
    return db if isinstance(db, Session) else SqliteSession(db)
