"""Any event stream as an iterator of typed values."""

import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, closing
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import httpx2

from asgi_recorder._common import jsonlib, sse
from asgi_recorder.client._errors import MAX_ERROR_BYTES, StreamError, explanation

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)  # `typing` has defaults from Python 3.13
else:
    T = TypeVar("T")

_ERROR_EVENTS = ("error", "response.failed")


class _Reader(Generic[T]):
    """All of a stream but its I/O."""

    def __init__(
        self,
        response: httpx2.Response,
        cast_to: type[T] | Callable[[Any], T] | None = None,
        *,
        events: Collection[str] | None = None,
        max_event_bytes: int = sse.MAX_EVENT_BYTES,
    ) -> None:
        self.response = response
        self.event = "message"
        """The name of the event that gave the latest value."""
        self.last_event_id: str | None = None
        self.done = False
        """Whether the stream ended with `[DONE]`."""
        self._cast_to = cast_to
        self._convert = _converter(cast_to)
        self._events = (events,) if isinstance(events, str) else events
        self._max_event_bytes = max_event_bytes
        self._decoder = sse.Decoder(max_event_bytes)
        self._is_refused = not response.is_success
        self._is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._start = bytearray()  # kept until the reply proves to be a stream
        self._iterator = self._read()

    def _read(self) -> Any:
        """A generator of the values."""
        raise NotImplementedError

    def _feed(self, chunk: bytes) -> Iterator[T]:
        if self._is_refused or not self._is_stream:
            self._start += chunk[: MAX_ERROR_BYTES - len(self._start)]
        if self._is_refused:
            if len(self._start) == MAX_ERROR_BYTES:
                self._finish()
            return
        for event in self._decoder.feed(chunk):
            if event is None:
                raise StreamError(f"An event is larger than max_event_bytes ({self._max_event_bytes}).")
            self._is_stream = True
            self.event, self.last_event_id = event.name or "message", event.id
            if event.data.strip() == b"[DONE]":
                self.done = True
                return
            yield from self._values(event.data)
        self.last_event_id = self._decoder.last_id

    def _values(self, data: bytes) -> Iterator[Any]:
        try:
            value, is_json = jsonlib.loads_as_python(data), True
        except ValueError:
            value, is_json = data.decode(errors="replace"), False
        is_error = isinstance(value, dict) and (value.get("error") or value.get("type") in _ERROR_EVENTS)
        if is_error or self.event in _ERROR_EVENTS:
            raise StreamError(explanation(data) or "The stream sent an error.", body=value)
        if self._events is not None and self.event not in self._events:
            return
        if self._cast_to is None:
            yield value
        elif self._cast_to is str:
            yield data.decode(errors="replace")
        elif is_json:
            yield self._convert(value)
        elif data.strip():
            raise StreamError(f"An event's data is not JSON: {explanation(data)}", body=value)

    def _finish(self) -> None:
        if self._is_refused or (self._start and not self._is_stream and not sse.looks_like_stream(bytes(self._start))):
            body, status = bytes(self._start), self.response.status_code
            what = f"The server answered {status}" + ("" if self._is_refused else ", but not with an event stream")
            raise StreamError(f"{what}: {explanation(body)}", status, jsonlib.loads_object(body) or explanation(body))


class Stream(_Reader[T], Iterator[T], AbstractContextManager["Stream[T]"]):
    """The values of an event stream, until `[DONE]` or its end. The response is closed however the stream ends.

    `cast_to` is a pydantic model, a dataclass, any function of the JSON value, or `str` for the data as it is.
    Without it, values are JSON where they can be, and text otherwise. `events` keeps only events of those names.
    """

    def __next__(self) -> T:
        value: T = next(self._iterator)
        return value

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._iterator.close()
        self.response.close()

    def _read(self) -> Generator[T, None, None]:
        with closing(self.response):
            for chunk in self.response.iter_bytes():
                yield from self._feed(chunk)
                if self.done:
                    return
            self._finish()


class AsyncStream(_Reader[T], AsyncIterator[T], AbstractAsyncContextManager["AsyncStream[T]"]):
    """`Stream`, for `async for` and `async with`."""

    async def __anext__(self) -> T:
        value: T = await anext(self._iterator)
        return value

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._iterator.aclose()
        await self.response.aclose()

    async def _read(self) -> AsyncGenerator[T, None]:
        async with aclosing(self.response), chunks_of(self.response) as chunks:
            async for chunk in chunks:
                for value in self._feed(chunk):
                    yield value
                if self.done:
                    return
            self._finish()


def chunks_of(response: httpx2.Response) -> aclosing[AsyncGenerator[bytes, None]]:
    chunks: Any = response.aiter_bytes()
    return aclosing(chunks)


def _converter(cast_to: Any) -> Any:
    if convert := getattr(cast_to, "model_validate", None) or getattr(cast_to, "from_dict", None):
        return convert
    if dataclasses.is_dataclass(cast_to) and isinstance(cast_to, type):
        names = {field.name for field in dataclasses.fields(cast_to) if field.init}
        return lambda value: cast_to(**{name: item for name, item in value.items() if name in names})
    return cast_to
