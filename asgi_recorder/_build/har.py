"""The model calls in a HAR file of another tool, such as a browser, mitmproxy or Charles.

An entry is read as the same call is when it is captured, so its stream is folded and its credentials are removed.
"""

import base64
import contextlib
import hashlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from asgi_recorder._apis import OTHER, dialect_for_path, dialect_of_call, known_paths, session_for, sort_by_start
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.content import as_list, member
from asgi_recorder._apis.paths import matcher
from asgi_recorder._apis.session import Session
from asgi_recorder._apis.sorting import Sort
from asgi_recorder._apis.unread import may_cost
from asgi_recorder._build.asked_calls import AskedCalls
from asgi_recorder._build.body_reader import BodyReader
from asgi_recorder._build.build import BuildContext, build_record, build_unread
from asgi_recorder._build.har_sockets import calls_on_socket
from asgi_recorder._build.headers import RequestHeaders, keep_of_reply, pick_query, query_names
from asgi_recorder._build.importers import NotARecord
from asgi_recorder._build.media import CutMedia, with_media
from asgi_recorder._build.run_ids import RunIds
from asgi_recorder._common import jsonlib
from asgi_recorder._cost.billing import Billing
from asgi_recorder._record.captured import Captured, Decoded
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import UnreadCall

_BODY_LIMIT = 2**28
_NO_REPLY = jsonlib.dumps({"error": {"type": "no_reply", "message": "The request got no reply."}})
_SAVED_AS_LATIN_1 = ("text/event-stream", "application/x-ndjson")
"""These are UTF-8. But where the type names no charset, mitmproxy and browsers take each byte for a character."""
_WINDOWS_1252 = {ord(bytes([byte]).decode("cp1252", "ignore") or chr(byte)): byte for byte in range(0x80, 0xA0)}
_NOT_OF_THE_SAVED_BODY = (b"content-encoding", b"content-length")
"""HAR has bodies as they are after decompression."""


def is_foreign_entry(value: Any) -> bool:
    return isinstance(value, dict) and "startedDateTime" in value and "_record" not in value


class HarReader:
    """For the entries of one file. Their list prices are added later, as for any file."""

    @cached_property
    def _context(self) -> BuildContext:
        return BuildContext(Billing(), RunIds(None), 1, AskedCalls())

    @cached_property
    def _headers(self) -> RequestHeaders:
        return RequestHeaders(self._context.run_ids.digest)

    @cached_property
    def _matchers(self) -> dict[str, Callable[[str], object]]:
        """By method."""
        paths = known_paths()
        return {
            method: matcher(one for one in paths if one.method == method) for method in {one.method for one in paths}
        }

    def read(self, entry: dict[str, Any]) -> list[Stored | UnreadCall]:
        """Empty if it is no call to a model. Raises `NotARecord`."""
        try:
            return self._calls_in(entry)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else "a value has the wrong form"
            raise NotARecord(f"it is an entry of a HAR file, but {cause}") from None

    def _calls_in(self, entry: dict[str, Any]) -> list[Stored | UnreadCall]:
        method, url = entry["request"]["method"].upper(), urlsplit(entry["request"]["url"])
        path = unquote(url.path)
        if (session := session_for(path, query := dict(parse_qsl(url.query)))) and entry.get("_webSocketMessages"):
            return list(self._socket_records(entry, session, query))
        is_listed = method in self._matchers and self._matchers[method](path.rstrip("/"))
        if method == "POST" and not is_listed:
            dialect, sort = sort_by_start(_body_of(entry["request"].get("postData")), is_whole=True)
            if dialect is not OTHER:
                return [self._record(entry, self._captured(entry))] if sort is Sort.CALL else []
        is_billed = (method == "POST" or "_webSocketMessages" in entry) and may_cost(url.hostname or "", path)
        if not (is_listed or is_billed):
            return []
        captured = self._captured(entry)
        if is_listed and (stored := self._record(entry, captured)).fields()["api"] != OTHER.name:
            return [stored]
        return [UnreadCall(build_unread(captured, _BODY_LIMIT, self._context))] if is_billed else []

    def _captured(self, entry: dict[str, Any]) -> Captured:
        request, response = entry["request"], entry.get("response") or {}
        url, started = urlsplit(request["url"]), datetime.fromisoformat(entry["startedDateTime"])
        query, host = url.query.encode(errors="replace"), url.hostname or ""
        headers, fingerprints = self._headers.keep(_headers_of(request, request.get("postData")), query)
        # The same in each reading, so that a command can be given the id that another has printed.
        id = hashlib.blake2s(jsonlib.dumps(entry), digest_size=8).hexdigest()
        captured = Captured(
            f"har_{id}", "har", request["method"].upper(), unquote(url.path), None, headers, fingerprints, 0
        )
        port = url.port or (443 if url.scheme in ("https", "wss") else 80)
        captured.upstream, captured.is_outbound = f"[{host}]:{port}" if ":" in host else f"{host}:{port}", True
        captured.query, captured.needs_known_api = pick_query(query, query_names()), True
        captured.started_at = started.replace(tzinfo=started.tzinfo or UTC).timestamp()
        captured.start_time, captured.end_time = 1.0, 1.0 + max(float(entry.get("time") or 0), 0) / 1000
        captured.status = max(int(response.get("status") or 0), 0)
        captured.response_headers = keep_of_reply(_headers_of(response, response.get("content")))
        captured.is_complete = captured.status > 0
        captured.exception = None if captured.status else _NO_REPLY
        return captured

    def _record(self, entry: dict[str, Any], captured: Captured) -> Stored:
        asked = _body_of(entry["request"].get("postData"))
        reply = _body_of(member(entry.get("response"), "content")) or _events_of(entry)
        # A tool leaves out a body that is large, or that it was told not to save.
        lacks_reply = captured.status == 200 and not reply
        captured.is_cut = lacks_reply or (captured.method == "POST" and not asked)
        captured.request, captured.response = [0.0, asked], [0.0, reply]
        request, response = _decoded(captured, dialect_of_call(asked) or dialect_for_path(captured.path))
        response = response._replace(first_token_at=None, has_gap=response.has_gap or lacks_reply)
        return self._built(captured, request, response)

    def _socket_records(self, entry: dict[str, Any], session: type[Session], query: dict[str, str]) -> Iterator[Stored]:
        handshake = self._captured(entry)
        for captured in calls_on_socket(handshake, session, query, entry["_webSocketMessages"]):
            yield self._built(captured, *_decoded(captured, dialect_for_path(captured.path)))

    def _built(self, captured: Captured, request: Decoded, response: Decoded) -> Stored:
        stored = build_record(captured, request, response, _BODY_LIMIT, self._context)
        return with_media(stored, CutMedia(request.media, response.media), _BODY_LIMIT)


def _decoded(captured: Captured, dialect: Dialect) -> tuple[Decoded, Decoded]:
    request = BodyReader(dialect, _BODY_LIMIT, captured.request_headers, None, _BODY_LIMIT)
    response = BodyReader(dialect, _BODY_LIMIT, captured.response_headers, captured.status, _BODY_LIMIT)
    request.read(captured.request)
    response.read(captured.response)
    return request.finish(), response.finish()


def _headers_of(message: dict[str, Any], body: Any) -> list[tuple[bytes, bytes]]:
    """Some tools give the type of a body beside it alone."""
    pairs = [("content-type", member(body, "mimeType"))]
    pairs += [(one["name"], one["value"]) for one in as_list(message.get("headers"))]
    found = [
        (name.lower().encode(errors="replace"), str(value).encode(errors="replace")) for name, value in pairs if value
    ]
    return [(name, value) for name, value in found if name not in _NOT_OF_THE_SAVED_BODY]


def _body_of(body: Any) -> bytes:
    text: str = member(body, "text") or ""
    if member(body, "encoding") == "base64":
        return base64.b64decode(text)
    if member(body, "mimeType") in _SAVED_AS_LATIN_1:
        with contextlib.suppress(UnicodeError):
            text = text.translate(_WINDOWS_1252).encode("latin-1").decode()
    return text.encode(errors="replace")


def _events_of(entry: dict[str, Any]) -> bytes:
    """Chrome saves the events of a stream apart from its body."""
    events = as_list(entry.get("_eventSourceMessages"))
    lines = (
        f"event: {one['eventName']}\n" + "".join(f"data: {line}\n" for line in one["data"].split("\n"))
        for one in events
    )
    return "".join(f"{event}\n" for event in lines).encode(errors="replace")
