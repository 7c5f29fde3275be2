"""The recorder's own records as calls to play. Their streams are folded, and their bodies may have been cut."""

import re
from collections.abc import Iterable
from typing import Any

from asgi_recorder._apis import dialect_named
from asgi_recorder._apis.content import member
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.runs import served_id
from asgi_recorder._record.media import with_whole_reply
from asgi_recorder._record.record import Stored
from asgi_recorder._recordings.recorded import Clock, Folded, Recorded, Reply, Request
from asgi_recorder._wire.binary_again import file_in

_CUT = re.compile(rb"\.\.\.\[truncated \d+ (?:chars|items)\]")
_LONGEST_RUN_SECONDS, _UNKNOWN_RUN_SECONDS = 6 * 3600, 3600
"""How long before a call the times in its history may lie."""


def calls_of(records: Iterable[Stored]) -> list[Recorded]:
    """Oldest first. A call that was recorded twice, as by a gateway, is played as it was sent."""
    ordered = sorted({one.id: with_whole_reply(one) for one in records}.values(), key=lambda stored: stored.started_at)
    copies = {id for stored in ordered for id in (stored.cause_id, served_id(stored.fields()))}
    reader = RecordReader()
    return [call for stored in ordered if stored.id not in copies and (call := reader.call_of(stored))]


class RecordReader:
    """Give it the records oldest first."""

    def __init__(self) -> None:
        self._starts: dict[str, float] = {}

    def call_of(self, stored: Stored) -> Recorded | None:
        """`None` for one in flight."""
        fields, at = stored.fields(), stored.started_at
        if fields["state"] == "in_flight":
            return None
        since = self._starts.setdefault(run, at) if (run := fields.get("run_id")) else at - _UNKNOWN_RUN_SECONDS
        clock = Clock.of(max(since, at - _LONGEST_RUN_SECONDS), at) if 1e9 < at < 1e11 else None
        request = Request.of(fields["method"], fields["url"], fields.get("query") or {}, stored.request, clock)
        request.host = upstream if str(upstream := fields.get("upstream")).endswith(":443") else None
        request.server = str(upstream or fields.get("proxy_to") or "") if request.api else None
        if not stored.request and fields["method"] != "GET":
            note = "Its record has no request, as with record_bodies=False."
        elif fields.get("truncated"):
            note = "A limit cut its record. Raise max_body_bytes, and record it again."
        else:
            note = "It is from a record. If that was redacted, play it with the same redact_text, or use ignore."
        return Recorded(request, _reply(stored, fields), note)


def _reply(stored: Stored, fields: dict[str, Any]) -> Reply:
    status, error, body = fields["status_code"], jsonlib.loads_object(stored.error or b""), stored.response or b""
    headers = {"content-type": "application/json", **(fields.get("reply_headers") or {})}
    failure = _failure(fields, error)
    if failure and not body and (status == 408 or fields.get("direction") == "outbound"):
        return Reply(0, failure=failure)
    if status >= 400:
        return Reply(status, headers, [(stored.error or b"").decode(errors="replace")])
    try:
        value = jsonlib.loads_keeping_digits(body)
    except ValueError:
        value = {} if fields.get("streamed") and stored.error and not body else None
    if fields.get("streamed") and isinstance(value, dict):
        folded = Folded(fields["api"], value, error or None, fields["state"] == "completed")
        return Reply(status, headers, folded=folded, failure=failure, problem=_problem(stored, fields))
    dialect = dialect_named(fields["api"])
    if file := file_in(member(value, dialect.binary_key)):
        headers["content-type"], body = file.content_type, file.content
    elif dialect.has_text_replies and not isinstance(value, dict):
        headers["content-type"], value = "text/plain; charset=utf-8", body
    problem = _problem(stored, fields) or (
        None if value is not None or failure else "Its record has no reply that is JSON."
    )
    return Reply(
        status,
        headers,
        [body.decode(errors="surrogateescape" if file else "replace")],
        failure=failure,
        problem=problem,
    )


def _failure(fields: dict[str, Any], error: dict[str, Any]) -> str | None:
    """An exception is stored with its class's name and a message, and no provider's error has only those."""
    inner = error.get("error")
    name = str(inner["type"]) if isinstance(inner, dict) and inner.keys() == {"type", "message"} else ""
    is_exception = name[:1].isupper() and not name.isupper() and error.keys() == {"error"}
    if fields["state"] == "disconnected":
        return "timeout" if fields["status_code"] == 408 else "broken"
    return ("timeout" if "timeout" in name.lower() else "broken") if is_exception else None


def _problem(stored: Stored, fields: dict[str, Any]) -> str | None:
    """A stream that reached the limit has no marker, so a record counts as cut there unless its annotations were."""
    is_cut = fields.get("truncated") and not _CUT.search(stored.annotations)
    has_marker = not fields.get("streamed") and _CUT.search(stored.response or b"")  # `unfold` looks in a stream
    if is_cut or has_marker or fields.get("abridged"):
        return "A limit cut its reply, or the media in it, when it was recorded. keep_media keeps media whole."
    return None
