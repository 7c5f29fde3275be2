"""The fast path: a run of frames that differ from one already folded only in one string.

Nearly all of a stream is such runs. Their strings are cut out as bytes and parsed as one JSON array, so the rest
of each frame is never parsed. The result is the same as folding each frame: the bytes around each string are equal
to those of the folded frame, and the array has as many strings as there are frames only if each piece was exactly
one string (the separator holds a raw line end, which no JSON string may).

Frames may also differ in padding, a time or running counts. Those are masked, by a byte that no JSON may hold. The last
frame is then left out of the run and folded as usual, which gives the latest values.
"""

import re
from collections.abc import Iterator

import orjson

from asgi_recorder._apis.folding.fold import Fold

LONG_LINE = 1024
"""Inline media is cut out of a line longer than this before it is parsed, so such a line is not part of a run."""

_STRING = re.compile(rb': ?"((?:[^"\\]++|\\.)*+)"')
_MASK = b"\0"


def read_run(frames: list[bytes], start: int, key: str, fold: Fold) -> tuple[int, str]:
    """How many frames from `start` on repeat the one before it, but for the string at `key`; and their text."""
    folded, name = frames[start - 1], b'"%b"' % key.encode()
    counters = fold.counters if fold.counters and fold.counters.search(folded) else None
    folded = counters.sub(_MASK, folded) if counters else folded
    if len(folded) > LONG_LINE or folded.count(name) != 1:
        return 0, ""
    string = _STRING.match(folded, folded.index(name) + len(name))
    if string is None:
        return 0, ""
    head, tail = folded[: string.start(1)], folded[string.end(1) :]
    # With an escape, a key could be spelt in two ways.
    if b"\\u" in head or b"\\u" in tail:
        return 0, ""
    pieces = list(fold.plain_fragments(key, _between(frames, start, head, tail, counters)))[: -1 if counters else None]
    try:
        texts = orjson.loads(b'["%b"]' % b'",\n"'.join(pieces))
        return (len(pieces), "".join(texts)) if len(texts) == len(pieces) else (0, "")
    except (orjson.JSONDecodeError, TypeError):
        return 0, ""


def _between(
    frames: list[bytes], start: int, head: bytes, tail: bytes, counters: re.Pattern[bytes] | None
) -> Iterator[bytes]:
    around = len(head) + len(tail)
    for position in range(start, len(frames)):
        frame = frames[position]
        masked = counters.sub(_MASK, frame) if counters else frame
        piece = masked.removeprefix(head).removesuffix(tail)
        if len(frame) > LONG_LINE or len(piece) + around != len(masked):
            break
        yield piece
