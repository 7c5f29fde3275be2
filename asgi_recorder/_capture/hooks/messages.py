"""The errors of urllib3 and aiohttp, without the headers and passwords that some of them quote."""

import contextlib
import re

_EDITS = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        (r"^(Invalid header \w+) .*", r"\1"),  # a header of any name may hold a key
        (r" Connection<ConnectionKey\(.*\)>", ""),  # has the proxy's password
        (r"^<?RawResponseMessage\(.*", "The server disconnected in the head of its reply."),  # has its cookies
    )
]


def without_secrets(error: BaseException | None) -> BaseException | None:
    """The error itself, or a stand-in whose class has the same name."""
    with contextlib.suppress(Exception):
        for pattern, replacement in _EDITS:
            message, count = pattern.subn(replacement, str(error))
            if count:
                error = type(type(error).__name__, (Exception,), {})(message)
    return error
