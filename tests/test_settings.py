import sys
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from asgi_recorder import DEFAULT_INCLUDE, Recorder, RecorderMiddleware
from tests.support.asgi import CHAT, call, get, host, recorded
from tests.support.servers import eventually, spawn


def drop_everything(record):
    return None


def make_app():
    app = Starlette()
    app.add_middleware(RecorderMiddleware)
    return app


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_records", 0),
        ("max_records", 1.5),
        ("max_records", True),
        ("max_records", None),
        ("max_bytes", "lots"),
        ("max_age", -1),
        ("keepalive", float("nan")),
        ("sample_rate", 1.1),
        ("token", ""),
        ("token", "  "),
        ("path", "no-slash"),
        ("path", "/"),
        ("allow_local", "perhaps"),
        ("redact", 3),
        ("redact", "no.such.module:name"),
        ("redact", call),
        ("redact_text", call),
        ("redact_text", "ann"),
        ("on_record", [print, 3]),
        ("include", ["v1/chat"]),
        ("max_recrods", 5),
    ],
)
def test_a_bad_value_names_its_keyword(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        Recorder(**{name: value})


def test_a_bad_secret_is_not_repeated():
    with pytest.raises(ValueError) as caught:
        Recorder(token="secret\nvalue")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["database", "save_to"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("mysql://app:hunter2@db/records", "a URL, not 'mysql://...'"),
        (Path("postgresql+psycopg_async://app:hunter2@db/records"), "a URL"),
        (' "postgres://app:hunter2/x@db"', "a URL"),
        ("s3://bucket/records.jsonl?password=hunter2", "a URL, not 's3://...'"),
        ("jdbc:postgresql://db/records?password=hunter2", "a URL"),
        ("app:hunter2@db/records", "a URL"),
        ("sqlite:///records.db", "a URL"),
        ("file:records.db?mode=ro", "a URL"),
        ("host=db user=app password=hunter2", "a connection string"),
        (":memory:", "a connection string"),
    ],
)
def test_a_url_is_never_taken_for_a_path(name, value, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rest = "or a postgresql:// URL" if name == "database" else f"rather than {cause}"
    with pytest.raises(ValueError, match=f"{name} must be a file's path {rest}") as caught:
        Recorder(**{name: value})
    assert "hunter2" not in str(caught.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["path", "max_bytes", "redact", "include", "on_record"])
def test_no_error_shows_the_password_of_a_url(name, monkeypatch):
    monkeypatch.setenv(f"ASGI_RECORDER_{name.upper()}", "redis://:hunter2@cache")
    with pytest.raises(ValueError, match=name) as caught:
        Recorder()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["run 10:30.jsonl", "ann@corp/a:b.jsonl", "day=1.jsonl", "./file:a.jsonl"])
async def test_a_path_may_have_colons_and_other_signs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).parent.mkdir(exist_ok=True)
    await call(recorded(save_to=name)[1])
    await eventually(lambda: Path(name).exists() and Path(name).read_text())


async def test_settings_come_from_the_environment_and_a_keyword_wins(monkeypatch):
    monkeypatch.setenv("ASGI_RECORDER_MAX_RECORDS", "2")
    monkeypatch.setenv("ASGI_RECORDER_INCLUDE", "/a, /b/*")
    monkeypatch.setenv("ASGI_RECORDER_PATH", "none")
    monkeypatch.setenv("ASGI_RECORDER_REDACT", f"{__name__}:drop_everything")
    recorder, app = recorded(redact=None)
    for path in ("/a", "/b/1", "/b/2", CHAT):
        await call(app, target=path)
    assert [record.url for record in await recorder.records()] == ["/b/1", "/b/2"]
    assert (await get(app)).json()["object"] == "chat.completion"

    recorder, app = recorded()
    await call(app, target="/a")
    assert await recorder.records() == []


def test_an_unknown_variable_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("ASGI_RECORDER_MAX_RECORD", "2")
    monkeypatch.setenv("ASGI_RECORDER_URL", "http://localhost")
    Recorder()
    assert caplog.messages == [
        "asgi-recorder has no setting ASGI_RECORDER_MAX_RECORD. Did you mean ASGI_RECORDER_MAX_RECORDS?"
    ]


def test_a_bad_value_stops_uvicorn():
    command = (sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:make_app", "--port", "{port}")
    with spawn(*command, env={"ASGI_RECORDER_MAX_BYTES": "-4"}, wait=False) as server:
        assert server.process.wait(60) != 0
        assert (
            "max_bytes (from ASGI_RECORDER_MAX_BYTES) must be a whole number of bytes above 0, not '-4'"
            in server.output
        )


async def test_without_lifespan_a_bad_value_is_logged_once_and_traffic_passes(caplog):
    app = RecorderMiddleware(host(), max_records=0)
    assert [(await call(app)).status for _ in range(2)] == [200, 200]
    assert len(caplog.messages) == 1 and "max_records" in caplog.text


async def test_keywords_beside_a_recorder_are_refused():
    app = RecorderMiddleware(host(), recorder=Recorder(), max_records=5)
    reply = []

    async def send(message):
        reply.append(message)

    async def receive():
        return {"type": "lifespan.startup"}

    await app({"type": "lifespan"}, receive, send)
    assert reply[0]["type"] == "lifespan.startup.failed" and "max_records" in reply[0]["message"]


@pytest.mark.parametrize(
    ("method", "path", "api"),
    [
        ("POST", "/v1/chat/completions", "chat"),
        ("POST", "/openai/deployments/d/chat/completions", "chat"),
        ("POST", "/engines/v1/completions", "completions"),
        ("POST", "/embeddings", "embeddings"),
        ("POST", "/v2/rerank", "rerank"),
        ("POST", "/v1/responses", "responses"),
        ("POST", "/anthropic/v1/messages", "messages"),
        ("POST", "/api/messages", None),
        ("POST", "/autocompletions", None),
        ("GET", "/v1/chat/completions", None),
        ("OPTIONS", "/v1/chat/completions", None),
    ],
)
async def test_what_is_recorded_by_default(method, path, api):
    recorder, app = recorded()
    await call(app, method, path)
    assert [record.api for record in await recorder.records()] == ([api] if api else [])


async def test_globs_and_predicates_choose_what_is_recorded():
    recorder, app = recorded(include=[*DEFAULT_INCLUDE, "/api/*"], exclude=lambda scope: "quiet" in scope["path"])
    for method, path in [("POST", CHAT), ("GET", CHAT), ("GET", "/api/a"), ("GET", "/api/quiet")]:
        await call(app, method, path)
    await call(app, "GET", "/root/api/b", root_path="/root")
    assert [record.url for record in await recorder.records()] == [CHAT, "/api/a", "/root/api/b"]


def test_it_works_under_several_event_loops_in_turn():
    client = TestClient(RecorderMiddleware(host(), allow_local=True))
    for count in (1, 2, 3):
        client.post(CHAT, json={"model": "m"})
        assert client.get("/engines/requests").json()[0]["count"] == count
