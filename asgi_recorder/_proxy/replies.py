"""Reads one HTTP/1.1 reply, with llhttp's speed and with what h11, and so httpx, lets pass."""

import contextlib
import re

import h11
import httptools

MAX_HEAD_BYTES = 256 * 1024

Headers = list[tuple[bytes, bytes]]

HEAD_END = re.compile(rb"\n\r?\n")
# llhttp lets these pass too, but reads them otherwise: a folded line, and any coding but plain `chunked`.
_UNUSUAL = re.compile(rb"\n(?:[ \t]|transfer-encoding:(?! ?chunked\r))", re.IGNORECASE)
_CONTROLS = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_PARSE_ERRORS = (httptools.HttpParserError, httptools.HttpParserUpgrade, h11.ProtocolError)


class BadReply(Exception):
    pass


class ReplyParser:
    def __init__(self, is_head: bool) -> None:
        self.status = 0
        self.headers: Headers = []
        self.chunks: list[bytes] = []
        self.is_done = self.keeps_alive = False
        self.after_upgrade = b""
        """What followed the head of a 101, which is where that reply ends."""
        self._is_head = is_head
        self._head = bytearray()
        self._strict: httptools.HttpResponseParser | None = httptools.HttpResponseParser(object())
        """It only checks. `None` once the reply has broken a rule."""
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    @property
    def allows_reuse(self) -> bool:
        """After a reply that broke a rule, the two sides may not agree on where the next one begins."""
        return self.is_done and self.keeps_alive and bool(self._strict) and not (self._is_head or self.status == 101)

    def feed(self, data: bytes) -> None:
        try:
            while data and not self.status:
                data = self._feed_head(data)
            if self.status == 101:
                self.after_upgrade += data
            elif data:
                self._check(data)
                self._parser.feed_data(data)
        except _PARSE_ERRORS:
            raise BadReply("its reply is not valid HTTP/1.1") from None

    def take(self) -> bytes:
        """What has come of the body since the last call."""
        data = b"".join(self.chunks)
        self.chunks.clear()
        return data

    def feed_end(self) -> None:
        """A body with no framing of its own ends with the connection."""
        if self.status and not any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers):
            self.is_done = True

    def _feed_head(self, data: bytes) -> bytes:
        """Returns what follows the head."""
        start = max(0, len(self._head) - 2)
        self._head += data
        if not b"HTTP/".startswith(self._head[:5]):
            raise httptools.HttpParserError
        end = HEAD_END.search(self._head, start, MAX_HEAD_BYTES)
        if end is None:
            if len(self._head) > MAX_HEAD_BYTES:
                raise BadReply(f"its headers are longer than {MAX_HEAD_BYTES} bytes")
            return b""
        head, rest, self._head = bytes(self._head[: end.end()]), bytes(self._head[end.end() :]), bytearray()
        self._strict = None if _UNUSUAL.search(head) else self._strict
        self._check(head)
        with contextlib.suppress(httptools.HttpParserUpgrade):
            self._parser.feed_data(head if self._strict else _as_h11_reads(head))
        return rest

    def _check(self, data: bytes) -> None:
        try:
            if self._strict:
                self._strict.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass
        except _PARSE_ERRORS:
            self._strict = None

    # What llhttp calls.

    def on_message_begin(self) -> None:
        if self.is_done:
            raise ValueError("a reply that nothing asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are left out
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status <= 599:
            raise ValueError("no such status")
        if status < 200 and status != 101:
            self.headers = []
            return
        self.status, self.keeps_alive = status, self._is_head or self._parser.should_keep_alive()
        # The parser would wait for the body that a HEAD's headers describe.
        self.is_done = self._is_head or status == 101

    def on_body(self, data: bytes) -> None:
        if not self._is_head:
            self.chunks.append(data)

    def on_message_complete(self) -> None:
        self.is_done = bool(self.status)


def _as_h11_reads(head: bytes) -> bytes:
    """The same head by the standard's rules, with one framing."""
    reader = h11.Connection(h11.CLIENT)
    reader.send(h11.Request(method="GET", target="/", headers=[("host", "upstream")]))
    reader.receive_data(head)
    reply = reader.next_event()
    if not isinstance(reply, h11.Response | h11.InformationalResponse):
        raise httptools.HttpParserError
    is_chunked = b"transfer-encoding" in dict(reply.headers)
    kept = [(name, value) for name, value in reply.headers if not (is_chunked and name == b"content-length")]
    lines = [b"%s: %s\r\n" % (name, _CONTROLS.sub(b" ", value)) for name, value in kept]
    return b"HTTP/1.1 %d \r\n%s\r\n" % (reply.status_code, b"".join(lines))
