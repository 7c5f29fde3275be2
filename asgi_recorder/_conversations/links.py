"""Chooses the exchange that a request continues. A false link is worse than none, so a tie gives none.

A reply is recognised by a random id, or by what it said together with what it was asked. The less of its history a
request shares with a stored exchange, the more of the reply must agree, and the reply must be the only such one.
Sizes are bytes of plain text, as `fingerprints.plain` leaves it.

A link depends on the links of earlier exchanges only. But later ones count towards a crowd too, since it is often they
that show that many users go on from one greeting.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from asgi_recorder._conversations.digest import Prompt, Reply
from asgi_recorder._conversations.fingerprints import Said, combine
from asgi_recorder._conversations.layout import Group
from asgi_recorder._conversations.table import (
    CLOCK_SLACK_SECONDS,
    CROWD,
    RETRY,
    Entry,
    Table,
    asked_key,
    failed_key,
    follower_key,
    order_of,
    reply_id_key,
    run_key,
    sender_key,
)
from asgi_recorder._conversations.users import are_different

_SHORT_OPENING_BYTES = 48
_SHORT_OPENING_CROWD = 2
"""Many users share a short first question and its answer by chance, so fewer of those are a crowd."""
_GREETING_BYTES = 12
_GREETING_FOLLOWERS = 8
"""More requests than this after one greeting are other users', whose own greetings are not stored."""

_RETRY_SECONDS, _RETRY_IN_RUN_SECONDS = 120, 3600

_ENOUGH_ALONE = 48
_ENOUGH_WITH_SUPPORT = 16
_ENOUGH_IN_ITS_PLACE = 8
_ENOUGH_ACROSS_RUNS = 64


class Link(NamedTuple):
    parent: Entry | None
    depth: int | None
    """How many groups of the history follow the parent's reply. `None` if the parent is named by an id."""
    keys_read: tuple[int, ...]
    """The link stands while nothing changes under these. A sequence number is the key of its parent and children."""


class _Evidence(NamedTuple):
    """That a turn of a history is a stored reply. The greater is the better, so the strongest kinds come first."""

    has_id: bool = False
    has_earlier_id: bool = False
    is_same_context: bool = False
    is_same_outline: bool = False
    is_same_run: bool = False
    is_whole_reply: bool = False
    same_groups: int = 0
    """How many groups before the reply are alike in the two histories."""
    same_bytes: int = 0
    same_labels: int = 0
    is_verbatim: bool = False
    same_setup: int = 0
    """Of the sender, the model and the tools."""


_Found = list[tuple[_Evidence, Entry]]


class _Unclear(Exception):
    """The history holds a stored reply, but it cannot be told whose."""


def link_of(entry: Entry, table: Table) -> Link:
    search = _Search(entry, table)
    try:
        parent, depth = search.parent()
    except _Unclear:
        parent, depth = None, None
    if parent is None and (tried := search.earlier_try()):
        parent, depth = tried, RETRY
    elif parent and parent.digest.is_fetch:  # the reply belongs to the request that asked for it
        parent = search.parent_of(parent) or parent
    return Link(parent, depth, tuple(search.keys_read))


class _Search:
    """A `history` is the request's recent groups, up to and with the one that is held against stored replies."""

    def __init__(self, entry: Entry, table: Table) -> None:
        self._entry, self._digest, self._prompt, self._table = entry, entry.digest, entry.digest.prompt, table
        self.keys_read: set[int] = set()

    def parent(self) -> tuple[Entry | None, int | None]:
        if named := self._digest.reply_id if self._digest.is_fetch else self._prompt.previous_reply_id:
            return self._with_reply_id(named), None
        for depth, context in self._prompt.said_contexts().items():
            if found := self._parent_at(depth, context):
                return self._latest_descendant(found, depth)
        return None, None

    def earlier_try(self) -> Entry | None:
        """The one that failed with the same request just before, and that no other has tried again."""
        digest = self._digest
        longest = _RETRY_IN_RUN_SECONDS if digest.run else _RETRY_SECONDS
        found = [
            entry
            for entry in (self._earlier([failed_key(digest)]) if digest.asks and not digest.is_fetch else ())
            if -CLOCK_SLACK_SECONDS <= digest.started_at - (entry.digest.failed_at or 0) <= longest
            and not (self._is_other_user(entry) or self._children_of(entry))
        ]
        return found[0] if len(found) == 1 else None

    # The candidates.

    def _with_reply_id(self, reply_id: int) -> Entry | None:
        found = self._earlier([reply_id_key(reply_id)])
        asking = [entry for entry in found if not entry.digest.is_fetch]
        if len(asking) > 1:  # a server that repeats its ids
            asking = [entry for entry in asking if self._is_same_run(entry)]
            return asking[0] if len(asking) == 1 else None
        return min(asking or found, key=order_of, default=None)

    def _parent_at(self, depth: int, context: int) -> Entry | None:
        """The exchange whose reply is this many groups from the end of the history."""
        history = self._prompt.recent_up_to(depth)
        opening = self._opening_size(depth)
        is_short_opening = opening is not None and opening < _SHORT_OPENING_BYTES
        twins, is_crowded = self._twins(context, opening)
        if not history:
            twins = [twin for twin in twins if not self._is_other_user(twin)]
            found = [(_Evidence(is_same_context=True, is_same_run=self._is_same_run(twin)), twin) for twin in twins]
            return self._best([pair for pair in found if not self._is_other_run(pair[1])], is_short_opening)

        all_said = history[-1].said
        likely = self._earlier(id for said in all_said for id in said.ids) + twins
        for said in all_said:
            if best := self._best(self._weigh(likely, said, depth), is_short_opening):
                return best
        if is_crowded:
            raise _Unclear

        asked_alike = self._earlier([asked_key(history[-2].context)]) if len(history) > 1 else []
        for said in all_said:
            possible = asked_alike + self._earlier(said.lookup_keys())
            if best := self._best(self._weigh(possible, said, depth), is_short_opening):
                return best
        return None

    def _twins(self, context: int, opening: int | None) -> tuple[list[Entry], bool]:
        """The exchanges that had this very history and reply, and whether they are a crowd.

        Of a crowd, only those count that have this run's id, or whose sender sets them apart.
        """
        most = _SHORT_OPENING_CROWD if opening is not None and opening < _SHORT_OPENING_BYTES else CROWD
        count = self._count(context)
        is_greeting = opening is not None and opening < _GREETING_BYTES
        if count <= most and not (is_greeting and self._count(follower_key(context)) > _GREETING_FOLLOWERS):
            return self._earlier([context]), False
        twins = self._earlier([run_key(context, self._digest)]) if self._digest.run else []
        own_key = sender_key(context, self._digest)
        if self._count(own_key) <= min(most, count - 1):
            twins += self._earlier([own_key])
        return twins, True

    def _latest_descendant(self, found: Entry, depth: int) -> tuple[Entry, int]:
        """A later reply that tells too little by itself is known by its place, as that of a child of this one."""
        for later in range(depth - 2, -1, -2):
            if not (history := self._prompt.recent_up_to(later)):
                continue
            agreeing = [
                (size, child.order, child)
                for child in self._children_of(found)
                if (size := _best_agreement(history[-1].said, child.digest.replies)) and not self._is_other_user(child)
            ]
            if agreeing:
                found, depth = max(agreeing)[-1], later
        return found, depth

    # The evidence.

    def _weigh(self, entries: list[Entry], said: Said, depth: int) -> _Found:
        found = []
        for entry in dict.fromkeys(entries):
            for reply in entry.digest.replies:
                evidence = self._evidence(entry, reply, said, depth)
                if self._is_enough(evidence, entry, reply, said, depth):
                    found.append((evidence, entry))
        return found

    def _evidence(self, entry: Entry, reply: Reply, said: Said, depth: int) -> _Evidence:
        history, own, other = self._prompt.recent_up_to(depth), self._prompt, entry.digest.prompt
        ours, theirs = history[:-1], other.asked
        return _Evidence(
            has_id=said.shares_id(reply.said),
            has_earlier_id=not _ids_in(ours).isdisjoint(_ids_in(theirs)),
            is_same_context=bool(ours and theirs) and ours[-1].context == theirs[-1].context,
            is_same_outline=bool(ours and theirs) and ours[-1].outline == theirs[-1].outline,
            is_same_run=self._is_same_run(entry),
            is_whole_reply=history[-1].context == reply.context,
            same_groups=len(_alike_at_the_end(ours, theirs)),
            # Many calls are alike, so they count for less than text.
            same_bytes=said.text_agreement(reply.said) + (said.value_agreement(reply.said) + 1) // 2,
            same_labels=len(set(said.labels).intersection(reply.said.labels)),
            is_verbatim=said.verbatim == reply.said.verbatim,
            same_setup=sum(one == other for one, other in zip(_setup_of(own), _setup_of(other), strict=True)),
        )

    def _is_enough(self, evidence: _Evidence, entry: Entry, reply: Reply, said: Said, depth: int) -> bool:
        if evidence.has_id and any(self._count(id) == 1 for id in set(said.ids).intersection(reply.said.ids)):
            return True
        if self._is_other_user(entry):
            return False
        ours, theirs = self._prompt.recent_up_to(depth)[:-1], entry.digest.prompt.asked
        alike = _alike_at_the_end(ours, theirs)
        if said.has_other_ids(reply.said) or any(self._has_other_ids(*pair) for pair in alike):
            return False
        if not evidence.has_id and self._has_other_servers_ids(entry, reply.said, said):
            return False
        if self._is_other_run(entry) and not self._is_enough_across_runs(evidence, reply, depth):
            return False
        if evidence.is_same_context:
            # A call of the same tool will do, since clients rewrite arguments.
            return bool(evidence.same_bytes or (evidence.same_labels and not (said.texts and reply.said.texts)))
        if not evidence.same_bytes:
            return False
        if evidence.has_earlier_id:
            return True
        if self._has_other_past(entry, depth):
            return False

        # The history was edited, trimmed or compacted.
        is_trimmed = 0 < len(alike) == len(ours)
        if self._is_common(reply.said):
            has_telling_past = len(alike) >= 2 and any(self._is_telling(group) for group, _ in alike)
            return has_telling_past or (evidence.is_same_run and len(alike) > 0) or (is_trimmed and len(alike) >= 3)
        if evidence.is_same_outline or len(alike) >= 2:
            return True
        if not ours and evidence.same_labels and said.value_agreement(reply.said):  # trimmed up to a call
            return entry.digest.prompt.setup == self._prompt.setup or evidence.same_bytes >= _ENOUGH_ALONE
        if said.has_same_text(reply.said) and self._is_in_its_place(evidence, entry, depth, is_trimmed):
            return True
        is_same_reply = said.has_same_text(reply.said) or said.value_agreement(reply.said) > 0
        if not (is_same_reply or is_trimmed or self._is_cut_or_extended(said, reply.said)):
            return False
        question_bytes = sum(group.question.size for group, _ in alike if group.question)
        if alike or evidence.is_same_run or _is_edited_question(ours, theirs):
            return evidence.same_bytes + question_bytes >= _ENOUGH_WITH_SUPPORT
        return evidence.same_bytes >= _ENOUGH_ALONE

    def _is_in_its_place(self, evidence: _Evidence, entry: Entry, depth: int, is_trimmed: bool) -> bool:
        """Whether a reply that no other exchange gave is enough, however short, because all around it is as it was."""
        own, other = self._prompt, entry.digest.prompt
        if _setup_of(own) != _setup_of(other):
            return False
        if is_trimmed:
            return True
        if own.group_count - depth - 1 != other.group_count:
            return False
        if evidence.same_groups or _is_edited_question(own.recent_up_to(depth + 1), other.asked):
            return True
        has_setup = own.system_turns or own.setup.tools != combine()
        return evidence.same_bytes >= (_ENOUGH_IN_ITS_PLACE if has_setup else _ENOUGH_WITH_SUPPORT)

    def _is_enough_across_runs(self, evidence: _Evidence, reply: Reply, depth: int) -> bool:
        """Some hosts give each turn a run id of its own, so another id speaks against a link but does not forbid it."""
        if not evidence.is_same_context:
            return evidence.same_bytes >= _ENOUGH_ACROSS_RUNS and not self._is_common(reply.said)
        opening = self._opening_size(depth)
        is_telling = opening is None or opening + evidence.same_bytes >= _ENOUGH_ACROSS_RUNS
        return is_telling and self._count(reply.context) == 1

    def _best(self, found: _Found, is_short_opening: bool) -> Entry | None:
        if not found:
            return None
        top = max(evidence for evidence, _ in found)
        best = list(dict.fromkeys(entry for evidence, entry in found if evidence == top))
        if len(best) == 1:
            return best[0]
        # A request was sent again and got the same reply, or one reply was fetched twice.
        parents = set(map(self.parent_of, best))
        if top.is_same_run or (len(parents) == 1 and None not in parents):
            return max(best, key=order_of)
        # A run that is played again gets the same replies. Those of the earlier run have been continued already.
        waiting = [entry for entry in best if not any(child.digest.replies for child in self._children_of(entry))]
        if len(waiting) == 1 and top.is_same_context and not is_short_opening:
            return waiting[0]
        raise _Unclear

    def _opening_size(self, depth: int) -> int | None:
        """Of the first question, if the group at this depth is the answer to it."""
        history = self._prompt.recent_up_to(depth)
        is_opening = len(history) == self._prompt.group_count - depth == 2
        return history[0].question.size if is_opening and history[0].question else None

    def _is_same_run(self, entry: Entry) -> bool:
        return bool(self._digest.run) and entry.digest.run == self._digest.run

    def _is_other_run(self, entry: Entry) -> bool:
        return bool(self._digest.run and entry.digest.run) and entry.digest.run != self._digest.run

    def _is_other_user(self, entry: Entry) -> bool:
        return are_different(self._digest.users, entry.digest.users)

    def _is_common(self, said: Said) -> bool:
        """Whether several exchanges said the same."""
        keys = [text.whole for text in said.texts[:1]] + [value for value, _ in said.values]
        return all(self._count(key) > 1 for key in keys)

    def _is_cut_or_extended(self, said: Said, reply: Said) -> bool:
        """Whether one text is the start of the other, and no other reply begins so."""
        return any(
            (ours.begins_with_all_of(theirs) or theirs.begins_with_all_of(ours)) and self._count(theirs.head_key) == 1
            for ours, theirs in itertools.product(said.texts, reply.texts)
        )

    def _is_telling(self, group: Group) -> bool:
        """Whether two histories would hardly have this group by chance: a rare reply, or a long question."""
        if group.question:
            return group.question.size >= _ENOUGH_ALONE
        return not self._is_common(group.said[-1])

    def _has_other_ids(self, ours: Group, theirs: Group) -> bool:
        """Whether two groups that are alike are the replies of two exchanges."""
        if not (ours.said and theirs.said and ours.said[-1].has_other_ids(theirs.said[-1])):
            return False
        # Unless a server gave them, they may be those of a client that makes new ones for each request.
        return any(self._count(id) for id in ours.said[-1].ids + theirs.said[-1].ids)

    def _has_other_servers_ids(self, entry: Entry, reply: Said, said: Said) -> bool:
        """Whether the history has the same call as another model made it, which happens when models are compared."""
        is_other_model = entry.digest.prompt.setup.model != self._prompt.setup.model
        return is_other_model and bool(reply.id_styles) and any(map(self._count, said.id_styles))

    def _has_other_past(self, entry: Entry, depth: int) -> bool:
        """Whether, before this depth, the history holds a stored exchange as it was, and that entry's does not."""
        for own_depth, context in self._prompt.said_contexts().items():
            if own_depth > depth and self._count(context):
                is_its_reply = any(reply.context == context for reply in entry.digest.replies)
                return not is_its_reply and context not in entry.digest.prompt.said_contexts().values()
        return False

    # All that a link depends on is read through these.

    def parent_of(self, entry: Entry) -> Entry | None:
        self.keys_read.add(entry.seq)
        return self._table.entry(seq) if (seq := self._table.parent(entry.seq)) else None

    def _children_of(self, entry: Entry) -> list[Entry]:
        self.keys_read.add(entry.seq)
        return self._earlier_among(self._table.children(entry.seq))

    def _count(self, key: int) -> int:
        self.keys_read.add(key)
        return len(self._table.holders(key))

    def _earlier(self, keys: Iterable[int]) -> list[Entry]:
        return self._earlier_among(seq for key in keys if self._count(key) <= CROWD for seq in self._table.holders(key))

    def _earlier_among(self, seqs: Iterable[int]) -> list[Entry]:
        return [entry for entry in map(self._table.entry, seqs) if entry.order < self._entry.order]


def _setup_of(prompt: Prompt) -> tuple[int, int, int]:
    return prompt.sender, prompt.setup.model, prompt.setup.tools


def _best_agreement(all_said: Sequence[Said], replies: Sequence[Reply]) -> int:
    pairs = [(said, reply.said) for said in all_said for reply in replies if not said.has_other_ids(reply.said)]
    return max((ours.text_agreement(theirs) + ours.value_agreement(theirs) for ours, theirs in pairs), default=0)


def _ids_in(groups: Sequence[Group]) -> set[int]:
    return {id for group in groups for said in group.said for id in said.ids}


def _alike_at_the_end(ours: Sequence[Group], theirs: Sequence[Group]) -> list[tuple[Group, Group]]:
    pairs = zip(reversed(ours), reversed(theirs), strict=False)
    return list(itertools.takewhile(lambda pair: pair[0].gist == pair[1].gist, pairs))


def _is_edited_question(ours: Sequence[Group], theirs: Sequence[Group]) -> bool:
    """Whether the last questions of two histories begin or end alike."""
    one, other = (groups[-1].question if groups else None for groups in (ours, theirs))
    if one is None or other is None:
        return False
    return sum(one.shared_ends(other)) >= max(8, min(one.size, other.size, 64) // 3)
