"""The headers by which a request may be of an API that has no path of its own. Pythons under `run` load this too."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

AnyHeaders = Iterable[Sequence[Any]]
"""Names and values as a library has them: as text or bytes, and in any case."""


def mark_finder(marks: Iterable[Sequence[str]]) -> Callable[[AnyHeaders], bool]:
    """A mark is a header's name and a text that its value has."""
    texts = {spelling: text for name, text in marks for spelling in (name, name.encode())}

    def has_mark(headers: AnyHeaders) -> bool:
        for name, value in headers:
            text = texts.get(name.lower())
            if text is not None and text in (value.decode("latin-1") if isinstance(value, bytes) else str(value)):
                return True
        return False

    return has_mark
