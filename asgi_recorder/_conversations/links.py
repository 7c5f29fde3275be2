"""Chooses the exchange that a request continues. A false link is worse than none, so a tie gives none.

A reply is recognised by a random id, or by what it said together with what it was asked. The less of its history a
request still shares with a stored exchange, the more of the reply must agree, and the reply must be the only such one.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from asgi_recorder._conversations.digest import Digest, Reply
from asgi_recorder._conversations.fingerprints import Said
from asgi_recorder._conversations.layout import Group

CROWD = 32
"""A fingerprint that more exchanges than this have tells nothing."""
GREETINGS = 2
"""The same for a short first question and its answer, which many users share by chance."""
THRESHOLDS = (2, GREETINGS + 1, CROWD + 1)
"""When a fingerprint's exchanges come to number these, the links to them may change."""

_MAX_FOLLOWERS = 8
_SHORT_QUESTION = 48
_GREETING = 12
_TELLING_ALONE = 48
_TELLING_WITH_SUPPORT = 16
_TELLING_ACROSS_RUNS = 200

# One table holds every kind of key. These set apart the kinds that are made from the same hash.
_CONTEXT, _REPLY_ID, _FOLLOWS = 1, 2, 3


class Entry:
    """A record in the index."""

    __slots__ = ("children", "depth", "digest", "id", "order", "parent")

    def __init__(self, id: str, digest: Digest) -> None:
        self.id, self.digest = id, digest
        # Files may have whole seconds, within which a shorter history came first, and then a lower number.
        self.order = (digest.started_at, digest.is_fetch, digest.groups, len(id), id)
        self.parent: Entry | None = None
        self.depth: int | None = None
        """How many groups of its history follow the parent's reply. `None` if it names its parent by an id."""
        self.children: tuple[Entry, ...] = ()

    def keys(self) -> set[int]:
        digest = self.digest
        keys = {digest.prompt, digest.reply_id and digest.reply_id ^ _REPLY_ID}
        if digest.replies and digest.asked:
            keys.add(digest.asked[-1].context ^ _CONTEXT)
        if digest.groups == 3 and digest.recent[1].is_said:
            keys.add(digest.recent[1].context ^ _FOLLOWS)
        for reply in digest.replies:
            keys.update(reply.said.ids, reply.said.keys(), _narrowed(reply.continuation, digest), [reply.continuation])
        return keys - {0}


Table = dict[int, list[Entry]]


class Link(NamedTuple):
    parent: Entry | None = None
    depth: int | None = None
    is_settled: bool = True
    """False if it could change when an exchange other than its parent comes or goes."""


class _Rank(NamedTuple):
    has_id: bool
    is_same_context: bool
    is_same_outline: bool
    is_same_run: bool
    is_whole: bool
    agreed_groups: int
    weight: int
    labels: int
    is_same_sender: bool


class _Unclear(Exception):
    """The history holds a stored reply, but it cannot be told whose."""


def link_of(entry: Entry, table: Table) -> Link:
    """Reads only the links of the entries before it."""
    search = _Search(entry, table)
    try:
        parent, depth = search.parent()
    except _Unclear:
        return Link(is_settled=False)
    # A reply that was fetched later belongs to the request that asked for it.
    if parent and parent.digest.is_fetch and parent.parent:
        parent = parent.parent
    return Link(parent, depth, search.is_settled)


def _narrowed(continuation: int, digest: Digest) -> list[int]:
    return [continuation ^ key for key in (digest.run, digest.sender) if key]


class _Search:
    def __init__(self, entry: Entry, table: Table) -> None:
        self._entry, self._digest, self._table = entry, entry.digest, table
        self.is_settled = True

    def parent(self) -> tuple[Entry | None, int | None]:
        digest = self._digest
        if named := digest.reply_id if digest.is_fetch else digest.previous_reply_id:
            return self._named(named), None
        depths = range(int(not digest.last.is_said), digest.groups, 2)
        for depth, context in zip(depths, digest.contexts(), strict=False):
            if found := self._parent_at(depth, context):
                return found, depth
        return None, None

    def _named(self, reply_id: int) -> Entry | None:
        found = self._earlier([reply_id ^ _REPLY_ID], limit=None)
        self.is_settled = len(found) <= 1
        asking = [entry for entry in found if not entry.digest.is_fetch]
        if len(asking) > 1:  # a server that repeats its ids
            asking = [entry for entry in asking if entry.digest.run == self._digest.run]
            return asking[0] if len(asking) == 1 else None
        return min(asking or found, key=lambda entry: entry.order, default=None)

    def _parent_at(self, depth: int, context: int) -> Entry | None:
        """The exchange whose reply is this far from the end of the history."""
        digest = self._digest
        history = digest.recent[: max(0, len(digest.recent) - depth)]
        said = history[-1].said if history else ()
        is_opening = digest.groups - depth == 2 and len(history) == 2
        asked_size = history[0].question.size if is_opening and history[0].question else _SHORT_QUESTION
        limit = GREETINGS if asked_size < _SHORT_QUESTION else CROWD
        is_crowded = len(self._table.get(context, ())) > limit or (asked_size < _GREETING and self._is_mobbed(context))
        if asked_size < _GREETING or is_crowded:
            self.is_settled = False

        with_id = self._earlier(id for one in said for id in one.ids)
        twins = self._earlier([context])
        if is_crowded:
            twins = self._earlier([context ^ digest.run] if digest.run else [])
            if len(self._table.get(context ^ digest.sender, ())) < len(self._table.get(context, ())):
                twins += self._earlier([context ^ digest.sender], limit)
        if not history:
            ranked = [(_Rank(False, True, True, self._is_same_run(twin), True, 0, 0, 0, False), twin) for twin in twins]
            return self._best([pair for pair in ranked if not self._is_other_run(pair[1])], limit)
        for one in said:
            if found := self._best(self._ranked([*with_id, *twins], one, history), limit):
                return found
        if is_crowded:
            raise _Unclear
        asked_alike = self._earlier([history[-2].context ^ _CONTEXT] if len(history) > 1 else [])
        for one in said:
            if found := self._best(self._ranked([*asked_alike, *self._earlier(one.keys())], one, history), limit):
                return found
        return None

    def _is_mobbed(self, context: int) -> bool:
        """So many ways on from one greeting are other users', whose own greetings are not stored."""
        return len(self._table.get(context ^ _FOLLOWS, ())) > _MAX_FOLLOWERS

    def _earlier(self, keys: Iterable[int], limit: int | None = CROWD) -> list[Entry]:
        found: list[Entry] = []
        for key in keys:
            entries = self._table.get(key, ())
            if limit and len(entries) > limit:
                self.is_settled = False
            else:
                found += [entry for entry in entries if entry.order < self._entry.order]
        return found

    def _ranked(self, entries: list[Entry], said: Said, history: tuple[Group, ...]) -> list[tuple[_Rank, Entry]]:
        ranked = []
        for entry in dict.fromkeys(entries):
            ranks = [rank for reply in entry.digest.replies if (rank := self._rank(entry, reply, said, history))]
            ranked += [(max(ranks), entry)] if ranks else []
        return ranked

    def _rank(self, entry: Entry, reply: Reply, said: Said, history: tuple[Group, ...]) -> _Rank | None:
        """`None` if `said`, which ends `history`, is not this reply."""
        has_id = not set(said.ids).isdisjoint(reply.said.ids)
        # A client that makes up ids makes them in its own way. One like the server's is that of another reply.
        if not has_id and not set(said.shapes).isdisjoint(reply.said.shapes):
            return None
        text = max((one.agreement(other) for one in said.texts for other in reply.said.texts), default=0)
        calls = sum(size for _, size in set(said.calls) & set(reply.said.calls))
        labels = len(set(said.labels) & set(reply.said.labels))
        ours, theirs = history[:-1], entry.digest.asked
        is_same_context = bool(ours and theirs) and ours[-1].context == theirs[-1].context
        is_same_outline = bool(ours and theirs) and ours[-1].outline == theirs[-1].outline
        agreed = list(_agreeing(ours, theirs))
        is_whole = history[-1].context == reply.continuation
        rank = _Rank(
            has_id,
            is_same_context,
            is_same_outline,
            self._is_same_run(entry),
            is_whole,
            len(agreed),
            text + calls,
            labels,
            entry.digest.sender == self._digest.sender,
        )
        if has_id:
            return rank
        our_ids, their_ids = ({id for group in own for one in group.said for id in one.ids} for own in (ours, theirs))
        if text + calls and our_ids & their_ids:
            return rank
        if self._is_other_run(entry) and (text < _TELLING_ACROSS_RUNS or self._is_common(reply)):
            return None
        if is_same_context:
            return rank if text or calls or (labels and not (said.texts and reply.said.texts)) else None
        if not text + calls or self._has_other_past(entry, len(self._digest.recent) - len(history)):
            return None
        self.is_settled = False
        is_trimmed = len(agreed) == len(ours) and len(agreed) > 0
        if self._is_common(reply) and not (rank.is_same_run and agreed) and not (is_trimmed and len(agreed) >= 3):
            return None
        # Many calls are alike, so they count for less than text.
        weight = text + calls // 2 + sum(group.question.size for group in agreed if group.question)
        is_supported = bool(agreed) or rank.is_same_run or _is_edited(ours, theirs)
        is_enough = text + calls // 2 >= _TELLING_ALONE or (is_supported and weight >= _TELLING_WITH_SUPPORT)
        return rank if is_enough or is_same_outline or len(agreed) >= 2 else None

    def _best(self, ranked: list[tuple[_Rank, Entry]], limit: int) -> Entry | None:
        if not ranked:
            return None
        top = max(rank for rank, _ in ranked)
        best = list(dict.fromkeys(entry for rank, entry in ranked if rank == top))
        if len(best) == 1:
            return best[0]
        self.is_settled = False
        # The same request was sent again and got the same reply, or one reply was fetched twice.
        is_one_conversation = best[0].parent and all(entry.parent is best[0].parent for entry in best)
        if is_one_conversation or top.is_same_run:
            return max(best, key=lambda entry: entry.order)
        # A run that is played again gets the same replies. Those of the earlier run have been continued already.
        waiting = [entry for entry in best if not any(map(self._has_answered, entry.children))]
        if len(waiting) == 1 and top.is_same_context and limit == CROWD:
            return waiting[0]
        raise _Unclear

    def _has_answered(self, child: Entry) -> bool:
        return child.order < self._entry.order and bool(child.digest.replies)

    def _is_same_run(self, entry: Entry) -> bool:
        return entry.digest.run == self._digest.run != 0

    def _is_other_run(self, entry: Entry) -> bool:
        return 0 != entry.digest.run != self._digest.run != 0

    def _is_common(self, reply: Reply) -> bool:
        """Whether some other exchange said the same."""
        keys = [*(text.whole for text in reply.said.texts[:1]), *(call for call, _ in reply.said.calls)]
        is_common = all(len(self._table.get(key, ())) > 1 for key in keys)
        self.is_settled &= not is_common
        return is_common

    def _has_other_past(self, entry: Entry, depth: int) -> bool:
        """Whether, before this depth, the history holds a stored reply as it was, and that entry's history does not."""
        self.is_settled = False
        for context in self._digest.contexts()[depth // 2 + 1 :]:
            if found := self._table.get(context):
                return entry not in found and context not in entry.digest.contexts()
        return False


def _agreeing(ours: tuple[Group, ...], theirs: tuple[Group, ...]) -> Iterator[Group]:
    """The groups that two histories end with alike."""
    for one, other in zip(reversed(ours), reversed(theirs), strict=False):
        if one.gist != other.gist:
            return
        yield one


def _is_edited(ours: tuple[Group, ...], theirs: tuple[Group, ...]) -> bool:
    """Whether the last questions of two histories begin or end alike."""
    one, other = (groups[-1].question if groups else None for groups in (ours, theirs))
    return bool(one and other and sum(one.shared_ends(other)) >= max(8, min(one.size, other.size, 64) // 3))
