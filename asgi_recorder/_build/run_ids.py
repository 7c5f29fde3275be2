"""A record's `run_id`: from an annotation, else from an id that the client sends anyway, else from its cause.

Each process numbers the calls of a run. A gap in the numbers shows that a part has gone, in any store or file.
"""

import hashlib
import re
import secrets
import threading
from collections import OrderedDict
from functools import cached_property
from typing import Any

from asgi_recorder._apis import OTHER
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._build import shapes
from asgi_recorder._build.credentials.fields import REMOVED
from asgi_recorder._build.headers import RUN_HEADERS
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Captured, Headers
from asgi_recorder._record.record import MAX_LABEL_CHARS
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._runtime.token_file import read_token

_LOOKS_LIKE_A_KEY = re.compile(r"(?:sk-|sess-|eyJ|AIza|AKIA|ASIA|ghp_|ya29\.|Bearer )\S{12}")
_OWN_KEY = secrets.token_bytes(32)
_MAX_COUNTED_RUNS = 10_000
"""A run that is forgotten is numbered from 0 again, which leaves no gap."""


class RunIds:
    def __init__(self, token: str | None) -> None:
        self._token = token
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock, self._counts = threading.Lock(), OrderedDict[int, int]()

    def next_index(self, run_id: str) -> int:
        with self._lock:
            index = self._counts.pop(key := hash(run_id), 0)
            self._counts[key] = index + 1
            if len(self._counts) > _MAX_COUNTED_RUNS:
                self._counts.popitem(last=False)
        return index

    @cached_property
    def _key(self) -> bytes:
        """From the feed's token, which all workers have, so that they agree."""
        token = self._token or read_token()
        return hashlib.sha256(b"run_id " + token.encode()).digest() if token else _OWN_KEY

    def digest(self, value: bytes) -> bytes:
        return hashlib.blake2s(value.strip(), digest_size=10, key=self._key).hexdigest().encode()

    def find(self, annotations: bytes, captured: Captured, dialect: Dialect, request: Json) -> str | None:
        given = jsonlib.loads_object(annotations).get("run_id") if b'"run_id"' in annotations else None
        found = _as_text(given) or sent_run_id(captured.request_headers) or dialect.run_id(request)
        if not found and (session := _as_text(dialect.session_id(request))):
            return self.digest(session.encode(errors="replace")).decode()
        if not found and captured.cause:
            found = captured.cause.run_id
        found = found or (captured.id if captured.served else captured.command_id) or ""
        found = found or (captured.socket.run_id if captured.socket else "")
        if not found or REMOVED in found:
            return None
        return plain_run_id(found) or self.digest(found.encode(errors="replace")).decode()

    def find_unread(self, annotations: bytes, captured: Captured) -> str | None:
        """As far as it can be told without the request's body."""
        return self.find(annotations, captured, OTHER, {})


def sent_run_id(headers: Headers) -> str:
    """Of the headers that were kept, in which those that may hold a credential are digests already."""
    sent = next(filter(None, map(headers.get, RUN_HEADERS)), None)
    return shapes.identifier(sent.decode(errors="replace").strip()) if sent else ""


def plain_run_id(value: Any) -> str | None:
    """`None` for one that may be kept only as a digest."""
    text = _as_text(value)
    return (
        None if len(text) > MAX_LABEL_CHARS or _LOOKS_LIKE_A_KEY.match(text) else jsonlib.fix_surrogates(text) or None
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else str(value) if type(value) is int else ""
