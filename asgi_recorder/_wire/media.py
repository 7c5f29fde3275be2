"""Cuts inline base64 media out of a body as it arrives, without parsing it.

One `translate` marks every byte that base64 may hold, and one `find` looks for a long run of marks. What stands
just before the run (a data URI's head, a JSON key, a media type) or its first characters (a file signature) must show
that it is media. Any other run stays: a signature, an embedding, a hash, a token, a long number.
Only characters inside a string are replaced, so JSON stays JSON.
"""

import copy
import re
import string
from collections.abc import Callable, Sequence
from typing import Protocol

KEPT_CHARS = 100
MARKER = re.compile(r"\.\.\.\[truncated (\d{1,18}) chars\]")

_LOOKAHEAD = 1024
_LOOKBEHIND = 200
_LONGEST_ESCAPE = 6

# The backslash is a mark because some encoders write "/", "+" and "=" as escapes, and some wrap lines.
_ALPHABET = (string.ascii_letters + string.digits + "+/=_-\\").encode()
_MARKS = bytes(byte in _ALPHABET for byte in range(256))
_LONG_RUN = b"\x01" * (KEPT_CHARS + 1)
_OTHER_ESCAPE = re.compile(rb"\\(?!/|u002[BbFf]|u003[Dd])")
_OTHER_ESCAPE_IF_WRAPPED = re.compile(rb"\\(?![/nr]|u002[BbFf]|u003[Dd])")
_KEPT = re.compile(rb"(?:\\u....|\\.|[^\\]){%d}" % KEPT_CHARS)

_KEY = re.compile(rb'"([\w-]{1,40})\\?"\s*:\s*(?:\[\s*)?\\?"$')
_MEDIA_KEY = re.compile(
    rb"(?:(?:image|audio|video)s?(?:_?(?:data|bytes|content|b64|base64))?|(?:file|pdf)_?(?:data|b64|base64))$"
    rb"|^(?:b64_json|bytesBase64Encoded)$",
    re.IGNORECASE,
)
_CONTENT_KEY = re.compile(rb"data|result|bytes|blob|base64|b64")
"""These hold media where the object that has them says so."""
_OPAQUE_KEY = re.compile(rb"signature|encrypted|embedding|transcript", re.IGNORECASE)
_MEDIA_NEARBY = re.compile(
    rb'"type\\?"\s*:\s*\\?"(?:base64|image|audio|image_generation_call)\\?"'
    rb'|"(?:(?:image|audio|video)\\?/|application\\?/pdf)'
    rb'|(?:audio|inline_?data|"source)\\?"\s*:\s*\{',
    re.IGNORECASE,
)
# PNG, JPEG, GIF, TIFF, RIFF (WAV and WebP), PDF, MP3, Ogg, FLAC, WebM, and MP4 with its kin (HEIC, AVIF, M4A).
_FILE_HEAD = re.compile(
    rb"iVBORw0KGg|\\?/9j\\?/|R0lGOD|SUkqA|TU0AK|UklGR|JVBERi0|SUQz[A-B]|T2dnUw|ZkxhQ|GkXfo|AAAA.[GW2m]Z0eX"
)
_GOES_ON = re.compile(rb"\\{0,2}\Z|%|\\\\[/nru]")
"""After a run: the end of the body, or an escape that is not read here. So the run is only a part of its content."""
_NUMBER = re.compile(rb"(?:0[xX])?(?=[^0-9]{0,32}[0-9])(?:[0-9a-f_-]++|[0-9A-F_-]++)(?:\\[nr]|\\?$)")


class Run(Protocol):
    """Takes all the base64 of one content as it stands in the body, the characters that are kept included."""

    def add(self, text: bytes) -> None: ...

    def close(self, is_whole: bool) -> None: ...


def marker(removed: int) -> str:
    return f"...[truncated {removed} chars]"


def cut_media(data: bytes) -> bytes:
    return data if len(data) <= KEPT_CHARS else MediaCutter().feed(data, last=True)


def may_hold_large_media(chunks: Sequence[bytes]) -> bool:
    """Samples every 61st byte. Media of a few kilobytes shows as a run of marks there too, and prose does not."""
    return _LONG_RUN[:48] in b"".join([chunk[::61] for chunk in chunks]).translate(_MARKS)


class MediaCutter:
    """Gives the same output however its input is cut. It holds back about a kilobyte at most."""

    def __init__(self, open_run: Callable[[], Run] | None = None) -> None:
        self._open_run = open_run
        self._run: Run | None = None
        self._before = b""
        self._held = b""
        self._removed: int | None = None  # characters removed so far, while inside media
        self._other_escape = _OTHER_ESCAPE

    def feed(self, data: bytes, last: bool = False) -> bytes:
        data = self._held + data
        marks = data.translate(_MARKS)
        stop = len(data) if last else _undecided_from(data, marks)
        kept: list[bytes] = []
        copied = position = 0
        while True:
            if self._removed is not None:
                copied = self._run_end(data, marks, position, stop, count=True)
                if self._run:
                    self._run.add(data[position:copied])
                if (position := copied) == stop and not last:
                    break
                if self._run:
                    self._run.close(not _GOES_ON.match(data, position))
                kept.append(marker(self._removed).encode())
                self._removed = None
            start = marks.find(_LONG_RUN, position, stop)
            if start < 0:
                break
            position = self._enter_run(data, marks, start, stop)
            if self._removed is not None:
                kept.append(data[copied:position])
                if self._open_run:
                    self._run = self._open_run()
                    self._run.add(data[start:position])
        kept.append(data[copied:stop])
        self._before = self._context(data, stop)
        self._held = data[stop:]
        return b"".join(kept)

    def peek(self) -> bytes:
        """What `feed` would still give if the body ended here."""
        if not self._held and self._removed is None:
            return b""
        same = copy.copy(self)
        same._open_run = same._run = None
        return same.feed(b"", last=True)

    def _enter_run(self, data: bytes, marks: bytes, start: int, stop: int) -> int:
        """Where to go on from the run at `start`: after the characters kept of media, or else at its end."""
        end = marks.find(0, start, stop)
        end = stop if end < 0 else end
        head = data[start : min(end, start + _LOOKAHEAD - _LONGEST_ESCAPE)]
        if not _is_media(self._context(data, start), head):
            return end
        self._other_escape = _OTHER_ESCAPE_IF_WRAPPED if b"\\n" in head[60:KEPT_CHARS] else _OTHER_ESCAPE
        media_end = self._run_end(data, marks, start, min(end, start + _LOOKAHEAD))
        kept = _KEPT.match(data, start, media_end)
        if kept is None or kept.end() == media_end:
            return end
        self._removed = 0
        return kept.end()

    def _run_end(self, data: bytes, marks: bytes, start: int, stop: int, count: bool = False) -> int:
        end = marks.find(0, start, stop)
        end = stop if end < 0 else end
        escaped = data.find(b"\\", start, end) >= 0
        if escaped and (other := self._other_escape.search(data, start, end)):
            end = other.start()
        if count and self._removed is not None:
            self._removed += end - start
            if escaped:
                self._removed -= data.count(b"\\", start, end) + 4 * data.count(b"\\u", start, end)
        return end

    def _context(self, data: bytes, position: int) -> bytes:
        return (self._before + data[max(0, position - _LOOKBEHIND) : position])[-_LOOKBEHIND:]


def _undecided_from(data: bytes, marks: bytes) -> int:
    """Where the bytes begin that cannot be judged until more have come: a short last run, or half an escape."""
    last_run = marks.rfind(0) + 1
    if len(data) - last_run < _LOOKAHEAD:
        return last_run
    escape = data.find(b"\\", len(data) - _LONGEST_ESCAPE + 1)
    return len(data) if escape < 0 else escape


def _is_media(before: bytes, head: bytes) -> bool:
    if before.endswith(b";base64,"):
        return True
    if not before.endswith(b'"'):
        return False
    match = _KEY.search(before)
    key = match[1] if match else b""
    if _OPAQUE_KEY.search(key):
        return False
    if _FILE_HEAD.match(head):
        return True
    if _NUMBER.match(head):
        return False
    if _MEDIA_KEY.search(key):  # a short value there is more likely an id
        return len(head) >= _LOOKAHEAD - _LONGEST_ESCAPE
    # Only the object that holds the key, and the key of that object, are evidence.
    nearby = before[max(0, before.rfind(b"{") - 20) :].rpartition(b"}")[2]
    return bool(_CONTENT_KEY.fullmatch(key) and _MEDIA_NEARBY.search(nearby))
