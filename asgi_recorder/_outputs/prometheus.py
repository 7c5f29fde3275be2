"""`metrics=True`.

Each recorder counts in a registry of its own, which its route serves, and in the default registry, which all the
recorders of a process share. In the client's multi-process mode there is only the shared set, kept in files.
"""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from asgi_recorder._apis.turns import as_text
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._outputs import genai
from asgi_recorder._outputs.base import Output
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import as_cost, counts_of, is_uncounted, is_unpriced
from asgi_recorder._record.tool_calls import is_tool_call
from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._store.buffered import BufferedStore

with needs_extra("prometheus", "metrics=True"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
    from prometheus_client.metrics_core import Metric
    from prometheus_client.registry import Collector

MAX_MODELS = 100
MAX_FAILING_MODELS = 20
"""Of the names with a label, how many may be there without ever having been served. So typos cannot fill the rest."""
MAX_LABEL_SETS = 100
"""Of the values of `labels`, taken together."""

_ENGINE = "gguf_engine_"
_OURS = ("asgi_recorder_", "gen_ai_server_", _ENGINE)
_TRAFFIC_LABELS = ("api", "model", "direction")
_TAKEN = (*_TRAFFIC_LABELS, "state", "status", "type", "job", "instance")
_GENAI_LABELS = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model", "direction")
_LEVELS = {
    "records": "Finished records held.",
    "bytes": "Memory of the finished records held.",
    "in_flight": "Exchanges under way.",
    "in_flight_bytes": "Memory reserved for the exchanges under way.",
}
_SWEEP_SECONDS = 5.0

_instances: "weakref.WeakSet[Metrics]" = weakref.WeakSet()

# The client does not renew its locks in a child, so a fork waits until no thread of ours is inside it.
_counting, _scraping = threading.RLock(), threading.RLock()
if hasattr(os, "register_at_fork"):
    for _lock in (_counting, _scraping):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Instruments:
    def __init__(self, registry: CollectorRegistry | None, own_labels: Sequence[str]) -> None:
        self._own_labels, self._label_sets = _by_metric_name(own_labels), set[tuple[str, ...]]()
        traffic = (*_TRAFFIC_LABELS, *self._own_labels)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"asgi_recorder_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            labels = (*_GENAI_LABELS, *labels)
            return Histogram(f"gen_ai_server_{name}_seconds", text, labels, registry=registry, buckets=buckets)

        self.requests = counter("requests", "Exchanges that ended.", *traffic, "state", "status")
        self.tokens = counter("tokens", "Input, cached or not, and output, with reasoning.", *traffic, "type")
        # Not more values of `type`, which would count twice in a sum over it.
        self.parts_of_input = {
            "cached": counter("cached_tokens", "Input tokens that were read from a cache.", *traffic),
            "cache_write": counter("cache_write_tokens", "Input tokens written to a cache.", *traffic),
        }
        self.cost = counter("cost_dollars", "US dollars, of the exchanges that have a price.", *traffic)
        self.unpriced = counter("unpriced", "Exchanges that the cost leaves out, in whole or part.", *traffic)
        self.uncounted = counter("uncounted", "Exchanges whose tokens, or output, are unknown.", *traffic)
        self.evicted = counter("evicted", "Records evicted for count, size or age.")
        self.dropped = counter("dropped", "Records lost, by cause.", "cause")
        self.duration = histogram("request_duration", "Until the last byte.", genai.DURATION_BUCKETS, "error_type")
        self.first_token = histogram("time_to_first_token", "Of streams that completed.", genai.FIRST_TOKEN_BUCKETS)
        self.per_token = histogram("time_per_output_token", "After the first token.", genai.PER_TOKEN_BUCKETS)
        self.levels = {
            name: Gauge(f"asgi_recorder_{name}", text, registry=registry, multiprocess_mode="livesum")
            for name, text in _LEVELS.items()
        }
        self._models: set[str] = set()
        self._failing = 0

    def observe(self, fields: dict[str, Any]) -> None:
        api, direction, state, status = fields["api"], fields["direction"], fields["state"], fields["status_code"]
        model = self._label(fields["model"], state)
        traffic = (api, model, direction, *self._values_of(fields.get("labels") or {}))
        self.requests.labels(*traffic, state, str(status if status < 600 else 0)).inc()
        if is_tool_call(fields):
            return
        self._count_use(fields, traffic)
        labels = (*genai.operation_and_provider(fields), model, direction)
        self.duration.labels(*labels, genai.error_class(fields)).observe((fields["duration_ms"] or 0) / 1000)
        if state == "completed" and fields["ttft_ms"] is not None:
            self.first_token.labels(*labels).observe(fields["ttft_ms"] / 1000)
        if state == "completed" and fields["tokens_per_second"]:
            self.per_token.labels(*labels).observe(1 / fields["tokens_per_second"])

    def _count_use(self, fields: dict[str, Any], labels: tuple[str, ...]) -> None:
        """What is unknown makes no series, so that it cannot be read as 0."""
        for name, count in counts_of(fields.get("tokens")).items():
            if count is None:
                continue
            if name in ("input", "output"):
                self.tokens.labels(*labels, name).inc(count)
            elif name in self.parts_of_input:
                self.parts_of_input[name].labels(*labels).inc(count)
        if (cost := as_cost(fields.get("cost"))) is not None:
            self.cost.labels(*labels).inc(cost)
        self.unpriced.labels(*labels).inc(is_unpriced(fields))
        self.uncounted.labels(*labels).inc(is_uncounted(fields))

    def _values_of(self, labels: dict[str, Any]) -> tuple[str, ...]:
        values = tuple(as_text(labels.get(name)) for name in self._own_labels.values())
        if any(values) and values not in self._label_sets:
            if len(self._label_sets) >= MAX_LABEL_SETS:
                return ("other",) * len(values)
            self._label_sets.add(values)
        return values

    def _label(self, model: str, state: str) -> str:
        if model not in self._models:
            if len(self._models) >= MAX_MODELS or (state != "completed" and self._failing >= MAX_FAILING_MODELS):
                return "other"
            self._models.add(model)
            self._failing += state != "completed"
        return model


def _by_metric_name(labels: Sequence[str]) -> dict[str, str]:
    """Prometheus allows few characters in a name, and some names are taken."""
    found: dict[str, str] = {}
    for label in labels:
        name = re.sub(r"\W", "_", label, flags=re.ASCII)
        while name in (*_TAKEN, *found) or not name[0].isalpha():
            name = f"label_{name}"
        found[name] = label
    return found


class _Refresher(Collector):
    """Stands in the default registry before our metrics, so that a scrape of it finds the levels of now."""

    def collect(self) -> Iterable[Metric]:
        for metrics in list(_instances):
            metrics.refresh()
        return ()


class _Selection(Collector):
    def __init__(self, source: Collector, prefixes: str | tuple[str, ...]) -> None:
        self._source = source
        self._prefixes = prefixes

    def collect(self) -> Iterable[Metric]:
        return [metric for metric in self._source.collect() if metric.name.startswith(self._prefixes)]


_shared: list[_Instruments] = []


def _shared_instruments(labels: Sequence[str]) -> _Instruments:
    """They have the `labels` of the first recorder in the process."""
    if not _shared:
        REGISTRY.register(_Refresher())
        try:
            _shared.append(_Instruments(REGISTRY, labels))
        except ValueError as error:
            logger.warning("asgi-recorder: its metrics are served by its own route alone. %s", error)
            _shared.append(_Instruments(None, labels))
    return _shared[0]


def _remove_gauges_of_dead_workers(folder: str) -> None:
    """The client leaves this to the server's own hooks, which uvicorn does not have."""
    for file in Path(folder).glob("gauge_livesum_*.db") if os.name == "posix" else ():
        with contextlib.suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(file.stem.rpartition("_")[2]), 0)
            except ProcessLookupError:
                file.unlink()


class Metrics(Output):
    counts_every_exchange = True

    def __init__(self, store: BufferedStore, labels: Sequence[str], faults: Faults) -> None:
        self.in_flight: Callable[[], tuple[int, int]] = lambda: (0, 0)
        """The exchanges under way, and their bytes."""
        self._store, self._faults = store, faults
        self._folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        self._next_sweep = 0.0
        self._reported: dict[Any, int] = {}
        self._registry = CollectorRegistry()
        self._instruments = [_shared_instruments(labels)]
        if self._folder:
            renew_after_fork(self._forget_levels)
            self._registry.register(_Selection(multiprocess.MultiProcessCollector(None), _OURS))  # type: ignore[no-untyped-call]
        else:
            self._instruments.append(_Instruments(self._registry, labels))
            self._registry.register(_Selection(REGISTRY, _ENGINE))
        _instances.add(self)

    def send(self, stored: Stored, context: None) -> None:
        fields = stored.fields()
        with _counting:
            for instruments in self._instruments:
                instruments.observe(fields)

    def refresh(self) -> None:
        with _counting:
            if self._folder and monotonic() >= self._next_sweep:
                self._next_sweep = monotonic() + _SWEEP_SECONDS
                _remove_gauges_of_dead_workers(self._folder)
            held = self._store.state
            levels = (held.records, held.bytes, *self.in_flight())
            for instruments in self._instruments:
                self._move(instruments.evicted, held.evicted)
                for cause, count in list(self._faults.counts.items()):
                    self._move(instruments.dropped.labels(cause), count)
                for gauge, level in zip(instruments.levels.values(), levels, strict=True):
                    self._move(gauge, level)

    def text(self) -> bytes:
        with _scraping:
            self._next_sweep = 0.0
            self.refresh()
            return generate_latest(self._registry)

    def _forget_levels(self) -> None:
        """In multi-process mode, a child's values begin at 0."""
        self._reported = {metric: value for metric, value in self._reported.items() if isinstance(metric, Counter)}

    def _move(self, metric: Counter | Gauge, value: int) -> None:
        """By the difference, so that the figures of several recorders add up."""
        change, self._reported[metric] = value - self._reported.get(metric, 0), value
        # A store counts from 0 again when it is replaced, as it may be in a forked child.
        if change > 0 or (change and isinstance(metric, Gauge)):
            metric.inc(change)
