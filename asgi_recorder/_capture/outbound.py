"""Hands the requests and responses of httpx2, or of classic httpx, to a `Call`. Nothing here fails a call."""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self, TypeVar

from .call import Call, Head, Sinks, begin, claiming

R = TypeVar("R")


def library_of(request: object) -> Any:
    """The two libraries have one design, but each accepts only its own classes."""
    httpx2 = sys.modules.get("httpx2")
    return httpx2 if isinstance(request, getattr(httpx2, "Request", ())) else sys.modules["httpx"]


def head_of(request: Any, proxy: tuple[str, int | None] | None = None) -> Head:
    url, headers = request.url, [(name.lower(), value) for name, value in request.headers.raw]
    return Head(request.method, url.scheme, url.host, url.port, url.path, url.query, headers, proxy)


class Sending:
    """One try of one request. Send it inside this block, and pass what comes back to `receive`."""

    def __init__(self, sinks: Sinks, request: Any, is_async: bool, proxy: tuple[str, int | None] | None = None) -> None:
        self._sinks, self._request, self._is_async, self._proxy = sinks, request, is_async, proxy
        self._call: Call | None = None
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            head = head_of(self._request, self._proxy)
            self._call = begin(self._sinks, head)
            self._undo.enter_context(claiming(self._sinks, head))
        except Exception as error:
            for sink in self._sinks:
                sink.report(error)
        if self._call:
            self._call.guard(self._take_body, self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._call and error is not None:
            self._call.request_cut()
            self._call.end(error)
        self._undo.close()

    def receive(self, response: R) -> R:
        if self._call:
            self._call.guard(self._take_response, self._call, response)
        return response

    def _take_body(self, call: Call) -> None:
        def end(error: BaseException | None = None, complete: bool = False) -> None:
            if complete:
                call.request_data(b"", True)

        def restore() -> None:
            if request.stream is tee:
                request.stream = stream

        request, stream, library = self._request, self._request.stream, library_of(self._request)
        if isinstance(stream, library.ByteStream):
            call.request_data(b"".join(stream), True)
        elif isinstance(stream, library.AsyncByteStream if self._is_async else library.SyncByteStream):
            take = functools.partial(call.request_data, is_last=False)
            request.stream = tee = _tee_class(library, self._is_async)(stream, take, end)
            self._undo.callback(restore)

    def _take_response(self, call: Call, response: Any) -> None:
        call.request_cut()
        # A mock or a cache has read the body already, and so decoded it.
        call.response_start(response.status_code, response.headers.raw, is_decoded=response.is_stream_consumed)
        if response.is_stream_consumed:
            with contextlib.suppress(RuntimeError):
                call.response_data(response.content)
            call.end(complete=True)
        else:
            tee = _tee_class(library_of(self._request), self._is_async)
            response.stream = tee(response.stream, call.response_data, call.end)


@functools.cache
def _tee_class(library: Any, is_async: bool) -> Any:
    return type("Tee", (_AsyncTee, library.AsyncByteStream) if is_async else (_SyncTee, library.SyncByteStream), {})


class _Tee:
    def __init__(self, stream: Any, take: Callable[[bytes], None], end: Callable[..., None]) -> None:
        """`end` is called as `Call.end` is."""
        self._stream, self._take, self._end = stream, take, end

    def __getattr__(self, name: str) -> Any:
        """httpx2 reads a response's `elapsed` from its stream."""
        return getattr(object.__getattribute__(self, "_stream"), name)


class _SyncTee(_Tee):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                self._take(chunk)
                yield chunk
        except BaseException as error:
            self._end(error)
            raise
        self._end(complete=True)

    def close(self) -> None:
        self._end()
        self._stream.close()


class _AsyncTee(_Tee):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            chunks = aiter(self._stream)
            async with contextlib.aclosing(chunks) if hasattr(chunks, "asend") else contextlib.nullcontext():
                async for chunk in chunks:
                    self._take(chunk)
                    yield chunk
        except BaseException as error:
            self._end(error)
            raise
        self._end(complete=True)

    async def aclose(self) -> None:
        self._end()
        await self._stream.aclose()
