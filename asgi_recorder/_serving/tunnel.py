"""An upstream that is reached through the HTTP proxy that `HTTPS_PROXY` or `HTTP_PROXY` names."""

import asyncio
import base64
import contextlib
import ipaddress
import ssl
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from asgi_recorder._common.addresses import is_loopback
from asgi_recorder._common.http_client import CONNECT_SECONDS, Connection, connect
from asgi_recorder._serving.failures import cause
from asgi_recorder._serving.upstream import Upstream


def upstream_for(url: str, environ: Mapping[str, str]) -> Upstream:
    """Raises `ValueError` for a proxy that cannot be used. Its message does not quote the proxy's password."""
    parts = urlsplit(url)
    names = (f"{parts.scheme}_proxy", f"{parts.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    name = next((name for name in names if environ.get(name, "").strip()), None)
    host, exceptions = parts.hostname or "", environ.get("no_proxy") or environ.get("NO_PROXY", "")
    address = f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
    if name is None or (parts.scheme == "http" and is_loopback(host)) or _is_in_network(host, exceptions):
        return Upstream(url)
    if proxy_bypass_environment(address, {"no": exceptions.strip().replace("*.", ".")}):
        return Upstream(url)
    proxy = environ[name].strip()
    with contextlib.suppress(ValueError):
        via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if via.scheme == "http" and via.hostname:
            user = None if via.username is None else f"{unquote(via.username)}:{unquote(via.password or '')}"
            return _BehindProxy(url, via.hostname, via.port or 80, user)
    raise ValueError(f"{name} is not an http:// proxy")


def _is_in_network(host: str, exceptions: str) -> bool:
    for entry in exceptions.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False


class _BehindProxy(Upstream):
    def __init__(self, url: str, host: str, port: int, user: str | None) -> None:
        super().__init__(url)
        self._proxy = host, port
        self._login = [b"proxy-authorization: Basic " + base64.b64encode(user.encode())] if user else []
        if not self.is_https:
            self.target_prefix, self.own_headers = self.origin.encode(), self._login

    async def _open(self) -> Connection:
        tls = self.load_tls()
        try:
            connection = await connect(*self._proxy)
        except OSError as error:
            reason = cause(error)
        else:
            return await self._tunnel(connection, tls) if tls else connection
        raise OSError(f"the proxy {self._proxy[0]}:{self._proxy[1]} cannot be reached: {reason}")

    async def _tunnel(self, connection: Connection, tls: ssl.SSLContext) -> Connection:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            async with asyncio.timeout(CONNECT_SECONDS):
                address = self.address.encode()
                connection.begin(is_head=True)  # the reply to CONNECT has no body either
                lines = [b"CONNECT %s HTTP/1.1" % address, b"host: " + address, *self._login]
                connection.write(b"\r\n".join(lines) + b"\r\n\r\n")
                while not (connection.status or connection.is_closed):
                    await connection.wait()
                if not 200 <= connection.status < 300:
                    answer = f"status {connection.status}" if connection.status else connection.failure
                    raise OSError(f"the proxy {self._proxy[0]}:{self._proxy[1]} refused the tunnel: {answer}")
                connection.begin()
                await connection.start_tls(tls, self.host)
            on_failure.pop_all()
        return connection
