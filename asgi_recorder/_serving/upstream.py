"""The proxy's connections to its one upstream, kept for reuse."""

import ssl
from time import monotonic
from urllib.parse import urlsplit

import httpx2

from asgi_recorder._common.http_client import Connection, connect

_MAX_UNREAD_BYTES = 256 * 1024
_MAX_IDLE = 100
_IDLE_SECONDS = 4.0  # uvicorn and llama-server close an idle connection after five
_SHORTEST_TIMEOUT_SECONDS = 0.25  # an earlier close is one after each reply, and the next may come sooner
_MEMORY_SECONDS = 60.0


class Upstream:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.authority = parts.netloc.encode()
        self.prefix = parts.path.rstrip("/")
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if parts.scheme == "https" else 80)
        self.address = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        self.target_prefix, self.own_headers = b"", list[bytes]()
        """What an HTTP proxy on the way needs before each request's path, and among its header lines."""
        self.is_https = parts.scheme == "https"
        self._tls: ssl.SSLContext | None = None
        self._idle: list[tuple[Connection, float]] = []
        """Each with the time when its last reply ended."""
        self._safe_seconds, self._safe_until = _IDLE_SECONDS, 0.0
        """How long a connection may have been idle, given that the upstream has lately closed one sooner."""

    def load_tls(self) -> ssl.SSLContext | None:
        """Not in the constructor: it is slow, and most of `run`'s upstreams are never called."""
        if self.is_https and not self._tls:
            self._tls = httpx2.create_ssl_context()
        return self._tls

    def reuse(self, can_repeat: bool) -> Connection | None:
        """An idle connection. A request that cannot be sent twice gets none that may be about to close."""
        now = monotonic()
        while self._idle:
            connection, since = self._idle.pop()
            if connection.is_readable:
                idle = min(connection.closed_at, now) - since
                if idle < _IDLE_SECONDS:
                    self._safe_seconds = idle / 2 if idle >= _SHORTEST_TIMEOUT_SECONDS else 0.0
                    self._safe_until = now + _MEMORY_SECONDS
            elif now - since < (_IDLE_SECONDS if can_repeat or now > self._safe_until else self._safe_seconds):
                return connection
            connection.close()
        return None

    async def connect(self) -> Connection:
        connection = await self._open()
        connection.max_unread_bytes = _MAX_UNREAD_BYTES
        return connection

    async def _open(self) -> Connection:
        return await connect(self.host, self.port, self.load_tls())

    def release(self, connection: Connection) -> None:
        if not connection.is_reusable:
            return connection.close()
        self._idle.append((connection, monotonic()))
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(0)[0].close()
        return None

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()
