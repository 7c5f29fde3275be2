"""What each call of a run is: of its main line, of a sub-agent, a side call, or a compaction.

As with links, a wrong role is worse than none. So unless the agent has said what a call is for, a role needs text that
passed from one exchange to another:
- A sub-agent's first question has a text from the arguments of an earlier tool call.
- After a compaction, the history has a summary that an earlier call was asked for.
Exchanges come oldest first, and only the latest tool calls and replies are remembered.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asgi_recorder._apis.turns import Data, Text, ToolCall, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.digest import Prompt
from asgi_recorder._conversations.fingerprints import plain
from asgi_recorder._conversations.steps import Step

_RECENT_CALLS, _RECENT_SUMMARIES = 128, 8
_LEAST_ARGUMENT_BYTES, _MAX_ARGUMENT_BYTES, _MAX_ARGUMENTS = 6, 512, 4
_SAMPLE_BYTES = 40
_MAX_SEARCHED_CHARS = 200_000
_ASKS_FOR_SUMMARY = re.compile(r"summar|compact|compress|condens|snapshot", re.IGNORECASE)


class Exchange(NamedTuple):
    conversation: str
    step: Step
    turns: list[Turn]
    """Those that are new in it."""
    calls: dict[str, ToolCall]
    """Those of its reply, by their keys."""
    ended_at: float
    tried: str | None
    """The id of the try before it."""
    is_subagent: bool
    """Whether its sender says so."""


class Called(NamedTuple):
    """A tool call in a reply."""

    key: str
    line: "Line"
    at: float
    texts: list[bytes]
    """The longest strings among its arguments, as plain text."""


class Clue(NamedTuple):
    """That a conversation began with a text from a tool call."""

    is_the_question: bool
    """Whether that text is most of what it was first asked."""
    size: int
    called: Called


@dataclass(eq=False)
class Line:
    """A conversation of the run, or a part of one that another agent took over."""

    started_at: float
    is_subagent: bool
    """Whether its sender says so."""
    setups: set[tuple[int, int]] = field(default_factory=set)
    """Each that it has had: the hashes of its sender and of its tools."""
    has_tools: bool = False
    turns: int = 0
    """Its exchanges, without retries and warm-ups."""
    group_count: int = 0
    clues: tuple[Clue, ...] = ()
    continues: "Line | None" = None
    role: str = "main"
    parent: Called | None = None
    """The tool call that started it."""
    depth: int = 0


class _Summary(NamedTuple):
    id: str
    line: Line
    samples: list[bytes]


class Roles:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.line_of: dict[str | None, Line] = {}
        """By the ids of exchanges."""
        self.compactions: set[str] = set()
        """The ids of the exchanges whose replies took the place of a history."""
        self._first_lines: dict[str, Line] = {}
        """By their conversations."""
        self._called: deque[Called] = deque(maxlen=_RECENT_CALLS)
        self._summaries: deque[_Summary] = deque(maxlen=_RECENT_SUMMARIES)

    def add(self, exchange: Exchange) -> None:
        step, turns = exchange.step, exchange.turns
        prompt, asked = step.digest.prompt, _texts(turns, "request")
        line = self.line_of[step.id] = self._line_for(exchange)
        is_shorter = step.previous is not None and prompt.group_count < step.previous.prompt.group_count
        if not step.is_retry and (not line.turns or is_shorter):
            self._look_back(line, step, turns)
        line.setups.add(_setup_of(prompt))
        line.has_tools |= prompt.has_tools
        line.turns, line.group_count = line.turns + bool(prompt.group_count and not step.is_retry), prompt.group_count
        for key, call in exchange.calls.items():
            self._called.append(Called(key, line, exchange.ended_at, _argument_texts(call)))
        if not exchange.calls and (step.is_retry or any(_ASKS_FOR_SUMMARY.search(text) for text in asked)):
            said = plain("".join(_texts(turns, "response")))
            starts = [(len(said) - _SAMPLE_BYTES) * share // 10 for share in (5, 7, 9)]
            if len(said) >= _SAMPLE_BYTES:
                self._summaries.append(_Summary(step.id, line, [said[at : at + _SAMPLE_BYTES] for at in starts]))

    def starts_subagent(self, step: Step) -> bool:
        """Of a sub-agent's exchange that has not been added: whether it is the first to ask anything."""
        before = self.line_of.get(step.previous_id)
        return before is not None and not (before.is_subagent and before.turns)

    def decide(self, answered_at: dict[str, float]) -> None:
        """Given when the result of each tool call came, by its key."""
        taken: set[str] = set()
        has_agent = any(line.has_tools or line.turns > 1 for line in self.lines)
        for line in self.lines:
            clues = [one for one in line.clues if _is_enough(one, line, answered_at)]
            clue = max(clues, key=lambda one: _strength(one, one.called.key not in taken), default=None)
            is_agent = line.has_tools or line.turns > 1 or line.is_subagent
            if line.continues:
                line.role, line.parent = line.continues.role, line.continues.parent
            elif clue:
                line.role, line.parent = "subagent" if is_agent or clue.is_the_question else "side", clue.called
                taken.add(clue.called.key)
            elif line.is_subagent:
                line.role = "subagent"
            elif has_agent and not is_agent:
                line.role = "side"
            line.depth = line.parent.line.depth + 1 if line.parent else 0

    def _line_for(self, exchange: Exchange) -> Line:
        step = exchange.step
        before = self.line_of.get(exchange.tried or step.previous_id) or self._first_lines.get(exchange.conversation)
        is_fork = before and exchange.is_subagent and not before.is_subagent
        resumed = self._resumed_line(exchange)
        if before and not (is_fork or resumed):
            return before
        line = Line(step.digest.started_at, exchange.is_subagent, continues=resumed)
        self.lines.append(line)
        self._first_lines.setdefault(exchange.conversation, line)
        return line

    def _resumed_line(self, exchange: Exchange) -> Line | None:
        """opencode goes on from a summary as if it were its own reply, and so is linked to the call that wrote it."""
        step, prompt = exchange.step, exchange.step.digest.prompt
        summary = next((one for one in self._summaries if one.id == step.previous_id), None)
        if not (summary and step.previous) or exchange.tried or prompt.keeps_history_of(step.previous.prompt):
            return None
        if (found := self._compacted_line(prompt, summary, exchange.is_subagent)) in (None, summary.line):
            return None
        self.compactions.add(summary.id)
        return found

    def _look_back(self, line: Line, step: Step, turns: list[Turn]) -> None:
        asked = [plain(text[:_MAX_SEARCHED_CHARS]) for text in _texts(turns, "request")]
        if not line.turns:
            line.clues = tuple(self._clues(step, _task(turns) if line.is_subagent else asked))
        summary = next((one for one in reversed(self._summaries) if _is_among(one.samples, asked)), None)
        if summary is None or (line.continues and not line.turns) or any(clue.is_the_question for clue in line.clues):
            return
        if not line.turns:
            line.continues = self._compacted_line(step.digest.prompt, summary, line.is_subagent)
        if line.turns or line.continues:
            self.compactions.add(summary.id)

    def _compacted_line(self, prompt: Prompt, summary: _Summary, is_subagent: bool) -> Line | None:
        """The one that had this prompt's system prompt and tools, and a longer history."""
        has_setup = prompt.has_tools or prompt.system_turns
        alike = [one for one in self.lines if _setup_of(prompt) in one.setups and one.is_subagent == is_subagent]
        longer = [one for one in alike if one.turns > 1 and one.group_count > prompt.group_count]
        return summary.line if summary.line in longer else longer[-1] if longer and has_setup else None

    def _clues(self, step: Step, asked: list[bytes]) -> Iterator[Clue]:
        for called in self._called:
            for text in called.texts if called.at <= step.digest.started_at + 1 else ():
                if holders := [len(one) for one in asked if text in one]:
                    is_the_question = len(text) == _MAX_ARGUMENT_BYTES or 2 * len(text) >= min(holders)
                    yield Clue(is_the_question, len(text), called)
                    break


def _setup_of(prompt: Prompt) -> tuple[int, int]:
    return prompt.sender, prompt.setup.tools


def _strength(clue: Clue, is_free: bool) -> tuple[bool, int, bool, float]:
    return clue.is_the_question, clue.size, is_free, clue.called.at


def _is_enough(clue: Clue, line: Line, answered_at: dict[str, float]) -> bool:
    """A text that is only a part of the question counts while the tool runs. A tool may also return at once."""
    is_running = clue.called.at <= line.started_at <= answered_at.get(clue.called.key, 0)
    return clue.is_the_question or line.is_subagent or is_running


def _task(turns: list[Turn]) -> list[bytes]:
    """A sub-agent's last question, after any history that it inherits. Codex passes it on encrypted, as data."""
    parts = next((turn.parts for turn in reversed(turns) if (turn.source, turn.role) == ("request", "user")), [])
    return [plain(part.text[:_MAX_SEARCHED_CHARS]) for part in parts if isinstance(part, Text | Data)]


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
