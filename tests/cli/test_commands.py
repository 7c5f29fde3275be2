import asyncio
import json
import re
import signal
import subprocess
import threading

import pytest

from asgi_recorder import Recorder, RecorderMiddleware
from tests.cli.support import COMMAND, SAMPLE, terminal
from tests.support.asgi import call, chat_reply, chat_stream, frame, host, question, recorded
from tests.support.parts import ROOT
from tests.support.servers import eventually, free_port, serve

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b2J\r\x08\u202e[bold]:smile:[/]z"


def send(app, text="hi", model="m", **more):
    asyncio.run(call(app, body=question(text, model), **more))


@pytest.fixture(scope="module")
def service():
    recorder = Recorder()
    app = RecorderMiddleware(host(), recorder=recorder)
    for number in range(11):
        send(app, f"question {number}", "ab"[number % 2])
    with serve(app) as url:
        yield url, [record.to_dict() for record in asyncio.run(recorder.records())]


def test_pipe_gets_one_record_a_line(cli, service, monkeypatch):
    url, records = service
    assert cli("list", "--url", url).lines == records
    assert cli("--url", url, "--json", "--model", "b", "list", "-n", 2).lines == records[7::2]
    monkeypatch.setenv("ASGI_RECORDER_URL", url)
    assert cli("list", "-q", "QUESTION 3", "--status", "2xx", "--since", "1h").lines == [records[3]]


def test_show_takes_an_id_its_end_or_last(cli, service):
    url, records = service
    for id, index in ((records[4]["id"], 4), (records[0]["id"].partition("-")[2], 0), ("last", 10)):
        assert cli("show", id, "--url", url).lines == [records[index]]


def test_end_of_an_id_must_be_clear(cli, tmp_path):
    (tmp_path / "f").write_text("\n".join(json.dumps({"id": id, "url": "/"}) for id in ("a-7", "a-17", "a-8", "b-8")))
    assert cli("show", "7", "--file", tmp_path / "f").ids == ["a-7"]
    assert "2 ids end in 8: a-8, b-8." in cli("show", "8", "--file", tmp_path / "f").err


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        (("--model", "small"), "13"),
        (("--direction", "outbound"), "2"),
        (("--annotation", "user=u1"), "1"),
        (("--correlation-id", "c-1"), "1"),
        (("--status", "4xx", "--state", "failed"), "3"),
        (("-q", "BJØRNØYA"), "1"),
        (("--since", "2026-01-01T00:00:30Z"), "23"),
        (("--limit", "2"), "23"),
    ],
)
def test_filters_apply_to_files(cli, flags, numbers):
    assert "".join(id[-1] for id in cli("list", "--file", SAMPLE, *flags).ids) == numbers


def test_table_has_a_line_for_each_record(cli):
    head, *rows = (re.split(r"  +", line) for line in cli("list", "--file", SAMPLE, "--text").out.splitlines())
    assert (head[0], head[-1], len(rows)) == ("ID", "PROMPT", 3)
    assert rows[0][2:10] == ["in", "small", "chat", "200", "3", "2", "200 ms", "1.20 s"]
    assert [row[-1] for row in rows[1:]] == ["Capital of France?", "Again"]


def test_show_prints_the_conversation(cli):
    out = cli("show", "1", "--file", SAMPLE, "--text").out
    assert "1.20 s in all, first token after 200 ms" in out
    assert "user  messages[0]\n  Hva er klokka på Bjørnøya?\n\ntemplated prompt\n  <user>" in out
    assert out.endswith("assistant\n  Tolv 🕛\n")


def test_stats_of_a_file_are_those_of_its_service(cli, service, tmp_path):
    url, _ = service
    cli("export", "--url", url, "-o", tmp_path / "all.jsonl")
    (live,), (kept,) = cli("stats", "--url", url).lines, cli("stats", "--file", tmp_path / "all.jsonl").lines
    assert (kept["models"], kept["total"]["count"]) == (live["models"], 11)
    out = cli("stats", "--url", url, "--text").out
    assert re.search(r"^all +11 +0 +0 +0 +33 +11$", out, re.MULTILINE) and "One process's view" in out


def test_a_long_model_name_keeps_its_end(cli, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"id": "a", "url": "/", "model": "x" * 200 + "-Q4_K_M"}))
    assert re.search(r" …x+-Q4_K_M ", cli("list", "--file", tmp_path / "one.jsonl", "--text").out)


def test_export_takes_its_format_from_the_name_and_keeps_the_file_private(cli, service, tmp_path):
    url, _ = service
    assert cli("export", "--url", url, "--model", "b", "-o", tmp_path / "b.har").code == 0
    entries = json.loads((tmp_path / "b.har").read_text())["log"]["entries"]
    assert [entry["request"]["url"] for entry in entries] == [url + "/v1/chat/completions"] * 5
    assert (tmp_path / "b.har").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("command", ["export", "list"])
def test_ids_are_taken_as_show_takes_them(cli, service, command, tmp_path):
    url, records = service
    cli("export", "--url", url, "-o", tmp_path / "all.jsonl")
    for source in (("--url", url), ("--file", tmp_path / "all.jsonl")):
        end = records[3]["id"].rpartition("-")[2]
        assert cli(command, *source, "--id", end, "--id", "last").ids == [records[3]["id"], records[-1]["id"]]
        assert cli(command, *source, "--id", "last", "--model", "b").ids == [records[-2]["id"]]
    piped = (tmp_path / "all.jsonl").read_bytes()
    result = subprocess.run([*COMMAND, command, "--file", "-", "--id", end], input=piped, capture_output=True, cwd=ROOT)
    assert json.loads(result.stdout)["id"] == records[3]["id"]


@pytest.mark.parametrize("extension", ["jsonl", "har", "md", "sh"])
def test_export_says_when_nothing_matches(cli, service, tmp_path, extension):
    export = ("export", "--url", service[0], "-o", file := tmp_path / f"kept.{extension}")
    assert "Wrote 1 record to " in cli(*export, "--id", "last").err
    kept, unknown = file.read_text(), cli(*export, "--id", "zz")
    assert (unknown.code, file.read_text()) == (1, kept) and "No record has the id zz." in unknown.err
    empty = cli(*export, "--model", "absent")
    assert empty.code == 0 and "No record matches." in empty.err


def test_export_that_fails_leaves_the_old_file(cli, tmp_path):
    (tmp_path / "kept.jsonl").write_text("old")
    assert cli("export", "-o", tmp_path / "kept.jsonl").code == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("list", "Cannot reach http://127.0.0.1:"),
        ("tail", "Cannot reach"),
        ("list --url URL --token wrong", "--token"),
        ("list --url URL/elsewhere", "not a recorder's feed"),
        ("list --url ftp://x", "--url must be an http"),
        ("list --status ok", "--status must be a code"),
        ("list --limit 0", "--limit must be"),
        ("list --annotation user", "KEY=VALUE"),
        ("list --modle m", "--model"),
        ("list --file absent.jsonl", "absent.jsonl: No such file"),
        ("list --file LICENSE", "holds no records; line 1"),
        ("list --file LICENSE --url URL", "not both"),
        ("show zz --url URL", "No record has the id zz"),
        ("show", "ID"),
        ("export --format xml", "jsonl"),
        ("export --url URL -o absent/f", "absent/f: No such file"),
        ("replay absent.jsonl --to URL", "No such file"),
        ("replay 1 --to localhost", "--to must be"),
        ("replay 1 --to URL -H secret", "Name: value"),
        ("proxy localhost:1", "UPSTREAM must be"),
        ("proxy URL --port 0 --save LICENSE/f", "--save"),
        ("proxy URL --port PORT", "address already in use"),
        ("proxy http://localhost:FREE --port FREE", "own address"),
        ("lst", "lst"),
    ],
)
def test_mistake_is_one_line_and_a_failure(cli, service, arguments, words):
    url, _ = service
    for name, value in {"URL": url, "PORT": url.rpartition(":")[2], "FREE": str(free_port())}.items():
        arguments = arguments.replace(name, value)
    result = cli(*arguments.split())
    assert (bool(result.code), result.out, result.err.count("\n")) == (True, "", 1)
    assert result.err.startswith("asgi-recorder: ") and words in result.err


@pytest.mark.parametrize("command", ["list", "list --json", "show last", "stats", "export --format markdown"])
def test_controls_in_recorded_text_never_reach_the_terminal(command):
    _, app = recorded(host(chat_reply(HOSTILE)))
    send(app, HOSTILE, HOSTILE, headers={"user-agent": HOSTILE})
    with serve(app) as url, terminal(*command.split(), "--url", url, columns=300) as screen:
        assert screen.finish() == 0
    assert screen.text.replace("\n", "").isprintable()
    assert "[bold]:smile:[/]z" in screen.text
    assert screen.text.startswith("{") == ("--json" in command)


def test_narrow_terminal_keeps_one_line_a_record_and_whole_ids(service):
    url, records = service
    with terminal("list", "--url", url, columns=60) as screen:
        screen.finish()
    assert [line.split()[0] for line in screen.text.splitlines()[1:]] == [record["id"] for record in records]
    assert max(map(len, screen.text.splitlines())) <= 60


def test_live_tail_shows_text_once_as_it_comes_and_ends_quietly():
    seen = threading.Event()
    role, first, *rest = chat_stream("first ", HOSTILE)
    _, app = recorded(host(role, first, lambda: eventually(seen.is_set, 60), *rest), max_stream_seconds=0.3)
    with serve(app) as url, terminal("tail", "--live", "--url", url) as screen:
        screen.expect("PROMPT")
        sender = threading.Thread(target=send, args=(app,))
        sender.start()
        screen.expect("> first ")
        threading.Timer(1, seen.set).start()  # after the feed has ended and been joined again
        screen.expect(" 200 ")
        sender.join()
        screen.process.send_signal(signal.SIGINT)
        assert screen.finish() == 130
    _, started, text, finished = screen.text.splitlines()
    assert "running" in started and finished.startswith(started.split()[0])
    assert text.isprintable() and text.count("first") == 1 and text.endswith("[/]z")


def test_tail_keeps_its_remarks_out_of_the_json(cli):
    events = {
        "connected": {},
        "dropped": {"count": 2},
        "degraded": {"degraded": True},
        "delta": {"id": "a", "text": "x"},
        "new_request": [{"records": [{"id": "a", "url": "/"}]}],
    }
    frames = [f"event: {name}\nid: 1\n".encode() + frame(data) for name, data in events.items()]
    apps = iter([host(*frames), host(status=503), host(*frames[:1], b""), host(status=403)])

    async def app(scope, receive, send):
        await next(apps)(scope, receive, send)

    with serve(app, lifespan="off") as url:
        result = cli("tail", "--live", "--url", url)
    assert [(line.get("event"), line["id"]) for line in result.lines] == [("delta", "a"), (None, "a")]
    remarks = ["Missed 2 records", "shared store is out of reach", "Trying again", "Connected again", "answered 403"]
    assert all(words in line for words, line in zip(remarks, result.err.splitlines(), strict=True))
    assert result.code == 1


@pytest.mark.parametrize("command", ["tail --include-existing", "list", "list --text", "export"])
def test_closed_pipe_is_quiet(command):
    _, app = recorded(max_stream_seconds=1)
    for _ in range(1 if "tail" in command else 800):
        send(app, "word " * 100)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with serve(app) as url, subprocess.Popen([*COMMAND, *command.split(), "--url", url], **pipes) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")
