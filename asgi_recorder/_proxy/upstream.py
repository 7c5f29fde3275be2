"""The reverse proxy's connections to its one upstream, kept for reuse."""

import asyncio
from time import monotonic
from urllib.parse import urlsplit

import httpx2

from asgi_recorder._proxy.connecting import connect
from asgi_recorder._proxy.requests import Origin
from asgi_recorder._proxy.stream import Stream

_CONNECT_SECONDS = 10.0
_MAX_IDLE = 100
_IDLE_SECONDS = 4.0  # uvicorn and llama-server close an idle connection after five
_SHORTEST_TIMEOUT_SECONDS = 0.25  # an earlier close is one after each reply, and the next may come sooner
_MEMORY_SECONDS = 60.0


class Upstream:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.origin, self.authority, self.prefix = Origin.of(url), parts.netloc, parts.path.rstrip("/")
        self._tls = httpx2.create_ssl_context() if self.origin.scheme == "https" else None
        self._idle: list[tuple[Stream, float]] = []
        """Each with the time when its last reply ended."""
        self._safe_seconds, self._safe_until = _IDLE_SECONDS, 0.0
        """How long a connection may have been idle, given that the upstream has lately closed one sooner."""

    def reuse(self, can_repeat: bool) -> Stream | None:
        """An idle connection. A request that cannot be sent twice gets none that may be about to close."""
        now = monotonic()
        while self._idle:
            server, since = self._idle.pop()
            if not server.is_idle:
                idle = min(server.ended_at, now) - since
                if idle < _IDLE_SECONDS:
                    self._safe_seconds = idle / 2 if idle >= _SHORTEST_TIMEOUT_SECONDS else 0.0
                    self._safe_until = now + _MEMORY_SECONDS
            elif now - since < (_IDLE_SECONDS if can_repeat or now > self._safe_until else self._safe_seconds):
                return server
            server.abort()
        return None

    async def connect(self) -> Stream:
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await connect(self.origin, self._tls)

    def keep(self, server: Stream) -> None:
        self._idle.append((server, monotonic()))
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(0)[0].abort()

    def close(self) -> None:
        for server, _ in self._idle:
            server.abort()
