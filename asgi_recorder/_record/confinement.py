"""The filters to which `authorize` confines a caller."""

import math
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from asgi_recorder._record.filters import ANNOTATION, BadParameter, Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._record.strict_filters import strict_parameters

_ABOUT_A_LIST = ("limit", "before", "sort", "conversation")
"""Whether a record passes these depends on other records."""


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
