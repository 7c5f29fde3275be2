"""Turns a body's raw bytes into what its record keeps, a bounded step at a time."""

import codecs
import json
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from asgi_recorder import _json, _sse
from asgi_recorder._bodies.clip import Clip
from asgi_recorder._bodies.decompress import PIECE_BYTES, Decompressor, Undecodable
from asgi_recorder._bodies.media import MediaCutter, cut_media
from asgi_recorder._bodies.shorten import shorten
from asgi_recorder._dialects import Delta, Folder

_SNIFF_BYTES = 1024
_LEAST_FOLD_BYTES = 1024
_LEAST_CEILING = 256 * 1024
# A compressed body is given up when it has grown this many times over, and past twice the limit.
_MAX_EXPANSION = 50
_MAX_STREAM_EXPANSION = 1000


class Reader:
    """Decompresses, then folds a stream or cuts the media out of anything else, within a limit."""

    def __init__(self, api: str, limit: int, encoding: str, streamed: bool | None) -> None:
        self.streamed = streamed
        self.folder: Folder | None = None
        self.on_delta: Callable[[Delta], None] | None = None
        self.backlog: list[bytes] = []
        self._backlog_size = 0
        self._pieces: Iterator[bytes] | None = None  # of the first item in the backlog
        self._api = api
        self._limit = self._fold_limit = limit
        self._encoding = encoding
        self._decompressor: Decompressor | None = None
        self.received = 0
        self._start = b""
        self._transcoder: codecs.IncrementalDecoder | None = None
        self._cutter = MediaCutter()
        # More than the limit is held, so that a body a little too long can be shortened with its shape intact.
        self._clip = Clip(max(2 * limit, _LEAST_CEILING))
        self._started = False
        self._stopped = self._has_hole = False
        self._undecodable = ""

    @property
    def size(self) -> int:
        size = 1024 + self._backlog_size + self._clip.size
        return size + (self.folder.size if self.folder else 0) + (self._decompressor.size if self._decompressor else 0)

    def add(self, data: bytes) -> None:
        self.received += len(data)
        if not self._stopped:
            self.backlog.append(data)
            self._backlog_size += len(data)

    def work(self, deadline: float) -> None:
        try:
            while self.backlog:
                self._pieces = self._pieces or self._split(self.backlog[0])
                for piece in self._pieces:
                    self._take(piece)
                    if self._expands_too_far():
                        return self._stop()
                    is_large = self._decompressor or self._backlog_size > PIECE_BYTES
                    if is_large and perf_counter() > deadline:
                        return None
                self._pieces = None
                self._backlog_size -= len(self.backlog.pop(0))
        except Undecodable as error:
            self._undecodable = str(error)
            self._stop()

    def lower(self, size: int) -> None:
        """Memory is short: hold about `size` bytes from now on."""
        if self._encoding and (self.backlog or (self._decompressor and self._decompressor.size > size)):
            self._stop()
        elif self.backlog:
            self._skip_backlog()
        # Any lower limit also caps the folder's unfinished event, which may otherwise be far larger.
        self._fold_limit = min(self._fold_limit, self._limit - 1, max(size, _LEAST_FOLD_BYTES))
        if self.folder:
            self.folder.limit = self._fold_limit
        self._clip.lower(size)

    def finish(self) -> None:
        if self._decompressor and not self._decompressor.finished:
            self._has_hole = True
        self._take(b"", last=True)
        if self.folder:
            self.folder.finish()

    def content(self) -> tuple[bytes, Any, bool]:
        """The body so far within the limit, its JSON value before shortening, and whether anything was lost."""
        if self.folder:
            value = self.folder.reply()
            data = b"" if value is None else value.encode(errors="replace") if isinstance(value, str) else None
            data = cut_media(_json.dumps(value) if data is None else data)
            lost = self.folder.truncated
        else:
            data = self._clip.content() + self._start + self._cutter.peek()
            value = _json.loads_object(data)
            lost = self._clip.skipped > 0
        if self._undecodable and not self._started:
            data = f"[undecodable: {self.received} bytes of {self._encoding}; {self._undecodable}]".encode()
        return shorten(data, self._limit), value, lost or self._has_hole or len(data) > self._limit

    def _split(self, data: bytes) -> Iterator[bytes]:
        if self._encoding and not self._decompressor:
            self._decompressor = Decompressor(self._encoding)
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            yield from self._decompressor.read(piece) if self._decompressor else (piece,)

    def _take(self, data: bytes, last: bool = False) -> None:
        if not self._started:
            data, self._start = self._start + data, b""
            if not self._begin(data, last):
                self._start = data
                return
        if self.folder:
            self.folder.on_delta = self.on_delta
            self.folder.feed(data)
            self.folder.on_delta = None
        else:
            data = self._transcoder.decode(data, last).encode() if self._transcoder else data
            self._clip.add(self._cutter.feed(data, last))

    def _begin(self, start: bytes, last: bool) -> bool:
        """Decides how to read the body, if its first bytes are enough for that."""
        if self.streamed is None:
            self.streamed = _sse.looks_like_stream(start)
            if self.streamed is None and (last or len(start) > _SNIFF_BYTES):
                self.streamed = False
        if self.streamed is None or not start or (len(start) < 4 and not last and not self.streamed):
            return False
        if self.streamed:
            self.folder = Folder(self._api, self._fold_limit)
        elif (encoding := json.detect_encoding(start)).startswith(("utf-16", "utf-32")):
            # Python's parser, and so most hosts, take JSON in these too.
            is_json = start[:64].decode(encoding, "ignore").lstrip().startswith(("{", "["))
            self._transcoder = codecs.getincrementaldecoder(encoding)("replace") if is_json else None
        self._started = True
        return True

    def _expands_too_far(self) -> bool:
        if not self._decompressor:
            return False
        ratio = _MAX_STREAM_EXPANSION if self.folder and not self.folder.truncated else _MAX_EXPANSION
        return self._decompressor.produced > max(2 * self._limit, _LEAST_CEILING, ratio * self.received)

    def _skip_backlog(self) -> None:
        """Its end is still taken, for the model, usage and closing event that stand there."""
        end, skipped = self.backlog[-1][-_SNIFF_BYTES:], self._backlog_size
        self.backlog, self._backlog_size, self._pieces, self._has_hole = [], 0, None, True
        if self.folder:
            self.folder.limit = self._fold_limit = 0  # text after a hole would be untrue
            self.folder.feed(b"\n\n" + end.partition(b"\n")[2])
        else:
            self._clip.add(self._cutter.feed(b"", last=True))
            self._clip.skip(max(1, skipped - len(end)))
            self._clip.add(end)

    def _stop(self) -> None:
        """A compressed body cannot be taken up again after a hole."""
        if self._started and not self.folder:
            self._clip.add(self._cutter.feed(b"", last=True))
            self._clip.skip(max(1, self._backlog_size))
        self.backlog, self._backlog_size, self._pieces, self._decompressor = [], 0, None, None
        self._stopped = self._has_hole = True
