"""Log probabilities for the tokens that llama.cpp checked as a draft, of which it reports none.

Only its route for plain text names those tokens, so a chat's answer is generated there too. The reply is passed on up
to the first such token. The rest waits until the generation has ended and the runner has scored them one by one.
"""

from dataclasses import replace

from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Emit, Event, Logprob, Progress, Step, Unscored
from gguf_engine._pipeline.scoring import score_token
from gguf_engine._runners.runner import Runner


class Backlog:
    def __init__(self, emit: Emit) -> None:
        self.events: list[Event] = []
        self._emit = emit
        self._progress: list[Event] = []
        self._tokens: list[int] = []
        self._steps_read = 0

    async def emit(self, events: list[Event]) -> None:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Progress):
                self._progress = [event]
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
        for step in unscored.steps[self._steps_read : unscored.number + 1]:
            self._tokens += await _tokens_of(step, runner)
        self._steps_read = unscored.number + 1
        score = await score_token([*unscored.prompt, *self._tokens], job, runner)
        text = unscored.steps[unscored.number].text
        return score | {"token": text, "bytes": list(text.encode())}


async def _tokens_of(step: Step, runner: Runner) -> list[int]:
    """llama.cpp names only the last token of a character that has several, so the others are found from the text."""
    if step.count == 1:
        return [step.last_token]
    tokens = await runner.client.tokenize(step.text, add_special=False, parse_special=False)
    # A SentencePiece vocabulary puts a space first.
    return tokens[-step.count :] if tokens[-1:] == [step.last_token] else tokens
