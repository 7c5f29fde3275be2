"""An exchange as its carrier left it. It never changes, and holds no key from a header or the query."""

import marshal
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

from asgi_recorder._apis import dialect_for_path, framings_for
from asgi_recorder._record.record import HEAVY_BYTES
from asgi_recorder._wire.media import may_hold_large_media

OVERHEAD = 2048
"""What Python spends on an exchange's own objects and headers."""
CHUNK_OVERHEAD = 80
"""And on a chunk, its time, and their places in a list."""
_PACKED_OVERHEAD = 1000

Headers = dict[bytes, bytes]
Cause = tuple[str, str, str | None, str]
"""Of the inbound request during which a call was made: its id, method, URL, and the `run_id` that it gives."""
Chunks = Sequence[Any]
"""A body as it was sent: a reading of `perf_counter`, then the chunk that was sent at that time, and so on."""


class Decoded(NamedTuple):
    """A body that has been read: decompressed, folded or cut, and shortened."""

    data: bytes
    value: Any
    """Its JSON value before shortening."""
    is_cut: bool
    received: int
    secrets: Sequence[str]
    """The values of the credential fields that were removed from it."""
    streamed: bool
    closed: bool = False
    """Whether a stream's closing event came."""
    error: bytes | None = None
    first_token_at: float | None = None
    is_gradual: bool = False
    """Whether more text came after the chunk with the first token."""
    has_gap: bool = False
    """Whether part of a stream went unread."""


class Captured(NamedTuple):
    id: str
    path: str
    request_headers: Headers
    method: str
    root_path: str | None
    query: dict[str, str] | None
    fingerprints: bytes
    upstream: str | None
    started_at: float
    start_time: float
    """By `perf_counter`, as `end_time` is."""
    status: int
    response_headers: Headers
    request: Chunks | Decoded
    response: Chunks | Decoded
    """Both bodies are `Decoded`, or neither is."""
    end_time: float | None
    """`None` for an exchange in flight."""
    is_complete: bool
    """Whether the reply's last byte was sent."""
    exception: bytes | None = None
    annotations: bytes = b"{}"
    config: bytes | None = None
    is_cut: bool = False
    """Whether an annotation was cut, or something was sent that could not be seen, such as a file by its path."""
    cause: Cause | None = None
    size: int = 0

    @property
    def is_stream(self) -> bool:
        return may_be_stream(self.path, self.status, self.response_headers)

    @property
    def is_heavy(self) -> bool:
        return is_heavy(self.size, self.request_headers, self.response_headers)

    def shrinks_when_read(self) -> bool:
        bodies: tuple[Chunks, Chunks] = self.request, self.response
        return self.is_stream or any(may_hold_large_media(body[1::2]) for body in bodies)

    def packed(self) -> "Packed":
        return Packed(pack(self[:])[0], self.id)

    def unpack(self) -> "Captured":
        return self


class Packed:
    """A `Captured` that is not decoded, as one `bytes` object. It takes less memory, and less time to free."""

    __slots__ = ("_data", "id", "size")

    def __init__(self, data: bytes, id: str | None = None) -> None:
        self._data, self.size = data, _PACKED_OVERHEAD + len(data)
        self.id: str = id or marshal.loads(data)[0]

    def unpack(self) -> Captured:
        return Captured(*marshal.loads(self._data))._replace(size=self.size)


def pack(*exchanges: tuple[Any, ...]) -> list[bytes]:
    """Takes the fields of each `Captured` as a plain tuple. Those with defaults may be left out."""
    try:
        return list(map(marshal.dumps, exchanges, repeat(2)))  # later versions spend time looking for repeats
    except ValueError:  # it refuses a subclass of `str`, such as `http.HTTPMethod`
        plain = (["".join(field) if isinstance(field, str) else field for field in fields] for fields in exchanges)
        return list(map(marshal.dumps, plain, repeat(2)))


def held_by(chunks: Chunks) -> int:
    return sum(map(len, chunks[1::2])) + CHUNK_OVERHEAD * len(chunks) // 2


def may_be_stream(path: str, status: int, headers: Headers) -> bool:
    content_type = headers.get(b"content-type", b"").lower()
    framings = framings_for(dialect_for_path(path), status)
    return any(framing.recognizes(content_type, b"") is not False for framing in framings)


def is_heavy(size: int, request_headers: Headers, response_headers: Headers) -> bool:
    """Whether making a record of this many bytes might take more than a few milliseconds."""
    is_compressed = b"content-encoding" in request_headers or b"content-encoding" in response_headers
    return size > (HEAVY_BYTES // 32 if is_compressed else HEAVY_BYTES)
