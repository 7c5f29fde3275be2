"""The feed over a database: across workers and restarts, and as the memory store would answer."""

import asyncio
import json
import sqlite3
from urllib.parse import quote

import pytest
import trio

from tests.store.sqlite.support import (
    all_bytes,
    ask,
    fill,
    open_read,
    previews,
    read_only,
    record,
    sql,
    stop,
    stored_in,
    wait_for,
    wait_until_written,
)
from tests.support.asgi import FEED, call, chat_stream, get, host, listed, memory, recorded, subscribe
from tests.support.servers import eventually


@pytest.mark.parametrize(("method", "route"), [("GET", ""), ("GET", "/stats"), ("GET", "/export"), ("DELETE", "")])
async def test_the_calls_of_one_cause_are_found_with_no_look_at_the_rest(path, worker, monkeypatch, method, route):
    causes = [{"id": f"c{number // 2}"} for number in range(2000)]
    fill(path, [record(f"r{at}", started_at=float(at), cause=cause) for at, cause in enumerate(causes)])
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        (db := connect(*arguments, **options)).set_progress_handler(lambda: steps.append(1), 1)
        return db

    monkeypatch.setattr(sqlite3, "connect", counting)
    app = worker()
    steps.clear()
    assert (await call(app, method, f"{FEED}{route}?cause=c250")).status < 300
    assert 0 < len(steps) < 3 * len(causes)
    left = [one["id"] for one in await listed(app, "?cause=c250&cause=c0")]
    assert left == (["r0", "r1"] if method == "DELETE" else ["r0", "r1", "r500", "r501"])


async def test_stats_add_up_counts_that_overflow_sqlites_integers(path, worker):
    fill(path, [record(f"r{number}", tokens={"input": 2**53 - 1}) for number in range(1100)])
    assert (await get(worker(), "/stats")).json()["total"]["input_tokens"] == pytest.approx(1100 * 2**53)


async def test_only_the_list_stops_at_max_records(worker):
    app = worker(max_records=2)
    await ask(app, *"abcde")
    assert (await previews(app), await previews(app, "limit=4")) == (["d", "e"], list("bcde"))
    assert await previews(app, f"q={quote(json.dumps('a'))}") == ["a"]
    assert (await get(app, "/stats")).json()["total"]["count"] == (await get(app, "/export")).body.count(b"\n") == 5
    async with subscribe(app, "?include_existing=true&summary=true", connected=False) as subscriber:
        assert [event.record["preview"] for event in (await subscriber.until("connected"))[:-1]] == ["d", "e"]
    assert (await call(app, "DELETE", FEED)).headers["x-recorder-count"] == "5"
    assert await previews(app, "limit=9") == []


async def test_an_exchange_in_flight_is_listed_and_counted_with_the_stored(worker):
    go_on, (first, *rest) = asyncio.Event(), chat_stream("a")
    app = worker(host(first, go_on.wait, *rest))
    await ask(other := worker(), "stored")
    stop(other)
    asking = asyncio.create_task(ask(app, "under way"))

    async def is_listed():
        return await previews(app) == ["stored", "under way"]

    await eventually(is_listed)
    total = (await get(app, "/stats")).json()["total"]
    assert (total["completed"], total["in_flight"]) == (1, 1)
    assert await previews(app, f"before={(await listed(app))[1]['id']}") == ["stored"]
    go_on.set()
    await asking


async def test_a_feed_has_other_workers_records_and_resumes_after_a_restart(worker):
    one, other = worker(), worker()
    async with subscribe(one, "?summary=true") as subscriber:
        await ask(other, "a")
        event = await subscriber.next("new_request")
    await ask(other, "b", "c")
    stop(one)
    stop(other)
    async with subscribe(worker(), "?summary=true", {"last-event-id": event.id}) as subscriber:
        events = [event, await subscriber.next("new_request"), await subscriber.next("new_request")]
    assert [event.record["preview"] for event in events] == list("abc")


async def test_a_subscriber_is_told_what_another_worker_has_deleted(path, worker):
    fill(path, [record(id) for id in "abcdefg"])
    async with subscribe(worker(), "?updates=true") as subscriber:
        assert (await subscriber.next("held")).data["numbers"] == [[1, 7]]
        await call(worker(), "DELETE", f"{FEED}?id=a&id=c&id=d&id=g")
        assert (await subscriber.next("held")).data["numbers"] == [[2, 2], [5, 6]]


def test_it_is_read_on_trio(path):
    fill(path, [record("a")])
    recorder, app = recorded(database=path)

    async def read():
        async with recorder.subscribe() as new:
            wait_for(ask(app, "b"))
            with trio.fail_after(30):
                return [(await anext(new)).model, *(one.model for one in await recorder.records())]

    assert trio.run(read) == ["m", "unknown", "m"]
    stop(app)


async def test_reading_alone_changes_no_file_and_follows_a_writer(path, worker):
    fill(path, [record("a", started_at=1.0)])
    before, reader = all_bytes(path), read_only(path)
    assert len(await listed(reader)) == (await get(reader, "/stats")).json()["total"]["count"] == 1
    assert (await call(reader, "DELETE", FEED)).status == 405
    assert (await memory(reader))["database"]["read_only"]
    assert all_bytes(path) == before and list(path.parent.iterdir()) == [path]
    await ask(writer := worker(), "b")
    wait_until_written(writer)
    assert await previews(reader) == ["", "b"]
    stop(reader)


async def test_a_copy_with_a_log_and_no_index_is_read_whole(path, worker, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    app = worker()
    with open_read(path):
        await ask(app, "a")
        wait_until_written(app)
        assert await (await asyncio.create_subprocess_exec("cp", path, f"{path}-wal", copy)).wait() == 0
    before = all_bytes(copy / path.name)
    assert len(stored_in(copy / path.name)) == 1
    assert all_bytes(copy / path.name) == before


async def test_three_real_workers_share_one_file(path, workers):
    with workers({"ASGI_RECORDER_DATABASE": str(path)}) as server:
        for number in range(30):
            server.send(f"text {number}")
        await eventually(lambda: server.client.get(f"{FEED}/stats").json()["total"]["count"] == 30)
    assert sql(path, "SELECT count(DISTINCT preview), max(seq) FROM exchanges") == [(30, 30)]
