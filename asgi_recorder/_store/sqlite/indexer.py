"""Makes the digests of a file's records, and keeps their keys. One thread uses it, and every call blocks.

The newest records and those near the ones that a reader asks about come first, so a large file answers at once.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from asgi_recorder._conversations.digest import Digest, digest_of
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.table import keys_of, keys_sought_by
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.link_keys import (
    Change,
    KeysInFile,
    TemporaryKeys,
    held_key,
    shared_contexts,
    sought_key,
)
from asgi_recorder._store.sqlite.problems import Unavailable
from asgi_recorder._store.sqlite.reading import State, read_numbers, read_records

SMALL_FILE_RECORDS = 5000
"""A file of no more is indexed as far as an answer could depend on it."""
REACH_RECORDS = 128
"""Of a larger one, at least this many records on each side of those in the answer."""

_MAX_DIGESTS = 2048
_BATCH_RECORDS = 32
_WINDOW_RECORDS = 2000
_WRITE_TRIES = 8


class Indexer:
    """Its methods raise `Unavailable` if the file cannot be read."""

    def __init__(self, file: DatabaseFile, write: Callable[[Change], None], scanner: Scanner, faults: Faults) -> None:
        self.file, self.scanner, self._faults = file, scanner, faults
        self._in_file = KeysInFile(file, write)
        self.keys = self._in_file
        self.state = State("", 1, 0, 0, 0, 0, 0, 0)
        self._digests: OrderedDict[int, tuple[str, Digest]] = OrderedDict()
        """Those that were used last, each with its record's id."""
        self._missing = 0
        self._next_seq = 0
        """Where the walk through the file goes on, downwards."""

    @property
    def is_whole(self) -> bool:
        return self._missing <= 0

    def update(self, state: State) -> None:
        before, self.state = self.state, state
        if (state.epoch, state.deletions) != (before.epoch, before.deletions):
            self.forget()
        for seq in [seq for seq in self._digests if seq < state.first_seq]:
            del self._digests[seq]
        if state.last_seq != before.last_seq or self._next_seq < state.first_seq:
            self._next_seq = state.last_seq
        self._missing = state.records - self._count_keys()

    def forget(self) -> None:
        """What it holds in this process. The keys in the file go with their records."""
        self._digests.clear()
        self.scanner.clear()
        self.keys, self._next_seq = self._in_file, self.state.last_seq

    def digests(self, seqs: Iterable[int]) -> Iterator[tuple[int, str, Digest]]:
        """With their numbers and ids, in order. Those that have gone are left out."""
        seqs = sorted(seq for seq in seqs if seq >= self.state.first_seq)
        unknown = [seq for seq in seqs if seq not in self._digests]
        for seq in seqs:
            if known := self._digests.get(seq):
                self._digests.move_to_end(seq)
                yield seq, *known
        for seq, stored in self.records(unknown):
            self._digests[seq] = known = stored.id, self.digest_of(stored)
            if len(self._digests) > _MAX_DIGESTS:
                self._digests.popitem(last=False)
            yield seq, *known

    def digest_of(self, stored: Stored) -> Digest:
        try:
            return digest_of(stored, self.scanner)
        except Exception as error:  # one record must not cost every conversation
            self._faults.report("internal", error)
            return Digest(stored.started_at)

    def records(self, seqs: list[int], with_bodies: bool = True) -> Iterator[tuple[int, Stored]]:
        done = 0
        while done < len(seqs):
            with self.file.connection() as db:
                page = read_records(db, seqs[done : done + _BATCH_RECORDS], with_bodies)
            done += len(page)
            yield from ((seq, stored) for seq, stored in page.items() if stored)

    def cover(self, low: int, high: int) -> bool:
        """Indexes the records with these numbers and those between. True if any was new."""
        missing = [] if self.is_whole else self._missing_between(low, high)
        for start in range(0, len(missing), _BATCH_RECORDS):
            self._add(missing[start : start + _BATCH_RECORDS])
        return bool(missing)

    def advance(self) -> bool:
        """Indexes a few more records, the newest first. False when there are no more."""
        if self.is_whole or self._next_seq < self.state.first_seq:
            self._missing = 0
            return False
        low = self._next_seq - _WINDOW_RECORDS
        batch = self._missing_between(low, self._next_seq)[-_BATCH_RECORDS:]
        self._add(batch)
        self._next_seq = (batch[0] if len(batch) == _BATCH_RECORDS else low) - 1
        return True

    def _count_keys(self) -> int:
        if isinstance(self.keys, TemporaryKeys):
            self.keys.remove_below(self.state.first_seq)
            return self.keys.count() or 0
        count = self.keys.count()
        if count is None and not self.file.is_read_only and self._try_to_write(self.keys.create):
            return 0
        if count is None or (self.file.is_read_only and count < self.state.records):
            self._use_temporary_keys()
            return 0
        # Records that have expired, and are not yet removed, are in the file's count but not in the state's.
        return count - len(self.keys.numbers(0, self.state.first_seq - 1))

    def _use_temporary_keys(self) -> None:
        self.keys, self._missing, self._next_seq = TemporaryKeys(), self.state.records, self.state.last_seq

    def _missing_between(self, low: int, high: int) -> list[int]:
        low, high = max(low, self.state.first_seq), min(high, self.state.last_seq)
        if low > high:
            return []
        with self.file.connection() as db:
            stored = read_numbers(db, low - 1, high - low + 1)
        known = self.keys.numbers(low, high)
        return [seq for seq in stored if seq <= high and seq not in known]

    def _add(self, seqs: list[int]) -> None:
        keys = {
            seq: {
                *map(held_key, keys_of(digest)),
                *map(sought_key, (*keys_sought_by(digest), *shared_contexts(digest))),
            }
            for seq, _, digest in self.digests(seqs)
        }
        if keys and not self._try_to_write(lambda: self.keys.add(keys)):
            self._use_temporary_keys()
            self.keys.add(keys)
        self._missing -= len(keys)

    def _try_to_write(self, write: Callable[[], None]) -> bool:
        for _ in range(_WRITE_TRIES):
            try:
                write()
            except Unavailable as problem:
                if not problem.is_busy:
                    return False
                time.sleep(0.01)
            else:
                return True
        return False
