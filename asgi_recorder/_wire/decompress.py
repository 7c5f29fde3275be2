"""Content codings, read a bounded piece at a time so that no body can expand in one step."""

import functools
import importlib
import zlib
from collections.abc import Iterator
from typing import Any

from asgi_recorder._runtime.process import no_fork

PIECE_BYTES = 64 * 1024

_MAX_CODINGS = 3


class Undecodable(Exception):
    pass


@functools.cache
def _library(name: str) -> Any:
    with no_fork:
        return importlib.import_module(name)


class _Zlib:
    """gzip, in any number of members, and deflate with or without its zlib wrapper."""

    window = 48 * 1024
    """The most memory that the decoder holds."""
    _decoder: Any = None

    @property
    def finished(self) -> bool:
        return self._decoder is None or bool(self._decoder.eof)

    def read(self, data: bytes) -> Iterator[bytes]:
        while data or not self.finished:
            if self.finished:
                is_wrapped = data[0] == 0x1F or data[0] & 0x0F == zlib.DEFLATED
                self._decoder = zlib.decompressobj(zlib.MAX_WBITS | 32 if is_wrapped else -zlib.MAX_WBITS)
            piece = self._decoder.decompress(data, PIECE_BYTES)
            data = self._decoder.unused_data if self.finished else self._decoder.unconsumed_tail
            if not piece and not data:
                return
            yield piece


class _Brotli:
    window = 16 * 2**20

    def __init__(self) -> None:
        self._decoder = _library("brotli").Decompressor()

    @property
    def finished(self) -> bool:
        return bool(self._decoder.is_finished())

    def read(self, data: bytes) -> Iterator[bytes]:
        while piece := self._decoder.process(data, output_buffer_limit=PIECE_BYTES):
            yield piece
            data = b""


class _Zstd:
    window = 8 * 2**20  # the most that HTTP allows (RFC 9659)

    def __init__(self) -> None:
        self._context = _library("zstandard").ZstdDecompressor(max_window_size=self.window)
        self._decoder = self._context.decompressobj()

    @property
    def finished(self) -> bool:
        return bool(self._decoder.eof)

    def read(self, data: bytes) -> Iterator[bytes]:
        # The library takes no limit on output. Four bytes can stand for 128 KiB, so 32 give a mebibyte at most.
        for start in range(0, len(data), 32):
            rest = data[start : start + 32]
            while rest:
                if self.finished:
                    self._decoder = self._context.decompressobj()
                piece = self._decoder.decompress(rest)
                rest = self._decoder.unused_data if self.finished else b""
                for offset in range(0, len(piece), PIECE_BYTES):
                    yield piece[offset : offset + PIECE_BYTES]


_CODINGS: dict[str, type[_Zlib | _Brotli | _Zstd]] = {
    "gzip": _Zlib,
    "x-gzip": _Zlib,
    "deflate": _Zlib,
    "br": _Brotli,
    "zstd": _Zstd,
}


class Decompressor:
    """Undoes one `Content-Encoding` header. Every failure is `Undecodable`."""

    def __init__(self, content_encoding: str) -> None:
        names = [name.strip() for name in content_encoding.lower().split(",")]
        names = [name for name in reversed(names) if name not in ("", "identity")]
        if len(names) > _MAX_CODINGS:
            raise Undecodable("too many codings")
        try:
            self._codings = [_CODINGS[name]() for name in names]
        except KeyError:
            raise Undecodable("unknown coding") from None
        except ImportError as error:
            raise Undecodable(f"the {error.name} package is not installed") from None
        self.produced = 0
        """Bytes that came out of all the codings together."""

    @property
    def size(self) -> int:
        return sum(min(coding.window, _Zlib.window + self.produced) for coding in self._codings)

    @property
    def finished(self) -> bool:
        return all(coding.finished for coding in self._codings)

    def read(self, data: bytes, level: int = 0) -> Iterator[bytes]:
        """Yields after each bounded step, even an empty one, so that the caller can stop."""
        if level == len(self._codings):
            yield data
            return
        try:
            for piece in self._codings[level].read(data):
                self.produced += len(piece)
                yield from self.read(piece, level + 1)
                yield b""
        except Exception as error:  # each library has errors of its own
            raise Undecodable("the data is corrupt, or its decoder is too old") from error
