"""A server that is absent, stopped, full or killed costs no request, and every record is accounted for."""

import asyncio
import logging
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import psycopg
import pytest

from asgi_recorder import Recorder
from tests.store.postgres.test_hosts import has_one_in_flight, held
from tests.store.support import models, send, written
from tests.support.asgi import FEED, call, get, listed, memory, question, subscribe
from tests.support.postgres import PASSWORD, name_of, query
from tests.support.servers import eventually, free_port, wait_until


@pytest.fixture
def url(server):
    return server.new_database()


async def problem(app):
    return (await memory(app))["database"]["problem"]


async def test_a_start_up_and_its_requests_do_not_wait_for_a_server_that_never_answers(worker, server, url):
    """Its socket takes the connection, so a wait would last until the timeout, which is longer than the test's."""
    server.pause()
    try:
        await send(app := worker(database=f"{url}?connect_timeout=3600"), "abc")
    finally:
        server.resume()
    await written(app)
    assert await models(worker()) == "abc"


@pytest.mark.parametrize("harm", ["stop", "kill", "pause"])
async def test_records_wait_through_an_outage_and_arrive_once(worker, server, harm, caplog):
    await send(app := worker(), "ab")
    await written(app)
    async with subscribe(other := worker()) as subscriber:
        getattr(server, harm)()
        try:
            await send(app, "cd")
            assert await problem(other) and (await subscriber.next("degraded")).data == {"degraded": True}
            if harm != "pause":  # where each question would wait for its timeout
                assert (await get(app)).headers["x-recorder-degraded"] == "true" and await models(app) == "cd"
                assert (await call(app, "DELETE", FEED)).status == 503
        finally:
            server.resume() if harm == "pause" else server.start()
        assert [(await subscriber.until("new_request"))[-1].record["model"] for _ in "cd"] == ["c", "d"]
    await written(app)
    assert (await models(other), (await memory(other))["dropped"]["database"]) == ("abcd", 0)
    assert "cannot be used" in caplog.text and "works again" in caplog.text and PASSWORD not in caplog.text


async def test_what_finds_no_room_to_wait_is_counted_for_every_host(worker, server):
    await memory(app := worker(max_bytes=100_000))
    server.stop()
    try:
        assert await problem(app)
        await send(app, "m" * 100, "x" * 2000)
        assert 0 < (await memory(app))["queued"] < 30
    finally:
        server.start()
    await written(app)
    figures, own = await memory(worker()), (await memory(app))["dropped"]
    assert figures["dropped"]["database"] == own["database"] > 0 and figures["records"] + sum(own.values()) == 100


@pytest.mark.parametrize(("code", "words"), [("disk_full", "disk is full"), ("read_only_sql_transaction", "read-only")])
async def test_records_wait_while_the_server_refuses_writes_and_reading_goes_on(url, worker, code, words):
    await send(app := worker(), "a")
    await written(app)
    query(
        url,
        f"""CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {code}; END';
        CREATE TRIGGER refuse BEFORE INSERT ON asgi_recorder.contents EXECUTE FUNCTION refuse()""",
    )
    await send(app, "b")
    assert words in await eventually(lambda: problem(app)) and await models(app) == "ab"
    query(url, "DROP FUNCTION refuse CASCADE")
    await written(app)
    assert await models(worker()) == "ab" and not await problem(app)


async def test_a_batch_whose_answer_is_lost_counts_once(url, server, worker):
    """A relay cuts the connection when the server has committed, and the first record is then evicted."""

    def carry(source, target, cuts):
        with source, target:
            while (data := source.recv(2**16)) and not cuts(data):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def relay():
        while True:
            client = listener.accept()[0]
            upstream = socket.create_connection(("127.0.0.1", server.port))
            threads.submit(carry, client.dup(), upstream.dup(), lambda data: False)
            threads.submit(carry, upstream, client, lambda data: b'{"bytes"' in data and lost.acquire(blocking=False))

    lost = threading.Lock()
    with ThreadPoolExecutor(40) as threads, socket.create_server(("127.0.0.1", 0)) as listener:
        threads.submit(relay)
        try:
            app = worker(
                database=url.replace(str(server.port), str(listener.getsockname()[1])), max_records_per_model=1
            )
            await send(app, "mm")
            await written(app)
            figures = await memory(app)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.as_admin(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name_of(url)}'")
    assert lost.locked() and (figures["records"], figures["evicted"]) == (1, 1)


async def test_a_history_that_has_gone_back_or_gone_is_taken_for_a_new_one(url, worker):
    async with subscribe(app := worker()) as subscriber:
        await send(app, "abc")
        await subscriber.next("new_request"), await subscriber.next("new_request"), await subscriber.next("new_request")
        query(
            url,
            """DELETE FROM asgi_recorder.records WHERE seq > 1; DELETE FROM asgi_recorder.contents WHERE seq > 1;
            UPDATE asgi_recorder.store SET last_seq = 1, records = 1""",
        )
        assert (await subscriber.next("dropped")).data == {"count": None}
        assert (await subscriber.next("new_request")).record["model"] == "a"
        query(url, "DROP SCHEMA asgi_recorder CASCADE")
        await send(app, "d")
        assert (await subscriber.until("new_request"))[-1].record["model"] == "d"


async def test_the_calls_of_a_host_that_has_gone_are_shown_no_longer(url, worker):
    first, other = worker(held(release := asyncio.Event())), worker()
    running = asyncio.create_task(call(first))
    await eventually(lambda: has_one_in_flight(other))
    with psycopg.connect(url) as db:  # the lock keeps its host from renewing it
        db.execute("SELECT FROM asgi_recorder.store FOR UPDATE")
        query(url, "UPDATE asgi_recorder.writers SET seen_at = seen_at - 10")
        assert await listed(other) == []
    await eventually(lambda: has_one_in_flight(other))
    release.set()
    await running


def test_killing_the_server_and_a_worker_under_load_loses_only_what_that_worker_held(url, server, workers):
    sent, stop = [], threading.Event()

    def load(name):
        while not stop.is_set():
            text = f"{name}-{len(sent)}"
            try:
                service.send(text)
            except httpx2.TransportError:  # the worker that had it was killed
                sent.append((text, False))
            else:
                sent.append((text, True))

    def send_more():
        count = len(sent)
        wait_until(lambda: len(sent) > count + 60, 120)

    def stored():
        text = "request::json -> 'messages' -> 0 ->> 'content'"
        return query(url, f"SELECT seq, id, instance, {text} FROM asgi_recorder.exchanges ORDER BY seq")

    with workers({"ASGI_RECORDER_DATABASE": url}) as service, ThreadPoolExecutor(3) as threads:
        loads = [threads.submit(load, name) for name in "abc"]
        try:
            send_more()
            server.kill()
            send_more()
            server.start()
            send_more()
            assert all(is_answered for _, is_answered in sent)
            before_the_kill = {text for text, _ in sent}
            wait_until(lambda: before_the_kill <= {row[3] for row in stored()}, 120)
            victim = stored()[-1][2]
            assert psutil.Process(int(victim.rpartition(":")[2])).ppid() == service.process.pid
            psutil.Process(int(victim.rpartition(":")[2])).kill()
            held_at_most = {text for text, _ in sent} - before_the_kill
            send_more()
        finally:
            stop.set()
        [one.result() for one in loads]
        assert PASSWORD not in service.output
    rows = stored()
    texts = [row[3] for row in rows]
    assert [row[0] for row in rows] == list(range(1, len(rows) + 1)) and len(set(texts)) == len(texts)
    assert len({text for text, is_answered in sent if is_answered} - set(texts) - held_at_most) <= 3
    # A worker numbers its records, so none is missing before the last one that each has written.
    numbers = {}
    for _, id, instance, _ in rows:
        numbers.setdefault(instance, []).append(int(id.rpartition("-")[2]))
    assert all(sorted(own) == list(range(1, len(own) + 1)) for name, own in numbers.items() if name != victim)
    assert query(url, "SELECT records, dropped FROM asgi_recorder.store") == [(len(rows), 0)]
    assert "a-1" not in server.log


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda url: re.sub(r":\d+/", f":{free_port()}/", url), "cannot be reached"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}2"), "refuses the user or the password"),
        (lambda url: f"{url}_none", "no such database"),
        (lambda url: f"{url.replace(f':{PASSWORD}', '')}?password={PASSWORD}&sslmode=require", "no TLS"),
    ],
)
async def test_a_problem_is_named_and_the_password_is_not(url, worker, cli, change, words, caplog):
    caplog.set_level(logging.DEBUG)
    app = worker(database=change(url))
    assert words in await problem(app)
    async with subscribe(app, "?updates=true") as subscriber:
        shown = [subscriber.raw, *[(await get(app, route)).body for route in ("/stats", "", "/runs", "/ui")]]
    shown += [(await call(app, "DELETE", FEED)).body, repr(worker.recorders), caplog.text]
    for command in (["list", "--file"], ["delete", "--all", "--database"], ["view", "--port", free_port()]):
        result = await asyncio.to_thread(cli, *command, change(url))
        assert result.code == 1 and words in result.err and result.err.count("\n") == 1, result
        shown.append(result.err)
    assert words in caplog.text and PASSWORD not in str(shown)


@pytest.mark.parametrize("rest", ["@127.0.0.1/x", "/x@127.0.0.1/x", "%zz@127.0.0.1/x", "/x", "@127.0.0.1/x?bad=1"])
def test_a_url_that_would_be_misread_is_refused_without_its_password(rest):
    password = "hunter2" + "@hunter2" * rest.endswith(".1/x") * rest.startswith("@")
    with pytest.raises(ValueError, match="valid postgresql:// URL") as caught:
        Recorder(database=f"postgresql://ann:{password}{rest}")
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


async def test_an_encoding_that_cannot_hold_all_text_is_refused(server, worker):
    app = worker(database=server.new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    await call(app, body=question("😀"))
    await written(app)
    assert "must be UTF8" in await problem(app) and (await memory(app))["dropped"]["database"] == 1
