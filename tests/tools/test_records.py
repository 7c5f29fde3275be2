"""What is recorded of MCP, and what is not."""

import asyncio
import json
import sys
import tracemalloc

import aiohttp
import httpx
import httpx2
import pytest
import requests
from mcp.shared.exceptions import MCPError
from starlette.applications import Starlette
from starlette.routing import Mount

from asgi_recorder import DEFAULT_INCLUDE, Recorder, RecorderMiddleware, annotate
from asgi_recorder.transport import AsyncRecordingTransport
from tests.support import asgi
from tests.support.servers import eventually, serve, spawn
from tests.support.tools import HEADERS, PATH, call, connected, tool_app, tool_server

RESULT = {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "done"}]}}
USED = [
    ("get_price", "completed"),
    ("refund", "failed"),
    ("restock", "completed"),
    ("shop://hours/monday", "completed"),
    ("shop://nothing", "failed"),
    ("greet", "completed"),
]


async def use_everything(client):
    steps = []

    async def on_progress(*step):
        steps.append(step[0])

    assert len((await client.list_tools()).tools) == 3
    assert (await client.call_tool("get_price", {"item": "tea"})).content[0].text == "tea costs 3 in shop"
    assert (await client.call_tool("refund", {"order": 7})).is_error
    assert (await client.call_tool("restock", {}, progress_callback=on_progress)).content[0].text == "restocked"
    assert (await client.read_resource("shop://hours/monday")).contents[0].text == "9 to 5"
    with pytest.raises(MCPError):
        await client.read_resource("shop://nothing")
    assert (await client.get_prompt("greet", {"who": "Ada"})).messages[0].content.text == "Greet Ada"
    assert steps == [1, 2]


def check(records, direction):
    assert [(one.tool, one.state) for one in records] == USED
    for one in records:
        assert (one.api, one.model, one.url, one.direction) == ("mcp", "", PATH, direction)
        assert (one.tokens, one.cost, one.cost_missing, one.ttft_ms) == (None,) * 4
    assert json.loads(records[0].request)["params"]["arguments"] == {"item": "tea"}
    assert "order 7 is unknown" in json.loads(records[1].error)["error"]["message"]
    assert json.loads(records[2].response)["result"]["content"][0]["text"] == "restocked"
    assert json.loads(records[4].error)["error"]["code"] < 0


def answering(reply=RESULT):
    return asgi.host(json.dumps(reply).encode(), content_type="application/json")


async def post(app, body, headers=HEADERS):
    return await asgi.call(app, "POST", PATH, json.dumps(body).encode() if isinstance(body, dict) else body, headers)


async def test_the_hooks_record_the_calls_and_no_housekeeping(shop, protocol):
    recorder = Recorder()
    with recorder.capture() as records:
        async with connected(shop, protocol) as client:
            await use_everything(client)
    check(records, "outbound")


async def test_a_transport_does(shop, protocol):
    recorder = Recorder()
    async with connected(shop, protocol, httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder))) as client:
        await use_everything(client)
    check(await recorder.records(), "outbound")


async def test_the_middleware_does_and_open_streams_are_not_in_flight(protocol):
    recorder = Recorder()
    with serve(RecorderMiddleware(tool_app(), recorder=recorder)) as url:
        async with connected(url + PATH, protocol) as client:
            await use_everything(client)
            if protocol == "2026":
                async with client.listen(tools_list_changed=True):
                    assert len(await recorder.records()) == len(USED)
            assert len(await recorder.records()) == len(USED)
    check(await recorder.records(), "inbound")


async def test_the_proxy_does(shop, tmp_path):
    file, upstream = tmp_path / "saved.jsonl", shop.removesuffix(PATH)
    command = sys.executable, "-m", "asgi_recorder", "proxy", upstream, "--port", "{port}"
    with spawn(*command, env={"ASGI_RECORDER_SAVE_TO": str(file)}) as proxy:
        for protocol in ("2025", "2026"):
            async with connected(proxy.url + PATH, protocol) as client:
                await use_everything(client)
    assert [(one["tool"], one["state"]) for one in map(json.loads, file.read_text().splitlines())] == 2 * USED


async def test_every_library_does_also_with_a_body_in_pieces():
    body = json.dumps(call("get_price", item="tea")).encode()
    pieces = [body[at : at + 7] for at in range(0, len(body), 7)]

    async def in_pieces():
        for piece in pieces:
            yield piece

    with serve(answering(), lifespan="off") as url, Recorder().capture() as records:
        for whole in (True, False):
            httpx.post(url, content=body if whole else iter(pieces), headers=HEADERS)
            requests.post(url, data=body if whole else iter(pieces), headers=HEADERS)
            async with aiohttp.request("POST", url, data=body if whole else in_pieces(), headers=HEADERS) as reply:
                await reply.read()
    assert [(one.tool, one.request.encode(), one.state) for one in records] == [("get_price", body, "completed")] * 6


@pytest.mark.parametrize(
    "body",
    [
        b'{"method":"tools/call","params":{"name":"t"},"jsonrpc":"2.0","id":2}',
        b'{\n "id": "a\\"b",\n "jsonrpc": "2.0",\n "method": "tools\\/call",\n "params": {"name": "t"}\n}',
        b'{"jsonrpc":"2.0","params":{"name":"t","arguments":{"method":"ping"}},"method":"tools/call","id":1}',
    ],
)
async def test_a_call_is_known_however_it_is_written_and_cut(body):
    recorder, app = asgi.recorded(answering())
    await post(app, body)
    await post(app, [body[at : at + 1] for at in range(len(body))], {"mcp-session-id": "s"})
    assert [(one.tool, one.request.encode()) for one in await recorder.records()] == [("t", body)] * 2


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"tools/call",
        b'[{"method":"tools/call"}]',
        b'{"jsonrpc":"2.0","id":1,"method":"eth_call"}',
        b'{"jsonrpc":"2.0","id":1,"result":{"method":"tools/call"}}',
        b'{"params":{"a":1,"method":"tools/call"}}',
        b'{"id":1,"text":"hi","method":"tools/call"}',
        b'{"method":"\xff"}',
    ],
)
async def test_other_bodies_pass_unrecorded(body, caplog):
    recorder, app = asgi.recorded(answering())
    assert (await post(app, body)).json() == RESULT
    assert await recorder.records() == [] and [one for one in caplog.messages if "dashboard" not in one] == []


@pytest.mark.parametrize("start", [b'{"text":"', b'{"params":"', b'{"id":"', b" "])
async def test_the_body_of_another_route_is_not_held(start):
    chunks, held = [start, *[b" " * 2**15] * 200], []

    async def receive():
        return {"type": "http.request", "body": bytes(bytearray(chunks.pop(0))), "more_body": bool(chunks)}

    async def upload(scope, receive, send):
        while (await receive())["more_body"]:
            held.append(tracemalloc.get_traced_memory()[0])

    app = RecorderMiddleware(upload)
    tracemalloc.start()
    try:
        await app(asgi.make_scope("POST", "/upload", HEADERS), receive, None)
    finally:
        tracemalloc.stop()
    assert len(held) == 200 and max(held) < 2**18


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"exclude": ["/any/*"]}, 0),
        ({"exclude": lambda scope: scope["path"] == PATH}, 0),
        ({"include": ["*/chat/completions"]}, 0),
        ({"include": [*DEFAULT_INCLUDE, "/other"]}, 1),
        ({"include": [PATH]}, 1),
    ],
)
async def test_include_and_exclude_hold(options, count):
    recorder, app = asgi.recorded(asgi.host(asgi.frame(RESULT), content_type="text/event-stream"), **options)
    await post(app, call("t"))
    assert [(one.tool, json.loads(one.response)) for one in await recorder.records()] == [("t", RESULT)] * count
    with serve(answering(), lifespan="off") as url, recorder.capture() as records:
        httpx2.post(url + PATH, json=call("t"), headers=HEADERS)
    assert len(records) == count


async def test_another_json_rpc_stream_that_is_included_stays_whole():
    events = [{"jsonrpc": "2.0", "id": 1, "result": {"text": text}} for text in ("one", "two")]
    recorder, app = asgi.recorded(asgi.host(*map(asgi.frame, events), content_type="text/event-stream"), include="*")
    await post(app, {"jsonrpc": "2.0", "id": 1, "method": "message/stream"})
    (record,) = await recorder.records()
    assert record.api == "other" and "one" in record.response and "two" in record.response


async def test_a_redirect_is_no_second_call():
    inner = tool_server().streamable_http_app(streamable_http_path="/")
    app = Starlette(routes=[Mount("/mcp", inner)], lifespan=inner.router.lifespan_context)
    with serve(app) as url, Recorder().capture() as records:
        async with connected(f"{url}/mcp") as client:
            await client.call_tool("get_price", {"item": "tea"})
    assert [(one.url, one.state) for one in records] == [("/mcp/", "completed")]


async def test_a_call_is_seen_in_flight_and_a_tool_can_annotate_it(protocol):
    recorder, server, go_on = Recorder(), tool_server(), []

    @server.tool()
    async def wait() -> str:
        annotate(user="u1")
        await eventually(lambda: go_on)
        return "done"

    with serve(RecorderMiddleware(tool_app(server), recorder=recorder)) as url:
        async with connected(url + PATH, protocol) as client:
            task = asyncio.create_task(client.call_tool("wait"))
            (running,) = await eventually(recorder.records)
            go_on.append(await asyncio.sleep(0))
            await task
    assert (running.tool, running.state) == ("wait", "in_flight")
    assert [(one.id, one.annotations) for one in await recorder.records()] == [(running.id, {"user": "u1"})]


async def test_a_long_result_is_shortened_and_a_stream_without_one_has_failed():
    long = RESULT | {"result": {"content": [{"type": "text", "text": "word " * 50_000}], "isError": True}}
    for event, kind in ((long, "tool_error"), ({"jsonrpc": "2.0", "method": "notifications/x"}, "incomplete_stream")):
        app = asgi.host(asgi.frame(event), content_type="text/event-stream")
        recorder, app = asgi.recorded(app, max_body_bytes=10_000)
        await post(app, call("t"))
        (record,) = await recorder.records()
        assert json.loads(record.error)["error"]["type"] == kind
        assert record.truncated == (event is long) == (5000 < len(record.response) <= 10_000)


async def test_it_is_no_model_in_totals_conversations_or_metrics():
    recorder, app = asgi.recorded(answering(), metrics=True, prices={"*": {"input": 1, "output": 1}})
    await post(app, call("t"))
    stats = (await asgi.get(app, "/stats?by=model")).json()
    assert stats["models"] == [] and [group["key"] for group in stats["groups"]] == [{"model": None}]
    for totals in (stats["tools"], stats["total"]):
        assert [totals[key] for key in ("count", "unpriced", "uncounted", "input_tokens")] == [1, 0, 0, None]
    assert (await asgi.get(app, "/conversations")).json() == (await asgi.get(app, "/runs")).json() == []
    (record,) = await recorder.records(api="mcp")
    assert (await asgi.get(app, f"/{record.id}/context")).json()["parts"] == []
    counted = [line for line in (await asgi.get(app, "/metrics")).body.decode().splitlines() if 'model="' in line]
    assert counted and all(line.startswith("asgi_recorder_requests_") and 'model=""' in line for line in counted)


async def test_its_turns_are_the_call_and_its_result():
    blocks = [{"type": "text", "text": "see"}, {"type": "image", "data": "QUJD" * 500, "mimeType": "image/png"}]
    recorder, app = asgi.recorded(answering(RESULT | {"result": {"content": blocks, "structuredContent": {"n": 1}}}))
    await post(app, call("look", at="sky"))
    (record,) = await recorder.records()
    ((asked,), (result,)) = (turn["parts"] for turn in (await asgi.get(app, f"/{record.id}/turns")).json())
    assert (asked["type"], asked["name"], asked["arguments"]) == ("tool_call", "look", '{"at":"sky"}')
    assert (result["name"], [part["type"] for part in result["parts"]]) == ("look", ["text", "media", "data"])
    assert "QUJD" * 100 not in record.response


async def test_no_credential_is_stored():
    secrets = {name: f"{name}-0123456789abcdef" for name in ("bearer", "session", "param", "argument", "query")}
    headers = {"authorization": f"Bearer {secrets['bearer']}", "mcp-session-id": secrets["session"]}
    headers |= HEADERS | {"mcp-param-api-token": secrets["param"], "mcp-param-region": "north-of-the-river"}
    echo = [{"type": "text", "text": " ".join(secrets[name] for name in ("bearer", "session", "param", "argument"))}]
    recorder, app = asgi.recorded(answering(RESULT | {"result": {"content": echo, "isError": True}}))
    await post(app, call("t", password=secrets["argument"], region="north-of-the-river"), headers)
    await post(app, call("") | {"method": "resources/read", "params": {"uri": f"db://a?key={secrets['query']}"}})
    first, second = await recorder.records()
    second.response = second.error = None  # this request did not have the secrets that the reply quotes
    stored = json.dumps([first.to_dict(), second.to_dict()])
    assert "0123456789abcdef" not in stored and "north-of-the-river" in first.request


async def test_nor_is_one_of_a_sign_in_that_is_included():
    names = "code", "code_verifier", "client_secret", "refresh_token", "assertion", "client_assertion"
    values = {name: f"{name}-0123456789abcdef" for name in names} | {"grant_type": "authorization_code"}
    recorder, app = asgi.recorded(answering({"access_token": "0123456789abcdef"}), include="*")
    await post(app, "&".join(map("=".join, values.items())).encode(), {})
    await post(app, {name: value for name, value in values.items() if name != "code"}, {})
    stored = json.dumps([one.to_dict() for one in await recorder.records()])
    assert "0123456789abcdef" not in stored and stored.count("authorization_code") == 2


async def test_without_bodies_a_resource_keeps_only_its_scheme():
    recorder, app = asgi.recorded(answering(), record_bodies=False)
    await post(app, call("get_price", item="tea"))
    await post(app, call("") | {"method": "resources/read", "params": {"uri": "customer://ada"}})
    assert [(one.tool, one.request) for one in await recorder.records()] == [("get_price", ""), ("customer:", "")]
