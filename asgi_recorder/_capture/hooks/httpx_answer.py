"""Gives a recorded reply to a client of httpx2 or classic httpx."""

import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ..call import Answer
from .answers import BROKEN, TIMED_OUT, raw_headers


class AnsweredClient:
    """Stands for a client during one try, and is its transport.

    So the client's own code still takes the cookies and times the reply, and other threads see no change to it.
    """

    def __init__(self, client: Any, library: Any, answer: Answer) -> None:
        self._client, self._library, self._answer = client, library, answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _transport_for_url(self, url: object) -> Any:
        transport = self._client._transport_for_url(url)
        return transport._recording_from(self) if hasattr(type(transport), "_recording_from") else self

    def handle_request(self, request: Any) -> Any:
        library, answer, error = self._library, self._answer, None
        if answer.failure == "timeout":
            error = library.ReadTimeout(TIMED_OUT)
        elif answer.failure or not answer.status:
            error = (library.RemoteProtocolError if answer.status else library.ConnectError)(BROKEN)
        if error and not answer.status:
            raise error
        stream = _stream_class(library)(answer.chunks, error)
        return library.Response(answer.status, headers=raw_headers(answer), stream=stream)

    async def handle_async_request(self, request: Any) -> Any:
        return self.handle_request(request)


@functools.cache
def _stream_class(library: Any) -> Any:
    return type("RecordedStream", (_Stream, library.SyncByteStream, library.AsyncByteStream), {})


class _Stream:
    def __init__(self, chunks: list[bytes], error: Exception | None) -> None:
        self._chunks, self._error = chunks, error

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
