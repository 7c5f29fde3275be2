"""An exchange as its carrier writes it. It holds no key from a header or the query, so it may wait to be read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter, time
from typing import Any, NamedTuple

from asgi_recorder._record.record import Stored
from asgi_recorder._record.socket_call import SocketCall
from asgi_recorder._wire.stubs import Cut

OVERHEAD = 2048
"""What Python spends on an exchange's own objects and headers."""
CHUNK_OVERHEAD = 80
"""And on a chunk, its time, and their places in a list."""

Headers = dict[bytes, bytes]
Chunks = list[Any]
"""The part of a body that is not yet read: a value of `perf_counter`, the chunk that was sent then, and so on."""


class Cause(NamedTuple):
    """The inbound request during which a call was made."""

    id: str
    method: str
    url: str | None
    run_id: str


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
    has_event_id: bool = False
    """Whether the server gave a place from which the stream can be resumed."""
    media: Sequence[Cut] = ()
    """With `keep_media`, one for each stub in `data`."""


NO_BODY = Decoded(b"", None, False, 0, (), False)


@dataclass(slots=True, eq=False)
class Captured:
    id: str
    instance: str
    method: str
    path: str
    root_path: str | None
    request_headers: Headers
    fingerprints: bytes
    size: int
    """The bytes that have come, whether or not they are still held."""
    query: dict[str, str] | None = None
    started_at: float = field(default_factory=time)
    start_time: float = field(default_factory=perf_counter)
    status: int = 0
    """0 until the reply begins. It is set after `response_headers`, so a reader takes it before them."""
    response_headers: Headers = field(default_factory=dict)
    request: Chunks = field(default_factory=list)
    response: Chunks = field(default_factory=list)
    upstream: str | None = None
    is_outbound: bool = False
    """A proxy's exchanges have an `upstream`, and are inbound."""
    cause: Cause | None = None
    command_id: str | None = None
    socket: SocketCall | None = None
    is_cut: bool = False
    """Whether an annotation was cut, or something was sent that could not be seen, such as a file by its path."""

    # Set when it ends.
    end_time: float | None = None
    """By `perf_counter`, as `start_time` is."""
    is_complete: bool = False
    """Whether the reply's last byte was sent."""
    exception: bytes | None = None
    annotations: bytes = b"{}"
    config: bytes | None = None
    held: int = 0
    """The memory that it takes while it waits."""

    # Where its record goes.
    is_sampled: bool = True
    """As far as can be told when it begins."""
    served: "Served | None" = None
    """Of its cause, or its own if it is one."""
    is_request: bool = False
    """Whether it only stands for the end of a cause that is not an exchange."""
    is_unread: bool = False
    """Whether it only stands for a call that no dialect reads, which is counted."""
    is_needed: bool = False
    """Whether more than the store depends on its record, so that it cannot wait unread."""
    is_deleted: bool = False
    needs_known_api: bool = False
    """Whether it is left out unless its bodies have the shape of a model's API."""
    is_left_out: bool | None = None
    """Whether it was, once its record has been made."""
    collectors: Sequence[Callable[[Stored], None]] = ()
    """Of the `capture()` blocks that were open when it began."""
    contexts: Sequence[Any] = ()
    """What each output took from the request's context."""
    gateway: dict[Any, Any] | None = None
    """A recorded request and the calls that it makes share this. Each `Ledger` notes their records in it."""

    def note_socket(self, call: SocketCall | None) -> None:
        self.socket = call
        if call and call.waited:
            self.started_at, self.start_time = self.started_at - call.waited, self.start_time - call.waited

    def without_bodies(self) -> "Captured":
        """A copy that says only what was asked, and how the reply went."""
        asked = self.id, self.instance, self.method, self.path, self.root_path, self.request_headers, self.fingerprints
        copy = Captured(*asked, 0, None, self.started_at, self.start_time, self.status, self.response_headers)
        copy.end_time, copy.is_complete, copy.exception = self.end_time, self.is_complete, self.exception
        return copy

    def work(self, size: int) -> int:
        """What so many of its bytes may grow to when they are read."""
        is_compressed = b"content-encoding" in self.request_headers or b"content-encoding" in self.response_headers
        return OVERHEAD + (32 * size if is_compressed else size)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Served:
    """What one recorder knows of an inbound request that has made calls. The request and its calls share it."""

    request: Captured | None
    """As it was when its last call began, and then when it ended. `None` if it is an exchange itself."""
    is_excluded: bool
    last_call: dict[str, Any] | None = None
    """The `run_id`, `run_index` and `cause` of the last of its calls that was kept."""
    record: Stored | None = None
    """Once it has ended, as `redact` left it."""
    candidate: Captured | None = None
    """The request as an exchange, if only its bodies can tell. `request` counts once this has been left out."""

    # For sampling.
    has_failure: bool = False
    has_lost_calls: bool = False
    is_settled: bool = False
    """Whether the pipeline has come to its end, and so has had every call that ended before."""
