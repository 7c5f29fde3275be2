"""The records of causes that are not exchanges. A store keeps one only while it has a call of that request.

A request may end before the records of its calls are made, or after. So it is given to the store at both moments, and
the later one counts.
"""

import threading
from dataclasses import replace

from asgi_recorder._build.build import build_request
from asgi_recorder._capture.privacy import Privacy
from asgi_recorder._record.captured import Captured, Served
from asgi_recorder._record.record import Stored, hidden_request, url_of
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._settings import Settings
from asgi_recorder._store.buffered import BufferedStore


class RequestRecords:
    def __init__(self, settings: Settings, privacy: Privacy, store: BufferedStore) -> None:
        self._privacy, self._store = privacy, store
        self._limit, self._context = settings.body_limit, settings.build_context
        self._renew_lock()
        renew_after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def add_call(self, served: Served, call: Stored) -> None:
        """After the store has been given it."""
        is_first, fields = served.last_call is None, call.fields()
        served.last_call = {name: fields.get(name) for name in ("run_id", "run_index", "cause")}
        if served.request and served.request.end_time:
            self.store(served)
        elif is_first and self._store.is_shared and not served.candidate and (so_far := self.so_far(served)):
            with self._lock:  # so that other workers know that it goes on
                if served.record is None:
                    self._store.add_request(so_far)

    def store(self, served: Served) -> None:
        """Of one that has ended. Its record has the number of its last call, so that none can go unnoticed."""
        if not ((request := served.request) and (call := served.last_call)):
            return
        if served.candidate and not served.candidate.is_left_out:
            return
        record = served.record or self._protected(request, served)
        with self._lock:
            served.record, call = record, served.last_call or call
            numbered = {name: call[name] for name in ("run_id", "run_index")}
            self._store.add_request(record.with_fields(record.fields() | numbered))

    def so_far(self, served: Served) -> Stored | None:
        """As far as it may be shown before it is stored."""
        if served.record or not (request := served.request):
            return served.record
        if served.candidate and served.candidate.is_left_out is False:
            return None
        if served.is_excluded:
            return hidden_request(request.id, request.instance, request.started_at)
        return self._privacy.bare(self._built(request, served))

    def _protected(self, request: Captured, served: Served) -> Stored:
        whole = None if served.is_excluded else self._built(request, served)
        kept = whole and self._privacy.protected(whole, replace(request, is_request=True))
        return kept or hidden_request(request.id, request.instance, request.started_at)

    def _built(self, request: Captured, served: Served) -> Stored:
        """A `redact` that has changed the URL in a call's `cause` has changed it here too."""
        whole = build_request(request, self._limit, self._context)
        url = ((served.last_call or {}).get("cause") or {}).get("url", "")
        is_same = not served.last_call or url == url_of(request.root_path, request.path)
        return whole if is_same else whole.with_fields(whole.fields() | {"url": str(url)})
