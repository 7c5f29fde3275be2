"""What leaves the process: callbacks, a history file, Redis, Prometheus and OpenTelemetry. Each is one keyword."""

from asgi_recorder._core import Core
from asgi_recorder._integrations.callbacks import CallbackSink
from asgi_recorder._integrations.history import History


def attach(core: Core) -> None:
    """Those that need an extra are imported only when their keyword is set."""
    settings = core.settings
    for callback in settings.on_record:
        sink = CallbackSink(callback, core.faults, settings.max_bytes)
        core.sinks.append(sink)
        core.consumers.append(sink.take)
    if settings.save_to:
        history = History(settings.save_to, settings, core.faults)
        core.sinks.append(history)
        core.consumers.append(lambda stored, _: history.put(stored, stored.size))
    if settings.metrics:
        from asgi_recorder._integrations.prometheus import Metrics

        metrics = Metrics(core)
        core.observers.append(metrics.observe)
        core.metrics_text = metrics.text
    if settings.otel:
        from asgi_recorder._integrations.otel import Spans

        spans = Spans(core)
        core.sinks.append(spans)
        core.observers.append(spans.observe)
        core.find_parent = spans.find_parent
    if settings.redis_url:
        from asgi_recorder._integrations.redis import RedisLink

        core.shared = link = RedisLink(settings.redis_url, core)
        core.sinks.append(link)
