"""Writes an edited JSON value over the text that it was read from, so that all that was not edited keeps its bytes.

Where a key stands twice in an object, a parser keeps the last value. The others are shadowed: they are in the text, but
no edit of the value reaches them. So such an object is written anew, without them.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from asgi_recorder._common import jsonlib

Edit = tuple[int, int, str]
"""The start and end of a part of a text, and what takes its place."""

_MAX_DEPTH = 32
"""Each level is parsed again. Below this, a changed value is written whole."""
_SEPARATORS = re.compile(r"[ \t\r\n,:\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> Any:
    if len(last := dict(pairs)) == len(pairs):
        return last
    # In a list of headers or variables, the name beside a value tells what that is.
    names = {key: name[-128:] for key in ("name", "key") if type(name := last.get(key)) is str}
    return [last, *(names | {key: value} for key, value in pairs if value is not last[key])]


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def with_shadowed(data: bytes, value: Any) -> Any:
    """`value`, the JSON in `data`, with a list of objects in place of each one that has shadowed members.

    `None` if there are none, which is the case if writing it again loses no quotation mark. May raise `RecursionError`.
    """
    written = jsonlib.dumps(value)
    if written == data or written.count(b'"') >= data.count(b'"') + data.count(b"\\u0022"):
        return None
    return _DECODER.decode(data.decode(errors="replace").removeprefix("\ufeff"))


def rewritten(data: bytes, value: Any) -> bytes:
    """`value` is the JSON in `data`, in which keys may have been renamed and values replaced, but not by numbers."""
    text, edits = data.decode(errors="surrogateescape"), list[Edit]()
    try:
        _compare(text, _skip(text, 0), value, edits, _MAX_DEPTH)
    except (ValueError, RecursionError):
        return jsonlib.dumps(value)
    return spliced(text, edits).encode(errors="surrogateescape")


def spliced(text: str, edits: Iterable[Edit]) -> str:
    """The edits are in order, and do not overlap."""
    parts, copied = list[str](), 0
    for start, end, new in edits:
        parts += (text[copied:start], new)
        copied = end
    return "".join((*parts, text[copied:]))


def quoted(text: str, like: str) -> str:
    """As a JSON string, which escapes all but ASCII if the one that it replaces did."""
    return json.dumps(text) if like.isascii() and "\\u" in like else jsonlib.dumps(text).decode()


def _compare(text: str, start: int, new: Any, edits: list[Edit], depth: int) -> int:
    """Notes where the value at `start` differs from `new`. Returns its end."""
    old, end = _DECODER.raw_decode(text, start)
    # Parsers disagree on long integers, and NaN equals nothing.
    if old == new or (isinstance(old, int | float) and isinstance(new, int | float)):
        return end
    if type(old) is not type(new) or not isinstance(old, dict | list) or len(old) != len(new) or not depth:
        written = quoted(new, text[start:end]) if isinstance(new, str) else jsonlib.dumps(new).decode()
        edits.append((start, end, written))
    elif isinstance(old, list):
        at = start + 1
        for item in new:
            at = _compare(text, _skip(text, at), item, edits, depth - 1)
    else:
        at = start + 1
        for name, item in new.items():
            key, key_end = _DECODER.raw_decode(text, at := _skip(text, at))
            if name != key:
                edits.append((at, key_end, quoted(name, text[at:key_end])))
            at = _compare(text, _skip(text, key_end), item, edits, depth - 1)
    return end


def _skip(text: str, at: int) -> int:
    return _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
