"""Any bytes as PostgreSQL's `text`, which takes only UTF-8 with no NUL.

Such a byte is written as U+0001 and two hexadecimal digits, and so is U+0001 itself. All other text is stored as it is.
"""

import re
from collections.abc import Iterable
from typing import Any

import orjson

IN_NUMBERS = "= ANY((SELECT %s::bigint[])::bigint[])"
"""For thousands of keys, made by `as_array`. The subquery keeps the planner from weighing each."""

_MARK = "\x01"
_UNFIT = re.compile("[\0\x01\udc80-\udcff]")
_ESCAPE = re.compile(rb"\x01([0-9a-f]{2})")


def as_text(value: str | bytes) -> str:
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    if b"\0" not in data and b"\x01" not in data:
        try:
            return data.decode()
        except UnicodeDecodeError:
            pass
    return _UNFIT.sub(lambda found: f"{_MARK}{ord(found[0]) & 0xFF:02x}", data.decode(errors="surrogateescape"))


def has_escapes(text: str | None) -> bool:
    return text is not None and _MARK in text


def original_bytes(data: bytes) -> bytes:
    return _ESCAPE.sub(lambda found: bytes([int(found[1], 16)]), data) if b"\x01" in data else data


def escaped(value: Any) -> Any:
    """A string as its column has it. Any other value stays."""
    return as_text(value) if isinstance(value, str) else value


def original(value: Any) -> Any:
    """The reverse of `escaped`, also for the strings in a list."""
    if isinstance(value, list):
        return list(map(original, value))
    if isinstance(value, str) and _MARK in value:
        return original_bytes(value.encode()).decode(errors="replace")
    return value


def loads(data: bytes | None) -> Any:
    """Of a JSON list that the server made. It gives NULL for one of no rows."""
    value = orjson.loads(data or b"[]")
    return original(value) if data and b"\\u0001" in data else value


def as_json(value: Any) -> str:
    """Its strings must be escaped already."""
    return orjson.dumps(value).decode()


def as_array(values: Iterable[int | str]) -> str:
    """The text of an array. The server infers its type from the statement, also where it is empty."""
    return "{" + ",".join(_quoted(value) if isinstance(value, str) else str(value) for value in values) + "}"


def _quoted(value: str) -> str:
    return '"' + as_text(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
