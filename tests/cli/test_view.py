import gzip
import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import httpx2
import pytest

from asgi_recorder import Record
from asgi_recorder._cli import progress
from asgi_recorder._cli import view as view_command
from asgi_recorder.client import Client
from tests.cli.support import COMMAND, SAMPLE, numbered, write_database, write_records
from tests.cli.test_files import IDS, KEPT_AS, UPGRADED
from tests.serving.support import proxy_to
from tests.support.asgi import CHAT, FEED, host, question
from tests.support.servers import serve, spawn, wait_until


@pytest.fixture
def scratch(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    return folder


@pytest.fixture
def view(cli, monkeypatch):
    """Runs the command in this process, and gives `look` a client while it serves. What that returns is `seen`."""
    monkeypatch.setenv("ASGI_RECORDER_COST", "false")  # the list takes a second to load

    def run(*arguments, look=lambda client: client.records(limit=10**6)):
        seen = []

        def serve_and_look(app, listener):
            with serve(app) as url, Client(url) as client:
                client.url = url
                seen.append(look(client))

        monkeypatch.setattr(view_command, "serve", serve_and_look)
        result = cli("view", "--port", 0, *arguments)
        result.seen = seen[0] if seen else None
        return result

    return run


def ids(records):
    return [record.id for record in records]


def viewing(*files, **env):
    return spawn(*COMMAND, "view", *files, "--port", "{port}", env={"ASGI_RECORDER_COST": "false"} | env)


@pytest.mark.parametrize("form", [*KEPT_AS, "HAR", "database", "gzipped database"])
def test_every_form_of_a_file_is_served(cli, view, tmp_path, form):
    database = write_database(tmp_path / "db", *map(Record.from_dict, UPGRADED)).read_bytes()
    others = {"database": database, "gzipped database": gzip.compress(database)}
    others["HAR"] = cli("export", "--file", SAMPLE, "--format", "har").out.encode()
    (tmp_path / "f").write_bytes((KEPT_AS | others)[form])
    result = view(tmp_path / "f")
    assert [record.to_dict() for record in result.seen] == UPGRADED
    assert result.code == 0 and "showing 3 records" in result.err


def test_no_record_is_dropped_for_a_limit_and_files_may_be_in_any_order(view, tmp_path, monkeypatch):
    for name in ("MAX_BYTES", "MAX_AGE", "DATABASE_MAX_BYTES", "MAX_RECORDS_PER_MODEL"):
        monkeypatch.setenv(f"ASGI_RECORDER_{name}", "1" if "BYTES" not in name else str(2**20))
    monkeypatch.setenv("ASGI_RECORDER_REDIS_URL", f"unix://{tmp_path}/absent")
    monkeypatch.setenv("ASGI_RECORDER_SAVE_TO", str(tmp_path / "saved"))
    records = numbered(1500)
    records[0].request = question("long " * 600_000).decode()
    files = write_records(tmp_path / "new", *records[700:]), write_records(tmp_path / "old", *records[:800])

    def look(client):
        return ids(client.records()), client.records(before=records[500].id), client.stats()["total"]["count"]

    newest, older, count = view(*files, look=look).seen
    assert (newest, older, count) == (ids(records), records[:500], 1500)
    assert not (tmp_path / "saved").exists()


def test_finished_record_replaces_the_same_in_flight(view, tmp_path):
    first, second = numbered(2)
    started = [
        Record(id=one.id, url=CHAT, api="chat", state="in_flight", started_at=one.started_at) for one in (first, second)
    ]
    result = view(write_records(tmp_path / "f", *started, first, started[0]))
    assert [record.state for record in result.seen] == ["completed", "in_flight"]


@pytest.mark.parametrize("write", [write_records, write_database])
def test_the_token_is_needed_and_the_file_is_never_touched(view, tmp_path, monkeypatch, write):
    file = write(tmp_path / "f", *numbered(3))
    before = file.read_bytes(), file.stat().st_mtime_ns

    def look(client):
        with httpx2.Client(base_url=client.url) as http:
            assert http.get(FEED).status_code == 401
            assert http.delete(FEED, headers={"authorization": "Bearer secret"}).status_code == 405
            assert http.get("/").headers["location"] == f"{FEED}/ui" and http.post(CHAT).status_code == 404
        return len(client.conversations()), len(client.records())

    monkeypatch.setenv("ASGI_RECORDER_TOKEN", "secret")
    assert view(file, look=look).seen == (3, 3)
    assert (file.read_bytes(), file.stat().st_mtime_ns) == before and os.listdir(tmp_path) == ["f"]


def test_only_a_hosted_models_record_with_no_cost_gets_one(view, tmp_path, monkeypatch):
    monkeypatch.delenv("ASGI_RECORDER_COST")
    monkeypatch.setenv("ASGI_RECORDER_PRICES", '{"ours": {"input": 1, "output": 1}}')

    def line(id, model="gpt-4o", cost=None, **reply):
        body = {"model": model, "choices": [], "usage": {"prompt_tokens": 10**6, "completion_tokens": 0}} | reply
        tokens = {"input": 10**6, "output": 0}
        fields = {"id": id, "url": CHAT, "api": "chat", "model": "gpt-4o", "status_code": 200, "started_at": 1.77e9}
        return fields | {"response": json.dumps(body), "tokens": tokens, "cost": cost}

    lines = [line("listed"), line("stored", cost=9.0), line("free", cost=0.0), line("own price", "ours")]
    lines += [line("llama.cpp", timings={}), line("engine") | {"config": {"parallel": 1}}, line("renamed", "my.gguf")]
    (tmp_path / "f").write_text("\n".join(map(json.dumps, lines)))
    costs = {record.id: record.cost for record in view(tmp_path / "f").seen}
    assert costs == {"listed": 2.5, "stored": 9, "free": 0, "own price": 1} | dict.fromkeys(
        ("llama.cpp", "engine", "renamed")
    )


def test_with_no_file_it_opens_the_default_database(view, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    default = tmp_path / "asgi-recorder" / "records.db"
    result = view()
    assert (result.code, result.err.count("\n")) == (1, 1) and f"no database at {default}" in result.err
    write_database(default, *numbered(2))
    assert len(view().seen) == 2
    monkeypatch.setenv("ASGI_RECORDER_DATABASE", str(write_database(tmp_path / "named", *numbered(3))))
    assert len(view().seen) == 3


def _change(path, statement):
    with closing(sqlite3.connect(path)) as db:
        db.execute(statement)


UNREADABLE = {
    "No such file": lambda path: None,
    "Is a directory": lambda path: path.mkdir(),
    "holds no records; line 1": lambda path: path.write_text("name,age\n"),
    "packed with zip": lambda path: path.write_bytes(b"PK\x03\x04" + bytes(40)),
    "not a database of asgi-recorder": lambda path: _change(path, "CREATE TABLE theirs (x)"),
    "schema version 99": lambda path: _change(write_database(path), "PRAGMA user_version = 99"),
    "it is damaged.": lambda path: os.truncate(write_database(path, *numbered(50)), 6000),
    "compressed data": lambda path: path.write_bytes(
        gzip.compress(write_database(path, *numbered(900)).read_bytes())[:-99]
    ),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_file_that_cannot_be_read_gets_one_line_with_the_cause(cli, view, tmp_path, cause):
    UNREADABLE[cause](file := tmp_path / "f")
    for result in (view(file), view(SAMPLE, file), cli("stats", "--file", file)):
        assert (result.code, result.err.count("\n")) == (1, 1) and cause in result.err and str(file) in result.err


def test_progress_is_shown_once_a_step_takes_a_while(view, tmp_path, monkeypatch):
    file = write_records(tmp_path / "f", *numbered(200))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    said = view(file).err
    assert f"reading {file}: 200 records, 100%\n" in said and "indexing: 100 records, 50%\n" in said


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda one: one.name)
def test_the_temporary_copy_is_private_and_goes_however_it_ends(scratch, ending):
    with viewing(SAMPLE, TMPDIR=str(scratch)) as running, Client(running.url) as client:
        assert ids(client.records()) == IDS and f"{running.url}{FEED}/ui (its token is in " in running.output
        assert [folder.stat().st_mode & 0o077 for folder in scratch.iterdir()] == [0]
        running.process.send_signal(ending)
        running.process.wait(30)
        wait_until(lambda: not os.listdir(scratch))
        assert running.output.count("\n") == 3, running.output


def test_a_database_is_read_from_a_pipe(tmp_path, scratch):
    data = write_database(tmp_path / "f", *numbered(4)).read_bytes()
    env = os.environ | {"TMPDIR": str(scratch)}
    result = subprocess.run([*COMMAND, "stats", "--file", "-"], input=data, env=env, capture_output=True, check=True)
    assert json.loads(result.stdout)["total"]["count"] == 4 and not os.listdir(scratch)


@pytest.mark.parametrize("others", [[], [SAMPLE]], ids=["alone", "with another file"])
def test_a_database_that_the_proxy_writes_shows_live(tmp_path, others):
    with serve(host()) as url, proxy_to(url, "--database", tmp_path / "db", env={"ASGI_RECORDER_COST": "0"}) as proxy:
        proxy.http.post(CHAT, content=question("before"))
        first = proxy.last()
        with viewing(tmp_path / "db", *others) as running, Client(running.url) as client:
            wait_until(lambda: client.records(id=first.id))
            with client.follow() as records:
                proxy.http.post(CHAT, content=question("after"))
                assert next(records).request == question("after").decode()
