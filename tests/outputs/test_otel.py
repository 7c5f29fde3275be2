"""Through the real SDK and its OTLP exporter, to a receiver on loopback."""

import json

import httpx2
import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from starlette.responses import Response

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder.transport import AsyncRecordingTransport
from tests.dialects.provider import PROGRAMS, run_all
from tests.dialects.provider import provider as mock
from tests.support.asgi import CHAT, DONE, call, chat_stream, chunk, host, question, read_request, recorded, shut_down
from tests.support.servers import serve

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def spans(monkeypatch):
    """Gives a function that returns the GenAI spans that arrived, and has all others in `.all`."""

    async def receiver(scope, receive, send):
        request = ExportTraceServiceRequest.FromString(await read_request(receive))
        arrived.all += [span for item in request.resource_spans for scope in item.scope_spans for span in scope.spans]
        await Response()(scope, receive, send)

    async def arrived(recorder):
        await shut_down(RecorderMiddleware(host(), recorder=recorder))
        return [span for span in arrived.all if "gen_ai.operation.name" in attributes(span)]

    arrived.all = []
    with serve(receiver, lifespan="off") as url:
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces")))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
        yield arrived
        provider.shutdown()


def attributes(span):
    def plain(value):
        kind = value.WhichOneof("value")
        return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)

    return {item.key: plain(item.value) for item in span.attributes}


async def test_one_span_with_the_genai_attributes_under_traceparent(spans):
    recorder, app = recorded(host(*chat_stream("private", " reply")), otel=True)
    body = question("private prompt", temperature=0.5, max_tokens=7, seed="not a number")
    await call(app, body=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    (span,), (record,) = await spans(recorder), await recorder.records()
    assert (span.name, span.kind) == ("chat m", Span.SPAN_KIND_SERVER)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.start_time_unix_nano / 1e9 == pytest.approx(record.started_at, abs=1e-5)
    assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6 == pytest.approx(record.duration_ms, abs=1e-3)
    assert attributes(span) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 7,
        "gen_ai.response.id": "c1",
        "gen_ai.response.model": "served",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.response.time_to_first_chunk": record.ttft_ms / 1000,
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 2,
        "http.response.status_code": 200,
        "asgi_recorder.record.id": record.id,
    }


@pytest.mark.parametrize("recorder_is_outside", [False, True])
async def test_the_span_is_a_child_of_the_hosts_own(spans, recorder_is_outside):
    recorder = Recorder(otel=True)
    if recorder_is_outside:
        app = RecorderMiddleware(OpenTelemetryMiddleware(host()), recorder=recorder)
    else:
        app = OpenTelemetryMiddleware(RecorderMiddleware(host(), recorder=recorder))
    await call(app, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    (span,) = await spans(recorder)
    (request,) = [other for other in spans.all if other.kind == Span.SPAN_KIND_SERVER]
    assert (span.parent_span_id, span.kind) == (request.span_id, Span.SPAN_KIND_INTERNAL)


async def test_an_outbound_failure_is_a_client_span_with_the_errors_type_alone(spans):
    recorder = Recorder(otel=True, sample_rate=0)
    upstream = host(b'{"error":{"type":"rate_limit_error","message":"private"}}', status=429)
    with serve(upstream, lifespan="off") as url, trace.get_tracer("host").start_as_current_span("work") as work:
        async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder)) as client:
            await client.post(url + CHAT, content=question())
    (span,) = await spans(recorder)
    found = attributes(span)
    assert (span.kind, span.status.code) == (Span.SPAN_KIND_CLIENT, Status.STATUS_CODE_ERROR)
    assert int.from_bytes(span.parent_span_id) == work.get_span_context().span_id
    assert (found["error.type"], f"http://{found['server.address']}:{found['server.port']}") == (
        "rate_limit_error",
        url,
    )
    assert "private" not in str(span)
    assert found["gen_ai.response.finish_reasons"] == ["error"] and "gen_ai.request.stream" not in found


async def test_content_comes_only_on_request_and_after_redact(spans):
    def redact(record):
        record.request = record.request.replace("private", "***")
        return None if record.model == "dropped" else record

    tool = {"index": 0, "id": "t1", "function": {"name": "look_up", "arguments": "{}"}}
    app = host(chunk("One moment"), chunk(tool_calls=[tool], finish="tool_calls"), DONE)
    recorder, app = recorded(app, otel=True, otel_content=True, redact=redact)
    await call(app, body=question("private"))
    await call(app, body=question("private", "dropped"))
    kept, dropped = map(attributes, await spans(recorder))
    assert json.loads(kept["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "***"}]}
    ]
    parts = [
        {"type": "text", "content": "One moment"},
        {"type": "tool_call", "id": "t1", "name": "look_up", "arguments": {}},
    ]
    assert json.loads(kept["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": parts, "finish_reason": "tool_call"}
    ]
    assert kept["gen_ai.response.finish_reasons"] == ["tool_calls"]
    assert dropped["gen_ai.request.model"] == "dropped" and "private" not in str(dropped)


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_interactions_cohere_and_media_have_spans(spans):
    recorder = Recorder(otel=True, otel_content=True)
    with serve(RecorderMiddleware(mock(), recorder=recorder), lifespan="off") as url:
        run_all(url)
    found = dict(
        zip(
            PROGRAMS,
            map(attributes, sorted(await spans(recorder), key=lambda one: one.start_time_unix_nano)),
            strict=True,
        )
    )
    for name, operation, seller, reason in [
        ("interaction, streamed call", "generate_content", "gcp.gemini", "tool_call"),
        ("cohere, streamed", "chat", "cohere", "stop"),
        ("transcription", "generate_content", "openai", "stop"),
    ]:
        own, (message,) = found[name], json.loads(found[name]["gen_ai.output.messages"])
        assert (own["gen_ai.operation.name"], own["gen_ai.provider.name"]) == (operation, seller)
        assert (own["gen_ai.usage.input_tokens"], message["finish_reason"]) == (PROGRAMS[name].tokens[0], reason)
    assert all(own["gen_ai.request.model"] == PROGRAMS[name].model for name, own in found.items())
