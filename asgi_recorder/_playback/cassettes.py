"""The model calls of a vcrpy cassette, as YAML or as JSON."""

import base64
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from asgi_recorder._apis import OTHER, dialect_for_path, sort_by_start
from asgi_recorder._capture.call import Head
from asgi_recorder._common import jsonlib
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._files.problems import BadFile
from asgi_recorder._playback.stand_ins import worth_keeping
from asgi_recorder._playback.wire import reply_of, request_of
from asgi_recorder._recordings.recorded import Clock, Recorded

with needs_extra("cassettes", "A vcrpy cassette"):
    import yaml


def read_cassette(path: Path) -> list[Recorded]:
    try:
        document = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise BadFile(
            f"{path}{line}: it is not valid YAML ({getattr(error, 'problem', None) or 'unreadable'})."
        ) from None
    calls: list[Recorded] = []
    since = None
    for number, interaction in enumerate(document.get("interactions") or (), 1):
        try:
            asked, answered = interaction["request"], interaction["response"]
            url, headers = urlsplit(asked["uri"]), _headers(answered)
            if dialect_for_path(unquote(url.path)) is OTHER and sort_by_start(_body(asked), True)[0] is OTHER:
                continue
            at = next(
                (parsedate_to_datetime(one.decode()).timestamp() for name, one in headers if name == b"date"), None
            )
            since = since or at
            head = Head(
                asked["method"],
                url.scheme,
                url.hostname or "",
                url.port,
                unquote(url.path),
                url.query.encode(),
                _headers(asked),
            )
            status = answered["status"]["code"] if "status" in answered else answered["status_code"]
            request = request_of(head, _body(asked), Clock.of(since, at) if since and at else None)
            calls.append(Recorded(request, reply_of(status, headers, _body(answered), is_maybe_decoded=True)))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise BadFile(f"{path}: its interaction {number} cannot be read ({type(error).__name__}).") from None
    return worth_keeping(calls)


def _headers(message: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    found = (message.get("headers") or {}).items()
    return [
        (name.lower().encode(), _bytes(one)) for name, own in found for one in (own if type(own) is list else [own])
    ]


def _body(message: dict[str, Any]) -> bytes:
    """Some projects' serializers keep a JSON body parsed."""
    if "parsed_body" in message:
        return jsonlib.dumps(message["parsed_body"])
    body = message.get("body", message.get("content"))
    if isinstance(body, dict):
        body = base64.b64decode(body["base64_string"]) if "base64_string" in body else body.get("string")
    return _bytes(body or b"")


def _bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
