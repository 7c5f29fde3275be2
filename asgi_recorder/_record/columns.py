"""Many records as a list for each of their figures, so that adding up and sorting take no Python step for a record.

A backend gives its records in this form, and all totals and rankings are made from it.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._record.filters import ANNOTATION, check_sorted, is_annotation, value_of
from asgi_recorder._record.record import MAX_LABEL_CHARS, Stored
from asgi_recorder._record.stats import (
    MEASURES,
    SUMMED_TOKENS,
    Group,
    as_cost,
    as_number,
    counts_of,
    is_uncounted,
    is_unpriced,
    sample_rate_of,
)

Columns = dict[str, list[Any]]
"""By name. `None` stands for a value that a record lacks. An annotation's column has its JSON text."""

PLACE = ("seq", "started_us")
FOR_TOTALS = (*PLACE, "model", "state", "cost", "unpriced", "uncounted", "sample_rate", *SUMMED_TOKENS, *MEASURES)
FOR_SORT = {"cost": ("cost",), "duration_ms": ("duration_ms",), "tokens": ("input", "output")}

_MERGED_RECORDS = 20_000
"""Fewer would make more groups, and more would hold the GIL for longer."""
_FIGURES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "started_us": lambda fields: microseconds(as_number(fields["started_at"]) or 0),
    "cost": lambda fields: as_cost(fields.get("cost")),
    "unpriced": is_unpriced,
    "uncounted": is_uncounted,
    "sample_rate": sample_rate_of,
}


def microseconds(seconds: float) -> int:
    return round(max(-1e12, min(1e12, seconds)) * 1e6)


def columns_of(records: Iterable[tuple[float, Stored]], names: Collection[str]) -> Columns:
    """Each comes with its sequence number."""
    columns: Columns = {name: [] for name in names}
    has_annotations = any(map(is_annotation, names))
    for seq, stored in records:
        fields = stored.fields()
        tokens, notes = counts_of(fields.get("tokens")), annotation_texts(stored.annotations) if has_annotations else {}
        for name, column in columns.items():
            if name in _FIGURES:
                column.append(_FIGURES[name](fields))
            elif name in MEASURES:
                column.append(as_number(fields.get(name)))
            else:
                column.append(seq if name == "seq" else tokens.get(name, notes.get(name) or value_of(name, fields)))
    return columns


def annotation_texts(annotations: bytes | str) -> dict[str, str]:
    """By the names of their columns. A long one is cut, and its size and checksum keep it apart from others."""
    found = {}
    for key, value in jsonlib.loads_object(annotations).items():
        if len(text := jsonlib.dumps(value)) > 2 * MAX_LABEL_CHARS:
            start = (value if isinstance(value, str) else text.decode())[:MAX_LABEL_CHARS]
            text = jsonlib.dumps(f"{start}...[{len(text)} bytes, {zlib.crc32(text):08x}]")
        if value is not None:
            found[ANNOTATION + key] = text.decode()
    return found


def is_as_in_a_column(value: str) -> bool:
    """Of an annotation's filter. A column cuts a long value and has no `null`, and quotes would be taken for JSON's."""
    return len(jsonlib.dumps(value)) <= MAX_LABEL_CHARS and value != "null" and not value.startswith('"')


def only(columns: Columns, is_kept: Sequence[object]) -> Columns:
    return columns if all(is_kept) else {name: list(compress(column, is_kept)) for name, column in columns.items()}


def merged(parts: Iterable[Columns]) -> Iterator[Columns]:
    """In fewer parts. One may be empty, so that the caller can take a turn between two reads."""
    whole: Columns = defaultdict(list)
    for part in parts:
        for name, column in part.items():
            whole[name] += column
        if len(whole["seq"]) < _MERGED_RECORDS:
            yield defaultdict(list)
        else:
            yield whole
            whole = defaultdict(list)
    yield whole


def groups_of(columns: Columns, keys: Iterable[Any]) -> Iterator[Group]:
    """Of `FOR_TOTALS`. `keys` has one for each record."""
    members: dict[tuple[Any, str], list[int]] = defaultdict(list)
    for index, key in enumerate(zip(keys, columns["state"], strict=True)):
        members[key].append(index)
    for (key, state), indexes in members.items():
        pick = itemgetter(*indexes) if len(indexes) > 1 else itemgetter(slice(indexes[0], indexes[0] + 1))
        starts = pick(columns["started_us"])
        first = min(starts)
        yield Group(
            key,
            state,
            len(indexes),
            (first / 1e6, columns["seq"][indexes[starts.index(first)]]),
            {name: _sum(pick(columns[name])) for name in SUMMED_TOKENS},
            _sum(pick(columns["cost"])),
            sum(pick(columns["unpriced"])),
            sum(pick(columns["uncounted"])),
            [_known(pick(columns[name])) if state == "completed" else () for name in MEASURES],
            min(pick(columns["sample_rate"])),
        )


class Largest:
    """The records with most of one figure, and of equal ones the newest. One whose figure is unknown comes last."""

    def __init__(self, sort: str, limit: int | None) -> None:
        self._names, self._limit = FOR_SORT[sort], limit or math.inf
        self._best: list[tuple[float, int, int]] = []
        self._count = 0

    @property
    def has_more(self) -> bool:
        return self._count > self._limit

    def add(self, columns: Columns) -> bool:
        """Raises `BadParameter` if there would be too many. Else true."""
        self._count += len(columns["seq"])
        check_sorted(count := int(min(self._count, self._limit)))
        figures = zip(*(columns[name] for name in self._names), strict=True)
        sizes = [-1 if own.count(None) == len(own) else sum(filter(None, own)) for own in figures]
        least = self._best[-1][0] if len(self._best) == count > 0 else -1
        rows = zip(sizes, columns["started_us"], columns["seq"], strict=True)
        self._best = sorted(self._best + [row for row in rows if row[0] >= least], reverse=True)[:count]
        return True

    def numbers(self) -> list[int]:
        return [seq for _, _, seq in self._best]


def _known(values: Sequence[Any]) -> Sequence[Any]:
    return [value for value in values if value is not None]


def _sum(values: Sequence[Any]) -> Any:
    total = sum(filter(None, values))
    return total if total or values.count(None) < len(values) else None
