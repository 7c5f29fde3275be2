"""The few headers and query parameters that are kept. Everything not listed here, credentials above all, is not."""

import re
from typing import Any
from urllib.parse import parse_qsl

from asgi_recorder._record import MAX_LABEL_CHARS, label

_FOR_REPLAY = (b"content-type", b"anthropic-version", b"anthropic-beta", b"openai-beta", b"extra-usage")
_FOR_CORRELATION = (b"x-correlation-id", b"x-request-id")
_QUERY = ("api-version", "beta")
_MAY_HOLD_QUERY = re.compile("|".join(_QUERY).encode())
_MAX_QUERY_BYTES = 8192
_MAX_VALUE_BYTES = MAX_LABEL_CHARS + 1
_SEQUENCES = (list, tuple)
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

_OF_REQUEST = frozenset(
    (*_FOR_REPLAY, *_FOR_CORRELATION, b"user-agent", b"x-request-origin", b"traceparent", b"content-encoding")
)
_OF_RESPONSE = frozenset((*_FOR_CORRELATION, b"content-type", b"content-encoding", b"content-length"))


def of_request(headers: Any) -> dict[bytes, bytes]:
    """Servers give the names in lower case."""
    picked = {}
    # ASGI allows any iterable, and reading a generator would use it up.
    if isinstance(headers, _SEQUENCES):
        for name, value in headers:
            if name in _OF_REQUEST:
                picked[name] = value[:_MAX_VALUE_BYTES]
    return picked


def of_response(headers: Any) -> dict[bytes, bytes]:
    """Apps may give the names in any case."""
    picked = {}
    if isinstance(headers, _SEQUENCES):
        for name, value in headers:
            if name in _OF_RESPONSE or (name := name.lower()) in _OF_RESPONSE:
                picked[name] = value[:_MAX_VALUE_BYTES]
    return picked


def pick_query(query: bytes) -> dict[str, str]:
    if not _MAY_HOLD_QUERY.search(query):
        return {}
    pairs = parse_qsl(query[:_MAX_QUERY_BYTES].decode("latin-1"))
    return {name: label(value) for name, value in pairs if name in _QUERY}


def header_fields(request: dict[bytes, bytes], response: dict[bytes, bytes]) -> dict[str, Any]:
    """The fields of a record that come from headers."""
    ids = [headers[name] for headers in (request, response) for name in _FOR_CORRELATION if headers.get(name)]
    trace = _TRACEPARENT.match(request.get(b"traceparent", b"").strip())
    return {
        "user_agent": text(request.get(b"user-agent", b"")),
        "origin": text(request.get(b"x-request-origin", b"")),
        "headers": {name.decode(): text(request[name]) for name in _FOR_REPLAY if name in request},
        "correlation_id": text(ids[0]) if ids else None,
        "trace_id": trace[1].decode() if trace else None,
    }


def text(value: bytes) -> str:
    return label(value.decode(errors="replace"))
