"""Cuts a long body into pieces, at places that depend on the text nearby and not on where in the body it stands.

So the same history gives the same pieces in each later request, in any worker and after a restart, with no earlier body
to compare it with. A body has the whole of each of its pieces, so none keeps the text of a deleted one.
"""

import hashlib

LEAST_CUT_BODY = 8192

_LEAST_PIECE = 2048
_MOST_PIECE = 8192
_END_OF_KEY = b'":'
_PLACES_IN_TEXT = (b"\\n\\n", b"\\n", b"\n", b". ", b" ", b"\\", b",")
_HASHED_AT_ONCE = 2047
"""For more, hashlib lets go of the GIL, which a busy event loop is slow to give back."""


def cut(body: bytes) -> list[bytes]:
    """The body must be UTF-8, and so is each piece."""
    pieces, start = [], 0
    while start < len(body):
        end = _end_of_piece(body, start)
        pieces.append(body[start:end])
        start = end
    return pieces


def digest_of(piece: bytes) -> str:
    hasher, view = hashlib.sha256(), memoryview(piece)
    for start in range(0, len(piece), _HASHED_AT_ONCE):
        hasher.update(view[start : start + _HASHED_AT_ONCE])
    return hasher.hexdigest()[:32]


def _end_of_piece(body: bytes, start: int) -> int:
    """A long string starts a piece, so that it is cut in the same places whatever comes before it."""
    least, most = start + _LEAST_PIECE, start + _MOST_PIECE
    if (end := body.find(_END_OF_KEY, least, most)) >= 0:
        return end
    if least < len(body) and (end := body.rfind(_END_OF_KEY, start + 1, least + 1)) >= 0:
        return end
    if most >= len(body):
        return len(body)
    for place in _PLACES_IN_TEXT:
        if (end := body.find(place, least + _LEAST_PIECE, most)) >= 0:
            return end
    while body[most] & 0xC0 == 0x80:  # within a character
        most -= 1
    return most
