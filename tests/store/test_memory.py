import asyncio
import gc
import random
import re
import threading
from http import HTTPMethod

import pytest

from asgi_recorder import RecorderMiddleware
from tests.store.support import all_bytes_in
from tests.support.asgi import (
    CHAT,
    call,
    chat_reply,
    chat_stream,
    host,
    listed,
    memory,
    question,
    recorded,
    subscribe,
    text_of,
)
from tests.support.servers import eventually


async def test_a_busy_model_does_not_push_out_a_quiet_one():
    recorder, app = recorded(max_records=5, max_records_per_model=2)
    for name in "abbbbbb":
        await call(app, body=question(model=name))
    assert [record.model for record in await recorder.records()] == list("abb")


async def test_nothing_is_kept_for_a_model_whose_records_have_gone():
    recorder, app = recorded(max_records=10, max_records_per_model=2)
    for number in range(50):
        await call(app, body=question(model=f"<{number}>"))
    assert len(await recorder.records()) == 10
    assert set(re.findall(rb"<(\d+)>", all_bytes_in(recorder))) == {b"%d" % number for number in range(40, 50)}


async def test_bytes_bound_the_store_and_are_counted_as_held():
    rng, (_, app) = random.Random(0), recorded(max_bytes=300_000)
    for _ in range(40):
        await call(app, body=question("😀 " + rng.randbytes(10_000).hex(" ")))
        assert (await memory(app))["bytes"] <= 300_000
    records = await listed(app)
    assert 7 <= len(records) <= 10 and not any(record["truncated"] for record in records)
    assert len(records) * 30_000 < (await memory(app))["bytes"]


@pytest.mark.parametrize("max_records", [6, 1000])
async def test_raw_streams_are_folded_before_any_is_evicted(max_records):
    recorder, app = recorded(host(*chat_stream(*"x" * 200)), max_bytes=300_000, max_records=max_records)
    for _ in range(4):
        await call(app)
    for _ in range(2):
        await call(RecorderMiddleware(host(chat_reply("y " * 60_000)), recorder=recorder))
    assert [text_of(record) for record in await listed(app)] == ["x" * 200] * 4 + ["y " * 60_000] * 2


async def test_a_body_too_large_for_a_small_store_is_shortened_rather_than_lost():
    _, app = recorded(host(chat_reply("a " * 50_000)), max_bytes=50_000)
    await call(app, body=question("b " * 50_000))
    (record,) = await listed(app)
    assert record["truncated"] and record["model"] == "m" and text_of(record).startswith("a a")


async def test_old_records_leave_memory_with_no_request_to_notice():
    recorder, app = recorded(max_age=1)
    await call(app, body=question("PRIVATE"))
    assert b"PRIVATE" in all_bytes_in(recorder) or not await listed(app)
    await eventually(lambda: b"PRIVATE" not in all_bytes_in(recorder))
    assert await listed(app) == []


async def test_an_evicted_record_is_freed_without_the_cycle_collector():
    def count():
        return sum(type(item).__name__ in ("Tap", "Captured", "BodyReader", "Stored") for item in gc.get_objects())

    recorder, app = recorded(host(*chat_stream("a")), max_records=1)
    gc.collect()
    gc.disable()
    try:
        before = count()
        for _ in range(50):
            await call(app)
        assert count() - before <= 3
    finally:
        gc.enable()
    assert len(await recorder.records()) == 1


async def test_records_from_many_threads_are_all_kept_while_a_reader_reads():
    recorder, app = recorded(host(*chat_stream(*"ab" * 20)), max_bytes=1_500_000)

    async def many():
        for _ in range(100):
            await call(app)

    threads = [threading.Thread(target=asyncio.run, args=(many(),)) for _ in range(4)]
    async with recorder.subscribe() as records:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            await listed(app, "?limit=5")
            await asyncio.sleep(0.01)
        seen = [await anext(records) for _ in range(400)]
    assert len({record.id for record in seen}) == 400
    assert {text_of(record) for record in seen} == {"ab" * 20}
    figures = await memory(app)
    assert (figures["in_flight_bytes"], figures["dropped"]["internal"]) == (0, 0)


@pytest.mark.parametrize("max_records", [1, 100, 1000, 1500])
async def test_small_exchanges_that_nobody_read_keep_their_order_numbers_and_count(max_records):
    recorder, app = recorded(max_records=max_records)
    for number in range(2500):
        await call(app, body=question("large " * 2000 * (number % 1300 == 7), str(number)), method=HTTPMethod.POST)
    assert [record.model for record in await recorder.records()] == list(map(str, range(2500 - max_records, 2500)))
    async with subscribe(app) as subscriber:
        assert (await memory(app))["evicted"] == 2500 - max_records and subscriber.connected.id.endswith("-2500")


async def test_no_credential_stays_in_memory_while_a_small_exchange_waits_to_be_read():
    recorder, app = recorded(host(headers=[(b"set-cookie", b"s3cr3t")]))
    await call(app, target=CHAT + "?key=s3cr3t", headers={"authorization": "s3cr3t", "user-agent": "an agent"})
    assert b"an agent" in (held := all_bytes_in(recorder)) and b"s3cr3t" not in held
