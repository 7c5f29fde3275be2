"""What is kept of the secrets in headers and the query: enough to know one where it is quoted, and no more.

So an exchange can wait unread with no key in memory, and nothing is searched on the request's path.
"""

import itertools
import struct
from collections.abc import Iterable

from asgi_recorder._build.credentials import find

Fingerprints = bytes
"""For each form of each secret: its first few bytes, its length, and its `hash`, which is keyed for this process."""

_ONE = struct.Struct("<9pIq")
_MAX_BYTES = _ONE.size * find.MAX_SECRETS
_MAX_CANDIDATES = 256
_MAX_REMEMBERED = 512

_known: dict[int, Fingerprints] = {}
"""By the `hash` of a header's value. Most requests carry a key that an earlier one did."""


def of_header(value: bytes) -> Fingerprints:
    if (found := _known.get(hash(value))) is None:
        if len(_known) >= _MAX_REMEMBERED:
            _known.clear()
        found = _of_secrets(find.in_header(value.decode("latin-1")))
        if not find.is_signature(value):  # each is new
            _known[hash(value)] = found
    return found


def of_query(query: bytes) -> Fingerprints:
    return _of_secrets(find.in_query(query.decode("latin-1"))) if len(query) > find.SHORTEST else b""


def join(first: Fingerprints, second: Fingerprints) -> Fingerprints:
    """Cookies may be too many, so the shorter goes first."""
    return (first + second if len(first) <= len(second) else second + first)[:_MAX_BYTES]


def recover(fingerprints: Fingerprints, *texts: bytes) -> list[str]:
    """The secrets that any of these quotes."""
    found = []
    for (start, length, digest), data in itertools.product(_ONE.iter_unpack(fingerprints), texts):
        position = -1
        for _ in range(_MAX_CANDIDATES):
            if (position := data.find(start, position + 1)) < 0:
                break
            if hash(candidate := data[position : position + length]) == digest:
                found.append(candidate.decode(errors="replace"))
                break
    return found


def _of_secrets(secrets: Iterable[str]) -> Fingerprints:
    """Each as it was sent comes before any that is escaped, in case there are too many."""
    secrets = find.long_enough(secrets)
    escaped = [form for secret in secrets for form in find.escaped_forms(secret)]
    forms = [form.encode() for form in find.long_enough((*secrets, *escaped))]
    return b"".join(_ONE.pack(form[: len(form) // 4], len(form), hash(form)) for form in forms)
