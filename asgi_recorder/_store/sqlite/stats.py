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

from asgi_recorder._record.filters import Place
from asgi_recorder._record.stats import MEASURES, SUMMED_TOKENS, Totals, is_uncounted, percentiles
from asgi_recorder._store.sqlite.scan import Scan
from asgi_recorder._store.sqlite.writing import FIELD_COLUMNS, field_columns

_SUMMED = ["unpriced", "cost", *(f"{name}_tokens" for name in SUMMED_TOKENS)]
_IS_UNCOUNTED = "unpriced AND output_tokens IS NULL AND (input_tokens IS NULL OR state IS NOT 'completed')"
_FIELD_NAMES = FIELD_COLUMNS.split(", ")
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
        for fields in reversed(list(records)):
            row = dict(zip(_FIELD_NAMES, field_columns(fields), strict=True))
            measures = [[] if row[name] is None else [row[name]] for name in MEASURES]
            self._add(row["model"], row["state"], 1, [*map(row.get, _SUMMED), is_uncounted(fields)], measures)

    def add_range(self, db: Connection, scan: Scan, low: Place, high: Place) -> None:
        where, parameters = scan.matching(db, low, high)
        # `seq` is that of the row with the least `started_at`. Models are listed in the order in which they first come.
        found = db.execute(
            f"""SELECT json_group_array(json_array(model, state, count, json(sums), {", ".join(MEASURES)})) FROM (
                SELECT model, state, count(*) AS count, min(started_at) AS first, seq,
                    json_array({", ".join(map(_sum_of, _SUMMED))}, sum({_IS_UNCOUNTED})) AS sums,
                    {", ".join(f"ifnull(group_concat({name}), '') AS {name}" for name in MEASURES)}
                FROM records WHERE {where} GROUP BY +model, state ORDER BY first DESC, seq DESC)""",
            parameters,
        )
        for model, state, count, sums, *measures in orjson.loads(found.fetchone()[0]):
            self._add(model, state, count, sums, [orjson.loads(f"[{values}]") for values in measures])

    def result(self) -> dict[str, Any]:
        runs = self._values.runs()
        for name in MEASURES:
            for model, totals in self._models.items():
                totals.percentiles[name] = _percentiles_of(runs[model, name])
            self._total.percentiles[name] = _percentiles_of([run for one in self._models for run in runs[one, name]])
        models = [{"model": model, **totals.result()} for model, totals in reversed(self._models.items())]
        return {"models": models, "total": self._total.result()}

    def _add(self, model: str, state: str, count: int, sums: list[Any], measures: list[list[float]]) -> None:
        unpriced, cost, *counts, uncounted = sums
        tokens = {
            name: None if total is None else int(total) for name, total in zip(SUMMED_TOKENS, counts, strict=True)
        }
        self._models[model] = self._models.pop(model) if model in self._models else Totals()
        for totals in (self._models[model], self._total):
            totals.add_group(state, count, tokens, cost, int(unpriced), int(uncounted))
        if state == "completed":
            for name, values in zip(MEASURES, measures, strict=True):
                self._values.add((model, name), values)


class _Values:
    """By model and measure."""

    def __init__(self) -> None:
        self._unsorted: defaultdict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        self._runs: list[tuple[tuple[str, str], Run]] = []
        self._file: IO[bytes] | None = None
        self._in_file: list[tuple[tuple[str, str], int]] = []
        """Of each run there, its key and its length."""

    def add(self, key: tuple[str, str], values: list[float]) -> None:
        self._unsorted[key].fromlist(values)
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


def _sum_of(column: str) -> str:
    """SQLite's sum of integers fails where it overflows, and a reply may claim any count."""
    return f"sum({column} + 0.0)"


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
