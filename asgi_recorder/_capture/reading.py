"""The reading of an exchange's bodies. It begins before the end only to save memory, or because somebody looks."""

import math
from functools import partial
from threading import Lock
from time import perf_counter

from asgi_recorder._apis import dialect_for_path, dialect_of_call, framings_for
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.folding.fold import Delta
from asgi_recorder._build.body_reader import BodyReader
from asgi_recorder._capture.budget import Budget
from asgi_recorder._record.captured import CHUNK_OVERHEAD, Captured, Chunks, Decoded, Headers
from asgi_recorder._runtime.loops import SLICE_SECONDS
from asgi_recorder._store.hub import Follow
from asgi_recorder._wire.media import may_hold_large_media
from asgi_recorder._wire.stubs import Missing

_BATCH_BYTES = 128 * 1024
"""The bytes of one body that may wait before they are read."""


class Reading:
    """Whoever holds `lock` owns this, and may take chunks from the front of the lists that the carrier appends to."""

    def __init__(self, captured: Captured, limit: int, media_limit: int, allowance: int = 0) -> None:
        self.captured, self._limit, self._media_limit, self._allowance = captured, limit, media_limit, allowance
        self.lock = Lock()
        self.follows: tuple[Follow, ...] = ()
        self._readers: dict[bool, BodyReader] = {}
        """By whether it is the response's."""
        self._dialect: Dialect | None = None

    @property
    def held(self) -> int:
        if not self._readers:
            return self.captured.size
        unread = _held_by(self.captured.request) + _held_by(self.captured.response)
        return unread + sum(reader.size for reader in list(self._readers.values()))

    def read(self, is_response: bool, deadline: float = math.inf) -> BodyReader:
        chunks, headers = self._body(is_response)
        if (reader := self._readers.get(is_response)) is None:
            dialect, status = self._get_dialect(), self.captured.status if is_response else None
            reader = self._readers[is_response] = BodyReader(dialect, self._limit, headers, status, self._media_limit)
        reader.read(chunks, deadline, self._emit if self.follows else None)
        return reader

    def finish(self) -> tuple[Decoded, Decoded]:
        """The request and the response of an exchange that has ended."""
        with self.lock:
            return self.read(False).finish(), self.read(True).finish(self._emit if self.follows else None)

    def drain(self, is_response: bool, budget: Budget) -> int:
        """Reads a body that has grown, if that frees memory, and reserves what is held. Returns the bytes to spare."""
        deadline = perf_counter() + SLICE_SECONDS
        self.follows = self.follows and tuple(follow for follow in self.follows if follow.is_wanted)
        batch = _BATCH_BYTES // 16 if b"content-encoding" in self._body(is_response)[1] else _BATCH_BYTES
        if (self._readers or self.captured.size > batch) and self._is_worth_reading(is_response, batch):
            self.read(is_response, deadline)

        self._drop_media_if_short(budget)
        held = self.held
        spare = batch // 2 if budget.reserved < budget.max_bytes // 16 else min(8 * held, batch // 2)
        if self._reserve(held + spare, budget):
            return spare
        reader = self.read(is_response, deadline)
        self._drop_media_if_short(budget)
        budget.make_room((held := self.held) - self._allowance)
        if not self._reserve(held, budget):
            reader.lower(max(self._allowance - (held - reader.size), 0))
            self._reserve(min(self.held, self._allowance), budget)
        return 0

    def _drop_media_if_short(self, budget: Budget) -> None:
        """Its own media goes before that of any other exchange."""
        if self._media_limit and any(reader.media.size for reader in self._readers.values()):
            budget.note_media(self.captured.id, partial(self._give_way, budget))
            if budget.used() + self.held - self._allowance > budget.max_bytes:
                self._drop_media()

    def _give_way(self, budget: Budget) -> None:
        """Another exchange calls this, from any thread."""
        if self.lock.acquire(False):
            try:
                freed = self._drop_media()
                self._reserve(max(self._allowance - freed, 0), budget)
            finally:
                self.lock.release()

    def _drop_media(self) -> int:
        """Returns the bytes that it freed."""
        sizes = {reader.media: size for reader in self._readers.values() if (size := reader.media.size)}
        for keeper in sizes:
            keeper.drop(Missing.NO_MEMORY)
        return sum(sizes.values())

    def _get_dialect(self) -> Dialect:
        """It is first asked before any of the request has been read."""
        if self._dialect is None:
            by_path = dialect_for_path(self.captured.path)
            by_start = None if by_path.paths else dialect_of_call(b"".join(self.captured.request[1::2]))
            self._dialect = by_start or by_path
        return self._dialect

    def _body(self, is_response: bool) -> tuple[Chunks, Headers]:
        one = self.captured
        return (one.response, one.response_headers) if is_response else (one.request, one.request_headers)

    def _is_worth_reading(self, is_response: bool, batch: int) -> bool:
        """A plain body within the limit can wait until somebody wants it."""
        (chunks, headers), reader = self._body(is_response), self._readers.get(is_response)
        if (unread := _held_by(chunks)) <= batch:
            return bool(reader and reader.backlog)
        if reader or b"content-encoding" in headers or unread > self._limit:
            return True
        framings = framings_for(self._get_dialect(), self.captured.status if is_response else 0)
        content_type = headers.get(b"content-type", b"").lower()
        may_be_stream = any(framing.recognizes(content_type, b"") is not False for framing in framings)
        return may_be_stream or may_hold_large_media(chunks[1::2])

    def _reserve(self, size: int, budget: Budget) -> bool:
        if is_reserved := budget.reserve(self.captured.id, size - self._allowance):
            self._allowance = size
        return is_reserved

    def _emit(self, delta: Delta) -> None:
        for follow in self.follows:
            follow.add(delta)


def _held_by(chunks: Chunks) -> int:
    return sum(map(len, chunks[1::2])) + CHUNK_OVERHEAD * len(chunks) // 2
