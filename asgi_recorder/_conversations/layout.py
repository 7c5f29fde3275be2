"""Finds the members of a request and the turns of its history, and parses only what it has not seen before.

A request is mostly the one before it. So the scanner remembers where each turn of a recent history ended, with a
checksum of the bytes up to there, and goes on from the last turn whose checksum still holds. It remembers no text.
"""

import bisect
import itertools
import json
import re
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import Said, Sketch, asked, hashed, hashed_bytes, spoken
from asgi_recorder._dialects import caches, content_reader, dialect_for_request
from asgi_recorder._dialects.base import Dialect
from asgi_recorder._dialects.content import member
from asgi_recorder._dialects.turns import Data, Text, ToolResult, Turn

RECENT = 8
"""For how many groups at the end of a history there are fingerprints."""
SYSTEM_ROLES = ("system", "developer")

_HEAD_BYTES = 1024
_MAX_VALUES = 512
_MAX_GROUPS = 16_384
_MAX_ALIKE = 32
_WORTH_REMEMBERING = 6
_SEPARATORS = re.compile(r"(?:[ \t\r\n,:]|\xef\xbb\xbf)*")
_DECODER = json.JSONDecoder(strict=False)

Span = tuple[int, int]


class Value(NamedTuple):
    """A member of a request, or a system message before its history."""

    size: int
    crc: int
    exact: int
    """Its hash as a cache sees it; 0 if it is empty."""
    undated: int
    """The same without digits, so that a clock does not change it."""
    mark: int
    is_system: bool


class Group(NamedTuple):
    """Items in a row that the assistant said, or that it was asked. Counts run from the history's start."""

    is_said: bool = False
    end: int = 0
    crc: int = 0
    items: int = 0
    turns: int = 0
    failures: int = 0
    exact: int = 0
    """The history up to its end, as a cache sees it."""
    context: int = 0
    """The same, but for what clients commonly rewrite."""
    outline: int = 0
    """The same again, and without the tools' results."""
    gist: int = 0
    """This group alone."""
    mark: int = 0
    marked_items: int = 0
    """How many items lie before the last cache mark."""
    preview: Span | None = None
    """The last item that has a user's text."""
    question: Sketch | None = None
    said: tuple[Said, ...] = ()
    """Each of its last items, latest first, since each may be a reply. Then all of them as one."""


class Layout(NamedTuple):
    dialect: Dialect
    envelope: tuple[str, ...]
    members: dict[str, tuple[int, Value]]
    """Where each starts. The history is not among them."""
    key: str
    """The member that holds the history."""
    is_list: bool
    leading: list[tuple[int, Value]]
    start: int
    """Where the history starts, after its leading system messages. Its groups' offsets count from here."""
    groups: list[Group]


class _Item(NamedTuple):
    span: Span
    value: Any
    turns: list[Turn]


def items_between(data: bytes, start: int, end: int, is_list: bool = True) -> list[Any]:
    """Of a history, between two of its offsets."""
    items: list[Any] = jsonlib.loads(b"[%s]" % data[start:end].lstrip(b" \t\r\n,"))
    return items if is_list or not items else items[:1]


def turns_of_items(dialect: Dialect, key: str, items: list[Any], is_list: bool) -> list[Turn]:
    return dialect.request_turns({key: items if is_list else items[0]}, content_reader(dialect)) if items else []


class Scanner:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[tuple[str, int], Value] = OrderedDict()
        self._histories: OrderedDict[tuple[str, int], list[list[Group]]] = OrderedDict()
        """By their dialect and first item."""
        self._size = 0

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._histories.clear()
            self._size = 0

    def scan(self, dialect: Dialect, data: bytes) -> Layout | None:
        """`None` for a request that is not a JSON object, or that is nested too deeply."""
        try:
            layout = _Scan(self, dialect, data).request() if dialect.input_keys else None
            if layout and layout.key:
                return layout
            other = dialect_for_request(dialect, jsonlib.loads_object(data))
            return layout if other is dialect else _Scan(self, other, data).request()
        except (ValueError, IndexError, RecursionError):
            return None

    def known_value(self, key: tuple[str, int]) -> Value | None:
        return self._values.get(key)

    def remember_value(self, key: tuple[str, int], value: Value) -> None:
        with self._lock:
            self._values[key] = value
            if len(self._values) > _MAX_VALUES:
                self._values.popitem(last=False)

    def known_histories(self, key: tuple[str, int]) -> list[list[Group]]:
        return self._histories.get(key, [])

    def remember_history(self, key: tuple[str, int], groups: list[Group], replaced: list[Group]) -> None:
        with self._lock:
            before = self._histories.pop(key, [])
            kept = [groups, *(other for other in before if other is not replaced)][:_MAX_ALIKE]
            self._histories[key] = kept
            self._size += sum(map(len, kept)) - sum(map(len, before))
            while self._size > _MAX_GROUPS:
                self._size -= sum(map(len, self._histories.popitem(last=False)[1]))


class _Scan:
    def __init__(self, scanner: Scanner, dialect: Dialect, data: bytes) -> None:
        self._scanner, self._dialect, self._data, self._view = scanner, dialect, data, memoryview(data)
        self._text = data.decode("latin-1")  # so that the decoder's offsets are those of the bytes
        self._content = content_reader(dialect)

    def request(self) -> Layout:
        return self._object(self._next(0), ())[0]

    def _object(self, at: int, envelope: tuple[str, ...]) -> tuple[Layout, int]:
        dialect, text = self._dialect, self._text
        if text[at] != "{":
            raise ValueError("not an object")
        layout = Layout(dialect, envelope, {}, "", True, [], 0, [])
        while text[at := self._next(at + 1)] != "}":
            key, end = self._parse(at)
            if not isinstance(key, str):
                raise ValueError("not a key")
            at = self._next(end)
            if key == dialect.envelope_key and key and not envelope and text[at] == "{":
                return self._object(at, (key,))
            if not layout.key and key in dialect.input_keys and key not in dialect.system_keys and text[at] != "n":
                layout, end = self._history(layout._replace(key=key), at)
            else:
                layout.members[key] = at, (value := self._value(key, at))
                end = at + value.size
            at = end - 1
        return layout, at + 1

    def _history(self, layout: Layout, at: int) -> tuple[Layout, int]:
        text = self._text
        if text[at] != "[" or text[self._next(at + 1)] not in "{]":  # a bare prompt
            value, end = self._parse(at)
            item = _Item((0, end - at), value, turns_of_items(self._dialect, layout.key, [value], False))
            layout = layout._replace(is_list=False, start=at)
            self._add_groups(layout, iter([item]))
            return layout, end
        while text[at := self._next(at + 1)] != "]" and (first := self._value("", at)).is_system:
            layout.leading.append((at, first))
            at += first.size - 1
        layout = layout._replace(start=at)
        if text[at] == "]":
            return layout, at + 1
        key = self._dialect.name + layout.key, first.crc
        base, count = self._longest_known(key, at)
        layout.groups.extend(base[:count])
        self._add_groups(layout, self._items(layout))
        if len(layout.groups) >= _WORTH_REMEMBERING or layout.groups[-1].end > 4 * _HEAD_BYTES:
            self._scanner.remember_history(key, layout.groups, base if count >= len(base) - RECENT else [])
        return layout, self._next(at + layout.groups[-1].end) + 1

    def _longest_known(self, key: tuple[str, int], start: int) -> tuple[list[Group], int]:
        """A remembered history, and how many of its groups this one begins with."""
        view = self._view[start:]

        def count_alike(groups: list[Group]) -> int:
            def differs(at: int) -> bool:
                before = groups[at - 1] if at else Group()
                return crc32(view[before.end : groups[at].end], before.crc) != groups[at].crc

            return bisect.bisect(range(len(groups)), False, key=differs)

        found = [(count_alike(groups), groups) for groups in self._scanner.known_histories(key)]
        count, base = max(found, key=lambda pair: pair[0], default=(0, []))
        # The last group may have grown. And the recent ones need their fingerprints, which an earlier one may lack.
        count -= 1
        if count > 0 and not all(group.said or group.question for group in base[max(0, count - RECENT) : count]):
            count -= RECENT
        is_same = count > 0 and crc32(view[: base[count - 1].end]) == base[count - 1].crc
        return base, count if is_same else 0

    def _items(self, layout: Layout) -> Iterator[_Item]:
        end = layout.start + (layout.groups[-1].end if layout.groups else 0)
        while self._text[at := self._next(end)] != "]":
            value, end = self._parse(at)
            turns = self._dialect.request_turns({layout.key: [value]}, self._content)
            yield _Item((at - layout.start, end - layout.start), value, turns)

    def _add_groups(self, layout: Layout, items: Iterator[_Item]) -> None:
        recent: deque[list[_Item]] = deque(maxlen=RECENT)
        groups = layout.groups
        for is_said, found in itertools.groupby(items, _is_said):
            recent.append(list(found))
            groups.append(self._group(layout, is_said, recent[-1]))
        for at, group in enumerate(recent, len(groups) - len(recent)):
            groups[at] = _with_fingerprints(groups[at], group)

    def _group(self, layout: Layout, is_said: bool, items: list[_Item]) -> Group:
        before = layout.groups[-1] if layout.groups else Group()
        exact, mark, marked_items, preview = before.exact, before.mark, before.marked_items, before.preview
        for count, item in enumerate(items, before.items + 1):
            exact = hashed(exact, caches.as_message(item.value))
            if found := caches.mark_in(item.value):
                mark, marked_items = max(mark, found), count
            if not is_said and self._dialect.preview({layout.key: [item.value] if layout.is_list else item.value}):
                preview = item.span
        turns = [turn for item in items for turn in item.turns]
        parts = [part for turn in turns if turn.role not in SYSTEM_ROLES for part in turn.parts]
        gist = hashed_bytes(spoken(parts) if is_said else b"".join(map(asked, parts)))
        brief = gist if is_said else hashed_bytes(b"".join(asked(part) for part in parts if isinstance(part, Text)))
        end = items[-1].span[1]
        return Group(
            is_said,
            end,
            crc32(self._view[layout.start + before.end : layout.start + end], before.crc),
            before.items + len(items),
            before.turns + (1 if is_said else len(turns)),
            before.failures + (0 if is_said else sum(isinstance(part, ToolResult) and part.is_error for part in parts)),
            exact,
            hashed(before.context, gist),
            hashed(before.outline, brief),
            gist,
            mark,
            marked_items,
            preview,
        )

    def _value(self, name: str, at: int) -> Value:
        """With no name, it is an item of the history."""
        key = self._dialect.name + name, crc32(self._view[at : at + _HEAD_BYTES])
        if (known := self._scanner.known_value(key)) and crc32(self._view[at : at + known.size]) == known.crc:
            return known
        parsed, end = self._parse(at)
        cached = caches.as_blocks(parsed) if name in self._dialect.system_keys else caches.as_cached(parsed)
        written = b"" if parsed in (None, "", []) else jsonlib.dumps(cached)
        exact, undated = (
            len(written) and hashed_bytes(one) for one in (written, written.translate(None, b"0123456789"))
        )
        mark = caches.mark_in([parsed, {name: parsed}])
        is_system = member(parsed, "role") in SYSTEM_ROLES
        value = Value(end - at, crc32(self._view[at:end]), exact, undated, mark, is_system)
        if value.size >= _HEAD_BYTES:
            self._scanner.remember_value(key, value)
        return value

    def _parse(self, at: int) -> tuple[Any, int]:
        end = _DECODER.raw_decode(self._text, at)[1]
        return jsonlib.loads(self._data[at:end]), end

    def _next(self, at: int) -> int:
        return _SEPARATORS.match(self._text, at).end()  # type: ignore[union-attr]


def _is_said(item: _Item) -> bool:
    """An item with no role, such as a compacted history or a reference to a stored item, came from a reply too."""
    turn = item.turns[0] if item.turns else Turn("", [])
    return turn.role == "assistant" or (turn.role == "other" and any(isinstance(part, Data) for part in turn.parts))


def _with_fingerprints(group: Group, items: list[_Item]) -> Group:
    parts = [[part for turn in item.turns if turn.role not in SYSTEM_ROLES for part in turn.parts] for item in items]
    joined = [part for own in parts for part in own]
    if not group.is_said:
        return group._replace(question=Sketch.of(b"".join(map(asked, joined))))
    said = [Said.of(own, [item.value]) for own, item in list(zip(parts, items, strict=True))[:-5:-1]]
    return group._replace(said=(*said, *([Said.of(joined)] if len(items) > 1 else [])))
