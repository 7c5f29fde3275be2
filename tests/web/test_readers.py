"""Readers that read nothing are within limits, share what they hold, and keep nobody else out for long."""

import asyncio
import contextlib
import json
import tracemalloc

import pytest

from asgi_recorder._store import hub
from asgi_recorder._web import budget
from tests.support.asgi import DONE, call, chunk, get, host, listed, question, recorded, subscribe
from tests.support.servers import eventually

MIB = 2**20
LARGE = question("some words " * 100_000)
ROUTES = [
    "/export?id={id}",
    "/export?format=markdown&id={id}",
    "?id={id}",
    "/{id}",
    "/{id}/turns",
    "/stream?full=true&include_existing=true&id={id}",
]


@contextlib.asynccontextmanager
async def stalled(app, routes):
    """Readers whose sends block. Yields their tasks, and the event that lets them read on."""
    go_on, leave, blocked = asyncio.Event(), asyncio.Event(), []

    async def block(message):
        if message.get("body") and not go_on.is_set():
            blocked.append(asyncio.current_task())
            await go_on.wait()

    tasks = [asyncio.create_task(get(app, route, on_send=block, leave=leave)) for route in routes]
    try:
        yield tasks, blocked, go_on
    finally:
        leave.set()
        await asyncio.gather(*tasks)


async def with_large_records(count, app=None):
    _, app = recorded(app)
    for _ in range(count):
        await call(app, body=LARGE)
    return app, [record["id"] for record in await listed(app, "?summary=true")]


@contextlib.contextmanager
def traced():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0] / MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("route", ROUTES)
async def test_readers_of_one_record_share_it(route):
    app, (id,) = await with_large_records(1)
    with traced() as held_mib:
        async with stalled(app, [route.format(id=id)] * 60) as (_, blocked, _):
            await eventually(lambda: len(blocked) == 60)
            assert held_mib() < 24  # a copy each would be 63


@pytest.mark.parametrize("route", ROUTES[:-1])
async def test_readers_of_different_records_wait_for_room_and_then_get_theirs_whole(route, monkeypatch):
    monkeypatch.setattr(budget, "_LEAST_BUDGET", 0)
    _, app = recorded(max_bytes=8 * MIB)
    for _ in range(6):
        await call(app, body=LARGE)
    routes = [route.format(id=record["id"]) for record in await listed(app, "?summary=true")]
    async with stalled(app, routes) as (tasks, blocked, go_on):
        await eventually(lambda: len(blocked) == 4)
        assert len(await listed(app, "?summary=true")) == 6  # what is small does not wait
        assert len(blocked) == 4
        go_on.set()
        bodies = [reply.body for reply in await asyncio.gather(*tasks)]
    assert bodies == [(await get(app, route)).body for route in routes]


async def test_copies_of_a_record_in_flight_are_within_the_budget_too():
    finish = asyncio.Event()
    _, app = recorded(host(chunk("a"), finish.wait, DONE))
    exchange = asyncio.create_task(call(app, body=LARGE))
    await eventually(lambda: listed(app))
    async with stalled(app, ["/export"] * 60) as (_, blocked, _):
        await eventually(lambda: len(blocked) >= 31)
        await listed(app, "?summary=true")
        assert len(blocked) == 31
    finish.set()
    await exchange


async def test_a_stalled_reader_is_cut_off_only_when_its_memory_is_needed(monkeypatch):
    monkeypatch.setattr(budget, "STALLED_SECONDS", 0)
    app, ids = await with_large_records(32)
    async with stalled(app, [f"/export?id={id}" for id in ids[:31]]) as (tasks, blocked, _):
        await eventually(lambda: len(blocked) == 31)
        assert not any(task.done() for task in tasks)
        assert (await get(app, f"/{ids[31]}")).json()["request"] == LARGE.decode()
        (cut,) = await eventually(lambda: [task for task in tasks if task.done()])
    assert b"" not in cut.result().chunks  # it does not end as a whole reply does


async def test_one_reply_too_many_gets_503_until_another_has_stalled_for_long(monkeypatch):
    _, app = recorded()
    async with stalled(app, ["/stats"] * budget.MAX_REPLIES) as (tasks, blocked, _):
        await eventually(lambda: len(blocked) == len(tasks))
        monkeypatch.setattr(budget, "STALLED_SECONDS", 3600)
        refused = await get(app, "/export")
        assert (refused.status, refused.headers["retry-after"]) == (503, "5")
        assert "128 replies" in refused.json()["error"]["message"]
        async with subscribe(app):
            monkeypatch.setattr(budget, "STALLED_SECONDS", 0)
        assert (await get(app)).body == b"[]"
        await eventually(lambda: sum(task.done() for task in tasks) == 1)


async def test_a_reader_that_stalls_at_the_last_message_gives_up_its_place_too(monkeypatch):
    monkeypatch.setattr(budget, "MAX_REPLIES", 1)
    monkeypatch.setattr(budget, "STALLED_SECONDS", 0)
    _, app = recorded()
    at_the_end = asyncio.Event()

    async def block(message):
        if message.get("body") == b"":
            at_the_end.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(get(app, on_send=block))
    await at_the_end.wait()
    assert (await get(app)).status == 200
    await task


async def test_a_shared_record_reaches_only_those_whose_filters_it_passes():
    app, _ = await with_large_records(1)
    route = "?full=true&include_existing=true"
    async with stalled(app, [f"/stream{route}"]) as (_, blocked, _):
        await eventually(lambda: blocked)
        async with subscribe(app, f"{route}&model=other") as other:
            assert b"existing_request" not in other.raw


async def test_a_delta_is_encoded_once_for_all_watchers(monkeypatch):
    encoded, original = [], hub._encode
    monkeypatch.setattr(hub, "_encode", lambda event: encoded.append(event["text"]) or original(event))
    step = asyncio.Semaphore(0)
    _, app = recorded(host(chunk("a"), step.acquire, chunk("b"), step.acquire, DONE))
    async with contextlib.AsyncExitStack() as stack:
        watchers = [await stack.enter_async_context(subscribe(app, "?live=true")) for _ in range(5)]
        task = asyncio.create_task(call(app))
        for text in "ab":
            assert [(await watcher.until("delta"))[-1].data["text"] for watcher in watchers] == [text] * 5
            step.release()
        await task
    assert encoded == ["a", "b"]


async def test_a_stalled_watcher_is_told_of_its_gap_and_costs_the_others_no_text():
    step = asyncio.Semaphore(0)
    pieces = [f"{number} " + "word " * 1500 for number in range(50)]
    _, app = recorded(host(*(part for piece in pieces for part in (step.acquire, chunk(piece))), DONE))
    async with subscribe(app, "?live=true&full=true") as slow, subscribe(app, "?live=true") as quick:
        slow.reading.clear()
        task = asyncio.create_task(call(app))
        for piece in pieces:
            if piece == pieces[-1]:
                slow.reading.set()
                # A delta from the middle of its backlog shows that it has taken that, and so has room again.
                while (await slow.until("delta"))[-1].data["text"] != pieces[20]:
                    pass
            step.release()
            delta = (await quick.until("delta"))[-1].data
            assert (delta["text"], "gap" in delta) == (piece, False)
        *deltas, finished = await slow.until("new_request")
    await task
    assert [delta.data.get("gap") for delta in deltas[-2:]] == [None, True] and len(deltas) < 25
    assert json.loads(finished.record["response"])["choices"][0]["message"]["content"] == "".join(pieces)
