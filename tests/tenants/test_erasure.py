"""Deleting by a user's label removes all that is known to be theirs, wherever it is at that moment."""

import asyncio
import contextlib
import logging
import random
import sqlite3

import httpx2
import pytest
import redis

from asgi_recorder import Recorder, RecorderMiddleware, annotate, annotated
from asgi_recorder.client import AsyncClient, Client, ClientError
from asgi_recorder.transport import AsyncRecordingTransport
from tests.cli.conftest import cli, no_default_service  # noqa: F401
from tests.store.sqlite.support import fill, record, stop
from tests.store.support import all_bytes_in, written
from tests.support.asgi import CHAT, FEED, call, get, question, recorded, shut_down
from tests.support.postgres import all_text
from tests.support.servers import serve, wait_until
from tests.tenants.support import ask, picture, request, served, service

USER = "ingrid-77"
THEIRS = {"annotation": {"user": USER}}
LONG = " ".join(f"ingrid's word {number}" for number in range(3000))


async def texts(recorder):
    return sorted(record.request.partition('"content": "')[2].partition('"')[0] for record in await recorder.records())


def raw(store, tmp_path):
    """All that the store has, as bytes."""
    if store.kind == "database":
        return b"".join(file.read_bytes() for file in tmp_path.glob("records.db*"))
    if store.kind == "postgres":
        return all_text(store.place["database"]).encode()
    if store.kind == "memory":
        return all_bytes_in(store.recorders)
    with redis.Redis.from_url(store.place["redis_url"]) as client:
        readers = {b"stream": client.xrange, b"hash": client.hgetall, b"zset": lambda key: client.zrange(key, 0, -1)}
        return repr([readers.get(client.type(key), client.get)(key) for key in client.scan_iter()]).encode()


async def make_traffic(recorder, app):
    """Of the user's six records, two have the label. Bob has two, and one is nobody's."""

    async def annotated_late():
        await ask(recorder, "ingrid before the login")
        await ask(recorder, "", path="/v1/videos/ingrid")
        await ask(recorder, "ingrid meanwhile", meanwhile=lambda: annotate(user=USER))
        await ask(recorder, [picture("ingrid"), {"type": "text", "text": LONG}])
        with annotated(user="bob"):
            await ask(recorder, "bob in her request")

    async def only_the_request():
        annotate(user=None)
        await ask(recorder, LONG)
        annotate(user=USER)

    async def gateway():
        with annotated(user=USER):
            await ask(recorder, "ingrid through a gateway")

    async def bobs():
        await ask(recorder, "bob's own")
        annotate(user="bob")

    await request(app, annotated_late, "/late")
    await request(app, only_the_request, "/users/ingrid")
    await request(app, gateway, CHAT, body=question("ingrid through a gateway"))
    await request(app, bobs)
    await ask(recorder, "nobody's")


async def test_all_of_a_users_records_go_however_they_got_the_label(on_each_store, tmp_path):
    app, recorder = on_each_store(service, keep_media=True, labels="user"), on_each_store.recorders[0]
    await make_traffic(recorder, app)
    assert len(await recorder.records(**THEIRS)) == 2 and len((await get(app, "/runs")).json()) == 5
    assert b"s word 2999" in raw(on_each_store, tmp_path)

    assert await recorder.delete(dry_run=True, **THEIRS) == 6 and len(await recorder.records()) == 9
    assert await recorder.delete(**THEIRS) == 6
    assert b"ingrid" not in raw(on_each_store, tmp_path)
    assert await texts(recorder) == ["bob in her request", "bob's own", "nobody's"]
    for route in ("/export", "/runs", "/stats", f"/runs?annotation.user={USER}"):
        assert b"ingrid" not in (await get(app, route)).body, route
    assert await recorder.delete(**THEIRS) == 0

    await served(app, "she is back", user=USER)
    assert "she is back" in await texts(recorder)


@pytest.mark.parametrize("run_id", [None, "job"])
async def test_a_tool_call_goes_with_the_reply_that_asked_for_it(tmp_path, run_id):
    asking = [record(user, annotations={"user": user}, run_id=run_id) for user in (USER, "bob")]
    tools = [record(f"tool-{one.id}", api="mcp", called_by=one.id, run_id=run_id, started_at=1) for one in asking]
    fill(tmp_path / "records.db", asking + tools)
    recorder = Recorder(database=tmp_path / "records.db")
    assert await recorder.delete(**THEIRS) == 2 and [one.id for one in await recorder.records()] == ["bob", "tool-bob"]


async def test_with_no_bodies_a_label_is_enough():
    recorder, app = recorded(service, record_bodies=False, labels="user")
    await make_traffic(recorder, app)
    assert await recorder.delete(**THEIRS) == 6 and len(await recorder.records()) == 3


async def test_the_other_filters_hold_for_calls_that_lack_the_label():
    recorder, app = recorded(service)

    async def work():
        for model in ("a", "b"):
            await ask(recorder, model, model=model)
        annotate(user=USER)

    await request(app, work)
    assert await recorder.delete(model="a", **THEIRS) == 1 and await texts(recorder) == ["b"]
    assert await recorder.delete(**THEIRS) == 1


async def test_a_block_takes_no_call_outside_it():
    recorder, app = recorded(service)

    async def work():
        await ask(recorder, "answer")
        with annotated(feature="title"):
            await ask(recorder, "title")

    await request(app, work, CHAT)
    assert await recorder.delete(annotation={"feature": "title"}) == 1 and await texts(recorder) == ["answer", "hi"]


@pytest.mark.parametrize("is_served_last", [False, True])
async def test_both_records_of_a_call_that_was_seen_twice_go(is_served_last):
    recorder, has_reply = Recorder(path=None), asyncio.Event()
    loop = asyncio.get_running_loop()

    async def inner(scope, receive, send):
        async def send_and_wait(message):
            if is_served_last and message["type"] == "http.response.body":
                await send(message | {"more_body": True})
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(has_reply.wait(), loop))
                message = {"type": "http.response.body"}
            await send(message)

        await service(scope, receive, send_and_wait)

    with serve(RecorderMiddleware(inner, recorder=recorder), lifespan="off") as url, annotated(user=USER):
        async with (
            httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder)) as client,
            client.stream("POST", url + CHAT, content=question()) as reply,
        ):
            await (anext(reply.aiter_bytes()) if is_served_last else reply.aread())
        await recorder.records()
        has_reply.set()
        await asyncio.sleep(0.05)
    assert sum(bool(one.same_call) for one in await recorder.records()) == 1
    assert await recorder.delete(**THEIRS) == 2 and not await recorder.records()


@contextlib.asynccontextmanager
async def under_way(recorder, app):
    """Two of the user's requests and one of Bob's, each with a call in flight and another to come."""
    begun, go_on = asyncio.Semaphore(0), asyncio.Event()

    async def work(user, is_early):
        annotate(user=user if is_early else None)
        await ask(recorder, f"{user} first")
        await ask(recorder, f"{user} in flight", meanwhile=lambda: begun.release() or go_on.wait())
        await ask(recorder, f"{user} afterwards")
        annotate(user=user)

    ways = [(USER, True), (USER, False), ("bob", True)]
    tasks = [asyncio.create_task(request(app, lambda way=way: work(*way))) for way in ways]
    for _ in tasks:
        await begun.acquire()
    yield
    go_on.set()
    await asyncio.gather(*tasks)
    await shut_down(app)


@pytest.mark.parametrize("options", [{}, {"redact_text": str.strip}])
async def test_what_is_in_flight_is_never_stored(on_each_store, options):
    app, recorder = on_each_store(service, **options), on_each_store.recorders[0]
    async with under_way(recorder, app):
        assert await recorder.delete(**THEIRS) == 2  # the other request has not said whose it is yet
    assert await texts(recorder) == ["bob afterwards", "bob first", "bob in flight"]
    assert (await get(app, f"/runs?annotation.user={USER}")).json() == []


@pytest.mark.parametrize("on_each_store", ["redis", "database", "postgres"], indirect=True)
async def test_what_another_worker_has_in_flight_or_waiting_is_never_stored(on_each_store, tmp_path):
    app, _ = on_each_store(service), on_each_store()
    worker, deleter = on_each_store.recorders
    async with under_way(worker, app):
        await served(app, "ingrid in the queue", user=USER)
        await deleter.delete(**THEIRS)
    assert await texts(deleter) == await texts(worker) == ["bob afterwards", "bob first", "bob in flight"]
    wait_until(
        lambda: b"ingrid" not in raw(on_each_store, tmp_path)
    )  # PostgreSQL shows calls in flight a moment longer


async def test_calls_that_wait_for_their_requests_outcome_are_never_stored():
    recorder, app = recorded(service, sample_rate=1e-9)

    async def work():
        annotate(user=USER)
        await ask(recorder, "held back")
        await recorder.delete(**THEIRS)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        await request(app, work)
    assert not await recorder.records()


@pytest.mark.slow
async def test_more_than_a_page_goes_from_the_files_bytes_with_its_totals(tmp_path):
    """SQLite leaves copies of a few of the run ids where it moves rows."""
    chance, users = random.Random(1), [f"user-{letter}" for letter in "abcdefgh"]
    chosen = chance.choices(users, [1] * 7 + [12], k=8300)
    records = (
        record(f"r-{n}", started_at=1e9 + n, annotations={"user": user}, run_id=f"{user}-{chance.randrange(50)}")
        for n, user in enumerate(chosen)
    )
    fill(tmp_path / "records.db", records)
    recorder, app = recorded(database=tmp_path / "records.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "records.db")) as db:
        assert db.execute("SELECT 1 FROM block_columns WHERE instr(data, 'user-a')").fetchone()
    await get(app, "/runs?limit=1")
    for user in users[1:]:
        assert await recorder.delete(annotation={"user": user}) == chosen.count(user)
        assert not any(user.encode() in file.read_bytes() for file in tmp_path.glob("records.db*"))
    assert (await get(app, "/stats")).json()["total"]["count"] == chosen.count("user-a")
    await shut_down(app)


async def test_it_names_what_it_cannot_reach(tmp_path, caplog):
    options = {"save_to": tmp_path / "all.jsonl", "on_record": id, "record_bodies": False, "redact_text": str.strip}
    recorder, app = recorded(database=tmp_path / "records.db", **options)
    await call(app)
    await written(app)
    with contextlib.closing(sqlite3.connect(tmp_path / "records.db")) as reading:
        reading.execute("BEGIN").execute("SELECT * FROM records").fetchone()
        reply = await call(app, "DELETE", FEED)
    assert reply.headers["x-recorder-unreached"] == "save_to, on_record, sqlite_log, sqlite"
    with caplog.at_level(logging.WARNING):
        assert await recorder.delete(**THEIRS) == 0
    for words in ("save_to file", "callbacks", "only labels are kept", "redact_text has changed", "backups of the"):
        assert words in caplog.text
    await shut_down(app)


MISTAKES = [{}, {"all": 1}, {"model": None}, {"model": "m", "run_id": None}, {"annotation": {}}, {"model": []}]
MISTAKES += [
    {"annotation": {"user": None}},
    {"modle": "m"},
    {"tz": "UTC"},
    {"sort": "cost"},
    {"model": "", "all": True},
]


async def test_the_clients_and_the_recorder_give_the_number_and_refuse_a_missing_filter():
    recorder, app = recorded(service, token="all", read_token="reads", allow_local=False)
    with serve(app) as url, Client(url, "all") as client, Client(url, "reads") as reader:
        async with AsyncClient(url, "all") as async_client:
            for delete in (
                recorder.delete,
                async_client.delete,
                lambda **given: asyncio.to_thread(client.delete, **given),
            ):
                for user in (USER, USER, "bob"):
                    await served(app, user=user)
                for mistake in MISTAKES:
                    with pytest.raises(ValueError, match=r"all=True|is None|is empty|must be|not a filter|not choose"):
                        await delete(**mistake)
                with pytest.raises(ClientError, match="may not delete"):
                    reader.delete(all=True)
                assert [await delete(all=True, dry_run=True), await delete(**THEIRS), await delete(all=True)] == [
                    3,
                    2,
                    1,
                ]


@pytest.mark.parametrize("source", ["service", "file", "postgres"])
def test_the_command(cli, tmp_path, source, request):  # noqa: F811
    database = request.getfixturevalue("postgres_url") if source == "postgres" else tmp_path / "records.db"
    recorder, app = recorded(service, database=database, save_to=tmp_path / "all.jsonl")
    asyncio.run(make_traffic(recorder, app))
    stop(app)
    with serve(app) as url:
        where = ("delete", "--url", url) if source == "service" else ("delete", "--database", database)
        assert (refused := cli(*where)).code == 2 and "--all" in refused.err
        assert cli(*where, "--tz", "UTC").code == cli(*where, "--annotation", "user=").code == 2
        dry = cli(*where, "--annotation", f"user={USER}", "--dry-run")
        assert (dry.code, dry.out) == (0, "6\n") and "Would remove 6 records." in dry.err
        done = cli(*where, "--annotation", f"user={USER}")
        assert (done.code, done.out) == (0, "6\n") and "save_to file" in done.err and "backups" in done.err
        assert cli(*where, "--all").out == "3\n"


def test_the_command_makes_no_database_and_changes_no_other_file(cli, tmp_path):  # noqa: F811
    (tmp_path / "all.jsonl").write_text("{}\n")
    for name in ("missing.db", "all.jsonl"):
        assert (result := cli("delete", "--all", "--file", tmp_path / name)).code == 1 and name in result.err
    assert not (tmp_path / "missing.db").exists() and (tmp_path / "all.jsonl").read_text() == "{}\n"
