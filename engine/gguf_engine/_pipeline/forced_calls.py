"""A `tool_choice` that demands a call.

llama.cpp ignores a named tool, and under `required` lets the model write text until it runs out of tokens. So the
model is shown the tools as usual, its reply is held to a JSON schema of the allowed calls, and that JSON is turned
into tool calls as it arrives.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf_engine._pipeline.events import CallPiece
from gguf_engine._requests.base import object_schema
from gguf_engine._requests.chat import Function

MAX_CALLS = 16

_HEAD = re.compile(r'"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\{)')


def calls_schema(functions: Sequence[Function], *, several: bool) -> dict[str, Any]:
    definitions, calls = {}, []
    for number, function in enumerate(functions):
        home = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = {"type": "object"} | _rehome(function.parameters, home)
        calls.append(object_schema({"name": {"const": function.name}, "arguments": {"$ref": home}}))
    call = {"anyOf": calls}
    schema = {"type": "array", "items": call, "minItems": 1, "maxItems": MAX_CALLS} if several else call
    return {**schema, "$defs": definitions}


def _rehome(schema: Any, home: str) -> Any:
    """Makes a schema's references to its own parts hold once it is part of another."""
    if isinstance(schema, list):
        return [_rehome(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rehome(value, home) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = home + reference[1:]
    return moved


class CallReader:
    """Reads text that follows `calls_schema`."""

    def __init__(self) -> None:
        self._number = -1
        self._head = ""
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str) -> list[CallPiece]:
        pieces = []
        while text:
            name = ""
            if not self._depth:
                self._head += text
                if not (head := _HEAD.search(self._head)):
                    break
                name, text, self._head = json.loads(head[1]), self._head[head.end() :], ""
                self._number += 1
            end = self._scan_arguments(text)
            pieces.append(CallPiece(self._number, text[:end], name))
            text = text[end:]
        return pieces

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the arguments that are being read."""
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return position + 1
        return len(text)
