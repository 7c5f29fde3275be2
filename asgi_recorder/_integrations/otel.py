"""`otel=True`: one span for each exchange, through the host's tracer provider.

The span is made afterwards, with the exchange's own times, in a sink's thread. So no exporter can hold up a request.
"""

import re
from typing import Any

from asgi_recorder import _conversation, _json
from asgi_recorder._core import Core
from asgi_recorder._exchange import Exchange
from asgi_recorder._extras import needs_extra
from asgi_recorder._integrations import genai
from asgi_recorder._record import Stored, label
from asgi_recorder._sinks import Sink

with needs_extra("otel", "otel=True"):
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_NOT_MESSAGES = ("parameters", "tool definition", "templated prompt", "annotations", "error", "embeddings")
_MAX_LIST = 16


class Spans(Sink[tuple[Stored, Any]]):
    name = "otel"

    def __init__(self, core: Core) -> None:
        super().__init__(core.faults, core.settings.max_bytes)
        self._has_content = core.settings.otel_content
        self._tracer = trace.get_tracer("asgi_recorder")

    def find_parent(self, exchange: Exchange) -> None:
        """Called in the request's own context: at its start, and again when its reply starts."""
        if exchange.context is not None and not exchange.context.is_remote:
            return
        span = trace.get_current_span()
        # An ASGI instrumentation inside us opens a span around each send. Its parent is the request's.
        is_around_send = str(getattr(span, "name", "")).endswith(" http send")
        parent = (is_around_send and getattr(span, "parent", None)) or span.get_span_context()
        if not parent.is_valid and (header := exchange.headers.get(b"traceparent")):
            carried = TraceContextTextMapPropagator().extract({"traceparent": header.decode("latin-1")})
            parent = trace.get_current_span(carried).get_span_context()
        if parent.is_valid:
            exchange.context = parent

    def observe(self, stored: Stored, context: Any) -> None:
        self.put((stored, context), stored.size)

    def write(self, items: list[tuple[Stored, Any]]) -> None:
        for stored, parent in items:
            try:
                self._emit(stored, parent)
            except Exception as error:
                self.faults.report(self.name, error)

    def _emit(self, stored: Stored, parent: trace.SpanContext | None) -> None:
        fields = stored.fields()
        kind = trace.SpanKind.INTERNAL if parent and not parent.is_remote else trace.SpanKind.SERVER
        started = int(stored.started_at * 1e9)
        attributes = _attributes(stored, fields) | (_content(stored) if self._has_content else {})
        span = self._tracer.start_span(
            f"{genai.operation(fields)} {stored.model}",
            trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()) if parent else Context(),
            trace.SpanKind.CLIENT if fields["direction"] == "outbound" else kind,
            {name: value for name, value in attributes.items() if value not in (None, "", [])},
            start_time=started,
        )
        if fields["state"] == "failed":
            span.set_status(trace.StatusCode.ERROR)
        span.end(started + int((fields["duration_ms"] or 0) * 1e6))


def _attributes(stored: Stored, fields: dict[str, Any]) -> dict[str, Any]:
    request, reply = _json.loads_object(stored.request), _json.loads_object(stored.response or b"")
    choices = reply.get("choices")
    reasons = (
        [choice.get("finish_reason") for choice in choices if isinstance(choice, dict)]
        if isinstance(choices, list)
        else []
    )
    address, colon, port = (fields["upstream"] or "").rpartition(":")
    has_port = colon and port.isdecimal()
    reasoning = request.get("reasoning")
    usage = fields["usage"] or {}
    return {
        "gen_ai.operation.name": genai.operation(fields),
        "gen_ai.provider.name": genai.provider(fields),
        "gen_ai.request.model": stored.model,
        "gen_ai.request.stream": fields["streamed"],
        **{name: request[key] for key, name in genai.REQUEST_NUMBERS.items() if _is_number(request.get(key))},
        "gen_ai.request.reasoning.level": _word(
            reasoning.get("effort") if isinstance(reasoning, dict) else request.get("reasoning_effort")
        ),
        "gen_ai.request.previous_response.id": _word(request.get("previous_response_id")),
        "gen_ai.request.encoding_formats": _words(request.get("encoding_format")),
        "gen_ai.request.stop_sequences": _words(request.get("stop") or request.get("stop_sequences")),
        "gen_ai.response.id": _word(reply.get("id")),
        "gen_ai.response.model": _word(reply.get("model")),
        "gen_ai.response.finish_reasons": _words(reasons or fields["finish_reason"]),
        "gen_ai.response.time_to_first_chunk": fields["ttft_ms"] and fields["ttft_ms"] / 1000,
        **{name: usage[key] for key, name in genai.USAGE.items() if _is_number(usage.get(key))},
        "error.type": genai.error_type(stored, fields),
        "server.address": (address if has_port else fields["upstream"] or "").strip("[]"),
        "server.port": int(port) if has_port else None,
        "http.response.status_code": fields["status_code"],
        "asgi_recorder.record.id": stored.id,
    }


def _content(stored: Stored) -> dict[str, str]:
    record = stored.to_record()
    request = _json.loads_object(stored.request)
    ending = {"finish_reason": record.finish_reason or record.state}
    content = {
        "gen_ai.input.messages": _messages(_conversation.asked(record), {}),
        "gen_ai.output.messages": _messages(_conversation.answered(record), ending),
        "gen_ai.tool.definitions": request.get("tools"),
    }
    return {name: _json.dumps(value).decode() for name, value in content.items() if value}


def _messages(parts: list[_conversation.Part], more: dict[str, str]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    speaker = None
    for part in parts:
        if part.role in _NOT_MESSAGES:
            continue
        if part.role != speaker:
            speaker = part.role
            messages.append({"role": part.role.partition(" ")[0], "parts": [], **more})
        messages[-1]["parts"].append(_part(part))
    return messages


def _part(part: _conversation.Part) -> dict[str, Any]:
    if result := re.fullmatch(r"result(?: \((.*)\))?", part.detail):
        return {"type": "tool_call_response", "id": result[1], "response": part.text}
    if call := re.fullmatch(r"calls (.*?)(?: \((.*)\))?", part.detail):
        return {"type": "tool_call", "id": call[2], "name": call[1], "arguments": part.text}
    return {"type": "reasoning" if part.detail == "reasoning" else "text", "content": part.text}


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _word(value: Any) -> str | None:
    return label(value) if isinstance(value, str) else None


def _words(value: Any) -> list[str]:
    return [
        label(item) for item in (value[:_MAX_LIST] if isinstance(value, list) else [value]) if isinstance(item, str)
    ]
