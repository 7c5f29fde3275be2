"""With `updates=true` a subscriber can keep a true copy of the list."""

import asyncio
import contextlib

import pytest

from asgi_recorder import annotate
from asgi_recorder._web import updates
from tests.support.asgi import DONE, FEED, call, chunk, get, host, listed, question, recorded, subscribe
from tests.support.valkey import Valkey

UPDATES = "?updates=true&summary=true&live=true"


@pytest.fixture
def sweeping(monkeypatch):
    monkeypatch.setattr(updates, "_SWEEP_SECONDS", 0.01)


@pytest.fixture
def never_sweeping(monkeypatch):
    monkeypatch.setattr(updates, "_SWEEP_SECONDS", 3600)


async def held(subscriber):
    return (await subscriber.until("held"))[-1].data


@contextlib.asynccontextmanager
async def in_flight(query="", **options):
    """A subscriber that has been told of one exchange, and the event that lets that end."""
    finish = asyncio.Event()
    _, app = recorded(host(chunk("a"), finish.wait, DONE), **options)
    async with subscribe(app, UPDATES + query) as subscriber:
        await held(subscriber)
        task = asyncio.create_task(call(app))
        await subscriber.until("request_started")
        yield app, subscriber, finish
        finish.set()
        await task


async def test_it_begins_with_whose_records_these_are_and_which_are_held():
    _, app = recorded(max_records=2, keepalive=7)
    for _ in range(3):
        await call(app)
    async with subscribe(app, UPDATES) as subscriber:
        assert await held(subscriber) == {"numbers": [[2, 3]], "ids": []}
    instance = (await listed(app))[0]["instance"]
    assert subscriber.connected.data == {
        "status": "connected",
        "instance": instance,
        "scope": "process",
        "keepalive": 7,
    }


async def test_a_deletion_is_told_at_once_and_only_to_those_that_asked(never_sweeping):
    _, app = recorded()
    for model in "aababba":
        await call(app, body=question(model=model))
    async with subscribe(app, UPDATES) as subscriber, subscribe(app, "?live=true") as plain:
        await held(subscriber)
        reply = await call(app, "DELETE", f"{FEED}?model=b")
        assert (await held(subscriber))["numbers"] == [[1, 2], [4, 4], [7, 7]]
        await call(app)
        await plain.next("request_started")
    assert reply.headers["x-recorder-count"] == "3"
    assert reply.headers["x-recorder-instance"] == subscriber.connected.data["instance"]


async def test_a_deletion_by_another_worker_is_told(never_sweeping, tmp_path):
    with Valkey(tmp_path) as valkey:
        (_, one), (_, other) = recorded(redis_url=valkey.url), recorded(redis_url=valkey.url)
        async with subscribe(one, UPDATES) as subscriber:
            for model in "ab":
                await call(other, body=question(model=model))
                await subscriber.until("new_request")
            await call(other, "DELETE", f"{FEED}?model=a")
            assert (await held(subscriber))["numbers"] == [[2, 2]]


async def test_records_that_grow_too_old_are_told_with_no_traffic(sweeping):
    _, app = recorded(max_age=0.2)
    async with subscribe(app, UPDATES) as subscriber:
        await held(subscriber)
        await call(app)
        assert (await held(subscriber))["numbers"] == []


async def test_an_exchange_that_ends_outside_the_filters_is_told_at_once(never_sweeping):
    async with in_flight("&state=in_flight") as (_, subscriber, finish):
        finish.set()
        assert (await held(subscriber))["ids"] == []


async def test_an_exchange_that_is_deleted_in_flight_is_told_at_once(never_sweeping):
    async with in_flight() as (app, subscriber, _):
        await call(app, "DELETE", FEED)
        assert await held(subscriber) == {"numbers": [], "ids": []}


async def test_an_exchange_that_redact_drops_is_told(sweeping):
    async with in_flight(redact=lambda record: None) as (_, subscriber, finish):
        finish.set()
        assert await held(subscriber) == {"numbers": [], "ids": []}


async def test_an_exchange_that_ends_while_redis_is_away_does_not_stay_in_flight(sweeping, tmp_path):
    with Valkey(tmp_path) as valkey:
        async with in_flight(redis_url=valkey.url) as (_, subscriber, finish):
            valkey.kill()
            finish.set()
            while (await subscriber.until("updated"))[-1].record["state"] != "completed":
                pass
            valkey.start()
            assert (await subscriber.until("new_request"))[-1].record["state"] == "completed"


async def test_an_exchange_that_comes_to_match_in_flight_is_sent(sweeping):
    go_on = asyncio.Semaphore(0)

    async def note():
        annotate(user="u1")

    _, app = recorded(host(chunk("a"), go_on.acquire, note, go_on.acquire, DONE))
    async with subscribe(app, f"{UPDATES}&annotation.user=u1") as subscriber, subscribe(app, "?live=true") as other:
        task = asyncio.create_task(call(app))
        await other.until("delta")
        go_on.release()
        assert (await subscriber.until("updated"))[-1].record["state"] == "in_flight"
        go_on.release()
        await task


async def test_an_export_says_how_many_records_it_found():
    _, app = recorded()
    await call(app)
    (record,) = await listed(app)
    replies = [await get(app, f"/export?id={id}&id=gone") for id in (record["id"], "lost")]
    assert [reply.headers["x-recorder-count"] for reply in replies] == ["1", "0"]


@pytest.mark.parametrize("base_url", ["http://llm/llm", "http://llm/llm/", "http://llm"])
async def test_a_root_path_is_in_an_exported_address_once(base_url):
    _, app = recorded()
    await call(app, target="/llm/v1/chat/completions", root_path="/llm")
    reply = await call(app, "GET", f"/llm{FEED}/export?format=curl&base_url={base_url}", root_path="/llm")
    assert reply.body.startswith(b"curl http://llm/llm/v1/chat/completions ")
