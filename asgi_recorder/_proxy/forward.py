"""`run`'s proxy. The server gets the bytes that it would have got from the client, and the client those of the server.

A client's connection has one connection to a server, and each end passes to the other as it came. So nothing is tried
twice, and no time limit is ours.

With a recording to play, the server may be gone. So TLS to a host that is read ends here, whatever the client offers,
and the server is called only for a request that the recording does not answer.
"""

import asyncio
import base64
import contextlib
import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from asgi_recorder._capture.call import Head, Sinks
from asgi_recorder._common.failures import cause
from asgi_recorder._proxy.answering import answer
from asgi_recorder._proxy.authority import Authority
from asgi_recorder._proxy.client_hello import HANDSHAKE, ClientHello, read_hello
from asgi_recorder._proxy.connecting import while_waiting
from asgi_recorder._proxy.framing import refusal
from asgi_recorder._proxy.hosts import Hosts
from asgi_recorder._proxy.intercept import Interceptor, host_in
from asgi_recorder._proxy.played_socket import ProxyPlayer
from asgi_recorder._proxy.relay import Relay, hang_up, pipe, read_request
from asgi_recorder._proxy.requests import BadRequest, Origin, Request
from asgi_recorder._proxy.stream import Stream, wait_for
from asgi_recorder._proxy.user_proxies import LOGIN, TunnelRefused, UserProxies

_URL = re.compile(rb"(https?://[^/?]*)(.*)", re.IGNORECASE)
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_SILENCE_SECONDS = 2.0
_ASK_FOR_LOGIN = (b"proxy-authenticate", b'Basic realm="asgi-recorder run"')


class Playing(NamedTuple):
    player: ProxyPlayer
    authority: Authority


class ForwardProxy:
    def __init__(
        self,
        sinks: Sinks,
        hosts: Hosts,
        proxies: UserProxies,
        password: str,
        is_ours: Callable[[int], bool],
        player: ProxyPlayer | None = None,
    ) -> None:
        """`is_ours` tells whether a process of the run has a port, for clients that send no login, as browsers do."""
        self.sinks = sinks
        """With none, no more TLS is read."""
        self._password = password
        self.strangers = 0
        self._hosts, self._proxies, self._is_ours = hosts, proxies, is_ours
        self._interceptor = Interceptor(proxies.trust, hosts.unread)
        self._playing = player and Playing(player, proxies.trust.add_common_authority())

    def url(self, scheme: str, port: int) -> str:
        """The user's name tells which variable a client has read, and so which of the user's own it would have."""
        return f"http://{scheme}:{self._password}@127.0.0.1:{port}"

    async def serve(self, client: Stream) -> None:
        try:
            if (request := await read_request(client)) is None:
                return
            if (scheme := await self._admit(client, request)) is None:
                self.strangers += 1
                client.write(refusal(407, "This proxy serves one run alone.", _ASK_FOR_LOGIN))
            elif request.method == "CONNECT":
                await self._connect(client, request, scheme)
            else:
                await self._forward(client, request, scheme)
        except BadRequest as error:
            client.write(refusal(400, str(error)))
        except OSError:  # inside a tunnel, where there is no way to say more
            client.reset()
        await hang_up(client)

    async def serve_for(self, client: Stream, origin: Origin) -> None:
        """For a connection, without TLS, whose requests are meant for this server."""
        try:
            if request := await read_request(client):
                await self._forward(client, request, origin.scheme, origin)
        except BadRequest as error:
            client.write(refusal(400, str(error)))
        await hang_up(client)

    async def _is_played(self, client: Stream, request: Request, head: Head, origin: Origin) -> bool:
        connect = partial(self._proxies.open_stream, origin)
        return bool(self._playing and await answer(self._playing.player, self.sinks, client, request, head, connect))

    async def _admit(self, client: Stream, request: Request) -> str | None:
        login = request.header(LOGIN).partition(b" ")[2]
        for scheme in ("http", "https"):
            if secrets.compare_digest(login, base64.b64encode(f"{scheme}:{self._password}".encode())):
                return scheme
        usual = "https" if request.method == "CONNECT" else "http"
        return usual if await asyncio.to_thread(self._is_ours, client.peer[1]) else None

    # CONNECT.

    async def _connect(self, client: Stream, request: Request, scheme: str) -> None:
        origin = _origin(b"https://" + request.target)
        if self._playing and self._hosts.is_watched(origin):
            return await self._connect_without_server(client, origin, self._playing.authority)
        try:
            server = await while_waiting(client, self._proxies.open_tunnel(scheme, origin, request))
        except OSError as error:
            if self._playing and origin.port != 443:  # some clients ask for a tunnel for plain HTTP too
                return await self._connect_without_server(client, origin, None)
            if self._hosts.is_watched(origin):
                self._hosts.unreached[origin] = cause(error)
            status = error.status if isinstance(error, TunnelRefused) else 502
            return client.write(refusal(status, f"{origin.name}: {cause(error)}."))
        self._hosts.unreached.pop(origin, None)
        with contextlib.closing(server):
            client.write(_ESTABLISHED)
            if not await _begins_tls(client, server):
                return await self._relay_all(client, server, origin._replace(scheme="http"))
            if not self._hosts.is_watched(origin):
                traffic = self._hosts.traffic_of(origin)
                return await pipe(client, server, traffic.upload, traffic.download)
            if not (self.sinks and (hello := await _hello(client)) and self._interceptor.wants(origin, hello)):
                return await pipe(client, server)
            if context := await while_waiting(client, self._interceptor.check_server(server, origin, hello)):
                if await self._interceptor.greet_client(client, context, origin, hello):
                    await self._relay_all(client, server, origin)
                return None
        server = await while_waiting(client, self._proxies.open_tunnel(scheme, origin, request))
        with contextlib.closing(server):
            return await pipe(client, server)

    async def _connect_without_server(self, client: Stream, origin: Origin, authority: Authority | None) -> None:
        """With no `authority`, the server is known to be gone, and only plain HTTP can be served."""
        client.write(_ESTABLISHED)
        await asyncio.wait_for(client.peek(bool), None if authority else _SILENCE_SECONDS)
        if client.unread[:1] != HANDSHAKE[:1]:
            return await self.serve_for(client, origin._replace(scheme="http"))
        if not (authority and (hello := await _hello(client)) and (host := host_in(hello, origin))):
            return client.reset()
        self._interceptor.wants(origin, hello)  # it notes a client that cannot be served
        if await self._interceptor.greet_client(client, authority.context_for(host), origin, hello):
            await self.serve_for(client, origin)
        return None

    async def _relay_all(self, client: Stream, server: Stream, origin: Origin) -> None:
        """What is not HTTP, or not to be understood, passes too."""
        try:
            while request := await read_request(client, server):
                if await self._is_played(client, request, head := request.describe(origin, request.target), origin):
                    if client.is_closed:
                        return
                    continue
                relay = Relay(client, request, head, self.sinks)
                await relay.carry(server, request.raw)
                if not relay.reply.is_done:
                    break
        except BadRequest:
            if origin.scheme == "https":
                self._hosts.unread.setdefault(origin, "a client sent what is not valid HTTP/1.1")
        await pipe(client, server)

    # Requests with a whole URL, as for plain HTTP.

    async def _forward(self, client: Stream, first: Request, scheme: str, known: Origin | None = None) -> None:
        """`known` is the server for requests that name none."""
        request: Request | None = first
        last: tuple[Origin, Stream] | None = None
        with contextlib.ExitStack() as opened:
            while request:
                origin, target = _place(request, known)
                if await self._is_played(client, request, described := request.describe(origin, target), origin):
                    request = None if client.is_closed else await read_request(client)
                    continue
                relay = Relay(client, request, described, self.sinks)
                if not (last and last[0] == origin and last[1].is_idle):
                    opened.close()
                    try:
                        last = origin, await while_waiting(client, self._proxies.open_for_requests(scheme, origin))
                    except OSError as error:
                        # Any status of ours would look like the server's.
                        await relay.fail(cause(error))
                        return client.reset()
                    opened.callback(last[1].close)
                server, head = last[1], request.edited(target, {LOGIN: b"", b"proxy-connection": b""})
                if origin.scheme == "http" and (proxy := self._proxies.choose(scheme, origin)):
                    url = request.target if target != request.target else f"http://{origin.name}".encode() + target
                    head = request.edited(url, {LOGIN: proxy.login})
                await relay.carry(server, head)
                if not (relay.reply.keeps_alive and relay.reply.is_done and request.body.is_done) or client.is_closed:
                    return client.reset() if server.was_reset and not relay.reply.is_done else None
                request = await read_request(client)
        return None


def _place(request: Request, known: Origin | None) -> tuple[Origin, bytes]:
    """Its server, and its path with the query."""
    if url := _URL.fullmatch(request.target):
        return _origin(url[1]), url[2] if url[2].startswith(b"/") else b"/" + url[2]
    if known is None:
        raise BadRequest("This is a forward proxy: ask it for a whole URL.")
    return known, request.target


def _origin(url: bytes) -> Origin:
    try:
        return Origin.of(url.decode("ascii"))
    except ValueError:
        raise BadRequest("The request names no valid host and port.") from None


async def _begins_tls(client: Stream, server: Stream) -> bool:
    """In some protocols, such as SSH, the server speaks first."""
    while not (client.unread or server.unread or client.has_ended or server.has_ended):
        await wait_for(client, server)
    return client.unread[:1] == HANDSHAKE[:1]


async def _hello(client: Stream) -> ClientHello | None:
    with contextlib.suppress(ValueError):
        return await client.peek(read_hello)
    return None
