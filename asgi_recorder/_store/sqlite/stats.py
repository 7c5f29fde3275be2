"""Stats over any number of records, a range at a time. The values that exact percentiles need go to disk when many."""

import mmap
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import IO, Any

import orjson

from asgi_recorder._records.filters import Place
from asgi_recorder._records.stats import MEASURES, SUMMED_TOKENS, Totals, percentiles
from asgi_recorder._store.sqlite.scan import Scan
from asgi_recorder._store.sqlite.writing import FIELD_COLUMNS, field_columns

_COLUMNS = ["model", "state", "unpriced", "cost", *(f"{name}_tokens" for name in SUMMED_TOKENS), *MEASURES]
_POSITIONS = [FIELD_COLUMNS.split(", ").index(name) for name in _COLUMNS]
_RUN_VALUES = 8192
"""To sort these takes about a millisecond."""
_MAX_RUNS_IN_MEMORY = 64

Run = Sequence[float]
"""Sorted."""


class FileStats:
    """Takes the newest records first. For one thread at a time."""

    def __init__(self) -> None:
        self._models: dict[str, Totals] = {}
        """The one whose first record is oldest comes last."""
        self._total = Totals()
        self._values = _Values()

    def add_fields(self, records: Iterable[dict[str, Any]]) -> None:
        self._add([columns[at] for at in _POSITIONS] for columns in map(field_columns, records))

    def add_range(self, db: Connection, scan: Scan, low: Place, high: Place) -> None:
        where, parameters = scan.matching(db, low, high)
        lists = ", ".join(f"json_group_array({name})" for name in _COLUMNS)
        rows = f"records WHERE {where}"
        if not scan.goes_by_time:  # models are listed in the order in which they first come
            rows = f"(SELECT * FROM {rows} ORDER BY started_at, seq)"
        found = db.execute(f"SELECT {lists} FROM {rows}", parameters).fetchone()
        self._add(zip(*map(orjson.loads, found), strict=True))

    def result(self) -> dict[str, Any]:
        runs = self._values.runs()
        for name in MEASURES:
            for model, totals in self._models.items():
                totals.percentiles[name] = _percentiles_of(runs[model, name])
            self._total.percentiles[name] = _percentiles_of([run for one in self._models for run in runs[one, name]])
        models = [{"model": model, **totals.result()} for model, totals in reversed(self._models.items())]
        return {"models": models, "total": self._total.result()}

    def _add(self, rows: Iterable[Sequence[Any]]) -> None:
        groups: defaultdict[tuple[str, str], list[Sequence[Any]]] = defaultdict(list)
        for row in rows:
            groups[row[0], row[1]].append(row)
        for (model, state), group in reversed(groups.items()):
            _, _, unpriced, cost, *rest = zip(*group, strict=True)
            tokens = {name: _sum(values) for name, values in zip(SUMMED_TOKENS, rest, strict=False)}
            self._models[model] = self._models.pop(model) if model in self._models else Totals()
            for totals in (self._models[model], self._total):
                totals.add_group(state, len(group), tokens, _sum(cost), sum(unpriced))
            if state == "completed":
                for name, values in zip(MEASURES, rest[len(SUMMED_TOKENS) :], strict=True):
                    self._values.add((model, name), [value for value in values if value is not None])


class _Values:
    """By model and measure."""

    def __init__(self) -> None:
        self._unsorted: defaultdict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        self._runs: list[tuple[tuple[str, str], Run]] = []
        self._file: IO[bytes] | None = None
        self._in_file: list[tuple[tuple[str, str], int]] = []
        """Of each run there, its key and its length."""

    def add(self, key: tuple[str, str], values: list[float]) -> None:
        self._unsorted[key].extend(values)
        if len(self._unsorted[key]) < _RUN_VALUES:
            return
        run = array("d", sorted(self._unsorted.pop(key)))
        if len(self._runs) < _MAX_RUNS_IN_MEMORY:
            self._runs.append((key, run))
        else:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.write(run)
            self._in_file.append((key, len(run)))

    def runs(self) -> defaultdict[tuple[str, str], list[Run]]:
        runs: defaultdict[tuple[str, str], list[Run]] = defaultdict(list)
        for key, run in self._runs:
            runs[key].append(run)
        for key, values in self._unsorted.items():
            runs[key].append(array("d", sorted(values)))
        if self._file:
            with self._file:
                rest = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")
            for key, length in self._in_file:
                runs[key].append(rest[:length])
                rest = rest[length:]
        return runs


def _sum(values: Sequence[Any]) -> Any:
    """`None` if all are."""
    return None if values.count(None) == len(values) else sum(filter(None, values))


def _percentiles_of(runs: list[Run]) -> dict[str, float] | None:
    return percentiles(sum(map(len, runs)), partial(_value_at, runs))


def _value_at(runs: list[Run], index: int) -> float:
    """Of the list that merging the runs would give."""
    ranges = [(run, 0, len(run)) for run in runs if len(run)]
    while len(ranges) > 1:
        pivot = sorted(run[(low + high) // 2] for run, low, high in ranges)[len(ranges) // 2]
        below = [(run, low, bisect_left(run, pivot, low, high)) for run, low, high in ranges]
        if index < sum(high - low for _, low, high in below):
            ranges = below
        else:
            above = [(run, bisect_right(run, pivot, low, high), high) for run, low, high in ranges]
            index -= sum(new[1] - old[1] for new, old in zip(above, ranges, strict=True))
            if index < 0:
                return pivot
            ranges = above
        ranges = [(run, low, high) for run, low, high in ranges if low < high]
    run, low, _ = ranges[0]
    return run[low + index]
