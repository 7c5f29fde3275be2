"""Chooses a job's slot, and fills it from another slot that has already read most of the prompt.

A sub-agent or a second session starts with thousands of tokens that its parent's slot holds, and may not take that
slot. llama.cpp can copy a slot only through a file, which is in the runner's private folder for that moment.
"""

import asyncio
from pathlib import Path

from gguf_engine._errors import RequestError, RunnerLost
from gguf_engine._log import log
from gguf_engine._pipeline.build import Job
from gguf_engine._runners.runner import Runner
from gguf_engine._runners.slots import Slot


async def place(job: Job, slot: Slot, runner: Runner) -> None:
    runner.slots.place(slot, job.prompt.tokens, job.prompt.agent, may_copy=job.body.get("cache_prompt", True))
    if slot.number is not None:
        job.body["id_slot"] = slot.number
    try:
        for copy in slot.waits_for:
            await asyncio.wrap_future(copy.done)
        if slot.copy:
            await _copy(slot.copy.source, job.body["id_slot"], runner)
    finally:
        if slot.copy:
            slot.copy.done.set_result(None)


async def _copy(source: int, target: int, runner: Runner) -> None:
    assert runner.process
    file = Path(runner.process.folder, f"slot-{target}")
    try:
        await runner.client.call(f"/slots/{source}?action=save", {"filename": file.name})
        await runner.client.call(f"/slots/{target}?action=restore", {"filename": file.name})
    except RunnerLost:
        raise
    except RequestError as error:
        # The disk or a shared cache may be full. The prompt is then read as usual.
        log().debug("A slot was not copied: %s", error.message)
    finally:
        await asyncio.to_thread(file.unlink, missing_ok=True)
