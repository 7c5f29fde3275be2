"""Records as a playback file, which holds a shared history once."""

from collections.abc import Callable

from asgi_recorder._exports.printable import printable_json
from asgi_recorder._record.record import Stored
from asgi_recorder._recordings.file import Encoder
from asgi_recorder._recordings.records import RecordReader


def writer() -> Callable[[Stored], bytes | None]:
    """Give it the records oldest first. One in flight has no entry."""
    reader, encoder = RecordReader(), Encoder()
    return lambda stored: printable_json(encoder.entry(call)) if (call := reader.call_of(stored)) else None


def entry(stored: Stored, request: Stored | None, base_url: str) -> bytes:
    return writer()(stored) or b""
