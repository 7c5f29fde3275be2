"""Stage three: queues the jobs for slots, runs them side by side, and passes on their events as they come."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from gguf_engine._errors import RunnerLost, UnparsedReply
from gguf_engine._pipeline import structured
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.conversation import has_media
from gguf_engine._pipeline.drafted import Backlog
from gguf_engine._pipeline.events import Delta, Emit, Event, Finish, prompt_timings
from gguf_engine._pipeline.fair_turn import FairTurn
from gguf_engine._pipeline.generate import generate
from gguf_engine._pipeline.placing import place
from gguf_engine._pipeline.scoring import score_prompt
from gguf_engine._runners.runner import Runner
from gguf_engine._runners.slots import Slot
from gguf_engine._traffic import Traffic

Item = TypeVar("Item")


async def dispatch(jobs: Sequence[Job], runner: Runner, traffic: Traffic, emit: Emit) -> None:
    sized = [(job, job.cache_tokens) for job in jobs]
    turn = FairTurn(jobs, runner)
    await turn.keep(
        in_slots(
            sized, runner, traffic, lambda job, slot: turn.count(slot, _run(job, slot, runner, emit)), turn.at_once
        )
    )


async def in_slots(
    items: Sequence[tuple[Item, int]],
    runner: Runner,
    traffic: Traffic,
    work: Callable[[Item, Slot], Coroutine[Any, Any, None]],
    at_once: int | None = None,
) -> None:
    """Does the work of each item in a slot with room for its tokens. The first failure ends them all.

    A request stands in line for one slot at a time, so a long list of prompts takes turns with other requests.
    """
    # A slot is free once the runner is done, so without this a client that reads nothing would pile up replies.
    unread = asyncio.Semaphore(at_once or runner.slots.count)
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
        # If the runner read one job of a request, the request is not sent again.
        first = min(failures.exceptions, key=lambda error: isinstance(error, RunnerLost) and error.unread)
        raise first from first.__cause__


async def _run(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    if not job.scores_drafts:
        return await _generate(job, slot, runner, emit)
    backlog = Backlog(emit)
    await _generate(job, slot, runner, backlog.emit)
    if backlog.events:
        async with _another_slot(job, slot, runner):
            await backlog.score(job, runner)
    return None


async def _generate(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    await place(job, slot, runner)
    if not job.prompt.chat:
        await _complete(job if job.schema is None else await structured.held_to_schema(job, runner), slot, runner, emit)
    elif not job.max_tokens:
        await _warm_cache(job, slot, runner, emit)
    elif job.schema is not None:
        await structured.run_chat(job, slot, runner, emit)
    else:
        await _chat(job, slot, runner, emit)


async def _complete(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    echo = Delta(job.index, 0, job.prompt.given) if job.echo else None
    if echo and job.score_prompt:
        echo.logprobs = await score_prompt(job, runner)
    if job.max_tokens:
        await generate(job, runner, emit, on_end=slot.release, first=echo)
    else:
        finish = Finish(job.index, "length", {})
        await emit([echo, finish] if echo else [finish])


async def _chat(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    """llama.cpp discards a reply that is not in its template's format, so that is generated again as plain text."""
    try:
        await generate(job, runner, emit, on_end=slot.release)
    except UnparsedReply as error:
        if error.after_text or has_media(job.prompt.chat["messages"]):
            raise
        async with _another_slot(job, slot, runner) as again:
            await generate(job.as_text(job.prompt.tokens), runner, emit, on_end=again.release)


@asynccontextmanager
async def _another_slot(job: Job, first: Slot, runner: Runner) -> AsyncIterator[Slot]:
    first.release()
    slot = await runner.slots.acquire(job.cache_tokens, nullcontext())
    try:
        await place(job, slot, runner)
        yield slot
    finally:
        slot.release()


async def _warm_cache(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    """llama.cpp always generates a token, which is dropped."""

    async def without_text(events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Finish):
                await emit([Finish(job.index, "length", prompt_timings(event.timings))])
            elif not isinstance(event, Delta):
                await emit([event])

    await _chat(replace(job, body=job.body | {"n_predict": 1}), slot, runner, without_text)
