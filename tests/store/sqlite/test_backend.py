"""What only the SQLite backend has to do, and that cannot be seen or brought about through a recorder."""

import contextlib
import random
import re
import tracemalloc

import pytest

from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.writing import Limits, Writer
from tests.store.sqlite.support import all_bytes, fill, record, size_of, sql, stored_in
from tests.support.asgi import get
from tests.support.runs import agent_run, as_records, interleaved


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_runs_read_back_whatever_is_deleted(path, seed):
    rng = random.Random(seed)
    runs = [as_records(agent_run(number, turns=15, size=0.5, misses=(7,)), f"run{number}") for number in range(3)]
    writer, left = Writer(DatabaseFile(str(path)), Limits()), {}
    for stored in map(Stored.from_record, interleaved(runs, seed)):
        writer.add([stored])
        left[stored.id] = stored.to_json()
        if rng.random() < 0.4:
            del left[gone := rng.choice(list(left))]
            writer.delete([gone])
    assert {stored.id: stored.to_json() for stored in stored_in(path)} == left
    writer.delete(list(left))
    assert sql(path, "SELECT count(*) FROM pieces UNION SELECT count(*) FROM piece_uses") == [(0,)]


def test_no_copy_of_deleted_text_stays_when_sqlite_moves_rows(path):
    rng = random.Random(0)

    def marked(number):
        """Short, since it is rows that share a page that SQLite moves."""
        text = b"<%04d>" % number * rng.randint(1, rng.choice([5, 20, 60]))
        return Stored({"id": str(number), "model": "m", "started_at": 0, "state": "completed"}, text)

    fill(path, map(marked, range(1000)))
    writer, left = Writer(DatabaseFile(str(path)), Limits()), rng.sample(range(1000), 1000)
    while left:
        writer.delete([str(left.pop()) for _ in range(50)])
        assert set(map(int, re.findall(rb"<(\d{4})>", all_bytes(path)))) == set(left)
    assert size_of(path) < 40_000


@pytest.mark.parametrize("limit", [128 * 1024, 512 * 1024])
def test_the_files_keep_within_the_limit_when_the_log_is_at_its_longest(path, limit):
    class Measuring(DatabaseFile):
        @contextlib.contextmanager
        def writing(self, in_place=False):
            with super().writing(in_place) as db:
                db.set_trace_callback(lambda sql: "checkpoint" in sql and sizes.append(size_of(path)))
                yield db
                db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()

    writer = Writer(Measuring(str(path), survives_power_loss=False), Limits(limit))
    rng, sizes = random.Random(0), []
    records = [record(f"r{n}", request=rng.randbytes(rng.randint(10, limit // 21)).hex()) for n in range(100)]
    for stored in records:
        writer.add([stored])
    assert limit / 2 < max(sizes) <= limit


def test_a_large_record_evicts_nothing_for_text_that_the_file_has(path):
    writer, text = Writer(DatabaseFile(str(path)), Limits(1_000_000)), random.Random(0).randbytes(175_000).hex()
    for number in range(5):
        writer.add([record(f"r{number}", request=f"{text} {number}")])
    assert len(stored_in(path)) == 5


async def test_a_readers_memory_does_not_grow_with_the_file(path, worker, monkeypatch):
    monkeypatch.setattr("asgi_recorder._store.sqlite.backend._WINDOW_RECORDS", 100)
    monkeypatch.setattr("asgi_recorder._store.sqlite.blocks.BLOCK_RECORDS", 128)
    monkeypatch.setattr("asgi_recorder._store.selection._MAX_KEPT_ROWS", 100)
    monkeypatch.setattr("asgi_recorder._store.cache._MAX_CACHE_BYTES", 1)

    async def forget(message):
        message["body"] = b""

    async def peak(count):
        fill(path, (record(f"r{number}", started_at=number) for number in range(count)))
        app = worker()
        tracemalloc.start()
        for route in ("/export", "/stats", "?limit=9999&summary=true"):
            await get(app, route, on_send=forget)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    await peak(1)
    few, many = await peak(400), await peak(1600)
    assert (many - few) / 1200 < 150  # to hold a row of each would take 300 bytes
