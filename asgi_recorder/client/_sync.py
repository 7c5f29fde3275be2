"""The client that blocks. `_async.py` is the same, line for line, with `await`."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self, Unpack

import httpx2

from asgi_recorder._record.record import Record
from asgi_recorder.client._errors import ClientError
from asgi_recorder.client._follower import Follower, Notice, OnGap, log_gap
from asgi_recorder.client._service import PROBE, Filters, Parameters, Service, checked_id, parameters, segment


class Client:
    """Reads the feed of a running service.

    `url` is the service's, its feed's or its dashboard's; the default is `ASGI_RECORDER_URL`, then
    `http://127.0.0.1:8000`. `token` defaults to `ASGI_RECORDER_TOKEN`, then, for a loopback URL, the generated one.
    An `http_client` of your own brings its timeout and TLS settings, and is left open.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float | None = 30.0,
        http_client: httpx2.Client | None = None,
    ) -> None:
        self._service = Service(url, token)
        self._is_own = http_client is None
        # HTTP_PROXY must not be handed the token of a local service.
        self._http = http_client or httpx2.Client(timeout=timeout, trust_env=not self._service.is_local)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._is_own:
            self._http.close()

    def records(self, **filters: Unpack[Filters]) -> list[Record]:
        """All records that match, or the newest `limit`, oldest first, those in flight included."""
        return self._service.records(self._get("", parameters(filters, wants_all=True), list))

    def record(self, id: str) -> Record:
        """One record. Once it is evicted, this raises `ClientError` with the status 404."""
        return self._service.records(self._get(segment(id), [], dict))[0]

    def stats(self, **filters: Unpack[Filters]) -> dict[str, Any]:
        """The JSON of the feed's `stats` route."""
        stats: dict[str, Any] = self._get("stats", parameters(filters), dict)
        return stats

    def conversations(self, **filters: Unpack[Filters]) -> list[dict[str, Any]]:
        """The totals of each conversation in which any exchange matches, oldest first."""
        return self._service.conversations(self._get("conversations", parameters(filters), list))

    def conversation(self, id: str, *, turns: bool = False) -> dict[str, Any]:
        """The conversation of any exchange, with its `exchanges`. With `turns`, each has those that are new in it."""
        query = [("turns", "true")] if turns else []
        found: dict[str, Any] = self._get(f"conversations/{segment(id)}", query, dict)
        return found

    def changes(self, id: str, other: str | None = None) -> dict[str, Any]:
        """How an exchange's prompt differs from that of the one it continues, or of `other`, and how the cache did."""
        query = [] if other is None else [("against", checked_id(other))]
        found: dict[str, Any] = self._get(f"{segment(id)}/changes", query, dict)
        return found

    def follow(
        self, *, include_existing: bool = False, on_gap: OnGap = log_gap, **filters: Unpack[Filters]
    ) -> "Following":
        """Records as they finish, for ever. It reconnects by itself, and then misses and repeats none.

        `on_gap` is given the number of records that were evicted unread, or `None` if that is unknown, as after a
        restart. By default a warning is logged. In a `with` block the subscription has begun on entry.
        """
        return Following(self._notices(parameters(filters), include_existing, live=False), on_gap)

    def _locate(self) -> None:
        if len(self._service.candidates) > 1:
            with self._service.reaching():
                probe = self._http.get(self._service.url(), params=(*PROBE,), headers=self._service.headers)
            self._service.settle(probe)

    def _request(self, route: str, query: Parameters) -> httpx2.Request:
        self._locate()
        return self._http.build_request(
            "GET", self._service.url(route), params=(*query,), headers=self._service.headers
        )

    @contextmanager
    def _open(self, request: httpx2.Request) -> Iterator[httpx2.Response]:
        with self._service.reaching(), closing(self._http.send(request, stream=True)) as response:
            if response.status_code != 200:
                self._service.check(response, response.read())
            yield response

    def _get(self, route: str, query: Parameters, kind: type) -> Any:
        with self._open(self._request(route, query)) as response:
            response.read()
        return self._service.value(response, kind)

    def _notices(self, filters: Parameters, include_existing: bool, live: bool) -> Generator[Notice, None, None]:
        self._locate()
        follower = Follower(self._service, filters, include_existing, live)
        while not self._http.is_closed:
            failure = None
            try:
                with self._open(follower.request(self._http)) as response:
                    follower.open(response)
                    for chunk in response.iter_bytes():
                        yield from follower.feed(chunk)
                        if follower.is_due:
                            break
            except ClientError as error:
                failure = error
            yield from follower.close(failure)
            time.sleep(follower.delay)


class Following:
    """What `Client.follow` returns: an iterator of records, and a context manager that closes it."""

    def __init__(self, notices: Generator[Notice, None, None], on_gap: OnGap) -> None:
        self._notices = notices
        self._on_gap = on_gap
        self._first: Notice | None = None

    def __enter__(self) -> Self:
        self._first = self._first or next(self._notices, None)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record:
        while True:
            notice, self._first = self._first or next(self._notices), None
            if notice.kind == "gap":
                self._on_gap(notice.value)
            elif notice.kind == "record":
                record: Record = notice.value
                return record

    def close(self) -> None:
        self._first = None
        self._notices.close()
