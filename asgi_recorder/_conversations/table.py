"""The records of an index, by their fingerprints. One table holds every kind of key."""

from collections.abc import Iterable, Sequence
from typing import Any

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.fingerprints import combine

CROWD = 32
"""A fingerprint that more exchanges than this have tells nothing."""

Order = tuple[Any, ...]


class Entry:
    __slots__ = ("children", "depth", "digest", "id", "keys_read", "order", "parent")

    def __init__(self, id: str, digest: Digest) -> None:
        self.id, self.digest = id, digest
        # Files may have whole seconds, within which a shorter history came first, and then a lower number.
        self.order: Order = (digest.started_at, digest.is_fetch, digest.prompt.group_count, len(id), id)
        self.parent: Entry | None = None
        self.depth: int | None = None
        """How many groups of its history follow the parent's reply. `None` if it names its parent by an id."""
        self.children: list[Entry] = []
        """Oldest first."""
        self.keys_read: tuple[int, ...] = ()
        """What its link depends on."""


def order_of(entry: Entry) -> Order:
    return entry.order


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


def links_key(entry: Entry) -> int:
    """Nothing is stored under it. It changes when the entry's parent or children do."""
    return id(entry)


def keys_of(digest: Digest) -> set[int]:
    prompt, keys = digest.prompt, set()
    if prompt.whole:
        keys.add(prompt.whole)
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


def likely_keys_of(digest: Digest) -> set[int]:
    """Under which its parent is, unless its client has rewritten that reply. Empty if it continues nothing."""
    if named := digest.reply_id if digest.is_fetch else digest.prompt.previous_reply_id:
        return {reply_id_key(named)}
    said_groups = [group for group in digest.prompt.recent if group.is_said]
    ids = [id for group in said_groups[-2:] for said in group.said for id in said.ids]
    return {*ids, *(group.context for group in said_groups)}


def keys_sought_by(digest: Digest) -> set[int]:
    """Its parent has one of these, unless that is several replies back. So a parent can find its children."""
    keys, recent = likely_keys_of(digest), digest.prompt.recent
    for at in [at for at, group in enumerate(recent) if group.is_said][-2:]:
        context = recent[at].context
        keys.update(key for said in recent[at].said for key in said.lookup_keys())
        keys.add(sender_key(context, digest))
        if digest.run:
            keys.add(run_key(context, digest))
        if at:
            keys.add(asked_key(recent[at - 1].context))
    return keys


class Table:
    """Entries by keys. Most keys have one entry, which is then held without a list."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry | list[Entry]] = {}
        self.crowds: set[int] = set()
        """Keys that are known to be a crowd's, though its entries are not all here."""

    def get(self, key: int) -> Sequence[Entry]:
        found = self._entries.get(key, ())
        return (found,) if isinstance(found, Entry) else found

    def count(self, key: int) -> int:
        """Of a crowd, any number above `CROWD`."""
        return CROWD + 1 if key in self.crowds else len(self.get(key))

    def add(self, keys: Iterable[int], entry: Entry) -> None:
        for key in keys:
            found = self._entries.setdefault(key, entry)
            if isinstance(found, list):
                found.append(entry)
            elif found is not entry:
                self._entries[key] = [found, entry]

    def remove(self, keys: Iterable[int], entry: Entry) -> None:
        for key in keys:
            found = self._entries[key]
            if isinstance(found, list) and len(found) > 1:
                found.remove(entry)
            else:
                del self._entries[key]
