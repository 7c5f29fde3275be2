"""The filters to which `authorize` confines a caller, and the strict reading of filters that deleting shares."""

import math
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any
from uuid import UUID

from asgi_recorder._record.filters import ANNOTATION, BadParameter, Filter, as_parameters, is_filter
from asgi_recorder._record.record import Stored, label

_ABOUT_A_LIST = ("limit", "before", "sort", "conversation")
"""Whether a record passes these depends on other records."""
_VALUES = (str, int, float, UUID, datetime)


def strict_parameters(keywords: Mapping[Any, Any]) -> list[tuple[str, str]]:
    """As `as_parameters`, but a missing value raises `BadParameter`, since leaving its filter out would keep more."""
    parameters = []
    for name, value in keywords.items():
        if name == "annotation":
            if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
                raise BadParameter(name, "must be a dict of at least one name and its value")
            parameters += strict_parameters({ANNOTATION + key: item for key, item in value.items()})
            continue
        if not (isinstance(name, str) and is_filter(name)):
            raise BadParameter(label(str(name)), "is not a filter")
        values = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
        for item in values or [""]:
            if item is None or item == "":
                raise BadParameter(name, "is None" if item is None else "is empty")
            if not isinstance(item, _VALUES):
                raise BadParameter(name, f"must be text, a number or a list of those, not {type(item).__name__}")
        parameters += as_parameters({name: [str(item) if isinstance(item, UUID) else item for item in values]})
    return parameters


@dataclass(frozen=True, eq=False)
class Confinement:
    filter: Filter
    key: Hashable
    """The same for callers who see the same records."""

    @classmethod
    def of(cls, filters: Mapping[Any, Any]) -> "Confinement":
        """Raises `BadParameter`. Its text never has a value."""
        parameters = strict_parameters(filters)
        for name, value in parameters:
            if name in _ABOUT_A_LIST:
                raise BadParameter(name, "does not say which records a caller may see")
            if name.startswith(ANNOTATION) and value == "null":
                raise BadParameter(name, 'is "null", which would match every record that has None there')
        if (filter := Filter.parse(parameters)).keeps_all:
            raise BadParameter("the dict", "has no filter. Return True for a caller who may see everything")
        # An age such as 30d names other records as time passes.
        minute = time.time() // 60 if math.isfinite(filter.since) or math.isfinite(filter.until) else None
        return cls(filter, (frozenset(parameters), minute))

    def narrowed(self, asked: Filter) -> Filter:
        """What both keep."""
        own = self.filter
        exact, annotations = _both(own.exact, asked.exact), _both(own.annotations, asked.annotations)
        statuses = own.statuses & asked.statuses if own.statuses and asked.statuses else own.statuses | asked.statuses
        # A backend may take an empty set for no filter, so a contradiction is asked as an id that no record has.
        if not all([*exact.values(), *annotations.values(), statuses or not own.statuses]):
            return Filter({"id": {""}}, limit=asked.limit, sort=asked.sort)
        return replace(
            asked,
            exact=exact,
            annotations=annotations,
            statuses=statuses,
            texts=own.texts + asked.texts,
            without=own.without | asked.without,
            since=max(own.since, asked.since),
            until=min(own.until, asked.until),
        )

    def shows_request(self, request: Stored) -> bool:
        """A request has no model or bodies, so annotations alone decide where the filters have any."""
        if self.filter.annotations:
            return self.filter.matches_annotations(request.annotations)
        return self.filter.matches(request)


def _both(one: dict[str, set[str]], other: dict[str, set[str]]) -> dict[str, set[str]]:
    return one | other | {name: one[name] & other[name] for name in one.keys() & other.keys()}
