"""`otel=True`: one span for each exchange, through the host's tracer provider.

The span is made afterwards, with the exchange's own times, in a queue's thread. So no exporter can hold up a request.
"""

from typing import Any

from asgi_recorder._apis import dialect_for_reply, dialect_named
from asgi_recorder._common import jsonlib
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._outputs import genai
from asgi_recorder._outputs.base import Output
from asgi_recorder._outputs.genai_content import content_attributes
from asgi_recorder._record.captured import Headers
from asgi_recorder._record.record import Stored, label, named_run
from asgi_recorder._record.stats import as_cost, counts_of
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._settings import Settings

with needs_extra("otel", "otel=True"):
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_MAX_LIST = 16


class Spans(Output):
    counts_every_exchange = True

    def __init__(self, settings: Settings, faults: Faults) -> None:
        self.queue = WriteQueue("otel", self._write, faults, settings.max_bytes)
        self._has_content, self._faults = settings.otel_content, faults
        self._tracer = trace.get_tracer("asgi_recorder")

    def context(self, known: trace.SpanContext | None, headers: Headers) -> trace.SpanContext | None:
        """The parent of its span."""
        if known is not None and not known.is_remote:
            return known
        span = trace.get_current_span()
        # An ASGI instrumentation inside us opens a span around each send. Its parent is the request's.
        is_around_send = str(getattr(span, "name", "")).endswith(" http send")
        parent = (is_around_send and getattr(span, "parent", None)) or span.get_span_context()
        if not parent.is_valid and (header := headers.get(b"traceparent")):
            carried = TraceContextTextMapPropagator().extract({"traceparent": header.decode("latin-1")})
            parent = trace.get_current_span(carried).get_span_context()
        return parent if parent.is_valid else known

    def _write(self, items: list[tuple[Stored, Any]]) -> None:
        for stored, parent in items:
            try:
                self._emit(stored, parent)
            except Exception as error:
                self._faults.report("otel", error)

    def _emit(self, stored: Stored, parent: trace.SpanContext | None) -> None:
        fields = stored.fields()
        kind = trace.SpanKind.INTERNAL if parent and not parent.is_remote else trace.SpanKind.SERVER
        started = int(stored.started_at * 1e9)
        attributes = _attributes(stored, fields) | (content_attributes(stored.to_record()) if self._has_content else {})
        span = self._tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {fields.get('tool') or stored.model}",
            trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()) if parent else Context(),
            trace.SpanKind.CLIENT if fields["direction"] == "outbound" else kind,
            {name: value for name, value in attributes.items() if value not in (None, "", [])},
            start_time=started,
        )
        if fields["state"] == "failed":
            span.set_status(trace.StatusCode.ERROR)
        span.end(started + int((fields["duration_ms"] or 0) * 1e6))


def _attributes(stored: Stored, fields: dict[str, Any]) -> dict[str, Any]:
    request, reply = jsonlib.loads_object(stored.request), jsonlib.loads_object(stored.response or b"")
    dialect = dialect_named(fields["api"])
    # Only an API that can stream generates text, and so owes a finish reason.
    missing = "error" if dialect.folds and not dialect.calls_tools and fields["state"] != "completed" else None
    reasons = dialect_for_reply(dialect, reply).finish_reasons(reply) or fields["finish_reason"] or missing
    address, colon, port = (fields["upstream"] or "").rpartition(":")
    cost = as_cost(fields.get("cost"))
    has_port = colon and port.isdecimal()
    operation, provider = genai.operation_and_provider(fields)
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": None if dialect.calls_tools else provider,
        "gen_ai.tool.name": _word(fields.get("tool")),
        "gen_ai.conversation.id": _word(named_run(fields)),
        "gen_ai.request.model": stored.model,
        "gen_ai.request.stream": fields["streamed"] or None,
        **dict(_setting(name, value) for name, value in dialect.settings(dialect.opened(request)).items()),
        "gen_ai.response.id": _word(dialect.reply_id(reply)),
        "gen_ai.response.model": _word(dialect.served_model(reply)),
        "gen_ai.response.finish_reasons": _words(reasons),
        "gen_ai.response.time_to_first_chunk": fields["ttft_ms"] and fields["ttft_ms"] / 1000,
        **{genai.USAGE[name]: count for name, count in counts_of(fields.get("tokens")).items()},
        "error.type": genai.error_type(stored, fields),
        "server.address": (address if has_port else fields["upstream"] or "").strip("[]"),
        "server.port": int(port) if has_port else None,
        "http.response.status_code": fields["status_code"],
        "asgi_recorder.record.id": stored.id,
        "asgi_recorder.cost": None if cost is None else float(cost),
        "asgi_recorder.cost_missing": _word(fields.get("cost_missing")),
    }


def _setting(name: str, value: Any) -> tuple[str, Any]:
    attribute = "gen_ai.embeddings.dimension.count" if name == "dimensions" else f"gen_ai.request.{name}"
    if name in genai.REQUEST_LISTS:
        return attribute, _words(value)
    return attribute, _word(value) if name in genai.REQUEST_WORDS else value if _is_number(value) else None


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _word(value: Any) -> str | None:
    return label(value) if isinstance(value, str) else None


def _words(value: Any) -> list[str]:
    return [
        label(item) for item in (value[:_MAX_LIST] if isinstance(value, list) else [value]) if isinstance(item, str)
    ]
