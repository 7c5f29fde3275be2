"""The fast path: a run of frames that differ from one already folded only in one string.

Nearly all of a stream is such runs. Their strings are cut out as bytes and parsed as one JSON array, so the rest
of each frame is never parsed. The result is the same as folding each frame: the bytes around each string are equal
to the model's, and the array has as many strings as there are frames only if each piece was exactly one string
(the separator holds a raw line end, which no JSON string may).
"""

import re
from collections.abc import Iterator
from itertools import count, repeat, takewhile

import orjson

from asgi_recorder._dialects.frames import LONG_LINE

_STRING = re.compile(rb': ?"((?:[^"\\]++|\\.)*+)"')
_NUMBERED = re.compile(rb'[^{]*\{"type": ?"response\.[\w.]+",[^{\[]*"sequence_number": ?(\d{1,9}),')


def read_run(frames: list[bytes], start: int, key: str, padding: re.Pattern[bytes]) -> tuple[int, str]:
    """How many frames from `start` on repeat the one before it, but for the string at `key`; and their text."""
    model = frames[start - 1]
    name = b'"%b"' % key.encode()
    if len(model) > LONG_LINE or model.count(name) != 1:
        return 0, ""
    string = _STRING.match(model, model.index(name) + len(name))
    if string is None:
        return 0, ""
    head, tail = model[: string.start(1)], model[string.end(1) :]
    # With an escape, a key could be spelt in two ways.
    if b"\\u" in head or b"\\u" in tail:
        return 0, ""
    pieces = _collect(_between(frames, start, head, tail), key)
    if len(pieces) < 3:
        heads = _numbered(head) if key == "delta" else repeat(head)
        pieces = max(pieces, _collect(_between_padded(frames, start, heads, tail, padding), key), key=len)
    try:
        texts = orjson.loads(b'["%b"]' % b'",\n"'.join(pieces))
        return (len(pieces), "".join(texts)) if len(texts) == len(pieces) else (0, "")
    except (orjson.JSONDecodeError, TypeError):
        return 0, ""


def _collect(pieces: Iterator[bytes], key: str) -> list[bytes]:
    if key == "arguments":
        # A fragment that opens an object may be a tool call's arguments sent again.
        pieces = takewhile(lambda piece: not piece.startswith((b"{", b"\\u007")), pieces)
    return list(pieces)


def _between(frames: list[bytes], start: int, head: bytes, tail: bytes) -> Iterator[bytes]:
    around = len(head) + len(tail)
    for position in range(start, len(frames)):
        frame = frames[position]
        piece = frame.removeprefix(head).removesuffix(tail)
        if not len(piece) + around == len(frame) <= LONG_LINE:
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


def _numbered(head: bytes) -> Iterator[bytes]:
    """The heads of the Responses events that follow this one, each with the next sequence number."""
    match = _NUMBERED.match(head)
    if match is None:
        return repeat(head)
    before, after = head[: match.start(1)], head[match.end(1) :]
    return (b"%b%d%b" % (before, number, after) for number in count(int(match[1]) + 1))
