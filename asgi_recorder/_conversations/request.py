"""A stored request, from which any part is read without parsing the rest."""

from typing import Any, NamedTuple

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.layout import Group, Layout, parse_items
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._dialects.base import Dialect
from asgi_recorder._dialects.turns import Part
from asgi_recorder._records.record import Stored

Path = tuple[str | int, ...]
Values = list[tuple[Path, Any]]
"""JSON values, each with its place in the request."""


class Request(NamedTuple):
    model: str
    data: bytes
    layout: Layout
    is_shortened: bool
    is_chained: bool
    """Whether the server holds the start of its history."""

    @classmethod
    def of(cls, stored: Stored, digest: Digest, scanner: Scanner) -> "Request | None":
        data = stored.request
        if (layout := scanner.scan(digest.prompt.history.dialect, data)) is None:
            return None
        is_shortened = bool(stored.fields().get("truncated"))
        return cls(stored.model, data, layout, is_shortened, bool(digest.prompt.previous_reply_id))

    @property
    def dialect(self) -> Dialect:
        return self.layout.history.dialect

    def hash_of(self, key: str) -> int:
        """0 for a member that is absent or empty."""
        return self.layout.members[key].exact if key in self.layout.members else 0

    def members(self, *keys: str) -> Values:
        return [((key,), self.layout.members[key].read(self.data)) for key in keys if self.hash_of(key)]

    def system_prompt(self) -> Values:
        found = self.members(*self.dialect.system_keys)
        for index, place in enumerate(self.layout.system_messages):
            message, key = place.read(self.data), self.layout.history.key
            found.append(
                ((key, index, "content"), message["content"]) if "content" in message else ((key, index), message)
            )
        return found

    def items(self, first: int, end: int) -> Values:
        """Of the groups from `first` up to `end`."""
        history, groups = self.layout.history, self.layout.groups
        if not (own := groups[first:end]):
            return []
        before = groups[first - 1] if first else Group()
        items = parse_items(self.data[history.start + before.end : history.start + own[-1].end])
        if not history.is_list:
            return [((history.key,), items[0])]
        first_index = len(self.layout.system_messages) + before.items
        return [((history.key, index), item) for index, item in enumerate(items, first_index)]

    def parts(self, group: int) -> list[Part]:
        turns = self.layout.history.turns([item for _, item in self.items(group, group + 1)])
        return [part for turn in turns for part in turn.parts]
