"""`--url`: the routes of a running service."""

import contextlib
import shlex
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import click
import httpx2

from asgi_recorder._cli.source import NoSuchRecord, Source
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.figures import Json
from asgi_recorder._files.databases import default_database
from asgi_recorder._record.record import Record
from asgi_recorder.client import ClientError
from asgi_recorder.client._questions import run_route
from asgi_recorder.client._service import Parameters, segment
from asgi_recorder.client._sync import Connection


def with_advice(error: ClientError, takes_files: bool) -> str:
    """The client's words for what went wrong, and what to do next on the command line."""
    if error.status_code == 401:
        return (
            "The token is missing or wrong. Give the service's token with --token or ASGI_RECORDER_TOKEN. "
            "If the service generated one, its start-up line says where to find it."
        )
    if error.status_code == 403:
        return f"{error} Give a --token that allows it."
    if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
        advice = f"{error} Start the service, or give its address with --url."
        if takes_files and (database := default_database()).exists():
            return f"{advice} To read what `run` recorded, add --file {shlex.quote(str(database))}"
        return advice + " To read a file, give --file." * takes_files
    return str(error)


class ServiceSource(Source):
    def __init__(self, url: str | None, token: str | None, parameters: Parameters) -> None:
        super().__init__(parameters)
        self.url, self._token = url, token

    @cached_property
    def connection(self) -> Connection:
        try:
            connection = Connection(self.url, self._token)
        except ValueError as error:
            raise click.UsageError(f"--{error}.") from None
        return click.get_current_context().with_resource(contextlib.closing(connection))

    def records(self, parameters: Parameters, take: Callable[[Record], object]) -> None:
        for record in self.connection.service.records(self._get("", parameters, list), dict(parameters).get("sort")):
            take(record)

    def record_with_media(self, id: str) -> Record:
        return self.connection.service.records(self._get(segment(id), [("media", "true")], dict))[0]

    def summaries(self, parameters: Parameters, take: Callable[[Json], object]) -> None:
        groups = self._get("", [*parameters, ("summary", "true")], list)
        for summary in self.connection.service.summaries(groups, dict(parameters).get("sort")):
            take(summary)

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

    def stats(self, by: Sequence[str]) -> Json:
        answer: Json = self._get("stats", [*self.parameters, *(("by", key) for key in by)], dict)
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

    def context(self, id: str) -> Json:
        return dict(self._get(f"{segment(id)}/context", [], dict))

    def _get(self, route: str, query: Parameters, kind: type) -> Any:
        response = self.connection.get(route, query)
        self.has_older = "x-recorder-more" in response.headers
        self.is_degraded |= "x-recorder-degraded" in response.headers
        waits_for_all_links = route in ("conversations", "runs") and (
            "sort" in dict(query) or not {"limit", "cause"} & dict(query).keys()
        )
        if "x-recorder-indexing" in response.headers and not waits_for_all_links:
            self._say_not_indexed()
        return self.connection.service.value(response, kind)

    def _ids(self, parameters: Parameters) -> list[str]:
        return [record.id for record, _ in self.rows(parameters)]
