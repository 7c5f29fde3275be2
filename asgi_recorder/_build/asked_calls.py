"""The tools that recent replies asked for, so that a call to a tool server can be tied to the reply behind it.

This is done as records are made. A call to a tool server has none of the ids that name a model call's run, and in a
script neither has a request. Later only bodies could show that the two belong together, and those may not be kept.
"""

import threading
from collections import deque
from typing import NamedTuple

from asgi_recorder._apis import content_reader, dialect_for_reply
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.turns import ToolCall
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.tool_calls import SAME, Outline, likeness
from asgi_recorder._runtime.process import renew_after_fork

_MAX_CALLS = 1024


class _Sender(NamedTuple):
    """What two calls of one piece of work have in common, where no run id says so."""

    is_outbound: bool
    cause: str | None
    command: str | None
    annotations: int

    @classmethod
    def of(cls, captured: Captured) -> "_Sender":
        cause = captured.cause and captured.cause.id
        return cls(captured.is_outbound, cause, captured.command_id, 0 if cause else hash(captured.annotations))


class Asked(NamedTuple):
    id: str
    """Of the model's exchange."""
    run_id: str | None
    sender: _Sender
    start_time: float
    end_time: float
    call: Outline


class AskedCalls:
    def __init__(self) -> None:
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock, self._calls = threading.Lock(), deque[Asked](maxlen=_MAX_CALLS)

    def note(self, captured: Captured, run_id: str | None, dialect: Dialect, reply: Json) -> None:
        """Of a model's exchange that has ended."""
        dialect = dialect_for_reply(dialect, reply)
        if not (captured.end_time and dialect.is_conversational and dialect.claims_reply(reply)):
            return
        turns = dialect.reply_turns(reply, {}, content_reader(dialect))
        if calls := [Outline.of(part) for turn in turns for part in turn.parts if isinstance(part, ToolCall)]:
            exchange = captured.id, run_id, _Sender.of(captured), captured.start_time, captured.end_time
            with self._lock:
                self._calls.extend(Asked(*exchange, call) for call in calls)

    def find(self, captured: Captured, run_id: str | None, call: ToolCall, is_last_try: bool) -> Asked | None:
        """Of equal ones the latest, since those of tools that ran in the agent itself are never taken out."""
        made, sender, now = Outline.of(call), _Sender.of(captured), captured.start_time
        is_named = run_id not in (None, sender.cause, sender.command)

        # Some clients send from a task of their own, which knows neither the request nor its annotations.
        lacks_context = captured.is_outbound and run_id is None and captured.annotations == b"{}"

        def may_be_own(one: Asked) -> bool:
            if is_named:
                return one.run_id == run_id
            return one.sender == sender or (
                lacks_context and one.sender.is_outbound and likeness(one.call, made) >= SAME
            )

        def rank(one: Asked) -> tuple[int, bool, float]:
            return likeness(one.call, made), one.end_time <= now, one.end_time

        with self._lock:
            best = max(
                (one for one in self._calls if one.start_time <= now and may_be_own(one)), key=rank, default=None
            )
            if best is None or not likeness(best.call, made):
                return None
            if is_last_try:
                self._calls.remove(best)
        return best
