"""Stops a request whose grammar turns out to hold up other clients.

llama.cpp applies grammars on the one thread that serves all slots. The built-in runner answers `/slots` from that
thread too, even while the model computes. So the wait for an answer is time spent on sampling, whatever the model's own
speed. A request may take a `SHARE` of the time that all else takes, and `ALLOWANCE` more.
"""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from typing import Any, NoReturn

from gguf_engine._constraints.costs import MAX_SECONDS
from gguf_engine._errors import RequestError, invalid
from gguf_engine._pipeline.build import Job
from gguf_engine._runners.runner import Runner
from gguf_engine._runners.slots import Slot

ALLOWANCE = 0.6
NOTICEABLE = 0.1
"""Seconds of one wait. An ordinary grammar takes less."""
PAUSE = 0.02
SHARE = 0.25


class FairTurn:
    def __init__(self, jobs: Sequence[Job], runner: Runner) -> None:
        cost = jobs[0].prompt.cost
        self.at_once = min(len(jobs), runner.slots.count, max(1, int(MAX_SECONDS / max(cost.seconds, 1e-6))))
        """How many of the request's completions may be generated at a time."""
        # A cost that is small once adds up over many completions.
        suspect = cost.needs_watching or (cost.seconds > 0 and len(jobs) > 1)
        self._is_watched = suspect and runner.settings["runner"] == "built-in"
        self._runner = runner
        self._param = jobs[0].blame
        self._excess = 0.0
        self._running: set[Slot] = set()

    async def count(self, slot: Slot, completion: Coroutine[Any, Any, None]) -> None:
        self._running.add(slot)
        try:
            await completion
        finally:
            self._running.remove(slot)

    async def keep(self, work: Coroutine[Any, Any, None]) -> None:
        """Does the request's work, or fails once it has had more than its turn."""
        if not self._is_watched:
            return await work
        tasks = [asyncio.create_task(work), asyncio.create_task(self._watch())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self) -> NoReturn:
        has_company = False
        while True:
            await asyncio.sleep(PAUSE)
            if not self._running:
                continue
            # One stall alone may be anybody's, as when a conversation is moved out of its slot.
            limit = max(_noticeable(has_company), ALLOWANCE - self._excess) if self._excess else None
            start = time.monotonic()
            try:
                async with asyncio.timeout(limit):
                    await self._runner.client.call("/slots")
            except RequestError:
                # The generation itself knows better what became of it.
                continue
            except TimeoutError:
                raise invalid(
                    self._param,
                    f"The generation was stopped: holding it to `{self._param}` took so long that it held up other "
                    "requests. Make it smaller or less ambiguous.",
                ) from None
            waited = time.monotonic() - start
            has_company = self._runner.slots.has_others(self._running)
            change = waited if waited > _noticeable(has_company) else -SHARE * (waited + PAUSE)
            self._excess = max(0, self._excess + change)


def _noticeable(has_company: bool) -> float:
    """With nobody to hold up, only a wait that a newcomer could not bear counts."""
    return NOTICEABLE if has_company else MAX_SECONDS
