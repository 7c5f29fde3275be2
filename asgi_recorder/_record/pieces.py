"""Cuts a long body into pieces, at places that depend on the text nearby and not on where in the body it stands.

So the same history gives the same pieces in each later request, in any worker and after a restart, with no earlier body
to compare it with. A backend holds each piece once. A body has the whole of each of its pieces, so none keeps the text
of a deleted one.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

LEAST_CUT_BODY = 8192
LEAST_PIECE = 2048
"""One may be shorter, but never two in a row before the last."""

_MOST_PIECE = 8192
_HASHED_AT_ONCE = 2047
"""For more, hashlib lets go of the GIL, which a busy event loop is slow to give back."""
_END_OF_KEY = b'":'
_PLACES_IN_TEXT = (b"\\n\\n", b"\\n", b"\n", b". ", b" ", b"\\", b",")


class SharedBody:
    __slots__ = ("_size", "pieces")

    def __init__(self, pieces: Iterable[bytes], size: int) -> None:
        self.pieces, self._size = tuple(pieces), size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def slice(self, start: int, stop: int) -> bytes:
        edges = [0, *accumulate(map(len, self.pieces))]
        first = bisect_right(edges, start) - 1
        return b"".join(self.pieces[first : bisect_right(edges, stop)])[start - edges[first] : stop - edges[first]]


def cut(body: bytes) -> list[bytes]:
    """If the body is UTF-8, so is each piece."""
    pieces, start = [], 0
    while start < len(body):
        end = _end_of_piece(body, start)
        pieces.append(body[start:end])
        start = end
    return pieces


def digest_of(piece: bytes) -> str:
    """The first half of its SHA-256, by which a database knows it."""
    hasher, view = hashlib.sha256(), memoryview(piece)
    for start in range(0, len(piece), _HASHED_AT_ONCE):
        hasher.update(view[start : start + _HASHED_AT_ONCE])
    return hasher.hexdigest()[:32]


def _end_of_piece(body: bytes, start: int) -> int:
    """A long string starts a piece, so that it is cut in the same places whatever comes before it."""
    least, most = start + LEAST_PIECE, start + _MOST_PIECE
    if (end := _find(body, _END_OF_KEY, least, most)) >= 0:
        return end
    if least < len(body) and (end := body.rfind(_END_OF_KEY, start + 1, least + 1)) >= 0:
        return end
    if most >= len(body):
        return len(body)
    for place in _PLACES_IN_TEXT:
        if (end := _find(body, place, least + LEAST_PIECE, most)) >= 0:
            return end
    return next((end for end in range(most, most - 4, -1) if body[end] & 0xC0 != 0x80), most)  # between characters


def _find(body: bytes, text: bytes, start: int, end: int) -> int:
    """As `body.find`, which is many times quicker for a single byte."""
    first = body.find(text[0], start, end)
    return first if first < 0 else body.find(text, first, end)
