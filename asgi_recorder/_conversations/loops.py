"""Finds a tool that is called again and again with the same arguments, and gives the same result each time.

Calls are in a row if no other call, and no reply without a call, stands between them in one line of a conversation.
"""

from typing import NamedTuple

from asgi_recorder._apis.prompts import without_timings
from asgi_recorder._apis.turns import ToolCall, ToolResult, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.contents import text_of
from asgi_recorder._conversations.steps import Step
from asgi_recorder._record.record import label

LEAST_CALLS = 3
_SHOWN_CHARS = 80


class Call(NamedTuple):
    id: str
    name: str
    arguments: int
    shown: str
    """The start of its arguments."""
    exchange: str
    """The one whose reply has it, or else the one in whose history it was first seen."""
    step: str
    is_alone: bool
    """Whether it is all that a recorded reply called."""


class Loop:
    def __init__(self, third: Call, has_failed: bool) -> None:
        self.third, self.has_failed, self.longest = third, has_failed, LEAST_CALLS
        self.needless: dict[str, None] = {}
        """The exchanges that did nothing but repeat the call."""


class _Row(NamedTuple):
    identity: int = 0
    calls: int = 0
    second: Call | None = None


class _Line(NamedTuple):
    """As it was after a reply."""

    row: _Row = _Row()
    waiting: tuple[Call, ...] = ()


class Loops:
    """Give it the exchanges oldest first."""

    def __init__(self) -> None:
        self.found: dict[int, Loop] = {}
        self._lines: dict[str | None, _Line] = {}
        self._rows: dict[int, _Row] = {}
        """By the history that led to them. A retry has no new turns, and goes on from the same."""

    def add(self, step: Step, turns: list[Turn]) -> None:
        line, history = self._lines.get(step.previous_id, _Line()), hash((step.previous_id, step.digest.asks))
        row, waiting = line.row, list(line.waiting)
        for turn in (turn for turn in turns if turn.source == "request"):
            if turn.role == "assistant":
                waiting = _calls([turn], step.id, is_reply=False)
                row = row if waiting else _Row()
            for result in (part for part in turn.parts if isinstance(part, ToolResult)):
                row = self._after(row, _take(waiting, result), result)
        row = self._rows.setdefault(history, row) if step.is_retry else row
        self._rows[history] = row
        calls = _calls([turn for turn in turns if turn.source == "response"], step.id, is_reply=True)
        self._lines[step.id] = _Line(row, tuple(calls)) if calls else _Line()

    def _after(self, row: _Row, call: Call | None, result: ToolResult) -> _Row:
        if call is None:
            return _Row()
        identity = hash((call.name, call.arguments, *(without_timings(text_of(part)) for part in result.parts)))
        if identity != row.identity:
            return _Row(identity, 1)
        second, count = row.second or call, row.calls + 1
        if count >= LEAST_CALLS:
            loop = self.found.setdefault(identity, Loop(call, result.is_error))
            loop.longest = max(loop.longest, count)
            loop.needless |= dict.fromkeys(one.exchange for one in (second, call) if one.is_alone)
        return _Row(identity, count, second)


def _calls(turns: list[Turn], exchange: str, is_reply: bool) -> list[Call]:
    parts = [part for turn in turns for part in turn.parts if isinstance(part, ToolCall)]
    return [
        Call(
            part.id,
            label(part.name),
            _hash_of(part.arguments),
            label(" ".join(part.arguments[: 4 * _SHOWN_CHARS].split()), _SHOWN_CHARS),
            exchange,
            f"{exchange}/{number}" if is_reply else exchange,
            is_reply and len(parts) == 1,
        )
        for number, part in enumerate(parts)
    ]


def _hash_of(arguments: str) -> int:
    """Whatever their spacing and the order of their keys."""
    value = jsonlib.loads_object(arguments, keeps_digits=True)
    return hash(jsonlib.dumps(value, sort_keys=True) if value else arguments.strip().removeprefix("{}"))


def _take(waiting: list[Call], result: ToolResult) -> Call | None:
    """Some clients replace the ids of calls, and some APIs have none."""
    by_name = [call for call in waiting if not result.name or call.name == label(result.name)]
    found = next((call for call in by_name if call.id == result.id), by_name[0] if by_name else None)
    if found:
        waiting.remove(found)
    return found
