"""What every `RecordStore` does. A new kind of store is added to the fixture."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgi_recorder._store.sqlite.store import SqliteStore

from asgi_recorder import Record
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.memory import MemoryStore
from asgi_recorder._store.redis import RedisStore
from tests.support.servers import eventually


@pytest.fixture
def hub():
    return Hub(has_deltas=True)


@pytest.fixture(params=["memory", "redis", "database"])
def make(request, hub, tmp_path):
    def make(**limits):
        if request.param == "memory":
            return MemoryStore(Settings(**limits), hub, Worker(), Faults())
        if request.param == "database":
            return SqliteStore(Settings(database=str(tmp_path / "records.db"), **limits), hub, Worker(), Faults())
        settings = Settings(redis_url=request.getfixturevalue("valkey").url, **limits)
        return request.getfixturevalue("closing")(RedisStore(settings, hub, Worker(), Faults()))

    return make


def record(id, model="m", config=None, **fields):
    return Stored.from_record(Record(id=id, model=model, **fields), config=config)


async def add(store, *records):
    for one in records:
        assert store.add(record(one) if isinstance(one, str) else one)
        assert not store.queue or await asyncio.to_thread(store.queue.flush, 30)
    await store.refresh()


async def ids(store, **filters):
    await store.refresh()
    return "".join(row.id for row in await store.query(Filter.from_keywords(filters)))


async def test_an_empty_store(make):
    store = make()
    assert (await ids(store), await store.numbers(), await store.get(1), await store.get("a")) == ("", [], None, None)
    assert (store.cursor.seq, store.state, store.degraded) == (0, (0, 0, 0), False)


async def test_a_record_reads_back_whole_by_its_id_and_its_number(make):
    store = make()
    records = [
        record("a", request="😀" * 100_000, response="", annotations={"n": 1}, config=b'{"threads":2}'),
        record("b", error='{"error":"no"}', status_code=429, state="failed"),
    ]
    await add(store, *records)
    for seq, added in enumerate(records, 1):
        for found in (await store.get(seq), await store.get(added.id)):
            assert (found.to_json(), found.config) == (added.to_json(), added.config)
    size = store.state.bytes if store.default_limit else pytest.approx(sum(one.size for one in records), rel=0.01)
    assert store.state == (2, size, 0)


async def test_a_query_gives_the_rows_that_match_in_the_order_of_adding(make):
    store = make()
    await add(store, record("a", "x", started_at=3.0), record("b", "y", request="Needle"), record("c", "x", b"{}"))
    assert [await ids(store, **one) for one in ({}, {"model": "x"}, {"q": "needle"})] == ["abc", "ac", "b"]
    assert await store.query(Filter.from_keywords({"model": "x"})) == [
        (3.0, 1, "a", "x", None),
        (0, 3, "c", "x", b"{}"),
    ]


async def test_reading_from_a_cursor_gives_what_came_after_it(make):
    store = make()
    await add(store, *"ab")
    epoch, seq = store.cursor
    await add(store, *"cd")
    assert [(await store.get(number)).id for number in await store.numbers(after=seq)] == ["c", "d"]
    assert store.cursor == (epoch, seq + 2) and await store.numbers(after=seq + 2) == []


async def test_a_deleted_record_leaves_a_gap_and_is_not_counted_as_evicted(make):
    store = make()
    await add(store, *"abc")
    deletions = store.deletions
    await store.delete(["b", "unknown"])
    assert store.deletions != deletions
    await add(store, "d")
    assert (await ids(store), await store.numbers()) == ("acd", [1, 3, 4])
    assert (await store.get("b"), await store.get(2), store.figures()["evicted"]) == (None, None, 0)


async def test_a_record_can_be_deleted_as_soon_as_it_is_added(make):
    store = make()
    assert store.add(record("a"))
    await store.delete(["a"])
    assert await ids(store) == "" and store.state.bytes == 0


@pytest.mark.parametrize(
    ("limit", "kept"),
    [({"max_records": 3}, "def"), ({"max_bytes": 30_000}, "cdef"), ({"max_records_per_model": 2}, "aef")],
)
async def test_the_oldest_go_for_a_limit(make, limit, kept):
    store = make(**limit)
    await add(store, *(record(id, "rare" if id == "a" else "m", request="x" * 5000) for id in "abcdef"))
    figures = store.figures()
    if isinstance(store, SqliteStore) and "max_records_per_model" not in limit:
        kept = "abcdef"  # the other two bound memory only
    assert (await ids(store), figures["records"], figures["evicted"]) == (kept, len(kept), 6 - len(kept))


@pytest.mark.parametrize("refreshes", [True, False])
async def test_an_old_record_that_has_left_the_list_has_gone_everywhere(make, refreshes):
    store = make(max_age=0.7)
    await add(store, "a")

    async def is_empty():
        if refreshes:
            await store.refresh()
        return not await store.query(Filter())

    await eventually(is_empty)
    assert (await store.get("a"), await store.get(1), await store.numbers()) == (None, None, [])
    assert (store.cursor.seq, store.state.records) == (1, 0)


async def test_a_subscriber_is_woken_for_a_new_record(make, hub):
    store = make()
    with hub.subscribe() as waker:
        await store.refresh()
        await asyncio.to_thread(store.add, record("a"))
        async with asyncio.timeout(30):
            await waker.wait()
            while not await store.numbers():
                await waker.wait()
    assert (await store.get(1)).id == "a"


async def test_records_from_many_threads_each_get_a_number(make):
    store = make()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(store.add, (record(f"r{number}") for number in range(400))))
    await add(store, "last")
    assert await store.numbers() == list(range(1, 402))
    assert len({row.id for row in await store.query(Filter())}) == 401
