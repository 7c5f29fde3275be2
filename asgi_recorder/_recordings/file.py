"""The playback file, format 1. Users keep these in git, so a change needs a new version and a reader for this one.

It is JSON with a value to a line. It has nothing of the moment of recording that matching does not need, so that the
same run gives the same file.
"""

import base64
import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple

from asgi_recorder._build.credentials import find
from asgi_recorder._build.credentials.scrub import Scrubber
from asgi_recorder._common import jsonlib
from asgi_recorder._recordings import delta, varying
from asgi_recorder._recordings.events import Packer
from asgi_recorder._recordings.matching import items_of
from asgi_recorder._recordings.recorded import Clock, Folded, Recorded, Reply, Request

VERSION = 1
MARK = "playback_format"
HEAD, SEPARATOR, TAIL = b'{\n"%s": %d,\n"calls": [\n' % (MARK.encode(), VERSION), b",\n", b"\n]\n}\n"

_MAX_BASES, _MAX_BASE_BYTES = 32, 32 * 2**20
_MAX_LINE_CHARS, _LONG_REPLY_BYTES = 100, 2000
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})(?: |\r?$)", re.MULTILINE)


class _Base(NamedTuple):
    body: Any
    sizes: dict[int, int]
    """Of its members and items, by their hashes."""
    tells_the_time: bool


class Encoder:
    """Writes calls one after another. Each request is written against the recent one that has most of it."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets = list(secrets)
        self._bases: deque[_Base] = deque(maxlen=_MAX_BASES)
        self._replies = _Replies()

    def entry(self, call: Recorded) -> bytes:
        request, bases = call.request, self._bases
        sizes = {hash(text): len(text) for text in map(jsonlib.dumps, items_of(request.body))}
        shared = [sum(map(sizes.__getitem__, sizes.keys() & base.sizes.keys())) for base in bases]
        back = shared.index(max(shared)) if bases else None
        body = delta.encode(request.body, None if back is None else bases[back].body)
        is_based = back is not None and b'"$same"' in jsonlib.dumps(body)
        has_time = bool(request.clock and varying.tells_the_time(_text_of(body), request.clock))
        has_time |= is_based and bases[back or 0].tells_the_time
        entry = {
            "method": request.method,
            "host": request.host,
            "api": request.api,
            "server": request.server or None,
            "path": request.path,
            "query": request.query or None,
            "clock": [moment.isoformat() for moment in request.clock] if request.clock and has_time else None,
            "note": call.note,
            "calls_back": (back or 0) + 1 if is_based else None,
            "request": body,
        }
        bases.appendleft(_Base(request.body, sizes, has_time))
        while len(bases) > 1 and sum(sum(base.sizes.values()) for base in bases) > _MAX_BASE_BYTES:
            bases.pop()
        said = jsonlib.dumps(
            [call.reply.is_binary or call.reply.events, call.reply.folded and call.reply.folded._asdict()]
        )
        self._secrets = list({*self._secrets, *find.by_shape(jsonlib.dumps(entry)), *find.by_shape(said)})
        scrubbed: Callable[[Any], Any] = Scrubber(self._secrets).value if self._secrets else lambda value: value
        entry = scrubbed({key: value for key, value in entry.items() if value is not None})
        return _written(entry | {"reply": self._replies.to_json(call.reply, scrubbed)}, b"")


class _Replies:
    """Of one file, in their order. Each is written against those before it, since an API may repeat its request."""

    def __init__(self) -> None:
        self._packer, self._last = Packer(), dict[str, Any]()

    def to_json(self, reply: Reply, scrubbed: Callable[[Any], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {"status": reply.status, "headers": scrubbed(reply.headers)}
        if reply.folded:
            found["folded"] = self._encoded("folded", scrubbed(reply.folded._asdict()))
        elif reply.is_binary:
            found["base64"] = base64.b64encode(reply.events[0].encode(errors="surrogateescape")).decode()
        elif len(reply.events) == 1:
            value = jsonlib.loads_object(text := reply.events[0], keeps_digits=True)
            form, body = ("json", value) if jsonlib.dumps(value).decode() == text else ("text", text)
            found[form] = self._encoded(form, scrubbed(body))
        elif reply.events:
            found["events"] = self._packer.pack(scrubbed(reply.events))
        return found | {name: value for name in ("failure", "problem") if (value := getattr(reply, name))}

    def from_json(self, found: dict[str, Any]) -> Reply:
        headers = {name.lower(): str(value) for name, value in found.get("headers", {}).items()}
        reply = Reply(int(found["status"]), headers, failure=found.get("failure"), problem=found.get("problem"))
        if "folded" in found:
            reply.folded = Folded(**self._decoded("folded", found))
        elif "base64" in found:
            reply.events = [base64.b64decode(found["base64"], validate=True).decode(errors="surrogateescape")]
        elif "json" in found:
            reply.events = [jsonlib.dumps(self._decoded("json", found)).decode()]
        else:
            reply.events = (
                ["" + self._decoded("text", found)] if "text" in found else self._packer.unpack(found.get("events", []))
            )
        return reply

    def _encoded(self, form: str, body: Any) -> Any:
        """A short one stands whole, so that a change to another leaves it as it is."""
        base, self._last[form] = self._last.get(form), body
        return delta.encode(body, base if len(jsonlib.dumps(body)) >= _LONG_REPLY_BYTES else None)

    def _decoded(self, form: str, found: dict[str, Any]) -> Any:
        self._last[form] = delta.decode(found[form], self._last.get(form))
        return self._last[form]


def to_bytes(calls: Iterable[Recorded], secrets: Iterable[str]) -> bytes:
    return HEAD + SEPARATOR.join(map(Encoder(secrets).entry, calls)) + TAIL


def read(text: str) -> list[Recorded]:
    """Raises `ValueError`, with what follows the file's name in a sentence."""
    try:
        document = jsonlib.loads_exact(text)
    except json.JSONDecodeError as error:
        if conflict := _CONFLICT.search(text):
            raise ValueError(
                f", line {text.count(chr(10), 0, conflict.start()) + 1}: it has a merge conflict"
            ) from None
        raise ValueError(f", line {error.lineno}: it is not valid JSON ({error.msg})") from None
    if not isinstance(document, dict) or not isinstance(document.get("calls"), list):
        raise ValueError(" has no list of calls")
    if document.get(MARK) != VERSION:
        raise ValueError(f" has a {MARK} other than {VERSION}, so it needs a newer asgi-recorder")
    calls, replies = list[Recorded](), _Replies()
    for entry in document["calls"]:
        try:
            calls.append(Recorded(_request(entry, calls), replies.from_json(entry["reply"]), entry.get("note")))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if type(error) is KeyError else error
            raise ValueError(
                f", line {_line_of_call(text, len(calls))}: call {len(calls) + 1} is damaged: {reason}"
            ) from None
    return calls


def _request(entry: dict[str, Any], earlier: list[Recorded]) -> Request:
    back = entry.get("calls_back", 0)
    if not 0 <= back <= len(earlier):
        raise ValueError("it refers to a call that is not there")
    body = delta.decode(entry.get("request"), earlier[-back].request.body if back else None)
    clock = Clock(*(datetime.fromisoformat(one) for one in entry["clock"])) if "clock" in entry else None
    if clock and not all(moment.tzinfo for moment in clock):
        raise ValueError("its clock has no offset")
    request = Request(entry["method"].upper(), entry["path"].strip(), dict(entry.get("query", {})), body, clock)
    request.host = entry.get("host", "").strip() or None
    request.api, request.server = (entry.get(name, "").strip() or None for name in ("api", "server"))
    return request


def _written(value: Any, indent: bytes) -> bytes:
    """A short list of plain values, or a reference, has one line."""
    if not (value and isinstance(value, dict | list)):
        return jsonlib.dumps(value)
    inner = indent + b" "
    if isinstance(value, dict):
        if value.keys() == {"$same"}:
            return jsonlib.dumps(value)
        lines = [b"%s%s: %s" % (inner, jsonlib.dumps(key), _written(item, inner)) for key, item in value.items()]
        return b"{\n%s\n%s}" % (b",\n".join(lines), indent)
    if not any(isinstance(item, dict | list) for item in value):
        line = jsonlib.dumps(value)
        if len(line) <= _MAX_LINE_CHARS or not any(isinstance(item, str) for item in value):
            return line
    return b"[\n%s\n%s]" % (b",\n".join(inner + _written(item, inner) for item in value), indent)


def _text_of(value: Any) -> str:
    """Without JSON's escapes, which would hide where a word begins."""
    return re.sub(r"\\+[nt]", " ", jsonlib.dumps(value).decode())


def _line_of_call(text: str, index: int) -> int:
    at = text.index("[", text.index('"calls"')) + 1
    for _ in range(index + 1):
        start = at + len(text[at : at + 200]) - len(text[at : at + 200].lstrip(", \t\r\n"))
        at = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
    return text.count("\n", 0, start) + 1
