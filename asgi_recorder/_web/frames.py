"""A record as the data of one event: made once for all subscribers, and short enough for Docker's reader."""

from collections.abc import Hashable

from asgi_recorder._common import sse
from asgi_recorder._reader.answers import group_head
from asgi_recorder._record.record import Stored
from asgi_recorder._wire.shorten import fair_share, shorten

MAX_LINE_BYTES = 60_000
"""`docker model requests --follow` quits in silence at a line of 64 KiB."""

_MAX_DATA_BYTES = MAX_LINE_BYTES - len(b"data: \n")
_CACHE_BYTES = 4 * 2**20


def event_data(stored: Stored, view: str) -> bytes:
    """`view` is "summary", "full" or "abridged"."""
    head = b"[" + group_head(stored.model, stored.config)

    def wrap(record: bytes) -> bytes:
        return sse.escape(b'%s%s],"count":1}]' % (head, record))

    if view != "abridged":
        return wrap(stored.to_summary() if view == "summary" else stored.to_json())
    bodies = [stored.request, stored.response, stored.error, stored.annotations]
    sizes = [len(body or b"") for body in bodies]
    if sum(sizes) <= _MAX_DATA_BYTES and len(data := wrap(stored.to_json())) <= _MAX_DATA_BYTES:
        return data

    fields = stored.fields() | {"abridged": True}
    budget = min(sum(sizes), _MAX_DATA_BYTES)
    while budget > 0:
        # How much escaping adds is known only afterwards.
        share = fair_share(sizes, budget)
        bodies = [body and shorten(body, share) for body in bodies]
        request, response, error, annotations = bodies
        data = wrap(Stored(fields, request or b"", response, error, annotations or b"{}").to_json())
        if len(data) <= _MAX_DATA_BYTES:
            return data
        budget = budget * _MAX_DATA_BYTES // len(data) - 1024
    raise ValueError("a record's own fields are longer than a line")


class FrameCache:
    """It starts again when it is full, so it needs no lock. Subscribers ask for a record at about the same time."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = min(_CACHE_BYTES, max_bytes)
        self._frames: dict[Hashable, bytes] = {}
        self._size = 0

    def get(self, key: Hashable) -> bytes | None:
        return self._frames.get(key)

    def data(self, key: Hashable, stored: Stored, view: str) -> bytes:
        """`event_data` of a record that is the same whenever the key is."""
        if (data := self.get(key)) is None:
            data = event_data(stored, view)
            if self._size + len(data) > self._max_bytes:
                self.clear()
            self._frames[key] = data
            self._size += len(data)
        return data

    def clear(self) -> None:
        self._frames, self._size = {}, 0
