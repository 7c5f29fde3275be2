"""What can go wrong: `ModelError` for whoever runs the engine, `RequestError` for whoever calls it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Stage = Literal["validate", "load", "prepare", "build", "dispatch", "respond"]


class ModelError(ValueError):
    """A model cannot be found, configured or loaded. The message gives the cause."""


class RequestError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, *, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after
        self.stage: Stage | None = None


class RunnerLost(RequestError):
    def __init__(self, *, unread: bool = False) -> None:
        message = "The model's runner stopped before it had answered. It is being restarted: send the request again."
        super().__init__(503, "runner_died", message, retry_after=1)
        self.unread = unread
        """Whether the runner never read the request, which therefore cannot be what ended it."""


class UnparsedReply(RequestError):
    def __init__(self) -> None:
        super().__init__(502, "runner_error", "The model's reply is not in the format of its chat template.")
        self.after_text = False
        """Whether a part of the reply had been read before."""


class ContextOverflow(RequestError):
    def __init__(self, message: str, param: str | None, tokens: int, context: int, *, at_least: bool) -> None:
        super().__init__(400, "context_length_exceeded", message, param)
        self.tokens = tokens
        self.context = context
        self.at_least = at_least


def invalid(param: str | None, message: str) -> RequestError:
    return RequestError(400, "invalid_value", message, param)


def unsupported(param: str, reason: str) -> RequestError:
    return RequestError(400, "unsupported_parameter", f"`{param}` cannot be honoured: {reason}.", param)


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    """Whatever goes wrong inside leaves as a `RequestError` that knows its stage."""
    try:
        yield
    except RequestError as error:
        error.stage = error.stage or name
        raise
    except Exception as cause:
        fault = RequestError(500, "internal_error", "The engine failed on this request. Its log has the cause.")
        fault.stage = name
        raise fault from cause
