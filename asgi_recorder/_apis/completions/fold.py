"""Text completions: each choice is one growing string."""

from typing import Any, ClassVar

from asgi_recorder._apis.choices import Choice, ChoicesFold, first_choice
from asgi_recorder._apis.folding.deltas import grow
from asgi_recorder._apis.folding.objects import ObjectFold
from asgi_recorder._apis.folding.values import Text


class CompletionsFold(ChoicesFold):
    object_name = "text_completion"

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        choice = first_choice(event)
        if not choice:
            return choice is not None and event.get("object") != "chat.completion.chunk"
        return "text" in choice or not ("delta" in choice or "message" in choice)

    def add_delta(self, choice: Choice, chunk: dict[str, Any]) -> None:
        key, text = "text", chunk.pop("text", None)
        # Some servers send a chat delta beside the text, or in its place.
        delta = chunk.pop("delta", None)
        if text is None and type(delta) is dict:
            key, text = "content", delta.get("content")
        if text and type(text) is str:
            self.signals.token("text", text, choice.index)
            grown = choice.message.node("text", Text, force=True)
            grown.add(text)
            self.repeatable = key, grown
        if (reasoning := chunk.pop("reasoning_content", None)) and type(reasoning) is str:
            grow(choice.fields, "reasoning_content", reasoning)
            self.signals.token("reasoning", reasoning, choice.index)

    def content(self, choice: Choice) -> dict[str, Any]:
        return {"text": ""} | choice.message.value()


class LlamaCppFold(ObjectFold):
    """llama.cpp's own completions, which it serves at `/completions` without the `/v1`."""

    texts: ClassVar = {"content": "text"}
    forced = ("model", "stop", "stop_type", "tokens_evaluated", "tokens_predicted", "timings")
    per_token = ("tokens", "completion_probabilities")
    closing_key = "stop"

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return type(event.get("content")) is str and type(event.get("stop")) is bool
