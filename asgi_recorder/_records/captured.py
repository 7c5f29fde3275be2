"""An exchange as its carrier left it. It never changes, and holds no credential."""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from asgi_recorder._dialects import dialect_for_path
from asgi_recorder._records.record import HEAVY_BYTES
from asgi_recorder._wire.media import may_hold_large_media

OVERHEAD = 2048
"""What Python spends on an exchange's own objects and headers."""
CHUNK_OVERHEAD = 80
"""And on a `bytes` object, its time, and their places in two lists."""

Headers = dict[bytes, bytes]


class Decoded(NamedTuple):
    """A body that has been read: decompressed, folded or cut, and shortened."""

    data: bytes
    value: Any
    """Its JSON value before shortening."""
    is_cut: bool
    received: int
    streamed: bool
    closed: bool = False
    """Whether a stream's closing event came."""
    error: bytes | None = None
    first_token_at: float | None = None


class Captured(NamedTuple):
    id: str
    started_at: float
    method: str
    path: str
    query: dict[str, str] | None
    upstream: str | None
    request_headers: Headers
    status: int
    response_headers: Headers
    request: tuple[bytes, ...] | Decoded
    response: tuple[bytes, ...] | bytes | Decoded
    """Both bodies are chunks as they were sent, or both are `Decoded`. `bytes` is the work of `pack`."""
    times: tuple[float, ...]
    """When each chunk of the response was sent. These and the next two are readings of `perf_counter`."""
    start_time: float
    end_time: float | None
    """`None` for an exchange in flight."""
    is_complete: bool
    """Whether the reply's last byte was sent."""
    exception: bytes | None
    annotations: bytes
    config: bytes | None
    is_cut: bool
    """Whether an annotation was cut, or something was sent that could not be seen, such as a file by its path."""
    size: int

    @property
    def is_stream(self) -> bool:
        return may_be_stream(self.path, self.status, self.response_headers)

    @property
    def is_heavy(self) -> bool:
        return is_heavy(self.size, self.request_headers, self.response_headers)

    def shrinks_when_read(self) -> bool:
        return self.is_stream or any(map(may_hold_large_media, self.chunks()[:2]))

    def pack(self) -> "Captured":
        """The same, with a stream's chunks and times in one object, which takes a quarter less memory."""
        data = marshal.dumps((self.response, self.times), 2)  # later versions spend time looking for repeats
        return self._replace(response=data, times=(), size=self.size - held_by(self.response) + len(data))

    def chunks(self) -> tuple[list[Any], list[Any], list[float]]:
        """New lists of the request's chunks, the response's, and their times."""
        response, times = marshal.loads(self.response) if type(self.response) is bytes else (self.response, self.times)
        return list(self.request), list(response), list(times)


def held_by(chunks: Sequence[Any]) -> int:
    return sum(map(len, chunks)) + CHUNK_OVERHEAD * len(chunks)


def may_be_stream(path: str, status: int, headers: Headers) -> bool:
    content_type = headers.get(b"content-type", b"").lower()
    framings = dialect_for_path(path).framings if 0 < status < 400 else ()
    return any(framing.recognizes(content_type, b"") is not False for framing in framings)


def is_heavy(size: int, request_headers: Headers, response_headers: Headers) -> bool:
    """Whether making a record of this many bytes might take more than a few milliseconds."""
    is_compressed = b"content-encoding" in request_headers or b"content-encoding" in response_headers
    return size > (HEAVY_BYTES // 32 if is_compressed else HEAVY_BYTES)
