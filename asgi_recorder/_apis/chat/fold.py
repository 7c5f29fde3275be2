"""Chat completions: each choice is a message that grows by deltas."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from asgi_recorder._apis.chat.tool_calls import ToolCalls
from asgi_recorder._apis.choices import Choice, ChoicesFold, first_choice
from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import LABELS, TEXT_KINDS, as_label, grow, objects
from asgi_recorder._apis.folding.fold import Signals
from asgi_recorder._apis.folding.values import Table, Text

REASONING = ("reasoning_content", "reasoning", "reasoning_text", "thinking", "reasoning_details", "thinking_blocks")
_INSTEAD_OF_CONTENT = ("tool_calls", "function_call", "refusal", "audio")


class ChatFold(ChoicesFold):
    object_name = "chat.completion"

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._calls: Table[tuple[int, str], ToolCalls] = Table(budget, 20, ToolCalls.overhead)
        """By a choice's index, and `tool_calls` or the older `function_call`."""

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        choice = first_choice(event)
        if not choice:
            return choice is not None and event.get("object") != "text_completion"
        return "delta" in choice or "message" in choice or "text" not in choice

    def add_delta(self, choice: Choice, chunk: dict[str, Any]) -> None:
        delta = chunk.pop("delta", None)
        if type(delta) is dict:
            if delta:
                choice.had_delta = True
                self._grow_message(choice, delta)
            # A copy of the delta, for clients of text completions.
            chunk.pop("text", None)
        elif text := chunk.pop("text", None) or delta:
            self._grow_message(choice, {"content": text})
            self.repeatable = None
        if "message" in chunk and type(chunk["message"]) is dict:
            self._add_snapshot(choice, chunk.pop("message"))
            self.repeatable = None

    def plain_fragments(self, key: str, fragments: Iterator[bytes]) -> Iterator[bytes]:
        if key != "arguments":
            return fragments
        # A fragment that opens an object may be a tool call's arguments sent again.
        return takewhile(lambda fragment: not fragment.startswith((b"{", b"\\u007")), fragments)

    def content(self, choice: Choice) -> dict[str, Any]:
        message = {"role": "assistant", "content": None, **choice.message.value()}
        message["role"] = message["role"] or "assistant"
        for key in ("tool_calls", "function_call"):
            if (held := self._calls.get((choice.index, key))) and (calls := list(held.calls.values())):
                message[key] = [call.value() for call in calls] if key == "tool_calls" else calls[0].function_value()
        if message["content"] == "" and any(message.get(key) for key in _INSTEAD_OF_CONTENT):
            message["content"] = None
        return {"message": message}

    def _grow_message(self, choice: Choice, delta: dict[str, Any]) -> None:
        message = choice.message
        for key, value in delta.items():
            if not value and key in message.entries:
                continue
            entry = message.entries.get(key)
            if type(entry) is Text and type(value) is str:
                entry.add(value)
                self.repeatable = key, entry
                self._report(choice, delta, key)
            elif key in LABELS or key == "token_id":
                if value != entry and not (entry and key == "role"):
                    message.merge(key, value)
            elif not value:
                grow(message, key, value)
            elif key == "tool_calls" and (calls := objects(value)):
                self._add_calls(choice, key, calls)
            elif key == "function_call" and type(value) is dict:
                self._add_calls(choice, key, [{"function": value}])
            elif key == "usage":
                self.add_usage(value)
            else:
                grow(message, key, value)
                self._report(choice, delta, key)

    def _add_calls(self, choice: Choice, key: str, deltas: list[dict[str, Any]]) -> None:
        calls = self._calls.get((choice.index, key)) or self._calls.open((choice.index, key), ToolCalls)
        for delta in deltas:
            arguments = calls.add(delta, self.signals, choice.index)
            self.repeatable = ("arguments", arguments) if arguments and len(deltas) == 1 else None

    def _add_snapshot(self, choice: Choice, message: dict[str, Any]) -> None:
        """A `message` in a chunk is the whole so far. It supplies only what the deltas have not."""
        delta = {}
        for key, value in message.items():
            entry = choice.message.entries.get(key)
            if type(entry) is Text and type(value) is str and not choice.had_delta:
                # With no deltas at all, the messages are either growing or fragments.
                data = value.encode("utf-8", "surrogatepass")
                grown = data.startswith(entry.data)
                delta[key] = data[len(entry.data) :].decode("utf-8", "surrogatepass") if grown else value
            elif not choice.message.has(key) and not ((choice.index, key) in self._calls and choice.had_delta):
                delta[key] = value
        self._grow_message(choice, delta)

    def _report(self, choice: Choice, delta: dict[str, Any], key: str) -> None:
        """Reports the generated text in one field. Reasoning that comes in several spellings is reported once."""
        value = delta[key]
        kind = TEXT_KINDS.get(key)
        if key in ("reasoning_details", "thinking_blocks"):
            kind = "reasoning"
        elif key in ("audio", "images"):
            self.signals.has_token |= key == "images" or (type(value) is dict and bool(value.get("data")))
            kind = "text"
        if kind is None or (key == "text" and delta.get("content")):
            return
        if kind == "reasoning" and key != next((name for name in REASONING if delta.get(name)), key):
            return
        self._report_text(choice, kind, value, 3)

    def _report_text(self, choice: Choice, kind: str, value: Any, depth: int) -> None:
        if type(value) is str:
            if value:
                self.signals.token(kind, value, choice.index)
        elif depth:
            for part in objects(value):
                thought = as_label(part.get("type")).startswith(("thinking", "reasoning"))
                for key, text in part.items():
                    if key in TEXT_KINDS:
                        inner = "reasoning" if thought or kind == "reasoning" else TEXT_KINDS[key]
                        self._report_text(choice, inner, text, depth - 1)
