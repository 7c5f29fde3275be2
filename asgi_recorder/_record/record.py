"""A record in its two forms: `Record` for users, and `Stored`, the compact bytes that the recorder holds."""

import copy
import dataclasses
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import orjson

from asgi_recorder._apis import dialect_named
from asgi_recorder._common import jsonlib
from asgi_recorder._record.pieces import SharedBody
from asgi_recorder._record.search import Phrase
from asgi_recorder._wire.shorten import shorten
from asgi_recorder._wire.stubs import Kept

STATES = ("in_flight", "completed", "failed", "disconnected")
DIRECTIONS = ("inbound", "outbound")

MAX_LABEL_CHARS = 256
"""Model names, user agents and other short texts are cut to this."""
MAX_HEADER_CHARS = 4096
JSONL_VERSION = 1
MAX_CONFIG_BYTES = 8 * 1024
HEAVY_BYTES = 256 * 1024
"""Work on more than this many bytes is kept off the event loop."""
KEPT_OVERHEAD = 250
"""What Python spends on each entry of a record's `media`."""

_MAX_FIELD_BYTES = 2048
_OVERHEAD = 1500  # the object, its small strings, its preview and its places in the store's tables
_BODIES = ("request", "response", "error")
_ABSENT_IF_NONE = (
    *("response", "error", "cause", "transport", "cost_missing", "key_header", "proxy_to"),
    *("labels", "run_index", "command_id", "retries", "sample_rate", "same_call", "purpose", "rates"),
    *("tool", "called_by", "reply_id"),
)


@dataclass(kw_only=True, slots=True)
class Record:
    """One exchange. The attributes are the fields of the feed's JSON; those absent there are `None` here."""

    id: str
    model: str = "unknown"
    method: str = "POST"
    url: str = ""
    request: str = ""
    response: str | None = None
    error: str | None = None
    timestamp: int = 0
    status_code: int = 0
    user_agent: str = ""
    origin: str = ""
    api: str = "other"
    state: str = "completed"
    direction: str = "inbound"
    instance: str = ""
    upstream: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    query: dict[str, str] = field(default_factory=dict)
    streamed: bool = False
    truncated: bool = False
    started_at: float = 0.0
    duration_ms: float | None = None
    ttft_ms: float | None = None
    usage: dict[str, Any] | None = None
    tokens_per_second: float | None = None
    finish_reason: str | None = None
    annotations: dict[str, Any] = field(default_factory=dict)
    correlation_id: str | None = None
    trace_id: str | None = None
    abridged: bool = False
    tokens: dict[str, int | None] | None = None
    cost: float | None = None
    reply_headers: dict[str, str] = field(default_factory=dict)
    run_id: str | None = None
    signed: bool = False
    cause: dict[str, str] | None = None
    transport: str | None = None
    cost_missing: str | None = None
    key_header: str | None = None
    proxy_to: str | None = None
    labels: dict[str, Any] | None = None
    run_index: int | None = None
    command_id: str | None = None
    retries: int | None = None
    sample_rate: float | None = None
    partial_run: bool = False
    same_call: dict[str, Any] | None = None
    purpose: str | None = None
    rates: dict[str, float] | None = None
    tool: str | None = None
    called_by: str | None = None
    reply_id: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The record as the feed sends it."""
        fields = dict(zip(_FIELDS, _values(self), strict=True))
        for name in _ABSENT_IF_NONE:
            if fields[name] is None:
                del fields[name]
        for name in ("abridged", "signed", "partial_run"):
            if not fields[name]:
                del fields[name]
        return fields

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Record":
        """The reverse of `to_dict`. Fields that this version does not know are ignored."""
        return cls(**{name: fields[name] for name in _FIELDS if name in fields})


_FIELDS = tuple(item.name for item in dataclasses.fields(Record))
_values = operator.attrgetter(*_FIELDS)


def label(text: str, limit: int = MAX_LABEL_CHARS) -> str:
    return jsonlib.fix_surrogates(text if len(text) <= limit else text[: limit - 3] + "...")


def url_of(root: str | None, path: str) -> str:
    if root and not path.startswith(root):  # as in a mount of Starlette before 0.33
        path = root.rstrip("/") + path
    # The end of a path names its API.
    return label(path if len(path) <= MAX_LABEL_CHARS else f"{path[: MAX_LABEL_CHARS - 35]}...{path[-32:]}")


def header_value(text: str) -> str:
    """Only plain text may be long, so that a record's fields fit a line of the feed once JSON has escaped them."""
    return label(text, MAX_HEADER_CHARS if text.isascii() and text.isprintable() else MAX_LABEL_CHARS)


def cause_id(fields: dict[str, Any]) -> str | None:
    """A file or `redact` may have put anything in a record's `cause`."""
    id = cause.get("id") if isinstance(cause := fields.get("cause"), dict) else None
    return id if isinstance(id, str) else None


def twin_id(stored: "Stored") -> str | None:
    """Of the other record of a call that was both sent and served, where this is the second of the two."""
    twin = stored.fields().get("same_call") if b'"same_call"' in stored.head else None
    return twin["id"] if isinstance(twin, dict) and isinstance(twin.get("id"), str) else None


def caller_id(stored: "Stored") -> str | None:
    """Of the model's exchange that asked for this call to a tool server."""
    id = stored.fields().get("called_by") if b'"called_by"' in stored.head else None
    return id if isinstance(id, str) else None


def named_run(fields: dict[str, Any]) -> Any:
    """The `run_id`, unless it is only that of a request or of a command. One conversation may span many of those."""
    run_id = fields.get("run_id")
    return None if run_id in (cause_id(fields), fields["id"], fields.get("command_id")) else run_id


def ended_at(fields: dict[str, Any]) -> float:
    return float(round(fields["started_at"] + (fields.get("duration_ms") or 0) / 1000, 6))


def preview_of(api: str, request: bytes | str) -> str:
    return dialect_named(api).preview(jsonlib.loads_object(request))


class Stored:
    """A record as bytes, since one emoji makes a `str` four bytes a character. What it says never changes.

    A store may put a large request or response in pieces that other records have too. Each use of that
    attribute then joins them. `size` is always that of the whole record.
    """

    __slots__ = (
        "_preview",
        "_request",
        "_response",
        "annotations",
        "cause_id",
        "cause_request",
        "config",
        "error",
        "head",
        "id",
        "media",
        "model",
        "size",
        "started_at",
    )

    def __init__(
        self,
        fields: dict[str, Any],
        request: bytes = b"",
        response: bytes | None = b"",
        error: bytes | None = None,
        annotations: bytes = b"{}",
        config: bytes | None = None,
    ) -> None:
        """`fields` are all but those that have arguments of their own."""
        self.id: str = fields["id"]
        self.model: str = fields["model"]
        self.started_at: float = fields["started_at"]
        self.cause_id = cause_id(fields) if "cause" in fields else None
        self.cause_request: Stored | None = None
        """The request that caused it, only on the way from a file to a backend."""
        self.media: tuple[Kept, ...] = ()
        """One for each stub in its bodies, or none. Only on the way to a backend: readers ask `Backend.media`."""
        self.head = jsonlib.trimmed(jsonlib.dumps(fields))
        self._request: bytes | SharedBody = jsonlib.trimmed(request)
        self._response: bytes | SharedBody | None = response and jsonlib.trimmed(response)
        self.error = error and jsonlib.trimmed(error)
        self.annotations = jsonlib.trimmed(annotations)
        self.config = config and jsonlib.trimmed(config)
        self._preview: bytes | None = None
        parts = (self.head, request, response, error, annotations, config)
        self.size = _OVERHEAD + 4 * len(self.model) + sum(len(part) for part in parts if part)

    @classmethod
    def from_record(cls, record: Record, limit: int | None = None, config: bytes | None = None) -> "Stored":
        """With a `limit`, nothing that user code put in the record can pass the bounds or spoil the feed."""
        fields = record.to_dict()
        bodies = [_to_bytes(fields.pop(name, None)) for name in _BODIES] + [jsonlib.dumps(fields.pop("annotations"))]
        if limit is not None:
            _check_types(record)
            if len(jsonlib.dumps(fields)) > _MAX_FIELD_BYTES // 2:
                fields = {name: _bounded(name, value) for name, value in fields.items()}
            fields["model"] = label(record.model)
            fields["truncated"] = record.truncated or any(len(body) > limit for body in bodies if body)
            bodies = [body and shorten(body, limit) for body in bodies]
        request, response, error, annotations = bodies
        return cls(fields, request or b"", response, error, annotations or b"{}", config)

    @property
    def is_heavy(self) -> bool:
        return self.size > HEAVY_BYTES

    @property
    def contents(self) -> dict[str, bytes]:
        """Of its `media`, each once, by digest."""
        return {kept.digest: kept.content for kept in self.media if kept.content}

    @property
    def size_with_media(self) -> int:
        if not self.media:
            return self.size
        return self.size + KEPT_OVERHEAD * len(self.media) + sum(map(len, self.contents.values()))

    @property
    def request(self) -> bytes:
        return body if isinstance(body := self._request, bytes) else bytes(body)

    @property
    def response(self) -> bytes | None:
        return bytes(body) if isinstance(body := self._response, SharedBody) else body

    @property
    def request_size(self) -> int:
        return len(self._request)

    @property
    def bodies(self) -> tuple[bytes | SharedBody, bytes | SharedBody | None]:
        """The request and the response, as they are held."""
        return self._request, self._response

    def request_part(self, start: int, end: int) -> bytes:
        """`request[start:end]` for offsets that are not negative, without joining the rest."""
        return body[start:end] if isinstance(body := self._request, bytes) else body.slice(start, end)

    def contains(self, phrase: Phrase) -> bool:
        return any(
            phrase.is_in_pieces(body.pieces) if isinstance(body, SharedBody) else phrase.is_in(body)
            for body in (self._request, self._response, self.error)
            if body
        )

    def with_bodies(self, request: bytes | SharedBody, response: bytes | SharedBody | None) -> "Stored":
        """The same record, with its bodies held in another way."""
        same = copy.copy(self)
        same._request, same._response = request, response
        return same

    def with_media(self, media: Iterable[Kept]) -> "Stored":
        same = copy.copy(self)
        same.media = tuple(media)
        return same

    def as_summary(self) -> "Stored":
        """Without its request and its response, but with its preview."""
        summary = self.with_bodies(b"", None)
        summary.media = ()
        summary._preview, summary.size = self.preview, self.size - sum(len(body or b"") for body in self.bodies)
        return summary

    def note_preview(self, text: str) -> None:
        """From a caller that has parsed the request, so that `to_summary` need not."""
        self._preview = jsonlib.trimmed(jsonlib.dumps(text))

    def set_bodies(self, request: bytes | SharedBody, response: bytes | SharedBody | None, are_held: bool) -> None:
        """Of one that was made without them. For a summary, they may have a size and no pieces."""
        self._request, self._response = request, response
        self.size += len(request) + len(response or b"") if are_held else 0

    @property
    def preview(self) -> bytes:
        """A line of the prompt, as a JSON string."""
        if self._preview is None:
            self.note_preview(preview_of(self.fields().get("api", ""), self.request))
        return self._preview or b'""'

    def fields(self) -> dict[str, Any]:
        """All but the bodies and annotations."""
        fields: dict[str, Any] = orjson.loads(self.head)
        return fields

    def with_fields(self, fields: dict[str, Any]) -> "Stored":
        changed = Stored(fields, self.request, self.response, self.error, self.annotations, self.config)
        changed._preview, changed.cause_request, changed.media = self._preview, self.cause_request, self.media
        return changed

    def to_record(self) -> Record:
        record = Record.from_dict(self.fields())
        record.request = _to_text(self.request)
        record.response = None if (response := self.response) is None else _to_text(response)
        record.error = None if self.error is None else _to_text(self.error)
        record.annotations = jsonlib.loads_object(self.annotations, keeps_digits=True)
        return record

    def to_json(self) -> bytes:
        parts = [self.head[:-1]]
        for name, body in zip(_BODIES, (self.request, self.response, self.error), strict=True):
            if body is not None:
                parts += (b',"%s":' % name.encode(), orjson.dumps(_to_text(body)))
        return b"".join((*parts, b',"annotations":', self.annotations, b"}"))

    def to_summary(self) -> bytes:
        """The JSON of a list's row: no bodies, but their sizes and a line of the prompt."""
        sizes = (len(self._request), len(self._response or self.error or b""))
        return b'%s,"preview":%s,"request_bytes":%d,"response_bytes":%d}' % (self.head[:-1], self.preview, *sizes)


def hidden_request(id: str, instance: str, started_at: float) -> Stored:
    """Stands for a request that `exclude` or `redact` has left out, unlike one that is unknown. It has no method."""
    fields = {"id": id, "model": "unknown", "method": "", "url": "", "state": "unknown", "status_code": 0}
    return Stored(fields | {"instance": instance, "started_at": round(started_at, 6)})


def is_hidden_request(request: Stored) -> bool:
    return not request.fields().get("method")


def _to_text(body: bytes) -> str:
    return body.decode(errors="replace")


def _to_bytes(body: Any) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    if not isinstance(body, str):
        return jsonlib.dumps(body)
    try:
        return body.encode()
    except UnicodeEncodeError:
        return jsonlib.fix_surrogates(body).encode()


def _bounded(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return label(value)
    if name == "headers" and isinstance(value, dict):
        value = {key: header_value(item) if isinstance(item, str) else item for key, item in value.items()}
    limit = 5 * MAX_HEADER_CHARS if name in ("headers", "reply_headers") else _MAX_FIELD_BYTES
    return jsonlib.loads(shorten(jsonlib.dumps(value), limit)) if isinstance(value, dict | list) else value


_TYPES: tuple[tuple[tuple[str, ...], Any], ...] = (
    (("id", "model", "method", "url", "api", "state", "direction"), str),
    (("status_code", "timestamp"), int),
    (("started_at",), int | float),
    (("duration_ms", "ttft_ms", "tokens_per_second", "cost", "sample_rate"), int | float | None),
    (("annotations",), dict),
    (("usage", "tokens", "cause", "labels", "same_call", "rates"), dict | None),
    (("run_id", "cost_missing", "command_id", "tool", "called_by", "reply_id"), str | None),
    (("run_index", "retries"), int | None),
)


def _check_types(record: Record) -> None:
    for names, kind in _TYPES:
        for name in names:
            if not isinstance(value := getattr(record, name), kind):
                raise TypeError(f"the record's {name} cannot be {type(value).__name__}")
