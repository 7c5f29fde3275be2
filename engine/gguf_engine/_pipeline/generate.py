"""One generation: a request to the runner, and its stream as events."""

from collections.abc import Callable
from typing import Any

from gguf_engine._errors import RunnerLost
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Emit, Event
from gguf_engine._pipeline.reader import Reader
from gguf_engine._runners.http import hang_up
from gguf_engine._runners.runner import Runner, parse_reply


class Enough(Exception):
    """Raised by `emit` to end the generation early."""


async def generate(
    job: Job, runner: Runner, emit: Emit, *, on_end: Callable[[], None] | None = None, first: Event | None = None
) -> dict[str, Any]:
    """Returns llama.cpp's last timings. `on_end` is called as soon as the runner is done, read or not."""
    reader = Reader(job)
    response = await runner.client.open(job.path, job.body)
    response.on_end = on_end
    try:
        while not reader.finished:
            data = await response.read()
            if response.status != 200:
                parse_reply(response, data + await response.read_all(), job.blame)
            if not data:
                raise RunnerLost
            events = reader.feed(data)
            # Not before the runner has taken the job, since a refusal must come as a status and not in a stream.
            if first:
                events, first = [first, *events], None
            if events:
                await emit(events)
    except Enough:
        pass
    finally:
        if reader.finished and not reader.cut_short:
            response.close()
        await hang_up(response)
    return reader.timings
