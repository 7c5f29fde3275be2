"""The links between a set of records. They are the same in whatever order the records came and went."""

import bisect
import heapq
import math
from collections.abc import Collection, Container, Iterable
from time import perf_counter
from typing import Any, NamedTuple

from asgi_recorder._conversations.digest import Digest, digest_of
from asgi_recorder._conversations.layout import Group, Scanner
from asgi_recorder._conversations.links import THRESHOLDS, Entry, Link, Table, link_of
from asgi_recorder._records.record import Stored


class Step(NamedTuple):
    """An exchange's place in its conversation, as it was when it was asked for."""

    id: str
    digest: Digest
    previous_id: str | None = None
    previous: Digest | None = None
    depth: int | None = None
    """How many groups of its history follow the previous reply. `None` if that is not in its history."""
    is_repeated: bool = False
    is_retry: bool = False
    """Whether its own conversation has had this request already, or for a fetch this reply."""

    @property
    def sent_back(self) -> Group | None:
        """The previous reply in its history, if that is among the recent groups."""
        recent = self.digest.recent
        return recent[-1 - self.depth] if self.depth is not None and self.depth < len(recent) else None

    def count_new(self, field: str) -> int:
        """How many of a `Group`'s `turns` or `failures` its request brings."""
        count: int = 0 if self.is_retry else getattr(self.digest.last, field)
        if self.previous and self.depth is not None:
            count -= getattr(self.sent_back or self.previous.last, field)
            if field == "turns" and not self.sent_back:
                count -= 1
        return max(0, count)


class Index:
    """It holds ids, hashes and counts. One thread at a time may use it."""

    def __init__(self, records: Iterable[Stored] = ()) -> None:
        self.scanner = Scanner()
        self._entries: dict[str, Entry] = {}
        self._in_order: list[Entry] = []
        self._table: Table = {}
        self._stale: set[Entry] = set()
        self._stale_from: tuple[Any, ...] | None = None
        """The order of the earliest entry added since the last linking."""
        self._unsettled: set[Entry] = set()
        self._queue: list[tuple[Any, ...]] = []
        self._has_changed = False
        for stored in records:
            self.add(stored)

    def __contains__(self, id: str) -> bool:
        return id in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def ids(self) -> Collection[str]:
        return self._entries.keys()

    def add(self, stored: Stored) -> None:
        """A finished record. It takes the place of one with the same id."""
        self.insert(stored.id, digest_of(stored, self.scanner))

    def insert(self, id: str, digest: Digest) -> None:
        self.remove(id)
        self._entries[id] = entry = Entry(id, digest)
        bisect.insort(self._in_order, entry, key=_order)
        for key in entry.keys():  # noqa: SIM118
            entries = self._table.setdefault(key, [])
            entries.append(entry)
            self._note_size(entries, len(entries))
        self._stale_from = min(self._stale_from or entry.order, entry.order)
        self._has_changed = True

    def remove(self, id: str) -> None:
        if (entry := self._entries.pop(id, None)) is None:
            return
        del self._in_order[bisect.bisect_left(self._in_order, entry.order, key=_order)]
        for key in entry.keys():  # noqa: SIM118
            entries = self._table[key]
            self._note_size(entries, len(entries))
            entries.remove(entry)
            if not entries:
                del self._table[key]
        self._stale.update(_descendants(entry, 2))
        self._set_link(entry, Link())
        self._stale.discard(entry)
        self._has_changed = True

    def link(self, seconds: float = math.inf) -> bool:
        """Brings the links up to date, as each question does. False if the time ran out first."""
        deadline = perf_counter() + seconds
        if self._has_changed:
            first = bisect.bisect_left(self._in_order, self._stale_from or (math.inf,), key=_order)
            self._stale.update(self._in_order[first:], self._unsettled)
            self._queue = sorted(entry.order for entry in self._stale)
            self._stale_from, self._has_changed = None, False
        while self._queue:
            if perf_counter() > deadline:
                return False
            if (entry := self._entries.get(heapq.heappop(self._queue)[-1])) is not None:
                self._set_link(entry, link_of(entry, self._table))
                self._stale.discard(entry)
        self._stale.clear()
        return True

    def conversations(
        self, matching: Container[str] | None = None, limit: int | None = None, before: str | None = None
    ) -> list[list[str]]:
        """The ids of each, oldest first, without the exchanges that are no conversation, such as embeddings.

        Of those that have a `matching` exchange and began before the conversation of `before`: the newest `limit`.
        """
        self.link()
        found: list[list[str]] = []
        places: dict[Entry | None, list[str]] = {}
        for entry in self._in_order:
            if entry.parent is None:
                found.append([])
            places[entry] = places[entry.parent] if entry.parent else found[-1]
            places[entry].append(entry.id)
        if before is not None:
            found = found[: next((at for at, ids in enumerate(found) if before in ids), 0)]
        found = [ids for ids in found if len(ids) > 1 or self._entries[ids[0]].digest.is_listed]
        if matching is not None:
            found = [ids for ids in found if any(id in matching for id in ids)]
        return found[-limit:] if limit else found

    def conversation_of(self, *ids: str) -> list[str]:
        """The ids of all exchanges in the conversations of these, oldest first. Unknown ids are passed over."""
        self.link()
        found: set[Entry] = set()
        for entry in map(self._entries.get, ids):
            if entry and entry not in found:
                while entry.parent:
                    entry = entry.parent
                found.update([entry], _descendants(entry))
        return [entry.id for entry in sorted(found, key=_order)]

    def step(self, id: str) -> Step:
        self.link()
        return self._step(self._entries[id])

    def step_of(self, stored: Stored, against: Stored | None = None) -> Step:
        """Also of a record that is not in the index, such as one in flight. With `against`, as if it continued that."""
        step = self._own_step(stored)
        if against is None:
            return step
        before = self._own_step(against).digest
        if step.previous_id != against.id:
            depth = max(0, step.digest.groups - before.groups - 1)
            step = Step(step.id, step.digest, against.id, before, depth)
        is_same = step.digest.prompt == before.prompt != 0
        return step._replace(is_repeated=is_same, is_retry=is_same)

    def _own_step(self, stored: Stored) -> Step:
        if stored.id in self._entries:
            return self.step(stored.id)
        self.link()
        entry = Entry(stored.id, digest_of(stored, self.scanner))
        entry.parent, entry.depth, _ = link_of(entry, self._table)
        return self._step(entry)

    def _step(self, entry: Entry) -> Step:
        digest, parent = entry.digest, entry.parent
        is_repeated = any(other.order < entry.order for other in self._table.get(digest.prompt, ()))
        if parent is None:
            return Step(entry.id, digest, is_repeated=is_repeated)
        if digest.is_fetch:
            earlier = [other for other in (parent, *parent.children) if other.order < entry.order]
            said = [reply.said for reply in digest.replies]
            is_retry = any([reply.said for reply in other.digest.replies] == said for other in earlier)
            return Step(entry.id, digest, parent.id, parent.digest, None, True, is_retry)
        is_retry = is_repeated and any(
            other.order < entry.order and other.digest.prompt == digest.prompt for other in parent.children
        )
        return Step(entry.id, digest, parent.id, parent.digest, entry.depth, is_repeated, is_retry)

    def _note_size(self, entries: list[Entry], size: int) -> None:
        if size in THRESHOLDS:
            self._stale.update(child for entry in entries for child in entry.children)

    def _set_link(self, entry: Entry, link: Link) -> None:
        if entry.parent is not link.parent:
            if entry.parent:
                entry.parent.children = tuple(child for child in entry.parent.children if child is not entry)
            if link.parent:
                link.parent.children += (entry,)
        entry.parent, entry.depth = link.parent, link.depth
        if link.is_settled:
            self._unsettled.discard(entry)
        else:
            self._unsettled.add(entry)


def _order(entry: Entry) -> tuple[Any, ...]:
    return entry.order


def _descendants(entry: Entry, generations: float = math.inf) -> list[Entry]:
    found: list[Entry] = []
    latest = [entry]
    while latest and generations > 0:
        latest, generations = [child for one in latest for child in one.children], generations - 1
        found += latest
    return found
