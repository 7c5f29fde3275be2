"""Whether a recorded call to a tool server is the one that a model asked for. No id passes from one to the other.

An agent may give a tool another name, mostly by putting its server's before it, and may add to the arguments. It may
also offer one tool that calls any other by name.
"""

import re
from typing import Any, NamedTuple

from asgi_recorder._apis.turns import ToolCall
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import MAX_LABEL_CHARS

_BETWEEN_WORDS = re.compile(r"[\W_]+")
_MAX_VALUES = 8

SAME = 6
"""The least `likeness` of two calls whose names and arguments both fit."""


class Outline(NamedTuple):
    """Of a call, without the text of its arguments."""

    words: str
    """Of its name, each between spaces."""
    name: int
    arguments: int
    """Their hash, whatever their spacing and order. 0 if there are none."""
    values: tuple[int, ...]
    """The hashes of those that are strings."""

    @classmethod
    def of(cls, call: ToolCall) -> "Outline":
        given = {key: value for key, value in jsonlib.loads_object(call.arguments).items() if value is not None}
        return cls(
            f" {_BETWEEN_WORDS.sub(' ', call.name[-MAX_LABEL_CHARS:]).strip().lower()} ",
            hash(call.name),
            hash(jsonlib.dumps(given, sort_keys=True)) if given else 0,
            tuple(hash(value) for value in given.values() if isinstance(value, str))[:_MAX_VALUES],
        )


def likeness(asked: Outline, made: Outline) -> int:
    """0 if they are different calls."""
    by_name = 3 if asked.words == made.words else 2 if asked.words.endswith(made.words) else 0
    if asked.arguments == made.arguments and (by_name or made.arguments):
        return 4 + by_name
    return by_name or int(made.name in asked.values)


def is_tool_call(fields: dict[str, Any]) -> bool:
    """Whether a record is of a call to a tool server, and so not a model's."""
    return "tool" in fields
