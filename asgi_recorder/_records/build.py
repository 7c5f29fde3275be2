"""From what was captured to its record, and the reduced forms of a record. Pure functions."""

from asgi_recorder._common import jsonlib
from asgi_recorder._dialects import dialect_for_path, facts
from asgi_recorder._dialects.base import Dialect
from asgi_recorder._records import errors
from asgi_recorder._records.body_reader import BodyReader
from asgi_recorder._records.captured import Captured, Decoded
from asgi_recorder._records.credentials.scrub import without_secrets
from asgi_recorder._records.headers import header_fields
from asgi_recorder._records.outcome import outcome_of, speed_of
from asgi_recorder._records.pricing import Pricing
from asgi_recorder._records.record import MAX_LABEL_CHARS, Stored, label
from asgi_recorder._runtime.process import process
from asgi_recorder._wire.shorten import shorten

_NOT_YET_KNOWN = ("duration_ms", "ttft_ms", "usage", "tokens", "cost", "tokens_per_second", "finish_reason")


def build_record(captured: Captured, limit: int, pricing: Pricing) -> Stored:
    dialect = dialect_for_path(captured.path)
    request, response = _decode(captured, dialect, limit)
    found = facts(dialect, response.value)
    model = dialect.requested_model(captured.path, request.value if type(request.value) is dict else {})

    state, status, error = outcome_of(captured, response, dialect)
    duration = captured.end_time and captured.end_time - captured.start_time
    ttft = response.first_token_at and response.first_token_at - captured.start_time
    fields = {
        "id": captured.id,
        "model": label(model or found.model or "unknown"),
        "method": label(captured.method),
        "url": _url(captured.root_path, captured.path),
        "timestamp": int(captured.started_at),
        "status_code": status,
        "api": dialect.name,
        "state": state,
        "direction": "inbound" if captured.upstream is None else "outbound",
        "instance": process.name,
        "upstream": captured.upstream and label(captured.upstream),
        **header_fields(captured.request_headers, captured.response_headers),
        "query": {name: label(value) for name, value in (captured.query or {}).items()},
        "streamed": response.streamed,
        "truncated": request.is_cut or response.is_cut or captured.is_cut or len(error or b"") > limit,
        "started_at": round(captured.started_at, 6),
        "duration_ms": _milliseconds(duration),
        "ttft_ms": _milliseconds(ttft),
        "usage": found.usage,
        "tokens": found.tokens,
        "cost": None,
        "reply_headers": {},
        "run_id": jsonlib.loads_object(captured.annotations).get("run_id"),
        "tokens_per_second": captured.end_time and speed_of(response, dialect, found.usage, captured.end_time),
        "finish_reason": found.finish_reason and label(found.finish_reason),
    }
    body = None if status >= 400 else response.data
    stored = Stored(fields, request.data, body, error and shorten(error, limit), captured.annotations, captured.config)
    return without_secrets(stored, captured, request, response, limit)


def without_bodies(stored: Stored) -> Stored:
    """What `record_bodies=False` keeps."""
    error = stored.error and jsonlib.dumps({"error": errors.type_and_code(stored.error)})
    return Stored(stored.fields(), b"", stored.response and b"", error, config=stored.config)


def without_text(stored: Stored) -> Stored:
    """What may be shown of a record that `redact` has not passed: nothing that it might have removed."""
    bare = without_bodies(stored)
    return Stored(stored.fields() | header_fields({}, {}) | {"query": {}}, b"", bare.response, bare.error)


def as_started(stored: Stored) -> Stored:
    """A record as it was when its request had been read."""
    fields = stored.fields() | dict.fromkeys(_NOT_YET_KNOWN) | {"state": "in_flight", "status_code": 0}
    return Stored(fields, stored.request, annotations=stored.annotations, config=stored.config)


def _decode(captured: Captured, dialect: Dialect, limit: int) -> tuple[Decoded, Decoded]:
    if isinstance(captured.request, Decoded) and isinstance(captured.response, Decoded):
        return captured.request, captured.response
    request = BodyReader(dialect, limit, captured.request_headers)
    response = BodyReader(dialect, limit, captured.response_headers, captured.status)
    request.read(list(captured.request))
    response.read(list(captured.response))
    return request.finish(), response.finish()


def _url(root: str | None, path: str) -> str:
    if root and not path.startswith(root):  # as in a mount of Starlette before 0.33
        path = root.rstrip("/") + path
    # The end of a path names its API.
    return label(path if len(path) <= MAX_LABEL_CHARS else f"{path[: MAX_LABEL_CHARS - 35]}...{path[-32:]}")


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)
