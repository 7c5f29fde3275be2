import dataclasses
import gc
import random
import tracemalloc
from zlib import crc32

import pytest

from asgi_recorder._record import search
from asgi_recorder._record.pieces import SharedBody
from asgi_recorder._store import memory as memory_store
from tests.store.histories import SHAPES, Shape, in_turn, provider, run, send
from tests.support import runs
from tests.support.asgi import FEED, call, get, listed, memory, recorded, subscribe

MIB = 2**20
SMALL = Shape(clock=True, marks=2, same_rules=True, rules_bytes=6000, turn_bytes=2000)


async def stored_records(recorder):
    await recorder._parts.worker.catch_up()
    store = recorder._parts.store
    for seq in await store.numbers():
        if stored := await store.get(seq):
            yield stored


def all_bytes_in(root):
    found, waiting = {}, [root]
    while waiting:
        if id(item := waiting.pop()) not in found and not callable(item):
            found[id(item)] = item
            waiting += gc.get_referents(item)
    return b"".join(item for item in found.values() if isinstance(item, bytes))


async def test_six_runs_of_150_turns_stay_in_the_default_store_within_16_mib():
    exchanges = list(runs.interleaved(runs.agent_run(seed, misses=range(0, 150, 5)) for seed in range(6)))
    assert sum(len(one.request) for one in exchanges) > 280e6
    tracemalloc.start()
    try:
        recorder, app = recorded(runs.provider)
        await runs.play(app, (one._replace(request=bytes(memoryview(one.request))) for one in exchanges))
        await recorder._parts.worker.catch_up()
        gc.collect()
        real = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert real < 1.05 * recorder._parts.store.state.bytes < 16 * MIB
    assert [crc32(one.request) async for one in stored_records(recorder)] == [crc32(one.request) for one in exchanges]
    figures = await memory(app)
    assert (figures["records"], figures["evicted"]) == (900, 0) and figures["bytes"] < 16 * MIB


async def share_held(shape, count=3, turns=30, after_each=None, **options):
    """What the store holds in the end, as a share of what it was sent."""
    recorder, app = recorded(provider, **options)
    exchanges = list(in_turn([run(shape, seed, turns) for seed in range(count)]))
    for exchange in exchanges:
        await send(app, exchange)
        if after_each:
            await after_each(app)
    assert [one.request async for one in stored_records(recorder)] == [one.request for one in exchanges]
    return recorder._parts.store.state.bytes / sum(len(one.request) for one in exchanges)


@pytest.mark.parametrize("name", SHAPES)
async def test_a_history_is_shared_in_any_shape(name):
    shape = SHAPES[name]
    assert await share_held(dataclasses.replace(shape, window=shape.window and 20)) < 0.2


@pytest.mark.parametrize("option", ["redact", "on_record", "max_records_per_model", "max_age"])
async def test_it_is_shared_whatever_way_a_record_takes(option):
    value = {"redact": lambda record: record, "on_record": lambda record: None}.get(option, 1000)
    assert await share_held(Shape(clock=True), **{option: value}) < 0.15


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


@pytest.mark.parametrize("seed", range(8))
async def test_every_request_reads_back_whatever_is_evicted_deleted_expired_or_redacted_around_it(seed, monkeypatch):
    rng, now = random.Random(seed), [0.0]
    monkeypatch.setattr(memory_store, "monotonic", lambda: now[0])

    def redact(record):
        """Only some records, so that their neighbours differ from them in many places."""
        if len(record.request) % 3 == 0:
            record.request = hide(record.request)
        return record

    options = {"max_records": rng.choice((15, 1000)), "max_bytes": rng.choice((400_000, 8 * MIB)), "max_age": 10_000}
    recorder, app = recorded(provider, redact=redact if seed % 2 else None, **options)
    shapes = [dataclasses.replace(shape, rules_bytes=6000, turn_bytes=2000) for shape in SHAPES.values()]
    store, sent = recorder._parts.store, {}
    for exchange in runs.interleaved([run(rng.choice(shapes), number, 35) for number in range(3)], seed):
        await send(app, exchange)
        await recorder._parts.worker.catch_up()
        text = exchange.request.decode()
        sent[store.cursor.seq] = (hide(text) if seed % 2 and len(text) % 3 == 0 else text).encode()
        now[0] += rng.choice((0, 0, 1000))
        for seq in rng.sample(numbers := await store.numbers(), min(len(numbers), rng.choice((0, 0, 1, 2)))):
            if stored := await store.get(seq):
                assert stored.request == sent[seq]
                if rng.random() < 0.4:
                    await call(app, "DELETE", f"{FEED}?id={stored.id}")
                    assert await store.get(seq) is None
        assert store.state.bytes <= options["max_bytes"]
    left = [(seq, stored) for seq in await store.numbers() if (stored := await store.get(seq))]
    assert left and all(stored.request == sent[seq] for seq, stored in left)
    assert any(isinstance(stored.bodies[0], SharedBody) for _, stored in left)
    assert not any((await memory(app))["dropped"].values())
    await call(app, "DELETE", FEED)
    assert store.state.bytes == 0


@pytest.mark.parametrize("where", [0.0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("how", ["deleted", "evicted"])
async def test_the_text_of_a_record_that_has_gone_leaves_memory_though_the_rest_of_it_is_shared(how, where):
    recorder, app = recorded(provider, max_records=4)
    first, *rest = run(Shape(), 0, 5)
    at = first.request.index(b" ", int(where * (len(first.request) - 400)))
    await send(app, first._replace(request=first.request[:at] + b"PRIVATE" + first.request[at:]))
    for exchange in rest[:3]:
        await send(app, exchange)
    assert b"PRIVATE" in all_bytes_in(recorder._parts.store) and recorder._parts.store.state.bytes < 2 * len(
        first.request
    )
    if how == "deleted":
        await call(app, "DELETE", f"{FEED}?q=private")
    await send(app, rest[3])
    assert b"PRIVATE" not in all_bytes_in(recorder._parts.store)
    assert [record["request"].encode() for record in await listed(app)] == [one.request for one in rest]


async def test_a_credential_in_a_shared_request_goes_when_its_records_are_read():
    recorder, app = recorded(provider)
    servers = b'{"mcp_servers":[{"authorization_token":"s3cr3t-t0ken"}],'
    for exchange in run(Shape(), 0, 10):
        await send(app, exchange._replace(request=servers + exchange.request[1:]))
    assert len(await listed(app)) == 10 and recorder._parts.store.state.bytes < 200_000
    assert b"s3cr3t-t0ken" not in all_bytes_in(recorder._parts.store)


async def test_max_bytes_bounds_real_memory():
    exchanges = list(in_turn([run(SMALL, seed, 40) for seed in range(8)]))
    warm = recorded(provider)[1]  # what a process makes once, at its first exchanges, is not the store's
    for exchange in exchanges[:16]:
        await send(warm, exchange)
    tracemalloc.start()
    try:
        recorder, app = recorded(provider, max_bytes=MIB)
        for exchange in exchanges:
            await send(app, exchange._replace(request=bytes(memoryview(exchange.request))))
        await recorder._parts.worker.catch_up()
        gc.collect()
        real = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert recorder._parts.store.state.evicted > 0 and 0.8 * MIB < real < 1.1 * MIB


async def test_summaries_filters_and_stats_join_no_request(monkeypatch):
    recorder, app = recorded(provider)
    for exchange in run(Shape(), 0, 10):
        await send(app, exchange)
    sizes = [one.request_size async for one in stored_records(recorder)]
    monkeypatch.delattr(SharedBody, "__bytes__")
    summaries = await listed(app, "?summary=true&model=m&status=200&q=begin")
    assert [one["request_bytes"] for one in summaries] == sizes and all(one["preview"] for one in summaries)
    assert (await get(app, "/stats")).json()["total"]["count"] == 10


async def test_search_reads_shared_text_once(monkeypatch):
    _, app = recorded(provider)
    for exchange in (exchanges := list(run(Shape(clock=True), 0, 80))):
        await send(app, exchange)
    sizes, has_any, pieces = [], search._has_any, search._pieces
    monkeypatch.setattr(search, "_has_any", lambda data, clue: sizes.append(len(data)) or has_any(data, clue))
    monkeypatch.setattr(search, "_pieces", lambda data: sizes.append(len(data)) or pieces(data))
    for phrase, passes in (("absent", 1), ("role noon", 3)):
        sizes.clear()
        assert await listed(app, f"?summary=true&q={phrase.replace(' ', '+')}") == []
        assert len(exchanges[-1].request) < sum(sizes) < passes * sum(len(one.request) for one in exchanges) / 10
