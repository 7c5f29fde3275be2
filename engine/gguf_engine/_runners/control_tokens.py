"""Keeps a user's text from being read as control tokens, with which it could end its turn and speak as the system."""

import re
from collections.abc import Iterable
from typing import Any

_ZERO_WIDTH_SPACE = "\u200b"


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token.strip()) > 1}
        self._lengths = sorted({len(token) for token in self._tokens})
        # Some vocabularies have thousands, too many for one pattern, but they begin in only a few ways.
        beginnings = {token[:2] for token in self._tokens}
        self._beginning = re.compile("|".join(f"{re.escape(a[0])}(?={re.escape(a[1])})" for a in beginnings) or "(?!)")

    def __contains__(self, text: str) -> bool:
        return text in self._tokens

    def defuse(self, value: Any) -> Any:
        """A copy of a JSON value in which each control token's text has an invisible break in it.

        llama.cpp tokenizes the whole templated prompt at once, so text cannot be marked as plain in any other way.
        """
        if isinstance(value, str):
            return self._beginning.sub(self._break, value)
        if isinstance(value, list):
            return [self.defuse(item) for item in value]
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return value

    def _break(self, found: re.Match[str]) -> str:
        text, start = found.string, found.start()
        is_token = any(text[start : start + length] in self._tokens for length in self._lengths)
        return found[0] + _ZERO_WIDTH_SPACE if is_token else found[0]
