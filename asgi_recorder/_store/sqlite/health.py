"""Whether the file can be used, and what the log says of it."""

import math
from time import monotonic

from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.problems import Unavailable

NAME = "database"
"""What dropped records are counted under."""

_REPEAT_SECONDS = 60.0
"""A disk that is nearly full fails now and then, and must not fill the log."""


class Health:
    def __init__(self, file: DatabaseFile, hub: Hub, faults: Faults) -> None:
        self._path, self._hub, self._faults = file.path, hub, faults
        self._is_written = not file.is_read_only
        self._problems: dict[str, str] = {}
        """By "reading" and "writing"."""
        self._logged_at: dict[str, float] = {}
        self._owes_good_news = False
        self._dropped_when_logged = self.dropped

    @property
    def dropped(self) -> int:
        return self._faults.counts[NAME]

    @property
    def problem(self) -> str | None:
        return next(iter(self._problems.copy().values()), None)

    def fail(self, activity: str, problem: Unavailable) -> None:
        cause = str(problem)
        is_new = cause not in self._problems.copy().values()
        self._problems[activity] = cause
        if is_new and monotonic() - self._logged_at.get(cause, -math.inf) > _REPEAT_SECONDS:
            self._logged_at[cause], self._owes_good_news = monotonic(), True
            effect = "Records wait while there is room" if problem.is_busy else "New records are dropped and counted"
            ending = f" {effect}, and the service's traffic is not affected." if self._is_written else ""
            logger.error("asgi-recorder: the database %s cannot be used: %s.%s", self._path, cause, ending)
        if is_new:
            self._hub.publish()

    def succeed(self, *activities: str) -> None:
        if not [activity for activity in activities if self._problems.pop(activity, None)]:
            return
        if not self._problems and self._owes_good_news:
            self._owes_good_news = False
            logger.warning(
                "asgi-recorder: the database %s works again. %d records were dropped.",
                self._path,
                self._newly_dropped(),
            )
        self._hub.publish()

    def log_replaced(self, records: int) -> None:
        logger.warning(
            "asgi-recorder: the database %s was moved, removed or replaced. The %d records that it had went with it.",
            self._path,
            records,
        )

    def log_dropped(self) -> None:
        if count := self._newly_dropped():
            logger.warning("asgi-recorder: %d records were dropped, and are not in %s.", count, self._path)

    def _newly_dropped(self) -> int:
        before, self._dropped_when_logged = self._dropped_when_logged, self.dropped
        return self._dropped_when_logged - before
