"""What the client raises."""

from typing import Any

from asgi_recorder._build.errors import error_message
from asgi_recorder._exports.printable import one_line

MAX_ERROR_BYTES = 64 * 1024
"""Read of a refusal's body."""

_MAX_MESSAGE_CHARS = 400


class ClientError(Exception):
    """The service could not be reached, refused, or answered something else than was asked for."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code


class StreamError(ClientError):
    """A stream was refused, sent an error frame, or held something unreadable. `body` is that JSON value or text."""

    def __init__(self, message: str, status_code: int | None = None, body: Any = None) -> None:
        super().__init__(message, status_code)
        self.body = body


def explanation(body: bytes) -> str:
    """A server's own words for an error, on one short line."""
    return one_line(" ".join(error_message(body.decode(errors="replace")).split())[:_MAX_MESSAGE_CHARS])
