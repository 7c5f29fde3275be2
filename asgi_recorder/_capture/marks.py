"""The headers by which a request may be of an API that has no path of its own. Pythons under `run` load this too."""

from collections.abc import Callable, Iterable, Sequence

HasMark = Callable[[Iterable[Sequence[bytes]]], bool]


def mark_finder(marks: Iterable[Sequence[str]]) -> HasMark:
    """A mark is a header's name and a text that its value has. The test is of headers with names in lower case."""
    texts = {name.encode(): text.encode() for name, text in marks}

    def has_mark(headers: Iterable[Sequence[bytes]]) -> bool:
        # It runs on every POST of a host, and a generator would take twice as long.
        for name, value in headers:  # noqa: SIM110
            if name in texts and texts[name] in value:
                return True
        return False

    return has_mark
