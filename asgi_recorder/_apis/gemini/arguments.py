"""A call's arguments from the pieces that Vertex streams: each is a value, or more of a string, at a JSON path."""

import re
from typing import Any

from asgi_recorder._apis.folding.deltas import as_label

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,6})\]|\['([^']*)'\]|\["([^"]*)"\]""")
_MAX_STEPS = 32


def join_arguments(part: dict[str, Any]) -> dict[str, Any]:
    """Pieces whose path cannot be followed stay under `partialArgs`."""
    if type(call := part.get("functionCall")) is not dict or type(part.get("partialArgs")) is not list:
        return part
    root: dict[str, Any] = {"args": call.get("args") or {}}
    strings: dict[str, list[str]] = {}
    values: dict[str, Any] = {}
    for piece in part.pop("partialArgs"):
        path = as_label(piece.get("jsonPath"))
        if type(text := piece.get("stringValue")) is str:
            values[path] = strings.setdefault(path, [])
            strings[path].append(text)
        elif piece.keys() & {"numberValue", "boolValue", "nullValue"}:
            values[path] = piece.get("numberValue", piece.get("boolValue"))
    values |= {path: "".join(texts) for path, texts in strings.items()}
    lost = [{"jsonPath": path, "value": value} for path, value in values.items() if not _put(root, path, value)]
    call |= root | ({"partialArgs": lost} if lost else {})
    return part


def _put(place: Any, path: str, value: Any) -> bool:
    steps = [int(found[2]) if found[2] else found[found.lastindex or 0] for found in _STEP.finditer(path)]
    if not 0 < len(steps) <= _MAX_STEPS:
        return False
    for step, following in zip(["args", *steps], [*steps, None], strict=True):
        new = value if following is None else [] if type(following) is int else {}
        if type(place) is dict and type(step) is str:
            place = place.setdefault(step, new)
        elif type(place) is list and type(step) is int and step <= len(place):
            place += [new] * (step == len(place))
            place = place[step]
        else:
            return False
    return place is value
