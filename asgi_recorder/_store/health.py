"""Whether a backend can be used, and what the log says of it."""

import math
from time import monotonic

from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._store.backend import Backend, Unavailable
from asgi_recorder._store.hub import Hub

_REPEAT_SECONDS = 60.0
"""A disk that is nearly full fails now and then, and must not fill the log."""


class Health:
    def __init__(self, backend: Backend, hub: Hub, faults: Faults) -> None:
        self._backend, self._hub, self._faults = backend, hub, faults
        self.problems: dict[str, str] = {}
        """By "reading" and "writing"."""
        self.read_failures = 0
        self._logged_at: dict[object, float] = {}
        self._owes_good_news = False
        self._dropped_when_logged = self.dropped

    @property
    def dropped(self) -> int:
        return self._faults.counts.get(self._backend.name, 0)

    @property
    def problem(self) -> str | None:
        return next(iter(self.problems.copy().values()), None)

    def fail(self, activity: str, problem: Unavailable) -> None:
        self.read_failures += activity == "reading"
        is_new = str(problem) not in self.problems.copy().values()
        was_working, self.problems[activity] = not self.problems, str(problem)
        # One outage may show as a refused connection and then as a timeout.
        is_news = was_working if problem.is_temporary else is_new
        if is_news and monotonic() - self._logged_at.get(str(problem), -math.inf) > _REPEAT_SECONDS:
            self._logged_at[str(problem)], self._owes_good_news = monotonic(), True
            effect = "Records wait while there is room" if problem.is_temporary else "Records are dropped and counted"
            ending = "" if self._backend.is_read_only else f" {effect}, and the service's traffic is not affected."
            logger.error("asgi-recorder: %s cannot be used: %s.%s", self._backend.title, problem, ending)
        if is_new:
            self._hub.publish()

    def succeed(self, activity: str) -> None:
        if not self.problems.pop(activity, None):
            return
        if not self.problems and self._owes_good_news:
            self._owes_good_news = False
            message = "asgi-recorder: %s works again. %d records were dropped."
            logger.warning(message, self._backend.title, self._newly_dropped())
        self._hub.publish()

    def log_dropped(self) -> None:
        if count := self._newly_dropped():
            logger.warning("asgi-recorder: %d records were dropped, and are not in %s.", count, self._backend.title)

    def _newly_dropped(self) -> int:
        before, self._dropped_when_logged = self._dropped_when_logged, self.dropped
        return self._dropped_when_logged - before
