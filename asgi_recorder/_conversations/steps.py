"""An exchange's place in its conversation."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.fingerprints import combine
from asgi_recorder._conversations.layout import Group
from asgi_recorder._conversations.table import RETRY, Entry


class Step(NamedTuple):
    """An exchange's place in its conversation, as it was when it was asked for."""

    seq: int
    """0 while it is not stored."""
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
    tried_id: str | None = None
    """Of a retry that continues nothing, the try before it."""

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
        if self.depth is None:  # a sub-agent may begin with its parent's history, whose failures are not its own
            turns, failures = 0, prompt.recent[-2].failures if len(prompt.recent) > 1 else 0
        elif group := self.sent_back:
            turns, failures = group.turns, group.failures
        else:
            turns, failures = self.previous.prompt.last.turns + 1, self.previous.prompt.last.failures
        return max(0, prompt.last.turns - turns), max(0, prompt.last.failures - failures)

    def count_failed_tools(self) -> int:
        """Those that are new in its request or its reply."""
        return self.count_new()[1] + (0 if self.is_retry and self.digest.is_fetch else self.digest.reply_failures)


def attempt_of(digest: Digest) -> int:
    """Of the exchanges that continue one and have this in common, all but the first are retries."""
    if digest.is_fetch:
        return combine(*(reply.said.gist for reply in digest.replies))
    return digest.prompt.last.identity or digest.prompt.last.context


def step_after(entry: Entry, parent: Entry | None, depth: int | None) -> Step:
    """As if no other exchange had sent the same, or continued that parent."""
    digest = entry.digest
    if parent is None:
        return Step(entry.seq, entry.id, digest)
    if depth == RETRY:
        return Step(entry.seq, entry.id, digest, is_retry=True, tried_id=parent.id)
    is_retry = digest.is_fetch and attempt_of(digest) == attempt_of(parent.digest._replace(is_fetch=True))
    idle_seconds = digest.started_at - parent.digest.started_at
    return Step(entry.seq, entry.id, digest, digest.is_fetch, parent.id, parent.digest, depth, is_retry, idle_seconds)


def step_against(step: Step, other: Entry, is_descendant: bool, is_same_request: bool) -> Step:
    """As if it continued that one. `is_same_request` decides for requests that have no turns."""
    prompt, other_prompt = step.digest.prompt, other.digest.prompt
    if step.previous_id != other.id:
        is_in_history = is_descendant and not prompt.previous_reply_id
        depth = max(0, prompt.group_count - other_prompt.group_count - 1) if is_in_history else None
        step = step_after(Entry(step.seq, step.id, step.digest), other, depth)
    is_same = prompt.whole == other_prompt.whole if prompt.whole else is_same_request
    return step._replace(is_repeated=is_same, is_retry=is_same)


def steps_among(steps: Iterable[Step], ids: Container[str | None]) -> list[Step]:
    """Those with these ids, oldest first. None continues, repeats or retries an exchange that is left out."""
    kept: list[Step] = []
    prompts, histories = set[int](), set[tuple[str | None, int]]()
    for step in (step for step in steps if step.id in ids):
        prompt = step.digest.prompt
        history = step.previous_id, attempt_of(step.digest)
        is_repeated = step.is_repeated and prompt.whole in prompts
        if step.tried_id and step.tried_id in ids:
            step = step._replace(is_repeated=is_repeated)
        elif step.previous_id is None or step.previous_id not in ids:
            step = Step(step.seq, step.id, step.digest, is_repeated)
        elif not step.digest.is_fetch:
            step = step._replace(is_repeated=is_repeated, is_retry=step.is_retry and history in histories)
        kept.append(step)
        prompts.add(prompt.whole)
        histories.add(history)
    return kept
