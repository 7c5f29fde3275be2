"""From what was captured to its record, and the reduced forms of a record. Pure functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from asgi_recorder._apis import (
    OTHER,
    dialect_by_shape,
    dialect_for_exchange,
    dialect_for_path,
    dialect_named,
    dialect_of_call,
    facts,
    needs_shape,
    opens_session,
)
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.turns import ToolCall, as_text
from asgi_recorder._apis.unread import without_ids
from asgi_recorder._build import errors
from asgi_recorder._build.asked_calls import AskedCalls
from asgi_recorder._build.credentials.scrub import without_secrets
from asgi_recorder._build.headers import SIGNED, header_fields, stated_purpose
from asgi_recorder._build.outcome import outcome_of, speed_of
from asgi_recorder._build.run_ids import RunIds
from asgi_recorder._common import jsonlib
from asgi_recorder._cost.billing import Billing
from asgi_recorder._record.captured import NO_BODY, Captured, Cause, Decoded
from asgi_recorder._record.record import Record, Stored, label, url_of
from asgi_recorder._wire.shorten import shorten

_PREVIEW_FROM_BYTES = 32 * 1024
"""A larger record gets its preview while its request is parsed anyway."""
_NOT_YET_KNOWN = ("duration_ms", "ttft_ms", "usage", "tokens", "cost", "tokens_per_second", "finish_reason")


class BuildContext(NamedTuple):
    """What the records of one recorder are made with."""

    billing: Billing
    run_ids: RunIds
    sample_rate: float
    asked_calls: AskedCalls


def build_record(captured: Captured, request: Decoded, response: Decoded, limit: int, context: BuildContext) -> Stored:
    asked = request.value if type(request.value) is dict else {}
    upstream = captured.upstream and label(captured.upstream)
    dialect = _dialect(captured, request, response)
    found = facts(dialect, response.value)
    model = dialect.requested_model(captured.path, asked)
    state, status, error = outcome_of(captured, response, dialect)
    measures = _measures(dialect, asked, response) if 200 <= captured.status < 300 else {}
    charge = context.billing.charge(captured, captured.upstream, dialect, model, response, found, measures)

    end_time = captured.end_time and ((captured.socket and captured.socket.generated_at) or captured.end_time)
    duration = end_time and end_time - captured.start_time
    ttft = response.first_token_at and response.first_token_at - captured.start_time
    ttft = None if captured.socket and captured.socket.waited is None else ttft
    # A reply that is fetched comes as fast as the server can send what it has.
    is_timed = captured.end_time and not (captured.method == "GET" and dialect.can_be_fetched)
    fields = {
        "id": captured.id,
        "model": label(model or found.model or "unknown"),
        "method": label(captured.method),
        "url": url_of(captured.root_path, captured.path),
        "timestamp": int(captured.started_at),
        "status_code": status,
        "api": dialect.name,
        "state": state,
        "direction": "outbound" if captured.is_outbound else "inbound",
        "instance": captured.instance,
        "upstream": upstream if captured.is_outbound else None,
        **header_fields(captured.request_headers, captured.response_headers),
        "query": {name: label(value) for name, value in (captured.query or {}).items() if name in dialect.query},
        "streamed": response.streamed,
        "truncated": request.is_cut or response.is_cut or captured.is_cut or len(error or b"") > limit,
        "started_at": round(captured.started_at, 6),
        "duration_ms": _milliseconds(duration),
        "ttft_ms": _milliseconds(ttft),
        "usage": (found.usage or {"input_tokens": None, "output_tokens": None}) | measures if measures else found.usage,
        **charge.fields(),
        "tokens_per_second": speed_of(response, dialect, found.usage, end_time or 0) if is_timed else None,
        "finish_reason": found.finish_reason and label(found.finish_reason),
        "run_id": (run_id := context.run_ids.find(captured.annotations, captured, dialect, asked)),
        **({"command_id": captured.command_id} if captured.command_id else {}),
        **({"sample_rate": context.sample_rate} if context.sample_rate < 1 else {}),
        **({"signed": True} if SIGNED in captured.request_headers else {}),
        **({"transport": "websocket"} if captured.socket else {}),
        **({"proxy_to": upstream} if upstream and not captured.is_outbound else {}),
    }
    if reply_id := "" if captured.socket else _fetched_id(dialect, response.value):
        fields["reply_id"] = label(reply_id)
    if dialect.calls_tools:
        # One that was refused, or that asks for more input, is made again.
        is_last_try = bool(captured.end_time and 0 < captured.status < 400 and not found.finish_reason)
        fields |= _tool_fields(captured, run_id, dialect.tool_call(asked), is_last_try, context.asked_calls)
        run_id = fields["run_id"]
    elif type(response.value) is dict:
        context.asked_calls.note(captured, run_id, dialect, response.value)
    if run_id and captured.end_time and not (captured.needs_known_api and dialect is OTHER):
        fields["run_index"] = context.run_ids.next_index(run_id)
    if purpose := stated_purpose(captured.request_headers) or dialect.purpose(asked):
        fields["purpose"] = purpose
    if captured.cause:
        fields["cause"] = _cause(captured.cause)
    body = None if status >= 400 else response.data
    stored = Stored(fields, request.data, body, error and shorten(error, limit), captured.annotations, captured.config)
    if stored.size > _PREVIEW_FROM_BYTES and not request.is_cut:
        stored.note_preview(dialect.preview(asked))
    return without_secrets(stored, dialect.name, captured, request, response, limit, context.run_ids.digest)


def build_request(captured: Captured, limit: int, context: BuildContext) -> Stored:
    """The record of a cause that is not an exchange. An exception fails it even after its reply has been sent."""
    status, error = captured.status, captured.exception
    if captured.end_time is None:
        state = "in_flight"
    else:
        state = "failed" if error or status >= 400 else "completed" if captured.is_complete else "disconnected"
        if not (status or captured.is_complete):  # else its reply was not watched, and its status is unknown
            status = 500 if error else 408
    fields = {
        "id": captured.id,
        "model": "unknown",
        "method": label(captured.method),
        "url": url_of(captured.root_path, captured.path),
        "timestamp": int(captured.started_at),
        "status_code": status,
        "api": OTHER.name,
        "state": state,
        "direction": "inbound",
        "instance": captured.instance,
        **header_fields(captured.request_headers, captured.response_headers),
        "truncated": captured.is_cut,
        "started_at": round(captured.started_at, 6),
        "duration_ms": _milliseconds(captured.end_time and captured.end_time - captured.start_time),
        "run_id": None,
    }
    stored = Stored(fields, b"", b"", error, captured.annotations)
    return without_secrets(stored, OTHER.name, captured, NO_BODY, NO_BODY, limit, context.run_ids.digest)


def build_unread(captured: Captured, limit: int, context: BuildContext) -> Stored:
    """What is kept of a call that no dialect reads: where it went, when, and for whom."""
    fields = {
        "id": captured.id,
        "model": "unknown",
        "method": label(captured.method),
        "url": url_of(None, without_ids(captured.path)),
        "timestamp": int(captured.started_at),
        "status_code": 0,
        "api": OTHER.name,
        "state": "completed",
        "direction": "outbound" if captured.is_outbound else "inbound",
        "instance": captured.instance,
        "upstream": captured.upstream and label(captured.upstream),
        **header_fields({}, {}),
        "started_at": round(captured.started_at, 6),
        "run_id": context.run_ids.find_unread(captured.annotations, captured),
    }
    if captured.cause:
        fields["cause"] = _cause(captured.cause)
    stored = Stored(fields, annotations=captured.annotations)
    return without_secrets(stored, OTHER.name, captured, NO_BODY, NO_BODY, limit, context.run_ids.digest)


def run_id_after_redact(record: Record, captured: Captured, run_ids: RunIds) -> str | None:
    """Taken again from what `redact` left of the annotations and the request."""
    annotations = jsonlib.dumps({"run_id": record.annotations.get("run_id")})
    request = jsonlib.loads_object(record.request) if isinstance(record.request, str | bytes) else {}
    return run_ids.find(annotations, captured, dialect_named(str(record.api)), request)


def with_labels(stored: Stored, names: Sequence[str]) -> Stored:
    """With these of its annotations among its fields, where a summary has them too."""
    if not names:
        return stored
    found = jsonlib.loads_object(stored.annotations)
    return stored.with_fields(stored.fields() | {"labels": {key: _short(found[key]) for key in names if key in found}})


def _short(value: Any) -> Any:
    return label(as_text(value)) if isinstance(value, str | list | dict) else value


def without_bodies(stored: Stored, labels: Sequence[str] = ()) -> Stored:
    """What `record_bodies=False` keeps."""
    error = stored.error and jsonlib.dumps({"error": errors.type_and_code(stored.error)})
    found = jsonlib.loads_object(stored.annotations, keeps_digits=True) if labels else {}
    annotations = jsonlib.dumps({key: found[key] for key in labels if key in found})
    fields = stored.fields()
    if ":" in fields.get("tool", ""):  # the address of a resource says as much as a tool's arguments do
        fields["tool"] = f"{fields['tool'].partition(':')[0]}:"
    return Stored(fields, b"", stored.response and b"", error, annotations, stored.config)


def without_text(stored: Stored) -> Stored:
    """What may be shown of a record that `redact` has not passed: nothing that it might have removed."""
    bare = without_bodies(stored)
    fields: dict[str, Any] = stored.fields() | header_fields({}, {}) | {"query": {}, "run_id": None}
    if isinstance(cause := fields.get("cause"), dict):
        cause.pop("url", None)
    return Stored(fields, b"", bare.response, bare.error)


def as_started(stored: Stored) -> Stored:
    """A record as it was when its request had been read."""
    fields = stored.fields() | dict.fromkeys(_NOT_YET_KNOWN) | {"state": "in_flight", "status_code": 0}
    for name in ("cost_missing", "rates", "run_index", "same_call", "reply_id"):
        fields.pop(name, None)
    return Stored(fields, stored.request, annotations=stored.annotations, config=stored.config)


def is_left_out(captured: Captured, request: Decoded, response: Decoded) -> bool:
    if type(asked := request.value) is dict and "jsonrpc" in asked and opens_session(asked):
        return True
    return captured.needs_known_api and _dialect(captured, request, response) is OTHER


def _dialect(captured: Captured, body: Decoded, response: Decoded) -> Dialect:
    if by_start := dialect_of_call(body.data):
        return by_start
    request, reply = body.value if type(body.value) is dict else {}, response.value
    if reply is None:
        reply = jsonlib.loads(response.error) if response.error else response.data or None
    if needs_shape(captured.path):
        has_come = captured.is_complete or response.value is not None
        is_telling = has_come and captured.status < 400 and not response.error
        return dialect_by_shape(captured.path, captured.upstream, request, reply, is_telling)
    dialect = dialect_for_exchange(captured.path, request, reply)
    # With no reply to tell by, a call that asks for a model is taken for what its path usually is.
    asks_model = captured.socket or (captured.upstream and "model" in request)
    if dialect is OTHER and asks_model and not 0 < captured.status < 400:
        return dialect_for_path(captured.path)
    return dialect


def _fetched_id(dialect: Dialect, reply: Any) -> str:
    """The id of a reply whose tokens may be on another record of it."""
    may_be_fetched = dialect.can_be_fetched and type(reply) is dict and dialect.is_background(reply) is not False
    return dialect.reply_id(reply) if may_be_fetched else ""


def _tool_fields(captured: Captured, run_id: str | None, call: ToolCall, is_last_try: bool, asked: AskedCalls) -> Json:
    """It is in the run of the reply that asked for it."""
    fields = {"model": "", "tool": label(call.name or "unknown"), "run_id": run_id}
    if caller := asked.find(captured, run_id, call, is_last_try):
        fields |= {"called_by": caller.id, "run_id": caller.run_id}
    return fields


def _cause(cause: Cause) -> dict[str, str]:
    return {"id": cause.id, "method": cause.method} | ({} if cause.url is None else {"url": cause.url})


def _measures(dialect: Dialect, request: Json, response: Decoded) -> dict[str, float]:
    found = dialect.measures(request, response.value if type(response.value) is dict else {})
    return {name: amount for name, amount in found.items() if amount is not None}


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)
