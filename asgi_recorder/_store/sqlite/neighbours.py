"""An `Index` of just those records of a file that some links depend on. It lives for one question, and blocks.

A link notes the keys that it was worked out from. The records under those keys are added, and the link is worked out
again, until it has seen all that it would see in an index of the whole file.
"""

from collections.abc import Collection, Iterable

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.index import Index, Step
from asgi_recorder._conversations.table import CROWD, keys_of, likely_keys_of
from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.indexer import REACH_RECORDS, SMALL_FILE_RECORDS, Indexer
from asgi_recorder._store.sqlite.link_keys import held_key, shared_contexts, sought_key
from asgi_recorder._store.sqlite.reading import find_places

_MAX_SEEKERS = 1024
"""Of one fingerprint. Only the earliest of more can be found to continue the exchange that has it."""
_BLOCK_RECORDS = 32


class Neighbours:
    def __init__(self, indexer: Indexer) -> None:
        self._indexer, self.index = indexer, Index()
        self.seqs: dict[str, int] = {}
        self._digests: dict[str, Digest] = {}
        self._loaded: set[int] = set()
        self._covered_blocks: set[int] = set()
        self._fetched_keys: set[int] = set()
        self._settled: set[str] = set()
        """The exchanges whose parents are known."""
        self._expanded: set[str] = set()
        """Those whose children are."""

    def load_ids(self, ids: Collection[str]) -> list[str]:
        """Returns those that the file has."""
        with self._indexer.file.connection() as db:
            places = find_places(db, ids)
        self.load(seq for _, seq in places.values())
        return [id for id in ids if id in self.seqs]

    def load(self, seqs: Iterable[int]) -> list[str]:
        """Returns the ids of those that are new."""
        ids = []
        for seq, id, digest in self._indexer.digests(set(seqs) - self._loaded):
            self._loaded.add(seq)
            self._insert(id, seq, digest)
            ids.append(id)
        return ids

    def link_conversations_of(self, ids: Collection[str]) -> None:
        """Of loaded records. The index then has all exchanges of their conversations."""
        self._expand(set(ids) - self._expanded)
        while unseen := set(self.index.conversation_of(*ids)) - self._expanded:
            self._settle(unseen)
            self._expand(set(self.index.conversation_of(*ids)) - self._expanded)

    def steps(self, ids: Collection[str]) -> list[Step]:
        """Of linked conversations. To tell a repeat, the first exchange that sent each prompt is loaded."""
        prompts = {held_key(self._digests[id].prompt.whole) for id in ids}
        found = self._indexer.keys.find(prompts, self._indexer.state.first_seq, limit=1)
        self.load(seq for seqs in found.values() for seq in seqs)
        return list(map(self.index.step, ids))

    def step_of(self, stored: Stored, against: Stored | None) -> Step:
        """Also of records that are not in the file."""
        for one in filter(None, (stored, against)):
            if not self.load_ids([one.id]):
                self._insert(one.id, self._indexer.state.last_seq + 1, self._indexer.digest_of(one))
        self._settle([stored.id])
        if against:
            self.link_conversations_of([stored.id])
        elif parent := self.index.step(stored.id).previous_id:
            self._settle(self._load_seekers([parent]))
        self.steps([stored.id])
        return self.index.step_of(stored, against)

    def _insert(self, id: str, seq: int, digest: Digest) -> None:
        self.seqs[id], self._digests[id] = seq, digest
        self.index.insert(id, digest)

    def _expand(self, waiting: set[str]) -> None:
        while waiting:
            self._settle(waiting)
            self._settle(self._load_seekers(waiting, is_across_gaps=True))
            self._expanded |= waiting
            # An exchange that was only looked at may seem to be a child, for want of its true parent.
            self._settle(self.index.relatives_of(waiting))
            waiting = self.index.relatives_of(waiting) - self._expanded

    def _settle(self, ids: Iterable[str]) -> None:
        ids = [id for id in ids if id not in self._settled]
        likely = {id: keys for id in ids if (keys := likely_keys_of(self._digests[id]))}
        self._cover(likely, -REACH_RECORDS)
        keys = set[int]().union(*likely.values())
        while likely:
            self._fetch(keys - self._fetched_keys)
            if (keys := self.index.keys_read_by(likely)) <= self._fetched_keys:
                break
        self._settled.update(ids)

    def _fetch(self, keys: set[int]) -> None:
        found = self._find_holders(keys)
        for key in keys:
            if len(found[key]) > CROWD:
                self.index.note_crowd(key)
        self.load(seq for seqs in found.values() if len(seqs) <= CROWD for seq in seqs)
        self._fetched_keys |= keys

    def _load_seekers(self, ids: Collection[str], is_across_gaps: bool = False) -> list[str]:
        """The exchanges that look for a fingerprint which one of these has, and which is not that of a crowd."""
        self._cover(ids, REACH_RECORDS)
        held = {key for id in ids for key in keys_of(self._digests[id])}
        if is_across_gaps:
            held.update(context for id in ids for context in shared_contexts(self._digests[id])[:1])
        holders = self._find_holders(held)
        keys = [sought_key(key) for key, seqs in holders.items() if len(seqs) <= CROWD]
        found = self._indexer.keys.find(keys, self._indexer.state.first_seq, _MAX_SEEKERS)
        return self.load(seq for seqs in found.values() for seq in seqs)

    def _find_holders(self, keys: set[int]) -> dict[int, list[int]]:
        found = self._indexer.keys.find(set(map(held_key, keys)), self._indexer.state.first_seq, CROWD + 1)
        return {key: found[held_key(key)] for key in keys}

    def _cover(self, ids: Collection[str], reach: int) -> None:
        """Has the records indexed that follow these, or with a negative reach those that come before them."""
        indexer = self._indexer
        if indexer.is_whole or not ids:
            return
        if indexer.state.records <= SMALL_FILE_RECORDS:
            seqs, state = [self.seqs[id] for id in ids], indexer.state
            low, high = (min(seqs), state.last_seq) if reach > 0 else (state.first_seq, state.last_seq)
            if indexer.cover(low, high):
                self._fetched_keys.clear()
            return
        blocks: set[int] = set()
        for id in ids:
            low, high = sorted((self.seqs[id], self.seqs[id] + reach))
            blocks.update(range(low // _BLOCK_RECORDS, high // _BLOCK_RECORDS + 1))
        for block in sorted(blocks - self._covered_blocks):
            if indexer.cover(block * _BLOCK_RECORDS, (block + 1) * _BLOCK_RECORDS - 1):
                self._fetched_keys.clear()
        self._covered_blocks |= blocks
