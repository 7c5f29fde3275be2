"""How far a long step has come, on standard error: a bar on a terminal, and elsewhere a line now and then."""

import sys
from time import monotonic
from typing import Self

from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from asgi_recorder._cli.output import console, say
from asgi_recorder._exports.figures import counted
from asgi_recorder._exports.printable import one_line

_QUIET_SECONDS = 0.5
_BAR_SECONDS, _LINE_SECONDS = 0.1, 5.0


class Progress:
    """A step that is soon over shows nothing."""

    def __init__(self, step: str) -> None:
        self._share: float | None = None
        self._step, self._count = step, 0
        self._due_at = monotonic() + _QUIET_SECONDS
        words = TextColumn("{task.description}", markup=False)
        columns = words, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Bar(*columns, console=console(stderr=True), transient=True, auto_refresh=False)
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def set_share(self, share: float) -> None:
        """From 0 to 1, where the size of the whole is known."""
        self._share = share

    def count_record(self) -> None:
        self._count += 1
        if monotonic() < self._due_at:
            return
        words = f"{self._step}: {counted(self._count, 'record')}"
        if sys.stderr.isatty():
            total = None if self._share is None else 1
            self._bar.update(self._task, description=one_line(words), total=total, completed=self._share)
            self._bar.start()
            self._bar.refresh()
            self._due_at = monotonic() + _BAR_SECONDS
        else:
            say(words if self._share is None else f"{words}, {self._share:.0%}")
            self._due_at = monotonic() + _LINE_SECONDS
