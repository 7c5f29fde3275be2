"""The records that a command works on: those of a running service, or of files, that pass the filters."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import click

from asgi_recorder._build.importers import unwrap
from asgi_recorder._cli.output import say
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.figures import Json
from asgi_recorder._record.record import Record
from asgi_recorder.client import ClientError
from asgi_recorder.client._questions import run_route
from asgi_recorder.client._service import Parameters, segment
from asgi_recorder.client._sync import Connection

NOT_INDEXED = "The database is not wholly indexed yet, so exchanges that lie far apart may not be linked."

_PAGE = 2000


class NoSuchRecord(click.ClickException):
    pass


def _only_one(given: str, ending: list[str], none_has: str) -> str:
    # An id ends in a serial number, so `7` means -7 rather than -17.
    if not (found := [id for id in ending if id.endswith(f"-{given}")] or ending):
        raise NoSuchRecord(f"{none_has} the id {given}.")
    if len(found) > 1:
        raise click.ClickException(f"{len(found)} ids end in {given}, such as {found[0]} and {found[1]}.")
    return found[0]


class Source(ABC):
    """A user may give a record's id, an end of it that no other has, or `last` for the newest record."""

    paths: tuple[str, ...] = ()
    """Of the files that it reads."""
    has_older = False
    """Whether the last list left out older records that match."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def record(self, given: str) -> Record:
        found: list[Record] = []
        self.records([("id", self.whole_id(given, self._without("limit")))], found.append)
        if not found:  # it has just been evicted
            raise NoSuchRecord(f"No record has the id {given}.")
        return found[0]

    def whole_id(self, given: str, among: Parameters | None = None) -> str:
        among = among or []
        if given == "last":
            if not (newest := self._ids([*among, ("limit", "1")])):
                raise NoSuchRecord("There is no record yet.")
            return newest[-1]
        if given in self._ids([*among, ("id", given)]):
            return given
        return _only_one(given, self._ids_ending_in(given, among) if given else [], "No record has")

    def run_id(self, given: str) -> str:
        """A whole id by which a run can be asked for: its own, or that of one of its requests or exchanges."""
        if not given:
            raise click.UsageError("The run's id is empty.")
        if given == "last":
            return self.whole_id(given)
        with contextlib.suppress(NoSuchRecord):
            self.run(given, with_turns=False)
            return given
        newest = self.runs([("limit", str(_PAGE))])
        ids = [one["id"] for run in newest for one in (run, run["request"]) if one]
        ending = [id for id in ids if id.endswith(given)] + self._ids_ending_in(given, [])
        return _only_one(given, list(dict.fromkeys(ending)), "No run, request or record has")

    def complete_ids(self, names: tuple[str, ...] = ("conversation", "before", "id"), must_exist: bool = False) -> None:
        """Puts whole ids into these filters. One that no record has matches nothing, or is an error."""
        for name in names:
            among = self._without("id", "limit") if name == "id" else []
            for position, (other, given) in enumerate(self.parameters):
                try:
                    self.parameters[position] = other, self.whole_id(given, among) if other == name else given
                except NoSuchRecord:
                    if must_exist or name == "before":  # which has no meaning without its record
                        raise

    def _without(self, *names: str) -> Parameters:
        return [(name, value) for name, value in self.parameters if name not in names]

    # Each of these is one question of `Reader`, and takes whole ids.

    @abstractmethod
    def records(self, parameters: Parameters, take: Callable[[Record], object]) -> None:
        """Oldest first."""

    @abstractmethod
    def rows(self, parameters: Parameters) -> list[tuple[Record, str]]:
        """The same without their bodies, each with a line of its prompt."""

    @abstractmethod
    def export(self, format: str, base_url: str | None, run: str | None, write: Callable[[bytes], object]) -> int:
        """Returns how many records it took."""

    @abstractmethod
    def stats(self) -> Json: ...

    @abstractmethod
    def runs(self, parameters: Parameters) -> list[Json]: ...

    @abstractmethod
    def run(self, id: str, with_turns: bool) -> Json:
        """Raises `NoSuchRecord`."""

    @abstractmethod
    def conversations(self) -> list[Json]: ...

    @abstractmethod
    def conversation(self, id: str) -> Json:
        """With its turns."""

    @abstractmethod
    def changes(self, id: str, other: str | None) -> Json: ...

    @abstractmethod
    def _ids(self, parameters: Parameters) -> list[str]: ...

    def _ids_ending_in(self, end: str, parameters: Parameters) -> list[str]:
        return [id for id in self._ids(parameters) if id.endswith(end)]


class ServiceSource(Source):
    def __init__(self, url: str | None, token: str | None, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._url, self._token = url, token

    @cached_property
    def connection(self) -> Connection:
        try:
            connection = Connection(self._url, self._token)
        except ValueError as error:
            raise click.UsageError(f"--{error}.") from None
        return click.get_current_context().with_resource(contextlib.closing(connection))

    def records(self, parameters: Parameters, take: Callable[[Record], object]) -> None:
        for record in self.connection.service.records(self._get("", parameters, list)):
            take(record)

    def rows(self, parameters: Parameters) -> list[tuple[Record, str]]:
        groups = self._get("", [*parameters, ("summary", "true")], list)
        records = self.connection.service.records(groups)
        previews = {fields["id"]: str(fields.get("preview", "")) for fields in unwrap(groups)}
        return [(record, previews[record.id]) for record in records]

    def export(self, format: str, base_url: str | None, run: str | None, write: Callable[[bytes], object]) -> int:
        service = self.connection.locate()
        query = [*self.parameters, ("format", format), ("base_url", base_url or service.base_url)]
        query += [("run", run)] if run else []
        with self.connection.open("export", query) as response:
            if response.headers.get("content-type") != FORMATS[format].content_type:
                raise service.not_a_feed()
            for piece in response.iter_bytes():
                write(piece)
        return int(response.headers.get("x-recorder-count", 0))

    def stats(self) -> Json:
        answer: Json = self._get("stats", self.parameters, dict)
        if not isinstance(answer.get("models"), list):
            raise self.connection.service.not_a_feed()
        return answer

    def runs(self, parameters: Parameters) -> list[Json]:
        return self.connection.service.conversations(self._get("runs", parameters, list))

    def run(self, id: str, with_turns: bool) -> Json:
        try:
            return dict(self._get(run_route(id), [("turns", "true")] if with_turns else [], dict))
        except ClientError as error:
            raise (NoSuchRecord(str(error)) if error.status_code == 404 else error) from None

    def conversations(self) -> list[Json]:
        return self.connection.service.conversations(self._get("conversations", self.parameters, list))

    def conversation(self, id: str) -> Json:
        return dict(self._get(f"conversations/{segment(id)}", [("turns", "true")], dict))

    def changes(self, id: str, other: str | None) -> Json:
        return dict(self._get(f"{segment(id)}/changes", [("against", other)] if other else [], dict))

    def _get(self, route: str, query: Parameters, kind: type) -> Any:
        response = self.connection.get(route, query)
        self.has_older = "x-recorder-more" in response.headers
        waits_for_all_links = route in ("conversations", "runs") and not {"limit", "cause"} & dict(query).keys()
        if "x-recorder-indexing" in response.headers and not waits_for_all_links:
            say(NOT_INDEXED)
        return self.connection.service.value(response, kind)

    def _ids(self, parameters: Parameters) -> list[str]:
        return [record.id for record, _ in self.rows(parameters)]

    def _ids_ending_in(self, end: str, parameters: Parameters) -> list[str]:
        """The list is read backwards until a page has one."""
        ending: list[str] = []
        while True:
            try:
                page = self._ids([*parameters, ("limit", str(_PAGE))])
            except ClientError as error:
                if error.status_code != 400:
                    raise
                return ending  # the record of `before` has been evicted, and so have the older ones
            ending += [id for id in page if id.endswith(end)]
            if len(page) < _PAGE or any(id.endswith(f"-{end}") or not end.isdigit() for id in ending):
                return ending
            parameters = [*(pair for pair in parameters if pair[0] != "before"), ("before", page[0])]
