"""Conversations over a database, which reads only the records that a question is about."""

import contextlib
import hashlib
import random
import sqlite3
import time

import pytest

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import read_settings
from asgi_recorder._store.sqlite import conversations, indexer, link_keys, neighbours, writing
from asgi_recorder._store.sqlite.backend import load
from tests.conversations import test_recorded
from tests.conversations.support import Traffic, Writer, assistant, user
from tests.conversations.test_links import greet, mixed_traffic
from tests.support.asgi import FEED, call, get, listed, recorded, subscribe
from tests.support.runs import agent_run, interleaved, play, provider
from tests.support.servers import eventually


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "records.db")


@pytest.fixture
def start(path):
    """Starts a worker on the file."""
    recorders = []

    def start(is_read_only=False, **options):
        settings = read_settings({"database": path, "allow_local": True, "max_records": 5} | options)
        recorders.append(recorder := Recorder._of(Parts(settings, is_read_only=is_read_only)))
        return RecorderMiddleware(provider, recorder=recorder)

    yield start
    for recorder in recorders:
        recorder._parts.flush()


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(sql).fetchall()


async def answer(app, route):
    reply = await get(app, route)
    assert reply.status == 200, reply.body
    return reply.json()


async def assert_as_in_memory(app, traffic, samples=25):
    linked, rng = traffic.linked(), random.Random(0)
    for id in rng.sample(sorted(traffic.records), samples):
        found = await answer(app, f"/conversations/{id}?turns=true")
        assert found.pop("exchanges") == [linked.exchange(one).to_json(True) for one in linked.members([id])]
        assert found == linked.totals(linked.members([id]))
        assert await answer(app, f"/{id}/changes") == linked.exchange(id).changes()
    everything = list(map(linked.totals, linked.conversations()))
    assert await answer(app, "/conversations") == everything
    assert await answer(app, "/conversations?limit=7") == everything[-7:]
    assert await answer(app, f"/conversations?limit=3&before={everything[9]['last_id']}") == everything[6:9]
    failed = [one for one in everything if one["errors"]]
    assert await answer(app, "/conversations?state=failed&limit=2") == failed[-2:]


@pytest.mark.parametrize("is_read_only", [False, True])
async def test_the_answers_are_those_of_an_index_of_all_records(path, start, is_read_only, monkeypatch):
    monkeypatch.setattr(conversations, "_PAGE_RECORDS", 16)
    monkeypatch.setattr("asgi_recorder._store.sqlite.found._MAX_HELD_TOTALS", 8)
    monkeypatch.setattr(conversations, "_MAX_NEIGHBOURS", 50)
    monkeypatch.setattr(indexer, "_MAX_DIGESTS", 50)
    traffic, _, rng = mixed_traffic(1)
    greet(traffic, 36, "interleaved", lambda number: {"run_id": str(number)} if number % 2 else {})
    for id in rng.sample(sorted(traffic.records), 20):
        del traffic.records[id]
    load(path, traffic.records.values())
    with open(path, "rb") as file:
        before = hashlib.file_digest(file, "md5").digest()
    await assert_as_in_memory(start(is_read_only), traffic)
    if is_read_only:
        with open(path, "rb") as file:
            assert hashlib.file_digest(file, "md5").digest() == before


async def test_the_recorded_runs_link_as_they_do_in_memory(start):
    apps = [start(include=["*"]), recorded(provider, include=["*"])[1]]
    for _, _, exchange in interleaved(test_recorded.recorded_runs()):
        for app in apps:
            await test_recorded.play(app, exchange)
    found = [[(one["title"], one["count"]) for one in await answer(app, "/conversations")] for app in apps]
    assert found[0] == found[1]
    assert sum(count - 1 for _, count in found[0]) >= 102
    for one in await answer(apps[0], "/conversations"):
        assert (await answer(apps[0], f"/conversations/{one['id']}"))["count"] == one["count"]


async def test_a_run_is_whole_although_the_disk_is_slow(start, monkeypatch):
    add = writing.Writer.add
    monkeypatch.setattr(writing.Writer, "add", lambda *arguments: time.sleep(0.6) or add(*arguments))
    await play(app := start(), agent_run(turns=4, size=0.05))
    assert [one["count"] for one in await answer(app, "/conversations")] == [4]


async def test_a_run_spans_workers_and_restarts_and_leaves_nothing_when_deleted(path, start):
    exchanges, workers = list(agent_run(turns=13, size=0.05)), [start(), start()]
    for turn, exchange in enumerate(exchanges[:12]):
        await play(workers[turn % 2], [exchange])
        assert [one["count"] for one in await answer(workers[turn % 2], "/conversations")] == [turn + 1]
    app = start()
    (run,) = await answer(app, "/conversations")
    async with subscribe(app, f"?conversation={run['id']}") as feed:
        await play(workers[0], [*agent_run(1, turns=1, size=0.05), exchanges[12]])
        assert (await feed.next("new_request")).record["request"] == exchanges[12].request.decode()
    assert len(await listed(app, f"?conversation={run['last_id']}&limit=99")) == 13

    assert (await call(app, "DELETE", f"{FEED}?conversation={run['id']}")).headers["x-recorder-count"] == "13"
    assert [one["count"] for one in await answer(workers[1], "/conversations")] == [1]
    assert query(path, "SELECT DISTINCT seq FROM links_keys") == query(path, "SELECT seq FROM records")
    query(path, "DELETE FROM records")
    assert query(path, "SELECT * FROM links_keys UNION ALL SELECT * FROM links_records") == []


@pytest.mark.parametrize(("before", "deleted"), [(1, 4), (2, 9), (9, 5), (8, 56), (12, 56)])
async def test_a_run_is_whole_from_either_side_of_deleted_exchanges(path, start, before, deleted):
    traffic, write, history, ids = Traffic(), Writer(), [], []
    for _ in range(before + deleted + 2):
        history += user(write.text()), assistant(write.text())
        ids.append(traffic.send(history[:-1], history[-1]))
    del ids[before : before + deleted]
    load(path, map(traffic.records.get, ids))
    for id in (ids[0], ids[-1]):
        assert [one["id"] for one in (await answer(start(), f"/conversations/{id}"))["exchanges"]] == ids


async def test_an_export_by_conversation_is_that_of_the_memory_store(path, start):
    traffic, write, histories = Traffic(), Writer(), [[], [], []]
    for number in range(12):
        (history := histories[number % 3]).extend([user(f"turn{number // 3} {write.text()}"), assistant(write.text())])
        traffic.send(history[:-1], history[-1])
    load(path, traffic.records.values())
    app, (recorder, expected), ids = start(), recorded(), list(traffic.records)
    for stored in traffic.records.values():
        recorder._parts.store.add(stored)
    for filters in ("", "limit=5", "q=turn2", f"before={ids[7]}", f"id={ids[3]}&id={ids[9]}", f"conversation={ids[1]}"):
        ours, theirs = [(await get(one, f"/export?format=markdown&{filters}")).body for one in (app, expected)]
        assert ours == theirs and b"turn" in ours, filters


def far_apart(count):
    """Single questions, between the two exchanges of one conversation."""
    traffic, write = Traffic(), Writer()
    history = [user(write.text()), assistant(write.text()), user(write.text())]
    first = traffic.send(history[:1], history[1])
    for _ in range(count):
        traffic.send([user(write.text())], assistant(write.text()))
    return traffic, first, traffic.send(history, assistant("Yes"))


async def test_a_large_file_answers_from_its_newest_records_and_is_indexed_once(path, start, monkeypatch):
    for module in (conversations, neighbours):
        monkeypatch.setattr(module, "SMALL_FILE_RECORDS", 10)
    monkeypatch.setattr(conversations, "_HEAD_START_SECONDS", 0)
    traffic, first, last = far_apart(400)
    load(path, traffic.records.values())
    read, digest_of = [], indexer.digest_of
    monkeypatch.setattr(indexer, "digest_of", lambda stored, scanner: read.append(1) or digest_of(stored, scanner))

    app = start()
    with monkeypatch.context() as patch:
        patch.setattr(conversations.FileConversations, "_keep_indexing", lambda self: None)
        reply = await get(app, "/conversations?limit=5")
        assert (reply.json()[-1]["id"], reply.headers["x-recorder-indexing"]) == (last, "true")
        assert len(read) < 200
    await get(app, "/conversations?limit=1")
    await eventually(lambda: query(path, "SELECT records FROM links_state") == [(402,)])

    read.clear()
    reply = await get(start(), f"/conversations/{first}")
    assert (reply.json()["last_id"], "x-recorder-indexing" in reply.headers) == (last, False)
    assert len(read) == 2


async def test_an_index_of_another_version_is_made_again(path, start, monkeypatch):
    traffic, first, last = far_apart(3)
    load(path, traffic.records.values())
    await answer(start(), f"/conversations/{first}")
    query(path, "DELETE FROM links_keys")
    monkeypatch.setattr(link_keys, "VERSION", 2)
    assert (await answer(start(), f"/conversations/{first}"))["last_id"] == last
    assert query(path, "SELECT * FROM links_state") == [(2, 5)]


async def test_a_file_that_is_locked_for_writing_is_linked_all_the_same(path, start, monkeypatch):
    monkeypatch.setattr(indexer, "_WRITE_TRIES", 1)
    traffic, first, last = far_apart(3)
    load(path, traffic.records.values())
    app = start()
    await listed(app)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert (await answer(app, f"/conversations/{first}"))["last_id"] == last
