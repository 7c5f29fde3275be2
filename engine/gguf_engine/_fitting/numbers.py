"""Keeps the digits of numbers that go through llama.cpp's templates.

It writes a fraction with six digits, so that the latitude 48.858844 becomes 48.8588, and holds a whole number in 64
bits. A number that it would change is given to it as a string.
"""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any

import orjson

_MAY_CHANGE = re.compile(r"\d[.eE][-+\d]|\d{19}")


def exact_arguments(arguments: str) -> str:
    changed = False

    def number(text: str) -> Any:
        nonlocal changed
        changed |= not (survives := _survives(text))
        return orjson.Fragment(text) if survives else text

    if _MAY_CHANGE.search(arguments):
        with contextlib.suppress(ValueError, RecursionError, orjson.JSONEncodeError):
            parsed = json.loads(arguments, parse_float=number, parse_int=number)
            return orjson.dumps(parsed).decode() if changed else arguments
    return arguments


def exact_values(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(exact_values, value))
    if isinstance(value, dict):
        return {key: exact_values(item) for key, item in value.items()}
    return repr(value) if type(value) in (int, float) and not _survives(repr(value)) else value


def _survives(text: str) -> bool:
    if len(text) > 40:
        return False
    if text.lstrip("-").isdecimal():
        return -(2**63) <= int(text) < 2**63
    value = float(text)
    try:
        return Decimal(text) == Decimal(f"{value:.6g}") == Decimal(f"{value:.6f}")
    except ArithmeticError:
        return False
