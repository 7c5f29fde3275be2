"""Transports for httpx2 that record the calls a program makes, as `outbound`.

openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder)))
"""

import threading
from typing import Any, Self

from asgi_recorder._common.extras import needs_extra
from asgi_recorder._recorder import Recorder

with needs_extra("client", "asgi_recorder.transport"):
    import httpx2

    from asgi_recorder._capture import outbound

__all__ = ["AsyncRecordingTransport", "RecordingTransport"]


class _Defaults:
    """The transports that a client would have had by itself. Given one of ours, it no longer reads HTTPS_PROXY."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._lock = threading.Lock()
        self._clients: dict[Any, Any] = {}

    def transport_for(self, request: httpx2.Request) -> Any:
        library = outbound.library_of(request)
        with self._lock:
            if library not in self._clients:
                # The limits of the openai and anthropic SDKs, ten times those of a bare client.
                limits = library.Limits(max_connections=1000, max_keepalive_connections=100)
                self._clients[library] = getattr(library, self._kind)(limits=limits)
            return self._clients[library]._transport_for_url(request.url)

    def release(self) -> list[Any]:
        with self._lock:
            clients, self._clients = self._clients, {}
        return list(clients.values())


class RecordingTransport(httpx2.BaseTransport):
    """Records the requests that `recorder` selects, and sends all through `transport`. Safe from many threads."""

    def __init__(self, recorder: Recorder, transport: httpx2.BaseTransport | None = None) -> None:
        _check(recorder, transport, "handle_request")
        self._capture = recorder._capture
        self._transport = transport
        self._defaults = _Defaults("Client")

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        transport: httpx2.BaseTransport = self._transport or self._defaults.transport_for(request)
        if (call := outbound.begin(self._capture, request)) is None:
            return transport.handle_request(request)
        with call.sending(is_async=False):
            response = transport.handle_request(request)
        call.receive(response, is_async=False)
        return response

    def __enter__(self) -> Self:
        if self._transport:
            self._transport.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        if self._transport:
            self._transport.__exit__(*details)
        else:
            self.close()

    def close(self) -> None:
        for owned in [self._transport] if self._transport else self._defaults.release():
            owned.close()


class AsyncRecordingTransport(httpx2.AsyncBaseTransport):
    """`RecordingTransport`, for an async client."""

    def __init__(self, recorder: Recorder, transport: httpx2.AsyncBaseTransport | None = None) -> None:
        _check(recorder, transport, "handle_async_request")
        self._capture = recorder._capture
        self._transport = transport
        self._defaults = _Defaults("AsyncClient")

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        transport: httpx2.AsyncBaseTransport = self._transport or self._defaults.transport_for(request)
        if (call := outbound.begin(self._capture, request)) is None:
            return await transport.handle_async_request(request)
        with call.sending(is_async=True):
            response = await transport.handle_async_request(request)
        call.receive(response, is_async=True)
        return response

    async def __aenter__(self) -> Self:
        if self._transport:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> None:
        if self._transport:
            await self._transport.__aexit__(*details)
        else:
            await self.aclose()

    async def aclose(self) -> None:
        for owned in [self._transport] if self._transport else self._defaults.release():
            await owned.aclose()


def _check(recorder: object, transport: object, method: str) -> None:
    if not isinstance(recorder, Recorder):
        raise TypeError(f"recorder must be a Recorder, not {type(recorder).__name__}")
    if transport is not None and not hasattr(transport, method):
        raise TypeError(f"transport must have {method}(), and {type(transport).__name__} has not")
