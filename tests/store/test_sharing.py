import dataclasses
import gc
import random
import tracemalloc
from zlib import crc32

import pytest

from tests.store.histories import SHAPES, Shape, in_turn, provider, run, send
from tests.store.support import all_bytes_in
from tests.support import runs
from tests.support.asgi import FEED, call, get, listed, memory, recorded, subscribe

MIB = 2**20
SMALL = Shape(clock=True, marks=2, same_rules=True, rules_bytes=6000, turn_bytes=2000)


async def checksums(recorder, app):
    """Of the requests that it holds, which are read one at a time."""
    ids = [one["id"] for one in await listed(app, "?summary=true")]
    return [crc32((await recorder.records(id=id))[0].request.encode()) for id in ids]


async def real_and_counted(make, record):
    """The memory that a recorder holds once it has recorded, and what it says that it holds."""
    await memory(recorded()[1])  # what a process makes once is not the store's
    tracemalloc.start()
    try:
        recorder, app = make()
        await record(app)
        figures = await memory(app)
        gc.collect()
        return recorder, app, tracemalloc.get_traced_memory()[0], figures
    finally:
        tracemalloc.stop()


async def test_six_runs_of_150_turns_fit_in_16_mib():
    exchanges = list(runs.interleaved(runs.agent_run(seed, misses=range(0, 150, 5)) for seed in range(6)))
    assert sum(len(one.request) for one in exchanges) > 280e6
    fresh = (one._replace(request=bytes(memoryview(one.request))) for one in exchanges)
    recorder, app, real, figures = await real_and_counted(
        lambda: recorded(runs.provider, max_bytes=16 * MIB), lambda app: runs.play(app, fresh)
    )
    assert (figures["records"], figures["evicted"]) == (900, 0) and real < 1.1 * figures["bytes"]
    assert await checksums(recorder, app) == [crc32(one.request) for one in exchanges]


async def share_held(shape, count=3, turns=30, after_each=None, **options):
    """What the store holds in the end, as a share of what it was sent."""
    recorder, app = recorded(provider, **options)
    exchanges = list(in_turn([run(shape, seed, turns) for seed in range(count)]))
    for exchange in exchanges:
        await send(app, exchange)
        if after_each:
            await after_each(app)
    assert await checksums(recorder, app) == [crc32(one.request) for one in exchanges]
    return (await memory(app))["bytes"] / sum(len(one.request) for one in exchanges)


@pytest.mark.parametrize("name", SHAPES)
async def test_a_history_is_shared_in_any_shape(name):
    shape = SHAPES[name]
    assert await share_held(dataclasses.replace(shape, window=shape.window and 20)) < 0.25


@pytest.mark.parametrize("option", ["redact", "on_record", "max_records_per_model", "max_age"])
async def test_it_is_shared_whatever_way_a_record_takes(option):
    value = {"redact": lambda record: record, "on_record": lambda record: None}.get(option, 1000)
    assert await share_held(Shape(clock=True), **{option: value}) < 0.2


async def test_it_is_shared_while_each_record_is_read_as_it_comes():
    assert await share_held(Shape(), after_each=lambda app: get(app, "?limit=1&summary=true")) < 0.15


async def test_forty_runs_are_told_apart():
    assert await share_held(Shape(same_rules=True), count=40, turns=20) < 0.15


async def test_a_subscriber_gets_whole_requests():
    _, app = recorded(provider)
    async with subscribe(app, "?full=true") as feed:
        for exchange in run(Shape(), 0, 12):
            await send(app, exchange)
            assert (await feed.next("new_request")).record["request"].encode() == exchange.request
    assert (await memory(app))["bytes"] < 200_000


def hide(text):
    return text.replace("bacer", "[hidden]")


@pytest.mark.parametrize("seed", range(6))
async def test_every_request_reads_back_whatever_is_evicted_deleted_or_redacted_around_it(seed):
    rng = random.Random(seed)

    def redact(record):
        """Only some records, so that their neighbours differ from them in many places."""
        if len(record.request) % 3 == 0:
            record.request = hide(record.request)
        return record

    options = {"max_records": rng.choice((15, 1000)), "max_bytes": rng.choice((800_000, 8 * MIB))}
    _, app = recorded(provider, redact=redact if seed % 2 else None, **options)
    shapes = [dataclasses.replace(shape, rules_bytes=6000, turn_bytes=2000) for shape in SHAPES.values()]
    sent = {}
    for exchange in runs.interleaved([run(rng.choice(shapes), number, 35) for number in range(3)], seed):
        await send(app, exchange)
        text, ids = exchange.request.decode(), [one["id"] for one in await listed(app, "?summary=true")]
        sent[ids[-1]] = hide(text) if seed % 2 and len(text) % 3 == 0 else text
        for id in rng.sample(ids, min(len(ids), rng.choice((0, 0, 1, 2)))):
            assert (await get(app, f"/{id}")).json()["request"] == sent[id]
            if rng.random() < 0.4:
                await call(app, "DELETE", f"{FEED}?id={id}")
    left, figures = await listed(app), await memory(app)
    assert left and all(one["request"] == sent[one["id"]] for one in left)
    assert figures["bytes"] <= options["max_bytes"] and not any(figures["dropped"].values())
    await call(app, "DELETE", FEED)
    assert (await memory(app))["bytes"] == 0


@pytest.mark.parametrize("where", [0.0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("how", ["deleted", "evicted"])
async def test_the_text_of_a_record_that_has_gone_leaves_memory_though_the_rest_of_it_is_shared(how, where):
    recorder, app = recorded(provider, max_records=4)
    first, *rest = run(Shape(), 0, 5)
    at = first.request.index(b" ", int(where * (len(first.request) - 400)))
    await send(app, first._replace(request=first.request[:at] + b"PRIVATE" + first.request[at:]))
    for exchange in rest[:3]:
        await send(app, exchange)
    assert (await memory(app))["bytes"] < 2.5 * len(first.request) and b"PRIVATE" in all_bytes_in(recorder)
    if how == "deleted":
        await call(app, "DELETE", f"{FEED}?q=private")
    await send(app, rest[3])
    assert [record["request"].encode() for record in await listed(app)] == [one.request for one in rest]
    assert b"PRIVATE" not in all_bytes_in(recorder)


async def test_a_credential_in_a_shared_request_goes_when_its_records_are_read():
    recorder, app = recorded(provider)
    servers = b'{"mcp_servers":[{"authorization_token":"s3cr3t-t0ken"}],'
    for exchange in run(Shape(), 0, 10):
        await send(app, exchange._replace(request=servers + exchange.request[1:]))
    assert len(await listed(app)) == 10 and (await memory(app))["bytes"] < 200_000
    assert b"s3cr3t-t0ken" not in all_bytes_in(recorder)


async def test_max_bytes_bounds_real_memory():
    exchanges = list(in_turn([run(SMALL, seed, 40) for seed in range(8)]))

    async def record(app, exchanges=exchanges):
        for exchange in exchanges:
            await send(app, exchange._replace(request=bytes(memoryview(exchange.request))))

    await record(warm := recorded(provider)[1], exchanges[:16])
    await memory(warm)
    *_, real, figures = await real_and_counted(lambda: recorded(provider, max_bytes=MIB), record)
    assert figures["evicted"] > 0 and 0.8 * MIB < real < 1.1 * MIB
