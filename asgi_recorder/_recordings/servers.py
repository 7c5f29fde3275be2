"""Which recorded tool server a live one stands for.

Two servers get the same requests for their set-up, and answer them differently. So a server's address counts, though it
may have changed since, as a test's port does.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from asgi_recorder._recordings.recorded import Recorded, Request


class _Place(NamedTuple):
    server: str
    path: str

    @classmethod
    def of(cls, request: Request) -> "_Place":
        return cls(request.server or "", request.path.rstrip("/"))

    @property
    def host(self) -> str:
        return self.server.rpartition(":")[0]


class Servers:
    """For one run, and one thread at a time."""

    def __init__(self, calls: Iterable[Recorded], may_be_new: bool) -> None:
        """`may_be_new`: one that differs in more than its port is taken for a server that the file does not have."""
        self._recorded = list(dict.fromkeys(_Place.of(call.request) for call in calls if call.request.api))
        self._may_be_new = may_be_new
        self._known: dict[_Place, _Place] = {}

    def as_recorded(self, request: Request) -> Request:
        """With the address that its server has in the file. Among equals, servers are paired in order of first use."""
        if not request.api:
            return request
        if (live := _Place.of(request)) not in self._known:
            self._known[live] = live if live in self._recorded else self._nearest(live)
        found = self._known[live]
        return replace(request, server=found.server, path=request.path if found.path == live.path else found.path)

    def _nearest(self, live: _Place) -> _Place:
        free = [one for one in self._recorded if one not in self._known.values()]
        if self._may_be_new:
            free = [one for one in free if (one.host, one.path) == (live.host, live.path)]
        return max(free, key=lambda one: (one.path == live.path, one.host == live.host), default=live)
