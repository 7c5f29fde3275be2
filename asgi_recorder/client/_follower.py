"""One subscription across many connections, without the I/O: what to ask for, what events mean, when to try again."""

import random
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple

import httpx2

from asgi_recorder._common import jsonlib, sse
from asgi_recorder._runtime.log import logger
from asgi_recorder.client._errors import ClientError
from asgi_recorder.client._service import Http, Parameters, Service

RENEW_SECONDS = 60.0
"""A server that recycles its workers waits for open connections, so none is kept for longer than this."""

_MAX_EVENT_BYTES = 256 * 2**20
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
_RECORD_EVENTS = ("existing_request", "new_request", "request_started")
_RETRIED_STATUSES = (None, 408, 429, 500, 502, 503, 504)

OnGap = Callable[[int | None], object]


class Notice(NamedTuple):
    kind: str
    """`record` and `started` (a Record), `delta` (a dict), `gap` (a count or None), `degraded` (a bool),
    `connected`, or `lost` (the reason)."""
    value: Any = None


def log_gap(count: int | None) -> None:
    logger.warning("asgi-recorder: follow() missed %s record(s)", "an unknown number of" if count is None else count)


class Follower:
    def __init__(self, service: Service, filters: Parameters, include_existing: bool, live: bool) -> None:
        self._service = service
        self._parameters = [*filters, ("full", "true"), *[("live", "true")] * live]
        self._include_existing = include_existing
        self._last_id: str | None = None
        self._has_begun = self._is_connected = False
        self._failures = 0

    def request(self, http: Http) -> httpx2.Request:
        existing = [("include_existing", "true")] * (self._include_existing and not self._has_begun)
        # Docker Model Runner sends no ids or keep-alives: its silence is no fault, and leaving would lose records.
        read_timeout = None if self._has_begun and not self._last_id else RENEW_SECONDS
        timeout = httpx2.Timeout(http.timeout.connect, read=read_timeout)
        request = self._service.request(http, "", self._parameters + existing, timeout=timeout)
        request.headers.update({b"accept": b"text/event-stream", b"cache-control": b"no-cache"})
        if self._last_id:
            request.headers.update({b"last-event-id": self._last_id.encode()})
        return request

    def open(self, response: httpx2.Response) -> None:
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            raise self._service.not_a_feed()
        self._decoder = sse.Decoder(_MAX_EVENT_BYTES)
        self._opened_at = monotonic()

    def feed(self, chunk: bytes) -> Iterator[Notice]:
        for event in self._decoder.feed(chunk):
            if event is None:
                yield Notice("gap", 1)
            else:
                yield from self._notices(event.name, event.data)
                self._last_id = event.id or self._last_id
                self._has_begun = True

    @property
    def is_due(self) -> bool:
        """Whether to leave this connection for a new one."""
        return bool(self._last_id) and not self._decoder.size and monotonic() - self._opened_at > RENEW_SECONDS

    def close(self, error: ClientError | None) -> Iterator[Notice]:
        """Raises if trying again would not help, as when the feed has never answered."""
        if not self._has_begun or (error and error.status_code not in _RETRIED_STATUSES):
            raise error or self._service.not_a_feed()
        self._failures += 1
        is_quiet = error and isinstance(error.__cause__, httpx2.ReadTimeout)
        if self._is_connected and ((error and not is_quiet) or not (self._last_id or is_quiet)):
            self._is_connected = False
            yield Notice("lost", str(error or "The feed ended."))
            if not self._last_id:
                yield Notice("gap")

    @property
    def delay(self) -> float:
        """Seconds until the next try: none after a connection that lasted, then more each time."""
        if self._failures == 1 and monotonic() - self._opened_at > 1:
            return 0
        longest = min(_FIRST_DELAY * 2.0 ** min(self._failures - 1, 10), _LONGEST_DELAY)
        return random.SystemRandom().uniform(longest / 2, longest)

    def _notices(self, name: str, data: bytes) -> Iterator[Notice]:
        if name in _RECORD_EVENTS:
            try:
                records = self._service.records(jsonlib.loads_as_python(data))
            except (ValueError, ClientError):
                yield Notice("gap", 1)
            else:
                yield from (Notice("started" if name == "request_started" else "record", one) for one in records)
            return
        fields = jsonlib.loads_object(data)
        if name == "connected":
            self._failures = 0
            if not self._is_connected:
                self._is_connected = True
                yield Notice("connected")
        elif name == "dropped":
            yield Notice("gap", fields["count"] if isinstance(fields.get("count"), int) else None)
        elif name == "error":
            yield Notice("gap", 1)
        elif name == "degraded":
            yield Notice("degraded", bool(fields.get("degraded")))
        elif name == "delta" and isinstance(fields.get("id"), str) and isinstance(fields.get("text"), str):
            yield Notice("delta", fields)
