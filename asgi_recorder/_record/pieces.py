"""A body as a sequence of pieces that other bodies may have too.

A body has the whole of each of its pieces, so it keeps no byte of another's text alive. To share part of a piece, the
piece is split in place. That changes no body's bytes, and takes one assignment, so reading needs no lock.
"""

from collections.abc import Iterable

from asgi_recorder._record.matching import Parts


class Piece:
    __slots__ = ("content", "holders")

    def __init__(self, content: bytes) -> None:
        self.content: bytes | tuple[Piece, ...] = content
        self.holders = 0
        """How many held bodies and pieces have it. The store counts them."""


class SharedBody:
    __slots__ = ("_size", "pieces")

    def __init__(self, pieces: Iterable[Piece], size: int) -> None:
        self.pieces, self._size = tuple(pieces), size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.leaves()[1])

    def slice(self, start: int, stop: int) -> bytes:
        stop = min(stop, self._size)
        return Parts(self.leaves()[1]).slice(start, stop) if start < stop else b""

    def leaves(self) -> tuple[list[Piece], list[bytes]]:
        """Its pieces with each split one replaced by its parts, and their bytes."""
        pieces, parts, waiting = [], [], list(reversed(self.pieces))
        while waiting:
            piece = waiting.pop()
            if isinstance(content := piece.content, bytes):
                pieces.append(piece)
                parts.append(content)
            else:
                waiting += reversed(content)
        return pieces, parts
