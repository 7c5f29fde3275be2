"""A call as playback holds it, whichever file it came from."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from asgi_recorder._apis import OTHER, dialect_for_path, dialect_named, sort_by_start
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.paths import model_in
from asgi_recorder._apis.sorting import Sort
from asgi_recorder._build.credentials import fields
from asgi_recorder._common import jsonlib
from asgi_recorder._recordings.forms import in_one_form
from asgi_recorder._wire.binary import is_file

_MEANINGFUL_QUERY = ("alt", "stream", "starting_after", "last_event_id")


class Clock(NamedTuple):
    """When a request was sent, and when its run had begun. Both are in the zone of the program that sent it."""

    since: datetime
    at: datetime

    @classmethod
    def of(cls, since: float, at: float) -> "Clock":
        return cls(*(datetime.fromtimestamp(int(seconds)).astimezone() for seconds in (since, at)))


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    body: Any
    """Its JSON value, or else its text."""
    clock: Clock | None
    """`None` for a recorded one that has no time or date of its own moment in it."""
    host: str | None = None
    """With its port, if it was reached over TLS. It is not compared, but tells `run` whose TLS to read."""

    # Of an API that has no path.
    api: str | None = None
    server: str | None = None
    """Its host and port. See `Servers`."""
    sent: Json = field(default_factory=dict)
    """Of this run's: the body before it was put in one form."""
    is_housekeeping: bool = False

    @classmethod
    def of(cls, method: str, path: str, query: dict[str, str], body: bytes, clock: Clock | None) -> "Request":
        """Without its credentials, and in the one form that it is compared in."""
        try:
            value = jsonlib.loads_keeping_digits(body)
        except ValueError:
            value = body.decode(errors="replace")
        fields.remove(value)
        kept = {name: query[name] for name in _MEANINGFUL_QUERY if name in query}
        dialect, sort = sort_by_start(body, is_whole=True)
        if dialect.stand_in and isinstance(value, dict):
            request = cls(method, path, kept, dialect.stand_in.in_one_form(value), clock, api=dialect.name, sent=value)
            request.is_housekeeping = sort is Sort.HOUSEKEEPING
            return request
        return cls(method, path, kept, in_one_form(value), clock)

    @property
    def dialect(self) -> Dialect:
        return dialect_named(self.api) if self.api else dialect_for_path(self.path)

    @cached_property
    def endpoint(self) -> tuple[str, ...]:
        """What its address means, without the host and whatever a gateway puts before an API's own path."""
        dialect, path = self.dialect, self.path.rstrip("/")
        if self.api:
            return self.method, dialect.name, self.server or "", path
        deployment = path.partition("/deployments/")[2].partition("/")[0]
        end = path if dialect is OTHER else f"{model_in(path)}{deployment} {path.rpartition('/')[2]}"
        return self.method, dialect.name, end, *(f"{name}={value}" for name, value in sorted(self.query.items()))


class Folded(NamedTuple):
    """A stream as a record has it."""

    api: str
    reply: Any
    error: Any
    is_whole: bool


@dataclass
class Reply:
    status: int
    """0 if none came."""
    headers: dict[str, str] = field(default_factory=dict)
    events: list[str] = field(default_factory=list)
    """Each as it came, or the whole body as one."""
    folded: Folded | None = None
    """In place of the events."""
    failure: str | None = None
    """As in `Answer`."""
    problem: str | None = None
    """Why it cannot be played."""

    @property
    def is_binary(self) -> bool:
        """Whether it is one file, such as audio."""
        if len(self.events) != 1:
            return False
        start = self.events[0][:1024].encode(errors="surrogateescape")
        return is_file(self.headers.get("content-type", "").encode(errors="replace"), start)


@dataclass(eq=False)
class Recorded:
    request: Request
    reply: Reply
    note: str | None = None
    """What may keep its request from matching, such as a limit that cut it."""
