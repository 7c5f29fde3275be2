"""Removes the records that match, and with an annotation all else that is known to be of the same user.

A call has only the annotations that were set before it began, and only one side of a call that was seen twice may have
any. So with an annotation among the filters, these go too, unless they have another value for it:

- the calls of a request or an exchange that has it,
- the other record of a call that was both sent and served,
- the calls to tool servers that a reply asked for,
- an exchange all of whose calls go, as a request does with its last call.

The other filters hold for those as for any record.
"""

from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from asgi_recorder._apis import api_names, dialect_named
from asgi_recorder._common import jsonlib
from asgi_recorder._reader.query import Query
from asgi_recorder._record.erasure import Erasure, erased_request
from asgi_recorder._record.filters import ANNOTATION, Filter
from asgi_recorder._record.record import Stored, caller_id, ended_at, named_run, twin_id
from asgi_recorder._settings import Settings
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._store.confined import Linkers
from asgi_recorder._store.removal import CannotDelete, Removal
from asgi_recorder._store.selection import Ranking, Selection

_IDS_AT_ONCE = 500
_LEAST_LABEL_CHARS = 3


class Deleted(NamedTuple):
    records: int
    unreached: list[str]
    """Keys of `PLACES`."""


class Deleter:
    def __init__(
        self, settings: Settings, store: BufferedStore, linkers: Linkers, query: Callable[[Filter, None], Query]
    ) -> None:
        self._settings, self._store, self._linkers, self._query = settings, store, linkers, query
        self.caches: list[Callable[[], None]] = []
        """Each empties one that may hold deleted text."""

    async def delete(self, filter: Filter, is_dry_run: bool) -> Deleted:
        """Raises `CannotDelete`, or `BadParameter` for `before`."""
        deletion = _Deletion(query := self._query(filter, None), self._store, removal := Removal(self._store))
        try:
            count = await (deletion.count() if is_dry_run else deletion.remove())
        finally:
            for clear in self.caches:
                clear()
            await query.linked.forget_deleted()
            if self._linkers:
                await self._store.ask_linker(lambda _: self._linkers.forget_gone(), None)
        removal.check_no_read_failed()
        return Deleted(count, self._unreached(filter))

    def _unreached(self, filter: Filter) -> list[str]:
        settings = self._settings
        applies = {
            "save_to": settings.save_to,
            "on_record": settings.on_record,
            "otel": settings.otel,
            "metrics": settings.metrics and settings.labels,
            "not_labelled": not settings.record_bodies and filter.annotations.keys() - set(settings.labels),
            "redacted": settings.redact and filter.annotations,
        }
        return [*(key for key, value in applies.items() if value), *self._store.backend.unreached()]


class _Deletion:
    def __init__(self, query: Query, store: BufferedStore, removal: Removal) -> None:
        self._query, self._store, self._removal, self._filter = query, store, removal, query.filter
        self._is_a_page = bool(self._filter.limit or self._filter.before)
        self._follows_causes = bool(self._filter.annotations) and not self._is_a_page
        self._in_flight: dict[str, Stored] = {}
        self._others: set[str] = set()
        """The ids of what goes, and may be missing from the selection of the filter itself."""
        self._requests: set[str] = set()
        self._is_in_a_run_id = False
        """Whether the annotation's value is. A backend may keep copies of ids where it has overwritten all text."""

    async def count(self) -> int:
        await self._find_unstored()
        selection = await self._find_stored()
        self._removal.check_readable()
        return await self._count(selection)

    async def remove(self) -> int:
        await self._find_unstored()
        erasure, is_noted = Erasure.of(self._filter), False
        try:
            await self._removal.add_erasure(erasure)
            is_noted = True
        except CannotDelete:  # a full store has room for it afterwards
            self._removal.check_readable()
        count = await self._count(selection := await self._find_stored())
        # These go first, so that a deletion which is cut short finds them again by the records that are left.
        await self._remove(list(self._others))
        async for page in selection.pages():
            await self._remove([row.id for row in page])
        if not is_noted:
            await self._removal.add_erasure(erasure)
        if not self._is_a_page:
            await self._remove_the_rest(erasure)
        if self._is_in_a_run_id:
            await self._removal.rewrite()
        return count

    async def _count(self, selection: Selection | Ranking) -> int:
        both = await selection.among(self._others) if self._others else ()
        return selection.count + len(self._others) - len(both)

    async def _find_unstored(self) -> None:
        """Before the erasure is added, which would make them vanish uncounted."""
        query = self._query
        if self._filter.conversations:
            await self._store.refresh()
            await query.linked.update(may_stop=False)
        await query.prepare()
        for id in () if self._is_a_page else query.listed_in_flight():
            # `redact` keeps these from readers until the exchange has ended.
            notes = exchange.annotations if (exchange := query.in_flight.get(id)) else None

            def look(stored: Stored, notes: bytes | None = notes) -> tuple[Stored, bool]:
                own = Stored(
                    stored.fields(), stored.request, stored.response, stored.error, notes or stored.annotations
                )
                return own.as_summary(), self._filter.matches(own)

            if found := await query.view(id, look):
                self._in_flight[id], is_match = found
                self._others.update([id] * is_match)
        await query.capture.catch_up()
        if not self._is_a_page:
            self._others.update(stored.id for stored in await self._store.waiting(self._filter))

    async def _find_stored(self) -> Selection | Ranking:
        selection = await self._query.select()
        if self._follows_causes:
            await self._find_requests()
            await self._add_related(await self._calls_of(self._requests))
            await self._follow([self._in_flight[id] for id in self._others & self._in_flight.keys()])
            async for page in self._summaries(selection):
                await self._follow(page)
        return selection

    async def _find_requests(self) -> None:
        capture, wanted = self._query.capture, Filter(annotations=self._filter.annotations, until=self._filter.until)
        await self._store.wait_for_backlog()
        self._requests = {row.id for row in await self._store.find_requests(wanted, None)}
        for id in capture.request_ids():
            request = served.request if (served := capture.requests.get(id)) else None
            if request and wanted.matches_annotations(request.annotations):
                self._requests.add(id)

    async def _follow(self, going: list[Stored]) -> None:
        """Adds what goes with these."""
        labels = [
            one for values in self._filter.annotations.values() for one in values if len(one) >= _LEAST_LABEL_CHARS
        ]
        run_ids = {str(named_run(stored.fields()) or "") for stored in going}
        self._is_in_a_run_id |= any(label in run_id for label in labels for run_id in run_ids)
        await self._add_related(await self._tool_calls_of(going))
        served = {stored.id for stored in going if stored.fields().get("direction") != "outbound"}
        await self._add_related(await self._calls_of(served))
        await self._add_related(await self._among("id", set(filter(None, map(twin_id, going)))))
        await self._add_related(await self._served_sides([one for one in going if one.id not in served]))
        causes = await self._among("id", {stored.cause_id for stored in going if stored.cause_id})
        for cause in filter(self._lacks_annotation, causes):
            calls = [one async for one in self._found(Filter({"cause": {cause.id}}))]
            if all(one.id in self._others or self._matches_but_for_text(one) for one in calls):
                await self._add_related([cause])

    async def _add_related(self, records: Iterable[Stored]) -> None:
        if new := [one for one in records if one.id not in self._others and self._lacks_annotation(one)]:
            self._others.update(one.id for one in new)
            await self._follow(new)

    async def _calls_of(self, causes: set[str]) -> list[Stored]:
        return await self._among("cause", causes)

    async def _tool_calls_of(self, going: list[Stored]) -> list[Stored]:
        """Each has the `run_id` of the reply that asked for it."""
        ids, run_ids = {one.id for one in going}, {one.fields().get("run_id") or None for one in going}
        apis = {name for name in api_names() if dialect_named(name).calls_tools}
        searches = [Filter({"api": apis, "run_id": named})] if (named := set(filter(None, run_ids))) else []
        if None in run_ids:
            searches.append(Filter({"api": apis}, without={"run_id"}, since=min(one.started_at for one in going)))
        found = {one.id for search in searches async for one in self._found(search) if caller_id(one) in ids}
        return await self._among("id", found)

    async def _served_sides(self, sent: list[Stored]) -> list[Stored]:
        """Where the served side was stored last, only that names the other. It began during the call."""
        if not (by_id := {one.id: one for one in sent if not twin_id(one)}):
            return []
        since, until = (
            min(one.started_at for one in by_id.values()),
            max(ended_at(one.fields()) for one in by_id.values()),
        )
        during = Filter({"direction": {"inbound"}, "model": {one.model for one in sent}}, since=since, until=until)
        return await self._among("id", {one.id async for one in self._found(during) if twin_id(one) in by_id})

    async def _among(self, name: str, values: set[str]) -> list[Stored]:
        """The records with one of these values that pass the filters, annotations aside."""
        exact, found = self._filter.exact, list[Stored]()
        wanted = list(values & exact.get(name, values))
        for start in range(0, len(wanted), _IDS_AT_ONCE):
            some = exact | {name: set(wanted[start : start + _IDS_AT_ONCE])}
            found += [one async for one in self._found(replace(self._filter, exact=some, annotations={}))]
        return found

    async def _found(self, filter: Filter) -> AsyncIterator[Stored]:
        """Without their bodies."""
        for stored in self._in_flight.values():
            if filter.matches(stored):
                yield stored
        async for page in self._summaries(await self._store.select(filter, [], None)):
            for stored in page:
                yield stored

    async def _summaries(self, selection: Selection | Ranking) -> AsyncIterator[list[Stored]]:
        async for rows in selection.pages():
            unstored = [await self._store.get(row.id) for row in rows if isinstance(row.key, str)]
            pages = self._store.pages([row.key for row in rows if isinstance(row.key, int)], with_bodies=False)
            yield [*filter(None, unstored), *[stored async for page in pages for stored in page.values()]]
            await self._query.pace.yield_if_due()

    def _lacks_annotation(self, stored: Stored) -> bool:
        """Whether it lacks one of the filter's, and has no other value for any. `None` is no value."""
        found, wanted = jsonlib.loads_object(stored.annotations), self._filter.annotations
        own = Filter(annotations={key: values for key, values in wanted.items() if found.get(key) is not None})
        return own.matches_annotations(stored.annotations) and not self._filter.matches_annotations(stored.annotations)

    def _matches_but_for_text(self, stored: Stored) -> bool:
        """A summary cannot show that it has the text."""
        return not self._filter.texts and self._filter.matches(stored)

    async def _remove(self, ids: list[str]) -> None:
        exchanges = list(filter(None, map(self._query.in_flight.get, ids)))
        for exchange in exchanges:
            exchange.is_deleted = True
        await self._query.capture.catch_up()
        try:
            await self._removal.delete(ids)
        except CannotDelete:
            for exchange in exchanges:
                exchange.is_deleted = False
            raise

    async def _remove_the_rest(self, erasure: Erasure | None) -> None:
        """The calls that are only counted, and the requests that stay because they have calls of other users."""
        await self._removal.delete_unread(self._filter)
        if self._requests and "cause" not in self._filter.exact:
            lacking = self._filter.without | {ANNOTATION + key for key in self._filter.annotations}
            exact = self._filter.exact | {"cause": self._requests}
            await self._removal.delete_unread(replace(self._filter, exact=exact, annotations={}, without=lacking))
        left = (await self._store.requests(self._requests)).values()
        await self._removal.replace_requests([erased_request(one) for one in left if erasure and erasure.covers(one)])
