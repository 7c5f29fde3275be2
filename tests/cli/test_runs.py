"""`runs`, `show --run` and `export --run`, and a run that is exported and opened again."""

import asyncio
import json
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest

from asgi_recorder.client import AsyncClient, Client, ClientError
from tests.cli.support import COMMAND, terminal
from tests.exports.service import agent, ask, chat, loop, said, service
from tests.support.asgi import CHAT, FEED
from tests.support.scripted import scripted_server, whole
from tests.support.servers import serve, spawn

ODD_IDS = ["a/b c", "/a/", "100%2F", "..", "../stats", "ü你😀?#", "-n"]


def hello(text):
    return [chat([said("user", text)], said("assistant", "Good morning"))]


@pytest.fixture(scope="module")
def served():
    """Runs that lost a call, crashed, went through a gateway, came from an excluded route, or have odd ids."""
    recorder, app = service(token="secret", labels=["tenant"], exclude=["/private"])

    async def play():
        await ask(recorder, app, [*hello("Gone"), *hello("Left")], ticket="partial")
        await ask(recorder, app, agent(), {"tenant": "acme"}, "the handler broke", ticket="crashed")
        script = hello("Passed on")
        await ask(recorder, app, script, path=CHAT, body=json.dumps(script[0].request).encode(), ticket="gateway")
        await ask(recorder, app, hello("Excluded"), {"run_id": "private"}, path="/private")
        for id in ODD_IDS:
            await ask(recorder, app, hello(f"In {id}"), {"run_id": id})

    asyncio.run(play())
    with serve(app, lifespan="off") as url, Client(url, "secret") as client:
        httpx2.delete(
            f"{url}{FEED}?q=Gone", headers={"authorization": "Bearer secret"}, trust_env=False
        ).raise_for_status()
        runs = {name: client.runs(correlation_id=name)[0] for name in ("partial", "crashed", "gateway")}
        yield SimpleNamespace(url=url, client=client, options=("--url", url, "--token", "secret"), **runs)


def test_a_ticket_leads_to_its_run(cli, served):
    assert cli("runs", "--correlation-id", "crashed", *served.options).lines == [served.crashed]
    head, row = cli("runs", "--correlation-id", "crashed", "--text", *served.options).out.splitlines()
    assert head.split()[:3] == ["ID", "TIME", "STATE"] and row.split()[0] == served.crashed["id"] and " failed " in row
    assert cli("runs", "--correlation-id", "none", "--text", *served.options).err.endswith("No run matches.\n")
    assert cli("runs", "--before", served.crashed["id"][-6:], *served.options).lines == [served.partial]
    assert [run["title"] for run in served.client.runs() if run["partial"]] == ["Left"]
    text = cli("runs", "--text", *served.options).out
    assert "completed, partial" in text and "not stored of 1 partial run" in text


def test_show_takes_any_id_of_a_run(cli, served):
    run = served.crashed
    ends = [id.rpartition("-")[2] for id in (run["request"]["id"], run["last_id"])]
    for id in (run["id"], run["last_id"], *ends):
        assert cli("show", id, "--run", *served.options).ids == [run["id"]]
    assert cli("show", "last", "--run", *served.options).ids == [ODD_IDS[-1]]


@pytest.mark.parametrize("id", ODD_IDS)
async def test_a_run_may_have_any_id(served, id):
    async with AsyncClient(served.url, "secret") as client:
        assert (await client.run(id))["title"] == served.client.run(id)["title"] == f"In {id}"
        assert [run["id"] for run in await client.runs(run_id=id)] == [id]


@pytest.mark.parametrize("id", ODD_IDS)
def test_the_commands_take_any_id(cli, served, id):
    assert cli("show", "--run", *served.options, "--", id).ids == [id]
    assert [line["run_id"] for line in cli("export", f"--run={id}", *served.options).lines] == [id]


def test_an_unknown_run_is_named_and_leaves_no_file(cli, served, tmp_path):
    for command in (("show", "nothing", "--run"), ("export", "--run", "nothing", "-o", tmp_path / "run.html")):
        result = cli(*command, *served.options)
        assert result.code == 1 and "No run, request or record has the id nothing." in result.err
    assert not list(tmp_path.iterdir())
    assert cli("export", "--run", "", *served.options).code == cli("show", "1", "--run", "--conversation").code == 2
    with pytest.raises(ClientError) as caught:
        served.client.run("nothing")
    assert caught.value.status_code == 404 and "No run has this id" in str(caught.value)


def test_a_terminal_gets_a_waterfall_and_then_each_turn_once(served):
    with terminal("show", served.crashed["id"], "--run", *served.options) as screen:
        assert screen.finish() == 0
    opening, rest = screen.text.split("Timeline")
    waterfall, turns = rest.split("Conversation 1")
    assert "RuntimeError: the handler broke" in opening and "tenant: acme" in opening
    assert "─" * 25 + "  Request 1 POST /ask (500 failed)" in waterfall and waterfall.count("█ ") == 8
    assert [turns.count(one) for one in ("You plan journeys", "Plan a trip", "arctic harbours", "Bon voyage")] == [
        1
    ] * 4


@pytest.mark.parametrize("extension", ["jsonl", "har"])
@pytest.mark.parametrize("name", ["partial", "crashed", "gateway"])
def test_an_exported_run_opens_as_it_was(cli, served, tmp_path, name, extension):
    id, file = getattr(served, name)["id"], tmp_path / f"run.{extension}"
    assert cli("export", "--run", id, "-o", file, *served.options).code == 0
    (opened,) = cli("show", id, "--run", "--file", file).lines
    del opened["exchanges"]
    assert opened == served.client.run(id) and opened["partial"] == (name == "partial")
    assert cli("runs", "--correlation-id", name, "--file", file).lines == [getattr(served, name)]


def test_an_excluded_request_stays_out_of_an_export(cli, served, tmp_path):
    cli("export", "--run", "private", "-o", file := tmp_path / "run.jsonl", *served.options)
    (opened,) = cli("show", "private", "--run", "--file", file).lines
    assert opened["requests"] == served.client.run("private")["requests"] == [] and "/private" not in file.read_text()
    assert "unknown" not in cli("export", "--format", "curl", "--file", file).out


def test_view_has_the_requests_of_a_file(cli, served, tmp_path):
    cli("export", "-o", tmp_path / "all.jsonl", *served.options)
    command = *COMMAND, "view", tmp_path / "all.jsonl", "--port", "{port}", "--token", "secret"
    with spawn(*command) as viewer, Client(viewer.url, "secret") as client:
        assert client.run(served.crashed["id"]) == served.client.run(served.crashed["id"])


def test_a_bad_request_in_a_file_costs_no_record_and_is_never_taken_for_one(cli, served, tmp_path):
    first, second, third, *_ = cli("export", "--run", served.crashed["id"], *served.options).lines
    first["cause_request"]["status_code"] = "five hundred"
    text = json.dumps(second)
    torn = text[text.index('"cause_request"') :]
    (file := tmp_path / "run.jsonl").write_text(f"{json.dumps(first)}\n{torn}\n{json.dumps(third)}\n")
    result = cli("list", "--file", file)
    assert result.ids == [first["id"], third["id"]]
    assert "line 1: its cause_request" in result.err and "status_code" in result.err and "line 2" in result.err


def test_an_id_of_nan_is_a_bad_line(cli, tmp_path):
    nameless = {"id": float("nan"), "url": "/"}
    lines = nameless, {"id": "a", "url": "/", "cause": {"id": "b"}, "cause_request": nameless}
    (file := tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = cli("list", "--file", file)
    assert (result.code, result.ids, result.err.count("its id must be text")) == (0, ["a"], 2)


def test_replay_sends_the_calls_of_an_exported_run_and_not_its_request(cli, served, tmp_path):
    cli("export", "--run", served.crashed["id"], "-o", tmp_path / "run.jsonl", *served.options)
    with scripted_server() as server:
        server.play(*[whole()] * 8)
        result = cli("replay", tmp_path / "run.jsonl", "--to", server.origin)
    assert len(result.lines) == len(server.requests) == 8 and all(b" /v1/" in sent for _, sent in server.requests)


@pytest.mark.parametrize(("sessions", "hint"), [("", "show this run"), ("a b", "list their runs")])
def test_run_ends_with_the_command_that_shows_it(cli, tmp_path, sessions, hint):
    program = """import httpx2, sys
for session in sys.argv[2:] or ["", ""]:
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "session_id": session}
    httpx2.post(sys.argv[1], json=body, trust_env=False)"""
    with scripted_server() as server:
        server.play(whole(), whole())
        options = "--port", "0", "--database", tmp_path / "a b.db"
        command = *COMMAND, "run", *options, "--", sys.executable, "-c", program, server.url, *sessions.split()
        err = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = cli(*shlex.split(re.search(f"or {hint}: asgi-recorder (.*)", err)[1])).lines
    assert [run["count"] for run in found] == ([1, 1] if sessions else [2])


def test_run_ends_with_the_findings_of_this_command_alone(cli, tmp_path):
    program = """import httpx2, json, sys
for body in json.load(sys.stdin):
    httpx2.post(sys.argv[1], json=body, trust_env=False)"""

    def run(script, sessions):
        bodies = [call.request | {"session_id": session} for session in sessions for call in script]
        with scripted_server() as server:
            server.play(*(whole(json.dumps(call.reply).encode()) for _ in sessions for call in script))
            command = (
                *COMMAND,
                "run",
                "--database",
                tmp_path / "a b.db",
                "--",
                sys.executable,
                "-c",
                program,
                server.url,
            )
            return subprocess.run(command, input=json.dumps(bodies), capture_output=True, text=True, check=True).stderr

    err = run(loop("read\x1bfile"), "abcd")
    assert len(re.findall(r"^asgi-recorder: loop: .*read\\x1bfile.* See \S+\.$", err, re.MULTILINE)) == 3
    rest = cli(*shlex.split(re.search("1 more finding: asgi-recorder (.*)", err)[1]))
    assert [len(line["findings"]) for line in rest.lines] == [1] * 4
    assert not re.search("loop|finding", run(hello("Go on"), "a").replace(str(tmp_path), ""))


def test_totals_say_that_they_are_sampled(cli, tmp_path):
    recorder, app = service(sample_rate=0.25, database=tmp_path / "records.db")
    asyncio.run(ask(recorder, app, hello("Hello"), error="failures are kept"))
    asyncio.run(recorder.records())
    for command in ("stats", "runs", "conversations", "show last --run"):
        assert "of which 25% was kept" in cli(*command.split(), "--text", "--file", tmp_path / "records.db").out
