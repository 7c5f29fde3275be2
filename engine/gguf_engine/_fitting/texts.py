"""Finds the texts of a conversation that a prompt lacks. No I/O.

An outline shows what a template does with roles. Only the real prompt shows what it does with text: many cut an
assistant's message at `</think>`, wherever that stands.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from gguf_engine._fitting.fixes import Message, Messages

_ZERO_WIDTH_SPACE = "\u200b"
# What a template is meant to take out: reasoning that a client has left in the reply, and the switches for it.
_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_SWITCHES = re.compile(r"/(?:no_?think|think|system_override)")
_TAG = re.compile(r"<(?=[/|]?\w+\|?>)")
_LAYOUT = re.compile(r"\\+(?:u00[01][0-9a-f]|[nrtbf])?|[^\w\\]+")


def incomplete(messages: Messages, prompt: str) -> list[int]:
    """The positions of the messages of which the prompt lacks some text."""
    lacking, search = [], _Search(prompt)
    for position, message in enumerate(messages):
        if not all(search.finds(piece.strip()) for text in _texts(message) for piece in _SWITCHES.split(text)):
            lacking.append(position)
    return lacking


def with_tags_broken(message: Message) -> Message:
    """With an invisible break in each tag, so that a template does not take it for its own."""

    def broken(text: str) -> str:
        start = len(text) - len(_spoken(message, text))
        return text[:start] + _TAG.sub(f"<{_ZERO_WIDTH_SPACE}", text[start:])

    content = message["content"]
    if isinstance(content, str):
        return message | {"content": broken(content)}
    return message | {
        "content": [part | {"text": broken(part["text"])} if "text" in part else part for part in content]
    }


class _Search:
    """Templates trim, indent and escape text, so what is not there exactly is sought by its letters and digits."""

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        self._letters: str | None = None
        self._position = self._letters_position = 0

    def finds(self, text: str) -> bool:
        # Texts mostly come in order, so each search begins where the last one ended.
        if self._letters is None:
            if (found := self._prompt.find(text, self._position)) >= 0:
                self._position = found
                return True
            self._letters = _LAYOUT.sub("", self._prompt)
        letters = _LAYOUT.sub("", text)
        if (found := self._letters.find(letters, self._letters_position)) >= 0:
            self._letters_position = found
            return True
        return letters in self._letters or text in self._prompt or _LAYOUT.sub("", json.dumps(text)) in self._letters


def _texts(message: Message) -> Iterator[str]:
    content = message["content"]
    for text in [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]:
        yield _spoken(message, text)
    for function in (call["function"] for call in message.get("tool_calls", ())):
        with contextlib.suppress(ValueError, RecursionError):
            yield from _strings(json.loads(function["arguments"]))


def _spoken(message: Message, text: str) -> str:
    return _REASONING.sub("", text) if message["role"] == "assistant" else text


def _strings(value: Any) -> Iterator[str]:
    values = [value]
    while values:
        if isinstance(value := values.pop(), str):
            yield value
        elif isinstance(value, list | dict):
            values += reversed(value.values() if isinstance(value, dict) else value)
