"""The client that blocks."""

import functools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Concatenate, ParamSpec, Self, TypeVar, Unpack

import httpx2

from asgi_recorder._record.record import Record
from asgi_recorder._record.strict_filters import parameters_to_delete
from asgi_recorder._record.unreached import log_unreached
from asgi_recorder.client import _questions as questions
from asgi_recorder.client._errors import ClientError
from asgi_recorder.client._follower import Follower, Notice, OnGap, log_gap
from asgi_recorder.client._questions import Filters, Question, parameters
from asgi_recorder.client._service import Parameters, Service

P = ParamSpec("P")
T = TypeVar("T")


class Connection:
    """The requests to one feed, for `Client` and the command line. What fails raises `ClientError`."""

    def __init__(
        self, url: str | None, token: str | None, timeout: float | None = 30.0, http: httpx2.Client | None = None
    ) -> None:
        self.service = Service(url, token)
        self._is_own = http is None
        # HTTP_PROXY must not be handed the token of a local service.
        self._http = http or httpx2.Client(timeout=timeout, trust_env=not self.service.is_local)

    def close(self) -> None:
        if self._is_own:
            self._http.close()

    def locate(self) -> Service:
        if probe := self.service.probe(self._http):
            with self.service.reaching():
                self.service.settle(self._http.send(probe))
        return self.service

    def open(self, route: str, query: Parameters) -> AbstractContextManager[httpx2.Response]:
        return self._send(self.locate().request(self._http, route, query))

    def get(self, route: str, query: Parameters) -> httpx2.Response:
        with self.open(route, query) as response:
            response.read()
        return response

    def delete(self, filters: Parameters, is_dry_run: bool) -> tuple[int, list[str]]:
        with self._send(self.locate().deletion(self._http, filters, is_dry_run)) as response:
            return self.service.deleted(response)

    def notices(self, filters: Parameters, include_existing: bool, live: bool) -> Generator[Notice, None, None]:
        follower = Follower(self.locate(), filters, include_existing, live)
        while not self._http.is_closed:
            failure = None
            try:
                with self._send(follower.request(self._http)) as response:
                    follower.open(response)
                    for chunk in response.iter_bytes():
                        yield from follower.feed(chunk)
                        if follower.is_due:
                            break
            except ClientError as error:
                failure = error
            yield from follower.close(failure)
            time.sleep(follower.delay)

    @contextmanager
    def _send(self, request: httpx2.Request) -> Iterator[httpx2.Response]:
        with self.service.reaching(), closing(self._http.send(request, stream=True)) as response:
            if response.status_code not in (200, 204):
                raise self.service.refusal(response, response.read())
            yield response


def _method(make: Callable[Concatenate[Service, P], Question[T]]) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(make)
    def ask(client: "Client", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        connection = client._connection
        question = make(connection.service, *arguments, **keywords)
        return question.read(connection.service.value(connection.get(question.route, question.query), question.kind))

    return ask


class Client(AbstractContextManager["Client"]):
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
        self._connection = Connection(url, token, timeout, http_client)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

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

    def delete(self, *, all: bool = False, dry_run: bool = False, **filters: Unpack[Filters]) -> int:
        """Removes the records that match, and gives their number. With no filter it needs `all=True`.

        The log names the places that it cannot reach.
        """
        count, places = self._connection.delete(parameters_to_delete(filters, all), dry_run)
        log_unreached(count, places, dry_run)
        return count

    def follow(
        self, *, include_existing: bool = False, on_gap: OnGap = log_gap, **filters: Unpack[Filters]
    ) -> "Following":
        """Records as they finish, for ever. It reconnects by itself, and then misses and repeats none.

        `on_gap` is given the number of records that were evicted unread, or `None` if that is unknown, as after a
        restart. By default a warning is logged. In a `with` block the subscription has begun on entry.
        """
        return Following(self._connection.notices(parameters(filters), include_existing, live=False), on_gap)


class Following(Iterator[Record]):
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
