"""The calls to a provider that no dialect reads. Each is kept as a record with no bodies, only to be counted."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import Stored

MAX_ANNOTATION_BYTES = 2048
_MAX_CALLS, _MAX_PATHS = 10_000, 100
_BYTES_OF_A_CALL, _SHARE_OF_STORE = 4096, 16


class UnreadCall(NamedTuple):
    """Tells one apart where it travels among records."""

    stored: Stored


class Unread(NamedTuple):
    calls: Sequence[Stored] = ()
    counted_from: float = -math.inf
    """Calls that began before this may have gone, to keep within `most_kept`."""


def most_kept(max_bytes: int) -> int:
    """In a store of this size. The newest stay."""
    return max(1, min(_MAX_CALLS, max_bytes // _SHARE_OF_STORE // _BYTES_OF_A_CALL))


def as_lines(call: Stored) -> bytes:
    return b"%s\n%s" % (call.head, call.annotations)


def from_lines(data: bytes) -> Stored:
    head, _, annotations = data.partition(b"\n")
    return Stored(jsonlib.loads_object(head), annotations=annotations)


def counted(calls: Iterable[Stored], is_partial: bool) -> dict[str, Any]:
    """What a total gains when it leaves these out. The commonest paths come first."""
    counts = Counter((fields.get("upstream"), fields.get("url")) for fields in map(Stored.fields, calls))
    paths = [{"upstream": host, "path": path, "count": count} for (host, path), count in counts.most_common(_MAX_PATHS)]
    return {"unread": {"count": counts.total(), "paths": paths, "partial": is_partial}} if counts or is_partial else {}
