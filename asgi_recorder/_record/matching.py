"""Finds the ranges that a body shares with earlier ones. It compares bytes, parses nothing and keeps nothing.

Samples of the body name the earlier bodies that are worth comparing. A comparison finds one place where the two agree,
extends it both ways, and does the same on each side of it. The number of matches and the bytes that are searched are
both limited, so a body that differs in very many places is matched only in part.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Generic, NamedTuple, Protocol, TypeVar
from zlib import crc32

_LEAST_MATCH = 512
_SAMPLE_BYTES = 256
_LONG_SAMPLE_BYTES = 8192
_LEAST_STRIDE = 8192
_MAX_BASES = 3
_MAX_MATCHES = 14
"""Enough for a clock and four cache marks that all move."""
_TRIAL_MATCHES = 5
"""If these cover less than a quarter of the body, it differs in too many places for more to be worth finding."""
_BYTES_PER_FURTHER_SAMPLE = 16 * 1024
_MAX_FURTHER_SAMPLES = 12
_SMALL_EDIT = 128
_NEAR = 2048

Samples = dict[int, int]
"""Offsets by the checksum of the bytes there. They are hints: every match is compared in full."""


class Match(NamedTuple):
    """A range of an earlier body. The new one has the same bytes `shift` further on."""

    start: int
    stop: int
    shift: int


class Parts:
    """An earlier body, compared as the parts that it is held in. To join them would take as long as all the rest."""

    def __init__(self, parts: list[bytes]) -> None:
        self._parts = parts
        self.edges = [0, *accumulate(map(len, parts))]
        """Where each part starts, and where the last ends."""

    def slice(self, start: int, stop: int) -> bytes:
        parts, edges = self._parts, self.edges
        first, last = bisect_right(edges, start) - 1, bisect_left(edges, stop) - 1
        if first == last:
            return parts[first][start - edges[first] : stop - edges[first]]
        head, tail = parts[first][start - edges[first] :], parts[last][: stop - edges[last]]
        return b"".join((head, *parts[first + 1 : last], tail))

    def agrees_until(self, data: bytes, shift: int, start: int, stop: int) -> int:
        """The first offset in this range whose byte is not that of `data` at the offset plus `shift`, or `stop`."""
        parts, edges, index = self._parts, self.edges, bisect_right(self.edges, start) - 1
        while start < stop:
            part, begin, end = parts[index], edges[index], edges[index + 1]
            if start != begin or end > stop or not data.startswith(part, begin + shift):
                start += _common_prefix(data, start + shift, memoryview(part)[start - begin : stop - begin])
                if start < end:
                    break
            start, index = end, index + 1
        return start

    def agrees_from(self, data: bytes, shift: int, start: int, stop: int) -> int:
        """The same backwards: the offset after the last byte that differs, or `start`."""
        parts, edges, index = self._parts, self.edges, bisect_left(self.edges, stop) - 1
        while start < stop:
            part, begin, end = parts[index], edges[index], edges[index + 1]
            if stop != end or begin < start or not data.startswith(part, begin + shift):
                stop -= _common_suffix(data, stop + shift, memoryview(part)[max(start - begin, 0) : stop - begin])
                if stop > begin:
                    break
            stop, index = begin, index - 1
        return stop


class Base(Protocol):
    """An earlier body."""

    @property
    def number(self) -> int:
        """Higher for a later one."""


B = TypeVar("B", bound=Base)
P = TypeVar("P", bound=Parts)

Lookup = Callable[[int], tuple[B, int] | None]
"""Gives the latest body that had a sample with this checksum, and the sample's offset in it."""


def samples_of(data: bytes) -> Samples:
    """Up to 16 at even steps, and one near the end, for what follows a history that grows.

    Each of the 16 is at the start of a JSON object if one is near, so that a small edit before it moves none.
    """
    stride = _stride(len(data))
    samples: Samples = {}
    for offset in range(0, len(data) - _SAMPLE_BYTES, stride):
        if (start := data.find(b"{", offset, offset + stride)) < 0:
            start = offset
        checksum = crc32(data[start : start + _SAMPLE_BYTES])
        if checksum in samples:  # text that repeats here is likely to be in unrelated bodies too
            checksum = crc32(data[start : start + min(_LONG_SAMPLE_BYTES, stride // 4)])
        samples.setdefault(checksum, start)
    if (start := len(data) - _LEAST_MATCH) > 0:
        samples.setdefault(crc32(data[start : start + _SAMPLE_BYTES]), start)
    return samples


def find_shared(
    data: bytes, samples: Samples, lookup: Lookup[B], parts_of: Callable[[B], P]
) -> list[tuple[P, list[Match]]]:
    """Earlier bodies, each with its matches. No two matches overlap in `data`."""
    return _Search(data, lookup, parts_of).run(samples)


class _Search(Generic[B, P]):
    def __init__(self, data: bytes, lookup: Lookup[B], parts_of: Callable[[B], P]) -> None:
        self._data, self._lookup, self._parts_of = data, lookup, parts_of
        self._gaps = [(0, len(data))]
        self._matches_left, self._matched_bytes = _MAX_MATCHES, 0
        self._scan_bytes_left = len(data) // 4

    def run(self, samples: Samples) -> list[tuple[P, list[Match]]]:
        hints: dict[B, list[tuple[int, int]]] = {}
        for checksum, offset in samples.items():
            if found := self._lookup(checksum):
                hints.setdefault(found[0], []).append((offset, found[1]))
        compared: list[tuple[P, list[Match]]] = []
        has_sampled_again = False
        while self._gaps and self._matches_left and len(compared) < _MAX_BASES:
            if not hints and not has_sampled_again:
                hints, has_sampled_again = self._sample_largest_gap(), True
            if not hints:
                break
            base = max(hints, key=lambda base: (len(hints[base]), base.number))
            parts = self._parts_of(base)
            compared.append((parts, self._compare(parts, hints.pop(base))))
            hints = {base: useful for base, pairs in hints.items() if (useful := self._in_gaps(pairs))}
        return compared

    def _in_gaps(self, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [pair for start, stop in self._gaps for pair in pairs if start <= pair[0] <= stop - _LEAST_MATCH]

    def _sample_largest_gap(self) -> dict[B, list[tuple[int, int]]]:
        """Finds a history that has moved, as when its start was dropped, by the objects around a sample's place."""
        data, stride = self._data, _stride(len(self._data))
        start, stop = max(self._gaps, key=lambda gap: gap[1] - gap[0])
        if stop - start < 4 * stride:
            return {}
        middle = (start + stop) // 2 // stride * stride
        before = after = middle
        for _ in range(min((stop - start) // _BYTES_PER_FURTHER_SAMPLE, _MAX_FURTHER_SAMPLES)):
            if before >= 0:
                before = data.rfind(b"{", start, before)
            if after >= 0:
                after = data.find(b"{", after + 1, stop)
            if before < 0 and after < 0:
                break
            for offset in (before, after):
                if offset >= 0 and (found := self._lookup(crc32(data[offset : offset + _SAMPLE_BYTES]))):
                    return {found[0]: [(offset, found[1])]}
        return {}

    def _compare(self, base: Parts, hints: list[tuple[int, int]]) -> list[Match]:
        """Takes what it matches out of the gaps."""
        matches = []
        ranges = deque([(start, stop, 0, base.edges[-1]) for start, stop in self._gaps])
        self._gaps = []
        while ranges and self._matches_left:
            start, stop, base_start, base_stop = ranges.popleft()
            if stop - start < _LEAST_MATCH:
                continue
            if match := self._match(base, hints, start, stop, base_start, base_stop):
                matches.append(match)
                low, high, shift = match
                self._count(high - low)
                ranges += (start, low + shift, base_start, low), (high + shift, stop, high, base_stop)
            else:
                self._gaps.append((start, stop))
        return matches

    def _count(self, size: int) -> None:
        self._matches_left -= 1
        self._matched_bytes += size
        if self._matches_left == _MAX_MATCHES - _TRIAL_MATCHES and self._matched_bytes < len(self._data) // 4:
            self._matches_left = 0

    def _match(
        self, base: Parts, hints: list[tuple[int, int]], start: int, stop: int, base_start: int, base_stop: int
    ) -> Match | None:
        if base_stop - base_start < _LEAST_MATCH:
            return None
        for at, base_at in self._places(base, hints, start, stop, base_start, base_stop):
            is_inside = start <= at <= stop - _LEAST_MATCH and base_start <= base_at <= base_stop - _LEAST_MATCH
            if is_inside and self._data.startswith(base.slice(base_at, base_at + _LEAST_MATCH), at):
                shift = at - base_at
                low = base.agrees_from(self._data, shift, max(base_start, start - shift), base_at)
                high = base.agrees_until(self._data, shift, base_at, min(base_stop, stop - shift))
                return Match(low, high, shift)
        return None

    def _places(
        self, base: Parts, hints: list[tuple[int, int]], start: int, stop: int, base_start: int, base_stop: int
    ) -> Iterator[tuple[int, int]]:
        """Pairs of offsets where two ranges may agree, the cheapest to find first."""
        yield start, base_start
        yield stop - _LEAST_MATCH, base_stop - _LEAST_MATCH
        yield from hints
        yield from self._find(base, start + _SMALL_EDIT, base_start, min(base_start + _NEAR, base_stop))
        yield from self._find(base, stop - _SMALL_EDIT - _LEAST_MATCH, max(base_stop - _NEAR, base_start), base_stop)

        # Between where the text would be if all edits came before it and if all came after it, with a margin.
        margin = 4 * _NEAR + (stop - start) // 32
        for eighths in (4, 1, 7):
            at = start + (stop - start - _LEAST_MATCH) * eighths // 8
            low, high = sorted((at - start + base_start, at - stop + base_stop))
            low = max(low - margin, base_start)
            high = min(high + margin, base_stop, low + self._scan_bytes_left)
            if high - low < _LEAST_MATCH:
                return
            self._scan_bytes_left -= high - low
            yield from self._find(base, at, low, high)

    def _find(self, base: Parts, at: int, low: int, high: int) -> list[tuple[int, int]]:
        """Looks in a range of the base for the text at an offset of the new body."""
        found = base.slice(low, high).find(self._data[at : at + _LEAST_MATCH])
        return [] if found < 0 else [(at, low + found)]


def _common_prefix(data: bytes, start: int, other: memoryview) -> int:
    """How many of the first bytes of `other` stand in `data` at `start`."""
    same, most = 0, len(other)
    tried = most
    while same < most:
        if data.startswith(other[same:tried], start + same):
            same = tried
        else:
            most = tried - 1
        tried = (same + most + 1) // 2
    return same


def _common_suffix(data: bytes, stop: int, other: memoryview) -> int:
    """How many of the last bytes of `other` stand in `data` before `stop`."""
    same, most = 0, len(other)
    tried = size = most
    while same < most:
        if data.startswith(other[size - tried : size - same], stop - tried):
            same = tried
        else:
            most = tried - 1
        tried = (same + most + 1) // 2
    return same


def _stride(size: int) -> int:
    """A power of two, so that a history is sampled at the same places as it grows."""
    return max(_LEAST_STRIDE, 1 << (size // 16).bit_length())
