"""The records that a command works on: those of a running service, or of files, that pass the filters."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import click

from asgi_recorder._build.importers import unwrap
from asgi_recorder._cli.output import say
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.conversation import Json
from asgi_recorder._record.record import Record, preview_of
from asgi_recorder.client import Client, ClientError
from asgi_recorder.client._service import Parameters, segment

_PAGE = 2000


class NoSuchRecord(click.ClickException):
    pass


class Source(ABC):
    """A user may give a record's id, an end of it that no other has, or `last` for the newest record."""

    paths: tuple[str, ...] = ()
    """Of the files that it reads."""
    exported = 0
    """How many records `export` has taken."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def records(self) -> Iterator[Record]:
        """Oldest first from a service, and in their own order from files."""
        return self._records(self.parameters)

    def record(self, given: str) -> Record:
        return self._find(given, self.parameters)

    def whole_id(self, given: str) -> str:
        """Whatever the filters are."""
        self._allow_rereading()
        return self._find(given, []).id

    def complete_ids(self, must_exist: bool = False) -> None:
        """Puts the whole id in place of each `--conversation`, `--before` and `--id`."""
        self.complete_related_ids(must_exist)
        others = [(name, value) for name, value in self.parameters if name not in ("id", "limit")]
        ids = [value for name, value in self.parameters if name == "id"]
        self.parameters = [(name, value) for name, value in self.parameters if name != "id"]
        for id in ids:
            self._allow_rereading()
            with _if_missing(must_exist):
                id = self._find(id, others).id
            self.parameters.append(("id", id))

    def complete_related_ids(self, must_exist: bool) -> None:
        """Those that name a record by which others are chosen. `--before` has no meaning without its record."""
        for position, (name, given) in enumerate(self.parameters):
            if name in ("conversation", "before"):
                with _if_missing(must_exist or name == "before"):
                    self.parameters[position] = name, self.whole_id(given)

    def has_older_than(self, oldest: Record) -> bool:
        """Whether the list that began with this record left out some that match."""
        return False

    @abstractmethod
    def rows(self) -> list[tuple[Record, str]]:
        """Records without their bodies, oldest first, each with a line of its prompt."""

    @abstractmethod
    def export(self, format: str, base_url: str | None) -> Iterator[bytes]: ...

    # These four give the JSON of the feed's routes, and take whole ids.

    @abstractmethod
    def stats(self) -> Json: ...

    @abstractmethod
    def conversations(self) -> list[Json]: ...

    @abstractmethod
    def conversation(self, id: str) -> Json:
        """With its turns."""

    @abstractmethod
    def changes(self, id: str, other: str | None) -> Json: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _records(self, parameters: Parameters) -> Iterator[Record]: ...

    @abstractmethod
    def _with_id(self, given: str, parameters: Parameters) -> Record | None: ...

    @abstractmethod
    def _allow_rereading(self) -> None:
        """Called before the first reading, where there will be another."""

    def _find(self, given: str, parameters: Parameters) -> Record:
        if given != "last":
            if record := self._with_id(given, parameters):
                return record
            raise NoSuchRecord(f"No record has the id {given}.")
        if newest := list(self._records([*parameters, ("limit", "1")])):
            return newest[-1]
        raise NoSuchRecord("There is no record yet.")


class ServiceSource(Source):
    def __init__(self, url: str | None, token: str | None, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._url, self._token = url, token
        self._opened = contextlib.ExitStack()

    @cached_property
    def client(self) -> Client:
        try:
            return self._opened.enter_context(Client(self._url, self._token))
        except ValueError as error:
            raise click.UsageError(f"--{error}.") from None

    def close(self) -> None:
        self._opened.close()

    def rows(self) -> list[tuple[Record, str]]:
        return self._rows(self.parameters)

    def has_older_than(self, oldest: Record) -> bool:
        """With a database, a list has only the newest `max_records` unless it has a limit."""
        is_limited = any(name in ("limit", "id") for name, _ in self.parameters)
        return not is_limited and bool(self._older(self.parameters, oldest, 1))

    def export(self, format: str, base_url: str | None) -> Iterator[bytes]:
        client = self.client
        client._locate()
        query = [*self.parameters, ("format", format), ("base_url", base_url or client._service.base_url)]
        with client._open(client._request("export", query)) as response:
            if response.headers.get("content-type") != FORMATS[format].content_type:
                raise client._service.not_a_feed()
            self.exported = int(response.headers.get("x-recorder-count", 0))
            yield from response.iter_bytes()

    def stats(self) -> Json:
        answer: Json = self.client._get("stats", self.parameters, dict)
        if not isinstance(answer.get("models"), list):
            raise self.client._service.not_a_feed()
        return answer

    def conversations(self) -> list[Json]:
        return self.client._service.conversations(self._get_linked("conversations", self.parameters, list))

    def conversation(self, id: str) -> Json:
        found: Json = self._get_linked(f"conversations/{segment(id)}", [("turns", "true")], dict)
        return found

    def changes(self, id: str, other: str | None) -> Json:
        return self.client.changes(id, other)

    def _records(self, parameters: Parameters) -> Iterator[Record]:
        return iter(self.client._service.records(self.client._get("", parameters, list)))

    def _get_linked(self, route: str, query: Parameters, kind: type) -> Any:
        """A list of conversations with no limit or cause waits for the whole index."""
        with self.client._open(self.client._request(route, query)) as response:
            response.read()
        if "x-recorder-indexing" in response.headers and (kind is dict or {"limit", "cause"} & dict(query).keys()):
            say("The database is not wholly indexed yet, so exchanges that lie far apart may not be linked.")
        return self.client._service.value(response, kind)

    def _rows(self, parameters: Parameters) -> list[tuple[Record, str]]:
        groups = self.client._get("", [*parameters, ("summary", "true")], list)
        records = self.client._service.records(groups)
        previews = {fields["id"]: str(fields.get("preview") or "") for fields in unwrap(groups)}
        return [(record, previews[record.id] or preview_of(record.api, record.request)) for record in records]

    def _with_id(self, given: str, parameters: Parameters) -> Record | None:
        """A whole id costs one call. For an end of one, the list is read backwards until a page has it."""

        def fetch(id: str) -> Record | None:
            return best_match(list(self._records([*parameters, ("id", id)])), id)

        if record := fetch(given):
            return record
        limits = [value for name, value in parameters if name == "limit"]
        page = [record for record, _ in self._rows(parameters if limits else [*parameters, ("limit", str(_PAGE))])]
        ending: list[Record] = []
        while page:
            ending += [record for record in page if record.id.endswith(given)]
            is_found = any(record.id.endswith(f"-{given}") for record in ending) if given.isdigit() else bool(ending)
            page = [] if is_found or limits or len(page) < _PAGE else self._older(parameters, page[0], _PAGE)
        row = best_match(ending, given)
        return fetch(row.id) if row else None

    def _older(self, parameters: Parameters, oldest: Record, count: int) -> list[Record]:
        others = [(name, value) for name, value in parameters if name != "before"]
        try:
            rows = self._rows([*others, ("before", oldest.id), ("limit", str(count))])
        except ClientError as error:
            if error.status_code != 400:
                raise
            return []  # it has been evicted, and so have those before it
        # A service that does not know `before` gives its newest again.
        is_older = bool(rows) and rows[-1][0].started_at <= oldest.started_at and rows[-1][0].id != oldest.id
        return [record for record, _ in rows] if is_older else []

    def _allow_rereading(self) -> None:
        """A service can be asked any number of times."""


def best_match(records: list[Record], given: str) -> Record | None:
    ending = [record for record in records if given and record.id.endswith(given)]
    whole = [record for record in ending if record.id == given]
    # An id ends in a serial number, so `7` means -7 rather than -17.
    numbered = [record for record in ending if record.id.endswith(f"-{given}")]
    found = whole or numbered or ending
    if len(found) > 1:
        raise click.ClickException(f"{len(found)} ids end in {given}, such as {found[0].id} and {found[1].id}.")
    return found[0] if found else None


def _if_missing(must_exist: bool) -> contextlib.AbstractContextManager[None]:
    """An id that no record has is an error, or else is left as it is and matches nothing."""
    return contextlib.nullcontext() if must_exist else contextlib.suppress(NoSuchRecord)
