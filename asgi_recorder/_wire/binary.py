"""A body that is not text, as the JSON that its record keeps: a multipart form, or one file.

A form becomes an object of its fields. A name that ends in `[]` has a list, and any other name that comes again gets
`#2`, `#3` and so on. A file becomes a data URI that is cut as inline media is. A file in a form also has its name, its
size and a checksum, by which playback tells two uploads apart.

The standard library parses every header. Its parser of whole messages holds all of a part and goes through it line by
line, so the parts are found here, by one search for the boundary. No more than a part's head is held.
"""

import codecs
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from typing import NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._wire.keeper import MediaKeeper

MAX_PARTS = 128
MAX_HEAD_BYTES = 2048
"""Of one part. A form is read no further than the part that passes either limit."""

_SNIFF_BYTES = 256
_MAX_BOUNDARY_CHARS = 200
_BINARY_TYPES = (b"audio/", b"image/", b"video/", b"application/octet-stream")
_TYPE_CHARS = bytes(range(33, 127)).translate(None, b'"\\,')
_NOT_OF_A_TYPE = bytes(range(256)).translate(None, _TYPE_CHARS)


class AsJson(ABC):
    """Gives the same JSON however its input is cut."""

    is_whole = True
    """Whether all of it was read, once it is closed."""

    @abstractmethod
    def feed(self, data: bytes) -> bytes: ...

    @abstractmethod
    def ending(self) -> bytes:
        """What makes whole JSON of all that `feed` has given. It changes nothing."""

    @abstractmethod
    def skip(self) -> bytes:
        """Notes that bytes have gone unread."""

    @abstractmethod
    def close(self) -> bytes:
        """Ends the body. `ending` still follows."""


def as_json(content_type: bytes, start: bytes, key: str, media: MediaKeeper) -> AsJson | None:
    """`None` for a body that is text. One that is a file by itself stands under `key`."""
    may_be_form = content_type[:10].lower() == b"multipart/" and not start.startswith(b'{"')
    if may_be_form and (boundary := boundary_in(content_type.decode("latin-1"))):
        return _Form(boundary, media)
    return _Single(key, _File(content_type, media)) if is_file(content_type, start) else None


def is_file(content_type: bytes, start: bytes) -> bool:
    """Whether a body is not text, by its type or its first bytes."""
    return not start.startswith(b'{"') and (content_type.lower().startswith(_BINARY_TYPES) or not _is_text(start))


def boundary_in(content_type: str) -> bytes:
    """Empty unless it is that of a multipart body."""
    try:
        head = HeaderParser().parsestr(f"content-type: {content_type[:MAX_HEAD_BYTES]}")
        boundary = head.get_boundary("") if head.get_content_maintype() == "multipart" else ""
        return boundary.encode("latin-1") if len(boundary) <= _MAX_BOUNDARY_CHARS else b""
    except (ValueError, TypeError):
        return b""


def _is_text(start: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(start[:_SNIFF_BYTES])
    except UnicodeDecodeError:
        return False


class _File:
    def __init__(self, content_type: bytes, media: MediaKeeper) -> None:
        self._type = content_type.translate(None, _NOT_OF_A_TYPE)[:100].decode() or "application/octet-stream"
        self.content, self.size, self.crc = media.open(), 0, 0

    def add(self, data: bytes) -> None:
        self.content.add_bytes(data)
        self.size, self.crc = self.size + len(data), zlib.crc32(data, self.crc)

    @property
    def uri(self) -> str:
        return f"data:{self._type};base64,{self.content.stub}"


class _Single(AsJson):
    def __init__(self, key: str, file: _File) -> None:
        self._key, self._file = key, file

    def feed(self, data: bytes) -> bytes:
        self._file.add(data)
        return b""

    def ending(self) -> bytes:
        return jsonlib.dumps({self._key: self._file.uri})

    def skip(self) -> bytes:
        self.is_whole = False
        return b""

    def close(self) -> bytes:
        self._file.content.close(self.is_whole)
        return b""


class _Head(NamedTuple):
    name: str
    filename: str | None
    content_type: bytes

    @classmethod
    def of(cls, data: bytes) -> "_Head":
        headers = HeaderParser().parsestr(data.decode(errors="replace").lstrip())
        content_type = str(headers.get("content-type", "")).encode()
        try:
            name = collapse_rfc2231_value(headers.get_param("name", "", "content-disposition"))
            return cls(name, headers.get_filename(), content_type)
        except (ValueError, TypeError):  # from a parameter in numbered pieces that do not fit together
            return cls("", None, content_type)


class _Value:
    """Of one part. One with no file name is text, unless its type or its first bytes show otherwise."""

    def __init__(self, head: _Head, media: MediaKeeper) -> None:
        self._head, self._media, self._start = head, media, b""
        self._text: codecs.IncrementalDecoder | None = None
        is_file = head.filename is not None or head.content_type.lower().startswith(_BINARY_TYPES[:3])
        self._file = _File(head.content_type, media) if is_file else None

    def feed(self, data: bytes, last: bool = False) -> bytes:
        opening = b""
        if not (self._file or self._text):
            data, self._start = self._start + data, b""
            if len(data) < _SNIFF_BYTES and not last:
                self._start = data
            elif _is_text(data):
                self._text, opening = codecs.getincrementaldecoder("utf-8")("replace"), b'"'
            else:
                self._file = _File(self._head.content_type, self._media)
        if self._file:
            self._file.add(data)
        return opening + jsonlib.dumps(self._text.decode(data, last))[1:-1] if self._text else b""

    def ending(self, is_whole: bool = False) -> bytes:
        if not (file := self._file):
            return b'"' if self._text else b'""'
        sums = {"bytes": file.size, "crc32": f"{file.crc:08x}"} if is_whole else {}
        return jsonlib.dumps({"filename": self._head.filename, "data": file.uri} | sums)

    def close(self, is_whole: bool) -> bytes:
        rest = self.feed(b"", last=True)
        if self._file:
            self._file.content.close(is_whole)
        return rest + self.ending(is_whole)


class _Form(AsJson):
    is_whole = False

    def __init__(self, boundary: bytes, media: MediaKeeper) -> None:
        self._delimiter, self._media = b"\r\n--" + boundary, media
        self._held = b"\r\n"
        self._value: _Value | None = None
        self._is_at_head = self._has_ended = False
        self._counts = Counter[str]()
        self._parts = 0
        self._last_name = ""

    def feed(self, data: bytes) -> bytes:
        data, at, made = self._held + data, 0, list[bytes]()
        while not self._has_ended:
            if not self._is_at_head:
                found = data.find(self._delimiter, at)
                end = found if found >= 0 else max(at, len(data) - len(self._delimiter) + 1)
                made.append(self._value.feed(data[at:end]) if self._value else b"")
                if found < 0:
                    at = end
                    break
                made.append(self._close_value(is_whole=True))
                at, self._is_at_head = found + len(self._delimiter), True
            elif data.startswith(b"--", at):
                self._has_ended = self.is_whole = True
            elif (end := data.find(b"\r\n\r\n", at, at + MAX_HEAD_BYTES)) >= 0 and self._parts < MAX_PARTS:
                made.append(self._open_value(_Head.of(data[at:end])))
                at, self._is_at_head = end + 4, False
            elif end >= 0 or len(data) - at >= MAX_HEAD_BYTES:
                self._has_ended = True
            else:
                break
        self._held = b"" if self._has_ended else data[at:]
        return b"".join(made)

    def ending(self) -> bytes:
        if not self._parts:
            return b"{}"
        return (self._value.ending() if self._value else b"") + b"]" * self._last_name.endswith("[]") + b"}"

    def skip(self) -> bytes:
        self._held, self._is_at_head = b"", False
        return self._close_value(is_whole=False)

    def close(self) -> bytes:
        return (self._value.feed(self._held) if self._value else b"") + self.skip()

    def _open_value(self, head: _Head) -> bytes:
        """The JSON that stands before it."""
        last, self._last_name, self._value = self._last_name, head.name, _Value(head, self._media)
        self._parts += 1
        if head.name == last and last.endswith("[]"):
            return b","
        self._counts[key := head.name.removesuffix("[]")] += 1
        key += f"#{self._counts[key]}" if self._counts[key] > 1 else ""
        before = b"{" if self._parts == 1 else b"]," if last.endswith("[]") else b","
        return before + jsonlib.dumps(key) + (b":[" if head.name.endswith("[]") else b":")

    def _close_value(self, is_whole: bool) -> bytes:
        value, self._value = self._value, None
        return value.close(is_whole) if value else b""
