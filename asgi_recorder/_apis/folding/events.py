"""A raw reply as a list of texts, one for each event, that give its bytes back.

An event ends with whatever ends it on the wire, so any body can be cut, however broken. A byte that is not UTF-8
becomes a lone surrogate, as with `surrogateescape`. A frame of AWS's binary stream becomes one line of JSON.
"""

import base64
import json
import re
from contextlib import suppress

from asgi_recorder._apis.folding import aws
from asgi_recorder._apis.folding.json_array import JsonArrayFolder
from asgi_recorder._apis.folding.ndjson import NdjsonFolder
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._common import jsonlib

_BLANK_LINES = re.compile(r"(?>\r\n|\r|\n){2,}")
_LINE_ENDS = re.compile(r"\n+")
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)


def split_events(content_type: str, body: bytes) -> list[str]:
    """A torn end is a last event, and a body that is no stream is one event."""
    kind = content_type.lower().encode(errors="replace")
    if aws.AwsFolder.recognizes(kind, body):
        return list(map(_frame_text, aws.split_frames(body)))
    text = body.decode(errors="surrogateescape")
    if SseFolder.recognizes(kind, body):
        ends = [found.end() for found in _BLANK_LINES.finditer(text)]
    elif NdjsonFolder.recognizes(kind, body):
        ends = [found.end() for found in _LINE_ENDS.finditer(text)]
    else:
        ends = _object_ends(text) if JsonArrayFolder.recognizes(kind, body) else []
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True) if start < end]


def event_bytes(content_type: str, event: str) -> bytes:
    """Raises `ValueError` for a text that stands for no event."""
    if not content_type.lower().startswith(aws.CONTENT_TYPE):
        return event.encode(errors="surrogateescape")
    try:
        frame = json.loads(event)
        if "base64" in frame:
            return base64.b64decode(frame["base64"], validate=True)
        payload = frame["payload"]
        if type(payload) is str:
            return aws.write_frame(frame["headers"], payload.encode())
        payload = jsonlib.loads_exact(event)["payload"]
        if _is_chunk(frame["headers"]):
            payload["bytes"] = base64.b64encode(payload["bytes"].encode()).decode()
        return aws.write_frame(frame["headers"], jsonlib.dumps(payload))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise ValueError('An event of an AWS stream must be JSON with "headers" and "payload", or "base64".') from None


def _object_ends(text: str) -> list[int]:
    ends, depth = [], 0
    for found in _STRING_OR_BRACE.finditer(text):
        depth += (found[0] == "{") - (found[0] == "}")
        if found[0] == "}" and not depth:
            ends.append(found.end())
    return ends


def _frame_text(frame: bytes) -> str:
    """The most readable form that gives the same bytes. The model's own event, in a `chunk`, is taken out of base64."""
    headers, data = aws.read_frame(frame)
    payload = jsonlib.loads_object(data, keeps_digits=True)
    if _is_chunk(headers):
        with suppress(ValueError, TypeError, KeyError):
            payload["bytes"] = base64.b64decode(payload["bytes"]).decode()
    for form in (payload, data.decode(errors="replace")):
        text = jsonlib.dumps({"headers": headers, "payload": form}).decode()
        with suppress(ValueError):
            if event_bytes(aws.CONTENT_TYPE, text) == frame:
                return text
    return jsonlib.dumps({"base64": base64.b64encode(frame).decode()}).decode()


def _is_chunk(headers: dict[str, str]) -> bool:
    return headers.get(":event-type") == "chunk"
