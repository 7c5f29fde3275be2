"""What it takes to send a recorded request again. A record may come from any file, so no field is trusted."""

import re
from urllib.parse import quote, urlencode, urlsplit

from asgi_recorder._apis import dialect_named, key_header_of, session_for
from asgi_recorder._apis.paths import model_span
from asgi_recorder._build.credentials.fields import were_removed
from asgi_recorder._common import jsonlib
from asgi_recorder._exports.printable import one_line
from asgi_recorder._record.record import MAX_HEADER_CHARS, MAX_LABEL_CHARS, Record
from asgi_recorder._wire.binary import boundary_in
from asgi_recorder._wire.binary_again import file_in, form_of

DEFAULT_ORIGIN = "http://127.0.0.1:8000"
SIGNED = "it had an AWS signature, which is never recorded and holds only for its own host and time"
HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")

_SAFE = "/:@,=+"
_HOST = re.compile(r"(?:\w[\w.-]*|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?", re.ASCII | re.IGNORECASE)
_CUT = re.compile(r"\.\.\.\[truncated \d+ (?:chars|items)\]|\.\.\.\[truncated: ")
# Agents cut tool output with the same words, so the kept start of the media has to stand before them.
_CUT_MEDIA = re.compile(r"\.\.\.\[truncated \d+ chars\]")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_\\-]{100}")
_FRAMING = ("host", "content-length", "content-encoding", "transfer-encoding", "connection")


def is_base_url(url: str) -> bool:
    """An http or https URL with a host and perhaps a path: no user, query or fragment."""
    try:
        parts = urlsplit(url)
        is_plain = parts.port != 0 and re.fullmatch(r"[^\s?#]+", url) and url.isprintable()
    except ValueError:
        return False
    return bool(is_plain and parts.scheme in ("http", "https") and _HOST.fullmatch(parts.netloc))


def url_of(record: Record, base_url: str) -> str:
    """Where the request went: to its upstream if it was outbound, and otherwise to `base_url`."""
    if record.upstream and _HOST.fullmatch(record.upstream):
        is_tls = record.upstream.endswith((":443", ":8443"))
        base_url = ("https://" if is_tls else "http://") + record.upstream.removesuffix(":443")
    return base_url.rstrip("/") + target_of(record)


def target_of(record: Record) -> str:
    url = jsonlib.fix_surrogates(record.url)
    start, end = model_span(url)
    # The slash in a model's ARN was sent escaped.
    path = quote(url[:start], _SAFE) + quote(url[start:end], _SAFE[1:]) + quote(url[end:], _SAFE)
    path = path.removeprefix("/")
    return f"/{path}?{urlencode(record.query, errors='replace')}" if record.query else f"/{path}"


def method_of(record: Record) -> str:
    return record.method.upper() if re.fullmatch(r"[A-Za-z]+", record.method) else "POST"


def headers_of(record: Record) -> dict[str, str]:
    kept = {name.lower(): one_line(str(value)).strip() for name, value in record.headers.items()}
    kept = {name: value for name, value in kept.items() if HEADER_NAME.fullmatch(name) and name not in _FRAMING}
    return {"content-type": "application/json", **kept} if record.request else kept


def body_of(record: Record, request: bytes) -> bytes:
    """What to send for a request's text. A form or a file is kept as JSON, and is sent as it came."""
    key, fields = dialect_named(record.api).binary_key, jsonlib.loads_object(request, keeps_digits=True)
    content_type = headers_of(record).get("content-type", "")
    if not (key and fields) or "json" in content_type.partition(";")[0].lower():
        return request
    if boundary := boundary_in(content_type):
        return form_of(fields, boundary)
    return file.content if len(fields) == 1 and (file := file_in(fields.get(key))) else request


def key_header(record: Record) -> tuple[str, str]:
    """The header to send a key in, and what stands before the key. Its API's usual one, unless another was seen."""
    name = record.key_header.lower() if isinstance(record.key_header, str) else ""
    if not HEADER_NAME.fullmatch(name) or name in _FRAMING:
        return key_header_of(record.api, record.url)
    return name, "Bearer " if name.endswith(("authorization", "auth")) else ""


def what_is_missing(record: Record) -> str | None:
    """Why the record's request is not the one that was sent, if it is not. A cut in the reply does not count."""
    body = record.request
    if record.transport and (session := session_for(record.url, None)) and session.is_one_run:
        return "it was a turn of a session over a WebSocket, which no request over HTTP continues"
    for name, value in record.headers.items():
        if str(value).endswith("...") and len(str(value)) in (MAX_LABEL_CHARS, MAX_HEADER_CHARS):
            return f"its header {one_line(name)[:40]} was cut"
    if were_removed(body):
        return "the credentials in its body are missing, since they are never recorded"
    if not body:
        return "its body was not recorded" if method_of(record) in ("POST", "PUT", "PATCH") else None
    if body.startswith("[undecodable: "):
        return "its compressed body could not be read"
    if lacks_media(body):
        return "it was cut: only the start of its inline media is kept"
    is_json = _is_json(body)
    if (record.truncated or record.abridged) and (_CUT.search(body) or not is_json):
        return "it was cut to fit " + ("a line of the feed" if record.abridged else "max_body_bytes or max_bytes")
    if not is_json and "\ufffd" in body:
        return "its body was binary, and only text is kept"
    if not is_json and record.status_code in (0, 408) and body.lstrip().startswith("{"):
        return "it was cut: the client had not sent all of it"
    return None


def lacks_media(body: str) -> bool:
    return any(_BASE64.fullmatch(body, max(0, cut.start() - 100), cut.start()) for cut in _CUT_MEDIA.finditer(body))


def _is_json(body: str) -> bool:
    try:
        jsonlib.loads(body)
    except ValueError:
        return False
    return True
