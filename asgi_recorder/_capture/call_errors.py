"""The errors of HTTP libraries, without the headers and passwords that some of them quote."""

import contextlib
import re
from typing import cast

# By message and not by class, since an httpx transport that runs on aiohttp copies the message into its own errors.
_EDITS = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        (r"^(Invalid header \w+) .*", r"\1"),  # a header of any name may hold a key
        (r" Connection<ConnectionKey\(.*\)>", ""),  # has the proxy's password
        (r"^<?RawResponseMessage\(.*", "The server disconnected in the head of its reply."),  # has its cookies
    )
]


def for_record(error: Exception) -> Exception:
    """A stand-in whose class has the same name. Many network errors have no message."""
    name, message = type(error).__name__, ""
    with contextlib.suppress(Exception):
        message = str(error)
    if name == "LocalProtocolError":  # h11 quotes a header that it refuses
        message = message.partition(" b'")[0].partition(' b"')[0]
    for pattern, replacement in _EDITS:
        message = pattern.sub(replacement, message)
    return error_named(name, message or name)


def error_named(name: str, message: str) -> Exception:
    return cast(Exception, type(name, (Exception,), {})(message))
