"""The values of `since` and `until`. The dashboard reads dates the same way, in `common/times.js`."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from time import time as now
from zoneinfo import ZoneInfo

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGE = re.compile(r"([0-9]+(?:\.[0-9]+)?)([smhdw])")
# A shorter whole number is a date, a year or an age with no unit. A longer one is milliseconds, or a date and time.
_SECONDS = re.compile(r"0|[0-9]{9,11}|[0-9]{1,11}\.[0-9]+")


def zone_named(name: str) -> tzinfo:
    """Raises `ValueError`. UTC needs no database of zones, which a small container may lack."""
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, OSError):
        raise ValueError(name) from None


def as_seconds(value: str, is_end: bool, zone: tzinfo = UTC) -> float:
    """Unix seconds. `zone` is that of a date or time that names none. Raises `ValueError`."""
    if age := _AGE.fullmatch(value):
        return now() - float(age[1]) * _UNITS[age[2]]
    return float(value) if _SECONDS.fullmatch(value) else _moment(value, is_end, zone).timestamp()


def in_local_zone(value: str, is_end: bool) -> str:
    """A date or time with this machine's offset at that moment, unless it has its own. Anything else as it is."""
    try:
        return value if _SECONDS.fullmatch(value) else _moment(value, is_end, None).isoformat()
    except ValueError:
        return value


def _moment(value: str, is_end: bool, zone: tzinfo | None) -> datetime:
    """A day begins a range with its first moment, and ends one with its last. No `zone` means the local one."""
    if day := _day(value, zone):
        moment = datetime.combine(day, time.max.replace(fold=1) if is_end else time.min)
    elif re.match(r"[0-9]{9}", value):  # Python would take the ninth digit for a separator
        raise ValueError(value)
    else:
        # An unescaped "+" before the offset reaches us as a space.
        moment = datetime.fromisoformat(re.sub(r"(T[\d:.]+) (\d\d:?\d\d)$", r"\1+\2", value.upper()))
    try:
        return moment if moment.tzinfo else moment.replace(tzinfo=zone) if zone else moment.astimezone()
    except (OverflowError, OSError):
        raise ValueError(value) from None


def _day(value: str, zone: tzinfo | None) -> date | None:
    if value.lower() in _DAYS_AGO:
        return datetime.now(zone).date() - timedelta(days=_DAYS_AGO[value.lower()])
    try:
        return date.fromisoformat(value)
    except ValueError:
        return None
