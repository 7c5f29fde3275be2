"""An exchange's place in its conversation."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.layout import Group


class Step(NamedTuple):
    """An exchange's place in its conversation, as it was when it was asked for."""

    id: str
    digest: Digest
    is_repeated: bool = False
    """Whether any earlier exchange sent the same."""
    previous_id: str | None = None
    previous: Digest | None = None
    depth: int | None = None
    """How many groups of its history follow the previous reply. `None` if that is not in its history."""
    is_retry: bool = False
    """Whether its conversation has had this history already, or for a fetch this reply."""
    idle_seconds: float = 0.0
    """Since the previous prompt was last sent, by the previous exchange or by another that continues it."""

    @property
    def sent_back(self) -> Group | None:
        """The previous reply in its history, if that is among the recent groups."""
        history = () if self.depth is None else self.digest.prompt.recent_up_to(self.depth)
        return history[-1] if history else None

    def count_new(self) -> tuple[int, int]:
        """The turns that its request adds to the conversation, and the failed tools among them."""
        prompt = self.digest.prompt
        if self.is_retry:
            return 0, 0
        if self.previous is None:
            return prompt.system_turns + prompt.last.turns, prompt.last.failures
        if self.depth is None:
            turns, failures = 0, 0
        elif group := self.sent_back:
            turns, failures = group.turns, group.failures
        else:
            turns, failures = self.previous.prompt.last.turns + 1, self.previous.prompt.last.failures
        return max(0, prompt.last.turns - turns), max(0, prompt.last.failures - failures)


def steps_among(steps: Iterable[Step], ids: Container[str | None]) -> list[Step]:
    """Those with these ids, oldest first. None continues, repeats or retries an exchange that is left out."""
    kept: list[Step] = []
    prompts, histories = set[int](), set[tuple[str | None, int]]()
    for step in (step for step in steps if step.id in ids):
        prompt = step.digest.prompt
        history = step.previous_id, prompt.last.context
        is_repeated = step.is_repeated and prompt.whole in prompts
        if step.previous_id is None or step.previous_id not in ids:
            step = Step(step.id, step.digest, is_repeated)
        elif not step.digest.is_fetch:
            step = step._replace(is_repeated=is_repeated, is_retry=step.is_retry and history in histories)
        kept.append(step)
        prompts.add(prompt.whole)
        histories.add(history)
    return kept
