"""Counts a reply once in a shared store, where one process has counted it and another fetches it again."""

from collections import OrderedDict
from typing import Any, NamedTuple

from asgi_recorder._apis import dialect_named
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import counted_reply_id, counts_of

MAX_LOOKED_BACK = 50_000
"""A fetch is compared with so many of a store's newest records."""
_MAX_LOOKED_BACK_BY_OTHERS = 1024
"""The call that began a reply can come after a fetch of it only by a moment."""


class _First(NamedTuple):
    id: str
    is_fetch: bool


class Sought(NamedTuple):
    """What finds the records that may have counted a new record's reply."""

    reply_id: str
    input_tokens: int | None
    newest: int
    """Among how many of the store's records."""


class CountedReplies:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._firsts: OrderedDict[str, _First] = OrderedDict()

    def note(self, fields: dict[str, Any]) -> _First | None:
        """Gives the first record that had its reply's tokens, which may be this one."""
        if not (reply_id := counted_reply_id(fields)):
            return None
        if len(self._firsts) > MAX_LOOKED_BACK:
            self._firsts.popitem(last=False)
        return self._firsts.setdefault(reply_id, _First(fields["id"], _is_fetch(fields)))

    def count_once(self, stored: Stored) -> Stored:
        """Two calls that are not fetches are both billed, though a server gives their replies one id."""
        first = self.note(fields := stored.fields()) if b'"reply_id"' in stored.head else None
        if not first or first.id == stored.id or not (first.is_fetch or _is_fetch(fields)):
            return stored
        kept = {name: value for name, value in fields.items() if name not in ("cost_missing", "rates")}
        cost = None if fields.get("cost") is None else 0.0
        return stored.with_fields(kept | {"tokens": dict.fromkeys(fields["tokens"], 0), "cost": cost})


def sought_for(stored: Stored) -> Sought | None:
    if b'"reply_id"' not in stored.head or not (reply_id := counted_reply_id(fields := stored.fields())):
        return None
    newest = MAX_LOOKED_BACK if _is_fetch(fields) else _MAX_LOOKED_BACK_BY_OTHERS
    return Sought(reply_id, counts_of(fields["tokens"])["input"], newest)


def _is_fetch(fields: dict[str, Any]) -> bool:
    return dialect_named(fields.get("api", "")).is_fetch(fields.get("method") or "", fields.get("url") or "")
