"""From what an exchange captured to its record, and the reduced forms of a record."""

from typing import TYPE_CHECKING, Any

from asgi_recorder import _errors, _headers, _json
from asgi_recorder._bodies.shorten import shorten
from asgi_recorder._dialects import api_for_path, facts
from asgi_recorder._process import process
from asgi_recorder._reader import Reader
from asgi_recorder._record import Stored, label

if TYPE_CHECKING:
    from asgi_recorder._exchange import Exchange

_NOT_YET_KNOWN = dict.fromkeys(("duration_ms", "ttft_ms", "usage", "tokens_per_second", "finish_reason"))


def describe(exchange: "Exchange", asked: Reader, answered: Reader, ended: bool, limit: int) -> Stored:
    api = api_for_path(exchange.path)
    request, question, request_lost = asked.content()
    response, reply, response_lost = answered.content()
    found = facts(api, reply)
    named = question.get("model") if isinstance(question, dict) else None
    folder = answered.folder
    status, annotations = exchange.status, exchange.annotations
    is_cut = request_lost or response_lost or exchange.incomplete or bool(annotations and annotations.truncated)

    sent_whole = exchange.complete or _has_sent_its_length(exchange, answered) or bool(folder and folder.closed)
    error = folder.error if folder else None
    if status >= 400:
        is_plain = not response.lstrip().startswith(b"{")
        error = (exchange.exception if is_plain else None) or _errors.from_body(response, status)
    elif not sent_whole:
        error = error or exchange.exception

    state = "in_flight" if not ended else "failed" if error else "completed" if sent_whole else "disconnected"
    if ended and not status:
        status = 500 if error else 408
    fields = {
        "id": exchange.id,
        "model": label(named if isinstance(named, str) and named else found.model or "unknown"),
        "method": label(exchange.method),
        "url": label(exchange.path),
        "timestamp": int(exchange.started_at),
        "status_code": status,
        "api": api,
        "state": state,
        "direction": "inbound" if exchange.upstream is None else "outbound",
        "instance": process.name,
        "upstream": exchange.upstream and label(exchange.upstream),
        **_headers.header_fields(exchange.headers, exchange.response_headers or {}),
        "query": exchange.query or {},
        "streamed": bool(answered.streamed),
        "truncated": is_cut or len(error or b"") > limit,
        "started_at": round(exchange.started_at, 6),
        "duration_ms": _milliseconds(exchange.duration if ended else None),
        "ttft_ms": _milliseconds(exchange.ttft),
        "usage": found.usage,
        "tokens_per_second": _speed(exchange, reply, found.usage) if ended else None,
        "finish_reason": found.finish_reason and label(found.finish_reason),
    }
    return Stored(
        fields,
        request,
        None if status >= 400 else response,
        error and shorten(error, limit),
        annotations.to_json() if annotations else b"{}",
        exchange.config,
    )


def without_bodies(stored: Stored) -> Stored:
    """What `record_bodies=False` keeps."""
    error = stored.error and _json.dumps({"error": _errors.type_and_code(stored.error)})
    return Stored(stored.fields(), b"", stored.response and b"", error, config=stored.config)


def without_text(stored: Stored) -> Stored:
    """What may be shown of a record that `redact` has not passed: nothing that it might have removed."""
    blank: dict[str, Any] = {**_headers.header_fields({}, {}), "query": {}}
    bare = without_bodies(stored)
    return Stored(stored.fields() | blank, b"", bare.response, bare.error)


def as_started(stored: Stored) -> Stored:
    """A record as it was when its request had been read."""
    fields = stored.fields() | _NOT_YET_KNOWN | {"state": "in_flight", "status_code": 0}
    return Stored(fields, stored.request, annotations=stored.annotations, config=stored.config)


def _has_sent_its_length(exchange: "Exchange", answered: Reader) -> bool:
    """A client that has every promised byte may hang up before the app sends its last, empty message."""
    return (exchange.response_headers or {}).get(b"content-length") == b"%d" % answered.received


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)


def _speed(exchange: "Exchange", reply: Any, usage: dict[str, Any] | None) -> float | None:
    """Tokens after the first over the time after the first, or else what llama.cpp measured."""
    tokens = usage and usage.get("output_tokens")
    if isinstance(tokens, int) and 1 < tokens < 2**63 and exchange.ttft and exchange.duration > exchange.ttft:
        return round((tokens - 1) / (exchange.duration - exchange.ttft), 2)
    timings = reply.get("timings") if isinstance(reply, dict) else None
    speed = timings.get("predicted_per_second") if isinstance(timings, dict) else None
    return round(float(speed), 2) if isinstance(speed, int | float) and 0 < speed < 2**63 else None
