"""The filters that every way of reading records shares."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any

from asgi_recorder._apis import api_names
from asgi_recorder._apis.content import member
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import DIRECTIONS, STATES, Stored, cause_id, label
from asgi_recorder._record.search import Phrase
from asgi_recorder._record.times import as_seconds, zone_named

_EXACT = (
    *("id", "model", "api", "state", "direction", "instance", "correlation_id", "trace_id", "run_id", "cause"),
    *("upstream", "route"),
)
NAMES = (*_EXACT, "conversation", "status", "q", "without", "since", "until", "tz", "before", "limit", "sort")
SORTS = ("cost", "duration_ms", "tokens")
MAX_SORTED = 10_000
ANNOTATION = "annotation."
_MAY_BE_MISSING = ("upstream", "route", "run_id")
_MAX_VALUE_CHARS = 4096
_MAX_FILTERS = 64
_QUICK_SEARCH_BYTES = 32 * 1024

Place = tuple[float, float]
"""Where a record stands in a list: when it started, and then its number in the store, or infinity if it has none."""
FIRST: Place = (-math.inf, 0)
LAST: Place = (math.inf, math.inf)


class BadParameter(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} {reason}")
        self.name = name


def not_a_filter(name: str) -> BadParameter:
    return BadParameter(label(name), f"is not a filter. The filters are {', '.join(NAMES)} and annotation.KEY")


def is_filter(name: str) -> bool:
    return name in NAMES or name.startswith(ANNOTATION)


@dataclass
class Filter:
    """Different filters must all hold. One that is given twice holds for either value; `q` needs both."""

    exact: dict[str, set[str]] = field(default_factory=dict)
    annotations: dict[str, set[str]] = field(default_factory=dict)
    conversations: set[str] = field(default_factory=set)
    """The ids by which conversations were asked for."""
    members: set[str] = field(default_factory=set)
    """The ids of those conversations' exchanges. Whoever knows the links sets them before `matches` is called."""
    statuses: set[int] = field(default_factory=set)
    texts: list[Phrase] = field(default_factory=list)
    since: float = -math.inf
    until: float = math.inf
    before: str | None = None
    """A record's id."""
    before_place: Place = LAST
    """That record's. Whoever has the records sets it. Of those that started at the same time, `matches` keeps all."""
    limit: int | None = None
    without: set[str] = field(default_factory=set)
    """The fields and annotations that a record must lack."""
    sort: str | None = field(default=None, compare=False)
    zone: tzinfo = field(default=UTC, compare=False)

    @classmethod
    def parse(cls, parameters: Iterable[tuple[str, str]]) -> "Filter":
        self = cls()
        for count, (name, value) in enumerate(sorted(_as_stored(parameters), key=lambda pair: pair[0] != "tz")):
            if not is_filter(name) or name == ANNOTATION:
                raise not_a_filter(name)
            if count >= _MAX_FILTERS and name != "limit":
                raise BadParameter(name, f"is one filter more than the {_MAX_FILTERS} allowed. Ask in several requests")
            if name in _EXACT:
                choices = {"api": api_names(), "state": STATES, "direction": DIRECTIONS}.get(name)
                if choices and value not in choices:
                    raise BadParameter(name, f"must be one of {', '.join(choices)}")
                self.exact.setdefault(name, set()).add(label(value))
            elif len(value) > _MAX_VALUE_CHARS:
                raise BadParameter(name, f"must be at most {_MAX_VALUE_CHARS} characters")
            elif name == "conversation":
                self.conversations.add(value)
            elif name == "status":
                self.statuses.update(_statuses(value))
            elif name == "q":
                self.texts.append(Phrase(value))
            elif name == "without":
                if value not in _MAY_BE_MISSING and not is_annotation(value):
                    raise BadParameter(name, f"must be one of {', '.join(_MAY_BE_MISSING)} or annotation.KEY")
                self.without.add(value)
            elif name == "sort":
                if value not in SORTS:
                    raise BadParameter(name, f"must be one of {', '.join(SORTS)}")
                self.sort = value
            elif name == "tz":
                self.zone = _zone(value)
            elif name == "since":
                self.since = _moment(name, value, self.zone)
            elif name == "until":
                self.until = _moment(name, value, self.zone)
            elif name == "before":
                self.before = value
            elif name == "limit":
                if not re.fullmatch(r"[0-9]{1,18}", value) or not int(value):
                    raise BadParameter(name, "must be a whole number above 0")
                self.limit = int(value)
            else:
                self.annotations.setdefault(name.removeprefix(ANNOTATION), set()).add(value)
        if self.sort and self.before:
            raise BadParameter("before", "cannot be given with sort. Use a larger limit, or until")
        return self

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Filter":
        return cls.parse(as_parameters(keywords))

    @property
    def keeps_all(self) -> bool:
        """But for `limit` and `before`, which are about a list."""
        return self == Filter(limit=self.limit, before=self.before, before_place=self.before_place)

    def is_heavy_for(self, stored: Stored) -> bool:
        """Whether reading the record with this filter should be kept off the event loop."""
        return stored.size > _QUICK_SEARCH_BYTES if self.texts else stored.is_heavy

    def matches(self, stored: Stored) -> bool:
        """Every filter but `limit`, which is about a list."""
        if not self.since <= stored.started_at <= min(self.until, self.before_place[0]):
            return False
        if self.conversations and stored.id not in self.members:
            return False
        if self.exact or self.statuses or self.without:
            fields = stored.fields()
            if self.statuses and fields["status_code"] not in self.statuses:
                return False
            if any(value_of(name, fields) not in values for name, values in self.exact.items()):
                return False
            if any(value_of(name, fields) is not None for name in self.without):
                return False
        if self.has_annotations and not self.matches_annotations(stored.annotations):
            return False
        return all(stored.contains(text) for text in self.texts)

    def matches_annotations(self, annotations: bytes) -> bool:
        found = jsonlib.loads_object(annotations)
        if any(found.get(name.removeprefix(ANNOTATION)) is not None for name in self.without if is_annotation(name)):
            return False
        return all(key in found and as_text(found[key]) in values for key, values in self.annotations.items())

    @property
    def has_annotations(self) -> bool:
        return bool(self.annotations) or any(map(is_annotation, self.without))


def is_annotation(name: str) -> bool:
    return name.startswith(ANNOTATION) and name != ANNOTATION


def value_of(name: str, fields: dict[str, Any]) -> str | None:
    """Of a filter or a key that is not an annotation. A file or `redact` may have put anything in the fields."""
    if name == "cause":
        return cause_id(fields)
    value = member(fields.get("cause"), "url") if name == "route" else fields.get(name)
    return value if isinstance(value, str) else None


def check_sorted(count: int) -> None:
    if count > MAX_SORTED:
        raise BadParameter("limit", f"must be given with sort, and be at most {MAX_SORTED:,}, where more match")


def as_parameters(keywords: dict[str, Any]) -> list[tuple[str, str]]:
    """Python keywords as query parameters: `None` is left out, a list repeats, `annotation={...}` spreads."""
    parameters = []
    for name, value in keywords.items():
        if name == "annotation" and isinstance(value, dict):
            parameters += [(ANNOTATION + key, as_text(item)) for key, item in value.items()]
        elif value is not None:
            values = value if isinstance(value, list | tuple | set) else [value]
            parameters += [(name, as_text(item.timestamp() if isinstance(item, datetime) else item)) for item in values]
    return _as_stored(parameters)


def _as_stored(parameters: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """A record has U+FFFD for a lone surrogate."""
    return [(jsonlib.fix_surrogates(name), jsonlib.fix_surrogates(value)) for name, value in parameters]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsonlib.dumps(value).decode()


def _statuses(value: str) -> range:
    if re.fullmatch(r"[1-5]xx", value, re.IGNORECASE):
        return range(int(value[0]) * 100, int(value[0]) * 100 + 100)
    if re.fullmatch(r"0|[1-5][0-9][0-9]", value):
        return range(int(value), int(value) + 1)
    raise BadParameter("status", "must be a code such as 404 or a class such as 5xx")


def _zone(name: str) -> tzinfo:
    try:
        return zone_named(name)
    except ValueError:
        reason = "must be an IANA time zone such as Europe/Oslo. A server that knows none needs the package tzdata"
        raise BadParameter("tz", reason) from None


def _moment(name: str, value: str, zone: tzinfo) -> float:
    try:
        return as_seconds(value, name == "until", zone)
    except ValueError:
        forms = "an age such as 15m, a date such as 2026-12-30, today, yesterday, an ISO 8601 time or Unix seconds"
        raise BadParameter(name, f"must be {forms}") from None
