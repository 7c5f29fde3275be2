"""Fits JSON lines, or text, into a number of characters. No I/O.

JSON gives up what matters least first: the middle of its long texts, then whole lines of a list, then items of its
lists, and last of all fields. Each line stays valid, and one that lost anything has `"cut": true`.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._exports.figures import Json
from asgi_recorder._exports.printable import printable_json

LEAST_CHARS = 40
"""Room for the mark of a cut."""

_LEAST_TEXT = 120
_MARK_CHARS = 30
_LONGEST_LINE = 300
_MAX_DEPTH = 32
_IN_ORDER_OF_TIME = ("steps", "exchanges", "requests", "conversations")
_IDS = ("id", "key", "cause", "conversation", "retry_of", "parent", "called_by", "result_in", "step")


class Fitted(NamedTuple):
    lines: list[Json]
    losses: list[str]
    """In words. Lines that were left out are not among them."""


def shortened(text: str, chars: int) -> str:
    """Both ends stay: a request has its newest turn last, and a traceback its error."""
    if len(text) <= chars + _MARK_CHARS:
        return text
    head = chars - chars // 2
    return f"{text[:head]}[{len(text) - chars:,} characters cut]{text[len(text) - chars // 2 :]}"


def shortened_screen(text: str, max_chars: int) -> str:
    """At the ends of lines, where those are near. More of the start stays, since the totals are there."""
    if len(text) <= max_chars:
        return text
    third = (max_chars - len(f"\n[{len(text):,} characters cut]\n")) // 3
    head, tail = text[: 2 * third], text[len(text) - third :]
    if "\n" in head[-_LONGEST_LINE:]:
        head = head.rpartition("\n")[0]
    if "\n" in tail[:-1][:_LONGEST_LINE]:
        tail = tail.partition("\n")[2]
    return f"{head}\n[{len(text) - len(head) - len(tail):,} characters cut]\n{tail}".lstrip("\n")


class Lines:
    """Holds only those that can fit: the first of a ranking, or else the last."""

    def __init__(self, max_chars: int, is_ranked: bool) -> None:
        self._max_chars, self._is_ranked = max_chars, is_ranked
        self._lines, self._least_sizes, self._least_size = deque[Json](), deque[int](), 0
        self.count = 0
        """Of all that it was given."""

    def add(self, line: Json) -> None:
        self.count += 1
        size = _size([self._cut(line, _LEAST_TEXT)])
        is_full = self.count > len(self._lines) + 1 or self._least_size + size > self._max_chars
        if self._is_ranked and self._lines and is_full:
            return
        self._lines.append(line)
        self._least_sizes.append(size)
        self._least_size += size
        while self._least_size > self._max_chars and len(self._lines) > 1:
            self._lines.popleft()
            self._least_size -= self._least_sizes.popleft()

    def fitted(self) -> Fitted:
        lines = list(self._lines)
        if _size(lines) <= self._max_chars:
            return Fitted(lines, [])
        if self._least_size <= self._max_chars:
            chars = self._largest(_LEAST_TEXT, lambda chars: [self._cut(line, chars) for line in lines])
            return Fitted([self._cut(line, chars) for line in lines], [f"texts are cut to {chars:,} characters"])
        (line,) = lines
        items = self._largest(1, lambda items: [self._cut(line, _LEAST_TEXT, items)])
        pairs = list(self._cut(line, _LEAST_TEXT, items).items())
        count = self._largest(0, lambda count: [dict(pairs[:count]) | {"cut": True}])
        kept = dict(pairs[:count]) | {"cut": True}
        losses = [
            f"{name} has {items:,} of {len(value):,}"
            for name, value in line.items()
            if name in kept and isinstance(value, list) and len(value) > items
        ]
        if lost := [name for name in line if name not in kept]:
            losses.append(f"the fields from {lost[0]} on are left out")
        return Fitted([kept], [f"texts are cut to {_LEAST_TEXT} characters and lists to {items:,} items", *losses])

    def _largest(self, least: int, make: Callable[[int], list[Json]]) -> int:
        """The largest number with which the lines fit, or else `least`."""
        numbers = range(least + 1, self._max_chars + 1)
        return least + bisect_right(numbers, self._max_chars, key=lambda number: _size(make(number)))

    def _cut(self, line: Json, chars: int, items: int | None = None) -> Json:
        def cut(value: Any, name: str, depth: int) -> Any:
            if isinstance(value, str):
                return value if name in _IDS or name.endswith("_id") else shortened(value, chars)
            if isinstance(value, dict) and depth < _MAX_DEPTH:
                return {key: cut(item, key, depth + 1) for key, item in value.items()}
            if not isinstance(value, list) or depth >= _MAX_DEPTH:
                return value
            if items and len(value) > items:
                head = items // 2 if name in _IN_ORDER_OF_TIME and not self._is_ranked else items
                value = value[:head] + value[len(value) - items + head :]
            return [cut(item, name, depth + 1) for item in value]

        if (found := cut(line, "", 0)) == line:
            return line
        # `replay` must not send what is left of a request.
        has_cut_body = "truncated" in line and any(
            found.get(name) != line.get(name) for name in ("request", "response")
        )
        return dict(found | {"cut": True} | ({"truncated": True} if has_cut_body else {}))


def _size(lines: list[Json]) -> int:
    return sum(len(printable_json(jsonlib.dumps(line)).decode()) + 1 for line in lines)
