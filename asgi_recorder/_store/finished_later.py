"""Finds the calls that a total does not leave out after all, though they have no tokens.

A call may only begin a reply, or lose its stream. A later fetch with the same `reply_id` then has the tokens. A stored
record never changes, so the two are matched when they are added up.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress

from asgi_recorder._apis import DIALECTS
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.stats import MEASURES, Group
from asgi_recorder._store.backend import Backend, State

_MAX_READ = 50_000
"""Of each kind of record, the newest. An older call still shows as left out."""
_AT_ONCE = 2000


def finished_later(backend: Backend, filter: Filter, state: State, low: Place, high: Place) -> Iterator[list[int]]:
    """The numbers of those that match and whose fetch does too, in parts. A part may be empty."""
    fetched = {name for name, dialect in DIALECTS.items() if dialect.can_be_fetched}
    if not (apis := fetched & filter.exact.get("api", fetched)):
        return
    begun, fetches = list[int](), list[int]()
    names = ("uncounted", "input", "output", "tokens_per_second")
    for part in backend.columns(replace(filter, exact=filter.exact | {"api": apis}), state, low, high, names):
        begun += compress(part["seq"], part["uncounted"])
        rows = zip(part["seq"], *(part[name] for name in names), strict=True)
        # A fetch has no speed.
        fetches += [seq for seq, is_bare, input, output, speed in rows if (input or output) and not (is_bare or speed)]
        begun, fetches = (_newest(seqs) if len(seqs) > 2 * _MAX_READ else seqs for seqs in (begun, fetches))
        yield []
    waiting: dict[str, list[int]] = {}
    for pairs in _reply_ids(backend, begun):
        for seq, reply_id in pairs:
            waiting.setdefault(reply_id, []).append(seq)
        yield []
    for pairs in _reply_ids(backend, fetches if waiting else []):
        yield [seq for _, reply_id in pairs for seq in waiting.pop(reply_id, ())]
        if not waiting:
            return


def taken_back(groups: Iterable[Group]) -> list[Group]:
    """Added to totals that have these groups, they undo only their counts of what is left out."""
    empty = [one._replace(records=0, tokens={}, cost=None, measures=[()] * len(MEASURES)) for one in groups]
    return [one._replace(unpriced=-one.unpriced, uncounted=-one.uncounted) for one in empty]


def _newest(seqs: list[int]) -> list[int]:
    return sorted(seqs, reverse=True)[:_MAX_READ]


def _reply_ids(backend: Backend, seqs: list[int]) -> Iterator[list[tuple[int, str]]]:
    seqs = _newest(seqs)
    for start in range(0, len(seqs), _AT_ONCE):
        columns = backend.columns_at(seqs[start : start + _AT_ONCE], ("seq", "reply_id"))
        yield [(seq, id) for seq, id in zip(columns["seq"], columns["reply_id"], strict=True) if id]
