"""The client for asyncio and trio. `_sync.py` is the same, line for line, without `await`."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self, Unpack

import anyio
import httpx2

from asgi_recorder._record.record import Record
from asgi_recorder.client._errors import ClientError
from asgi_recorder.client._follower import Follower, Notice, OnGap, log_gap
from asgi_recorder.client._service import PROBE, Filters, Parameters, Service, checked_id, parameters, segment
from asgi_recorder.client._stream import chunks_of


class AsyncClient:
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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._is_own:
            await self._http.aclose()

    async def records(self, **filters: Unpack[Filters]) -> list[Record]:
        """All records that match, or the newest `limit`, oldest first, those in flight included."""
        return self._service.records(await self._get("", parameters(filters, wants_all=True), list))

    async def record(self, id: str) -> Record:
        """One record. Once it is evicted, this raises `ClientError` with the status 404."""
        return self._service.records(await self._get(segment(id), [], dict))[0]

    async def stats(self, **filters: Unpack[Filters]) -> dict[str, Any]:
        """The JSON of the feed's `stats` route."""
        stats: dict[str, Any] = await self._get("stats", parameters(filters), dict)
        return stats

    async def conversations(self, **filters: Unpack[Filters]) -> list[dict[str, Any]]:
        """The totals of each conversation in which any exchange matches, oldest first."""
        return self._service.conversations(await self._get("conversations", parameters(filters), list))

    async def conversation(self, id: str, *, turns: bool = False) -> dict[str, Any]:
        """The conversation of any exchange, with its `exchanges`. With `turns`, each has those that are new in it."""
        query = [("turns", "true")] if turns else []
        found: dict[str, Any] = await self._get(f"conversations/{segment(id)}", query, dict)
        return found

    async def changes(self, id: str, other: str | None = None) -> dict[str, Any]:
        """How an exchange's prompt differs from that of the one it continues, or of `other`, and how the cache did."""
        query = [] if other is None else [("against", checked_id(other))]
        found: dict[str, Any] = await self._get(f"{segment(id)}/changes", query, dict)
        return found

    def follow(
        self, *, include_existing: bool = False, on_gap: OnGap = log_gap, **filters: Unpack[Filters]
    ) -> "AsyncFollowing":
        """Records as they finish, for ever, as `Client.follow` gives them. `on_gap` is a plain function."""
        return AsyncFollowing(self._notices(parameters(filters), include_existing, live=False), on_gap)

    async def _locate(self) -> None:
        if len(self._service.candidates) > 1:
            with self._service.reaching():
                probe = await self._http.get(self._service.url(), params=(*PROBE,), headers=self._service.headers)
            self._service.settle(probe)

    async def _request(self, route: str, query: Parameters) -> httpx2.Request:
        await self._locate()
        return self._http.build_request(
            "GET", self._service.url(route), params=(*query,), headers=self._service.headers
        )

    @asynccontextmanager
    async def _open(self, request: httpx2.Request) -> AsyncIterator[httpx2.Response]:
        with self._service.reaching():
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if response.status_code != 200:
                    self._service.check(response, await response.aread())
                yield response

    async def _get(self, route: str, query: Parameters, kind: type) -> Any:
        async with self._open(await self._request(route, query)) as response:
            await response.aread()
        return self._service.value(response, kind)

    async def _notices(self, filters: Parameters, include_existing: bool, live: bool) -> AsyncGenerator[Notice, None]:
        await self._locate()
        follower = Follower(self._service, filters, include_existing, live)
        while not self._http.is_closed:
            failure = None
            try:
                async with self._open(follower.request(self._http)) as response, chunks_of(response) as chunks:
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


class AsyncFollowing:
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

    def __aiter__(self) -> Self:
        return self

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
