"""HAR 1.2, which the network panels of browsers import. What HAR has no place for is under `_record`."""

import http.client
from importlib import metadata
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._exports import resend
from asgi_recorder._exports.figures import moment, start_of
from asgi_recorder._exports.jsonl import request_json
from asgi_recorder._exports.printable import printable_json
from asgi_recorder._record.record import Stored


def _version() -> str:
    try:
        return metadata.version("asgi-recorder")
    except metadata.PackageNotFoundError:
        return "unknown"


HEAD = b'{"log":{"version":"1.2","creator":{"name":"asgi-recorder","version":"%s"},"entries":[\n' % _version().encode()
TAIL = b"\n]}}\n"


def entry(stored: Stored, cause: Stored | None, base_url: str) -> bytes:
    record = stored.to_record()
    headers = resend.headers_of(record) | ({"user-agent": record.user_agent} if record.user_agent else {})
    request = {
        "method": record.method,
        "url": resend.url_of(record, base_url),
        **_message(headers),
        "queryString": _pairs(record.query),
    }
    if record.request:
        request["postData"] = {"mimeType": headers["content-type"], "text": record.request}

    text = (record.error if record.response is None else record.response) or ""
    kind = "application/json" if text.lstrip().startswith(("{", "[")) else "text/plain"
    content = {"size": len(text.encode()), "mimeType": kind, "text": text}
    if record.streamed:
        content["comment"] = "An event stream, folded into the reply that the same call gives without one."
    kept = record.reply_headers if isinstance(record.reply_headers, dict) else {}
    response = {
        "status": record.status_code,
        "statusText": http.client.responses.get(record.status_code, ""),
        **_message(({"content-type": kind} if text else {}) | kept),
        "content": content,
        "redirectURL": "",
    }

    total = record.duration_ms or 0
    wait = total if record.ttft_ms is None else min(record.ttft_ms, total)
    rest = stored.fields() | {"annotations": jsonlib.loads_exact(stored.annotations.decode(errors="replace"))}
    if record.error is not None and record.response is not None:
        rest["error"] = record.error
    if stored.config:
        rest["config"] = jsonlib.loads_exact(stored.config.decode(errors="replace"))
    if cause:
        rest["cause_request"] = request_json(cause)
    value = {
        "startedDateTime": moment(start_of(record)).isoformat(timespec="milliseconds"),
        "time": total,
        "request": request,
        "response": response,
        "cache": {},
        "timings": {"send": 0, "wait": wait, "receive": round(total - wait, 3)},
        "_record": rest,
    }
    return printable_json(jsonlib.dumps(value))


def _message(headers: dict[str, str]) -> dict[str, Any]:
    """The sizes are of the bytes on the wire, which are not kept. HAR writes that as -1."""
    return {"httpVersion": "HTTP/1.1", "cookies": [], "headers": _pairs(headers), "headersSize": -1, "bodySize": -1}


def _pairs(values: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]
