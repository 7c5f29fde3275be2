"""`--file`. The files are read once, since one may be standard input, and most commands hold one record at a time."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile

from asgi_recorder._cli.files import read_records
from asgi_recorder._cli.pricing import file_pricing
from asgi_recorder._cli.source import Source, best_match
from asgi_recorder._cli.spool import Spool
from asgi_recorder._conversations.linked import LinkedRecords
from asgi_recorder._exports import FORMATS, Document, Format
from asgi_recorder._exports.conversation import Json, Outline
from asgi_recorder._exports.resend import DEFAULT_ORIGIN
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Record, Stored, preview_of
from asgi_recorder._record.stats import Stats
from asgi_recorder.client._service import Parameters


class FileSource(Source):
    def __init__(self, paths: tuple[str, ...], parameters: Parameters) -> None:
        super().__init__(parameters)
        self.paths = paths
        self._all: Iterable[Stored] = _distinct(paths)
        """Good for one reading, until the spool takes its place."""
        self._spool = Spool()

    def close(self) -> None:
        self._spool.close()

    def rows(self) -> list[tuple[Record, str]]:
        heads = ((Record.from_dict(stored.fields()), stored.request) for stored in self._matching(self.parameters))
        rows = [(record, preview_of(record.api, request)) for record, request in heads]
        return sorted(rows, key=lambda row: row[0].started_at)

    def stats(self) -> Json:
        return Stats(stored.fields() for stored in self._matching(self.parameters)).result()

    def export(self, format: str, base_url: str | None) -> Iterator[bytes]:
        chosen, base_url = FORMATS[format], base_url or DEFAULT_ORIGIN
        if document := chosen.document_for(Filter.parse(self.parameters)):
            return chosen.join(self._by_conversation(chosen, document, base_url))
        return chosen.write(self._to_export(), base_url)

    def _to_export(self) -> Iterator[Stored]:
        for stored in self._matching(self.parameters):
            self.exported += 1
            yield stored

    def conversations(self) -> list[Json]:
        linked, filter = self._linked, Filter.parse(self.parameters)
        found = list(takewhile(lambda ids: filter.before not in ids, linked.conversations()))
        if others := [(name, value) for name, value in self.parameters if name not in ("limit", "before")]:
            matching = {stored.id for stored in self._matching(others)}
            found = [ids for ids in found if not matching.isdisjoint(ids)]
        found = found[-(filter.limit or 0) :]
        if not (notes := [pair for pair in others if pair[0].startswith("annotation.")]):
            return list(map(linked.totals, found))
        # As on the feed, an annotation also chooses the exchanges that are counted.
        counted = {stored.id for stored in self._matching(notes)}
        parts = ([id for id in ids if id in counted] for ids in found)
        return [
            linked.totals(part) | ({} if part == ids else {"partial": True})
            for ids, part in zip(found, parts, strict=True)
        ]

    def conversation(self, id: str) -> Json:
        ids = self._linked.members([id])
        exchanges = [self._linked.exchange(member).to_json(with_turns=True) for member in ids]
        return self._linked.totals(ids) | {"exchanges": exchanges}

    def changes(self, id: str, other: str | None) -> Json:
        return self._linked.exchange(id, other).changes()

    def _by_conversation(self, chosen: Format, document: Document, base_url: str) -> Iterator[bytes]:
        linked = self._linked
        wanted = {stored.id: stored.started_at for stored in self._to_export()}
        done: set[str] = set()
        for first in sorted(wanted, key=wanted.__getitem__):
            if first in done:
                continue
            done.update(ids := linked.members([first]))
            if len(ids) == 1:
                yield chosen.entry(self._spool.read(first), base_url)
                continue
            outline = Outline(linked.totals(ids))
            for id in ids:
                outline.add(linked.exchange(id).to_json(), is_shown=id in wanted)
            yield document.opening(outline)
            for id in outline.shown:
                yield document.exchange(outline, linked.exchange(id).to_json(with_turns=True))

    @cached_property
    def _linked(self) -> LinkedRecords:
        self._allow_rereading()
        return LinkedRecords(self._spool, self._spool.read)

    def _allow_rereading(self) -> None:
        if self._all is not self._spool:
            for stored in self._all:
                self._spool.add(stored)
            self._all = self._spool

    def _records(self, parameters: Parameters) -> Iterator[Record]:
        return map(Stored.to_record, self._matching(parameters))

    def _with_id(self, given: str, parameters: Parameters) -> Record | None:
        ending = (stored for stored in self._matching(parameters) if stored.id.endswith(given))
        return best_match([stored.to_record() for stored in ending], given)

    def _matching(self, parameters: Parameters) -> Iterator[Stored]:
        filter = Filter.parse(parameters)
        if filter.conversations:
            filter.members = set(self._linked.members(filter.conversations))
        if filter.before:
            self._allow_rereading()
        records = self._spool.older_than(filter.before) if filter.before else self._all
        matching = (stored for stored in records if filter.matches(stored))
        if filter.limit:
            newest = heapq.nlargest(filter.limit, enumerate(matching), lambda pair: (pair[1].started_at, pair[0]))
            return (stored for _, stored in reversed(newest))
        return matching


def _distinct(paths: tuple[str, ...]) -> Iterator[Stored]:
    """Files may overlap, and one may have caught in flight what another has whole."""
    seen: set[str] = set()
    in_flight: dict[str, Stored] = {}
    for path in paths:
        for stored in map(file_pricing().priced, read_records(path)):
            if stored.fields()["state"] == "in_flight":
                in_flight[stored.id] = stored
            elif stored.id not in seen:
                seen.add(stored.id)
                yield stored
    yield from (stored for id, stored in in_flight.items() if id not in seen)
