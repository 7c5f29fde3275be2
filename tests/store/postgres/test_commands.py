"""`copy`, and the commands that take a URL in place of a file."""

import asyncio
import json
import sys
from types import SimpleNamespace

import httpx2
import pytest

from asgi_recorder import RecorderMiddleware, playback
from tests.media.support import asking, image_url, png
from tests.store.sqlite.support import stop
from tests.store.support import send
from tests.store.test_unread import post
from tests.support.asgi import CHAT, FEED, call, get, host, listed, question, recorded
from tests.support.postgres import PASSWORD, USER, all_text, name_of, query, shared_server
from tests.support.runs import agent_run, interleaved, play, provider
from tests.support.servers import serve, spawn, wait_until

PRICES = {"claude-*": {"input": 3, "output": 15}}


@pytest.fixture
def history(tmp_path, monkeypatch):
    """A file with two runs that have no prices, and a request with a call that has an image and one that is counted."""
    path = tmp_path / "records.db"
    runs = interleaved([list(agent_run(0, 8, size=0.05, misses={3})), list(agent_run(1, 4, size=0.02))])
    recorder, app = recorded(provider, database=path)
    asyncio.run(play(app, runs))
    stop(RecorderMiddleware(host(), recorder=recorder))
    with serve(recorded()[1], lifespan="off") as model:

        async def ask(scope, receive, send):
            async with httpx2.AsyncClient(trust_env=False) as client:
                await client.post(model + CHAT, content=asking(image_url(png())))
            post("/v1/videos")
            await host()(scope, receive, send)

        recorder, app = recorded(ask, database=path, keep_media=True, outbound=True)
        asyncio.run(call(app, target="/ask"))
        stop(RecorderMiddleware(host(), recorder=recorder))
    monkeypatch.setenv("ASGI_RECORDER_PRICES", json.dumps(PRICES))
    return SimpleNamespace(path=path, records=asyncio.run(listed(app)))


def test_a_copy_answers_every_command_as_its_file_does(cli, history, url, worker):
    result = cli("copy", history.path, url)
    assert result.code == 0 and "Copied 13 records" in result.err and PASSWORD not in result.err
    first, second, *_, last = (record["id"] for record in history.records)
    for command in (
        *("list", "list --summary -n 3 --q task", "list --sort cost", "stats", "stats --by model --by day", "runs"),
        *("conversations", "check", f"show {first} --run", f"show {last} --run", f"diff {second}", f"context {first}"),
        *("export --format jsonl", "export --format har", f"export --format html --run {last}"),
    ):
        expected, found = (cli(*command.split(), "--file", place) for place in (history.path, url))
        assert (found.code, found.out, found.err) == (0, expected.out, expected.err) and found.out, command
    total = cli("stats", "--file", url).lines[0]["total"]
    assert total["cost"] > 0 and total["unread"]["count"] == 1
    assert cli("list", "--file", url, "--file", history.path).out == cli("list", "--file", history.path).out
    assert asyncio.run(get(worker(), f"/{last}/media/0")).body == png()
    assert [one["url"] for one in cli("show", last, "--run", "--file", url).lines[0]["requests"]] == ["/ask"]


@pytest.mark.parametrize("table", ["records", "copies"])
def test_a_copy_goes_on_after_an_interruption(cli, history, url, worker, table, monkeypatch):
    """It ends either before a batch is written, or before that is noted."""
    monkeypatch.setenv("ASGI_RECORDER_DATABASE_MAX_BYTES", str(2**17))  # which makes the batches small
    asyncio.run(get(app := worker(database_max_bytes=2**30)))
    query(
        url,
        f"""CREATE FUNCTION cut() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN new; END';
        CREATE TRIGGER cut BEFORE INSERT ON asgi_recorder.{table} FOR EACH ROW WHEN (new.seq > 6)
        EXECUTE FUNCTION cut()""",
    )
    result = cli("copy", history.path, url)
    assert result.code == 1 and "again" in result.err and 0 < len(asyncio.run(listed(app))) < 13
    query(url, "DROP FUNCTION cut CASCADE")
    result = cli("copy", history.path, url)
    assert result.code == 0 and "Copied 13" not in result.err
    assert asyncio.run(listed(app)) == history.records


def test_a_later_copy_adds_what_is_new_and_not_what_was_deleted(cli, history, url, worker, monkeypatch):
    monkeypatch.setenv("ASGI_RECORDER_DATABASE", url)
    cli("copy", history.path)
    assert cli("delete", "--all", "--database", url).out == "13\n" and "Task 0" not in all_text(url)
    asyncio.run(send(app := recorded(database=history.path)[1], "z"))
    stop(app)
    assert "Copied 1 record." in cli("copy", history.path).err
    assert [record["model"] for record in cli("list", "--file", url).lines] == ["z"]


def test_copy_names_what_is_wrong(cli, tmp_path, url):
    (text := tmp_path / "records.jsonl").write_text("{}")
    for arguments, words in (([text, url], "SQLite"), ([url, url], "SQLite"), ([text], "Give the postgresql:// URL")):
        result = cli("copy", *arguments)
        assert result.code == 2 and words in result.err and PASSWORD not in result.err
    assert "no tables of asgi-recorder" in cli("list", "--file", url).err
    assert query(url, "SELECT FROM pg_namespace WHERE nspname = 'asgi_recorder'") == []


def test_a_role_that_may_only_read_has_every_answer(cli, history, url):
    cli("copy", history.path, url)
    expected, reader = cli("runs", "--file", url).out, f"reader_of_{name_of(url)}"
    query(url, "UPDATE asgi_recorder.link_state SET version = 0")
    shared_server().as_admin(f"CREATE ROLE {reader} LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    assert cli("runs", "--file", url.replace(USER, reader)).out == expected
    assert cli("runs", "--file", url).out == expected


def test_view_shows_it_live_and_deletes_nothing(url, worker):
    asyncio.run(send(app := worker(), "a"))
    stop(app)
    with spawn(sys.executable, "-m", "asgi_recorder", "view", url, "--port", "{port}", "--token", "t") as view:
        client = httpx2.Client(base_url=view.url + FEED, headers={"authorization": "Bearer t"}, trust_env=False)
        with client:
            asyncio.run(send(app, "b"))
            wait_until(lambda: len(client.get("/runs").json()) == 2)
            assert client.delete(view.url + FEED).is_error and PASSWORD not in client.get("/stats").text
        assert "showing 1 record of postgresql://" in view.output and PASSWORD not in view.output


def test_playback_answers_from_it(cli, history, url):
    cli("copy", history.path, url)
    with serve(recorded()[1], lifespan="off") as model, httpx2.Client(trust_env=False) as client:
        with playback(url):
            reply = client.post(model + CHAT, content=asking(image_url(png())))
        assert reply.json() == json.loads(history.records[-1]["response"])
        with pytest.raises(ValueError, match="no playback file") as caught, playback(url, "record"):
            client.post(model + CHAT, content=question())
    assert PASSWORD not in str(caught.value)
