"""Questions about runs and totals in a large database, also as one tenant, and one long run in each kind of store.

`python -m benchmarks.runs COUNT [FILE]` measures one size. It keeps a FILE, and uses it again.
"""

import asyncio
import contextlib
import logging
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio
import httpx2

from asgi_recorder import annotate, annotated
from asgi_recorder._store.sqlite.backend import load
from asgi_recorder.transport import AsyncRecordingTransport
from benchmarks.stall import discard, longest_stall
from tests.runs.support import Provider, handling
from tests.support.asgi import CHAT, call, get, question, recorded, shut_down
from tests.support.runs import START, agent_run, play, provider

SIZES = (100_000, 1_000_000)
RECORDED, CALLS = 2000, 4
TRIES = 5


async def record(path):
    """Requests that each make `CALLS` calls, linked as the service would leave them. A call begins each second."""

    async def work(request):
        number = int(request.query_params["n"])
        annotate(tenant=f"t{number % 100}", number=number)
        for step in range(CALLS):
            with annotated(step=step):
                await client.post(CHAT, content=question(f"Question {step} of {number}"))

    def retimed(record):
        record.started_at = START + CALLS * record.annotations.pop("number") + record.annotations.pop("step", -0.5)
        record.cost = record.cause and rng.random()
        record.duration_ms = round(rng.uniform(1, 900), 3) + (0 if record.cause else 1000 * CALLS)
        return record

    rng = random.Random(0)
    recorder, app = recorded(handling(work), database=path, labels="tenant", redact=retimed)
    transport = AsyncRecordingTransport(recorder, httpx2.ASGITransport(Provider()))
    async with httpx2.AsyncClient(transport=transport, base_url="http://model.invalid") as client:
        for number in range(RECORDED // CALLS):
            await call(app, target=f"/ask?n={number}", headers={"x-request-id": f"ticket-{number}"})
    await get(app, "/runs")
    await shut_down(app)


def multiply(path, count):
    """Copies those under new ids, links included. To record and link a million takes half an hour."""
    renamed = "{0} || '.' || :shift".format
    later = "{0} + :shift * {1}".format

    def fields(*ids):
        changes = [f"'$.{name}', {renamed(f'''json_extract(fields, '$.{name}')''')}" for name in ids]
        started_at = later("json_extract(fields, '$.started_at')", 1)
        return f"json_replace(fields, {', '.join(changes)}, '$.started_at', {started_at})"

    own = {name: renamed(name) for name in ("id", "run_id", "cause_id", "run")}
    own |= {
        "started_at": later("started_at", 1),
        "started_us": later("started_us", 10**6),
        "correlation": "random()",
    }
    own |= {name: f"{name} + :shift" for name in ("seq", "root", "parent")}
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -60000")
        for table, rows in (("records", RECORDED), ("contents", RECORDED), ("links", RECORDED), ("requests", None)):
            own["fields"] = fields("id", "run_id", "cause.id") if rows else fields("id", "run_id", "correlation_id")
            columns = ", ".join(own.get(name, name) for _, name, *_ in db.execute(f"PRAGMA table_info({table})"))
            (last,) = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()
            for shift in range(RECORDED, count, RECORDED):
                db.execute(f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE rowid <= {last}", {"shift": shift})
        db.execute("UPDATE store SET last_seq = ?1, records = ?1", [count])
        db.execute("UPDATE link_state SET missing = ?", [f"[[{count + 1}, {2**62}]]"])


async def show(app, name, route):
    times = []
    while len(times) < TRIES and sum(times) < 3000:
        start = time.perf_counter()
        reply = await get(app, route, on_send=discard)
        times.append((time.perf_counter() - start) * 1000)
        assert reply.status == 200, reply.body
    stall = await longest_stall(get(app, route, on_send=discard))
    print(f"| {name} | {times[0]:,.0f} | {statistics.median(times):,.0f} | {stall:,.0f} |", flush=True)


def show_head(title):
    print(f"\n{title}\n\n| Read | ms, first | ms, median of up to {TRIES} | Longest stall, ms |\n{'| --- ' * 4}|")


async def large_file(path, count):
    if not path.exists():
        await record(path)
        multiply(path, count)
        load(str(path), [])
    with path.open("rb") as file:
        while file.read(2**22):
            pass
    _, app = recorded(database=path, database_max_bytes=2**40)
    await get(app, "/stats?limit=1")
    show_head(f"{count:,} records, {CALLS} to a request: {path.stat().st_size / 1e6:,.0f} MB")
    await show(app, "the last 50 runs (target 100 ms)", "/runs?limit=50")
    newest = (await get(app, "/runs?limit=50")).json()
    assert [one["count"] for one in newest] == [CALLS] * 50
    await show(app, "50 from the middle", f"/runs?limit=50&before={newest[0]['id'].partition('.')[0]}.{count // 2}")
    await show(app, "the last 50 of one tenant in 100", "/runs?limit=50&annotation.tenant=t3")
    await show(app, "one run, by its request's id", f"/runs/{newest[0]['id'].partition('.')[0]}")
    await show(app, "the run of one `x-request-id`", f"/runs?correlation_id={newest[0]['request']['correlation_id']}")
    day = f"since={newest[0]['started_at'] - 90_000:.0f}&until={newest[0]['started_at'] - 3601:.0f}"
    total = (await get(app, f"/stats?{day}")).json()["total"]["count"]
    await show(app, f"one day by tenant, {total:,} records (target 300 ms)", f"/stats?by=annotation.tenant&{day}")
    await show(app, "the same by hour and tenant", f"/stats?by=annotation.tenant&by=hour&{day}")
    await show(app, "one tenant's day", f"/stats?annotation.tenant=t3&{day}")
    await show(app, "all by day and route", "/stats?by=day&by=route")
    await show(app, "all, not grouped (1 s)", "/stats")
    await show(app, "the 10 dearest records of all", "?sort=cost&limit=10&summary=true")
    await show(app, "the 10 dearest runs of one day", f"/runs?sort=cost&limit=10&{day}")
    await show(app, "the 10 slowest runs of one day", f"/runs?sort=duration_ms&limit=10&{day}")
    await shut_down(app)


async def as_a_tenant(path):
    """It comes last, since it ends by erasing that tenant."""
    recorder, app = recorded(database=path, database_max_bytes=2**40, authorize=lambda _: {"annotation.tenant": "t3"})
    show_head("As one tenant in 100, confined by `authorize`")
    await show(app, "the last 50 runs", "/runs?limit=50")
    await show(app, "the last 100 records", "?limit=100&summary=true")
    await show(app, "all its totals", "/stats")
    start, count = time.perf_counter(), await recorder.delete(annotation={"tenant": "t3"})
    print(f"| erasing its {count:,} records | {(time.perf_counter() - start) * 1000:,.0f} | | |")
    await shut_down(app)


async def long_run(**store):
    _, app = recorded(provider, **store)
    with annotated(run_id="long"):
        await play(app, agent_run(0, 250, 0.5))
    steps = len((await get(app, "/runs/long")).json()["steps"])
    await show(app, f"{steps} steps, {'SQLite' if store else 'memory'}", "/runs/long")


async def main(arguments):
    anyio.current_time()
    with tempfile.TemporaryDirectory() as folder:
        show_head("An agent's run of 250 turns")
        await long_run()
        await long_run(database=f"{folder}/long.db")
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            await large_file(Path(folder, "records.db"), count)
            await as_a_tenant(Path(folder, "records.db"))


if __name__ == "__main__":
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(large_file(Path(sys.argv[2] if sys.argv[2:] else f"{folder}/records.db"), int(sys.argv[1])))
