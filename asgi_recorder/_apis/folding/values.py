"""The tree that a reply grows in.

Every node counts itself against a `Budget` before it grows, and can give back what it took. Text is held as UTF-8
and other values as serialised JSON, so the bytes counted are the bytes held. `value()` builds plain objects and
changes nothing. The overheads are CPython's object sizes, rounded up.

A node for which there is no room is made all the same, outside the tree, and keeps nothing. So a fold need not ask
whether it got one, and still sees the tokens and errors that come past the limit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._common.jsonlib import dumps, fix_surrogates, loads_keeping_digits, trimmed
from asgi_recorder._wire.keeper import Incoming
from asgi_recorder._wire.media import KEPT_CHARS, MARKER, marker

_ENTRY_OVERHEAD = 130
_MOST_FORCED = 1024
_MISSING = object()

N = TypeVar("N", bound="Node")
K = TypeVar("K")
V = TypeVar("V")


def is_empty(value: Any) -> bool:
    """Whether a value is a placeholder. Zero and `false` are real values."""
    return not value and not isinstance(value, int | float)


class Node(ABC):
    __slots__ = ("budget",)
    overhead = 140

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    @abstractmethod
    def value(self) -> Any: ...

    @abstractmethod
    def release(self) -> None:
        """Gives back the room of what it holds. Its own overhead is its owner's to give back."""


class Text(Node):
    """A string that arrives in fragments. Once cut for the limit it stays cut, so it never has a gap."""

    __slots__ = ("cut", "data")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.data = bytearray()
        self.cut = False

    def add(self, text: str) -> None:
        budget = self.budget
        budget.growths += text != ""
        if self.cut:
            return
        data = text.encode("utf-8", "surrogatepass")
        if budget.used + len(data) > budget.limit and data:
            budget.drop_per_token()
            if len(data) > budget.room:
                end = max(budget.room, 0)
                while data[end] & 0xC0 == 0x80:
                    end -= 1
                # Other text must not slip into the few bytes that a split character leaves.
                budget.take(max(budget.room, 0) - end, force=True)
                data = data[:end]
                self.cut = True
        budget.used += len(data)
        self.data += data

    def value(self) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError:
            return fix_surrogates(self.data.decode("utf-8", "surrogatepass"))

    def release(self) -> None:
        self.budget.used -= len(self.data)
        self.data.clear()
        self.cut = False


class Media(Node):
    """Base64 that arrives in fragments: its beginning and its length. A long fragment has been cut already."""

    __slots__ = ("_content", "_length", "_start")
    overhead = 140 + 4 * KEPT_CHARS

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._start = ""
        self._length = 0
        self._content: Incoming | None = None

    def add(self, text: str) -> None:
        self.budget.growths += 1
        cut = MARKER.fullmatch(text, KEPT_CHARS)
        if (keeper := self.budget.media).limit:
            whole = keeper.take_back(text[:KEPT_CHARS], int(cut[1])) if cut else None
            self._content = self._content or keeper.open()
            self._content.add(whole or text.encode(errors="replace").replace(b"\\", b"?"))
        if cut:
            text = text[:KEPT_CHARS]
            self._length += int(cut[1])
        self._start += text[: KEPT_CHARS - len(self._start)]
        self._length += len(text)

    def value(self) -> str:
        removed = self._length - len(self._start)
        return self._start + marker(removed) if removed else self._start

    def release(self) -> None:
        if self._content:
            self.budget.media.discard(self._content)
        self._start, self._length, self._content = "", 0, None


class Items(Node):
    """A list whose members arrive whole."""

    __slots__ = ("_data",)

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._data = bytearray()

    def add(self, items: list[Any], may_repeat: bool = False) -> None:
        """With `may_repeat`, objects that repeat the whole list so far count once."""
        data = _members(items)
        if may_repeat and isinstance(items[0], dict):
            data = data.removeprefix(self._data)
        if items and self.budget.take(len(data)):
            self._data += data

    def value(self) -> Any:
        return loads_keeping_digits(b"[%b]" % bytes(self._data[1:]))

    def release(self) -> None:
        self.budget.take(-len(self._data))
        self._data.clear()


class PerToken(Items):
    """A list with a member for each token. It is dropped first when room is short."""

    __slots__ = ()
    overhead = 240

    def add(self, items: list[Any], may_repeat: bool = False) -> None:
        budget = self.budget
        if budget.per_token_dropped:
            return
        data = _members(items)
        if len(data) > budget.room:
            budget.drop_per_token()
            return
        budget.used += len(data)
        budget.growths += 1
        budget.per_token[id(self._data)] = self._data
        self._data += data

    def release(self) -> None:
        self.budget.used -= len(self._data)
        self.budget.per_token.pop(id(self._data), None)
        self._data.clear()


class Fields(Node):
    """An object. Each entry is a node, a small scalar, or any other value as JSON bytes."""

    __slots__ = ("entries",)
    overhead = 260

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.entries: dict[str, Any] = {}

    def set(self, key: str, value: Any, force: bool = False) -> None:
        """With `force`, which is for a fixed set of keys, a small value is kept past the limit too."""
        self._put(key, _packed(value), force)

    def merge(self, key: str, value: Any, force: bool = False, depth: int = 3) -> None:
        """Takes a value that stands whole in its event: the latest wins, unless it is empty. Objects merge."""
        old = self.entries.get(key, _MISSING)
        if old is not _MISSING and is_empty(value):
            return
        new = _packed(value)
        if new == old:
            return
        if type(value) is dict and depth and not force:
            if type(old) is bytes and old.startswith(b'{"'):
                self._merge_object(key, loads_keeping_digits(old), depth)
            if type(self.entries.get(key)) is Fields:
                self._merge_object(key, value, depth)
                return
        self._put(key, new, force)

    def node(self, key: str, kind: type[N], force: bool = False) -> N:
        """The node of that kind at `key`, made in place of whatever else is there."""
        node = self.entries.get(key)
        if type(node) is kind:
            return node
        node = kind(self.budget)
        return node if self._put(key, node, force) else kind(Budget(0))

    def detach(self, key: str) -> Any:
        """Removes an entry. What a node holds stays counted, so that it can be set elsewhere."""
        old = self.entries.pop(key)
        size, overhead = _cost(old)
        self.budget.take(-size - label_size(key), -overhead - _ENTRY_OVERHEAD)
        return old

    def discard(self, key: str) -> None:
        if key in self.entries and isinstance(old := self.detach(key), Node):
            old.release()

    def has(self, key: str) -> bool:
        """Whether `key` holds more than a placeholder."""
        value = self.entries.get(key)
        return bool(value.data) if type(value) is Text else value not in (None, "", b"[]", b"{}")

    def value(self) -> dict[str, Any]:
        return {key: _unpacked(entry) for key, entry in self.entries.items()}

    def release(self) -> None:
        for key in list(self.entries):
            self.discard(key)

    def _merge_object(self, key: str, value: dict[str, Any], depth: int) -> None:
        child = self.node(key, Fields)
        for name, item in value.items():
            child.merge(name, item, depth=depth - 1)

    def _put(self, key: str, new: Any, force: bool) -> bool:
        old = self.entries.get(key, _MISSING)
        size, overhead = _cost(new)
        force = force and size <= _MOST_FORCED
        if old is _MISSING:
            size += label_size(key)
            overhead += _ENTRY_OVERHEAD
        else:
            old_size, old_overhead = _cost(old)
            size -= old_size
            overhead -= old_overhead
        if not self.budget.take(size, overhead, force):
            return False
        self.entries[key] = new
        if isinstance(old, Node):
            old.release()
        return True


class Parts(Node):
    """A list of objects that are still growing, each of which can be found again by a key. It never has a gap."""

    __slots__ = ("_is_full", "by_key", "parts")
    overhead = 360
    _PART_OVERHEAD = Fields.overhead + 140

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.parts: list[Fields] = []
        self.by_key: dict[Any, Fields] = {}
        self._is_full = False

    def open(self, key: Any = None) -> Fields:
        self._is_full = self._is_full or not self.budget.take(3, self._PART_OVERHEAD)
        if self._is_full:
            self.by_key.pop(key, None)
            return Fields(Budget(0))
        part = self.by_key[key] = Fields(self.budget)
        self.parts.append(part)
        return part

    def at(self, key: Any) -> Fields:
        return self.by_key.get(key) or self.open(key)

    def value(self) -> list[dict[str, Any]]:
        return [part.value() for part in self.parts]

    def release(self) -> None:
        for part in self.parts:
            part.release()
            self.budget.take(-3, -self._PART_OVERHEAD)
        self.parts.clear()
        self.by_key.clear()
        self._is_full = False


class Table(dict[K, V]):
    """A fold's own objects by key, such as its choices. Each counts as `size` bytes of reply and its `overhead`."""

    __slots__ = ("_budget", "_overhead", "_size")

    def __init__(self, budget: Budget, size: int, overhead: int) -> None:
        self._budget, self._size, self._overhead = budget, size, overhead

    def open(self, key: K, make: Callable[[Budget], V], force: bool = False) -> V:
        if not self._budget.take(self._size, self._overhead, force):
            return make(Budget(0))
        self[key] = member = make(self._budget)
        return member


_SCALARS = frozenset({str, int, float, bool, type(None)})


def _packed(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        if len(value) <= KEPT_CHARS and value.isascii():
            return value
    elif (kind in _SCALARS and (kind is not int or value.bit_length() <= 64)) or isinstance(value, Node):
        return value
    return trimmed(dumps(value))


def _unpacked(entry: Any) -> Any:
    if isinstance(entry, Node):
        return entry.value()
    return loads_keeping_digits(entry) if type(entry) is bytes else entry


def _members(items: list[Any]) -> bytes:
    """The members as JSON, each after a comma."""
    return b"," + dumps(items)[1:-1]


def _cost(entry: Any) -> tuple[int, int]:
    kind = type(entry)
    if kind is str or kind is bytes:
        return len(entry) + 2, 0
    return (4, 0) if kind in _SCALARS else (2, entry.overhead)


def label_size(key: str) -> int:
    return 4 + (len(key) if key.isascii() else 4 * len(key))
