"""Finds what a template leaves out of a tool's schema, and adds that to the tool's description. No I/O.

Some templates write a schema in a notation of their own, which has no place for nested descriptions, bounds or
definitions. So each fact of the schema gets a marker, and those that do not reach the prompt are listed in words.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import orjson

from gguf_engine._fitting.fixes import Tools

_FIRST_MARKER = 7_310_000
_MARKER = re.compile(r"7[3-9]\d{5}")
_MAPS = ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas")
# They say how a schema is built, or who wrote it, and a template rightly puts that in its own way.
_STRUCTURE = ("type", "required", "$ref", "$schema", "$id", "$comment", "nullable")

Fact = tuple[str, Any]


def mark(tools: Tools) -> tuple[Tools, list[dict[int, Fact]]]:
    """The tools with a number in each fact, and for each tool the facts by number, as a path and a value."""
    numbers, marked, facts = itertools.count(_FIRST_MARKER), [], []
    for tool in tools:
        facts.append(own := dict[int, Fact]())
        schema = _marked(tool["function"]["parameters"], "", "", numbers, own)
        marked.append(tool | {"function": tool["function"] | {"description": ".", "parameters": schema}})
    return marked, facts


def shows_any(prompt: str) -> bool:
    return bool(_MARKER.search(prompt))


def missing(facts: list[dict[int, Fact]], prompt: str) -> list[str]:
    """For each tool, the lines to add."""
    present = set(map(int, _MARKER.findall(prompt)))
    return [
        "".join(f"\n{path}: {_written(value)}" for number, (path, value) in own.items() if number not in present)
        for own in facts
    ]


def with_additions(tools: Tools, additions: list[str]) -> Tools:
    return [
        tool
        | {"function": tool["function"] | {"description": f"{tool['function']['description']}\nAlso:{added}".strip()}}
        if added
        else tool
        for tool, added in zip(tools, additions, strict=True)
    ]


def _marked(schema: Any, path: str, name: str, numbers: Iterator[int], facts: dict[int, Fact]) -> Any:
    def fact(keyword: str, value: Any) -> int:
        facts[number := next(numbers)] = f"{path}.{keyword}".lstrip("."), value
        return number

    if not isinstance(schema, dict):
        return schema
    marked, renamed = dict(schema), dict[str, str]()
    for keyword, value in schema.items():
        if keyword in _STRUCTURE or value in (None, "", [], {}) or isinstance(value, bool):
            continue
        if keyword in _MAPS and isinstance(value, dict):
            marked[keyword] = {}
            for key, inner in value.items():
                label = key if keyword == "properties" else f"{keyword}.{key}"
                if keyword == "properties":
                    kind = inner.get("type", inner.get("$ref", "any")) if isinstance(inner, dict) else "any"
                    renamed[key] = f"{key}{fact(key, kind)}"
                inner_path = f"{path}.{label}".lstrip(".")
                marked[keyword][renamed[key] if keyword == "properties" else key] = _marked(
                    inner, inner_path, key, numbers, facts
                )
        elif keyword in ("enum", "examples") and isinstance(value, list):
            marked[keyword] = [_like(value[0], fact(keyword, value)), *value[1:]]
        elif keyword not in ("default", "const") and isinstance(value, dict | list):
            inside = value if isinstance(value, list) else [value]
            if not all(isinstance(inner, dict) for inner in inside):
                marked[keyword] = [fact(keyword, value)]
                continue
            paths = [f"{path}.{keyword}{f'[{n}]' * isinstance(value, list)}".lstrip(".") for n in range(len(inside))]
            inside = [_marked(inner, at, "", numbers, facts) for inner, at in zip(inside, paths, strict=True)]
            marked[keyword] = inside if isinstance(value, list) else inside[0]
        elif keyword != "title" or str(value).replace(" ", "_").lower() != name.lower():
            marked[keyword] = _like(value, fact(keyword, value))
    if isinstance(needed := schema.get("required"), list):
        marked["required"] = [renamed.get(str(key), key) for key in needed]
    return marked


def _like(value: Any, number: int) -> Any:
    return number if isinstance(value, int | float) else [number] if isinstance(value, list) else f"x{number}"


def _written(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
