"""The tool calls of one chat choice.

The hard part is which call a fragment belongs to. An index may be missing, always 0, start at 1 or change in
mid-call; an id may be missing, repeated or new in each fragment. So neither is trusted alone: a known id finds its
call, else a known index, else the latest call, and the fragment then either continues that call or begins another.
"""

from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import as_index, as_label, as_object, grow
from asgi_recorder._apis.folding.fold import Signals
from asgi_recorder._apis.folding.values import Fields, Table, Text, label_size
from asgi_recorder._common.jsonlib import dumps, loads

_INDEX_OVERHEAD = 100
_MAX_LABEL_CHARS = 4096
_MAX_CHECKED = 16 * 1024
"""Longer arguments are taken to be whole if they end in a brace, so that each fragment costs a bounded time."""


class Call:
    __slots__ = ("arguments", "budget", "fields", "function", "id", "name", "number")
    overhead = 1200

    def __init__(self, budget: Budget, number: int) -> None:
        self.budget = budget
        self.number = number
        self.id = self.name = ""
        self.arguments = Text(budget)
        self.function = Fields(budget)
        self.fields = Fields(budget)

    def is_whole(self) -> bool:
        data = self.arguments.data
        if b"}" not in data[-4:]:
            return False
        try:
            return len(data) > _MAX_CHECKED or type(loads(bytes(data))) is dict
        except ValueError:
            return False

    def has_arguments(self, text: str) -> bool:
        """Whether `text` is the same JSON, perhaps with other spacing or escapes."""
        if len(self.arguments.data) > 6 * len(text):
            return False
        try:
            return bool(loads(self.arguments.value()) == loads(text))
        except ValueError:
            return False

    def add_name(self, name: str) -> bool:
        """Takes a name, a repeat of it or a fragment of it. True if that told something new."""
        if name == self.name or (self.name and self.arguments.data):
            return False
        more = name.removeprefix(self.name)
        if len(self.name) + len(more) > _MAX_LABEL_CHARS or not self.budget.take(label_size(more)):
            self.budget.truncated = True
            return False
        self.name += more
        return True

    def add_arguments(self, text: str) -> bool:
        """False for a repeat of the whole arguments, which some servers send at the end."""
        if text[0] == "{" and self.is_whole():
            if self.arguments.data == b"{}":
                self.arguments.release()
            elif self.has_arguments(text):
                return False
        self.arguments.add(text)
        return True

    def function_value(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments.value(), **self.function.value()}

    def value(self) -> dict[str, Any]:
        value: dict[str, Any] = {"id": self.id, "type": "function", **self.fields.value()}
        value["type"] = value["type"] or "function"
        if self.name or self.arguments.data or value["type"] == "function":
            value["function"] = self.function_value()
        return value


class ToolCalls:
    __slots__ = ("_by_id", "_by_index", "_full", "_latest", "calls")
    overhead = 700

    def __init__(self, budget: Budget) -> None:
        self.calls: Table[int, Call] = Table(budget, 60, Call.overhead)
        self._by_id: dict[str, Call] = {}
        self._by_index: dict[int, Call] = {}
        self._latest: Call | None = None
        self._full = False

    def add(self, delta: dict[str, Any], signals: Signals, choice: int) -> Text | None:
        """Reports what is new. Returns the arguments that it grew, if a like fragment would go to the same call."""
        function, custom = as_object(delta.pop("function", None)), as_object(delta.get("custom"))
        name, text = as_label(function.pop("name", None)), function.pop("arguments", None)
        if type(text) is not str:
            text = "" if text is None else dumps(text).decode()
        id = delta.pop("id", None)
        id = str(id) if type(id) is int else as_label(id)[:_MAX_LABEL_CHARS]
        title = name or as_label(custom.get("name"))
        index = as_index(delta.pop("index", None))

        known = self._latest is not None if index is None else index in self._by_index
        if not (known or id or title or text or custom):
            return None
        call = self._find(index, id, title, text) or self._open()
        if call is None:
            self._latest = None
            if index is not None:
                self._by_index.pop(index, None)
            signals.token("tool", text, choice, len(self.calls), title or None)
            return None
        self._remember(call, index, id)
        named = call.add_name(name) if name else bool(title)
        if text and not call.add_arguments(text):
            text = ""
        for key, value in function.items():
            grow(call.function, key, value)
        for key, value in delta.items():
            grow(call.fields, key, value)
        if (written := text or as_label(custom.get("input"))) or named:
            signals.token("tool", written, choice, call.number, (call.name or title) if named else None)
        return call.arguments if text and not title else None

    def _find(self, index: int | None, id: str, name: str, text: str) -> Call | None:
        """The call that a fragment continues, or `None` if it begins one."""
        at_index = None if index is None else self._by_index.get(index)
        new_index = index is not None and at_index is None
        if id and (call := at_index if at_index and at_index.id == id else self._by_id.get(id)):
            return None if name and _shares_id(call, new_index, name, text) else call
        call = at_index or self._latest
        if call is None:
            return None
        if new_index:
            return None if name or (id and not text) or call.is_whole() else call
        return None if _follows(call, bool(id and call.id), name, text) else call

    def _open(self) -> Call | None:
        number = len(self.calls)
        if not self._full:
            self.calls.open(number, lambda budget: Call(budget, number))
        self._full = number not in self.calls
        return self.calls.get(number)

    def _remember(self, call: Call, index: int | None, id: str) -> None:
        self._latest = call
        if index is not None and (index in self._by_index or call.budget.take(0, _INDEX_OVERHEAD)):
            self._by_index[index] = call
        if id and not call.id and call.budget.take(label_size(id)):
            call.id = id
            self._by_id[id] = call


def _shares_id(call: Call, new_index: bool, name: str, text: str) -> bool:
    """Whether a named fragment with the id of `call` is another call, and not a repeat or the rest of it."""
    if call.name and name != call.name:
        return new_index or bool(call.arguments.data)
    if not text:
        return new_index
    if text[0] != "{" or not call.is_whole() or (call.arguments.data == b"{}" and not new_index):
        return False
    return not call.has_arguments(text)


def _follows(call: Call, new_id: bool, name: str, text: str) -> bool:
    """Whether a fragment in the place of `call`, with no id or an unknown one, is the next call."""
    started = bool(call.arguments.data)
    if not name:
        return new_id and text.startswith("{") and call.is_whole()
    if name != call.name:
        return new_id or (started and bool(call.name))
    if new_id and not started:
        return not text or (text[0] == "{" and text[-1] == "}")
    return (new_id or text.startswith("{")) and call.is_whole()
