"""The reading of an exchange's bodies before it ends: to save memory, or because somebody looks."""

import math
from threading import Lock
from time import perf_counter
from typing import Any

from asgi_recorder._apis import dialect_for_path
from asgi_recorder._apis.folding.fold import Delta
from asgi_recorder._build.body_reader import BodyReader
from asgi_recorder._capture.capture import Capture
from asgi_recorder._record.captured import Decoded, Headers, held_by, may_be_stream
from asgi_recorder._runtime.loops import SLICE_SECONDS
from asgi_recorder._store.hub import Follow
from asgi_recorder._wire.media import may_hold_large_media

Start = tuple[int | None, Headers]
"""What comes before a body: its status, which is `None` for a request, and its headers."""

_BATCH_BYTES = 128 * 1024
"""The bytes of one body that may wait before they are read."""


class Reading:
    """Whoever holds `lock` owns this, and may take chunks from the front of the lists that the carrier appends to."""

    def __init__(self, capture: Capture[Any], id: str, path: str, chunks: tuple[list[Any], list[Any]], allowance: int):
        self.lock = Lock()
        self.follows: tuple[Follow, ...] = ()
        self.readers: dict[bool, BodyReader] = {}
        """By whether it is the response's."""
        self.was_short = False
        """Whether a body was cut for lack of memory, often because the worker is behind with a slow `redact`."""
        self._capture, self._id, self._path, self._chunks, self._allowance = capture, id, path, chunks, allowance

    @property
    def held(self) -> int:
        return sum(map(held_by, self._chunks)) + sum(reader.size for reader in list(self.readers.values()))

    def read(self, start: Start, deadline: float = math.inf) -> BodyReader:
        status, headers = start
        is_response = status is not None
        reader = self.readers.get(is_response)
        reader = reader or BodyReader(dialect_for_path(self._path), self._capture.body_limit, headers, status)
        self.readers[is_response] = reader
        reader.read(self._chunks[is_response], deadline, self._emit if self.follows else None)
        return reader

    def finish(self, start: Start) -> Decoded:
        return self.read(start).finish(self._emit)

    def drain(self, start: Start, added: int) -> int:
        """Reads a body that has grown, if that frees memory, and reserves what is held. Returns the bytes to spare.

        `added` is all that the carrier has appended.
        """
        deadline = perf_counter() + SLICE_SECONDS
        self.follows = self.follows and tuple(follow for follow in self.follows if follow.is_wanted)
        batch = _BATCH_BYTES // 16 if b"content-encoding" in start[1] else _BATCH_BYTES
        if (self.readers or added > batch) and self._is_worth_reading(start, batch):
            self.read(start, deadline)

        held = self.held if self.readers else added
        spare = batch // 2 if self._capture.is_nearly_empty else min(8 * held, batch // 2)
        if self._reserve(held + spare):
            return spare
        reader = self.read(start, deadline)
        if not self._reserve(held := self.held):
            self.was_short = True
            reader.lower(max(self._allowance - (held - reader.size), 0))
            self._reserve(min(self.held, self._allowance))
        return 0

    def _is_worth_reading(self, start: Start, batch: int) -> bool:
        """A plain body within the limit can wait until somebody wants it."""
        status, headers = start
        chunks, reader = self._chunks[status is not None], self.readers.get(status is not None)
        if (unread := held_by(chunks)) <= batch:
            return bool(reader and reader.backlog)
        if reader or b"content-encoding" in headers or unread > self._capture.body_limit:
            return True
        return may_be_stream(self._path, status or 0, headers) or may_hold_large_media(chunks[1::2])

    def _reserve(self, size: int) -> bool:
        if not self._capture.reserve(self._id, size - self._allowance):
            return False
        self._allowance = size
        return True

    def _emit(self, delta: Delta) -> None:
        for follow in self.follows:
            follow.add(delta)
