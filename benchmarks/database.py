"""A database of 100,000 records and one of ten times that: how long reads take, and what writing costs a host.

`python -m benchmarks.database COUNT [FILE]` measures the reads at one size. It keeps a FILE, and uses it again.
"""

import asyncio
import contextlib
import gc
import logging
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import anyio
import psutil

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.backend import load
from benchmarks import harness
from benchmarks.stall import discard, longest_stall
from tests.support.asgi import call, chat_reply, get, host, question, shut_down
from tests.support.runs import START

SIZES = (100_000, 1_000_000)
LOADED = 5000
TRIES = 3
LONG_SECONDS = 3
"""A read that takes longer is tried once."""
WORDS = ["the", "of", "and", "model", "request", "answer", "because", "capital", "France", "naïve", '"quoted"', "\n"]


def reads(count):
    """A record begins each second, so a day has 86,400."""
    day = f"since={START + count - 90_000:.0f}&until={START + count - 90_000 + 86_399:.0f}"
    return {
        "first page, 100 summaries (target 50 ms)": "?summary=true&limit=100",
        "first page, 100 whole records (50 ms)": "?limit=100",
        "the default list, 1,000 summaries": "?summary=true",
        "a page from the middle": f"?summary=true&limit=100&before=r-{count // 2}",
        "one record (50 ms)": f"/r-{count // 3}",
        "a status that none has": "?status=418",
        "the calls of one cause": f"?cause=c-{count // 24}",
        "stats (1 s)": "/stats",
        "stats of one API, which has each record read": "/stats?api=chat",
        "search in one day, a word that one in 5,000 has (1 s)": f"?q=ticket77x&{day}",
        "search in one day, common words in an order that none has (1 s)": f"?q=question+number+answer&{day}",
        "search in all, the rare word": "?q=ticket77x",
    }


async def records(count):
    """Each is 1.7 KB: a real record's fields, with its own text, times and counts."""
    recorder = Recorder(token="t")
    await call(RecorderMiddleware(host(), recorder=recorder))
    fields, rng = Stored.from_record((await recorder.records())[0]).fields(), random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=60)) for _ in range(100)]
    bodies = [(question(f"Question number @: {text}"), chat_reply(text)) for text in texts]

    def make(number):
        own = {"id": f"r-{number}", "model": f"model-{number % 5}", "started_at": START + number}
        own |= {name: round(rng.uniform(1, 5000), 3) for name in ("duration_ms", "ttft_ms", "tokens_per_second")}
        if number % 4 == 0:
            own |= {"direction": "outbound", "cause": {"id": f"c-{number // 8}", "method": "POST", "url": "/ask"}}
        request, response = rng.choice(bodies)
        stored = Stored(fields | own, request.replace(b"@", b"ticket%dx" % number), response)
        stored.note_preview("Question")
        return stored

    return map(make, range(count))


def multiply(path, count):
    """Copies the records under new ids and times, which is several times quicker than to load more."""
    id, started_at = "'r-' || (seq - 1 + :shift)", f"{START} + seq - 1 + :shift"
    cause_id = "'c-' || ((seq - 1 + :shift) / 8)"
    changes = {"seq": "seq + :shift", "id": id, "started_at": started_at}
    changes["cause_id"] = f"CASE WHEN cause_id IS NOT NULL THEN {cause_id} END"
    changes["fields"] = f"json_replace(fields, '$.id', {id}, '$.started_at', {started_at}, '$.cause.id', {cause_id})"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -30000")
        for table in ("records", "contents"):
            columns = ", ".join(changes.get(name, name) for _, name, *_ in db.execute(f"PRAGMA table_info({table})"))
            for shift in range(LOADED, count, LOADED):
                db.execute(f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE seq <= {LOADED}", {"shift": shift})
        db.execute("UPDATE store SET last_seq = ?1, records = ?1", [count])


async def prepare(path, count):
    """It is then as the service that wrote it would have left it, but for its links, and in the system's cache."""
    if not path.exists():
        load(str(path), await records(LOADED))
        multiply(path, count)
        load(str(path), [])
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        assert db.execute("SELECT max(seq) FROM records").fetchone() == (count,), (
            f"{path} has another number of records"
        )
    with path.open("r+b") as file:
        os.fsync(file)  # or the first read would share the disk with the writing of gigabytes
        while file.read(2**22):
            pass


async def reading(path, count):
    await prepare(path, count)
    print(f"\n{count:,} records: {path.stat().st_size / 1e6:,.0f} MB.")
    anyio.current_time()  # as the middleware does at start-up, which there is none of here
    recorder = Recorder(token="t", allow_local=True, database=path, database_max_bytes=2**40)
    app, process = RecorderMiddleware(host(), recorder=recorder), psutil.Process()
    gc.collect()
    memory = process.memory_info().rss
    print(f"\n| Read | ms, first | ms, median of up to {TRIES} | CPU, ms | Longest stall, ms (target 20) |")
    print("| --- | --- | --- | --- | --- |")
    for name, route in reads(count).items():
        times, cpu_times = [], []
        while len(times) < TRIES and sum(times) < LONG_SECONDS * 1000:
            started, cpu = time.perf_counter(), time.process_time()
            assert (await get(app, route, on_send=discard)).status == 200
            times.append((time.perf_counter() - started) * 1000)
            cpu_times.append((time.process_time() - cpu) * 1000)
        stall = await longest_stall(get(app, route, on_send=discard))
        figures = " | ".join(f"{ms:,.0f}" for ms in (times[0], statistics.median(times), statistics.median(cpu_times)))
        print(f"| {name} | {figures} | {stall:.1f} |", flush=True)
    print(f"\nThe reader's memory grew by {(process.memory_info().rss - memory) / 1e6:.0f} MB.", flush=True)
    await shut_down(app)


async def writing(folder, stack, rounds):
    data, count, sent = harness.request(200), 400, 0

    async def run(server):
        nonlocal sent
        before = harness.cpu_seconds(server)
        await harness.load(server.port, data, count)
        if server is recording:
            sent += count
            assert harness.fetch(server, "/engines/requests/stats?limit=1")["recorder"]["dropped"]["database"] == 0
        return (harness.cpu_seconds(server) - before) / count

    with harness.host(None, stack) as bare, harness.host({"database": f"{folder}/{stack}.db"}, stack) as recording:
        runs = {"bare": partial(run, bare), "database": partial(run, recording)}
        await harness.interleave(runs, 2)
        costs = await harness.interleave(runs, rounds)
        assert harness.fetch(recording, "/engines/requests/stats")["total"]["count"] == sent
    print(f"| {stack} | {harness.ratio(costs['bare'], costs['database'])} |", flush=True)


async def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        print("| Stack | 200 chunks: share of bare throughput per unit of CPU |\n| --- | --- |")
        for stack in arguments.stack or harness.STACKS:
            await writing(folder, stack, arguments.rounds)
        for count in SIZES:
            await reading(path := Path(folder, f"{count}.db"), count)
            path.unlink()


if __name__ == "__main__":
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    print(harness.machine())
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(reading(Path(sys.argv[2] if sys.argv[2:] else f"{folder}/records.db"), int(sys.argv[1])))
