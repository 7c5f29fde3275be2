"""Turns a body's raw bytes into what its record keeps, a bounded step at a time."""

import codecs
import json
import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from asgi_recorder._apis import framings_for, new_folder
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.folding.fold import Delta
from asgi_recorder._apis.folding.stream import StreamFolder
from asgi_recorder._build.credentials import fields
from asgi_recorder._build.headers import header_text
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Decoded, Headers
from asgi_recorder._wire.binary import AsJson, as_json
from asgi_recorder._wire.clip import Clip
from asgi_recorder._wire.decompress import PIECE_BYTES, Decompressor, Undecodable
from asgi_recorder._wire.keeper import NO_KEEPER, MediaKeeper
from asgi_recorder._wire.media import cut_media
from asgi_recorder._wire.shorten import shorten
from asgi_recorder._wire.stubs import Missing

OnDelta = Callable[[Delta], None] | None

_SNIFF_BYTES = 1024
_LEAST_FOLD_BYTES = 1024
_LEAST_CEILING = 256 * 1024
# A compressed body is given up when it has grown this many times over, and past twice the limit.
_MAX_EXPANSION = 50
_MAX_STREAM_EXPANSION = 1000


class BodyReader:
    """Decompresses, then folds a stream or cuts the media out of anything else, within a limit."""

    def __init__(
        self, dialect: Dialect, limit: int, headers: Headers, status: int | None = None, media_limit: int = 0
    ) -> None:
        """A request has no `status`."""
        self.media = MediaKeeper(media_limit) if media_limit else NO_KEEPER
        self.backlog: list[bytes] = []
        """What was taken from the chunks and is not yet read, for lack of time."""
        self._backlog_size = self._received = 0
        self._pieces: Iterator[bytes] | None = None  # of the first item in the backlog
        self._dialect = dialect
        self._reply_of = None if status is None else dialect
        self._limit = self._fold_limit = limit
        self._content_type = headers.get(b"content-type", b"").lower()
        self._binary_type = headers.get(b"content-type", b"") if dialect.binary_key and (status or 0) < 400 else None
        self._binary: AsJson | None = None
        self._framings = framings_for(dialect, status or 0)
        self._encoding = header_text(headers[b"content-encoding"]) if b"content-encoding" in headers else ""
        self._decompressor: Decompressor | None = None
        self._folder: StreamFolder | None = None
        self._on_delta: OnDelta = None
        self._start = b""
        self._transcoder: codecs.IncrementalDecoder | None = None
        self._cutter = self.media.cutter()
        # More than the limit is held, so that a body a little too long can be shortened with its shape intact.
        self._clip = Clip(max(2 * limit, _LEAST_CEILING))
        self._started = self._stopped = self._has_hole = False
        self._undecodable = ""
        self._read_until = 0.0
        self._first_token_at: float | None = None
        self._first_fragments = 0

    @property
    def size(self) -> int:
        size = 1024 + self._backlog_size + self._clip.size + (self._folder.size if self._folder else 0)
        return size + self.media.size + (self._decompressor.size if self._decompressor else 0)

    def read(self, chunks: list[Any], deadline: float = math.inf, on_delta: OnDelta = None) -> None:
        """Takes the `Chunks` out of the list. Another thread may be adding to it."""
        self._on_delta = on_delta
        self._read_backlog(deadline)
        left = len(chunks) // 2 * 2  # a time may be there before its chunk
        while left:
            # One at a time, to tell which held the first token, while there is time for that.
            is_timing = self._first_token_at is None and (self._folder or not self._started)
            count = 2 if is_timing and perf_counter() < deadline else left
            self._read_until, data, left = chunks[count - 2], b"".join(chunks[1:count:2]), left - count
            del chunks[:count]
            self._received += len(data)
            if data and not self._stopped:
                self.backlog.append(data)
                self._backlog_size += len(data)
                self._read_backlog(deadline)
        self._on_delta = None

    def lower(self, size: int) -> None:
        """Memory is short: hold about `size` bytes from now on."""
        self.media.drop(Missing.NO_MEMORY)
        if self._encoding and (self.backlog or (self._decompressor and self._decompressor.size > size)):
            self._stop()
        elif self.backlog:
            self._skip_backlog()
        # Any lower limit also caps the folder's unfinished event, which may otherwise be far larger.
        self._fold_limit = min(self._fold_limit, self._limit - 1, max(size, _LEAST_FOLD_BYTES))
        if self._folder:
            self._folder.set_limit(self._fold_limit)
        self._clip.lower(size)

    def finish(self, on_delta: OnDelta = None) -> Decoded:
        """Ends a body that has been read."""
        if self._decompressor and not self._decompressor.finished:
            self._has_hole = True
        self._on_delta = on_delta
        self._take(b"", last=True)
        self._on_delta = None
        if self._clip.skipped and self._limit > _LEAST_CEILING:
            # Its shape is lost in any case, and parsing twice the limit would hold the GIL for too long.
            self._clip.lower(self._limit - _SNIFF_BYTES)
        body = self.decoded(self.media.cut)
        media = self.media.finish(body.data, is_whole_stream=body.streamed and not body.is_cut)
        return body._replace(media=media) if media else body

    def decoded(self, cut: Callable[[bytes], bytes] = cut_media) -> Decoded:
        """The body so far, within the limit."""
        if folder := self._folder:
            value = folder.reply()
            if isinstance(value, dict):
                secrets = fields.remove(value, self._reply_of)
                data = jsonlib.dumps(value)
            else:
                data, secrets = fields.remove_from_text((value or "").encode(errors="replace"))
            data, is_cut = cut(data), folder.truncated
        else:
            data = self._clip.content() + self._start + self._cutter.peek()
            data += self._binary.ending() if self._binary else b""
            data, value, secrets = fields.parse_and_remove(data, self._reply_of)
            is_cut = self._clip.skipped > 0
        if self._undecodable and not self._started:
            data = f"[undecodable: {self._received} bytes of {self._encoding}; {self._undecodable}]".encode()
        is_cut = is_cut or self._has_hole or len(data) > self._limit
        body = shorten(data, self._limit), value, is_cut, self._received, secrets
        if not folder:
            return Decoded(*body, not self._started and any(self._verdicts(b"")), has_gap=self._stopped)
        signals = folder.signals
        timing = self._first_token_at, signals.fragments > max(1, self._first_fragments)
        has_gap = signals.has_gap or self._stopped
        return Decoded(*body, True, signals.closed, signals.error, *timing, has_gap, signals.has_event_id)

    def _read_backlog(self, deadline: float) -> None:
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
        if self._folder:
            signals = self._folder.signals
            signals.on_delta = self._on_delta
            self._folder.feed(data)
            if last:
                self._folder.finish()
            signals.on_delta = None
            if signals.has_token and self._first_token_at is None:
                self._first_token_at, self._first_fragments = self._read_until, signals.fragments
        else:
            data = self._transcoder.decode(data, last).encode() if self._transcoder else data
            if binary := self._binary:
                data = binary.feed(data) + (binary.close() + binary.ending() if last else b"")
                if last:
                    self._binary, self._has_hole = None, self._has_hole or not binary.is_whole
            self._clip.add(self._cutter.feed(data, last))

    def _begin(self, start: bytes, last: bool) -> bool:
        """Decides how to read the body, if its first bytes are enough for that."""
        verdicts = self._verdicts(start)
        is_undecided = len(start) < 4 or (None in verdicts and len(start) <= _SNIFF_BYTES)
        if not start or (is_undecided and not last and True not in verdicts):
            return False
        if True in verdicts:
            self._folder = new_folder(self._dialect, self._framings[verdicts.index(True)], self._fold_limit)
            if self.media.limit:
                self._folder.keep_media(self.media)
        elif self._binary_type is not None:
            self._binary = as_json(self._binary_type, start, self._dialect.binary_key, self.media)
        elif (encoding := json.detect_encoding(start)).startswith(("utf-16", "utf-32")):
            # Python's parser, and so most hosts, take JSON in these too.
            is_json = start[:64].decode(encoding, "ignore").lstrip().startswith(("{", "["))
            self._transcoder = codecs.getincrementaldecoder(encoding)("replace") if is_json else None
        self._started = True
        return True

    def _verdicts(self, start: bytes) -> list[bool | None]:
        return [framing.recognizes(self._content_type, start) for framing in self._framings]

    def _expands_too_far(self) -> bool:
        if not self._decompressor:
            return False
        ratio = _MAX_STREAM_EXPANSION if self._folder and not self._folder.truncated else _MAX_EXPANSION
        return self._decompressor.produced > max(2 * self._limit, _LEAST_CEILING, ratio * self._received)

    def _skip_backlog(self) -> None:
        """Its end is still taken, for the model, usage and closing event that stand there."""
        end, skipped = self.backlog[-1][-_SNIFF_BYTES:], self._backlog_size
        self.backlog, self._backlog_size, self._pieces, self._has_hole = [], 0, None, True
        if self._folder:
            self._fold_limit = 0  # text after a hole would be untrue
            self._folder.set_limit(0)
            self._folder.signals.has_gap = True
            self._folder.feed_after_gap(end)
        elif self._binary:
            self._clip.add(self._cutter.feed(self._binary.skip() + self._binary.feed(end)))
        else:
            self._clip.add(self._cutter.feed(b"", last=True))
            self._clip.skip(max(1, skipped - len(end)))
            self._clip.add(end)

    def _stop(self) -> None:
        """A compressed body cannot be taken up again after a hole."""
        if self._binary:
            self._clip.add(self._cutter.feed(self._binary.skip()))
        elif self._started and not self._folder:
            self._clip.add(self._cutter.feed(b"", last=True))
            self._clip.skip(max(1, self._backlog_size))
        self.backlog, self._backlog_size, self._pieces, self._decompressor = [], 0, None, None
        self._stopped = self._has_hole = True
