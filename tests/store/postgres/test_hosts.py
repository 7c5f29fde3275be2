"""Many hosts have one history, with or without a pooler between them and the server."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from asgi_recorder import annotate, annotated
from tests.records.test_seen_twice import ONE_DOLLAR, PRICES
from tests.store.support import models, send, written
from tests.support.asgi import FEED, call, chat_reply, chat_stream, get, host, listed, memory, question, subscribe
from tests.support.postgres import USER, all_text, name_of, pgbouncer, query, shared_server
from tests.support.runs import agent_run, play, provider
from tests.support.servers import eventually


def held(release, **notes):
    """A host whose reply waits."""
    first, *rest = chat_stream("a", "b")

    async def app(scope, receive, send):
        annotate(**notes)
        await host(first, release.wait, *rest)(scope, receive, send)

    return app


async def states(app, query=""):
    return [record["state"] for record in await listed(app, query)]


async def has_one_in_flight(app):
    return await states(app) == ["in_flight"]


@pytest.mark.parametrize("has_pooler", [False, True])
async def test_ten_workers_that_start_together_make_the_tables_once(url, worker, has_pooler, caplog):
    async def use(place):
        with ThreadPoolExecutor(10) as threads:
            apps = list(threads.map(lambda _: worker(database=place), range(10)))
        await asyncio.gather(*(send(app, str(number)) for number, app in enumerate(apps)))
        await asyncio.gather(*map(written, apps))
        assert sorted(await models(apps[0])) == list("0123456789")
        assert len((await get(apps[1], "/runs")).json()) == (await get(apps[2], "/stats?q=hi")).json()["total"]["count"]

    if has_pooler:
        with pgbouncer(shared_server(), url, connections=1) as pooled:
            await use(pooled)
            assert "ERROR" not in caplog.text
    else:
        await use(url)
        assert "ERROR" not in caplog.text
    assert query(url, "SELECT version FROM asgi_recorder.migrations") == [(1,)]
    assert query(url, "SELECT DISTINCT schemaname FROM pg_tables WHERE tableowner = %s", USER) == [("asgi_recorder",)]


async def test_one_connection_is_enough(url, worker, caplog):
    shared_server().as_admin(f"ALTER DATABASE {name_of(url)} CONNECTION LIMIT 1")
    await memory(app := worker())
    async with subscribe(app) as subscriber:
        await send(app, "abc")
        replies = await asyncio.gather(*(get(app, route) for route in ("", "/runs", "/stats?by=day", "?q=hi") * 3))
        assert [(await subscriber.next("new_request")).record["model"] for _ in "abc"] == list("abc")
    assert {reply.status for reply in replies} == {200} and "ERROR" not in caplog.text


async def test_a_schema_that_was_made_for_the_user_is_enough(url, worker):
    server, name = shared_server(), name_of(url)
    server.as_admin(f"ALTER DATABASE {name} OWNER TO admin")
    await send(app := worker(), "a")
    assert "must own the schema" in (await memory(app))["database"]["problem"]
    server.as_admin(f"CREATE SCHEMA asgi_recorder AUTHORIZATION {USER}", name)
    await written(app)
    assert await models(worker()) == "a"


async def test_a_cursor_misses_nothing_while_writers_commit_in_any_order(url, worker):
    """A trigger makes each commit take its own time."""
    reader, writers = worker(), [worker() for _ in range(4)]
    await memory(reader)
    query(
        url,
        """CREATE FUNCTION asgi_recorder.wait() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(random() / 100); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON asgi_recorder.records INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION asgi_recorder.wait()""",
    )

    async def write(app):
        for _ in range(10):
            await send(app, "mmm")
            await written(app)

    async with subscribe(reader, connected=False) as subscriber:
        cursor, events = (await subscriber.next("connected")).id, []
    threads = [threading.Thread(target=asyncio.run, args=(write(app),)) for app in writers]
    for thread in threads:
        thread.start()
    while len(events) < 120:
        async with subscribe([reader, *writers][len(events) % 5], headers={"last-event-id": cursor}) as subscriber:
            events += [await subscriber.next("new_request") for _ in range(8)]
        cursor = events[-1].id
    for thread in threads:
        thread.join()
    assert [int(event.id.rpartition("-")[2]) for event in events] == list(range(1, 121))
    assert {event.record["id"] for event in events} == {record["id"] for record in await listed(reader)}


async def test_a_run_over_several_hosts_is_one_run_and_a_new_host_links_nothing_again(url, worker):
    hosts = [worker(provider) for _ in range(3)]
    for number, exchange in enumerate(agent_run(0, 6, size=0.02)):
        await play(hosts[number % 3], [exchange])
    await asyncio.gather(*map(written, hosts))
    (run,) = (await get(hosts[0], "/runs")).json()
    versions = "SELECT seq, xmin::text FROM asgi_recorder.links ORDER BY seq"
    before = query(url, versions)
    whole = (await get(worker(), f"/runs/{run['id']}")).json()
    assert (run["count"], len(whole["conversations"]), len(before)) == (6, 1, 6) and query(url, versions) == before


async def test_a_call_in_flight_shows_on_another_host_until_its_record_takes_its_place(url, worker):
    first, other = worker(held(release := asyncio.Event(), tenant="acme", run_id="job")), worker()
    async with subscribe(other, "?live=true&updates=true") as subscriber:
        running = asyncio.create_task(call(first, body=question("a\0b")))
        started = (await subscriber.until("request_started"))[-1].record
        assert (started["state"], started["request"]) == ("in_flight", question("a\0b").decode())
        assert await states(other, "?annotation.tenant=acme") == await states(first) == ["in_flight"]
        assert await states(other, "?annotation.tenant=other") == []
        assert (await get(other, f"/{started['id']}")).json() == started
        assert (await get(other, "/stats")).json()["total"]["in_flight"] == 1
        assert [(run["id"], run["state"]) for run in (await get(other, "/runs")).json()] == [("job", "in_flight")]
        release.set()
        await running
        assert (await subscriber.until("new_request"))[-1].record["id"] == started["id"]
    assert await states(other) == ["completed"] and not query(url, "SELECT FROM asgi_recorder.in_flight")


async def test_another_host_shows_of_a_call_in_flight_only_what_its_reader_may_see(url, worker):
    release = asyncio.Event()
    hosts = worker(held(release, tenant="acme")), worker(held(release, tenant="rival"), redact=lambda record: record)
    running = [
        asyncio.create_task(call(app, body=question(text)))
        for app, text in zip(hosts, ("x" * 99_000, "secret"), strict=True)
    ]
    await eventually(lambda: len(query(url, "SELECT FROM asgi_recorder.in_flight")) == 2 if has_tables(url) else False)
    (shown,) = await listed(worker(authorize=lambda request: {"annotation.tenant": "acme"}, allow_local=False))
    assert shown["truncated"] and len(shown["request"]) < 20_000 and "secret" not in all_text(url)
    assert await listed(worker(authorize=lambda request: {"annotation.tenant": "none"}, allow_local=False)) == []
    release.set()
    await asyncio.gather(*running)


def has_tables(url):
    return query(url, "SELECT to_regclass('asgi_recorder.in_flight')") != [(None,)]


async def test_a_call_that_another_host_deletes_in_flight_is_never_stored(url, worker):
    first, other = worker(held(release := asyncio.Event())), worker()
    running = asyncio.create_task(call(first, body=question("erase-me")))
    await eventually(lambda: has_one_in_flight(other))
    assert (await call(other, "DELETE", f"{FEED}?limit=1")).headers["x-recorder-count"] == "1"
    assert await listed(other) == [] and "erase-me" not in all_text(url)
    release.set()
    await running
    await written(first)
    assert await listed(first) == [] and "erase-me" not in all_text(url)


async def test_a_call_that_is_erased_before_it_is_shown_never_is(url, worker):
    release, other = asyncio.Event(), worker()
    hosts = worker(held(release, user="ann")), worker(held(release, user="bob"))
    await memory(other)
    running = [asyncio.create_task(call(hosts[0], body=question("erase-me")))]
    await eventually(lambda: has_one_in_flight(hosts[0]))
    await call(other, "DELETE", f"{FEED}?annotation.user=ann")
    running += [asyncio.create_task(call(app)) for app in (hosts[1], hosts[0])]

    async def shows_the_later_calls():
        return len(await listed(other)) >= 2

    await eventually(shows_the_later_calls)
    assert await states(other) == ["in_flight"] * 2 and "erase-me" not in all_text(url)
    release.set()
    await asyncio.gather(*running)


@pytest.mark.parametrize("skew", [0, -0.1])
async def test_a_call_that_two_hosts_write_at_the_same_moment_counts_once(url, worker, skew):
    def as_on(name, direction, shift, duration_ms):
        def redact(record):
            record.instance, record.direction, record.duration_ms = f"{name}:1", direction, duration_ms
            record.started_at = 10 * int(json.loads(record.request)["user"]) + shift
            return record

        return worker(host(json.dumps(ONE_DOLLAR).encode()), prices=PRICES, redact=redact)

    hosts = as_on("a", "outbound", 0, 50), as_on("b", "inbound", 0.001 + skew, 40)
    await asyncio.gather(*map(memory, hosts))
    with psycopg.connect(url) as db:  # both batches wait for the lock
        db.execute("SELECT FROM asgi_recorder.store FOR UPDATE")
        for number in range(1, 6):
            await asyncio.gather(*(call(app, body=question(user=str(number))) for app in hosts))
        await eventually(lambda: len(query(url, "SELECT FROM pg_locks WHERE NOT granted")) == 2)
    await call(hosts[1], body=question(user="6"))
    await asyncio.gather(*map(written, hosts))
    assert sorted(record["cost"] for record in await listed(hosts[0])) == [0] * 5 + [1] * 6


async def test_any_text_is_stored_filtered_and_grouped(worker):
    odd = ["a\0b", "a\x0100b", 'a"\\{b},', "😀 %s ? NULL"]
    app = worker(host(chat_reply()))
    for text in odd:
        with annotated(**{"run_id": text, text: text}):
            await call(app, body=question(text, text))
    await written(app)
    reader = worker.recorders[0]
    for text in odd:
        for filters in ({"model": text}, {"run_id": [text, "none"]}, {"annotation": {text: text}}):
            assert [record.model for record in await reader.records(**filters)] == [text], filters
    assert [record.model for record in await reader.records(q="%s ? null")] == odd[-1:]
    groups = (await get(app, "/stats?by=model&by=annotation.a%00b")).json()["groups"]
    assert sorted(tuple(group["key"].values()) for group in groups) == sorted(
        zip(odd, [odd[0], *[None] * 3], strict=True)
    )
    assert [run["id"] for run in (await get(app, "/runs")).json()] == odd
