"""`run --playback` answers any program from a file, and records that file."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.run.network import KEY, RUN, chat, curl
from tests.run.provider import LOCAL
from tests.run.test_clients import GATEWAY, OPENAI, PYTHON, later_node
from tests.support.parts import program


@pytest.fixture
def file(tmp_path):
    return tmp_path / "recording.json"


def record_and_play(shell, offline, file, *command, flags=()):
    """Returns the output, which is the same both times."""
    out, _ = shell.run("--playback", file, "--mode", "record", *flags, "--", *command)
    shutil.copytree(shell.folder, offline.folder, dirs_exist_ok=True)
    calls = len(json.loads(recorded := file.read_text())["calls"])
    assert calls == sum(one["method"] != "GET" for one in shell.network.take_seen()) and KEY not in recorded
    played, said = offline.run("--playback", file, "--", *command)
    assert played == out and f"played {calls} call" in said and file.read_text() == recorded
    return out


def asked(seen):
    return [json.loads(one["body"])["messages"][0]["content"] for one in seen if one["method"] == "POST"]


def test_curl_gets_each_event_by_itself_and_a_broken_connection_where_there_was_one(shell, offline, file):
    commands = [
        curl("tls"),
        curl("gateway", GATEWAY),
        curl("chunked", LOCAL, "-H", "Transfer-Encoding: chunked", "-H", "Expect: 100-continue"),
        curl("tunnelled", LOCAL, "--proxytunnel"),
        curl("old", LOCAL, "--http1.0", stream=True),
        curl("events", OPENAI, "--raw", stream=True),
        curl("cut", user="cut") + "; echo ended with $?",
    ]
    flags = "--intercept", "gateway.corp.example"
    out = record_and_play(shell, offline, file, "sh", "-c", "; ".join(commands), flags=flags)
    assert out.count("hello") == 4 and re.search(r"so far.*\n\nended with 18\n$", out)
    assert len(re.findall(r"^[0-9a-f]+\ndata: .*\n\n\n", out, re.MULTILINE)) > 3
    assert len(shell.records()) == 7 and not offline.database.exists()


def test_pythons_clients_and_a_websocket(shell, offline, file):
    script = """
import urllib.request, aiohttp, httpx, httpx2, openai, requests, urllib3

async def post(url):
    async with aiohttp.ClientSession() as session, session.post(url, data=body("aiohttp")) as reply:
        print(await reply.text())
    async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport()) as client:
        print((await client.post(url, content=body("own transport", stream=True))).text)

for url in (OPENAI + CHAT, GATEWAY + CHAT, LOCAL + CHAT):
    print(httpx2.post(url, content=body("httpx2")).text, requests.post(url, body("requests")).text)
    print(urllib3.request("POST", url, body=body("urllib3")).data)
    asyncio.run(post(url))
print(urllib.request.urlopen(url, body("urllib")).read())
with openai.OpenAI().responses.connect() as connection:
    connection.send({"type": "response.create", "model": "gpt-5", "input": "hi"})
    print(next(event.response.output_text for event in connection if event.type == "response.completed"))
"""
    out = record_and_play(shell, offline, file, "python", shell.write("script.py", PYTHON + script))
    assert out.count("hello") == 14


@pytest.mark.parametrize(("node", "env"), [(lambda: program("node"), {}), (later_node, {"NODE_USE_ENV_PROXY": "1"})])
def test_nodes_fetch_and_its_http_module(shell, offline, file, node, env):
    shell.env |= env
    offline.env |= env
    script = f"""
        import http from "http";
        import https from "https";
        import {{ text }} from "stream/consumers";
        for (const server of {json.dumps([OPENAI, LOCAL, GATEWAY])}) {{
            const [url, body] = [server + "/v1/chat/completions", {json.dumps(chat("hi"))}];
            console.log(await (await fetch(new Request(url, {{ method: "POST", body }}))).text());
            const {{ request }} = url.startsWith("https") ? https : http;
            console.log(await text(await new Promise((done) => request(url, {{ method: "POST" }}, done).end(body))));
        }}
        const cut = await fetch("{LOCAL}/v1/chat/completions", {{ method: "POST", body: '{chat("", user="cut")}' }});
        await cut.text().catch((error) => console.log(error.message));
    """
    out = record_and_play(shell, offline, file, node(), shell.write("script.mjs", script))
    assert out.count("hello") == 6 and out.endswith("terminated\n")


def test_calls_that_node_makes_past_fetch_are_stopped(shell, file):
    script = f"""
        new Request("{LOCAL}");
        const request = {{ origin: "{LOCAL}", path: "/v1/chat/completions", method: "POST", body: '{chat("hi")}' }};
        globalThis[Symbol.for("undici.globalDispatcher.1")].request(request).catch(() => console.log("failed"));
        new WebSocket("wss://api.openai.com/v1/responses").onerror = () => console.log("failed");
    """
    out, said = shell.run("--playback", file, later_node(), "-e", script, code=1)
    assert (out, shell.network.take_seen()) == ("failed\n" * 2, [])
    assert "127.0.0.1:11434 was stopped" in said and "api.openai.com was stopped" in said


def test_a_miss_is_not_sent_and_fails_the_command_while_other_traffic_passes(shell, file):
    shell.run("--playback", file, "--mode", "record", "sh", "-c", f"{curl('Oslo')} && {curl('order 17')}")
    shell.network.take_seen()
    others = f"curl -sS {OPENAI}/file https://files.corp.example/file {LOCAL}/file"
    script = f"{others}; {curl('order 18')}; echo; {curl('Bergen', OPENAI, '-i', '--suppress-connect-headers')}"
    flags = "--playback", file, "--ignore", r"order \d+", "--database", shell.database
    out, said = shell.run(*flags, "sh", "-c", script, code=1)

    passed, head, miss = re.split("\n+(?=HTTP|{)", out)
    assert passed.startswith("a file" * 3) and "hello" in passed
    assert head.startswith("HTTP/1.1 400") and "x-should-retry: false" in head
    assert (
        "+ Bergen" in json.loads(miss)["message"]
        and json.loads(miss)["error"]["message"] == json.loads(miss)["message"]
    )
    assert [one["target"] for one in shell.network.take_seen()] == ["/file"] * 3
    assert re.search(r"\n +- Oslo\n(.*\n)? +\+ Bergen\n", said) and KEY not in said
    assert f"asgi-recorder run --playback {file} --mode update --ignore 'order \\d+' -- sh -c " in said
    assert [record.status_code for record in shell.records()] == [200, 200, 200, 400]


def test_update_sends_only_what_is_new_and_writes_only_after_a_good_end(shell, file):
    def update(*texts, then="true", code=0):
        script = " && ".join([*map(curl, texts), then])
        return shell.run("--playback", file, "--mode", "update", "sh", "-c", script, code=code)[1]

    update("one", "two")
    recorded = file.read_text()
    assert "was not written" in update("three", then="exit 3", code=3)
    waiting = f"trap 'exit 0' TERM; {curl('four')} >/dev/null; echo ready; while sleep 0.05; do :; done"
    with shell.started(*RUN, "--playback", file, "--mode", "update", "sh", "-c", waiting) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM)
        assert "was not written" in process.communicate(timeout=60)[1]
    assert file.read_text() == recorded

    update("two", "five")
    assert asked(shell.network.take_seen()) == ["one", "two", "three", "four", "five"]
    assert re.findall(r'"(one|two|three|four|five)"', file.read_text()) == ["two", "five"]


def test_update_gives_the_server_the_history_that_was_played_on_a_websocket(shell, file):
    script = """
import json, sys
from websockets.sync.client import connect

with connect("wss://api.openai.com/v1/responses") as socket:
    request = {"type": "response.create", "model": "gpt-5"}
    for text in sys.argv[1:]:
        socket.send(json.dumps(request | {"input": text}))
        while (event := json.loads(socket.recv()))["type"] not in ("response.completed", "error"):
            pass
        print(event.get("status") or event["response"]["output"][0]["content"][0]["text"])
        request["previous_response_id"] = event.get("response", {}).get("id")
"""
    command = "python", shell.write("script.py", script), "one"
    shell.run("--playback", file, "--mode", "record", *command)
    shell.network.take_seen()
    assert shell.run("--playback", file, *command, "two", code=1)[0] == "hello\n400\n"
    assert shell.run("--playback", file, "--mode", "update", *command, "two")[0] == "hello\nhello\n"
    (sent,) = (json.loads(one["body"]) for one in shell.network.take_seen() if one["method"] == "MESSAGE")
    assert [item["role"] for item in sent["input"]] == ["user", "assistant", "user"]
    assert not sent["previous_response_id"]
    assert shell.run("--playback", file, *command, "two")[0] == "hello\nhello\n" and not shell.network.take_seen()


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (("--mode", "update"), {}, "--mode needs --playback FILE"),
        (("--playback", "bad.json"), {}, "line 3: it has a merge conflict"),
        (("--playback", "new.json", "--ignore", "("), {}, "--ignore has '('"),
        (("--playback", "new.json"), {"ALL_PROXY": "socks5://127.0.0.1:1"}, "--playback needs the proxy"),
    ],
)
def test_a_mistake_is_told_before_the_program_starts(offline, flags, env, words):
    offline.env |= env
    offline.write("bad.json", '{\n"playback_format": 1,\n<<<<<<< HEAD\n')
    assert words in offline.run(*flags, "touch", "ran", code=2)[1] and not Path(offline.folder, "ran").exists()
