"""JSON as hosts really accept it, at orjson's speed.

orjson refuses NaN, lone surrogates, a byte-order mark and huge integers, all of which Python's own parser
takes. So both directions try orjson first and fall back.
"""

import json
import math
from typing import Any

import orjson

MAX_DEPTH = 200
"""Values nested deeper than this are replaced by a note when they are written."""


def loads(data: bytes | str) -> Any:
    """Raises `ValueError`, and nothing else, for what is not JSON or is nested too deeply to read."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        text = data if isinstance(data, str) else data.decode("utf-8", "replace")
    try:
        return json.loads(text.removeprefix("\ufeff"), strict=False)
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None


def loads_object(data: bytes | str) -> dict[str, Any]:
    """The JSON object in `data`, or an empty one if it holds anything else."""
    try:
        value = loads(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def dumps(value: Any) -> bytes:
    """Compact UTF-8 JSON for any value. What JSON cannot hold becomes text."""
    try:
        return orjson.dumps(value)
    except TypeError:
        return orjson.dumps(_writable(value, MAX_DEPTH, set()))


def mend(text: str) -> str:
    """Joins surrogate halves that arrived apart, and replaces lone ones with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _writable(value: Any, depth: int, parents: set[int]) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else orjson.Fragment(str(int(value)))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return mend(str(value))
    if depth == 0 or id(value) in parents:
        return "...[truncated: nested too deeply]"
    parents.add(id(value))
    try:
        if isinstance(value, dict):
            return {mend(str(key)): _writable(item, depth - 1, parents) for key, item in value.items()}
        return [_writable(item, depth - 1, parents) for item in value]
    finally:
        parents.remove(id(value))
