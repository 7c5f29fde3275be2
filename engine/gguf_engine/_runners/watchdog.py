"""Ends a runner that lives but makes no progress, so that the pool replaces it.

Silence on a stream proves nothing, since one batch of a large model can take minutes. So the runner is asked. Time is
counted in ticks, of which none pass while the engine itself is suspended.
"""

import asyncio
import threading
from typing import Any

from gguf_engine._errors import RequestError
from gguf_engine._runners.runner import Runner

TICK = 1.0
PAUSE = 4
"""Ticks between questions."""
SILENT_TICKS = 25
STALLED_TICKS = 1800
"""For a runner that answers, with a generation that gains no token and no batch of its prompt."""


def start(runner: Runner) -> None:
    threading.Thread(target=lambda: asyncio.run(_watch(runner)), name="gguf-engine-watchdog", daemon=True).start()


async def _watch(runner: Runner) -> None:
    # The built-in runner reports on its slots even during a batch, and stops only if its main loop is stuck, as in
    # a grammar. An older llama-server reports between batches, and a remote one would be kept from sleeping.
    answers_in_batch = runner.settings["runner"] == "built-in"
    questions = [_Question(runner, "/slots" if answers_in_batch else "/health")]
    if runner.process and not answers_in_batch:
        questions.append(_Question(runner, "/slots"))
    while not runner.ended.is_set():
        await asyncio.sleep(TICK)
        for question in questions:
            question.tick()
        if questions[0].silent >= SILENT_TICKS:
            runner.stuck = f"gave no answer for {SILENT_TICKS * TICK:.0f} s"
        elif questions[-1].stalled >= STALLED_TICKS:
            runner.stuck = f"made no progress for {STALLED_TICKS * TICK:.0f} s"
        else:
            continue
        runner.ended.set()
        if not runner.process:
            runner.client.abandon()


class _Question:
    def __init__(self, runner: Runner, path: str) -> None:
        self.silent = 0
        self.stalled = 0
        self._runner = runner
        self._path = path
        self._asking: asyncio.Task[None] | None = None
        self._work: list[Any] = []

    def tick(self) -> None:
        self.silent += 1
        self.stalled += 1
        if self.silent >= PAUSE and (self._asking is None or self._asking.done()):
            self._asking = asyncio.create_task(self._ask())

    async def _ask(self) -> None:
        try:
            reply = await self._runner.client.call(self._path)
        except RequestError as error:
            if error.code == "runner_died":
                return
            reply = None
        work = [slot for slot in reply if slot.get("is_processing")] if isinstance(reply, list) else []
        self.silent = 0
        if not work or work != self._work:
            self.stalled, self._work = 0, work
