"""The feed over a database: across workers and restarts, and as the memory store would answer."""

import asyncio
import json
import random
import sqlite3
import tracemalloc
from urllib.parse import quote

import pytest
import trio

from asgi_recorder import Recorder
from asgi_recorder._record.search import Phrase
from asgi_recorder._store.sqlite import selection, stats, store, word_order
from asgi_recorder._store.sqlite.backend import load
from tests.store.sqlite.support import (
    all_bytes,
    ask,
    open_read,
    previews,
    read_only,
    record,
    sql,
    stop,
    stored_in,
    wait_until_written,
)
from tests.support.asgi import FEED, call, chat_stream, get, host, listed, memory, recorded, subscribe
from tests.support.servers import eventually


def varied_records(count):
    rng = random.Random(0)
    phrases = ["Straße 5", "100% sure_", "two\nlines", "你好世界", 'say "hi"', "Привет", "plain WORDS", "words plain"]
    for number in range(count):
        filler = rng.choice(["", "lorem ipsum " * 900, "x" * 8178, "语" * 5000])
        text = json.dumps({"text": filler + rng.choice(phrases) + filler[:3000]}, ensure_ascii=rng.random() < 0.5)
        has_failed = rng.random() < 0.2
        yield record(
            f"r{number}",
            model=rng.choice(["a", "b", "é", "Z"]),
            request=rng.choice(["", "", "\0"]) + text,
            response=None if has_failed else json.dumps(rng.choice(phrases)),
            error='{"error":"too many"}' if has_failed else None,
            state="failed" if has_failed else "completed",
            status_code=429 if has_failed else 200,
            started_at=1_790_000_000.123456 + rng.randrange(count // 2),
            duration_ms=round(rng.uniform(1, 900), 3),
            ttft_ms=rng.choice([None, rng.randrange(9) / 2]),
            tokens=rng.choice([None, {"input": rng.randrange(999), "output": 7, "cached": None}]),
            cost=rng.choice([None, 0.25]),
            run_id=rng.choice([None, "one", "two"]),
            trace_id=rng.choice([None, "t"]),
            cause=[None, {"id": "r1", "method": "GET"}, {"id": "7"}, {"id": 7}, {}][number % 5],
            annotations=rng.choice([{}, {"user": "ann"}, {"user": 7, "ok": True}]),
        )


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(store, "WINDOW_RECORDS", 7)
    monkeypatch.setattr(stats, "_RUN_VALUES", 4)
    monkeypatch.setattr(stats, "_MAX_RUNS_IN_MEMORY", 3)
    monkeypatch.setattr(selection, "WINDOW_RECORDS", 7)
    monkeypatch.setattr(selection, "_MAX_KEPT_ROWS", 10)


async def test_every_filter_gives_what_the_memory_store_gives(path, worker, small_pages):
    records = list(varied_records(60))
    load(str(path), records)
    recorder, expected = recorded()
    for stored in records:
        recorder._parts.store.add(stored)
    app = worker()
    phrases = [
        "STRASSE",
        "0% sure_",
        "0%s",
        "two lines",
        "好世",
        '"hi"',
        "привет",
        "plain words",
        "xplain",
        "many",
        "no",
    ]
    queries = [
        *("", "limit=1", "limit=23", "model=é", "model=a&model=Z&limit=9", "status=4xx", "state=completed&api=other"),
        *("run_id=one", "run_id=one&model=b", "trace_id=t", "direction=outbound", "id=r3&id=r40&id=none"),
        *("cause=r1", "cause=7&model=a", "cause=r1&cause=7&limit=9", "cause=r1&run_id=one", "cause=none"),
        *("annotation.user=ann", "annotation.user=7&annotation.ok=true", "q=lorem&q=words&limit=5"),
        *("since=1790000010.123456&until=1790000020.123456", "before=r17", "before=r50&limit=4&model=a"),
        *(f"q={quote(phrase)}" for phrase in phrases),
    ]
    for query in queries:
        for route in ("?summary=true&",) if query.startswith("q=") else ("?", "?summary=true&", "/export?"):
            assert (await get(app, route + query)).body == (await get(expected, route + query)).body, route + query
        ours, theirs = [(await get(one, f"/stats?{query}")).json() for one in (app, expected)]
        assert (ours["total"], ours["models"]) == (theirs["total"], theirs["models"]), query


def test_the_quick_test_of_word_order_never_rules_out_a_match():
    rng, matches = random.Random(0), 0
    words = ["abc", "The", "n", "tot", "u00e9", "0", "Straße", "pass", "naïve", "nai\u0308ve", "世界", '"q"', "C:\\new"]
    gaps = [" ", " ", "\n", "\r\n\t", "\xa0", "\u3000", " " * 40, "\n" * 17, "", ", ", '": ']
    for _ in range(2000):
        parts = [part for _ in range(8) for part in (rng.choice(words), rng.choice(gaps))]
        body = "".join(parts)
        start = rng.randrange(len(body))
        phrase = Phrase(body[start : start + rng.randrange(1, 70)].upper())
        for _ in range(rng.randrange(4)):
            body = json.dumps({"text": body}, ensure_ascii=rng.random() < 0.5)
            body = body.replace("\\\\", "\\u005C") if rng.random() < 0.2 else body
        if phrase.is_in(body.encode()):
            matches += 1
            assert word_order.pattern_of(phrase).search(body.encode().lower()), (phrase.text, body)
    assert matches > 1000
    assert not word_order.pattern_of(Phrase("a b c")).search(rb"a b\nd b c")


@pytest.mark.parametrize(("method", "route"), [("GET", ""), ("GET", "/stats"), ("GET", "/export"), ("DELETE", "")])
async def test_the_calls_of_one_cause_are_found_with_no_look_at_the_rest(path, worker, monkeypatch, method, route):
    causes = [{"id": f"c{number // 2}"} for number in range(1000)]
    load(str(path), [record(f"r{at}", started_at=float(at), cause=cause) for at, cause in enumerate(causes)])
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
    load(str(path), [record(f"r{number}", tokens={"input": 2**53 - 1}) for number in range(1100)])
    assert (await get(worker(), "/stats")).json()["total"]["input_tokens"] == pytest.approx(1100 * 2**53)


@pytest.mark.parametrize("has_database", [True, False])
async def test_before_pages_backwards_through_records_that_started_together(path, worker, has_database):
    app = worker() if has_database else recorded()[1]
    for number in range(10):
        app._recorder._parts.store.add(record(f"r{number}", started_at=float(number // 4)))
    pages = [await listed(app, "?limit=3")]
    while pages[-1]:
        pages.append(await listed(app, f"?limit=3&before={pages[-1][0]['id']}"))
    assert ["".join(one["id"][1] for one in page) for page in pages] == ["789", "456", "123", "0", ""]
    async with subscribe(app, "?include_existing=true&limit=2&before=r5", connected=False) as subscriber:
        assert [event.record["id"] for event in (await subscriber.until("connected"))[:-1]] == ["r3", "r4"]
    for route in ("?before=none", "/stream?before=none", "/stats?before=none", "?until=soon"):
        reply = await get(app, route)
        assert (reply.status, reply.json()["error"]["param"]) == (400, route.partition("?")[2].partition("=")[0])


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
    load(str(path), [record(id) for id in "abcdefg"])
    async with subscribe(worker(), "?updates=true") as subscriber:
        assert (await subscriber.next("held")).data["numbers"] == [[1, 7]]
        await call(worker(), "DELETE", f"{FEED}?id=a&id=c&id=d&id=g")
        assert (await subscriber.next("held")).data["numbers"] == [[2, 2], [5, 6]]


async def test_a_readers_memory_does_not_grow_with_the_file(path, worker, monkeypatch):
    monkeypatch.setattr(store, "WINDOW_RECORDS", 100)
    monkeypatch.setattr(selection, "WINDOW_RECORDS", 100)
    monkeypatch.setattr(selection, "_MAX_KEPT_ROWS", 100)
    monkeypatch.setattr("asgi_recorder._store.sqlite.in_memory._MAX_CACHE_BYTES", 1)

    async def forget(message):
        message["body"] = b""

    async def peak(count):
        load(str(path), (record(f"r{number}", started_at=number) for number in range(count)))
        app = worker()
        tracemalloc.start()
        for route in ("/export", "/stats", "?limit=9999&summary=true"):
            await get(app, route, on_send=forget)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    await peak(1)
    few, many = await peak(400), await peak(1600)
    assert (many - few) / 1200 < 150  # to hold a row of each would take 300 bytes


def test_it_is_read_on_trio(path):
    load(str(path), [record("a")])
    recorder = Recorder(database=path)

    async def read():
        async with recorder.subscribe() as new:
            recorder._parts.store.add(record("b"))
            with trio.fail_after(30):
                return [(await anext(new)).id, *(one.id for one in await recorder.records())]

    assert trio.run(read) == ["b", "a", "b"]
    recorder._parts.flush()


async def test_reading_alone_changes_no_file_and_follows_a_writer(path, worker):
    load(str(path), [record("a", started_at=1.0)])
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
