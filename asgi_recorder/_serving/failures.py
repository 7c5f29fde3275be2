"""Network errors, in words for a person."""

import os

import httpx2


def cause(error: BaseException) -> str:
    """The plainest words in a chain of network errors, whose own messages are often empty."""
    link: BaseException | None = error
    for _ in range(10):
        if isinstance(link, BaseExceptionGroup):
            link = link.exceptions[0]
        if isinstance(link, ConnectionError) and link.errno:
            return os.strerror(link.errno).lower()
        link = link and (link.__cause__ or link.__context__)
    is_timeout = isinstance(error, httpx2.TimeoutException | TimeoutError)
    return "it took too long" if is_timeout else str(error).rstrip(".") or type(error).__name__
