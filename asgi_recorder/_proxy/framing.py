"""The messages that the proxies write themselves. No I/O."""

from http.client import responses

from asgi_recorder._common import jsonlib
from asgi_recorder._proxy.replies import Headers, ReplyParser
from asgi_recorder._proxy.requests import Request
from asgi_recorder._web.replies import error_of

JSON = (b"content-type", b"application/json")
CLOSE = (b"connection", b"close")

_CHUNKED = (b"transfer-encoding", b"chunked")
_WEBSOCKET = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)


def error_reply(status: int, message: str, *headers: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    """Its head and its body."""
    body = jsonlib.dumps(error_of(status, message))
    return _reply_head(status, [JSON, (b"content-length", b"%d" % len(body)), *headers]), body


def refusal(status: int, message: str, *headers: tuple[bytes, bytes]) -> bytes:
    """The last reply on a connection."""
    return b"".join(error_reply(status, message, *headers, CLOSE))


def websocket_accepted(key: str, offered: bytes) -> bytes:
    """With the first of the subprotocols that were offered, since browsers and Node insist on one."""
    chosen = [(b"sec-websocket-protocol", offered.partition(b",")[0].strip())] if offered else []
    return _reply_head(101, [*_WEBSOCKET, (b"sec-websocket-accept", key.encode()), *chosen])


def request_head(request: Request, target: bytes, host: str) -> bytes:
    """For an upstream: with its name, and without the hop-by-hop headers."""
    headers = [(b"host", host.encode()), *_end_to_end(request.headers, b"host", b"expect")]
    if request.header(b"transfer-encoding"):
        headers.append(_CHUNKED)
    first = b"%b %b HTTP/1.1" % (request.method.encode(), target)
    return _head(first, headers + _WEBSOCKET if request.is_websocket else headers)


class Framing:
    """Writes a reply anew: without its hop-by-hop headers, and well framed whatever the upstream's habits."""

    def __init__(self, request: Request) -> None:
        self._is_head, self._knows_chunks = request.method == "HEAD", request.version == b"HTTP/1.1"
        self.keeps_alive = self._knows_chunks and b"close" not in request.values(b"connection")
        self.has_own_end, self._is_chunked = True, False

    def head(self, reply: ReplyParser) -> bytes:
        is_empty = reply.status in (101, 204, 304)
        headers = _end_to_end(reply.headers, b"content-length") if is_empty else _end_to_end(reply.headers)
        if not (is_empty or self._is_head or b"content-length" in dict(headers)):
            self.has_own_end = self._is_chunked = self._knows_chunks
            headers += [_CHUNKED] if self._is_chunked else []
        headers += _WEBSOCKET if reply.status == 101 else [] if self.keeps_alive else [CLOSE]
        return _reply_head(reply.status, headers)

    def body(self, content: bytes, is_last: bool) -> bytes:
        if not self._is_chunked:
            return content
        return (content and b"%x\r\n%b\r\n" % (len(content), content)) + (b"0\r\n\r\n" if is_last else b"")


def _reply_head(status: int, headers: Headers) -> bytes:
    return _head(b"HTTP/1.1 %d %b" % (status, responses.get(status, "").encode()), headers)


def _head(first: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first, *map(b": ".join, headers), b"", b""])


def _end_to_end(headers: Headers, *also_dropped: bytes) -> Headers:
    dropped = _HOP_BY_HOP.union(also_dropped)
    for name, value in headers:
        if name == b"connection":
            # Without its length, the body would be read as the next request.
            dropped |= {word.strip() for word in value.lower().split(b",")} - {b"content-length"}
    return [header for header in headers if header[0] not in dropped]
