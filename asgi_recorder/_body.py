"""One direction of an exchange: its chunks are queued as they are, and read later.

The thread that carries the traffic appends to `chunks` and `times` and adds to `queued`, with no lock. Everything
else needs the exchange's lock.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from time import perf_counter

from asgi_recorder._bodies.media import may_hold_large_media
from asgi_recorder._reader import Reader

CHUNK_OVERHEAD = 80
"""What Python spends on a `bytes` object, its time, and their places in two lists."""
_PACKED_OVERHEAD = 18


class Body:
    __slots__ = (
        "_packed",
        "_read_until",
        "checkpoint",
        "chunks",
        "encoding",
        "first_token_at",
        "queued",
        "reader",
        "reserved",
        "streamed",
        "taken",
        "times",
    )

    def __init__(self, reserved: int) -> None:
        self.chunks: list[bytes] = []
        self.queued = self.taken = 0
        self.reserved = reserved
        self.checkpoint = reserved
        """When `queued` passes this, the exchange has something to do."""
        self.encoding = ""
        self.streamed: bool | None = False
        """`None` until the first bytes tell."""
        self.reader: Reader | None = None
        self.times: list[float] | None = None
        """When each chunk of a stream was sent, until the one with the first token is known."""
        self.first_token_at: float | None = None
        self._read_until = 0.0
        self._packed: tuple[Sequence[int], Sequence[float]] | None = None

    @property
    def size(self) -> int:
        return self.queued - self.taken + (self.reader.size if self.reader else 0)

    def would_shrink(self, limit: int) -> bool:
        """Whether reading now frees memory. A plain body within the limit can wait until somebody wants it."""
        if self.streamed is not False or self.encoding or self.queued > limit:
            return True
        return may_hold_large_media(self.chunks)

    def pack(self) -> None:
        """Holds an ended stream's unread chunks as one object, which takes a quarter less memory."""
        if self.times and not self.reader:
            chunks, self.chunks = self.chunks, [b"".join(self.chunks)]
            self._packed = array("Q", accumulate(map(len, chunks))), array("d", self.times)
            self.queued -= (CHUNK_OVERHEAD - _PACKED_OVERHEAD) * len(chunks)
            self.times = []

    def _unpack(self, ends: Sequence[int], times: Sequence[float]) -> None:
        self.chunks = [self.chunks[0][start:end] for start, end in pairwise((0, *ends))]
        self.queued += (CHUNK_OVERHEAD - _PACKED_OVERHEAD) * len(ends)
        self.times, self._packed = list(times), None

    def read(self, reader: Reader, deadline: float) -> None:
        """Hands over what is queued, and reads until all is read or the time is up."""
        self.reader = reader
        if self._packed:
            self._unpack(*self._packed)
        reader.work(deadline)
        while self.times is not None and self.chunks:
            if reader.streamed is False or self.has_token():
                self.times = None
                break
            # Chunk by chunk, to tell which held the first token, while there is time for that.
            count = 1 if perf_counter() < deadline else len(self.chunks)
            self._read_until = self.times[count - 1]
            del self.times[:count]
            self._hand_over(reader, count)
            reader.work(deadline)
        if self.times is None:
            self._hand_over(reader, len(self.chunks))
            reader.work(deadline)
        self.streamed = reader.streamed
        self.has_token()

    def has_token(self) -> bool:
        if self.first_token_at is None and self.reader and self.reader.folder and self.reader.folder.has_token:
            self.first_token_at = self._read_until
        return self.first_token_at is not None

    def _hand_over(self, reader: Reader, count: int) -> None:
        if count:
            data = b"".join(self.chunks[:count])
            del self.chunks[:count]
            self.taken += len(data) + CHUNK_OVERHEAD * count
            reader.add(data)
