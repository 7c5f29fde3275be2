"""A chat completion as chunks: the role, the reasoning, the text, each tool call, and the finish reason."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from asgi_recorder._apis.chat.fold import REASONING, ChatFold
from asgi_recorder._apis.choices import unfold_choices
from asgi_recorder._apis.folding.deltas import as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, only, pieces, pieces_with, without

_TEXTS = ("content", "refusal")


def unfold_chat(folded: Folded) -> Events | None:
    is_ours = ChatFold.claims(folded.reply)
    return unfold_choices(folded, "chat.completion.chunk", _choice) if is_ours else None


def _choice(choice: Json) -> list[Json]:
    message, logprobs = as_object(choice.get("message")), as_object(choice.get("logprobs"))

    def entry(delta: Json, logprobs: Json | None = None) -> Json:
        return {"index": choice["index"], "delta": delta, "logprobs": logprobs, "finish_reason": None}

    said = {key: value for key, value in message.items() if value and key != "role"}
    first = {"role": "assistant"} | without(message, *said) | dict.fromkeys(only(said, "content"), "")
    entries = [entry(first), *map(entry, _reasoning(only(said, *REASONING)))]
    for key, value in only(said, *_TEXTS).items():
        if type(value) is not str:
            entries += [entry({key: part}) for part in _parts(value)]
            continue
        for piece in pieces_with(value, tokens := logprobs.get(key)):
            own = dict.fromkeys(only(choice["logprobs"], *_TEXTS)) | {key: piece.logprobs} if tokens else None
            entries.append(entry({key: piece.text}, own))
        logprobs = without(logprobs, key) if tokens else logprobs
    if others := without(said, *REASONING, *_TEXTS, "tool_calls", "function_call"):
        entries.append(entry(others))
    for index, call in enumerate(objects(said.get("tool_calls"))):
        entries += [entry({"tool_calls": [{"index": index} | without(one, "index")]}) for one in _fragments(call)]
    for function in objects(said.get("function_call")):
        entries += [entry({"function_call": one["function"]}) for one in _fragments({"function": function})]
    left = logprobs if any(logprobs.values()) or logprobs == choice.get("logprobs") else None
    return [*entries, entry({}, left) | without(choice, "message", "logprobs")]


def _reasoning(spellings: Json) -> Iterator[Json]:
    """The spellings of one thought come side by side, so that a program that takes any one of them takes it once."""
    columns = [pieces(value) or [value] for value in spellings.values()]
    for row in zip_longest(*columns):
        yield {key: value for key, value in zip(spellings, row, strict=True) if value}


def _parts(content: Any) -> Iterator[Any]:
    """Mistral sends its thoughts as parts, and the text after them as strings."""
    parts = objects(content)
    texts = [part.keys() == {"type", "text"} and part["type"] == "text" for part in parts]
    for part, is_text in zip(parts, texts, strict=True):
        yield from pieces(part["text"]) if is_text and not all(texts) else [[part]]


def _fragments(call: Json) -> list[Json]:
    function = as_object(call.get("function"))
    if not (arguments := pieces(function.get("arguments"))):
        return [call]
    return [call | {"function": function | {"arguments": ""}}, *({"function": {"arguments": one}} for one in arguments)]
