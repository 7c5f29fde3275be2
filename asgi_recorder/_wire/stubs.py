"""What a body keeps of inline media, and what a record may keep beside it.

A stub is the first 100 characters of the base64, and a marker with the number of the others. A record's media is
numbered by its stubs, those of the request first. So the numbers, sizes and types can be read from the bodies alone.
Stored lists of media rely on that order, so what counts as a stub must not change.
"""

import binascii
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import orjson

from asgi_recorder._wire.media import KEPT_CHARS, MARKER, marker

_MARKER = re.compile(MARKER.pattern.encode() + rb"(?![\w+/=-])")
"""Where `shorten` has cut a string, the string goes on after its marker."""
_START_BACKWARDS = re.compile(rb"(?:[/nr]\\|(?:[BbFf]2|[Dd]3)00u\\|[\w+/=-]){%d}(?![\w+/=-])" % KEPT_CHARS)
_LONGEST_START = 6 * KEPT_CHARS + 1
_ENCODED_AT_ONCE = 3 * 2**18
"""To encode holds the GIL."""
_TO_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class Stub(NamedTuple):
    start: str
    removed: int

    def __str__(self) -> str:
        return self.start + marker(self.removed) if self.removed else self.start

    @property
    def size(self) -> int:
        """Of the content in bytes, or up to two more."""
        return (len(self.start) + self.removed) * 3 // 4


class Placed(NamedTuple):
    """A stub, and its offsets in a body."""

    stub: Stub
    start: int
    end: int


class Missing(StrEnum):
    """Why a content was not kept. The values are stored."""

    NOT_KEPT = "not_kept"
    TOO_LARGE = "too_large"
    NO_MEMORY = "no_memory"
    UNREADABLE = "unreadable"
    AMBIGUOUS = "ambiguous"
    REDACTED = "redacted"


class Kept(NamedTuple):
    """What a record has for one stub: the digest of a content, or else why it is `missing`."""

    digest: str = ""
    """The first half of the content's SHA-256, in hexadecimal."""
    size: int = 0
    is_url_safe: bool = False
    """Whether its base64 had `-` and `_` for `+` and `/`."""
    missing: Missing | None = None
    content: bytes | None = None
    """A backend gives it only where it is asked to."""


class Cut(NamedTuple):
    stub: Stub
    kept: Kept


def stubs_in(body: bytes) -> Iterator[Placed]:
    for found in _MARKER.finditer(body):
        end = found.start()
        if start := _START_BACKWARDS.match(body[max(0, end - _LONGEST_START) : end][::-1]):
            text = unescaped(body[end - start.end() : end]).decode()
            yield Placed(Stub(text, int(found[1])), end - start.end(), found.end())


def put_back(body: bytes, media: Sequence[Kept]) -> bytes:
    """With each content that is there in place of its stub. It has its alphabet and padding again, and no line ends."""
    pieces, position = [], 0
    for (stub, start, end), kept in zip(stubs_in(body), media, strict=True):
        if content := kept.content:
            pieces.append(body[position:start])
            for offset in range(0, len(content), _ENCODED_AT_ONCE):
                text = binascii.b2a_base64(content[offset : offset + _ENCODED_AT_ONCE], newline=False)
                pieces.append(text.translate(_TO_URL_SAFE) if kept.is_url_safe else text)
            if len(stub.start) + stub.removed == (4 * len(content) + 2) // 3:
                pieces[-1] = pieces[-1].rstrip(b"=")
            position = end
    return b"".join((*pieces, body[position:]))


def unescaped(text: bytes) -> bytes:
    """Base64 as it stands in a JSON string, without the escapes."""
    return str(orjson.loads(b'"%b"' % text)).encode() if b"\\" in text else text
