"""Corrects a confined caller's totals for calls that were counted on a record which that caller cannot see.

When a call is both sent and served, the outbound record may be the second of the two. Its columns then have zeros, and
what the call spent is in its `same_call`.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from asgi_recorder._record.columns import Columns, columns_of
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.record import Stored, twin_id
from asgi_recorder._record.stats import MEASURES, Group
from asgi_recorder._store.backend import Backend, State


class Correction(NamedTuple):
    """The columns of the same records."""

    stored: Columns
    shown: Columns


def hidden_twins(
    backend: Backend, filter: Filter, seen: Filter, state: State, low: Place, high: Place, names: Collection[str]
) -> Iterator[Correction | None]:
    """Of the records that match `filter`, and whose twin does not match `seen`. `None` lets others take a turn."""
    if "outbound" not in filter.exact.get("direction", {"outbound"}):
        return
    sent = replace(filter, exact=filter.exact | {"direction": {"outbound"}})
    for part in backend.columns(sent, state, low, high, ["input"]):
        yield None
        zeros = [seq for seq, tokens in zip(part["seq"], part["input"], strict=True) if tokens == 0]
        for page in backend.read_pages(sorted(zeros), with_bodies=False):
            twins = {seq: id for seq, stored in page.items() if (id := twin_id(stored))}
            visible = matching_places(backend, seen, set(twins.values())) if twins else {}
            stored = [(seq, page[seq]) for seq, id in twins.items() if id not in visible]
            shown = [(seq, _with_spent(one)) for seq, one in stored]
            yield Correction(columns_of(stored, names), columns_of(shown, names))


def matching_places(backend: Backend, filter: Filter, ids: Collection[str]) -> dict[str, Place]:
    places = backend.places(ids)
    pages = backend.read_pages(sorted(int(seq) for _, seq in places.values()), bool(filter.texts))
    return {one.id: places[one.id] for page in pages for one in page.values() if filter.matches(one)}


def spent_in(same_call: dict[str, Any]) -> dict[str, Any]:
    return {name: same_call[name] for name in ("tokens", "cost", "cost_missing") if name in same_call}


def difference(stored: Iterable[Group], shown: Iterable[Group]) -> Iterator[Group]:
    """Added to totals that have the stored groups, it gives them the sums of the shown ones."""
    for sign, groups in ((-1, stored), (1, shown)):
        for one in groups:
            yield one._replace(
                records=0,
                tokens={name: count and sign * count for name, count in one.tokens.items()},
                cost=one.cost and sign * one.cost,
                unpriced=sign * one.unpriced,
                uncounted=sign * one.uncounted,
                measures=[()] * len(MEASURES),
            )


def _with_spent(stored: Stored) -> Stored:
    fields = stored.fields()
    return stored.with_fields(fields | spent_in(fields["same_call"]))
