"""The forms in which the memory store holds an exchange, and the sharing of the large bodies in them."""

from collections.abc import Sequence

from asgi_recorder._record.captured import Captured, Chunks, Packed
from asgi_recorder._record.pieces import SharedBody
from asgi_recorder._record.record import Stored
from asgi_recorder._store.pool import Pool, PooledBody

LEAST_SHARED_EXCHANGE = 32 * 1024
"""Smaller ones are held whole: the default store has room for all of those, and sharing would double their cost."""
_LEAST_SHARED_BODY = 2048


class SharedCapture:
    """An exchange that nobody has read, with its request, or a reply that is no stream, in the pool as it was sent."""

    __slots__ = ("_rest", "bodies", "id", "size")

    def __init__(self, captured: Captured, request: PooledBody | None, response: PooledBody | None) -> None:
        rest = captured._replace(
            request=() if request else captured.request, response=() if response else captured.response
        )
        self.id, self._rest, self.bodies = captured.id, rest.packed(), (request, response)
        self.size = self._rest.size + len(request or b"") + len(response or b"")

    def unpack(self) -> Captured:
        rest, (request, response) = self._rest.unpack(), self.bodies
        return rest._replace(
            request=_as_chunks(request) if request else rest.request,
            response=_as_chunks(response) if response else rest.response,
            size=self.size,
        )


Entry = Stored | Captured | Packed | SharedCapture
"""The `size` of each is that of the whole exchange."""

_MAY_SHARE = (Stored, SharedCapture)


def shared(entry: Stored | Captured | Packed, pool: Pool) -> Entry:
    """The entry with its large bodies in the pool's pieces."""
    if isinstance(entry, Stored):
        entry.share_bodies(*_share(pool, *entry.bodies))
        return entry
    captured = entry.unpack()
    # The times of a stream's chunks are needed, so it is shared once it has been folded.
    reply = b"" if captured.is_stream else _joined(captured.response)
    request, response = _share(pool, _joined(captured.request), reply)
    return SharedCapture(captured, request, response) if request or response else entry


def keep_unchanged_bodies(stored: Stored, unread: SharedCapture) -> None:
    """Gives a record the pooled bodies of the entry that it was made from, where reading changed no byte."""
    (request, response), (pooled_request, pooled_response) = stored.bodies, unread.bodies
    stored.share_bodies(
        pooled_request if pooled_request and request == bytes(pooled_request) else None,
        pooled_response if pooled_response and response == bytes(pooled_response) else None,
    )


def pooled_bodies(entry: Entry) -> Sequence[PooledBody]:
    if not isinstance(entry, _MAY_SHARE):
        return ()
    return [body for body in entry.bodies if isinstance(body, PooledBody)]


def _share(
    pool: Pool, request: bytes | SharedBody, response: bytes | SharedBody | None
) -> tuple[PooledBody | None, PooledBody | None]:
    pooled_request = _pooled(pool, request, None)
    return pooled_request, _pooled(pool, response, pooled_request)


def _pooled(pool: Pool, body: bytes | SharedBody | None, reply_to: PooledBody | None) -> PooledBody | None:
    """`None` for one that is too small to share."""
    if isinstance(body, PooledBody):
        return body
    return pool.share(body, reply_to) if isinstance(body, bytes) and len(body) >= _LEAST_SHARED_BODY else None


def _as_chunks(body: PooledBody) -> Chunks:
    """With no times, which only a stream needs."""
    return [item for part in body.leaves()[1] for item in (0.0, part)]


def _joined(chunks: Chunks) -> bytes:
    return b"".join(chunks[1::2])
