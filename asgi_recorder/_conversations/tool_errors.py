"""Counts a run's failed tools once. One may be a failed record, a failed result in the next request, or both."""

from collections import Counter

from asgi_recorder._conversations.views import Json
from asgi_recorder._record.record import cause_id


class ToolErrors:
    """Give it the exchanges oldest first. It reads no body, so it pairs failures by their place, and not by name."""

    def __init__(self) -> None:
        self._in_results = 0
        self._failed: set[str] = set()
        """The ids of tool calls."""
        self._stand_ins: set[str | None] = set()
        """A gateway's request, and the served side of a call, stand for a call that has its own record."""
        self._conversations: dict[str | None, str] = {}
        """By the id of each model's exchange."""
        self._unanswered = Counter[str | None]()
        """Failed tool calls, by the conversation whose next request brings their results, where that is known."""

    @property
    def count(self) -> int:
        return self._in_results + len(self._failed - self._stand_ins)

    def add_tool_call(self, fields: Json, served_id: str | None) -> None:
        self._stand_ins.add(served_id)
        if fields["state"] == "failed":
            self._failed.add(fields["id"])
            self._stand_ins.add(cause_id(fields))
            self._unanswered[self._conversations.get(fields.get("called_by"))] += 1

    def add_model_call(self, id: str, conversation: str, failed_results: int) -> None:
        self._conversations[id] = conversation
        known = self._unanswered.pop(conversation, 0) + self._unanswered.pop(None, 0)
        self._in_results += max(failed_results - known, 0)
