"""What the feed shows is the same over every kind of store."""

import asyncio
import threading

import pytest

from tests.store.support import models, send, written
from tests.support.asgi import FEED, call, get, listed, memory, subscribe
from tests.support.servers import eventually


def at_whole_seconds(record):
    """Several start together, as the records of a file may."""
    record.started_at = float(int(record.model) // 4)
    return record


async def test_before_pages_backwards_through_records_that_started_together(on_each_store):
    await send(app := on_each_store(redact=at_whole_seconds), "0123456789")
    await written(app)
    pages = [await listed(app, "?limit=3")]
    while pages[-1]:
        pages.append(await listed(app, f"?limit=3&before={pages[-1][0]['id']}"))
    assert ["".join(one["model"] for one in page) for page in pages] == ["789", "456", "123", "0", ""]
    before = f"limit=2&before={pages[1][1]['id']}"
    async with subscribe(app, f"?include_existing=true&{before}", connected=False) as subscriber:
        assert [event.record["model"] for event in (await subscriber.until("connected"))[:-1]] == ["3", "4"]
    assert [one["model"] for one in (await get(app, f"/stats?{before}")).json()["models"]] == ["3", "4"]
    for route in ("?before=none", "/stream?before=none", "/stats?before=none", "?until=soon"):
        reply = await get(app, route)
        assert (reply.status, reply.json()["error"]["param"]) == (400, route.partition("?")[2].partition("=")[0])


async def test_a_record_can_be_read_and_deleted_as_soon_as_it_has_ended(on_each_store):
    app = on_each_store()
    for model in "abc":
        await send(app, model)
        (record,) = await listed(app)
        assert (await get(app, f"/{record['id']}")).json() == record and record["model"] == model
        assert (await call(app, "DELETE", FEED)).headers["x-recorder-count"] == "1"
    figures = await memory(app)
    assert (await models(app), figures["bytes"], figures["evicted"]) == ("", 0, 0)


@pytest.mark.parametrize(
    ("limit", "kept"),
    [({"max_records": 3}, "bbb"), ({"max_bytes": 33_000}, "bbbb"), ({"max_records_per_model": 2}, "abb")],
)
async def test_the_oldest_go_for_a_limit(on_each_store, limit, kept):
    app, sent = on_each_store(**limit), "a" + "b" * 9
    for model in sent:
        await send(app, model, "x " * 2500)
        await written(app)
    if on_each_store.kind in ("database", "postgres") and "max_records_per_model" not in limit:
        kept = sent  # the other two bound memory only
    assert (await models(app, "?limit=99"), (await memory(app))["evicted"]) == (kept, len(sent) - len(kept))


async def test_an_old_record_that_has_left_the_list_has_gone_everywhere(on_each_store):
    app, ids = on_each_store(max_age=0.7, redact=lambda record: ids.append(record.id) or record), []
    await send(app, "a")

    async def is_empty():
        return not await listed(app)

    await eventually(is_empty)
    assert ((await get(app, f"/{ids[0]}")).status, (await memory(app))["records"]) == (404, 0)


async def test_records_from_many_threads_each_reach_a_subscriber_once(on_each_store):
    app = on_each_store()
    threads = [threading.Thread(target=asyncio.run, args=(send(app, "m" * 100),)) for _ in range(4)]
    async with subscribe(app, "?summary=true") as subscriber:
        for thread in threads:
            thread.start()
        events = [await subscriber.next("new_request") for _ in range(400)]
    assert [int(event.id.rpartition("-")[2]) for event in events] == list(range(1, 401))
    assert len({event.record["id"] for event in events}) == 400


async def test_a_subscriber_is_told_which_numbers_are_left_as_records_come_and_go(on_each_store):
    app = on_each_store(max_records_per_model=1)
    await send(app, "abcde")
    await call(app, "DELETE", f"{FEED}?model=b&model=e")
    for more, numbers in (("", [[1, 1], [3, 4]]), ("f", [[1, 1], [3, 4], [6, 6]]), ("ag", [[3, 4], [6, 8]])):
        await send(app, more)
        await written(app)
        async with subscribe(app, "?updates=true") as subscriber:
            assert (await subscriber.next("held")).data["numbers"] == numbers
