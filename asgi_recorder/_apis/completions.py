"""OpenAI's text completions, and llama.cpp's own."""

from typing import ClassVar

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.choices import Choice, ChoicesFold, first_choice, unfold_choices
from asgi_recorder._apis.content import Content
from asgi_recorder._apis.folding.aws import AwsFolder
from asgi_recorder._apis.folding.deltas import grow
from asgi_recorder._apis.folding.objects import ObjectFold
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.folding.unfold import Events, Folded, only, pieces, without
from asgi_recorder._apis.folding.values import Text
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.turns import Turn


class CompletionsFold(ChoicesFold):
    object_name = "text_completion"

    @staticmethod
    def claims(event: Json) -> bool:
        choice = first_choice(event)
        if not choice:
            return choice is not None and event.get("object") != "chat.completion.chunk"
        return "text" in choice or not ("delta" in choice or "message" in choice)

    def add_delta(self, choice: Choice, chunk: Json) -> None:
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

    def content(self, choice: Choice) -> Json:
        return {"text": ""} | choice.message.value()


class LlamaCppFold(ObjectFold):
    """llama.cpp's own completions, which it serves at `/completions` without the `/v1`."""

    texts: ClassVar = {"content": "text"}
    forced = ("model", "stop", "stop_type", "tokens_evaluated", "tokens_predicted", "timings")
    per_token = ("tokens", "completion_probabilities")
    closing_key = "stop"

    @staticmethod
    def claims(event: Json) -> bool:
        return type(event.get("content")) is str and type(event.get("stop")) is bool


class Completions(Dialect):
    """A reply with `choices` is read by the chat dialect, since servers mix the two kinds of choice."""

    name = "completions"
    paths = (Path("/completions"),)
    operation = "text_completion"
    framings = (SseFolder, AwsFolder)
    folds = (CompletionsFold, LlamaCppFold)
    input_keys = ("system", "prompt", "suffix")
    output_keys = ("content", "prompt")

    def unfold(self, folded: Folded) -> Events | None:
        reply = folded.reply
        if LlamaCppFold.claims(reply):
            texts = [only(reply, "index") | {"content": piece, "stop": False} for piece in pieces(reply["content"])]
            return Events([*texts, reply | {"content": ""}])
        is_ours = CompletionsFold.claims(reply) and reply.get("object") != "chat.completion"
        return unfold_choices(folded, "text_completion", _unfold_choice) if is_ours else None

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return [
            *content.turn("system", request.get("system")),
            *content.batch("prompt", request.get("prompt")),
            *content.turn("user", request.get("suffix"), "suffix"),
        ]

    def claims_reply(self, reply: Json) -> bool:
        return isinstance(reply.get("content"), str) and "choices" not in reply

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        return content.turn("assistant", reply["content"])


def _unfold_choice(choice: Json) -> list[Json]:
    """Logprobs give offsets into the text, so they stay in one chunk with all of it."""
    blank = {"text": "", "index": choice["index"], "logprobs": None, "finish_reason": None}
    chunks = [blank | {"reasoning_content": piece} for piece in pieces(choice.get("reasoning_content"))]
    last = blank | without(choice, "text", "logprobs", *["reasoning_content"] * bool(chunks))
    if choice.get("logprobs"):
        return [*chunks, blank | only(choice, "text", "logprobs"), last]
    return [*chunks, *(blank | {"text": piece} for piece in pieces(choice.get("text"))), last]
