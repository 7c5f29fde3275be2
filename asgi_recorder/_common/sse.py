"""Server-sent events as the WHATWG standard defines them: bytes in, events out, and back.

Everything stays bytes. A character that straddles two chunks then needs no care, and only CR, LF and CRLF end a
line. Time is linear however the input is cut: a chunk is searched once, and held bytes are never searched again.
"""

from collections.abc import Iterator
from typing import NamedTuple

MAX_EVENT_BYTES = 16 * 2**20

_BOM = b"\xef\xbb\xbf"
_FIRST_LINES = (b"data:", b"event:", b"id:", b"retry:", b":")


class Event(NamedTuple):
    name: str
    """Empty for an unnamed event."""
    data: bytes
    id: str | None
    """The last event id in force, which an earlier event may have set."""


class Lines:
    """Turns chunks into runs of whole lines that end in LF. A line that outgrows `max_bytes` is left out."""

    __slots__ = ("_after_cr", "_first", "held", "max_bytes", "skipping")

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held = bytearray()
        self.skipping = False
        """Whether the input is inside a line that is being left out."""
        self._after_cr = False
        self._first = True

    def feed(self, chunk: bytes) -> bytes:
        if not chunk:
            return b""
        if self._after_cr:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        if 13 in chunk:
            self._after_cr = chunk[-1] == 13
            # A search for one byte is several times as fast, and serves where every line ends in CRLF.
            bare = chunk.replace(b"\r", b"")
            is_crlf = bare.replace(b"\n", b"\r\n") == chunk
            chunk = bare if is_crlf else chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self.skipping:
            _, ended, chunk = chunk.partition(b"\n")
            self.skipping = not ended
        end = chunk.rfind(b"\n") + 1
        lines = chunk[:end]
        if end and self.held:
            lines = b"".join((self.held, lines))
            self.held.clear()
        if end and self._first:
            self._first = False
            lines = lines.removeprefix(_BOM)
        if len(self.held) + len(chunk) - end > self.max_bytes:
            self.held.clear()
            self.skipping = True
            self._first = False
        elif end < len(chunk):
            self.held += chunk[end:]
        return lines


class Decoder:
    """An incremental event-stream parser."""

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self.last_id: str | None = None
        """What a reconnection sends as `Last-Event-ID`. An event that was cut off does not change it."""
        self._lines = Lines(max_event_bytes)
        self._id: str | None = None
        self._name = ""
        self._data = bytearray()
        self._is_too_large = False

    @property
    def size(self) -> int:
        """Bytes held of the unfinished event."""
        return len(self._lines.held) + len(self._data) + len(self._name)

    def feed(self, chunk: bytes) -> Iterator[Event | None]:
        """`None` stands for an event over `max_event_bytes`, as soon as it has outgrown that. It is skipped."""
        for line in self._lines.feed(chunk).split(b"\n")[:-1]:
            field, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if not line:
                self.last_id = self._id
                if self._data:
                    yield Event(self._name, bytes(self._data[:-1]), self._id)
                self._name, self._data, self._is_too_large = "", bytearray(), False
            elif max(len(line), len(self._data) + len(value) if field == b"data" else 0) > self._lines.max_bytes:
                yield from self._skip()
            elif field == b"data" and not self._is_too_large:
                self._data += value + b"\n"
            elif field == b"event":
                self._name = value.decode("utf-8", "replace")
            elif field == b"id" and 0 not in value:
                self._id = value.decode("utf-8", "replace") or None
        if self._lines.skipping:
            yield from self._skip()

    def _skip(self) -> Iterator[None]:
        if not self._is_too_large:
            self._data, self._is_too_large = bytearray(), True
            yield None


def encode(name: str, data: bytes, id: str | None = None) -> bytes:
    """One event. `data` is JSON on one line; `name` and `id` hold no line ends."""
    if id is None:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), escape(data))
    return b"event: %b\nid: %b\ndata: %b\n\n" % (name.encode(), id.encode(), escape(data))


def escape(data: bytes) -> bytes:
    """Escapes U+0085, U+2028 and U+2029 in JSON, since clients that use `str.splitlines` end a line there."""
    if data.isascii():
        return data
    data = data.replace(b"\xc2\x85", b"\\u0085")
    return data.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")


def looks_like_stream(head: bytes) -> bool | None:
    """Whether a body that begins with `head` is an event stream. `None` means that more bytes are needed."""
    if _BOM.startswith(head):
        return None
    head = head.removeprefix(_BOM).lstrip(b"\r\n")
    if head.startswith(_FIRST_LINES):
        return True
    return None if any(start.startswith(head) for start in _FIRST_LINES) else False
