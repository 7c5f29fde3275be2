"""Writes a stream's events briefly. Neighbours mostly differ in a value or two, so a row of them has one pattern.

`{"pattern": ["data: ", "!"], "values": [["Hel"], ["lo"]]}` is two events, each with its values between those parts.
"""

import re
from itertools import chain, groupby
from typing import Any

_LEAST_ALIKE = 3
_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)"(\s*+:)?|(-?\d[\d.eE+-]*+)')


def pack(events: list[str]) -> list[Any]:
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


def unpack(packed: list[Any]) -> list[str]:
    """Raises `ValueError`, `TypeError` or `KeyError` for what `pack` cannot have written."""
    events = []
    for item in packed:
        if isinstance(item, str):
            events.append(item)
        else:
            events += ("".join(chain(*zip(item["pattern"], [*row, ""], strict=True))) for row in item["values"])
    return events


def _split(event: str) -> list[str]:
    """What stands around its values and those, in turn."""
    parts, end = list[str](), 0
    for token in _TOKEN.finditer(event):
        if not token[2]:
            start, stop = token.span(3 if token[3] else 1)
            parts += event[end:start], event[start:stop]
            end = stop
    return [*parts, event[end:]]
