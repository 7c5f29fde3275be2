"""Transports for httpx2 that record the calls a program makes, as `outbound`.

openai.AsyncOpenAI(http_client=openai.DefaultAsyncHttpxClient(transport=AsyncRecordingTransport(recorder)))
"""

import copy
import threading
from typing import Any, Generic, Self, TypeVar

from asgi_recorder._capture import outbound
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._capture.inbound import Inbound
from asgi_recorder._common.addresses import TCP_KEEPALIVE
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._recorder import Recorder
from asgi_recorder._runtime.process import renew_after_fork

with needs_extra("client", "asgi_recorder.transport"):
    import httpx2

__all__ = ["AsyncRecordingTransport", "RecordingTransport"]

T = TypeVar("T")

Inbound.are_calls_recorded = True  # from now on, since a handler may make the first transport


class _Recording(Generic[T]):
    """Given one of our transports, a client no longer reads HTTPS_PROXY. So it gets those that it would have had."""

    _PREFIX, _METHOD = "", "handle_request"
    """How the library's classes begin, and what a transport to wrap must have."""

    def __init__(self, recorder: Recorder, transport: T | None = None) -> None:
        if not isinstance(recorder, Recorder):
            raise TypeError(f"recorder must be a Recorder, not {type(recorder).__name__}")
        if transport is not None and not hasattr(transport, self._METHOD):
            raise TypeError(f"transport must have {self._METHOD}(), and {type(transport).__name__} has not")
        self._sinks, self._transport = [CaptureSink(recorder._parts.capture)], transport
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        """A child must not share its parent's connections."""
        self._lock = threading.Lock()
        self._clients: dict[Any, Any] = {}
        """One of each library. It sends nothing, but knows the proxies and holds the transports."""

    def _transport_for(self, request: httpx2.Request) -> T:
        if self._transport:
            return self._transport
        library = outbound.library_of(request)
        with self._lock:
            if library not in self._clients:
                # The limits of the openai and anthropic SDKs, ten times those of a bare client.
                limits = library.Limits(max_connections=1000, max_keepalive_connections=100)
                direct = getattr(library, f"{self._PREFIX}HTTPTransport")(limits=limits, socket_options=TCP_KEEPALIVE)
                self._clients[library] = getattr(library, f"{self._PREFIX}Client")(limits=limits)
                self._clients[library]._transport = direct  # as an argument, it would turn the proxies off
            chosen: T = self._clients[library]._transport_for_url(request.url)
        return chosen

    def _recording_from(self, source: Any) -> Self:
        """A copy that records what `source` replies. Playback sends an answered call through it."""
        twin, inner = copy.copy(self), self._transport
        twin._transport = inner._recording_from(source) if isinstance(inner, _Recording) else source
        return twin

    def _release(self) -> list[T]:
        with self._lock:
            clients, self._clients = self._clients, {}
        return [self._transport] if self._transport else list(clients.values())


class RecordingTransport(_Recording[httpx2.BaseTransport], httpx2.BaseTransport):
    """Records the requests that `recorder` selects, and sends all through `transport`. Safe from many threads."""

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        transport = self._transport_for(request)
        with outbound.Sending(self._sinks, request, is_async=False) as sending:
            return sending.receive(transport.handle_request(request))

    def __enter__(self) -> Self:
        if self._transport:
            self._transport.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        for owned in self._release():
            owned.__exit__(*details)

    def close(self) -> None:
        for owned in self._release():
            owned.close()


class AsyncRecordingTransport(_Recording[httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport):
    """`RecordingTransport`, for an async client."""

    _PREFIX, _METHOD = "Async", "handle_async_request"

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        transport = self._transport_for(request)
        with outbound.Sending(self._sinks, request, is_async=True) as sending:
            return sending.receive(await transport.handle_async_request(request))

    async def __aenter__(self) -> Self:
        if self._transport:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> None:
        for owned in self._release():
            await owned.__aexit__(*details)

    async def aclose(self) -> None:
        for owned in self._release():
            await owned.aclose()
