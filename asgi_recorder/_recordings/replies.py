"""A recorded reply as the bytes to give, with this run's values where the recorded ones came back in it."""

import re

from asgi_recorder._apis import unfold
from asgi_recorder._apis.folding.events import event_bytes
from asgi_recorder._apis.folding.unfold import CannotUnfold
from asgi_recorder._build.body_reader import BodyReader
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Decoded
from asgi_recorder._recordings import varying
from asgi_recorder._recordings.recorded import Folded, Reply, Request
from asgi_recorder._wire.stubs import put_back

_LEAST_VALUE_CHARS = 5
"""A shorter one is as likely to stand in a reply by chance."""
_NO_LIMIT = 2**40
_DATA_LINES = re.compile(rb"(?:^data:[^\r\n]*+(?:\r?\n(?=data:))?)++", re.MULTILINE)


class Unplayable(Exception):
    """Its text is a sentence that says why."""


def chunks_of(reply: Reply, request: Request, values: dict[str, str]) -> tuple[dict[str, str], list[bytes]]:
    """With its headers. `request` is this run's."""
    headers, chunks = _with_values(reply, request, values)
    if (stand_in := request.dialect.stand_in) is None:
        return headers, chunks

    def addressed(data: bytes) -> bytes | None:
        message = jsonlib.loads_object(data, keeps_digits=True)
        return None if (new := stand_in.addressed(message, request.sent)) == message else jsonlib.dumps(new)

    def in_event(lines: re.Match[bytes]) -> bytes:
        data = addressed(b"\n".join(line.removeprefix(b"data:") for line in lines[0].splitlines()))
        return b"data: " + data if data else lines[0]

    return headers, [addressed(chunk) or _DATA_LINES.sub(in_event, chunk) for chunk in chunks]


def _with_values(reply: Reply, request: Request, values: dict[str, str]) -> tuple[dict[str, str], list[bytes]]:
    if reply.problem:
        raise Unplayable(reply.problem)
    changed = {old: new for old, new in values.items() if old != new and _is_distinct(old)}
    content_type, folded = reply.headers.get("content-type", ""), reply.folded
    if reply.is_binary:
        changed = {}
    if not folded:
        chunks = [event_bytes(content_type, _replaced(event, changed)) for event in reply.events]
        # A model writes a value a few characters at a time, so only the folded reply has it whole.
        folded = fold(reply, request, chunks) if changed and len(chunks) > 1 else None
        if not folded or _replaced(text := jsonlib.dumps(folded.reply).decode(), changed) == text:
            return reply.headers, chunks
        folded = fold(reply, request) or folded
    body = _replaced(jsonlib.dumps(folded.reply).decode(), changed).encode()
    error = folded.error and jsonlib.dumps(folded.error)
    try:
        stream = unfold(folded.api, body, request.body, request.path, request.query, error, folded.is_whole)
    except CannotUnfold as reason:
        raise Unplayable(str(reason)) from None
    return reply.headers | {"content-type": stream.content_type}, stream.chunks


def read(reply: Reply, request: Request, chunks: list[bytes] | None = None, media_limit: int = 0) -> Decoded:
    content_type = reply.headers.get("content-type", "")
    body = b"".join(chunks or (event_bytes(content_type, event) for event in reply.events))
    reader = BodyReader(request.dialect, _NO_LIMIT, {b"content-type": content_type.encode()}, reply.status, media_limit)
    reader.read([0.0, body])
    return reader.finish()


def fold(reply: Reply, request: Request, chunks: list[bytes] | None = None) -> Folded | None:
    """`None` for one that is no stream."""
    found = read(reply, request, chunks, _NO_LIMIT)
    if not (found.streamed and isinstance(found.value, dict)):
        return None
    error = jsonlib.loads_object(found.error or b"") or None
    value = jsonlib.loads_object(put_back(found.data, [cut.kept for cut in found.media]), keeps_digits=True)
    return Folded(request.dialect.name, value, error, not (reply.failure or error))


def _is_distinct(value: str) -> bool:
    return len(value) >= (2 if value.startswith("/") else _LEAST_VALUE_CHARS)


def _replaced(text: str, changed: dict[str, str]) -> str:
    """In JSON text, and all at once, since a new value may be another's old one."""
    found = {_escaped(old): _escaped(new) for old, new in changed.items() if _escaped(old) in text}
    if not found:
        return text
    return re.sub("|".join(map(varying.whole, sorted(found, key=len, reverse=True))), lambda one: found[one[0]], text)


def _escaped(value: str) -> str:
    return jsonlib.dumps(value).decode()[1:-1]
