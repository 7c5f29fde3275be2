"""The causes that are not exchanges. Their table is made when the first is written, and an older release ignores it."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list, select_requests
from asgi_recorder._store.sqlite.schema import REQUESTS, has_table, padding_for

PAGE_REQUESTS = 200


def write(db: Connection, requests: Sequence[Stored]) -> None:
    """Those that a record has as its cause."""
    if requests and not has_table(db, "requests"):
        for statement in REQUESTS:
            db.execute(statement)
    most = PAGE_REQUESTS // 2  # an old SQLite takes 999 parameters
    for some in (requests[start : start + most] for start in range(0, len(requests), most)):
        db.execute(
            f"""INSERT OR REPLACE INTO requests SELECT * FROM (VALUES {",".join(["(?,?,?,?,?,?,?,?)"] * len(some))})
            WHERE EXISTS (SELECT 1 FROM records WHERE cause_id = column1)""",
            [value for request in some for value in _columns(request)],
        )


def read_page(db: Connection, filter: Filter, below: tuple[float, str] | None) -> list[Stored]:
    """The newest that may match, and that come before one with this start and id."""
    where = ["started_at BETWEEN ? AND ?"]
    parameters: list[Any] = [filter.since, below[0] if below else filter.until]
    if below:
        where.append("(started_at < ? OR +id < ?)")
        parameters += below
    if "state" in filter.exact:
        where.append(f"state {IN_LIST}")
        parameters.append(as_list(filter.exact["state"]))
    if "correlation_id" in filter.exact:
        where.append(f"correlation {IN_LIST}")
        parameters.append(as_list(map(hash_json, filter.exact["correlation_id"])))
    order = f"ORDER BY started_at DESC, id DESC LIMIT {PAGE_REQUESTS}"
    return select_requests(db, f"{' AND '.join(where)} {order}", parameters)


def _columns(request: Stored) -> list[Any]:
    fields, texts = request.fields(), (request.head, request.annotations, request.error)
    correlation = hash_json(id) if (id := fields.get("correlation_id")) else None
    padding = padding_for(sum(len(text) for text in texts if text))
    columns = [text and text.decode(errors="replace") for text in texts]
    return [request.id, request.started_at, fields["state"], correlation, padding, *columns]
