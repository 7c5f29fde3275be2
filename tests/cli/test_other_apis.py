"""Real exchanges with Gemini, Vertex, Ollama and Bedrock, in every command, export, metric and span."""

import asyncio
import base64
import json
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asgi_recorder import RecorderMiddleware
from tests.cli.support import write_records
from tests.outputs.test_prometheus import scrape, total
from tests.support.asgi import call, host, recorded, shut_down
from tests.support.parts import shared
from tests.support.runs import provider

PROVIDERS = {"bedrock": "aws.bedrock", "gemini": "gcp.gemini", "ollama": "ollama"}


def provider_of(name, case):
    if "/publishers/" in case["path"]:
        return "gcp.vertex_ai"
    return next(found for word, found in PROVIDERS.items() if word in name)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    cases = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(shared("other-apis").glob("*.json"))}
    exporter, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))

    async def play():
        for case in cases.values():
            body = base64.b64decode(case["response_base64"]) if "response_base64" in case else case["response"].encode()
            reply = case["status"], case["content_type"], body
            await call(app, "POST", f"{case['path']}?{case['query']}", case["request"].encode(), reply=reply)
        return await recorder.records()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_TRACER_PROVIDER", tracing)
        recorder, app = recorded(provider, include=["*"], cost=True, metrics=True, otel=True, otel_content=True)
        records = asyncio.run(play())
        asyncio.run(shut_down(RecorderMiddleware(host(), recorder=recorder)))
    spans = {span.attributes["asgi_recorder.record.id"]: span.attributes for span in exporter.get_finished_spans()}
    return SimpleNamespace(
        app=app,
        records=records,
        file=write_records(tmp_path_factory.mktemp("other-apis") / "records", *records),
        each=[(name, cases[name], record, spans[record.id]) for name, record in zip(cases, records, strict=True)],
    )


def words(text):
    return " ".join(text.split())


def test_show_and_markdown_have_all_that_was_said(cli, played):
    sections = cli("export", "--format", "markdown", "--file", played.file).out.split("## Exchange `")[1:]
    for (name, case, record, _), section in zip(played.each, sections, strict=True):
        for shown in (section, cli("show", record.id, "--text", "--file", played.file).out):
            expected = [
                case["text"][-30:].replace("RedRed", "Red"),  # one case has two parts, which are shown apart
                case["reasoning"][:60],
                *(f"calls {one['name']}" for one in case["tool_calls"]),
            ]
            assert all(words(text) in words(shown) for text in expected), name


async def test_stats_metrics_and_spans_agree_with_the_records(cli, played):
    stats = (await asyncio.to_thread(cli, "stats", "--file", played.file)).lines[0]["total"]
    metrics = await scrape(played.app)
    for name in ("input", "output"):
        expected = sum(record.tokens[name] or 0 for record in played.records if record.tokens)
        in_spans = sum(span.get(f"gen_ai.usage.{name}_tokens", 0) for *_, span in played.each)
        assert (
            stats[f"{name}_tokens"] == total(metrics, "asgi_recorder_tokens_total", type=name) == in_spans == expected
        )
    assert stats["cached_tokens"] == total(metrics, "asgi_recorder_cached_tokens_total") == 1081 + 18_131
    assert stats["cost"] == pytest.approx(total(metrics, "asgi_recorder_cost_dollars_total")) and stats["cost"] > 0
    assert stats["unpriced"] == total(metrics, "asgi_recorder_unpriced_total") > 0


async def test_the_provider_is_the_one_that_served_and_not_the_maker_of_the_api(played):
    expected = [provider_of(name, case) for name, case, *_ in played.each]
    assert [span["gen_ai.provider.name"] for *_, span in played.each] == expected
    metrics = await scrape(played.app)
    for name in set(expected):
        found = total(metrics, "gen_ai_server_request_duration_seconds_count", gen_ai_provider_name=name)
        assert found == expected.count(name)


def test_spans_use_the_conventions_words(played):
    operations = {case["path"]: span["gen_ai.operation.name"] for _, case, _, span in played.each}
    assert (operations["/api/chat"], operations["/api/generate"]) == ("chat", "text_completion")
    assert set(operations.values()) == {"chat", "text_completion", "generate_content", "embeddings"}
    for name, case, _, span in played.each:
        asked, replies = (json.loads(span.get(f"gen_ai.{side}.messages", "[]")) for side in ("input", "output"))
        assert asked and {message["role"] for message in asked} <= {"system", "user", "assistant", "tool"}, name
        assert {reply["finish_reason"] for reply in replies} <= {"stop", "length", "tool_call", "content_filter"}, name
        if case["tool_calls"]:
            calls = [
                {"name": one["name"], "arguments": one["arguments"]} for one in replies[0]["parts"] if "name" in one
            ]
            assert calls == case["tool_calls"], name
            defined = {tool["name"] for tool in json.loads(span["gen_ai.tool.definitions"])}
            assert {one["name"] for one in calls} <= defined, name


@pytest.mark.parametrize("format", ["jsonl", "har"])
def test_exports_read_back_the_same(cli, played, tmp_path, format):
    assert cli("export", "--file", played.file, "--format", format, "-o", tmp_path / "copy").code == 0
    assert cli("list", "--file", tmp_path / "copy").lines == [record.to_dict() for record in played.records]
