"""Exchanges that end faster than their records are made, or that nobody reads for a while."""

import asyncio
import json
import os
import threading

import pytest

from tests.support.asgi import FEED, call, chat_stream, get, host, listed, memory, question, recorded, shut_down
from tests.support.valkey import Valkey

MIB = 2**20
HEAVY = question("word " * 60_000, "heavy")


class Gate:
    """A `redact` that holds up the recorder's thread, and notes which models it was given on the event loop."""

    def __init__(self):
        self.is_open, self.on_loop, self._loop = threading.Event(), [], threading.current_thread()

    def __call__(self, record):
        if threading.current_thread() is self._loop:
            self.on_loop.append(record.model)
        else:
            self.is_open.wait(60)
        return record


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.is_open.set()


@pytest.fixture(params=["memory", "database", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        with Valkey(tmp_path) as valkey:
            yield {"redis_url": valkey.url}
    else:
        yield {"database": tmp_path / "records.db"} if request.param == "database" else {}


async def test_a_burst_that_fits_in_max_bytes_loses_nothing(store, gate, tmp_path):
    given, history, count = [], tmp_path / "history.jsonl", 2200
    outputs = {"on_record": lambda record: gate.is_open.wait(60) and given.append(record.model), "save_to": history}
    _, app = recorded(redact=gate, max_records=5000, max_bytes=8 * MIB, **outputs, **store)
    await call(app, body=HEAVY)
    for number in range(count):
        await call(app, body=question(model=str(number)))
    gate.is_open.set()
    await shut_down(app)
    records, expected = await listed(app, "?summary=true&limit=5000"), ["heavy", *map(str, range(count))]
    assert [record["model"] for record in records] == expected and not any(one["truncated"] for one in records)
    saved = [json.loads(line)["model"] for line in history.read_text().splitlines()]
    assert sorted(given) == sorted(saved) == sorted(expected)
    assert not any((await memory(app))["dropped"].values())


async def test_the_carrier_makes_records_rather_than_lose_them_while_the_recorders_thread_is_held_up(gate):
    _, app = recorded(redact=gate, max_bytes=2 * MIB, max_records=10)
    await call(app, body=HEAVY)
    for number in range(1500):
        await call(app, body=question("word " * 500, str(number)))
    assert gate.on_loop == list(map(str, range(len(gate.on_loop)))) and 1300 < len(gate.on_loop) < 1500
    gate.is_open.set()
    figures = await memory(app)
    assert figures["records"] + figures["evicted"] == 1501 and not any(figures["dropped"].values())
    assert not any(record["truncated"] for record in await listed(app))


async def test_a_slow_redact_of_large_exchanges_never_moves_to_the_loop_and_their_backlog_is_bounded(gate):
    _, app = recorded(redact=gate, max_bytes=MIB)
    for _ in range(2100):
        await call(app, body=HEAVY)
    gate.is_open.set()
    figures = await memory(app)
    assert 50 <= figures["dropped"]["backlog"] <= 52 and not gate.on_loop
    assert figures["records"] + figures["evicted"] + figures["dropped"]["backlog"] == 2100
    assert (await listed(app, "?limit=1"))[0]["truncated"] and figures["in_flight_bytes"] == 0


async def test_records_keep_the_order_in_which_exchanges_ended_whatever_their_size():
    given = []
    _, app = recorded(on_record=lambda record: given.append(record.model))
    for number in range(30):
        await call(app, body=question("word " * 60_000 * (number % 7 == 0), str(number)))
    await shut_down(app)
    assert given == list(map(str, range(30)))


async def test_an_unread_exchange_can_be_fetched_and_deleted_by_its_id():
    proceed = asyncio.Event()
    _, app = recorded(host(*chat_stream("a"), proceed.wait))
    requests = [asyncio.create_task(call(app, body=question(model=name))) for name in "ab"]
    await asyncio.sleep(0)
    ids = {record["model"]: record["id"] for record in await listed(app)}
    proceed.set()
    await asyncio.gather(*requests)
    assert (await call(app, "DELETE", f"{FEED}?id={ids['a']}")).status < 300
    assert (await get(app, f"/{ids['a']}")).status == 404
    assert (await get(app, f"/{ids['b']}")).json()["state"] == "completed"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_begins_with_the_exchanges_that_its_parent_has_not_read():
    _, app = recorded(max_records=3)
    for name in "abcde":
        asyncio.run(call(app, body=question(model=name)))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, json.dumps(asyncio.run(listed(app))).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        in_child = json.load(pipe)
    os.waitpid(child, 0)
    assert in_child == asyncio.run(listed(app)) and [record["model"] for record in in_child] == list("cde")
