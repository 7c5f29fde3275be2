"""Stage three: queues the jobs for slots, runs them side by side, and passes on their events as they come."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from gguf_engine._errors import RunnerLost, invalid
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Event, Finish
from gguf_engine._pipeline.reader import Reader
from gguf_engine._pipeline.scoring import score_prompt
from gguf_engine._runners.http import hang_up
from gguf_engine._runners.runner import Runner, parse_reply
from gguf_engine._runners.slots import Slot
from gguf_engine._traffic import Traffic

Emit = Callable[[list[Event]], Awaitable[None]]
Item = TypeVar("Item")


async def dispatch(jobs: Sequence[Job], runner: Runner, traffic: Traffic, emit: Emit) -> None:
    sized = [(job, job.cache_tokens) for job in jobs]
    await in_slots(sized, runner, traffic, lambda job, slot: _run(job, slot, runner, emit))


async def in_slots(
    items: Sequence[tuple[Item, int]],
    runner: Runner,
    traffic: Traffic,
    work: Callable[[Item, Slot], Coroutine[Any, Any, None]],
) -> None:
    """Does the work of each item in a slot with room for its tokens. The first failure ends them all.

    A request stands in line for one slot at a time, so a long list of prompts takes turns with other requests.
    """
    # A slot is free once the runner is done, so without this a client that reads nothing would pile up replies.
    unread = asyncio.Semaphore(runner.slots.count)
    waiting: AbstractContextManager[None] = traffic.waiting()

    async def work_and_release(item: Item, slot: Slot) -> None:
        try:
            await work(item, slot)
        finally:
            slot.release()
            unread.release()

    try:
        with ExitStack() as running:
            async with asyncio.TaskGroup() as group:
                for number, (item, tokens) in enumerate(items):
                    await unread.acquire()
                    slot = await runner.slots.acquire(tokens, waiting)
                    running.callback(slot.release)
                    if not number:
                        running.enter_context(traffic.running())
                        waiting = nullcontext()
                    group.create_task(work_and_release(item, slot))
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def _run(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    if "json_schema" in job.body and not job.prompt.chat:
        await _check_schema(job, runner)
    echo = Delta(job.index, 0, job.prompt.given) if job.echo else None
    if echo and job.score_prompt:
        echo.logprobs = await score_prompt(job.prompt.tokens, job.body["n_probs"], runner)
    if not job.max_tokens:
        finish = Finish(job.index, "length", {})
        await emit([echo, finish] if echo else [finish])
        return
    reader = Reader(job)
    response = await runner.client.open(job.path, job.body)
    response.on_end = slot.release
    try:
        while not reader.finished:
            data = await response.read()
            if response.status != 200:
                parse_reply(response.status, data + await response.read_all(), job.blame)
            if not data:
                raise RunnerLost
            events = reader.feed(data)
            # Not before the runner has taken the job, since a refusal must come as a status and not in a stream.
            if echo:
                events, echo = [echo, *events], None
            if events:
                await emit(events)
    finally:
        if reader.finished and not reader.cut_short:
            response.close()
        await hang_up(response)


async def _check_schema(job: Job, runner: Runner) -> None:
    """A build with llguidance drops a schema that it cannot compile, and says nothing. So we see whether it holds."""
    not_json = (await runner.client.tokenize("#", add_special=False))[-1]
    body = {
        "prompt": [not_json],
        "n_predict": 1,
        "logit_bias": [[not_json, 1e6]],
        "json_schema": job.body["json_schema"],
    }
    if (await runner.client.call("/completion", body, blame=job.blame))["content"].strip() == "#":
        raise invalid(job.blame, f"llama.cpp cannot compile the JSON schema in `{job.blame}`, or nothing satisfies it.")
