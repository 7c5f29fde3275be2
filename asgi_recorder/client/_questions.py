"""What can be asked of a feed, without the I/O. Both clients make a method of each function that gives a `Question`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypedDict, TypeVar, Unpack
from urllib.parse import quote

from asgi_recorder._record.filters import Filter, as_parameters
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.record import Record
from asgi_recorder.client._service import Parameters, Service, checked_id, segment

T = TypeVar("T")

_ALL = 10**15


class Filters(TypedDict, total=False):
    """The feed's filters. A list means any of its values, but for `q` and `without`, where it means all."""

    id: str | list[str] | None
    model: str | list[str] | None
    api: str | list[str] | None
    state: str | list[str] | None
    direction: str | None
    instance: str | list[str] | None
    correlation_id: str | list[str] | None
    trace_id: str | list[str] | None
    conversation: str | list[str] | None
    run_id: str | list[str] | None
    cause: str | list[str] | None
    route: str | list[str] | None
    upstream: str | list[str] | None
    without: str | list[str] | None
    annotation: dict[str, Any] | None
    status: int | str | list[int | str] | None
    q: str | list[str] | None
    since: float | str | datetime | None
    until: float | str | datetime | None
    tz: str | None
    before: str | None
    limit: int | None
    sort: str | None


@dataclass(frozen=True)
class Question(Generic[T]):
    route: str
    query: Parameters
    kind: type = dict
    """Of the answer's JSON, or `bytes` for one that is not JSON."""
    read: Callable[[Any], T] = lambda value: value


def parameters(filters: Any) -> Parameters:
    """Checked here, since the feed ignores a name that it does not know."""
    found = as_parameters(filters)
    Filter.parse(found)
    return found


def run_route(id: str) -> str:
    """A run's id is any text. Its dots are encoded too, since a client would resolve a segment of `..`."""
    if not id:
        raise ValueError("id is empty")
    return f"runs/{quote(id, safe='').replace('.', '%2E')}"


def records(service: Service, **filters: Unpack[Filters]) -> Question[list[Record]]:
    """All records that match, or the newest `limit`, oldest first, those in flight included.

    With `sort` they are the largest, largest first.
    """
    if filters.get("limit") is None:  # a database's list would be only its newest page
        filters["limit"] = _ALL
    return Question("", parameters(filters), list, lambda value: service.records(value, filters.get("sort")))


def record(service: Service, id: str, *, media: bool = False) -> Question[Record]:
    """One record. Once it is evicted, this raises `ClientError` with the status 404.

    With `media`, its bodies have the whole of each image, audio or document that was kept.
    """
    return Question(segment(id), [("media", "true")] if media else [], read=lambda value: service.records(value)[0])


def list_media(service: Service, id: str) -> Question[list[dict[str, Any]]]:
    """The type and size of each inline image, audio or document of a record, and whether it was `kept`."""
    return Question(f"{segment(id)}/media", [], list)


def media(service: Service, id: str, n: int, *, wav: bool = False) -> Question[bytes]:
    """The bytes of a record's nth, from 0. `wav` gives raw audio a header. One that was not kept is a 404."""
    if type(n) is not int or n < 0:
        raise ValueError("n must be a whole number from 0")
    return Question(f"{segment(id)}/media/{n}", [("format", "wav")] if wav else [], bytes)


def stats(service: Service, *, by: str | Sequence[str] = (), **filters: Unpack[Filters]) -> Question[dict[str, Any]]:
    """The JSON of the feed's `stats` route. With `by` it has `groups`, by the hours and days of `tz`."""
    keys = [by] if isinstance(by, str) else by
    Grouping(keys, UTC)
    return Question("stats", [*parameters(filters), *(("by", key) for key in keys)])


def context(service: Service, id: str) -> Question[dict[str, Any]]:
    """What fills an exchange's prompt. The `parts` are estimates. A run has its own, as `context`."""
    return Question(f"{segment(id)}/context", [])


def findings(service: Service, **filters: Unpack[Filters]) -> Question[dict[str, Any]]:
    """The JSON of the feed's `findings` route: the `limit` that wasted most, in the runs where anything matches."""
    return Question("findings", parameters(filters))


def runs(service: Service, **filters: Unpack[Filters]) -> Question[list[dict[str, Any]]]:
    """The totals of each run in which anything matches, oldest first. `limit` and `before` count runs."""
    return Question("runs", parameters(filters), list, service.conversations)


def run(service: Service, id: str, *, turns: bool = False) -> Question[dict[str, Any]]:
    """A run, by its id or that of any of its requests or exchanges. With `turns` it also has its `exchanges`."""
    return Question(run_route(id), [("turns", "true")] if turns else [])


def conversations(service: Service, **filters: Unpack[Filters]) -> Question[list[dict[str, Any]]]:
    """The totals of each conversation in which any exchange matches, oldest first."""
    return Question("conversations", parameters(filters), list, service.conversations)


def conversation(service: Service, id: str, *, turns: bool = False) -> Question[dict[str, Any]]:
    """The conversation of any exchange, with its `exchanges`. With `turns`, each has those that are new in it."""
    return Question(f"conversations/{segment(id)}", [("turns", "true")] if turns else [])


def changes(service: Service, id: str, other: str | None = None) -> Question[dict[str, Any]]:
    """How an exchange's prompt differs from that of the one it continues, or of `other`, and how the cache did."""
    return Question(f"{segment(id)}/changes", [] if other is None else [("against", checked_id(other))])
