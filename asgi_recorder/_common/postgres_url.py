"""A `postgresql://` URL that can be printed, logged or put in an error by any code, since its text has no password."""

import re
from typing import Self

_SCHEME = re.compile(r"\s*postgres(?:ql)?://")
_HOST = r"(?:[\w.%-]*|\[[0-9a-fA-F:.]+\])(?::\d+)?"
_PLAIN = re.compile(rf"(?:(?P<user>[^:/?@]*)(?::[^/?@]*)?@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[\w.%-]*)?)(?:\?[^@]*)?")
"""In any other, a password with a character that was not percent-encoded may be taken for the host."""


class PostgresUrl(str):
    """As a string it has only the scheme, the user, the hosts and the database."""

    with_password: str

    def __new__(cls, url: str) -> Self:
        whole = getattr(url, "with_password", url).strip()
        scheme, _, rest = whole.partition("://")
        plain = _PLAIN.fullmatch(rest)
        shown = "@".join(filter(None, plain.group("user", "place"))) if plain else "..."
        self = super().__new__(cls, f"{scheme}://{shown}")
        self.with_password = whole
        return self


def is_postgres_url(value: object) -> bool:
    return isinstance(value, str) and bool(_SCHEME.match(value))


def hiding_password(place: str) -> str:
    """A file's path stays as it is."""
    return PostgresUrl(place) if is_postgres_url(place) else place
