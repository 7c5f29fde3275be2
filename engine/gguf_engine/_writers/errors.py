"""An error in the shape of each API."""

from typing import Any

from gguf_engine._errors import ContextOverflow, RequestError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = _too_long(error) if isinstance(error, ContextOverflow) else error.message
    return {"type": "error", "error": openai_error(error)["error"] | {"type": kind, "message": message}}


def _too_long(error: ContextOverflow) -> str:
    """Anthropic's own words, from which clients read how much to leave out."""
    # A prompt that fills the context exactly leaves no room for a reply.
    most = error.context - (error.tokens == error.context)
    return (
        f"prompt is too long: {error.tokens} tokens > {most} maximum" + " (the rest was not counted)" * error.at_least
    )
