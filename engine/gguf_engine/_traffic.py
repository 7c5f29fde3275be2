"""The engine's queue and errors in numbers, for `/health` and, where it is installed, Prometheus."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gguf_engine._errors import RequestError

try:
    import prometheus_client
except ImportError:
    _ERRORS = None
    _GAUGES = {}
else:
    _ERRORS = prometheus_client.Counter("gguf_engine_errors", "Requests that failed.", ["stage", "code"])
    _GAUGES = {
        state: prometheus_client.Gauge(f"gguf_engine_requests_{state}", meaning, multiprocess_mode="livesum")
        for state, meaning in (
            ("waiting", "Requests that wait for a model or a slot."),
            ("running", "Requests that a model is working on."),
        )
    }


class Traffic:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._lock = threading.RLock()
        self._requests = {"waiting": 0, "running": 0}
        self._errors: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A place in the queue, or 429."""
        with self._lock:
            self.check_room()
            self._move("waiting", 1)
        try:
            yield
        finally:
            self._move("waiting", -1)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._move("running", 1)
        try:
            yield
        finally:
            self._move("running", -1)

    def check_room(self) -> None:
        if self._requests["waiting"] >= self._max_queue:
            message = f"The queue is full (max_queue is {self._max_queue}). Send the request again shortly."
            raise RequestError(429, "queue_full", message, retry_after=1)

    def count(self, error: RequestError) -> None:
        labels = (error.stage or "respond", error.code)
        with self._lock:
            self._errors[labels] += 1
        if _ERRORS is not None:
            _ERRORS.labels(*labels).inc()

    def report(self) -> dict[str, Any]:
        with self._lock:
            errors: dict[str, dict[str, int]] = {}
            for (stage, code), count in sorted(self._errors.items()):
                errors.setdefault(stage, {})[code] = count
            return {"queue": self._requests | {"limit": self._max_queue}, "errors": errors}

    def _move(self, state: str, step: int) -> None:
        with self._lock:
            self._requests[state] += step
        if _GAUGES:
            _GAUGES[state].inc(step)
