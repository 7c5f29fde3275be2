"""From a record's `response` and `error` to a stream: a dialect gives the events, and its writer their bytes."""

import re
from collections.abc import Iterator, Sequence

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.folding.deltas import as_label, as_object
from asgi_recorder._apis.folding.events import event_bytes, split_events
from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from asgi_recorder._apis.folding.unfold import CannotUnfold, Events, Folded, Stream
from asgi_recorder._apis.folding.writers import SseWriter, Writer
from asgi_recorder._common.jsonlib import dumps, loads_object
from asgi_recorder._common.sse import looks_like_stream
from asgi_recorder._wire.media import KEPT_CHARS

_CUT = re.compile(rb"\.\.\.\[truncated(?: \d+ (?:chars|items)|: nested too deeply)\]")
_BASE64 = re.compile(rb"[\w+/=\\-]{%d}" % KEPT_CHARS)
_RECORDERS_OWN = re.compile(r"_?[A-Z]\w*[a-z]\w*|incomplete_stream")
"""The `type` of an error that no server sent: the class of an exception, or the note that the stream was cut off."""


def stream_of(
    dialects: Sequence[Dialect],
    response: bytes,
    request: Json,
    path: str,
    query: dict[str, str],
    error: bytes | None,
    is_whole: bool,
) -> Stream:
    """The first dialect that knows the reply's shape unfolds it."""
    _refuse_if_cut(response, request)
    reply = loads_object(response, keeps_digits=True)
    if not reply and response.strip():
        return _as_it_came(response)
    unknown = as_label(reply.pop(UNKNOWN_KEY, None))
    sent = loads_object(error or b"", keeps_digits=True) if is_from_server(error) else {}
    for dialect in dialects:
        event = {} if _is_in_reply(sent, reply, dialect) else sent
        has_end = is_whole or bool(sent)
        if events := dialect.unfold(Folded(reply, request, has_end and not event)) if reply else Events(()):
            writer = dialect.writer(path, query)
            chunks = [*map(writer.event, events.content), *_unknown_events(unknown, writer)]
            chunks += [writer.error(event)] if event else []
            chunks += map(writer.event, events.closing)
            chunks += [writer.done_marker] if has_end and events.has_done_marker and writer.done_marker else []
            return Stream(writer.content_type, writer.enclosed(chunks, has_end))
    raise CannotUnfold("The recorded reply has the shape of no API whose streams are known.")


def is_from_server(error: bytes | None) -> bool:
    """Whether a record's `error` came in its reply. If not, the reply broke off."""
    value = loads_object(error or b"")
    inner = as_object(value.get("error"))
    has_our_shape = value.keys() == {"error"} and inner.keys() == {"type", "message"}
    return bool(value) and not (has_our_shape and _RECORDERS_OWN.fullmatch(as_label(inner["type"])))


def _is_in_reply(error: Json, reply: Json, dialect: Dialect) -> bool:
    """Whether the reply's own events bring the error again, as a finish reason does."""
    reported = dialect.reported_error(reply)
    return error.get("type") == "response.failed" or bool(reported and error == {"error": reported})


def _refuse_if_cut(response: bytes, request: Json) -> None:
    """A marker that the request has too is only quoted."""
    for cut in _CUT.finditer(response):
        if cut[0] in dumps(request):
            continue
        if _BASE64.fullmatch(response, max(0, cut.start() - KEPT_CHARS), cut.start()):
            raise CannotUnfold(
                "The reply held an image, audio or a file, of which its record has only the beginning. "
                "Record it with keep_media, and play the database or an export with --format playback."
            )
        raise CannotUnfold("The reply was shortened when it was recorded, since it was over a limit on its size.")


def _as_it_came(response: bytes) -> Stream:
    """A stream in which no event had a known shape was kept as text."""
    if not looks_like_stream(response):
        raise CannotUnfold("The recorded reply is neither a JSON object nor server-sent events.")
    kind = SseWriter.content_type
    return Stream(kind, [event_bytes(kind, event) for event in split_events(kind, response)])


def _unknown_events(text: str, writer: Writer) -> Iterator[bytes]:
    """Those that are JSON objects. A frame that was cut off is left out, as an SDK leaves it out."""
    name = ""
    for line in text.split("\n"):
        if event := loads_object(line.removeprefix("data:"), keeps_digits=True):
            yield writer.event(event, name)
        name = line.removeprefix("event:").strip() if line.startswith("event:") else ""
