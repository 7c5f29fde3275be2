"""What the search for a link reads: the stored records by their keys. One table holds every kind of key."""

from collections.abc import Sequence
from typing import Protocol

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.fingerprints import combine

CROWD = 32
"""A fingerprint that more exchanges than this have tells nothing."""
FETCH_RANK = 2**48
CLOCK_SLACK_SECONDS = 0.002
"""By which a call may seem to begin before the one that it follows has ended."""
RETRY = -1
"""In place of a depth: it continues nothing, and its parent is an earlier try of the same call."""


class Entry:
    """A record. Its `seq` is 0 while it is not stored."""

    def __init__(self, seq: int, id: str, digest: Digest) -> None:
        self.seq, self.id, self.digest = seq, id, digest
        # Files may have whole seconds, within which a shorter history came first, and then a lower number.
        rank = digest.is_fetch * FETCH_RANK + digest.prompt.group_count * 2**16 + len(id)
        self.order = round(max(-1e12, min(1e12, digest.started_at)) * 1e6), rank, id
        """Its start is in microseconds, since SQLite's JSON would round a float."""


def order_of(entry: Entry) -> tuple[int, int, str]:
    return entry.order


class Table(Protocol):
    """It names records by their sequence numbers."""

    def entry(self, seq: int) -> Entry: ...

    def holders(self, key: int) -> Sequence[int]:
        """Those that have it among their `keys_of`. Of a crowd, any `CROWD + 1`."""

    def parent(self, seq: int) -> int | None: ...

    def children(self, seq: int) -> Sequence[int]:
        """The oldest `CROWD`."""


# The keys that are not a fingerprint itself.


def reply_id_key(reply_id: int) -> int:
    return combine(1, reply_id)


def asked_key(context: int) -> int:
    """Of the exchanges that answered this history."""
    return combine(2, context)


def follower_key(context: int) -> int:
    """Of the exchanges that go straight on from this first question and answer."""
    return combine(3, context)


def run_key(context: int, digest: Digest) -> int:
    return combine(context, digest.run)


def sender_key(context: int, digest: Digest) -> int:
    return combine(context, digest.prompt.sender, digest.prompt.setup.model, digest.prompt.setup.tools)


def failed_key(digest: Digest) -> int:
    return combine(4, digest.asks, digest.run, digest.origin)


def keys_of(digest: Digest) -> set[int]:
    prompt, keys = digest.prompt, set()
    if prompt.whole:
        keys.add(prompt.whole)
    if digest.asks and digest.failed_at is not None:
        keys.add(failed_key(digest))
    if digest.reply_id:
        keys.add(reply_id_key(digest.reply_id))
    if digest.replies and prompt.asked:
        keys.add(asked_key(prompt.asked[-1].context))
    if prompt.group_count == 3 and prompt.recent[1].is_said:
        keys.add(follower_key(prompt.recent[1].context))
    for reply in digest.replies:
        keys.update(reply.said.ids, reply.said.id_styles, reply.said.lookup_keys())
        keys.update([reply.context, sender_key(reply.context, digest)])
        if digest.run:
            keys.add(run_key(reply.context, digest))
    return keys


def likely_keys_of(digest: Digest) -> list[int]:
    """Those that its search reads if its parent gave the last reply of its history, so that they are read together."""
    if named := digest.reply_id if digest.is_fetch else digest.prompt.previous_reply_id:
        return [reply_id_key(named)]
    if len(asked := digest.prompt.asked) < 2:
        return [failed_key(digest)]
    context = asked[-2].context
    keys = [context, follower_key(context), sender_key(context, digest), run_key(context, digest)]
    keys += [key for said in asked[-2].said for key in (*said.ids, *said.lookup_keys())]
    return keys + [asked_key(group.context) for group in asked[-3:-2]]
