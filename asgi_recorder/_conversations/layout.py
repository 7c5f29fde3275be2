"""Where the parts of a request lie in its bytes, with their hashes.

An item is one element of the history's JSON list. APIs split a turn into items in different ways, so links compare
groups: the items in a row that the assistant said, or that it was asked by users and tools.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from asgi_recorder._apis import caches, content_reader
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.content import member
from asgi_recorder._apis.turns import Data, Text, ToolResult, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import Said, Sketch, combine, hash_bytes, hash_json, plain_question
from asgi_recorder._conversations.packing import reader_of, to_json

SYSTEM_ROLES = ("system", "developer")

_SAID_ITEMS = 4


class Member(NamedTuple):
    """A member of a request, or a system message before its history."""

    start: int
    size: int
    crc: int
    exact: int
    """Its hash as a cache sees it; 0 if it is empty."""
    undated: int
    """The same without digits, so that a clock does not change it."""
    mark: int
    is_system_message: bool

    @property
    def end(self) -> int:
        return self.start + self.size


class Group(NamedTuple):
    """The defaults are the empty start of a history."""

    is_said: bool = False
    gist: int = 0
    """Its content, without what clients commonly rewrite."""
    question: Sketch | None = None
    said: tuple[Said, ...] = ()
    """Its last items, latest first, since each may be a reply. Then all of them as one."""
    identity: int = 0
    """Of a question whose items have ids of their own, as Codex's have: the hash of those and its gist. Else 0."""

    # These are about the whole history up to its end.
    end: int = 0
    """In bytes."""
    items: int = 0
    turns: int = 0
    failures: int = 0
    """Of tools."""
    exact: int = 0
    """The hash of the history as a cache sees it."""
    context: int = 0
    """The hash of its groups' gists."""
    outline: int = 0
    """The same without the tools' results."""
    mark: int = 0
    marked_items: int = 0
    """How many items there are up to the last cache mark."""


_read_group = reader_of(Group)


class Groups(Sequence[Group]):
    """Held as JSON. As objects, the many that a scanner remembers would start full runs of the garbage collector."""

    def __init__(self, other: "Groups | None" = None, count: int = 0) -> None:
        """It begins as the first groups of another."""
        self._json: list[bytes] = other._json[:count] if other else []
        self.contexts: list[int] = other.contexts[:count] if other else []
        self.ends: list[int] = other.ends[: count + 1] if other else [0]
        self.crcs: list[int] = other.crcs[: count + 1] if other else [0]
        """This and `ends` begin with the start of the history."""

    def append(self, group: Group, crc: int) -> None:
        self._json.append(jsonlib.trimmed(to_json(group)))
        self.contexts.append(group.context)
        self.ends.append(group.end)
        self.crcs.append(crc)

    def __len__(self) -> int:
        return len(self._json)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [_read_group(orjson.loads(data)) for data in self._json[at]]
        return _read_group(orjson.loads(self._json[at]))


class History(NamedTuple):
    """How to read a request's history."""

    dialect: Dialect
    key: str = ""
    """The member that holds it. Empty if there is none."""
    is_list: bool = True
    """Else it is a bare prompt, which counts as one item."""
    start: int = 0
    """Where it starts, after its leading system messages. Its groups' offsets count from here."""

    def turns(self, items: list[Any]) -> list[Turn]:
        if not items:
            return []
        return self.dialect.request_turns({self.key: items if self.is_list else items[0]}, content_reader(self.dialect))


class Layout(NamedTuple):
    history: History
    members: dict[str, Member]
    """All but the history."""
    system_messages: list[Member]
    envelope: tuple[str, ...]
    """The key under which the whole request is wrapped, if it is."""


class Item(NamedTuple):
    end: int
    value: Any
    turns: list[Turn]

    @property
    def is_said(self) -> bool:
        """An item with no role, such as a compacted history or a reference to a stored item, came from a reply too."""
        if not self.turns:
            return False
        role, parts = self.turns[0].role, self.turns[0].parts
        return role == "assistant" or (role == "other" and any(isinstance(part, Data) for part in parts))


def next_group(before: Group, items: Sequence[Item]) -> Group:
    is_said = items[0].is_said
    exact, mark, marked_items = before.exact, before.mark, before.marked_items
    for count, item in enumerate(items, before.items + 1):
        exact = combine(exact, hash_json(caches.as_message(item.value)))
        if own_mark := caches.mark_in(item.value):
            mark, marked_items = max(mark, own_mark), count

    turns = [turn for item in items for turn in item.turns]
    said: tuple[Said, ...] = ()
    question, failures, identity = None, 0, 0
    if is_said:
        said = tuple(_said([item]) for item in reversed(items[-_SAID_ITEMS:]))
        if len(items) > 1:
            said += (_said(items),)
        gist = outline = said[-1].gist
    else:
        parts = [part for turn in turns if turn.role not in SYSTEM_ROLES for part in turn.parts]
        question = Sketch.of(b"".join(map(plain_question, parts)))
        gist = question.whole
        outline = hash_bytes(b"".join(plain_question(part) for part in parts if isinstance(part, Text)))
        failures = sum(isinstance(part, ToolResult) and part.is_error for part in parts)
        if ids := [id for item in items if member(item.value, "type") and (id := member(item.value, "id"))]:
            identity = combine(gist, hash_json(ids))
    return Group(
        is_said=is_said,
        gist=gist,
        question=question,
        said=said,
        identity=identity,
        end=items[-1].end,
        items=before.items + len(items),
        turns=before.turns + (1 if is_said else len(turns)),
        failures=before.failures + failures,
        exact=exact,
        context=combine(before.context, gist),
        outline=combine(before.outline, outline),
        mark=mark,
        marked_items=marked_items,
    )


def _said(items: Sequence[Item]) -> Said:
    parts = [part for item in items for turn in item.turns for part in turn.parts]
    return Said.of(parts, [item.value for item in items])
