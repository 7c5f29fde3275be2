"""The links between a set of records. They are the same in whatever order the records came and went.

Each link notes the keys that it was worked out from. When a record comes or goes, only the links that read one of its
keys are worked out again.
"""

import bisect
import heapq
import math
from collections.abc import Container, Iterable
from time import perf_counter

from asgi_recorder._conversations.digest import Digest, digest_of
from asgi_recorder._conversations.links import Link, link_of
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.steps import Step as Step
from asgi_recorder._conversations.table import CROWD, Entry, Order, Table, keys_of, links_key, order_of
from asgi_recorder._record.record import Stored


class Index:
    """It holds ids, hashes and counts. One thread at a time may use it."""

    def __init__(self, records: Iterable[Stored] = ()) -> None:
        self.scanner = Scanner()
        self._entries: dict[str, Entry] = {}
        self._in_order: list[Entry] = []
        self._table = Table()
        self._readers = Table()
        """By each key, the entries whose links depend on it."""
        self._stale: dict[Order, Entry] = {}
        self._stale_heap: list[Order] = []
        for stored in records:
            self.add(stored)

    def add(self, stored: Stored) -> None:
        """A finished record. It takes the place of one with the same id."""
        self.scanner.indexed_records = len(self._entries)
        self.insert(stored.id, digest_of(stored, self.scanner))

    def insert(self, id: str, digest: Digest) -> None:
        self.remove(id)
        self._entries[id] = entry = Entry(id, digest)
        bisect.insort(self._in_order, entry, key=order_of)
        self._note_change(keys := keys_of(digest))
        self._table.add(keys, entry)
        self._mark_stale(entry)

    def remove(self, id: str) -> None:
        if (entry := self._entries.pop(id, None)) is None:
            return
        del self._in_order[bisect.bisect_left(self._in_order, entry.order, key=order_of)]
        self._table.remove(keys := keys_of(entry.digest), entry)
        self._note_change(keys)
        self._set_link(entry, Link(None, None, ()))
        self._stale.pop(entry.order, None)

    def link(self, seconds: float = math.inf) -> bool:
        """Brings the links up to date, as each question does. False if the time ran out first."""
        deadline = perf_counter() + seconds
        while self._stale_heap:
            if perf_counter() > deadline:
                return False
            if entry := self._stale.pop(heapq.heappop(self._stale_heap), None):
                self._set_link(entry, link_of(entry, self._table))
        return True

    def conversations(
        self, matching: Container[str] | None = None, limit: int | None = None, before: str | None = None
    ) -> list[list[str]]:
        """The ids of each, oldest first, without the exchanges that are no conversation, such as embeddings.

        Of those that have a `matching` exchange and began before the conversation of `before`: the newest `limit`.
        """
        self.link()
        end = len(self._in_order)
        if before is not None:
            if before not in self._entries:
                return []
            end = bisect.bisect_left(self._in_order, _line_of(self._entries[before])[-1].order, key=order_of)
        found = []
        for entry in reversed(self._in_order[:end]):
            if entry.parent is None and (entry.children or entry.digest.is_listed):
                ids = [one.id for one in sorted(_tree(entry), key=order_of)]
                if matching is None or any(id in matching for id in ids):
                    found.append(ids)
                if len(found) == limit:
                    break
        return found[::-1]

    def conversation_of(self, *ids: str) -> list[str]:
        """The ids of all exchanges in the conversations of these, oldest first. Unknown ids are passed over."""
        self.link()
        found: set[Entry] = set()
        for entry in map(self._entries.get, ids):
            if entry and entry not in found:
                found.update(_tree(_line_of(entry)[-1]))
        return [entry.id for entry in sorted(found, key=order_of)]

    def relatives_of(self, ids: Iterable[str]) -> set[str]:
        """Their parents and children."""
        self.link()
        entries = [self._entries[id] for id in ids]
        return {other.id for entry in entries for other in (entry.parent, *entry.children) if other}

    def keys_read_by(self, ids: Iterable[str]) -> set[int]:
        """Their links are right if it has all records that have one of these, or has been told of the crowd."""
        self.link()
        return {key for id in ids for key in self._entries[id].keys_read}

    def note_crowd(self, key: int) -> None:
        """More than `CROWD` records have this key, whether or not they are added."""
        self._note_change([key])
        self._table.crowds.add(key)

    def step(self, id: str) -> Step:
        self.link()
        return self._step(self._entries[id])

    def step_of(self, stored: Stored, against: Stored | None = None) -> Step:
        """Also of a record that is not in the index, such as one in flight. With `against`, as if it continued that."""
        self.link()
        entry = self._entry_of(stored)
        step = self._step(entry)
        if against is None:
            return step
        other = self._entry_of(against)
        prompt, other_prompt = entry.digest.prompt, other.digest.prompt
        if step.previous_id != against.id:
            is_descendant = other in _line_of(entry) and not prompt.previous_reply_id
            depth = max(0, prompt.group_count - other_prompt.group_count - 1) if is_descendant else None
            idle_seconds = entry.digest.started_at - other.digest.started_at
            step = Step(entry.id, entry.digest, False, other.id, other.digest, depth, idle_seconds=idle_seconds)
        is_same = prompt.whole == other_prompt.whole if prompt.whole else stored.request == against.request
        return step._replace(is_repeated=is_same, is_retry=is_same)

    def _entry_of(self, stored: Stored) -> Entry:
        if (entry := self._entries.get(stored.id)) is None:
            entry = Entry(stored.id, digest_of(stored, self.scanner))
            entry.parent, entry.depth, _ = link_of(entry, self._table)
        return entry

    def _step(self, entry: Entry) -> Step:
        digest, parent = entry.digest, entry.parent
        is_repeated = any(other.order < entry.order for other in self._table.get(digest.prompt.whole))
        if parent is None:
            return Step(entry.id, digest, is_repeated)
        place = bisect.bisect_left(parent.children, entry.order, key=order_of)
        siblings = [other.digest for other in parent.children[max(0, place - CROWD) : place]]
        if digest.is_fetch:
            is_retry = any(_gists(other) == _gists(digest) for other in (parent.digest, *siblings))
            return Step(entry.id, digest, True, parent.id, parent.digest, None, is_retry)
        siblings = [other for other in siblings if not other.is_fetch]
        is_retry = any(other.prompt.last.context == digest.prompt.last.context for other in siblings)
        idle_seconds = digest.started_at - (siblings[-1] if siblings else parent.digest).started_at
        return Step(entry.id, digest, is_repeated, parent.id, parent.digest, entry.depth, is_retry, idle_seconds)

    def _note_change(self, keys: Iterable[int]) -> None:
        """Called while the entry that comes or goes is not in the table. A crowd stays a crowd."""
        for key in keys:
            if self._table.count(key) <= CROWD:
                for reader in self._readers.get(key):
                    self._mark_stale(reader)

    def _mark_stale(self, entry: Entry) -> None:
        if entry.order not in self._stale:
            self._stale[entry.order] = entry
            heapq.heappush(self._stale_heap, entry.order)

    def _set_link(self, entry: Entry, link: Link) -> None:
        old_keys, new_keys = set(entry.keys_read), set(link.keys_read)
        self._readers.remove(old_keys - new_keys, entry)
        self._readers.add(new_keys - old_keys, entry)
        entry.keys_read, entry.depth = link.keys_read, link.depth
        if entry.parent is link.parent:
            return
        for changed in filter(None, (entry, entry.parent, link.parent)):
            for reader in self._readers.get(links_key(changed)):
                if reader.order > entry.order:
                    self._mark_stale(reader)
        if entry.parent:
            entry.parent.children.remove(entry)
        if link.parent:
            bisect.insort(link.parent.children, entry, key=order_of)
        entry.parent = link.parent


def _line_of(entry: Entry) -> list[Entry]:
    """It and its ancestors, with the root last."""
    line = [entry]
    while parent := line[-1].parent:
        line.append(parent)
    return line


def _tree(root: Entry) -> list[Entry]:
    found = [root]
    for entry in found:
        found += entry.children
    return found


def _gists(digest: Digest) -> list[int]:
    return [reply.said.gist for reply in digest.replies]
