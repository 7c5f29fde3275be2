"""Holds bodies so that the bytes which they have in common are held once, and counts the memory that they take."""

import itertools
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from asgi_recorder._record.matching import Match, Parts, Samples, find_shared, samples_of
from asgi_recorder._record.pieces import Piece, SharedBody

_LEAST_SPLIT = 1024
"""A shorter part of a piece is copied, and the piece stays whole."""
_LEAST_REMAINDER = 64
_MAX_SPLIT_PIECE = 128 * 1024
"""A split copies the piece, so a large one is cut up the first time."""
_SMALL_PIECE = 16 * 1024
_MAX_SMALL_IN_A_ROW = 12
_JOINED_AT_ONCE = 8
_REQUEST_SAMPLES_IN_REPLY = 4

# What Python spends on each.
_PIECE_BYTES = 112
_BODY_BYTES = 300
_INDEX_ENTRY_BYTES = 200
_POINTER_BYTES = 8

_numbers = itertools.count()

_Range = tuple[int, int, list[Piece]]
"""Of a new body, with the pieces that have its bytes."""


class PooledBody(SharedBody):
    __slots__ = ("checksums", "holders", "new_bytes", "number", "offsets")

    def __init__(self, pieces: list[Piece], size: int, new_bytes: int, samples: Samples) -> None:
        super().__init__(pieces, size)
        self.number, self.holders = next(_numbers), 0
        self.new_bytes = new_bytes
        """How many no other body had when it was made."""
        self.checksums, self.offsets = array("q", [*samples]), array("q", [*samples.values()])


class _Base(Parts):
    def __init__(self, body: PooledBody) -> None:
        self.pieces, parts = body.leaves()
        super().__init__(parts)


class Pool:
    def __init__(self, lock: threading.Lock) -> None:
        self.lock = lock
        """`share` takes it, but not while it compares. `hold` and `release` need it."""
        self.size = 0
        self._index: dict[int, tuple[PooledBody, int]] = {}
        """For each checksum of a sample, the latest held body that has it, and where."""

    def share(self, data: bytes, reply_to: PooledBody | None = None) -> PooledBody:
        """A body of these bytes, made of held pieces where it can be. It counts only once it is given to `hold`."""
        samples = samples_of(data)
        if reply_to:
            # A reply may repeat its request's tools and instructions, so it is compared with the last reply to a like
            # request. The inverted checksums, which no sample has, name that reply.
            samples |= {~checksum: 0 for checksum in reply_to.checksums[:_REQUEST_SAMPLES_IN_REPLY]}
        ranges: list[_Range] = []
        for base, matches in find_shared(data, samples, self._index.get, _Base):
            with self.lock:
                self._split_at_ends(base, matches)
            for match in matches:
                ranges += _ranges_within(base, match)
        ranges.sort()
        ranges.append((len(data), len(data), []))
        pieces, position, new_bytes = [], 0, 0
        for start, stop, shared in ranges:
            if position < start:
                pieces.append(Piece(data[position:start]))
                new_bytes += start - position
            pieces += shared
            position = stop
        return PooledBody(pieces, len(data), new_bytes, samples)

    def hold(self, body: PooledBody) -> None:
        body.holders += 1
        if body.holders > 1:
            return
        indexed = len(self._index)
        for checksum, offset in zip(body.checksums, body.offsets, strict=True):
            self._index[checksum] = body, offset
        self.size += _body_size(body) + _INDEX_ENTRY_BYTES * (len(self._index) - indexed)
        waiting = list(body.pieces)
        for piece in waiting:
            piece.holders += 1
            if piece.holders == 1:
                self.size += _piece_size(piece)
                if isinstance(piece.content, tuple):
                    waiting += piece.content

    def release(self, body: PooledBody) -> None:
        body.holders -= 1
        if body.holders:
            return
        self.size -= _body_size(body)
        for checksum in body.checksums:
            if (found := self._index.get(checksum)) and found[0] is body:
                del self._index[checksum]
                self.size -= _INDEX_ENTRY_BYTES
        waiting = list(body.pieces)
        for piece in waiting:
            piece.holders -= 1
            if not piece.holders:
                self.size -= _piece_size(piece)
                if isinstance(piece.content, tuple):
                    waiting += piece.content

    def _split_at_ends(self, base: _Base, matches: list[Match]) -> None:
        pieces, edges = base.pieces, base.edges
        for index, offsets in sorted(_cuts(edges, matches).items(), reverse=True):
            piece, cuts = pieces[index], sorted(offsets)
            if not isinstance(data := piece.content, bytes):  # another thread has just split it
                continue
            ends = [0, *[cut - edges[index] for cut in cuts], len(data)]
            piece.content = parts = tuple([Piece(data[start:stop]) for start, stop in itertools.pairwise(ends)])
            pieces[index : index + 1] = parts
            edges[index + 1 : index + 1] = cuts
            if piece.holders:  # its body may have been released while it was compared
                self.size += (_POINTER_BYTES + _PIECE_BYTES) * len(parts)
                for part in parts:
                    part.holders = 1


def _cuts(edges: list[int], matches: list[Match]) -> dict[int, set[int]]:
    """By the index of each piece that a match has much of but not all, where to split it."""
    cuts: dict[int, set[int]] = {}
    for start, stop, _ in matches:
        for index in {bisect_right(edges, start) - 1, bisect_left(edges, stop) - 1}:
            low, high = edges[index], edges[index + 1]
            first = max(start, low + _LEAST_REMAINDER) if start > low else low
            last = min(stop, high - _LEAST_REMAINDER) if stop < high else high
            if last - first >= _LEAST_SPLIT and (inner := {first, last} - {low, high}):
                cuts.setdefault(index, set()).update(inner, range(low + _MAX_SPLIT_PIECE, high, _MAX_SPLIT_PIECE))
    return cuts


def _ranges_within(base: _Base, match: Match) -> Iterator[_Range]:
    """The pieces that lie within a match, less the start of each long row of small ones.

    What is left out is copied into one new piece. That holds a history's older turns a second time, but a piece for
    each turn would make every later comparison, count and read several times slower. The end of the row is kept, since
    a moving cache mark will change it again.
    """
    edges, (start, stop, shift) = base.edges, match
    first, last = bisect_left(edges, start), bisect_right(edges, stop) - 1
    row_start = first
    for index in range(first, last):
        if edges[index + 1] - edges[index] >= _SMALL_PIECE:
            row_start = index + 1
        elif index - row_start == _MAX_SMALL_IN_A_ROW:
            if first < row_start:
                yield edges[first] + shift, edges[row_start] + shift, base.pieces[first:row_start]
            first = row_start = row_start + _JOINED_AT_ONCE
    if first < last:
        yield edges[first] + shift, edges[last] + shift, base.pieces[first:last]


def _piece_size(piece: Piece) -> int:
    return _PIECE_BYTES + len(piece.content) * (_POINTER_BYTES if isinstance(piece.content, tuple) else 1)


def _body_size(body: PooledBody) -> int:
    return _BODY_BYTES + _POINTER_BYTES * (len(body.pieces) + 2 * len(body.checksums))
