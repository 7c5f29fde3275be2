"""What the unfolding of every API shares: from a folded reply back to the events of a stream.

A fold forgets how the text was cut, and in which event each other field came. So text goes in a few long deltas, and
each field goes where its API's reference puts it. A reply may hold any JSON at any position.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from asgi_recorder._apis.folding.deltas import as_label, objects

Json = dict[str, Any]

# Some clients limit the length of a line. A cut before a space leaves ids and paths in one piece.
_PIECE = re.compile(r".{1,2000}(?=\s|\Z)|.{1,2000}", re.DOTALL)


class CannotUnfold(ValueError):
    """Its message is a sentence that says why."""


class Stream(NamedTuple):
    content_type: str
    chunks: list[bytes]
    """One for each event."""


class Folded(NamedTuple):
    reply: Json
    request: Json
    is_whole: bool
    """Whether the stream reached its end, with no error event."""


class Events(NamedTuple):
    """An error event goes between the two lists."""

    content: Sequence[Json]
    closing: Sequence[Json] = ()
    has_done_marker: bool = False
    """Whether `[DONE]` ends the stream."""


class Piece(NamedTuple):
    text: str
    logprobs: list[Any]


def pieces(text: Any) -> list[str]:
    return _PIECE.findall(as_label(text))


def pieces_with(text: Any, logprobs: Any) -> list[Piece]:
    """A token to a piece where there are logprobs, since programs read only the first of each event."""
    tokens = [Piece(as_label(entry.get("token")), [entry]) for entry in objects(logprobs)]
    if all(token.text for token in tokens) and "".join(token.text for token in tokens) == text:
        return tokens
    entries = logprobs if type(logprobs) is list else []
    return [Piece(piece, [] if number else entries) for number, piece in enumerate(pieces(text))]


def only(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key in keys}


def without(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}


def nulled(value: Json, *keys: str) -> Json:
    return value | dict.fromkeys(only(value, *keys))
