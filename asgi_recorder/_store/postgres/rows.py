"""Records as the rows that `add_batch` takes. No I/O."""

from collections.abc import Sequence
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._record import pieces
from asgi_recorder._record.columns import annotation_texts, columns_of
from asgi_recorder._record.filters import ANNOTATION
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import MEASURES, SUMMED_TOKENS, as_number
from asgi_recorder._store.media import write_list
from asgi_recorder._store.postgres.text import as_text, escaped, has_escapes

Json = dict[str, Any]

TEXT_COLUMNS = {
    **{name: name for name in ("id", "model", "api", "state", "direction", "instance", "upstream", "route")},
    **{name: name for name in ("run_id", "correlation_id", "trace_id")},
    "cause": "cause_id",
}
"""By the name of the filter."""
FIGURE_COLUMNS = {
    **{name: name for name in ("seq", "cost", "unpriced", "uncounted", "sample_rate", *MEASURES)},
    **{name: f"{name}_tokens" for name in (*SUMMED_TOKENS, "reasoning")},
}
"""By their names in `Columns`."""

# About what each takes on the disk beside its text: columns, indexes, and for a record its links.
PIECE_BYTES = 250
_RECORD_BYTES, _REQUEST_BYTES, _PIECE_ID_BYTES = 1800, 400, 8


class Batch:
    def __init__(self, records: Sequence[Stored]) -> None:
        self.pieces: dict[str, bytes] = {}
        """By digest."""
        self._places: dict[str, int] = {}
        self._digests: dict[bytes, str] = {}
        self.contents = [self._contents(place, stored) for place, stored in enumerate(records, 1)]
        self.records = record_rows(records, self.contents)

    def _contents(self, place: int, stored: Stored) -> Json:
        request, response = stored.request, stored.response
        row: Json = {
            "seq": place,
            "request_bytes": len(request),
            "response_bytes": None if response is None else len(response),
            "fields": as_text(stored.head),
            "config": _text_or_none(stored.config),
            "preview": as_text(str(jsonlib.loads(stored.preview))),
            "annotations": as_text(stored.annotations),
            "error": _text_or_none(stored.error),
            "request": as_text(request),
            "response": _text_or_none(response),
        }
        row["has_escapes"] = any(has_escapes(row[name]) for name in ("request", "response", "error"))
        for name in ("request", "response"):
            if (row[f"{name}_bytes"] or 0) >= pieces.LEAST_CUT_BODY:
                row[f"{name}_pieces"] = list(map(self._place_of_piece, pieces.cut(row.pop(name).encode())))
        if stored.media:
            row["media"] = write_list(stored.media).decode()
            row["media_pieces"] = [self._place_of(digest, content) for digest, content in stored.contents.items()]
        return row

    def _place_of_piece(self, piece: bytes) -> int:
        if piece not in self._digests:
            self._digests[piece] = pieces.digest_of(piece)
        return self._place_of(self._digests[piece], piece)

    def _place_of(self, digest: str, data: bytes) -> int:
        self.pieces.setdefault(digest, data)
        return self._places.setdefault(digest, len(self.pieces))


def record_rows(records: Sequence[Stored], contents: Sequence[Json]) -> list[Json]:
    """Whatever `redact` or a file put in their fields."""
    names = TEXT_COLUMNS | FIGURE_COLUMNS
    columns = columns_of(enumerate(records, 1), names)
    for name in TEXT_COLUMNS:
        texts = {value: escaped(value) for value in set(columns[name])}
        columns[name] = list(map(texts.__getitem__, columns[name]))
    rows = [dict(zip(names.values(), values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for row, stored, content in zip(rows, records, contents, strict=True):
        status = as_number(stored.fields().get("status_code"))
        row["status_code"] = int(status) if status is not None and status in range(1000) else None
        row["started_at"], row["notes"] = as_number(stored.started_at) or 0, notes_of(stored.annotations)
        row["bytes"] = _RECORD_BYTES + sum(map(_size_of, content.values()))
    return rows


def request_row(request: Stored) -> Json:
    fields, texts = request.fields(), {"fields": request.head, "annotations": request.annotations}
    return {
        "id": as_text(request.id),
        "started_at": as_number(request.started_at) or 0,
        "state": escaped(fields.get("state")),
        "correlation_id": escaped(fields.get("correlation_id")),
        "notes": notes_of(request.annotations),
        "error": _text_or_none(request.error),
        "bytes": _REQUEST_BYTES + sum(map(len, texts.values())) + len(request.error or b""),
    } | {name: as_text(text) for name, text in texts.items()}


def notes_of(annotations: bytes) -> dict[str, str] | None:
    texts = annotation_texts(annotations) if annotations != b"{}" else {}
    return {as_text(name.removeprefix(ANNOTATION)): text for name, text in texts.items()} or None


def _text_or_none(data: bytes | None) -> str | None:
    return None if data is None else as_text(data)


def _size_of(value: Any) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    return _PIECE_ID_BYTES * len(value) if isinstance(value, list) else 0
