"""Network errors, in words for a person."""

import os


def cause(error: BaseException) -> str:
    """The plainest words in a chain of network errors, whose own messages are often empty."""
    link: BaseException | None = error
    for _ in range(10):
        if isinstance(link, BaseExceptionGroup):
            link = link.exceptions[0]
        if isinstance(link, ConnectionError) and link.errno:
            return os.strerror(link.errno).lower()
        if isinstance(link, TimeoutError):
            return "it took too long"
        link = link and (link.__cause__ or link.__context__)
    return str(error).rstrip(".") or type(error).__name__
