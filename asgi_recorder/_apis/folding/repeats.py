"""The fast path: a run of frames that differ from one already folded only in one string.

Nearly all of a stream is such runs. Their strings are cut out as bytes and parsed as one JSON array, so the rest
of each frame is never parsed. The result is the same as folding each frame: the bytes around each string are equal
to those of the folded frame, and the array has as many strings as there are frames only if each piece was exactly
one string (the separator holds a raw line end, which no JSON string may).

Where each frame has a time or running counts, their digits may differ too. The last frame is then left out of the
run and folded as usual, which gives the latest values.
"""

import re
from collections.abc import Iterator
from itertools import repeat, takewhile
from operator import itemgetter

import orjson

from asgi_recorder._apis.folding.fold import Fold

LONG_LINE = 1024
"""Inline media is cut out of a line longer than this before it is parsed, so such a line is not part of a run."""

_STRING = re.compile(rb': ?"((?:[^"\\]++|\\.)*+)"')
_DIGITS = b"0123456789."
_LONGEST_FRAME = 4 * LONG_LINE


def read_run(frames: list[bytes], start: int, key: str, fold: Fold) -> tuple[int, str]:
    """How many frames from `start` on repeat the one before it, but for the string at `key`; and their text."""
    folded = frames[start - 1]
    name = b'"%b"' % key.encode()
    if len(folded) > _LONGEST_FRAME or folded.count(name) != 1:
        return 0, ""
    string = _STRING.match(folded, folded.index(name) + len(name))
    if string is None:
        return 0, ""
    head, tail = folded[: string.start(1)], folded[string.end(1) :]
    # With an escape, a key could be spelt in two ways.
    if b"\\u" in head or b"\\u" in tail:
        return 0, ""
    if fold.counters and (pieces := _between_counters(frames, start, head, tail, fold.counters)):
        pieces.pop()
    else:
        pieces = list(fold.plain_fragments(key, _between(frames, start, head, tail)))
    if len(pieces) < 3:
        padded = _between_padded(frames, start, fold.next_heads(head), tail, fold.padding)
        pieces = max(pieces, list(fold.plain_fragments(key, padded)), key=len)
    try:
        texts = orjson.loads(b'["%b"]' % b'",\n"'.join(pieces))
        return (len(pieces), "".join(texts)) if len(texts) == len(pieces) else (0, "")
    except (orjson.JSONDecodeError, TypeError):
        return 0, ""


def _between(frames: list[bytes], start: int, head: bytes, tail: bytes, longest: int = LONG_LINE) -> Iterator[bytes]:
    around = len(head) + len(tail)
    for position in range(start, len(frames)):
        frame = frames[position]
        piece = frame.removeprefix(head).removesuffix(tail)
        if not len(piece) + around == len(frame) <= longest:
            break
        yield piece


def _between_padded(
    frames: list[bytes], start: int, heads: Iterator[bytes], tail: bytes, padding: re.Pattern[bytes]
) -> Iterator[bytes]:
    stem = next((tail[: match.start()] for match in padding.finditer(tail) if match.end() == len(tail)), None)
    if stem is None:
        return
    is_padding = padding.fullmatch
    for position, head in zip(range(start, len(frames)), heads, strict=False):
        frame = frames[position]
        rest = frame.removeprefix(head)
        piece, found, end = rest.rpartition(stem)
        if not (found and len(rest) < len(frame) <= LONG_LINE and is_padding(end)):
            break
        yield piece


def _between_counters(
    frames: list[bytes], start: int, head: bytes, tail: bytes, counters: re.Pattern[bytes]
) -> list[bytes]:
    if found := counters.search(head):
        first, middle, last = head[: found.start(1)], head[found.end(1) :], tail
    elif found := counters.search(tail):
        first, middle, last = head, tail[: found.start(1)], tail[found.end(1) :]
    else:
        return []
    inner = _between(frames, start, first, last, _LONGEST_FRAME)
    parted = list(takewhile(itemgetter(1), map(bytes.partition, inner, repeat(middle))))
    before, _, after = zip(*parted, strict=True) if parted else ((), (), ())
    pieces, counts = (before, after) if found.string is tail else (after, before)
    form = found[1].translate(None, _DIGITS)
    # All at once, since nearly always all of them are alike.
    if b"\0".join(counts).translate(None, _DIGITS) != b"\0".join([form] * len(counts)):
        return []
    return list(pieces) if max(map(len, pieces), default=0) <= LONG_LINE else []
