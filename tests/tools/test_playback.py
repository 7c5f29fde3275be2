"""MCP from a file, with no server."""

import json
import os
import subprocess
import sys

import httpx2
import pytest

from asgi_recorder import PlaybackMiss, Recorder, playback
from tests.runs.support import only_run
from tests.support import asgi
from tests.support.parts import ROOT, program
from tests.support.servers import free_port, serve
from tests.support.tools import HEADERS, PATH, PROTOCOLS, agent, call, connected, tool_app, tool_server
from tests.tools.test_records import USED, use_everything

SECRET = "0123456789abcdef-secret"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "calls.json"


@pytest.fixture
def gone():
    """The address of a server that does not run."""
    return f"http://127.0.0.1:{free_port()}{PATH}"


async def test_a_session_is_played_with_other_ids_and_no_server(shop, gone, protocol, file, caplog):
    sessions = set()

    async def note(request):
        sessions.add(request.headers.get("mcp-session-id", SECRET))

    http = httpx2.AsyncClient(headers={"authorization": f"Bearer {SECRET}"}, event_hooks={"request": [note]})
    with playback(file, "record"):
        async with connected(shop, protocol, http) as client:
            await use_everything(client)
    assert len(sessions) == (2 if protocol == "2025" else 1) and not any(one in file.read_text() for one in sessions)
    with playback(file) as records:
        async with connected(gone, protocol) as client:
            for _ in range(3):
                await client.list_tools()
            await use_everything(client)
    assert [(one.tool, one.state) for one in records] == USED
    assert all(json.loads(one.request)["id"] == json.loads(one.response or one.error)["id"] for one in records[:4])
    assert not [one for one in caplog.records if one.levelname in ("WARNING", "ERROR")]


async def test_the_same_run_at_another_port_leaves_the_file_as_it_is(protocol, file):
    written = set()
    for mode in ("record", "record", "update"):
        with serve(tool_app()) as url, playback(file, mode):
            async with connected(url + PATH, protocol) as client:
                await use_everything(client)
        written.add(file.read_text())
    assert len(written) == 1


async def test_other_arguments_are_a_miss_and_update_sends_only_those(protocol, file):
    async def ask(mode, *items):
        with playback(file, mode):
            async with connected(url + PATH, protocol) as client:
                return [(await client.call_tool("get_price", {"item": item})).content[0].text for item in items]

    with serve(tool_app(tool_server("old"))) as url:
        await ask("record", "tea")
    with pytest.raises(PlaybackMiss, match="/params/arguments/item"):
        await ask("play", "coffee")
    with serve(tool_app(tool_server("new"))) as url:
        assert await ask("update", "tea", "coffee") == ["tea costs 3 in old", "coffee costs 6 in new"]
    assert await ask("play", "coffee", "tea") == ["coffee costs 6 in new", "tea costs 3 in old"]


async def test_two_servers_keep_their_own_replies_in_any_order(file):
    async def ask(*urls):
        found = []
        for url in urls:
            async with connected(url + PATH, "2025") as client:
                found.append(
                    (client.server_info.name, (await client.call_tool("get_price", {"item": ""})).content[0].text)
                )
        return found

    with serve(tool_app(tool_server("a"))) as a, serve(tool_app(tool_server("b"))) as b, playback(file, "record"):
        recorded = await ask(a, b)
    with playback(file):
        assert await ask(b, a) == recorded[::-1] == [("b", " costs 0 in b"), ("a", " costs 0 in a")]


@pytest.mark.parametrize("format", ["playback", "jsonl"])
async def test_an_exported_run_is_played_though_it_has_no_set_up(llm, shop, gone, protocol, file, format):
    async def work(url, protocol):
        async with connected(url, protocol) as client:
            tools = [{"type": "function", "function": one.model_dump()} for one in (await client.list_tools()).tools]
            wanted = ("shop__get_price", {"item": "tea"}), ("shop__refund", {"order": 7})
            return await agent(llm, client, *wanted, tools=tools)

    recorder, app = asgi.recorded()
    with recorder.capture():
        said = await work(shop, protocol)
    file.write_bytes((await asgi.get(app, f"/export?run={(await only_run(app))['id']}&format={format}")).body)
    for played_in in PROTOCOLS:
        with playback(file) as records:
            assert await work(gone, played_in) == said
        assert len(records) == 4


def test_secrets_in_a_call_and_in_a_model_request_stay_out_of_the_file(file):
    server = {"type": "mcp", "server_url": "https://tools.example/mcp", "authorization": f"a{SECRET}"}
    bodies = {
        PATH: call("t", api_key=f"b{SECRET}"),
        "/v1/responses": {"model": "m", "tools": [server | {"headers": {"Mcp-Session-Id": f"c{SECRET}"}}]},
        "/v1/messages": {"model": "m", "mcp_servers": [{"authorization_token": f"d{SECRET}"}]},
    }
    reply = json.dumps({"jsonrpc": "2.0", "id": 1, "error": {"code": -1, "message": f"No session e{SECRET}"}}).encode()
    headers = HEADERS | {"mcp-session-id": f"e{SECRET}", "mcp-param-api-key": f"b{SECRET}"}
    with serve(asgi.host(reply, content_type="application/json"), lifespan="off") as url:
        for mode in ("record", "play"):
            with playback(file, mode) as records:
                for path, body in bodies.items():
                    httpx2.post(url + path, json=body, headers=headers)
            assert len(records) == 3 and SECRET not in file.read_text() + repr(list(records))


def test_other_requests_with_its_headers_pass_and_are_not_kept(file):
    with serve(asgi.host(b"live", content_type="text/plain"), lifespan="off") as url:
        for mode in ("record", "play"):
            with Recorder().playback(file, mode):
                assert httpx2.post(f"{url}/ask", json={"model": "m"}, headers=HEADERS).text == "live"
                assert httpx2.get(f"{url}/events", headers=HEADERS).text == "live"
    assert json.loads(file.read_text())["calls"] == []


PYTHON = """
import asyncio, sys
from tests.support.tools import connected

async def main():
    for protocol in ("2025", "2026"):
        async with connected(sys.argv[1], protocol) as client:
            print((await client.call_tool("get_price", {"item": protocol})).content[0].text)
            await client.call_tool("refund", {"order": 7})

asyncio.run(main())
"""
NODE = """
const headers = { accept: "application/json, text/event-stream", "content-type": "application/json" };
async function send(method, params, id = Date.now()) {
  const body = JSON.stringify({ method, params, jsonrpc: "2.0", id });
  const reply = await fetch(process.argv[1], { method: "POST", headers, body });
  headers["mcp-session-id"] ??= reply.headers.get("mcp-session-id");
  const message = JSON.parse((await reply.text()).match(/^data: (.+)/m)[1]);
  if (message.id !== id) process.exit(1);
  return message.result;
}
const clientInfo = { name: "n", version: "1" };
(async () => {
  await send("initialize", { protocolVersion: "2025-06-18", capabilities: {}, clientInfo });
  console.log((await send("tools/call", { name: "get_price", arguments: { item: "node" } })).content[0].text);
})();
"""


def test_run_records_and_plays_python_and_node(shop, gone, file):
    node = program("node")

    def run(mode, url):
        script = f'"{sys.executable}" -c "$PYTHON" {url} && {node} -e "$NODE" {url}'
        options = "--database", "none", "--playback", file, "--mode", mode
        command = sys.executable, "-m", "asgi_recorder", "run", *options, "--", "sh", "-c", script
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        done = subprocess.run(
            command, cwd=ROOT, env=env | {"PYTHON": PYTHON, "NODE": NODE}, capture_output=True, text=True
        )
        assert done.returncode == 0 and "5 tool calls (2 failed)" in done.stderr, done.stderr
        return done.stdout.splitlines()

    assert run("record", shop) == run("play", gone) == [f"{one} costs 4 in shop" for one in ("2025", "2026", "node")]
