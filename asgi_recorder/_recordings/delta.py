"""Writes a JSON value as what is new in it since an earlier one, so that a history stands in a file once.

`{"$same": true}` is the earlier value. In a list, `{"$same": [from, to]}` stands for those of the earlier list's items.
`{"$lines": [...]}` is a text as a list of its lines. `{"$is": value}` is a value that would be taken for one of these.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from asgi_recorder._common import jsonlib

Text = TypeVar("Text", str, bytes)

_MARKS = ("$same", "$lines", "$is")
_LEAST_SHARED_BYTES = 60
_LEAST_LINES = 3
_MAX_DEPTH = 40


def encode(value: Any, base: Any, depth: int = 0) -> Any:
    if not isinstance(value, dict | list | str):
        return value
    if depth > _MAX_DEPTH or _mark_of(value):
        return {"$is": value}
    if value == base and len(written := jsonlib.dumps(value)) >= _LEAST_SHARED_BYTES and written == jsonlib.dumps(base):
        return {"$same": True}
    if isinstance(value, dict):
        earlier = base if isinstance(base, dict) else {}
        return {key: encode(item, earlier.get(key), depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return _encode_items(value, base if isinstance(base, list) else [], depth)
    if value.count("\n") + 1 < _LEAST_LINES:
        return value
    return {"$lines": _encode_items(value.split("\n"), base.split("\n") if isinstance(base, str) else [], depth)}


def decode(value: Any, base: Any) -> Any:
    """It shares objects with `base`. Raises `ValueError` or `TypeError` for what `encode` cannot have written."""
    if isinstance(value, list):
        return _decode_items(value, base if isinstance(base, list) else [])
    if not isinstance(value, dict):
        return value
    if (mark := _mark_of(value)) == "$is":
        return value[mark]
    if mark == "$lines":
        return "\n".join(_decode_items(value[mark], base.split("\n") if isinstance(base, str) else []))
    if mark and base is None:
        raise ValueError("it refers to a value that its earlier call lacks")
    earlier = base if isinstance(base, dict) else {}
    return base if mark else {key: decode(item, earlier.get(key)) for key, item in value.items()}


def runs_in(old: Sequence[Text], new: Sequence[Text], least_size: int) -> Iterator[range | int]:
    """The new items in turn: the places of some that stand in a row among the old ones, or else one's own place."""
    firsts = {text: at for at, text in reversed(list(enumerate(old)))}
    at = following = 0
    while at < len(new):
        start = following if following < len(old) and old[following] == new[at] else firsts.get(new[at], len(old))
        count = 0
        while at + count < len(new) and start + count < len(old) and new[at + count] == old[start + count]:
            count += 1
        if sum(map(len, new[at : at + count])) >= least_size:
            yield range(start, start + count)
            at, following = at + count, start + count
        else:
            yield at
            at, following = at + 1, following + 1


def _encode_items(items: list[Any], base: list[Any], depth: int) -> list[Any]:
    """An item that is new is written against the one that follows the last that was taken over."""
    old, new = ([jsonlib.dumps(item) for item in side] for side in (base, items))
    written, following = [], 0
    for found in runs_in(old, new, _LEAST_SHARED_BYTES):
        if isinstance(found, range):
            written.append({"$same": [found.start, following := found.stop]})
        else:
            written.append(encode(items[found], base[following] if following < len(base) else None, depth + 1))
            following += 1
    return written


def _decode_items(items: list[Any], base: list[Any]) -> list[Any]:
    found, following = [], 0
    for item in items:
        if _mark_of(item) == "$same" and isinstance(item["$same"], list):
            start, following = item["$same"]
            if not 0 <= start < following <= len(base):
                raise ValueError("it refers to items that its earlier call lacks")
            found += base[start:following]
        else:
            found.append(decode(item, base[following] if following < len(base) else None))
            following += 1
    return found


def _mark_of(value: Any) -> str | None:
    return next(iter(value)) if isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _MARKS else None
