"""The user's own `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, through which we connect as the program would have."""

import base64
import contextlib
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from asgi_recorder._proxy.connecting import connect
from asgi_recorder._proxy.replies import HEAD_END, BadReply, ReplyParser
from asgi_recorder._proxy.requests import Origin, Request
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._proxy.tls import Tls
from asgi_recorder._proxy.trust import Trust

LOGIN = b"proxy-authorization"


class UserProxy(NamedTuple):
    origin: Origin
    login: bytes
    """A header's line, or nothing."""


class TunnelRefused(OSError):
    def __init__(self, proxy: UserProxy, status: int) -> None:
        super().__init__(f"the proxy {proxy.origin.address} refused the tunnel with status {status}")
        self.status = status


class UserProxies:
    def __init__(self, environ: Mapping[str, str], trust: Trust) -> None:
        """Raises `ValueError` for a proxy that cannot be used. Its message does not quote the proxy's password."""
        self.by_scheme = {scheme: _read(environ, scheme) for scheme in ("http", "https")}
        self._exceptions = entries_of(environ.get("no_proxy") or environ.get("NO_PROXY", ""))
        self.trust = trust

    def choose(self, scheme: str, origin: Origin) -> UserProxy | None:
        """`scheme` is that of the variable which the client has read."""
        return None if any(covers(entry, origin) for entry in self._exceptions) else self.by_scheme[scheme]

    async def open_tunnel(self, scheme: str, origin: Origin, request: Request) -> Stream:
        """A connection that leads to the server itself. `request` is a CONNECT."""
        if not (proxy := self.choose(scheme, origin)):
            return await connect(origin)
        server, reply = await self._connect(proxy.origin), ReplyParser(is_head=True)  # its reply has no body either
        with contextlib.ExitStack() as on_failure, contextlib.suppress(BadReply):
            on_failure.callback(server.abort)
            server.write(request.edited(request.target, {LOGIN: proxy.login}))
            if end := await server.peek(HEAD_END.search):
                reply.feed(server.take(end.end()))
            if 200 <= reply.status < 300:
                on_failure.pop_all()
                return server
        raise TunnelRefused(proxy, reply.status or 502)

    async def open_for_requests(self, scheme: str, origin: Origin) -> Stream:
        """For plain HTTP it may end at a proxy. Some clients, such as axios, leave their TLS to us."""
        if origin.scheme == "http":
            proxy = self.choose(scheme, origin)
            return await self._connect(proxy.origin if proxy else origin)
        return await self.open_stream(origin, scheme)

    async def open_stream(self, origin: Origin, scheme: str = "https") -> Stream:
        """A connection to the server itself, inside its TLS if it has any."""
        request = Request(f"CONNECT {origin.address} HTTP/1.1\r\nHost: {origin.address}\r\n\r\n".encode())
        server = await self.open_tunnel(scheme, origin, request)
        if origin.scheme == "https":
            await server.start_tls(Tls(self.trust.context, origin.host))
        return server

    async def _connect(self, origin: Origin) -> Stream:
        return await connect(origin, self.trust.context if origin.scheme == "https" else None)


def entries_of(no_proxy: str) -> list[str]:
    return no_proxy.replace(",", " ").split()


def covers(entry: str, origin: Origin) -> bool:
    """Whether an entry of `NO_PROXY` is for this server: `*`, a network, or a name or domain, perhaps with a port."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(origin.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    name = entry.lower().rpartition("://")[2].lstrip("*.")
    return entry == "*" or any(f".{one}".endswith(f".{name}") for one in (origin.host, origin.address))


def _read(environ: Mapping[str, str], scheme: str) -> UserProxy | None:
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    if (name := next((name for name in names if environ.get(name, "").strip()), None)) is None:
        return None
    url = environ[name].strip()
    try:
        parts = urlsplit(url := url if "://" in url else f"http://{url}")
        origin = Origin.of(url)
    except ValueError:
        raise ValueError(f"{name} is not an http:// or https:// proxy") from None
    user = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
    return UserProxy(origin, b"" if parts.username is None else b"Proxy-Authorization: Basic %b\r\n" % user)
