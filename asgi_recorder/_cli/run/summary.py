"""The totals that `run` gives once the program has ended, and the log that waits until then."""

import asyncio
import contextlib
import logging
import math
import os
import shlex
import time
from collections import Counter

from asgi_recorder._cli.pricing import how_to_get_prices
from asgi_recorder._cli.serving import is_worth_logging
from asgi_recorder._conversations.cache import is_missed
from asgi_recorder._conversations.findings import waste_order
from asgi_recorder._exports import figures
from asgi_recorder._exports.figures import Json, counted
from asgi_recorder._exports.findings import Finding
from asgi_recorder._files.databases import default_database
from asgi_recorder._reader.reader import NotFound, Reader
from asgi_recorder._record.record import Record
from asgi_recorder._record.stats import RecordSums, counts_of
from asgi_recorder._settings import Settings

_MAX_LOG_LINES = 20
_MAX_IDS = 100_000
_MAX_RUNS, _MAX_FINDINGS = 100, 3
_LINKING_SECONDS, _FINDING_SECONDS = 5.0, 3.0
_UNCHECKED = "some calls were not checked for findings"


class HeldLog(logging.Handler):
    """Keeps the log and the warnings of this process off the program's screen, from when it is made."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines: dict[str, None] = {}
        logging.getLogger().addHandler(self)
        logging.captureWarnings(True)

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage().removeprefix("asgi-recorder: ").partition("\n")[0]
        # `run` prints the link itself.
        is_noise = line.startswith("the dashboard is at") or not is_worth_logging(record)
        if record.exc_info and record.exc_info[0]:
            line += f": {record.exc_info[0].__name__}"
        if not is_noise and len(self._lines) < _MAX_LOG_LINES:
            self._lines[line] = None

    def take(self) -> list[str]:
        lines, self._lines = self._lines, {}
        return list(lines)


class Tally:
    """This run's calls. The database may also have those of other runs, earlier or under way."""

    def __init__(self) -> None:
        self.calls, self._states, self.began_at = 0, Counter[str](), time.time()
        self.tool_calls = self._failed_tools = 0
        self._sums, self._ids = RecordSums(), set[str]()
        self._may_have_missed = 0
        """The calls that report their cached tokens. `_ids` has theirs."""
        self._own_ids = set[str]()
        self._first, self._last = math.inf, -math.inf
        self._runs: dict[str | None, str] = {}
        """The id of a call of each of the first runs. A run's own id may be any text."""
        self._sample_rate: float | None = None
        self._lacks_price = False

    def add(self, record: Record) -> None:
        if record.tool:
            self.tool_calls += 1
            self._failed_tools += record.state == "failed"
        else:
            self.calls += 1
            self._states[record.state] += 1
        if len(self._runs) <= _MAX_RUNS:
            self._runs.setdefault(record.run_id, record.id)
        if len(self._own_ids) < _MAX_IDS:
            self._own_ids.add(record.id)
        self._sample_rate = record.sample_rate
        self._sums.add(record.to_dict())
        self._lacks_price |= record.cost is None and bool(counts_of(record.tokens)["input"])
        self._first, self._last = min(self._first, record.started_at), max(self._last, record.started_at)
        if counts_of(record.tokens)["cached"] is not None:
            self._may_have_missed += 1
            if len(self._ids) < _MAX_IDS:
                self._ids.add(record.id)

    def totals(self, reader: Reader) -> str:
        misses, is_exact = asyncio.run(self._count_misses(reader)) if self._ids else (0, True)
        tokens = figures.total_tokens(self._sums.tokens, self._sums.uncounted, "call")
        cost = figures.total_cost(self._sums.cost, self._sums.unpriced, "call")
        unusual = [f"{count:,} {state}" for state, count in self._states.items() if state != "completed"]
        missed = f"{misses:,} cache {'miss' if misses == 1 else 'misses'}"
        sample = figures.sample_in_words({"sample_rate": self._sample_rate})
        failed = f" ({self._failed_tools:,} failed)" if self._failed_tools else ""
        parts = (
            counted(self.calls, "call") + (f" ({', '.join(unusual)})" if unusual else ""),
            counted(self.tool_calls, "tool call") + failed if self.tool_calls else "",
            f"tokens: {tokens}" if tokens else "no tokens reported",
            cost and f"cost {cost}",
            missed if is_exact else f"{missed} among the calls that could be checked",
            sample and f"sampled {sample}",
        )
        return "; ".join(filter(None, parts))

    def how_to_price(self, settings: Settings) -> list[str]:
        """Whoever has turned list prices off needs no advice."""
        return [how_to_get_prices(is_service=False)] if self._lacks_price and settings.cost else []

    def findings(self, reader: Reader, settings: Settings) -> list[str]:
        found, is_complete = asyncio.run(self._find(reader))
        found.sort(key=waste_order)
        lines = [f"{one.kind}: {one.in_words}" for one in map(Finding.of, found[:_MAX_FINDINGS])]
        more = len(found) - len(lines)
        if rest := figures.listed(more and counted(more, "more finding"), not is_complete and _UNCHECKED):
            file = settings.database or settings.save_to
            lines.append(f"{rest}: asgi-recorder check --file {shlex.quote(file)} {self._times}" if file else rest)
        return lines

    def how_to_open(self, settings: Settings) -> list[str]:
        if not (file := settings.database or settings.save_to):
            return ["they are in Redis" if settings.redis_url else "they were not kept: give --database or --save"]
        name = shlex.quote(file)
        view = "" if "ASGI_RECORDER_DATABASE" not in os.environ and file == str(default_database()) else f" {name}"
        if len(self._runs) == 1:
            in_text = f"or show this run: asgi-recorder show {next(iter(self._runs.values()))} --run --file {name}"
        else:
            in_text = f"or list their runs: asgi-recorder runs --file {name} {self._times}"
        listing = f"or list them: asgi-recorder list --file {name} {self._times}"
        return [f"open them with: asgi-recorder view{view}", in_text, listing]

    @property
    def _times(self) -> str:
        return f"--since {math.floor(self._first * 1000) / 1000} --until {math.ceil(self._last * 1000) / 1000}"

    async def _find(self, reader: Reader) -> tuple[list[Json], bool]:
        """Also whether every run was looked at. A session that was resumed has an earlier command's findings too."""
        found, unseen = list[Json](), len(self._runs)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FINDING_SECONDS):
                for run_id, call_id in list(self._runs.items())[:_MAX_RUNS]:
                    with contextlib.suppress(NotFound):  # evicted
                        run = await reader.run(run_id or call_id)
                        found += [one for one in run["findings"] if one["id"] in self._own_ids]
                        unseen -= 1
        return found, not unseen and self.calls + self.tool_calls == len(self._own_ids)

    async def _count_misses(self, reader: Reader) -> tuple[int, bool]:
        """Also whether every call was looked at."""
        unseen, misses, found = self._ids.copy(), 0, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINKING_SECONDS):
                while unseen:
                    id = unseen.pop()
                    steps = [step for step in await reader.steps(id) if step.id in unseen or step.id == id]
                    unseen.difference_update(step.id for step in steps)
                    misses, found = misses + sum(map(is_missed, steps)), found + len(steps)
        return misses, found == self._may_have_missed
