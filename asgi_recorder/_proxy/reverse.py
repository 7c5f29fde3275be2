"""`proxy`: the feed on its own path, and every other request relayed to one upstream."""

import asyncio
import contextlib
import ipaddress
import socket
from urllib.parse import quote, unquote, urlsplit

from asgi_recorder._capture.call import Sinks
from asgi_recorder._capture.selection import is_below
from asgi_recorder._common.failures import cause
from asgi_recorder._proxy.framing import Framing, error_reply, refusal, request_head
from asgi_recorder._proxy.relay import Relay, hang_up, read_request
from asgi_recorder._proxy.requests import BadRequest, Request
from asgi_recorder._proxy.serving import FeedServer, Listener, until
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._proxy.upstream import Upstream
from asgi_recorder._runtime.log import Faults

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_IDLE_SECONDS = 75.0
_GRACE_SECONDS = 5.0


class ReverseProxy:
    def __init__(self, upstream: Upstream, sinks: Sinks, feed: FeedServer, faults: Faults, is_private: bool) -> None:
        """`is_private` says that it listens on loopback alone."""
        self._upstream, self._sinks, self._feed, self._faults = upstream, sinks, feed, faults
        self._is_private, self._under_way = is_private, 0

    async def serve(self, listening: socket.socket, signals: list[int]) -> None:
        """Until `signals` gets a first entry. A second one ends the wait for the replies under way."""
        await (listener := Listener(self._serve_client, self._faults)).start(listening)
        while not signals:
            await asyncio.sleep(0.1)
        listener.stop_listening()
        await until(lambda: not self._under_way or len(signals) > 1, _GRACE_SECONDS)
        await listener.close()
        await self._feed.close()
        self._upstream.close()

    async def _serve_client(self, client: Stream) -> None:
        try:
            while request := await _read_in_time(client):
                if not await self._serve_request(client, request):
                    break
        except BadRequest as error:
            client.write(refusal(400, str(error)))
        await hang_up(client)

    async def _serve_request(self, client: Stream, request: Request) -> bool:
        """Returns whether the client may send another."""
        target = _path_and_query(request.target)
        path = unquote(target.partition(b"?")[0].decode(errors="replace"))
        if self._feed.serves(path):
            client.unread[:0] = request.raw
            client.hand_over(self._feed.protocol())
            return False
        if self._is_private and is_rebound(request):
            client.write(refusal(403, "A browser must reach this proxy by a local name, such as localhost."))
            return False
        # Before the recorder sees it, so that `/responses` below `/v1` is known for what it is.
        if not is_below(path, prefix := unquote(self._upstream.prefix)):
            target = quote(prefix).encode() + target
        if request.values(b"expect") == [b"100-continue"]:
            client.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        framing = Framing(request)
        head = request.describe(self._upstream.origin, target)._replace(client=client.peer)
        relay = Relay(client, request, head, self._sinks, framing)
        self._under_way += 1
        try:
            await self._relay(relay, request, request_head(request, target, self._upstream.authority))
            if relay.failure and not relay.reply.status and not client.has_ended:
                message = f"The upstream {head.scheme}://{self._upstream.authority} failed: {relay.failure}."
                start, body = error_reply(502, message)
                await relay.refuse(502, body)
                client.write(start if request.method == "HEAD" else start + body)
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
        try:
            await relay.carry(server, head)
        finally:
            if relay.reply.allows_reuse and request.body.is_done:
                self._upstream.keep(server)
            else:
                server.abort()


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


def is_rebound(request: Request) -> bool:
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
