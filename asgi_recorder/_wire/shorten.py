"""Shortens a body to a size. JSON stays JSON and keeps its shape: the largest parts are cut first."""

from collections.abc import Iterator, Sequence
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._wire.media import MARKER, marker

_NOTE_BYTES = 40
_MAX_DEPTH = 16


def shorten(data: bytes, limit: int) -> bytes:
    """`data` in at most `limit` bytes. A limit below 64 counts as 64."""
    limit = max(limit, 64)
    if len(data) <= limit:
        return data
    try:
        value = jsonlib.loads_verbatim(data)
    except ValueError:
        kept = data[: limit - _NOTE_BYTES].decode(errors="ignore").encode()
        return kept + marker(len(data) - len(kept)).encode()
    return jsonlib.dumps(_fit(value, limit, _MAX_DEPTH))


def fair_share(sizes: Sequence[int], budget: int) -> int:
    """The largest size such that, with every larger part cut down to it, all parts fit the budget."""
    for done, size in enumerate(sorted(sizes)):
        share = budget // (len(sizes) - done)
        if size > share:
            return share
        budget -= size
    return max(sizes, default=0)


def _fit(value: Any, budget: int, depth: int) -> Any:
    written = jsonlib.dumps(value)
    if len(written) <= budget:
        return value
    if isinstance(value, str):
        return _fit_text(value, len(written), budget)
    if not isinstance(value, dict | list) or depth == 0:
        return _fit_text(written.decode(), len(written), budget)

    items = list(value.values()) if isinstance(value, dict) else value
    keys = list(value) if isinstance(value, dict) else None
    # A part is left out rather than cut below this: a few readable parts beat many stubs.
    least = max(_NOTE_BYTES + 8, budget // 64)
    sizes: dict[int, int] = {}
    room = spare = budget - _NOTE_BYTES
    for index in _from_both_ends(len(items)):
        size = len(jsonlib.dumps(items[index]))
        framing = 1 if keys is None else len(jsonlib.dumps(keys[index])) + 2
        spare -= framing + min(size, least)
        if spare < 0:
            break
        room -= framing
        sizes[index] = size

    share = fair_share(list(sizes.values()), room)
    kept = {i: items[i] if sizes[i] <= share else _fit(items[i], share, depth - 1) for i in sorted(sizes)}
    note = [f"...[truncated {len(items) - len(kept)} items]"] if len(kept) < len(items) else []
    if keys is not None:
        return {keys[index]: item for index, item in kept.items()} | dict.fromkeys(note)
    parts, middle = list(kept.values()), (len(kept) + 1) // 2
    return parts[:middle] + note + parts[middle:]


def _from_both_ends(count: int) -> Iterator[int]:
    for step in range(count):
        yield count - 1 - step // 2 if step % 2 else step // 2


def _fit_text(text: str, size: int, budget: int) -> str:
    """Keeps the start and the end, since a question often follows a long document."""
    chars = len(text)
    while True:
        chars = max(0, min(chars - 1, chars * (budget - _NOTE_BYTES) // size))
        head, tail = chars - chars // 4, len(text) - chars // 4
        removed = tail - head + sum(int(cut[1]) - len(cut[0]) for cut in MARKER.finditer(text, head, tail))
        short = text[:head] + marker(removed) + text[tail:]
        size = len(jsonlib.dumps(short))
        if size <= budget or chars == 0:
            return short
