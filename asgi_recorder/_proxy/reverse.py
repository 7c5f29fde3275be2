"""`proxy`: the feed on its own path, and every other request relayed to one upstream."""

import asyncio
import contextlib
import ipaddress
import socket
from http.client import responses
from urllib.parse import quote, unquote, urlsplit

from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._capture.selection import is_below
from asgi_recorder._common.failures import cause
from asgi_recorder._common.http_reply import Headers, ReplyParser
from asgi_recorder._common.stream import Stream
from asgi_recorder._proxy.relay import Relay, hang_up, read_request
from asgi_recorder._proxy.requests import BadRequest, Request
from asgi_recorder._proxy.serving import FeedServer, Listener, error_body, own_reply, until
from asgi_recorder._proxy.upstream import Upstream
from asgi_recorder._recorder import Parts

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_OURS = _HOP_BY_HOP | {b"host", b"expect"}
_WEBSOCKET = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_IDLE_SECONDS = 75.0
_GRACE_SECONDS = 5.0


class ReverseProxy:
    def __init__(self, upstream: Upstream, recorder: Parts, is_private: bool) -> None:
        """`is_private` says that it listens on loopback alone."""
        self._upstream, self._is_private, self._faults = upstream, is_private, recorder.faults
        self._sinks = [CaptureSink(recorder.capture, is_inbound=True)]
        # A connection cannot be taken back from uvicorn, so each serves one request for the feed.
        self._feed = FeedServer(recorder, keeps_alive=False)
        self._under_way = 0
        recorder.settings.build_context.upstream = f"{upstream.origin.host}:{upstream.origin.port}"

    async def serve(self, listening: socket.socket, stop: asyncio.Event) -> None:
        await (listener := Listener(self._serve_client, self._faults)).start(listening)
        await stop.wait()
        listener.stop_listening()
        await until(lambda: not self._under_way, _GRACE_SECONDS)
        await listener.close()
        await self._feed.close()
        self._upstream.close()

    async def _serve_client(self, client: Stream) -> None:
        try:
            while request := await _read_in_time(client):
                if not await self._serve_request(client, request):
                    break
        except BadRequest as error:
            client.write(own_reply(400, error_body(400, str(error))))
        await hang_up(client)

    async def _serve_request(self, client: Stream, request: Request) -> bool:
        """Returns whether the client may send another."""
        target = _path_and_query(request.target)
        path = unquote(target.partition(b"?")[0].decode(errors="replace"))
        if self._feed.serves(path):
            client.unread[:0] = request.raw
            client.hand_over(self._feed.protocol())
            return False
        if self._is_private and _is_rebound(request):
            message = "A browser must reach this proxy by a local name, such as localhost."
            client.write(own_reply(403, error_body(403, message)))
            return False
        # Before the recorder sees it, so that `/responses` below `/v1` is known for what it is.
        if not is_below(path, prefix := unquote(self._upstream.prefix)):
            target = quote(prefix).encode() + target
        if request.values(b"expect") == [b"100-continue"]:
            client.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        framing = _Framing(request)
        head = request.describe(self._upstream.origin, target)._replace(client=client.peer)
        relay = Relay(client, request, head, self._sinks, framing)
        self._under_way += 1
        try:
            await self._relay(relay, request, self._head(request, target))
            if relay.failure and not relay.reply.status and not client.has_ended:
                message = f"The upstream {head.scheme}://{self._upstream.authority} failed: {relay.failure}."
                await relay.refuse(502, body := error_body(502, message))
                client.write(own_reply(502, body, b"").removesuffix(body if request.method == "HEAD" else b""))
            elif relay.reply.is_done and relay.reply.status != 101:
                await relay.skip_upload()
            else:
                # Half a reply must not look whole.
                client.close() if framing.has_own_end else client.reset()
            return framing.keeps_alive and not client.is_closed
        finally:
            self._under_way -= 1
            relay.end()

    async def _relay(self, relay: Relay, request: Request, head: bytes) -> None:
        if server := self._upstream.reuse(request.is_repeatable):
            before = server.received
            await self._carry(relay, request, head, server)
            # A server may close an idle connection just as it is reused. Nothing tells that from one that read first.
            if not (relay.failure and request.is_repeatable and server.received == before):
                return
        try:
            server = await self._upstream.connect()
        except OSError as error:
            relay.failure = cause(error)
        else:
            await self._carry(relay, request, head, server)

    async def _carry(self, relay: Relay, request: Request, head: bytes, server: Stream) -> None:
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(server.abort)
            await relay.carry(server, head)
            if relay.reply.status == 101:
                await relay.switch_protocols(server)
            elif relay.reply.allows_reuse and request.body.is_done:
                unless_kept.pop_all()
                self._upstream.keep(server)

    def _head(self, request: Request, target: bytes) -> bytes:
        headers = [(b"host", self._upstream.authority.encode()), *_end_to_end(request.headers, _OURS)]
        if request.header(b"transfer-encoding"):
            headers.append((b"transfer-encoding", b"chunked"))
        first = b"%b %b HTTP/1.1" % (request.method.encode(), target)
        return _written(first, headers + _WEBSOCKET if request.is_websocket else headers)


class _Framing:
    """A reply without its hop-by-hop headers, and well framed whatever the upstream's habits."""

    def __init__(self, request: Request) -> None:
        self._is_head, self._knows_chunks = request.method == "HEAD", request.version == b"HTTP/1.1"
        self.keeps_alive = self._knows_chunks and b"close" not in request.values(b"connection")
        self.has_own_end, self._is_chunked = True, False

    def head(self, reply: ReplyParser) -> bytes:
        is_empty = reply.status in (101, 204, 304)
        headers = _end_to_end(reply.headers, _HOP_BY_HOP | {b"content-length"} if is_empty else _HOP_BY_HOP)
        if not (is_empty or self._is_head or b"content-length" in dict(headers)):
            self.has_own_end = self._is_chunked = self._knows_chunks
            headers += [(b"transfer-encoding", b"chunked")] if self._is_chunked else []
        headers += _WEBSOCKET if reply.status == 101 else [] if self.keeps_alive else [(b"connection", b"close")]
        return _written(b"HTTP/1.1 %d %b" % (reply.status, responses.get(reply.status, "").encode()), headers)

    def body(self, content: bytes, is_last: bool) -> bytes:
        if not self._is_chunked:
            return content
        return (content and b"%x\r\n%b\r\n" % (len(content), content)) + (b"0\r\n\r\n" if is_last else b"")


async def _read_in_time(client: Stream) -> Request | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_IDLE_SECONDS):
            return await read_request(client)
    return None


def _path_and_query(target: bytes) -> bytes:
    """The server in a whole URL is ignored, since only the upstream may be reached."""
    if target.lower().startswith((b"http://", b"https://")):
        return b"/" + b"".join(target.split(b"/", 3)[3:])
    if not target.startswith(b"/"):
        raise BadRequest("This is a reverse proxy: ask it for a path.")
    return target


def _written(first: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first, *map(b": ".join, headers), b"", b""])


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection":
            # Without its length, the body would be read as the next request.
            dropped = dropped | ({word.strip() for word in value.lower().split(b",")} - {b"content-length"})
    return [header for header in headers if header[0] not in dropped]


def _is_rebound(request: Request) -> bool:
    """Whether a web page may have pointed its own name at loopback. Ollama would refuse it, but sees only our Host."""
    if not request.header(b"origin") and not request.header(b"user-agent").startswith(b"Mozilla/"):
        return False
    name = "."
    try:
        name = urlsplit("//" + request.header(b"host").decode("latin-1")).hostname or ""
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(_LOCAL_SUFFIXES)
    return False
