"""Requests as they were sent, byte for byte. No I/O.

A relay has to pass a request on as it came, and so to know at which byte it ends. Parsers tell neither.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import h11

from asgi_recorder._capture.call import Head
from asgi_recorder._proxy.replies import HEAD_END, MAX_HEAD_BYTES, Headers

_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")
_MAX_REPEATED_BYTES = 64 * 1024
_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_FIRST_LINE = re.compile(rb"(%b) ([^\x00-\x20]+) (HTTP/1\.[01])\r?\n" % _TOKEN)
_HEADER = re.compile(rb"(%b):([^\x00\r\n]*)\r?\n" % _TOKEN)
_START = re.compile(rb"(\r\n?)?(\Z|[A-Z-]{1,32}(\Z| [^\x00-\x20]*(\Z| [HTP/1.0]{0,8}\r?(\Z|\n))))")
"""A first line, or as much of one as has come. Another protocol must be told at once, since it may await an answer."""


class BadRequest(Exception):
    """Its message is a sentence for the client."""


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Origin":
        """Raises `ValueError`."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("not an http or https URL")
        return cls(parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def name(self) -> str:
        """Without the port, if that is the usual one."""
        return self.address.removesuffix(":443" if self.scheme == "https" else ":80")


class Request:
    """The head of one, and what finds the end of its body."""

    def __init__(self, raw: bytes) -> None:
        first, *self._lines, self._last_line = raw.removeprefix(b"\r\n").splitlines(keepends=True)
        found = [_HEADER.fullmatch(line) for line in self._lines]
        if not (start := _FIRST_LINE.fullmatch(first)) or not all(found):
            raise BadRequest("The request is not valid HTTP/1.1.")
        self.raw, self.method, self.target, self.version = raw, start[1].decode(), start[2], start[3]
        self.headers: Headers = [(line[1].lower(), line[2].strip(b" \t")) for line in found if line]
        self._by_name = dict(self.headers)
        lengths, codings = set(self.values(b"content-length")), self.values(b"transfer-encoding")
        if codings and (lengths or codings != [b"chunked"]):
            raise BadRequest("A request's body may have a Content-Length, or be chunked, but nothing else.")
        if len(lengths) > 1 or not all(length.isdigit() and len(length) < 20 for length in lengths):
            raise BadRequest("The request's Content-Length is not one number.")
        length = int(lengths.pop()) if lengths else 0
        self.body = _Chunked() if codings else _Sized(length)
        self.is_repeatable = self.method in _IDEMPOTENT and not codings and length <= _MAX_REPEATED_BYTES

    def header(self, name: bytes) -> bytes:
        return self._by_name.get(name, b"")

    def values(self, name: bytes) -> list[bytes]:
        """Of a header that is a list, in lower case."""
        if name not in self._by_name:
            return []
        return [item.strip().lower() for key, value in self.headers if key == name for item in value.split(b",")]

    @property
    def is_websocket(self) -> bool:
        return self.method == "GET" and b"websocket" in self.values(b"upgrade")

    def edited(self, target: bytes, lines: dict[bytes, bytes]) -> bytes:
        """The head with another target, and with other lines, perhaps empty, for the headers of these names."""
        kept = [lines.get(name, line) for line, (name, _) in zip(self._lines, self.headers, strict=True)]
        kept += [line for name, line in lines.items() if name not in self._by_name]
        return b"".join([b"%b %b %b\r\n" % (self.method.encode(), target, self.version), *kept, self._last_line])

    def describe(self, origin: Origin, target: bytes) -> Head:
        path, _, query = target.partition(b"?")
        return Head(self.method, *origin, unquote(path.decode(errors="replace")), query, self.headers)


def next_request(data: bytearray) -> Request | None:
    """The one whose head is at the start of `data`, or `None` if more has to come. Raises `BadRequest`."""
    if not _START.match(data):
        raise BadRequest("The request is not valid HTTP/1.1.")
    if end := HEAD_END.search(data, 0, MAX_HEAD_BYTES):
        return Request(bytes(data[: end.end()]))
    if len(data) >= MAX_HEAD_BYTES:
        raise BadRequest(f"The request's headers are longer than {MAX_HEAD_BYTES} bytes.")
    return None


class _Sized:
    def __init__(self, length: int) -> None:
        self._left, self.is_done = length, not length

    def feed(self, data: bytes) -> tuple[int, bytes]:
        """How many of these bytes are the body's, and what they hold."""
        content = data[: self._left]
        self._left -= len(content)
        self.is_done = not self._left
        return len(content), content


class _Chunked:
    def __init__(self) -> None:
        self.is_done = False
        self._parser = h11.Connection(h11.SERVER)
        self._parser.receive_data(b"POST / HTTP/1.1\r\nhost: any\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> tuple[int, bytes]:
        self._parser.receive_data(data)
        pieces = []
        try:
            while not self.is_done and (event := self._parser.next_event()) is not h11.NEED_DATA:
                self.is_done = isinstance(event, h11.EndOfMessage)
                if isinstance(event, h11.Data):
                    pieces.append(event.data)
        except h11.ProtocolError:
            raise BadRequest("The request's chunks are not valid HTTP/1.1.") from None
        return len(data) - (len(self._parser.trailing_data[0]) if self.is_done else 0), b"".join(pieces)
