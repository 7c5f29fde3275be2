"""The few headers and query parameters that are kept. Everything else, credentials above all, is dropped at once."""

import re
from collections.abc import Collection
from typing import Any
from urllib.parse import parse_qsl

from asgi_recorder._dialects import DIALECTS
from asgi_recorder._records.record import MAX_LABEL_CHARS, label

MAX_VALUE_BYTES = MAX_LABEL_CHARS + 1

_FOR_CORRELATION = (b"x-correlation-id", b"x-request-id")
_FOR_FIELDS = (*_FOR_CORRELATION, b"user-agent", b"x-request-origin", b"traceparent", b"content-encoding")
_MAX_QUERY_BYTES = 8192
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

RESPONSE_HEADERS = frozenset((*_FOR_CORRELATION, b"content-type", b"content-encoding", b"content-length"))


def request_headers() -> frozenset[bytes]:
    """Those of every dialect are kept on every path, since gateways pass them from one API to another."""
    for_replay = [name.encode() for dialect in DIALECTS.values() for name in dialect.headers]
    return frozenset((*_FOR_FIELDS, b"content-type", *for_replay))


def query_names() -> tuple[str, ...]:
    return tuple(name for dialect in DIALECTS.values() for name in dialect.query)


def pick_query(query: bytes, names: Collection[str]) -> dict[str, str] | None:
    text = query[:_MAX_QUERY_BYTES].decode("latin-1")
    if not any(map(text.__contains__, names)):
        return None
    return {name: label(value) for name, value in parse_qsl(text) if name in names}


def header_fields(request: dict[bytes, bytes], response: dict[bytes, bytes]) -> dict[str, Any]:
    """The fields of a record that come from the headers that were kept."""
    ids = [headers[name] for headers in (request, response) for name in _FOR_CORRELATION if headers.get(name)]
    trace = _TRACEPARENT.match(request.get(b"traceparent", b"").strip())
    return {
        "user_agent": header_text(request.get(b"user-agent", b"")),
        "origin": header_text(request.get(b"x-request-origin", b"")),
        "headers": {name.decode(): header_text(value) for name, value in request.items() if name not in _FOR_FIELDS},
        "correlation_id": header_text(ids[0]) if ids else None,
        "trace_id": trace[1].decode() if trace else None,
    }


def header_text(value: bytes) -> str:
    return label(value.decode(errors="replace"))
