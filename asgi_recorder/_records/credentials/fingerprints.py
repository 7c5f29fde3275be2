"""What is kept of the secrets in headers and the query: enough to know one where it is quoted, and no more.

So an exchange can wait unread with no key in memory, and nothing is searched on the request's path.
"""

from collections.abc import Iterable
from typing import Any

from asgi_recorder._records.credentials import find
from asgi_recorder._records.credentials.find import SHORTEST

Fingerprints = tuple[Any, ...]
"""For each form of each secret: its first few bytes, its length, and its `hash`, which is keyed for this process."""

_AS_LETTERS = bytes.maketrans(b"_.-", b"aaa")  # nothing escapes these either
_MAX_CANDIDATES = 256


def with_header(known: Fingerprints, value: bytes) -> Fingerprints:
    """Cookies may be many, so a header with fewer secrets than are known goes first."""
    key = value.removeprefix(b"Bearer ")
    if len(key) < SHORTEST:
        return known
    if key.translate(_AS_LETTERS).isalnum():
        return _of_form(key) + known if known else _of_form(key)
    new = _of_secrets(find.in_header(value.decode("latin-1")))
    return (new + known if len(new) < len(known) else known + new)[: 3 * find.MAX_SECRETS]


def of_query(query: bytes) -> Fingerprints:
    return _of_secrets(find.in_query(query.decode("latin-1"))) if len(query) > SHORTEST else ()


def recover(fingerprints: Fingerprints, data: bytes) -> list[str]:
    """The secrets that `data` quotes."""
    found = []
    for index in range(0, min(len(fingerprints), 3 * find.MAX_SECRETS), 3):
        start, length, digest = fingerprints[index : index + 3]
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
    return tuple(part for form in find.long_enough((*secrets, *escaped)) for part in _of_form(form.encode()))


def _of_form(secret: bytes) -> Fingerprints:
    return secret[: 8 if len(secret) > 32 else len(secret) // 4], len(secret), hash(secret)
