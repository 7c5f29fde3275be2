"""The records that a command works on: those of a running service, or of files, that pass the filters."""

import contextlib
import heapq
from collections.abc import Iterator
from typing import Any

import click

from asgi_recorder._cli.files import read_file
from asgi_recorder._cli.output import say
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.resend import DEFAULT_ORIGIN
from asgi_recorder._records.filters import Filter
from asgi_recorder._records.importers import unwrap
from asgi_recorder._records.record import Record, Stored, preview_of
from asgi_recorder._records.stats import Stats
from asgi_recorder.client import Client
from asgi_recorder.client._service import Parameters

_MAX_REPORTED_LINES = 20


class NoSuchRecord(click.ClickException):
    pass


class Source:
    def __init__(self, url: str | None, token: str | None, paths: tuple[str, ...], parameters: Parameters) -> None:
        self.paths = paths
        self.parameters = parameters
        self._url, self._token = url, token
        self._client: Client | None = None
        self._kept: list[Stored] | None = None
        """What was read from the files, where that must serve twice. Standard input cannot be read again."""

    @property
    def client(self) -> Client:
        try:
            self._client = self._client or Client(self._url, self._token)
        except ValueError as error:
            raise click.UsageError(f"--{error}.") from None
        return self._client

    def close(self) -> None:
        if self._client:
            self._client.close()

    def records(self) -> Iterator[Record]:
        """Oldest first from a service, and in their own order from files."""
        if self.paths:
            return map(Stored.to_record, self._stored())
        return iter(self.client._service.records(self.client._get("", self.parameters, list)))

    def rows(self) -> list[tuple[Record, str]]:
        """Records without their bodies, oldest first, each with a line of its prompt."""
        if self.paths:
            heads = ((Record.from_dict(one.fields()), one.request) for one in self._stored())
            rows = [(record, preview_of(record.api, request)) for record, request in heads]
            return sorted(rows, key=lambda row: row[0].started_at)
        groups = self.client._get("", [*self.parameters, ("summary", "true")], list)
        records = self.client._service.records(groups)
        previews = {fields["id"]: str(fields.get("preview") or "") for fields in unwrap(groups)}
        return [(record, previews[record.id] or preview_of(record.api, record.request)) for record in records]

    def record(self, id: str) -> Record:
        """By its id, by an end of its id that no other has, or the newest for `last`."""
        if id == "last":
            found = list(self._narrowed("limit", "1").records())[-1:]
        elif self.paths:
            found = _best([record for record in self.records() if record.id.endswith(id)], id)
        elif not (found := _best(list(self._narrowed("id", id).records()), id)):
            rows = _best([row for row, _ in self.rows()], id)
            found = [record for row in rows for record in self._narrowed("id", row.id).records()]
        if not found:
            raise NoSuchRecord("There is no record yet." if id == "last" else f"No record has the id {id}.")
        return found[0]

    def complete_ids(self, must_exist: bool = False) -> None:
        """Puts the whole id in place of each `--id` that is given as `record` takes it."""
        if not (given := [value for name, value in self.parameters if name == "id"]):
            return
        others = self._with([pair for pair in self.parameters if pair[0] not in ("id", "limit")])
        if self.paths:
            self._kept = others._kept = _candidates(others._stored(), tuple(given))
        self.parameters = [pair for pair in self.parameters if pair[0] != "id"]
        for id in given:
            with contextlib.nullcontext() if must_exist else contextlib.suppress(NoSuchRecord):
                id = others.record(id).id
            self.parameters.append(("id", id))

    def stats(self) -> dict[str, Any]:
        if not self.paths:
            answer: dict[str, Any] = self.client._get("stats", self.parameters, dict)
            if not isinstance(answer.get("models"), list):
                raise self.client._service.not_a_feed()
            return answer
        stats = Stats()
        for stored in self._stored():
            stats.add(stored.fields())
        return stats.result()

    def export(self, format: str, base_url: str | None) -> Iterator[bytes]:
        if self.paths:
            yield from FORMATS[format].write(self._stored(), base_url or DEFAULT_ORIGIN)
            return
        client = self.client
        client._locate()
        query = [*self.parameters, ("format", format), ("base_url", base_url or client._service.base_url)]
        with client._open(client._request("export", query)) as response:
            if response.headers.get("content-type") != FORMATS[format].content_type:
                raise client._service.not_a_feed()
            yield from response.iter_bytes()

    def _narrowed(self, name: str, value: str) -> "Source":
        return self._with([*self.parameters, (name, value)])

    def _with(self, parameters: Parameters) -> "Source":
        other = Source(self._url, self._token, self.paths, parameters)
        other._client, other._kept = None if self.paths else self.client, self._kept
        return other

    def _stored(self) -> Iterator[Stored]:
        filter = Filter.parse(self.parameters)
        matching = (
            stored for stored in (self._distinct() if self._kept is None else self._kept) if filter.matches(stored)
        )
        if filter.limit:
            newest = heapq.nlargest(filter.limit, enumerate(matching), lambda pair: (pair[1].started_at, pair[0]))
            return (stored for _, stored in reversed(newest))
        return matching

    def _distinct(self) -> Iterator[Stored]:
        """Files may overlap, and one may have caught in flight what another has whole."""
        seen: set[str] = set()
        in_flight: dict[str, Stored] = {}
        for path in self.paths:
            for stored in _read(path):
                if stored.fields()["state"] == "in_flight":
                    in_flight[stored.id] = stored
                elif stored.id not in seen:
                    seen.add(stored.id)
                    yield stored
        yield from (stored for id, stored in in_flight.items() if id not in seen)


def _candidates(records: Iterator[Stored], ends: tuple[str, ...]) -> list[Stored]:
    """Those whose ids end in one of these, and the newest."""
    found, newest = {}, None
    for stored in records:
        if stored.id.endswith(ends):
            found[stored.id] = stored
        newest = stored if newest is None or stored.started_at >= newest.started_at else newest
    return list((found | ({newest.id: newest} if newest else {})).values())


def _best(records: list[Record], id: str) -> list[Record]:
    found = [one for one in records if one.id == id] or [one for one in records if id and one.id.endswith(id)]
    # An id ends in a serial number, so `7` means -7 rather than -17.
    found = [one for one in found if one.id.endswith(f"-{id}")] or found
    if len(found) > 1:
        raise click.ClickException(f"{len(found)} ids end in {id}, such as {found[0].id} and {found[1].id}.")
    return found


def _read(path: str) -> Iterator[Stored]:
    """A bad line costs no other. Only a file that has no good one is a mistake."""
    name = "standard input" if path == "-" else path
    unreported: list[str] = []
    good = bad = 0
    for item in read_file(path):
        if isinstance(item, Stored):
            good += 1
            yield item
        elif (bad := bad + 1) <= _MAX_REPORTED_LINES:
            unreported.append(f"line {item.number}: {item.reason}")
        while good and unreported:
            say(f"{name}, {unreported.pop(0)}; skipped.")
    if unreported:
        raise click.ClickException(f"{name} holds no records; {unreported[0]}.")
    if bad > _MAX_REPORTED_LINES:
        say(f"{name}: {bad - _MAX_REPORTED_LINES} more bad lines were skipped.")
