"""Totals by any keys, such as a tenant and a day in the user's time zone."""

from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from functools import cache
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._record.columns import Columns, groups_of
from asgi_recorder._record.filters import BadParameter, is_annotation
from asgi_recorder._record.record import label
from asgi_recorder._record.stats import Group, Stats

MAX_KEYS = 4
MAX_GROUPS = 10_000

_FIELDS = ("model", "api", "state", "upstream", "direction", "run_id", "route")
PERIODS = ("hour", "day")
QUARTER_SECONDS = 900
"""Every zone's hours and days begin at a whole quarter of an hour."""


class Grouping:
    def __init__(self, keys: Sequence[str], zone: tzinfo) -> None:
        """Raises `BadParameter`."""
        self.keys, self._zone, self._stats = list(dict.fromkeys(keys)), zone, Stats()
        for key in self.keys:
            if key not in (*_FIELDS, *PERIODS) and not is_annotation(key):
                choices = ", ".join((*_FIELDS, *PERIODS))
                raise BadParameter("by", f"must be one of {choices} or annotation.NAME, not {label(key, 40)!r}")
        if len(self.keys) > MAX_KEYS:
            raise BadParameter("by", f"may be given at most {MAX_KEYS} times")
        self.names = [key for key in self.keys if key not in PERIODS]
        """Of the columns that it needs, beside those of any total."""
        self._quarters: dict[str, int] = {}
        """One in each period, by its name."""

    def add(self, columns: Columns) -> None:
        """Raises `BadParameter` as soon as there are too many groups."""
        self.add_groups(self.groups_of(columns))

    def groups_of(self, columns: Columns) -> Iterable[Group]:
        parts = [self.periods(key, columns["started_us"]) if key in PERIODS else columns[key] for key in self.keys]
        return groups_of(columns, zip(*parts, strict=True))

    def add_groups(self, groups: Iterable[Group]) -> None:
        """The key of each has a value for each of `keys`."""
        for group in groups:
            self._stats.add([group])
            if len(self._stats) > MAX_GROUPS:
                raise BadParameter("by", f"gives more than {MAX_GROUPS:,} groups. Use fewer keys, or add a filter")

    def result(self) -> list[dict[str, Any]]:
        """Dearest first, and then those with most tokens and most calls."""
        groups, period = [], next((key for key in PERIODS if key in self.keys), None)
        bounds_of = cache(self._bounds)
        for values, totals in self._stats.by_key():
            found = zip(self.keys, values, strict=True)
            key = {
                name: value and jsonlib.loads(value) if is_annotation(name) else value or None for name, value in found
            }
            groups.append({"key": key, **(bounds_of(period, key[period]) if period else {}), **totals})
        return sorted(groups, key=_size, reverse=True)

    def periods(self, kind: str, starts: list[int]) -> list[str | None]:
        """The name of the hour or the day of each of these microseconds."""
        quarters = [start // (QUARTER_SECONDS * 10**6) for start in starts]
        names = {quarter: self._name(kind, quarter) for quarter in set(quarters)}
        self._quarters |= {name: quarter for quarter, name in names.items() if name}
        return list(map(names.__getitem__, quarters))

    def _name(self, kind: str, quarter: int) -> str | None:
        """An hour has its offset, since a change of the clocks repeats one."""
        try:
            moment = datetime.fromtimestamp(quarter * QUARTER_SECONDS, self._zone)
        except (ValueError, OverflowError, OSError):
            return None
        return moment.date().isoformat() if kind == "day" else moment.replace(minute=0).isoformat(timespec="minutes")

    def _bounds(self, kind: str, name: str | None) -> dict[str, float | None]:
        """The filters that give exactly this period."""
        if name is None:
            return {"since": None, "until": None}
        first = last = self._quarters[name]
        while self._name(kind, first - 1) == name:
            first -= 1
        while self._name(kind, last + 1) == name:
            last += 1
        return {"since": first * QUARTER_SECONDS, "until": round((last + 1) * QUARTER_SECONDS - 1e-6, 6)}


def _size(group: dict[str, Any]) -> tuple[float, ...]:
    tokens = (group["input_tokens"] or 0) + (group["output_tokens"] or 0)
    return -1 if group["cost"] is None else group["cost"], tokens, group["count"]
