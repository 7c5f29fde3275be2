"""The few headers and query parameters that are kept."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl

from asgi_recorder._apis import DIALECTS
from asgi_recorder._apis.defaults import COUNTS_IN_HEADERS
from asgi_recorder._apis.providers import SERVER_HEADERS
from asgi_recorder._build import shapes
from asgi_recorder._build.credentials import fingerprints
from asgi_recorder._build.credentials.find import MAX_QUERY_BYTES, is_credential, is_signature, is_signed_query
from asgi_recorder._record.captured import Headers
from asgi_recorder._record.record import MAX_HEADER_CHARS, MAX_LABEL_CHARS, header_value, label

_MAX_VALUE_BYTES = MAX_HEADER_CHARS + 1
"""Most values are cut shorter in the record. Until then, a secret that is quoted in one must be whole to be known."""
_CREDENTIAL = b"credential"
KEY = b"key"
"""Among the kept headers of a request, the name of the one that carried its API key."""
SIGNED = b"signed"
"""Stands among the kept headers of a request that has an AWS signature."""

RUN_HEADERS = {
    # Best first, each with whether it is kept only as a digest: in a web app, such a name may be a login's.
    b"x-claude-code-session-id": False,
    b"x-litellm-session-id": False,
    b"helicone-session-id": False,
    b"x-parent-session-id": True,
    b"session-id": True,
    b"session_id": True,
    b"x-session-id": True,
    b"x-opencode-session": True,
    b"x-session-affinity": True,
    b"x-codex-parent-thread-id": False,
    b"thread-id": False,
    b"thread_id": False,
    b"x-litellm-trace-id": False,
}

_REQUEST_CLASS, _PARENT_SESSION = b"x-claude-code-request-class", b"x-opencode-parent-session-id"
_PURPOSES = {b"subagent": "subagent", b"compaction": "compaction", b"auxiliary": "side"}

_FOR_CORRELATION = (b"x-correlation-id", b"x-request-id")
_FOR_FIELDS = (
    *_FOR_CORRELATION,
    *(b"user-agent", b"x-request-origin", b"traceparent", b"content-encoding"),
    *(b"x-stainless-retry-count", b"amz-sdk-request", _REQUEST_CLASS, _PARENT_SESSION),
    *RUN_HEADERS,
)
_ATTEMPT = re.compile(rb"\battempt=([0-9]{1,4})\b")
_NOT_SHOWN = frozenset((*_FOR_FIELDS, KEY, SIGNED))
_KEY_HEADERS = (b"api-key", b"x-api-key", b"x-goog-api-key", b"authorization")
"""Best first, and before any other, such as a gateway's. SDKs send `authorization` beside their provider's own."""
_KEY_HEADER = re.compile(rb"(?!proxy-|x-amz-|.*[cx]srf)[a-z0-9_-]{0,48}(?:key|auth|authorization|token)")
_MAX_REMEMBERED_NAMES = 512
_MAX_NAME_BYTES = 128
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

_FOR_READING = (b"x-correlation-id", b"content-type", b"content-encoding", b"content-length", *SERVER_HEADERS)
_MAX_REPLY_CHARS = 128
_MAX_LIMITS = 32
_LIMITS = (b"x-ratelimit-", b"anthropic-ratelimit-", b"ratelimit-")
_LIMIT_NAME = re.compile(rb"[\w.-]{1,80}")

_RESPONSE_HEADERS = frozenset(
    (
        *_FOR_READING,
        *(b"retry-after", b"retry-after-ms", b"x-should-retry"),
        *(b"x-request-id", b"request-id", b"apim-request-id", b"x-amzn-requestid", b"x-litellm-call-id"),
        *(b"x-amzn-errortype", b"x-litellm-response-cost", *COUNTS_IN_HEADERS.values()),
    )
)


def keep_of_reply(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    kept: Headers = {}
    for name, value in headers:
        if (name := name.lower()) in _RESPONSE_HEADERS:
            kept[name] = value[:_MAX_VALUE_BYTES]
        elif name.startswith(_LIMITS) and len(kept) < _MAX_LIMITS and _LIMIT_NAME.fullmatch(name):
            kept[name] = value[:MAX_LABEL_CHARS]
    return kept


class RequestHeaders:
    def __init__(self, digest: Callable[[bytes], bytes]) -> None:
        # Those of every dialect are kept on every path, since gateways pass them from one API to another.
        self._lists = {name.encode() for dialect in DIALECTS.values() for name in dialect.headers}
        self._kept = {*_FOR_FIELDS, b"content-type", *self._lists}
        self._digest = digest
        self._uses: dict[bytes, bytes] = {}

    def keep(self, headers: Iterable[tuple[bytes, bytes]], query: bytes) -> tuple[Headers, fingerprints.Fingerprints]:
        """The harmless headers, and the fingerprints of the secrets in the others and in the query."""
        kept: Headers = {SIGNED: b""} if query and is_signed_query(query) else {}
        prints = b""
        for given, value in headers:
            if (name := self._uses.get(given)) is None:
                name = self._find_use(given)
            if not name:
                continue
            if name is KEY or name is _CREDENTIAL:
                if name is KEY and value:
                    kept[KEY] = _better_key_header(kept[KEY], given) if KEY in kept else given
                if is_signature(value):
                    kept[SIGNED] = b""
                found = fingerprints.of_header(value)
                prints = fingerprints.join(prints, found) if prints else found
            elif RUN_HEADERS.get(name):
                kept[name] = value and self._digest(value)
            elif name in self._lists and kept.get(name):  # a replay needs every line of a dialect's header
                kept[name] = (b"%s, %s" % (kept[name], value))[:_MAX_VALUE_BYTES]
            else:
                kept[name] = value[:_MAX_VALUE_BYTES]
        return kept, fingerprints.join(prints, fingerprints.of_query(query)) if query else prints

    def _find_use(self, given: bytes) -> bytes:
        """For a name in any case: the name to keep it under, or `KEY` or `_CREDENTIAL`, or nothing to drop it."""
        name = given[-_MAX_NAME_BYTES:].lower()
        if name not in self._kept:
            is_secret = is_credential(name.decode("latin-1"))
            name = b"" if not is_secret else KEY if _KEY_HEADER.fullmatch(name) else _CREDENTIAL
        if len(self._uses) >= _MAX_REMEMBERED_NAMES:
            self._uses.clear()
        if len(given) <= _MAX_NAME_BYTES:
            self._uses[given] = name
        return name


def _better_key_header(one: bytes, other: bytes) -> bytes:
    return next((name for name in _KEY_HEADERS if name in (one.lower(), other.lower())), one)


def query_names() -> tuple[str, ...]:
    return tuple({name: None for dialect in DIALECTS.values() for name in dialect.query})


def pick_query(query: bytes, names: Collection[str]) -> dict[str, str] | None:
    text = query[:MAX_QUERY_BYTES].decode("latin-1")
    if not any(map(text.__contains__, names)):
        return None
    return {
        name: kept for name, value in parse_qsl(text) if name in names and (kept := shapes.query_value(name, value))
    }


def header_fields(request: dict[bytes, bytes], response: dict[bytes, bytes]) -> dict[str, Any]:
    """The fields of a record that come from the headers that were kept."""
    ids = [headers[name] for headers in (request, response) for name in _FOR_CORRELATION if headers.get(name)]
    trace = _TRACEPARENT.match(request.get(b"traceparent", b"").strip())
    fields = {
        "user_agent": header_text(request.get(b"user-agent", b"")),
        "origin": shapes.origin(header_text(request.get(b"x-request-origin", b""))),
        "headers": {
            name: label(value) if name == "content-type" else header_value(value)
            for name, value in _in_shape(request, _NOT_SHOWN, shapes.request_header)
        },
        "reply_headers": {
            name: label(value, _MAX_REPLY_CHARS)
            for name, value in _in_shape(response, _FOR_READING, shapes.reply_header)
        },
        "correlation_id": (shapes.identifier(header_text(ids[0])) or None) if ids else None,
        "trace_id": trace[1].decode() if trace else None,
    }
    if retries := _retries(request):
        fields["retries"] = retries
    return fields | {"key_header": request[KEY].lower().decode()} if KEY in request else fields


def stated_purpose(request: Headers) -> str:
    """What an agent's headers say that its call is for."""
    return "subagent" if request.get(_PARENT_SESSION) else _PURPOSES.get(request.get(_REQUEST_CLASS, b""), "")


def _retries(request: Headers) -> int:
    """How often the SDK says that it has tried this call before."""
    if attempt := _ATTEMPT.search(request.get(b"amz-sdk-request", b"")):
        return max(int(attempt[1]) - 1, 0)
    count = request.get(b"x-stainless-retry-count", b"")
    return int(count) if count.isdigit() and len(count) < 5 else 0


def header_text(value: bytes) -> str:
    return label(value.decode(errors="replace"))


def _in_shape(
    headers: dict[bytes, bytes], left_out: Collection[bytes], shape: Callable[[str, str], str]
) -> Iterator[tuple[str, str]]:
    for name, value in headers.items():
        if name not in left_out and (kept := shape(name.decode(), value.decode(errors="replace").strip())):
            yield name.decode(), kept
