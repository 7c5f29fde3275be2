"""Hands the requests and responses of httpx2, or of classic httpx, to an exchange. Nothing here fails a call."""

import _thread
import contextlib
import functools
import sys
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2

from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight


def library_of(request: httpx2.Request) -> Any:
    """The two libraries have one design, but each accepts only its own classes."""
    return httpx2 if isinstance(request, httpx2.Request) else sys.modules["httpx"]


def begin(capture: Capture[InFlight], request: httpx2.Request) -> "Call | None":
    try:
        url = request.url
        port = url.port or (443 if url.scheme == "https" else 80)
        scope = {
            "type": "http",
            "method": request.method,
            "scheme": url.scheme,
            "server": (url.host, port),
            "root_path": "",
            "path": url.path,
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        upstream = f"[{url.host}]:{port}" if ":" in url.host else f"{url.host}:{port}"
        exchange = InFlight().begin(capture, scope, upstream) if capture.selects_outbound(scope) else None
    except Exception as error:
        capture.faults.report("internal", error)
        return None
    return None if exchange is None else Call(exchange, request)


class Call:
    """One try of one request. Send it inside `sending`, and pass what comes back to `receive`."""

    def __init__(self, exchange: InFlight, request: httpx2.Request) -> None:
        self.exchange = exchange
        self._request = request
        # A response that is dropped unclosed still ends its record.
        self._finalizer = weakref.finalize(self, _end_abandoned, exchange)
        self._finalizer.atexit = False

    @contextlib.contextmanager
    def sending(self, is_async: bool) -> Iterator[None]:
        request, library = self._request, library_of(self._request)
        original = tee = request.stream
        if isinstance(original, library.ByteStream):
            self.exchange.request_data(bytes(b"".join(original)), True)
        else:
            tee = request.stream = _stream_class(_AsyncUpload if is_async else _Upload, library)(original, self)
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise
        finally:
            if request.stream is tee:
                request.stream = original

    def receive(self, response: httpx2.Response, is_async: bool) -> None:
        headers = response.headers.raw
        if not response.is_stream_consumed:
            self.exchange.response_start(response.status_code, headers)
            kind = _stream_class(_AsyncDownload if is_async else _Download, library_of(self._request))
            response.stream = kind(response.stream, self)
            return
        # A mock or a cache has read the body already, and so decoded it.
        headers = [(name, value) for name, value in headers if name.lower() != b"content-encoding"]
        self.exchange.response_start(response.status_code, headers)
        with contextlib.suppress(RuntimeError):
            self.take(response.content)
        self.end(complete=True)

    def take(self, chunk: bytes) -> None:
        # Drained before the caller has the chunk, since the time that the caller then takes is not the model's.
        if self.exchange.response_data(bytes(chunk)):
            self.exchange.drain()

    def end(self, error: BaseException | None = None, complete: bool = False) -> None:
        """A cancellation or an interrupt is the caller leaving, not a failure."""
        if self._finalizer.detach():
            self.exchange.end(complete, _for_record(error) if isinstance(error, Exception) else None)


def _for_record(error: Exception) -> Exception:
    """h11 quotes a header that it refuses, whatever its name. Many network errors have no message."""
    message = ""
    with contextlib.suppress(Exception):
        message = str(error)
    if type(error).__name__ == "LocalProtocolError":
        message = message.partition(" b'")[0].partition(' b"')[0]
    stand_in: Exception = _error_class(type(error).__name__)(message or type(error).__name__)
    return stand_in


def _end_abandoned(exchange: InFlight) -> None:
    # The garbage collector may have interrupted code that holds one of our locks, or those of `threading`.
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(exchange.end, ())


@functools.lru_cache(64)
def _error_class(name: str) -> Any:
    return type(name, (Exception,), {})


@functools.cache
def _stream_class(tee: type, library: Any) -> Any:
    return type(tee.__name__, (tee, library.AsyncByteStream if hasattr(tee, "aclose") else library.SyncByteStream), {})


class _Tee:
    def __init__(self, stream: Any, call: Call) -> None:
        self._stream = stream
        self._call = call


class _Upload(_Tee):
    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            self._call.exchange.request_data(bytes(chunk), False)
            yield chunk
        self._call.exchange.request_data(b"", True)

    def close(self) -> None:
        self._stream.close()


class _AsyncUpload(_Tee):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async with _iterating(self._stream) as chunks:
            async for chunk in chunks:
                self._call.exchange.request_data(bytes(chunk), False)
                yield chunk
        self._call.exchange.request_data(b"", True)

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Download(_Tee):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                self._call.take(chunk)
                yield chunk
        except BaseException as error:
            self._call.end(error)
            raise
        self._call.end(complete=True)

    def close(self) -> None:
        self._call.end()
        self._stream.close()


class _AsyncDownload(_Tee):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async with _iterating(self._stream) as chunks:
                async for chunk in chunks:
                    self._call.take(chunk)
                    yield chunk
        except BaseException as error:
            self._call.end(error)
            raise
        self._call.end(complete=True)

    async def aclose(self) -> None:
        self._call.end()
        await self._stream.aclose()


def _iterating(stream: Any) -> contextlib.AbstractAsyncContextManager[Any]:
    chunks = aiter(stream)
    return contextlib.aclosing(chunks) if hasattr(chunks, "asend") else contextlib.nullcontext(chunks)
