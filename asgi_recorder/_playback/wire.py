"""Requests and replies as they were on the wire, in the form in which they are recorded."""

from urllib.parse import parse_qsl

from asgi_recorder._apis import dialect_for_path
from asgi_recorder._apis.folding.events import split_events
from asgi_recorder._build.credentials import fields, find
from asgi_recorder._build.headers import header_fields, keep_of_reply
from asgi_recorder._capture.call import Head
from asgi_recorder._common import jsonlib
from asgi_recorder._recordings.recorded import Clock, Reply, Request
from asgi_recorder._wire.binary import as_json
from asgi_recorder._wire.decompress import Decompressor, Undecodable
from asgi_recorder._wire.keeper import NO_KEEPER

Headers = list[tuple[bytes, bytes]]


def request_of(head: Head, body: bytes, clock: Clock | None) -> Request:
    """Raises `Undecodable`."""
    query = dict(parse_qsl(head.query.decode("latin-1")))
    request = Request.of(head.method, head.path, query, _as_text(head, _decoded(head.headers, body)), clock)
    request.host = head.address if head.scheme in ("https", "wss") else None
    request.server = head.address if request.api else None
    return request


def reply_of(status: int, headers: Headers, body: bytes, is_maybe_decoded: bool = False) -> Reply:
    """Of its headers, only the content type and those that a record keeps."""
    kept = keep_of_reply(headers)
    content_type = kept.get(b"content-type", b"").decode("latin-1")
    shown = ({"content-type": content_type} if content_type else {}) | header_fields({}, kept)["reply_headers"]
    try:
        body = _decoded(headers, body)
    except Undecodable as reason:
        if not is_maybe_decoded:
            return Reply(status, shown, problem=f"Its reply could not be decompressed: {reason}.")
    return Reply(status, shown, split_events(content_type, body) if body else [])


def secrets_of(head: Head, body: bytes) -> list[str]:
    named = [value.decode("latin-1") for name, value in head.headers if find.is_credential(name.decode("latin-1"))]
    found = [secret for value in named for secret in find.in_header(value)]
    found += [*find.in_query(head.query.decode("latin-1")), *fields.remove(jsonlib.loads_object(_as_text(head, body)))]
    return find.long_enough(found)


def _as_text(head: Head, body: bytes) -> bytes:
    """A form is compared as the JSON that a record has, so its boundary does not count."""
    content_type = next((value for name, value in head.headers if name.lower() == b"content-type"), b"")
    key = dialect_for_path(head.path).binary_key
    reader = as_json(content_type, body, key, NO_KEEPER) if key and body else None
    return reader.feed(body) + reader.close() + reader.ending() if reader else body


def _decoded(headers: Headers, body: bytes) -> bytes:
    coding = next((value for name, value in headers if name.lower() == b"content-encoding"), b"")
    return b"".join(Decompressor(coding.decode("latin-1")).read(body))
