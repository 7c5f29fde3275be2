"""Finds the `Layout` of a request, and parses only what it has not seen before.

A request is mostly the one before it. So the scanner remembers where each group of a recent history ended, with a
checksum of the bytes up to there, and goes on from the last group whose checksum still holds. It knows a long system
prompt or list of tools again in the same way. It remembers no text.
"""

import bisect
import itertools
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from zlib import crc32

from asgi_recorder._apis import caches, dialect_for_request
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.content import member
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import hash_bytes
from asgi_recorder._conversations.layout import SYSTEM_ROLES, Group, Groups, History, Item, Layout, Member, next_group

_HEAD_BYTES = 1024
"""A value is looked up by its first bytes, since its end is not yet known."""
_MAX_MEMBERS = 512
_MAX_GROUPS = 25_000
"""Each takes about 600 bytes."""
_MAX_ALIKE = 32
"""Histories with the same first item."""
_LEAST_GROUPS, _LEAST_BYTES = 3, 4096
"""A history is worth remembering when it has either."""
_SAME_RUN_GROUPS = 8
"""A history takes the place of one that it has all but this many groups of."""

_SEPARATORS = re.compile(r"(?:[ \t\r\n,:]|\xef\xbb\xbf)*")
_DECODER = json.JSONDecoder(strict=False)

Key = tuple[str, str, int]
"""A dialect, the name of a member, and the checksum of its beginning."""


class Scanned(NamedTuple):
    layout: Layout | None
    """`None` for a request that is not a JSON object, or that is nested too deeply."""
    groups: Groups


class Scanner:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.members: dict[Key, Member] = {}
            self.histories: OrderedDict[Key, list[Groups]] = OrderedDict()
            self._group_count = 0

    def scan(self, dialect: Dialect, data: bytes) -> Scanned:
        try:
            found = _Scan(self, dialect, data).request() if dialect.input_keys else Scanned(None, Groups())
            if found.layout and found.layout.history.key:
                return found
            other = dialect_for_request(dialect, jsonlib.loads_object(data))
            return found if other is dialect else _Scan(self, other, data).request()
        except (ValueError, IndexError, RecursionError):
            return Scanned(None, Groups())

    def remember_member(self, key: Key, value: Member) -> None:
        if len(self.members) >= _MAX_MEMBERS:
            self.members.clear()
        self.members[key] = value

    def remember_history(self, key: Key, groups: Groups, replaced: Groups | None) -> None:
        with self._lock:
            before = self.histories.pop(key, [])
            self.histories[key] = kept = [groups, *(other for other in before if other is not replaced)][:_MAX_ALIKE]
            self._group_count += sum(map(len, kept)) - sum(map(len, before))
            while self._group_count > _MAX_GROUPS:
                oldest_key, (*others, oldest) = next(iter(self.histories.items()))
                self._group_count -= len(oldest)
                self.histories[oldest_key] = others
                if not others:
                    del self.histories[oldest_key]


class _Scan:
    """One pass over one request. `at` is always an offset into its bytes."""

    def __init__(self, scanner: Scanner, dialect: Dialect, data: bytes) -> None:
        self._scanner, self._dialect, self._data, self._view = scanner, dialect, data, memoryview(data)
        self._text = data.decode("latin-1")  # so that the decoder's offsets are those of the bytes
        self._history = History(dialect)
        self._groups = Groups()
        self._system_messages: list[Member] = []

    def request(self, at: int = 0, envelope: tuple[str, ...] = ()) -> Scanned:
        dialect, text, members = self._dialect, self._text, {}
        if text[at := self._skip(at)] != "{":
            raise ValueError("not an object")
        at = self._skip(at + 1)
        while text[at] != "}":
            key, at = self._parse(at)
            if not isinstance(key, str):
                raise ValueError("not a key")
            at = self._skip(at)
            if key and key == dialect.envelope_key and text[at] == "{" and not (envelope or self._history.key):
                return self.request(at, (key,))
            is_history = key in dialect.input_keys and key not in dialect.system_keys
            if is_history and not self._history.key and not text.startswith("null", at):
                at = self._read_history(key, at)
            else:
                members[key] = self._member(key, at)
                at = members[key].end
            at = self._skip(at)
        return Scanned(Layout(self._history, members, self._system_messages, envelope), self._groups)

    def _read_history(self, key: str, at: int) -> int:
        """Returns where it ends."""
        text = self._text
        if text[at] != "[" or text[self._skip(at + 1)] not in "{]":
            self._history = History(self._dialect, key, is_list=False, start=at)
            value, end = self._parse(at)
            self._add_groups([Item(end - at, value, self._history.turns([value]))])
            return end

        at = self._skip(at + 1)
        while text[at] != "]" and (first := self._member("", at)).is_system_message:
            self._system_messages.append(first)
            at = self._skip(first.end)
        self._history = History(self._dialect, key, start=at)
        if text[at] == "]":
            return at + 1
        self._read_groups((self._dialect.name, key, first.crc))
        return self._skip(at + self._groups.ends[-1]) + 1

    def _read_groups(self, key: Key) -> None:
        known, count = self._longest_known(key)
        groups = self._groups = Groups(known, max(0, count - 1))  # the last may have grown, so it is read again
        self._add_groups(self._items_after(groups.ends[-1]))
        if len(groups) >= _LEAST_GROUPS or groups.ends[-1] >= _LEAST_BYTES:
            is_same_run = count > 0 and count >= len(known) - _SAME_RUN_GROUPS
            self._scanner.remember_history(key, groups, known if is_same_run else None)

    def _longest_known(self, key: Key) -> tuple[Groups, int]:
        """A remembered history, and how many of its groups this one begins with."""
        view = self._view[self._history.start :]

        def count_alike(groups: Groups) -> int:
            """Checks a few groups only. What follows a difference is nearly always shifted, and so differs too."""
            ends, crcs = groups.ends, groups.crcs
            return bisect.bisect(
                range(len(groups)), False, key=lambda at: crc32(view[ends[at] : ends[at + 1]], crcs[at]) != crcs[at + 1]
            )

        found = [(groups, count_alike(groups)) for groups in self._scanner.histories.get(key, ())]
        known, count = max(found, key=lambda pair: pair[1], default=(Groups(), 0))
        return known, count if crc32(view[: known.ends[count]]) == known.crcs[count] else 0

    def _items_after(self, offset: int) -> Iterator[Item]:
        start = self._history.start
        at = self._skip(start + offset)
        while self._text[at] != "]":
            value, end = self._parse(at)
            yield Item(end - start, value, self._history.turns([value]))
            at = self._skip(end)

    def _add_groups(self, items: Iterable[Item]) -> None:
        view, groups = self._view[self._history.start :], self._groups
        group = groups[-1] if groups else Group()
        for _, in_a_row in itertools.groupby(items, lambda item: item.is_said):
            group = next_group(group, list(in_a_row))
            groups.append(group, crc32(view[groups.ends[-1] : group.end], groups.crcs[-1]))

    def _member(self, name: str, at: int) -> Member:
        """With no name, it is an item of the history."""
        key = self._dialect.name, name, crc32(self._view[at : at + _HEAD_BYTES])
        known = self._scanner.members.get(key)
        if known and crc32(self._view[at : at + known.size]) == known.crc:
            return known._replace(start=at)

        value, end = self._parse(at)
        exact = undated = 0
        if value not in (None, "", []):
            as_cached = caches.as_blocks if name in self._dialect.system_keys else caches.as_cached
            written = jsonlib.dumps(as_cached(value))
            exact, undated = hash_bytes(written), hash_bytes(written.translate(None, b"0123456789"))
        mark = caches.mark_in(value) or caches.mark_in({name: value})
        is_system_message = member(value, "role") in SYSTEM_ROLES
        found = Member(at, end - at, crc32(self._view[at:end]), exact, undated, mark, is_system_message)
        if found.size >= _HEAD_BYTES:
            self._scanner.remember_member(key, found)
        return found

    def _parse(self, at: int) -> tuple[Any, int]:
        """A value and its end. Outside ASCII the decoder's value is not the true one."""
        value, end = _DECODER.raw_decode(self._text, at)
        data = self._data[at:end]
        return value if data.isascii() else jsonlib.loads(data), end

    def _skip(self, at: int) -> int:
        return _SEPARATORS.match(self._text, at).end()  # type: ignore[union-attr]
