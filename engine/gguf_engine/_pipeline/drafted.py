"""Log probabilities for the tokens that llama.cpp checked as a draft, of which it reports none.

A reply is passed on up to the first such token. The rest waits until the generation has ended and the runner has scored
those tokens one by one. A request that gets no draft, as most do, is not affected.
"""

from dataclasses import replace
from functools import partial

from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Emit, Event, Logprob, Progress, Step, Unscored
from gguf_engine._pipeline.scoring import score_token
from gguf_engine._pipeline.structured import up_to_answer
from gguf_engine._runners.runner import Runner


class Backlog:
    def __init__(self, emit: Emit) -> None:
        self.events: list[Event] = []
        self._emit = emit
        self._progress: list[Event] = []
        self._reasoning: list[str] = []
        self._tokens: list[int] = []
        self._steps_read = 0

    async def emit(self, events: list[Event]) -> None:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Progress):
                self._progress = [event]
            elif isinstance(event, Delta):
                self._reasoning.append(event.reasoning)
            waits = self.events or (isinstance(event, Delta) and any("unscored" in item for item in event.logprobs))
            (self.events if waits else passed).append(event)
        # Progress keeps a stream alive while it waits.
        await self._emit(passed or self._progress)

    async def score(self, job: Job, runner: Runner) -> None:
        for event in self.events:
            if isinstance(event, Delta):
                event = replace(event, logprobs=[await self._scored(item, job, runner) for item in event.logprobs])
            await self._emit([event])

    async def _scored(self, item: Logprob, job: Job, runner: Runner) -> Logprob:
        if "unscored" not in item:
            return item
        unscored: Unscored = item["unscored"]
        self._tokens = self._tokens or list(unscored.prompt or await self._before_answer(unscored, job, runner))
        for step in unscored.steps[self._steps_read : unscored.number + 1]:
            self._tokens += await _tokens_of(step, runner)
        self._steps_read = unscored.number + 1
        score = await score_token(self._tokens, job, runner)
        text = unscored.steps[unscored.number].text
        return score | {"token": text, "bytes": list(text.encode())}

    async def _before_answer(self, unscored: Unscored, job: Job, runner: Runner) -> list[int]:
        if unscored.steps[0].count == 1 or "add_generation_prompt" in job.prompt.chat:
            return job.prompt.tokens
        return await up_to_answer(job, "".join(self._reasoning), runner)


async def _tokens_of(step: Step, runner: Runner) -> list[int]:
    """llama.cpp names no drafted token of a chat, and of a character's tokens only the last. The text gives those."""
    if step.count == 1 and step.token is not None:
        return [step.token]
    # A SentencePiece vocabulary puts a space before a text, so the text follows a line end unless the two merge.
    tokenize = partial(runner.client.tokenize, add_special=False, parse_special=False)
    line_end, both = await tokenize("\n"), await tokenize("\n" + step.text)
    return both[len(line_end) :] if both[: len(line_end)] == line_end else await tokenize(step.text)
