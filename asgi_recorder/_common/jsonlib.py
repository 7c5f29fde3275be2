"""JSON as hosts really accept it, at orjson's speed.

orjson refuses NaN, lone surrogates and a byte-order mark, all of which Python's own parser takes. So both directions
try orjson first and fall back. It cannot write an integer of over 64 bits, and reads one as a float.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, cast

import orjson

MAX_DEPTH = 200
"""Values nested deeper than this are replaced by a note when they are written."""


class _Number(float):
    """A number that remembers how it was written."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def _integer(text: str) -> int | _Number:
    return int(text) if len(text) < 100 and text != "-0" else _Number(text)


def _float(text: str) -> float:
    return value if repr(value := float(text)) == text and "e" not in text else _Number(text)


def _reader(**options: Any) -> Callable[[bytes | str], Any]:
    """`loads` by Python's own parser."""
    decoder = json.JSONDecoder(strict=False, **options)

    def read(data: bytes | str) -> Any:
        text = data if isinstance(data, str) else data.decode("utf-8", "replace")
        try:
            return decoder.decode(text.removeprefix("\ufeff"))
        except RecursionError:
            raise ValueError("JSON nested too deeply") from None

    return read


loads_as_python = _reader()
"""It keeps a whole number of over 64 bits."""
loads_exact = _reader(parse_float=_float, parse_int=_integer)
"""Several times slower, for numbers that `dumps` must write again digit for digit."""
loads_verbatim = _reader(parse_float=orjson.Fragment, parse_int=orjson.Fragment)
"""Its numbers are good only for `dumps`. It is many times faster than `loads_exact` on embeddings."""
decode_exact = json.JSONDecoder(parse_float=_float, parse_int=_integer).raw_decode
"""The value at a position of a text, as `loads_exact` gives it, and where it ends."""
_MAY_CHANGE = re.compile(rb"[:,\[]\s*+(?:-0|-?(?:[\d.]{16}|0\.0000|\d++\.\d*0(?!\d)|\d[\d.]*+[eE]))")
"""Finds every number that orjson would write differently, and some others."""


def loads(data: bytes | str) -> Any:
    """Raises `ValueError`, and nothing else, for what is not JSON or is nested too deeply to read."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads_as_python(data)


def loads_keeping_digits(data: bytes) -> Any:
    """`loads_exact` of an object or a list, at nearly the speed of `loads` where no number needs it."""
    return with_digits(loads(data), data)


def with_digits(value: Any, data: bytes) -> Any:
    """`value`, which was read from `data`, with each number as it is written there."""
    try:
        if orjson.dumps(value) == data.strip():
            return value
    except TypeError:
        pass
    try:
        return loads_exact(data) if _MAY_CHANGE.search(data) else value
    except ValueError:
        return value


def loads_object(data: bytes | str, keeps_digits: bool = False) -> dict[str, Any]:
    """The JSON object in `data`, or an empty one if it holds anything else."""
    try:
        value = loads(data)
    except ValueError:
        return {}
    if not isinstance(value, dict):
        return {}
    if keeps_digits:
        value = with_digits(value, data if isinstance(data, bytes) else data.encode(errors="replace"))
    return cast(dict[str, Any], value)


def dumps(value: Any, indent: bool = False, sort_keys: bool = False) -> bytes:
    """UTF-8 JSON for any value. What JSON cannot hold becomes text."""
    option = (orjson.OPT_INDENT_2 if indent else 0) | (orjson.OPT_SORT_KEYS if sort_keys else 0)
    try:
        return orjson.dumps(value, option=option)
    except TypeError:
        return orjson.dumps(_writable(value, MAX_DEPTH, set()), option=option)


def trimmed(data: bytes) -> bytes:
    """A copy for keeping, because what orjson returns may sit in a far larger allocation."""
    return bytes(memoryview(data))


def fix_surrogates(text: str) -> str:
    """Joins surrogate halves that arrived apart, and replaces lone ones with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _writable(value: Any, depth: int, parents: set[int]) -> Any:
    if value is None or isinstance(value, bool | orjson.Fragment):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else orjson.Fragment(str(int(value)))
    if isinstance(value, _Number):
        return orjson.Fragment(value.text)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return fix_surrogates(str(value))
    if depth == 0 or id(value) in parents:
        return "...[truncated: nested too deeply]"
    parents.add(id(value))
    try:
        if isinstance(value, dict):
            return {fix_surrogates(str(key)): _writable(item, depth - 1, parents) for key, item in value.items()}
        return [_writable(item, depth - 1, parents) for item in value]
    finally:
        parents.remove(id(value))
