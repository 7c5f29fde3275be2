"""Writes a stream's events briefly. Neighbours mostly differ in a value or two, so a row of them has one pattern.

`{"pattern": ["data: ", "!"], "values": [["Hel"], ["lo"]]}` is two events, each with its values between those parts.

Some APIs repeat a request's instructions and tools in several events of each reply. So a long event is a list of its
parts, in which `[from, to]` stands for those characters of the last long one.
"""

import re
from collections.abc import Iterable
from itertools import accumulate, chain, groupby
from typing import Any

from asgi_recorder._recordings.delta import runs_in

_LEAST_ALIKE = 3
_LONG_CHARS, _LEAST_SHARED_CHARS = 1000, 100
_MEMBER = re.compile(r'(?<=[,{])(?= ?")')
_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)"(\s*+:)?|(-?\d[\d.eE+-]*+)')


class Packer:
    """For one file's replies, in their order, either to write them or to read them."""

    def __init__(self) -> None:
        self._last_long = ""

    def pack(self, events: list[str]) -> list[Any]:
        packed: list[Any] = []
        for is_long, some in groupby(events, lambda event: len(event) >= _LONG_CHARS):
            own = list(some)
            packed += map(self._by_parts, own) if is_long else _by_patterns(own)
        return packed

    def unpack(self, packed: list[Any]) -> list[str]:
        """Raises `ValueError`, `TypeError` or `KeyError` for what `pack` cannot have written."""
        events: list[str] = []
        for item in packed:
            if isinstance(item, str):
                events.append(item)
            elif isinstance(item, list):
                self._last_long = "".join(one if isinstance(one, str) else self._taken(*one) for one in item)
                events.append(self._last_long)
            else:
                events += ("".join(chain(*zip(item["pattern"], [*row, ""], strict=True))) for row in item["values"])
        return events

    def _taken(self, start: int, end: int) -> str:
        if not 0 <= start < end <= len(self._last_long):
            raise ValueError("it refers to text that the event before it lacks")
        return self._last_long[start:end]

    def _by_parts(self, event: str) -> list[Any]:
        old, new = _MEMBER.split(self._last_long), _MEMBER.split(event)
        edges, parts, self._last_long = [0, *accumulate(map(len, old))], list[Any](), event
        for found in runs_in(old, new, _LEAST_SHARED_CHARS):
            if isinstance(found, range):
                parts.append([edges[found.start], edges[found.stop]])
            elif parts and isinstance(parts[-1], str):
                parts[-1] += new[found]
            else:
                parts.append(new[found])
        return parts


def _by_patterns(events: Iterable[str]) -> list[Any]:
    packed: list[Any] = []
    for _, alike in groupby(map(_split, events), lambda parts: parts[::2]):
        rows = list(alike)
        if len(rows) < _LEAST_ALIKE:
            packed += map("".join, rows)
            continue
        columns = list(zip(*rows, strict=True))
        holes = [at for at, column in enumerate(columns) if len(set(column)) > 1]
        edges = zip([-1, *holes], [*holes, len(columns)], strict=True)
        pattern = ["".join(rows[0][start + 1 : end]) for start, end in edges]
        packed.append({"pattern": pattern, "values": [[row[at] for at in holes] for row in rows]})
    return packed


def _split(event: str) -> list[str]:
    """What stands around its values and those, in turn."""
    parts, end = list[str](), 0
    for token in _TOKEN.finditer(event):
        if not token[2]:
            start, stop = token.span(3 if token[3] else 1)
            parts += event[end:start], event[start:stop]
            end = stop
    return [*parts, event[end:]]
