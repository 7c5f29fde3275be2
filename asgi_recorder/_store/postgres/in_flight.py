"""The calls that have not ended, as one process writes them and the others read them. Every call blocks."""

from collections.abc import Collection, Sequence
from time import time_ns

import orjson

from asgi_recorder._record.record import Stored
from asgi_recorder._store.postgres.server import Connection
from asgi_recorder._store.postgres.text import as_array, as_json, as_text, original, original_bytes

MAX_SHOWN = 1000
"""Of all other processes together. Those that began first are shown."""

VERSIONS = f"""SELECT json_agg(json_build_array(id, version)) FROM (
    SELECT id, version FROM asgi_recorder.in_flight JOIN asgi_recorder.live_writers ON name = writer
    WHERE writer <> %s AND parts IS NOT NULL ORDER BY started_at LIMIT {MAX_SHOWN}
) AS calls"""


def show(db: Connection, writer: str, ids: Collection[str], calls: Sequence[Stored]) -> dict[str, bool]:
    own = {"writer": writer, "version": time_ns()}
    rows = [own | {"id": as_text(call.id), "started_at": call.started_at, "parts": _parts(call)} for call in calls]
    return dict(db.json("SELECT asgi_recorder.show_in_flight(%s, %s, %s)", writer, as_array(ids), as_json(rows)))


def read(db: Connection, ids: Collection[str]) -> dict[str, Stored]:
    query = "SELECT id, parts FROM asgi_recorder.in_flight WHERE id = ANY(%s) AND parts IS NOT NULL"
    return {original(id): _call(parts) for id, parts in db.rows(query, as_array(ids))}


def _parts(call: Stored) -> list[str]:
    """Its fields, annotations, request, config and preview, and then the fields and annotations of its cause."""
    parts = [call.head, call.annotations, call.request, call.config or b"", call.preview]
    if cause := call.cause_request:
        parts += cause.head, cause.annotations
    return list(map(as_text, parts))


def _call(parts: list[str]) -> Stored:
    fields, annotations, request, config, preview, *cause = (original_bytes(part.encode()) for part in parts)
    call = Stored(orjson.loads(fields), request, annotations=annotations, config=config or None)
    call.note_preview(orjson.loads(preview))
    if cause:
        cause_fields, cause_annotations = cause
        call.cause_request = Stored(orjson.loads(cause_fields), annotations=cause_annotations)
    return call
