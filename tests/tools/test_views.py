"""What commands, files and spans make of a call to a tool server."""

import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asgi_recorder import Recorder
from tests.cli.conftest import cli  # noqa: F401
from tests.support import asgi
from tests.support.servers import eventually
from tests.support.tools import agent, call, connected
from tests.tools.test_records import RESULT, answering, post


@pytest.fixture
async def saved(llm, shop, tmp_path):
    """A file with one run, and its records."""
    with Recorder().capture() as records:
        async with connected(shop) as client:
            await agent(
                llm, client, ("shop__get_price", {"item": "tea"}), ("shop__refund", {"order": 7}), failure="No."
            )
    (file := tmp_path / "saved.jsonl").write_text("".join(json.dumps(one.to_dict()) + "\n" for one in records))
    return str(file), {one.tool: one.id for one in records}


def test_commands_show_its_name_arguments_and_result(cli, saved, shop):  # noqa: F811
    file, ids = saved
    for command, wanted in {
        ("show", ids["get_price"]): ("get_price", '"item"', "tea costs 3"),
        ("show", ids["get_price"], "--run"): ("Tool refund (failed)", "Calls to tool servers", "order 7 is unknown"),
        ("show", ids["refund"], "--run", "--summary"): ("refund, 1 time", "order 7 is unknown"),
        ("list",): ("(tool)", "get_price {"),
        ("stats",): ("(tool calls)",),
    }.items():
        shown = cli(*command, "--file", file, "--text").out
        assert all(text in shown for text in wanted), shown
    assert "unknown" not in cli("show", ids["get_price"], "--file", file, "--text").out
    assert "not sent again" in cli("replay", file, "--api", "mcp", "--to", shop).err


def test_a_har_file_has_its_calls_and_no_housekeeping(cli, tmp_path):  # noqa: F811
    def entry(body):
        request = {"method": "POST", "url": "https://tools.example/any", "postData": {"text": json.dumps(body)}}
        content = {"mimeType": "text/event-stream", "text": asgi.frame(RESULT).decode()}
        return {
            "startedDateTime": "2026-12-30T10:00:00Z",
            "request": request,
            "response": {"status": 200, "content": content},
        }

    entries = [entry({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}), entry(call("t"))]
    (file := tmp_path / "calls.har").write_text(json.dumps({"log": {"entries": entries}}))
    (record,) = map(json.loads, cli("export", "--file", str(file)).out.splitlines())
    assert (record["tool"], json.loads(record["response"])) == ("t", RESULT)


async def test_its_span_is_a_tools(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    await post(asgi.recorded(answering(), otel=True, otel_content=True)[1], call("look", at="sky"))
    (span,) = await eventually(exporter.get_finished_spans)
    assert span.name == "execute_tool look"
    assert {name: value for name, value in span.attributes.items() if name.startswith("gen_ai")} == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "look",
        "gen_ai.tool.call.arguments": '{"at":"sky"}',
        "gen_ai.tool.call.result": "done",
    }
