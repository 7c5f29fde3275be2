"""Cohere's two streams. In version 2, a message starts, its parts grow, and it ends. Version 1 ends with the reply."""

from typing import Any

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import as_index, as_label, as_object, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.values import Fields, Items, Parts, PerToken

_TEXTS = {"text": "text", "thinking": "reasoning"}
_WITHOUT_CONTENT = ("content-end", "tool-call-end", "citation-end", "debug")
_V1_LISTS = ("citations", "search_queries", "search_results", "documents", "tool_calls")
_V1_EVENTS = (
    *("stream-start", "text-generation", "citation-generation", "search-queries-generation", "search-results"),
    *("tool-calls-chunk", "tool-calls-generation", "stream-end", "debug"),
)


class CohereFold(Fold):
    type_prefixes = (b"message-", b"content-", b"tool-plan-", b"tool-call-", b"citation-")

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self._message, self._calls = Fields(budget), Parts(budget)

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        """Other protocols have events with the same names."""
        kind, delta = as_label(event.get("type")), as_object(event.get("delta"))
        if kind == "message-end":
            return "finish_reason" in delta
        return kind.encode(errors="replace").startswith(CohereFold.type_prefixes) and "message" in delta

    def apply(self, event: dict[str, Any]) -> bool:
        kind, delta = event.get("type"), as_object(event.get("delta"))
        message, index = as_object(delta.get("message")), as_index(event.get("index")) or 0
        if kind in ("content-start", "content-delta"):
            self._add_content(as_object(message.get("content")), index)
        elif kind == "tool-plan-delta":
            self.add_text(self._message, "tool_plan", as_label(message.get("tool_plan")), "reasoning")
        elif kind in ("tool-call-start", "tool-call-delta"):
            for call in objects(message.get("tool_calls")):
                self._add_call(call, index)
        elif kind == "citation-start":
            if citations := objects(message.get("citations")):
                self._message.node("citations", Items).add(citations)
        elif kind == "message-start":
            self.head.merge("id", event.get("id"), force=True)
        elif kind == "message-end":
            self._end(delta)
        elif kind not in _WITHOUT_CONTENT:
            return False
        if logprobs := objects(event.get("logprobs")):
            self.head.node("logprobs", PerToken).add(logprobs)
        return True

    def reply(self) -> dict[str, Any]:
        lists = {"content": self.blocks.value(), "tool_calls": self._calls.value()}
        message = {"role": "assistant"} | self._message.value() | {key: one for key, one in lists.items() if one}
        return self.with_usage({"finish_reason": None} | self.head.value() | {"message": message})

    def _add_content(self, content: dict[str, Any], index: int) -> None:
        block = self.blocks.at(index)
        for key, value in content.items():
            if key in _TEXTS and type(value) is str:
                if "type" not in block.entries:
                    block.set("type", key)
                self.add_text(block, key, value, _TEXTS[key], 0, index)
            elif value is not None:
                block.merge(key, value)

    def _add_call(self, delta: dict[str, Any], index: int) -> None:
        call, function = self._calls.at(index), as_object(delta.pop("function", None))
        for key, value in delta.items():
            call.merge(key, value)
        own = call.node("function", Fields)
        if name := as_label(function.get("name")):
            own.merge("name", name)
            self.signals.token("tool", "", 0, index, name)
        self.add_text(own, "arguments", as_label(function.get("arguments")), "tool", 0, index)

    def _end(self, delta: dict[str, Any]) -> None:
        self.add_usage(delta.pop("usage", None))
        for key, value in delta.items():
            if key != "error":
                self.head.merge(key, value, force=key == "finish_reason")
            elif value:
                self.signals.fail({"error": {"message": value}})
        self.signals.closed = True


class CohereV1Fold(Fold):
    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        """At Bedrock the stream has no start, and is folded as any of `InvokeModel`."""
        return event.get("event_type") == "stream-start" and "generation_id" in event

    def apply(self, event: dict[str, Any]) -> bool:
        if (kind := event.get("event_type")) not in _V1_EVENTS:
            return False
        if kind in ("text-generation", "tool-calls-chunk"):
            self.add_text(self.head, "text", as_label(event.get("text")), "text")
            self._report_call(event.get("tool_call_delta"))
        elif kind == "stream-start":
            self.head.merge("generation_id", event.get("generation_id"), force=True)
        elif kind == "stream-end":
            self._end(as_object(event.get("response")), event.get("finish_reason"))
        for key in _V1_LISTS:
            if items := objects(event.get(key)):
                self.head.node(key, Items).add(items)
        return True

    def reply(self) -> dict[str, Any]:
        return self.with_usage({"text": ""} | self.head.value(), "meta")

    def _report_call(self, delta: Any) -> None:
        arguments, name = as_label(member(delta, "parameters")), as_label(member(delta, "name"))
        if arguments or name:
            self.signals.token("tool", arguments, 0, as_index(member(delta, "index")) or 0, name or None)
            self.repeatable = None

    def _end(self, whole: dict[str, Any], reason: Any) -> None:
        self.add_usage(whole.pop("meta", None))
        self.head.merge("finish_reason", reason, force=True)
        for key, value in whole.items():
            if key != "text" or not self.head.has(key):
                self.head.merge(key, value, force=key in ("finish_reason", "response_id"))
        self.signals.closed = True
