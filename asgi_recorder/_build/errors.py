"""A record's `error`, which is always JSON."""

from typing import Any

from asgi_recorder._build.credentials import find
from asgi_recorder._build.credentials.fields import without_users
from asgi_recorder._build.credentials.fingerprints import Fingerprints, recover
from asgi_recorder._build.credentials.scrub import Scrubber
from asgi_recorder._build.headers import query_names
from asgi_recorder._common import jsonlib

_MAX_CODE_CHARS = 64
_MAX_MESSAGE_CHARS = 4096

STREAM_CUT_OFF = jsonlib.dumps(
    {"error": {"type": "incomplete_stream", "message": "The stream ended with no finish reason and no closing event."}}
)


class IncompleteReply(Exception):
    """Stands for an app that returned without finishing its reply, to a client that was still there."""


def incomplete_reply() -> IncompleteReply:
    return IncompleteReply("The app returned without finishing its reply.")


def from_exception(error: BaseException, fingerprints: Fingerprints, query: bytes) -> bytes:
    """Its message may quote URLs. A record keeps no user of one, and none of this query, whatever its names."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        message = str(error)[: 4 * _MAX_MESSAGE_CHARS]
    except Exception:
        message = ""
    message = without_users(message)
    values = find.long_enough(find.in_query(query.decode("latin-1"), lambda name: name not in query_names()))
    message = Scrubber([*recover(fingerprints, message.encode(errors="replace")), *values]).text(message)
    return jsonlib.dumps({"error": {"type": type(error).__name__, "message": message[:_MAX_MESSAGE_CHARS]}})


def from_body(body: bytes, status: int) -> bytes:
    try:
        jsonlib.loads(body)
    except ValueError:
        return jsonlib.dumps({"error": {"message": body.decode(errors="replace"), "code": status}})
    return body


def error_message(error: str) -> str:
    """The sentence inside an error body, or else all of it."""
    value: Any = jsonlib.loads_object(error)
    for key in ("response", "error", "detail", "message"):
        value = value.get(key) or value if isinstance(value, dict) else value
    return value if isinstance(value, str) else error


def type_and_code(error: bytes) -> dict[str, Any]:
    """The parts of an error that cannot quote a prompt: single words and numbers under `type` and `code`."""
    outer = jsonlib.loads_object(error)
    outer = outer["response"] if isinstance(outer.get("response"), dict) else outer
    inner = outer["error"] if isinstance(outer.get("error"), dict) else outer
    if "type" not in inner and "code" in inner and isinstance(inner.get("status"), str):  # as Google gives it
        inner = inner | {"type": inner["status"]}
    return {name: inner[name] for name in ("type", "code") if _is_code(inner.get(name))}


def _is_code(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and len(value) <= _MAX_CODE_CHARS and " " not in value)
