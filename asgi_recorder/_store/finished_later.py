"""Finds the calls that a total does not leave out after all, though they have no tokens.

A call may only begin a reply, or lose its stream. A later fetch with the same `reply_id` then has the tokens. A stored
record never changes, so the two are matched when they are added up.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress

from asgi_recorder._apis import DIALECTS
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.stats import MEASURES, Group, Stats
from asgi_recorder._store.backend import Backend, State

_MAX_READ = 50_000
"""A total of more records looks only at so many of the store's newest. An older call still shows as left out."""
_AT_ONCE = 2000


def finished_later(
    backend: Backend, filter: Filter, state: State, low: Place, high: Place, stats: Stats
) -> Iterator[list[int]]:
    """The numbers of those that match and whose fetch does too, in parts that may be empty."""
    if not stats.uncounted:
        return
    if stats.count > _MAX_READ:
        state = state._replace(first_seq=max(state.first_seq, state.last_seq - _MAX_READ + 1))
    fetched = {name for name, dialect in DIALECTS.items() if dialect.can_be_fetched}
    if not (apis := fetched & filter.exact.get("api", fetched)):
        return
    of_apis, waiting = replace(filter, exact=filter.exact | {"api": apis}), dict[str, list[int]]()
    begun, fetches = list[int](), list[int]()
    for part in backend.columns(of_apis, state, low, high, ["uncounted"]):
        begun += compress(part["seq"], part["uncounted"])
        yield []
    for pairs in _reply_ids(backend, begun):
        for seq, reply_id in pairs:
            waiting.setdefault(reply_id, []).append(seq)
        yield []
    if not waiting:
        return
    names = ("seq", "input", "output", "tokens_per_second", "uncounted")
    for part in backend.columns(of_apis, state, low, high, names):
        rows = zip(*map(part.__getitem__, names), strict=True)
        # A fetch has no speed.
        fetches += [seq for seq, input, output, speed, is_bare in rows if (input or output) and not (speed or is_bare)]
        yield []
    for pairs in _reply_ids(backend, fetches):
        yield [seq for _, reply_id in pairs for seq in waiting.pop(reply_id, ())]
        if not waiting:
            return


def taken_back(groups: Iterable[Group]) -> list[Group]:
    """Added to totals that have these groups, they undo only their counts of what is left out."""
    empty = [one._replace(records=0, tokens={}, cost=None, measures=[()] * len(MEASURES)) for one in groups]
    return [one._replace(unpriced=-one.unpriced, uncounted=-one.uncounted) for one in empty]


def _reply_ids(backend: Backend, seqs: list[int]) -> Iterator[list[tuple[int, str]]]:
    for start in range(0, len(seqs), _AT_ONCE):
        columns = backend.columns_at(seqs[start : start + _AT_ONCE], ("seq", "reply_id"))
        yield [(seq, id) for seq, id in zip(columns["seq"], columns["reply_id"], strict=True) if id]
