import asyncio
import concurrent.futures
import json
import time

import pytest

from asgi_recorder import Recorder, annotate
from asgi_recorder.client import Client
from tests.store.support import models, send, written
from tests.support.asgi import (
    DONE,
    FEED,
    call,
    chunk,
    get,
    host,
    listed,
    memory,
    question,
    shut_down,
    subscribe,
)
from tests.support.servers import eventually, wait_until
from tests.support.valkey import PASSWORD

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


async def test_any_worker_answers_for_all(worker):
    async def annotated(scope, receive, send):
        annotate(user="u", config={"threads": 2})
        await host(b'{"error":"no"}', status=429)(scope, receive, send)

    first, second = worker(), worker(annotated)
    await send(first, "ab")
    await call(second, body=question("needle 😀", "c"))
    await written(first), await written(second)
    groups = (await get(first)).json()
    assert groups == (await get(second)).json() and groups[2]["config"] == {"threads": 2}
    record = groups[2]["records"][0]
    assert (record["annotations"], record["error"], "response" in record) == ({"user": "u"}, '{"error":"no"}', False)
    assert (await get(first, f"/{record['id']}")).json() == record
    assert await models(first, "?q=NEEDLE&status=4xx") == "c"
    stats = (await get(first, "/stats")).json()
    assert (stats["total"]["count"], stats["recorder"]["scope"], stats["recorder"]["degraded"]) == (3, "shared", False)

    assert (await call(second, "DELETE", FEED + "?model=b")).status == 204
    assert await models(first) == await models(second) == await models(worker()) == "ac"


async def test_a_worker_reads_its_own_writes_at_once(worker):
    app = worker()
    for count in range(1, 20):
        await send(app, "a")
        assert await models(app) == "a" * count


async def test_a_feed_resumes_on_another_worker(worker):
    first, second = worker(), worker()
    async with subscribe(first) as subscriber:
        await send(second, "a")
        event = await subscriber.next("new_request")
    await send(first, "bc")
    async with subscribe(second, headers={"last-event-id": event.id}) as subscriber:
        await send(first, "d")
        assert [(await subscriber.next("new_request")).record["model"] for _ in "bcd"] == list("bcd")


async def test_live_tokens_are_the_workers_own_and_records_everyones(worker):
    finish = asyncio.Event()
    first, second = worker(host(chunk("a"), finish.wait, DONE)), worker()
    async with subscribe(first, "?live=true") as near, subscribe(second, "?live=true") as far:
        task = asyncio.create_task(call(first))
        await near.until("delta")
        assert (await models(first), await models(second)) == ("m", "")
        finish.set()
        await task
        assert await near.next("new_request") == await far.next("new_request")


async def test_an_unasked_worker_reads_nothing_and_one_reader_serves_all_subscribers(worker, valkey):
    def calls(command):
        return valkey.client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]

    app, other = worker(), worker()
    await send(app, "a" * 200)
    await shut_down(app)
    assert calls("evalsha") < 50 and not calls("xrange")
    async with subscribe(app) as one, subscribe(app) as two, subscribe(app) as three:
        before = calls("xrange")
        await send(other, "b")
        assert [(await each.next("new_request")).record["model"] for each in (one, two, three)] == ["b"] * 3
        assert calls("xrange") == before + 1


async def test_redis_itself_is_bounded(worker, valkey):
    await send(app := worker(max_records=3), "abcde")
    await written(app)
    assert await models(worker()) == "cde" and valkey.client.xlen("asgi-recorder:v1:records") == 3


async def test_old_records_leave_redis_with_no_worker_to_notice(worker, valkey):
    app = worker(max_age=1.5)
    await send(app, "a")
    await written(app)
    assert valkey.client.exists("asgi-recorder:v1:records")
    await eventually(lambda: not valkey.client.exists("asgi-recorder:v1:records"))
    await send(app, "b")
    assert await models(app) == "b"


async def test_prefixes_keep_services_apart_and_redact_comes_first(worker, valkey):
    def redact(record):
        record.request = "hidden"
        return record

    first, second = worker(redis_prefix="one", redact=redact), worker(redis_prefix="two")
    await send(first, "a", "secret")
    assert (await models(first), await models(second)) == ("a", "")
    assert {key[:7] for key in valkey.client.scan_iter()} == {b"one:v1:", b"two:v1:"}
    assert "secret" not in str(valkey.client.xrange("one:v1:records"))


async def test_a_stream_of_format_1_opens(worker, valkey):
    fields = {"id": "r-1", "model": "m", "started_at": 1.5, "state": "completed", "status_code": 200}
    entry = {"fields": json.dumps(fields), "request": "asked", "response": "said", "annotations": "{}", "config": "{}"}
    valkey.client.xadd("asgi-recorder:v1:records", entry, "1500-1")
    valkey.client.xadd("asgi-recorder:v1:records", {"foreign": "entry"}, "1500-2")
    valkey.client.zadd("asgi-recorder:v1:index", {"1500-1 2000 0123456789abcdef": 1})
    valkey.client.zadd("asgi-recorder:v1:models", {"0123456789abcdef 0000000000000001": 0})
    valkey.client.hset("asgi-recorder:v1:meta", mapping={"epoch": "e0", "seq": 2, "ms": 1500, "bytes": 2000})
    app = worker()
    derived = {"tokens": None, "cost": None, "reply_headers": {}, "run_id": None}
    assert await listed(app) == [fields | derived | {"request": "asked", "response": "said", "annotations": {}}]
    await send(app, "n")
    assert await models(app) == "mn"


@pytest.mark.parametrize("valkey", [DURABLE], indirect=True)
@pytest.mark.parametrize(("fail", "mend"), [("kill", "start"), ("pause", "resume")])
async def test_in_an_outage_records_wait_and_the_feed_says_so(worker, valkey, fail, mend, caplog):
    first, second = worker(), worker()
    async with subscribe(second) as subscriber:
        await send(first, "a")
        await subscriber.next("new_request")
        getattr(valkey, fail)()
        await send(first, "bcd")
        assert (await subscriber.next("degraded")).data == {"degraded": True}
        reply = await get(first)
        assert reply.headers["x-recorder-degraded"] == "true" and reply.json()[-1]["model"] == "d"
        assert (await memory(first))["queued"] == 3
        assert (await call(first, "DELETE", FEED)).status == 503
        async with subscribe(worker(), headers={"last-event-id": subscriber.connected.id}) as newcomer:
            assert newcomer.connected.data == {"status": "connected", "degraded": True}
            getattr(valkey, mend)()
            await written(first)
            await send(first, "e")
            for reader, expected in ((subscriber, "bcde"), (newcomer, "abcde")):
                events = [await reader.next() for _ in range(len(expected) + 1)]
                assert [event.data for event in events if event.name == "degraded"] == [{"degraded": False}]
                assert "".join(event.record["model"] for event in events if event.name != "degraded") == expected
    assert await models(second) == "abcde"
    assert "Redis cannot be used" in caplog.text and "Redis works again" in caplog.text and PASSWORD not in caplog.text


async def test_overflow_is_counted_and_shown_by_every_worker(worker, valkey):
    first, second = worker(max_bytes=20_000), worker()
    async with subscribe(second) as subscriber:
        valkey.pause()
        await send(first, "a" * 30)
        assert (await memory(first))["degraded"]
        valkey.resume()
        await written(first)
        lost = (await memory(first))["dropped"]["redis"]
        assert 10 < lost < 30 and (await memory(second))["dropped"]["redis"] == lost
        total = 0
        while total < 30:
            event = await subscriber.next()
            total += event.data["count"] if event.name == "dropped" else event.name == "new_request"
    assert total == 30 and len(await listed(second)) == 30 - lost


@pytest.mark.parametrize("snapshot", [False, True])
async def test_a_server_that_lost_records_starts_a_new_run_of_ids(worker, valkey, snapshot):
    app = worker()
    await send(app, "a")
    await written(app)
    if snapshot:
        valkey.client.save()
    await send(app, "bc")
    async with subscribe(app) as subscriber:
        valkey.kill()
        valkey.start()
        await send(app, "d")
        assert (await subscriber.until("dropped"))[-1].data == {"count": None}
        await written(app)
    assert await models(app) == ("ad" if snapshot else "d")


@pytest.mark.parametrize("url", ["http://u:hunter2@h", "redis://:hunter2@h:port", "redis://:hunter2@h?hunter2=1"])
def test_a_bad_url_names_the_keyword_and_not_the_password(url):
    with pytest.raises(ValueError, match="redis_url") as caught:
        Recorder(redis_url=url)
    assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None


@pytest.mark.parametrize("valkey", [DURABLE], indirect=True)
def test_uvicorn_workers_lose_and_repeat_nothing_while_the_server_is_killed_and_paused(valkey, workers):
    def texts(records):
        return sorted(int(json.loads(record.request)["messages"][0]["content"]) for record in records)

    def traffic(server):
        trouble = {
            50: valkey.kill,
            100: valkey.start,
            150: valkey.pause,
            200: lambda: time.sleep(2.5),
            250: valkey.resume,
        }
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for start in range(0, 300, 50):
                sent = pool.map(server.send, map(str, range(start, start + 50)))
                trouble.get(start, str)()
                list(sent)

    with workers({"ASGI_RECORDER_REDIS_URL": valkey.url}) as server, Client(server.url) as client:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            running = pool.submit(traffic, server)
            feed = client.follow(include_existing=True)
            followed = [next(feed) for _ in range(300)]
            feed.close()
            running.result()
        assert texts(followed) == list(range(300)) and len({record.instance for record in followed}) > 1
        wait_until(lambda: texts(client.records()) == list(range(300)))

        valkey.pause()
        server.send("300")
        server.process.terminate()
        wait_until(lambda: "Waiting for application shutdown" in server.output)
        valkey.resume()
        server.process.wait(30)
        assert valkey.client.xlen("asgi-recorder:v1:records") == 301 and PASSWORD not in server.output
