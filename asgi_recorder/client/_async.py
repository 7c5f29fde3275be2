"""The client for asyncio and trio."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

import anyio
import httpx2

from asgi_recorder._record.record import Record
from asgi_recorder._record.strict_filters import parameters_to_delete
from asgi_recorder._record.unreached import log_unreached
from asgi_recorder.client import _questions as questions
from asgi_recorder.client._errors import ClientError
from asgi_recorder.client._follower import Follower, Notice, OnGap, log_gap
from asgi_recorder.client._questions import Filters, Question, parameters
from asgi_recorder.client._service import Parameters, Service
from asgi_recorder.client._stream import chunks_of

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    make: Callable[Concatenate[Service, P], Question[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(make)
    async def ask(client: "AsyncClient", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        question = make(client._service, *arguments, **keywords)
        service = await client._locate()
        async with client._send(service.request(client._http, question.route, question.query)) as response:
            await response.aread()
        return question.read(service.value(response, question.kind))

    return ask


class AsyncClient(AbstractAsyncContextManager["AsyncClient"]):
    """`Client`, for `await`, `async for` and `async with`."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float | None = 30.0,
        http_client: httpx2.AsyncClient | None = None,
    ) -> None:
        self._service = Service(url, token)
        self._is_own = http_client is None
        self._http = http_client or httpx2.AsyncClient(timeout=timeout, trust_env=not self._service.is_local)

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._is_own:
            await self._http.aclose()

    records = _method(questions.records)
    record = _method(questions.record)
    list_media = _method(questions.list_media)
    media = _method(questions.media)
    stats = _method(questions.stats)
    runs = _method(questions.runs)
    run = _method(questions.run)
    conversations = _method(questions.conversations)
    conversation = _method(questions.conversation)
    changes = _method(questions.changes)
    context = _method(questions.context)
    findings = _method(questions.findings)

    async def delete(self, *, all: bool = False, dry_run: bool = False, **filters: Unpack[Filters]) -> int:
        """Removes the records that match, and gives their number, as `Client.delete` does."""
        chosen, service = parameters_to_delete(filters, all), await self._locate()
        async with self._send(service.deletion(self._http, chosen, dry_run)) as response:
            count, places = service.deleted(response)
        log_unreached(count, places, dry_run)
        return count

    def follow(
        self, *, include_existing: bool = False, on_gap: OnGap = log_gap, **filters: Unpack[Filters]
    ) -> "AsyncFollowing":
        """Records as they finish, for ever, as `Client.follow` gives them. `on_gap` is a plain function."""
        return AsyncFollowing(self._notices(parameters(filters), include_existing), on_gap)

    async def _locate(self) -> Service:
        if probe := self._service.probe(self._http):
            with self._service.reaching():
                self._service.settle(await self._http.send(probe))
        return self._service

    @asynccontextmanager
    async def _send(self, request: httpx2.Request) -> AsyncIterator[httpx2.Response]:
        with self._service.reaching():
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if response.status_code not in (200, 204):
                    raise self._service.refusal(response, await response.aread())
                yield response

    async def _notices(self, filters: Parameters, include_existing: bool) -> AsyncGenerator[Notice, None]:
        follower = Follower(await self._locate(), filters, include_existing, live=False)
        while not self._http.is_closed:
            failure = None
            try:
                async with self._send(follower.request(self._http)) as response, chunks_of(response) as chunks:
                    follower.open(response)
                    async for chunk in chunks:
                        for notice in follower.feed(chunk):
                            yield notice
                        if follower.is_due:
                            break
            except ClientError as error:
                failure = error
            for notice in follower.close(failure):
                yield notice
            await anyio.sleep(follower.delay)


class AsyncFollowing(AsyncIterator[Record]):
    """What `AsyncClient.follow` returns: an iterator of records, and a context manager that closes it."""

    def __init__(self, notices: AsyncGenerator[Notice, None], on_gap: OnGap) -> None:
        self._notices = notices
        self._on_gap = on_gap
        self._first: Notice | None = None

    async def __aenter__(self) -> Self:
        self._first = self._first or await anext(self._notices, None)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __anext__(self) -> Record:
        while True:
            notice, self._first = self._first or await anext(self._notices), None
            if notice.kind == "gap":
                self._on_gap(notice.value)
            elif notice.kind == "record":
                record: Record = notice.value
                return record

    async def aclose(self) -> None:
        self._first = None
        await self._notices.aclose()
