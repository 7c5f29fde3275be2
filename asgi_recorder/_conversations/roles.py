"""What each conversation of a run is: its main line, a sub-agent, a side call, or the rest of one that was compacted.

As with links, a wrong role is worse than none, so each needs text that passed from one exchange to another:
- A sub-agent's first question has a text from the arguments of an earlier tool call.
- After a compaction, the history has a summary that an earlier call was asked for.
Exchanges come oldest first, and only the latest tool calls and replies are remembered.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from asgi_recorder._apis.turns import Text, ToolCall, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import plain
from asgi_recorder._conversations.steps import Step

_RECENT_CALLS, _RECENT_SUMMARIES = 128, 8
_LEAST_ARGUMENT_BYTES, _MAX_ARGUMENT_BYTES, _MAX_ARGUMENTS = 6, 512, 4
_SAMPLE_BYTES = 40
_MAX_SEARCHED_CHARS = 200_000
_ASKS_FOR_SUMMARY = re.compile(r"summar|compact|compress|condens|snapshot", re.IGNORECASE)


class Called(NamedTuple):
    """A tool call in a reply."""

    key: str
    conversation: str
    at: float
    texts: list[bytes]
    """The longest strings among its arguments, as plain text."""


class Clue(NamedTuple):
    """That a conversation began with a text from a tool call."""

    is_the_question: bool
    """Whether that text is most of what it was first asked."""
    size: int
    called: Called


@dataclass
class Line:
    """A conversation of the run."""

    id: str
    started_at: float
    setup: tuple[int, int] = (0, 0)
    """The hashes of its sender and of its tools."""
    has_tools: bool = False
    turns: int = 0
    """Its exchanges, without retries."""
    group_count: int = 0
    clues: tuple[Clue, ...] = ()
    continues: "Line | None" = None
    role: str = "main"
    parent: str | None = None
    """The key of the tool call that started it."""


class _Summary(NamedTuple):
    id: str
    conversation: str
    samples: list[bytes]


class Roles:
    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.compactions: set[str] = set()
        """The ids of the exchanges whose replies took the place of a history."""
        self._called: deque[Called] = deque(maxlen=_RECENT_CALLS)
        self._summaries: deque[_Summary] = deque(maxlen=_RECENT_SUMMARIES)

    def add(self, conversation: str, step: Step, turns: list[Turn], calls: dict[str, ToolCall], end: float) -> None:
        """`turns` are those that are new in it, and `calls` those of its reply, by their keys."""
        prompt, asked = step.digest.prompt, _texts(turns, "request")
        line = self.lines.setdefault(conversation, Line(conversation, step.digest.started_at))
        is_shorter = step.previous is not None and prompt.group_count < step.previous.prompt.group_count
        if not step.is_retry and (not line.turns or is_shorter):
            line.setup = prompt.sender, prompt.setup.tools
            self._look_back(line, step, [plain(text[:_MAX_SEARCHED_CHARS]) for text in asked])
        line.has_tools |= prompt.has_tools
        line.turns, line.group_count = line.turns + (not step.is_retry), prompt.group_count
        self._called += (Called(key, conversation, end, _argument_texts(call)) for key, call in calls.items())
        if not calls and (step.is_retry or any(_ASKS_FOR_SUMMARY.search(text) for text in asked)):
            said = plain("".join(_texts(turns, "response")))
            starts = [(len(said) - _SAMPLE_BYTES) * share // 10 for share in (5, 7, 9)]
            if len(said) >= _SAMPLE_BYTES:
                self._summaries.append(
                    _Summary(step.id, conversation, [said[at : at + _SAMPLE_BYTES] for at in starts])
                )

    def decide(self, answered_at: dict[str, float]) -> None:
        """Given when the result of each tool call came, by its key."""
        taken: set[str | None] = set()
        has_agent = any(line.has_tools or line.turns > 1 for line in self.lines.values())
        for line in self.lines.values():
            clues = [one for one in line.clues if _is_enough(one, line, answered_at)]
            clue = max(clues, key=lambda one: (*one[:2], one.called.key not in taken, one.called.at), default=None)
            is_agent = line.has_tools or line.turns > 1
            if line.continues:
                line.role, line.parent = line.continues.role, line.continues.parent
            elif clue:
                line.role, line.parent = "subagent" if is_agent or clue.is_the_question else "side", clue.called.key
                taken.add(line.parent)
            elif has_agent and not is_agent:
                line.role = "side"

    def _look_back(self, line: Line, step: Step, asked: list[bytes]) -> None:
        if not line.turns:
            line.clues = tuple(self._clues(line, asked))
        summary = next((one for one in reversed(self._summaries) if _is_among(one.samples, asked)), None)
        if summary is None or any(clue.is_the_question for clue in line.clues):
            return
        if not line.turns:
            has_setup = step.digest.prompt.has_tools or step.digest.prompt.system_turns
            alike = [one for one in self.lines.values() if one.setup == line.setup and one.turns > 1]
            alike = [one for one in alike if has_setup or one.id == summary.conversation]
            longer = [one for one in alike if one.group_count > step.digest.prompt.group_count]
            line.continues = next(
                (one for one in longer if one.id == summary.conversation), longer[-1] if longer else None
            )
        if line.turns or line.continues:
            self.compactions.add(summary.id)

    def _clues(self, line: Line, asked: list[bytes]) -> Iterator[Clue]:
        for called in self._called:
            for text in called.texts if called.at <= line.started_at + 1 else ():
                if holders := [len(one) for one in asked if text in one]:
                    is_the_question = len(text) == _MAX_ARGUMENT_BYTES or 2 * len(text) >= min(holders)
                    yield Clue(is_the_question, len(text), called)
                    break


def _is_enough(clue: Clue, line: Line, answered_at: dict[str, float]) -> bool:
    """A text that is only a part of the question counts while the tool runs. A tool may also return at once."""
    return clue.is_the_question or clue.called.at <= line.started_at <= answered_at.get(clue.called.key, 0)


def _is_among(samples: list[bytes], texts: list[bytes]) -> bool:
    return any(sample in text for sample in samples for text in texts)


def _texts(turns: list[Turn], source: str) -> list[str]:
    return [part.text for turn in turns if turn.source == source for part in turn.parts if isinstance(part, Text)]


def _argument_texts(call: ToolCall) -> list[bytes]:
    values = _strings(jsonlib.loads_object(call.arguments) or call.arguments, 3)
    texts = [plain(value[: 4 * _MAX_ARGUMENT_BYTES])[:_MAX_ARGUMENT_BYTES] for value in values]
    return sorted((text for text in texts if len(text) >= _LEAST_ARGUMENT_BYTES), key=len, reverse=True)[
        :_MAX_ARGUMENTS
    ]


def _strings(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item, depth - 1)
