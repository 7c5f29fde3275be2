"""PostgreSQL at 100,000 records and at a million, beside a plain table of JSON bodies on the same server.

`python -m benchmarks.postgres FOLDER PART...` keeps the server's data in FOLDER, and uses it again. A part is `disk`,
or `load`, `read` or `write` with a size, as in `read:100000`.
"""

import asyncio
import contextlib
import logging
import random
import statistics
import sys
import time
from pathlib import Path

import orjson
import psutil
import psycopg

from asgi_recorder._cli.postgres import link_all
from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._record.record import Stored
from asgi_recorder._settings import Settings
from asgi_recorder._store.postgres.backend import PostgresBackend
from benchmarks import harness
from benchmarks.database import SIZES, records
from benchmarks.stall import discard, longest_stall
from tests.support import runs
from tests.support.asgi import get, memory, recorded, shut_down
from tests.support.postgres import USER, Postgres, query
from tests.support.runs import START

LOADED = 5000
"""The rest are copies of these, under other ids and times."""
CALLS, TENANTS, USERS = 4, 50, 1000
"""A request makes `CALLS` calls."""
TRIES, LONG_SECONDS = 5, 3
WORKERS, RATE, SECONDS = 4, 1000, 10
SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "8GB"}
NO_LIMIT = {"database_max_bytes": 2**42}

BASELINE = """CREATE TABLE plain (
    seq bigserial PRIMARY KEY, started_at float8, fields jsonb, annotations jsonb, request jsonb, response jsonb
); CREATE INDEX ON plain (started_at)"""
FILL_BASELINE = """INSERT INTO plain (started_at, fields, annotations, request, response)
SELECT started_at, fields::jsonb, annotations::jsonb, request::jsonb, response::jsonb FROM asgi_recorder.exchanges"""


def reads(count):
    """Each with its route, and what it would take in the plain table. A record begins each second."""
    since, request = START + count - 90_000, f"c{count // 3 // LOADED}-7"
    day, in_day = f"since={since:.0f}&until={since + 86_399:.0f}", f"started_at BETWEEN {since} AND {since + 86_399}"
    sums = "count(*), sum((fields -> 'tokens' ->> 'input')::int), sum((fields ->> 'cost')::float8)"
    median = "percentile_disc(0.5) WITHIN GROUP (ORDER BY (fields ->> 'duration_ms')::float8)"

    def search(text):
        has_it = " OR ".join(f"{body}::text ILIKE '%{text}%'" for body in ("request", "response"))
        return f"SELECT * FROM plain WHERE {in_day} AND ({has_it})"

    return {
        "The newest 100 records (50)": ("?limit=100", "SELECT * FROM plain ORDER BY started_at DESC LIMIT 100"),
        "The newest 50 runs (50)": (
            "/runs?limit=50",
            f"SELECT fields ->> 'run_id', {sums} FROM plain GROUP BY 1 ORDER BY min(started_at) DESC LIMIT 50",
        ),
        "One run by its request's id (100)": (
            f"/runs/{request}",
            f"SELECT * FROM plain WHERE fields -> 'cause' ->> 'id' = '{request}'",
        ),
        "One day by tenant (300)": (
            f"/stats?by=annotation.tenant&{day}",
            f"SELECT annotations ->> 'tenant', {sums}, {median} FROM plain WHERE {in_day} GROUP BY 1",
        ),
        "Search in one day, a rare word (1,000)": (f"?q=ticket77x&{day}", search("ticket77x")),
        "Search in one day, common words in an order that none has (1,000)": (
            f"?q=question+number+answer&{day}",
            search("question number answer"),
        ),
        "One user's newest 100 records": (
            "?limit=100&annotation.user=u-7",
            "SELECT * FROM plain WHERE annotations ->> 'user' = 'u-7' ORDER BY started_at DESC LIMIT 100",
        ),
        "The newest 50 conversations": ("/conversations?limit=50", None),
        "Totals of all, by day": (
            "/stats?by=day",
            f"SELECT floor(started_at / 86400), {sums}, {median} FROM plain GROUP BY 1",
        ),
    }


def new_database(server, name):
    """Its URL, and whether it is new."""
    if is_new := not server.as_admin(f"SELECT 1 FROM pg_database WHERE datname = '{name}'"):
        server.as_admin(f"CREATE DATABASE {name} OWNER {USER}")
    return server.url_of(name), is_new


async def calls_and_requests():
    rng, calls, requests = random.Random(0), [], []
    for number, stored in enumerate(await records(LOADED)):
        fields = stored.fields() | {"id": f"r0-{number}", "direction": "outbound", "cost": rng.random() / 100}
        if number % CALLS == 0:
            cause, user = {"id": f"c0-{number // CALLS}", "method": "POST", "url": "/ask"}, rng.randrange(USERS)
            notes = orjson.dumps({"tenant": f"t-{user % TENANTS}", "user": f"u-{user}"})
            own = {"model": "unknown", "direction": "inbound", "run_id": cause["id"], "run_index": CALLS - 1}
            requests.append(Stored(fields | cause | own | {"cause": None}, annotations=notes))
        fields |= {"cause": cause, "run_id": cause["id"], "run_index": number % CALLS}
        calls.append(Stored(fields, stored.request, stored.response, annotations=notes))
    return calls, requests


def multiply(db, count):
    """Copies the rows of every table, links too, which is many times quicker than to write and link more."""
    shift = f"copy * {LOADED}"

    def renamed(text):
        return f"replace(replace({text}, 'r0-', 'r' || copy || '-'), 'c0-', 'c' || copy || '-')"

    start = f"""regexp_replace({renamed("fields")}, '"started_at":[0-9.]+', '"started_at":' || started_at + {shift})"""
    changes = {name: renamed(name) for name in ("id", "run_id", "cause_id", "run")} | {"fields": start}
    changes |= {name: f"{name} + {shift}" for name in ("seq", "parent", "root", "started_at", "twin_at")}
    changes |= {name: f"{name} # copy" for name in ("hash", "prompt", "attempt", "asks")}
    changes |= {name: f"ARRAY(SELECT unnest({name}) # copy)" for name in ("keys", "keys_read")}
    changes["started_us"] = f"started_us + {shift} * 1e6"
    db.execute("SET search_path = asgi_recorder; SET maintenance_work_mem = '512MB'")
    for table in ("contents", "records", "requests", "links", "link_digests", "link_keys", "link_reads"):
        names = [column.name for column in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
        source = (
            "contents JOIN (SELECT seq, started_at FROM records) AS own USING (seq)" if table == "contents" else table
        )
        db.execute(f"CREATE TEMPORARY TABLE first AS SELECT * FROM {source}")
        columns = ", ".join(changes.get(name, name) for name in names)
        for copy in range(1, count // LOADED):
            db.execute(f"INSERT INTO {table} SELECT {columns} FROM first, (SELECT {copy}::bigint AS copy) AS this")
        db.execute("DROP TABLE first")
    db.execute(f"UPDATE store SET last_seq = {count}, records = {count}, bytes = bytes * {count // LOADED}")
    db.execute("UPDATE link_state SET missing = %s", [f"[[{count + 1}, {2**62}]]"])


async def load(server, count):
    url, is_new = new_database(server, f"records_{count}")
    if is_new:
        with contextlib.closing(PostgresBackend(PostgresUrl(url), Settings(**NO_LIMIT))) as backend:
            calls, requests = await calls_and_requests()
            backend.write(calls, 0, requests)
            link_all(backend)
        query(url, BASELINE)
        with psycopg.connect(url, autocommit=True) as db:
            multiply(db, count)
        query(url, FILL_BASELINE)
        server.as_admin("VACUUM ANALYZE", f"records_{count}")
        server.as_admin("CHECKPOINT")
    return url


def sizes(url):
    """In bytes, of our tables and of the plain one, with their indexes."""
    size = "SELECT sum(pg_total_relation_size(format('%%I.%%I', schemaname, tablename))) FROM pg_tables"
    return [int(query(url, f"{size} WHERE schemaname = %s", schema)[0][0]) for schema in ("asgi_recorder", "public")]


async def timed(ask):
    """The median, in milliseconds, after a first try that is left out unless it is long."""
    times = []
    while len(times) <= TRIES and sum(times) < LONG_SECONDS:
        started = time.perf_counter()
        await ask()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:] or times) * 1000


async def reading(server, count):
    url = await load(server, count)
    (ours, plain), app = sizes(url), recorded(database=url, **NO_LIMIT)[1]
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    assert len((await get(app, "/runs?limit=50")).json()) == 50
    print(f"\n{count:,} records: {ours / 1e6:,.0f} MB, and {plain / 1e6:,.0f} MB in the plain table.", end=" ")
    print(f"They count as {(await memory_of(app))['bytes'] / 1e6:,.0f} MB.", end=" ")
    print(f"A new worker's first page of runs took {(time.perf_counter() - started) * 1000:.0f} ms.")
    print("\n| Read (target) | ms | Plain table, ms | Longest stall, ms |\n| --- | --- | --- | --- |")
    with psycopg.connect(url, autocommit=True) as db:
        for name, (route, statement) in reads(count).items():

            async def ask(route=route):
                assert (await get(app, route, on_send=discard)).status == 200

            async def ask_plain(statement=statement):
                db.execute(statement).fetchall()

            own, other = await timed(ask), f"{await timed(ask_plain):,.0f}" if statement else ""
            print(f"| {name} | {own:,.0f} | {other} | {await longest_stall(ask()):.1f} |", flush=True)
    print(f"\nThe reader's memory grew by {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB.")
    await shut_down(app)


async def memory_of(app):
    return (await get(app, "/stats?id=none")).json()["recorder"]


async def writing(server, count):
    """At a steady rate, and then as fast as the workers take requests. What it wrote is then deleted."""
    url = await load(server, count)
    recorder, app = recorded(database=url, **NO_LIMIT)
    print(f"\n| {WORKERS} workers, {count:,} records | Requests a second | Stored | Dropped", end=" ")
    print("| Last one's delay, ms | CPU a record, µs: workers | server |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(harness.host({"database": url} | NO_LIMIT, "httptools")) for _ in range(WORKERS)]
        for name, pause in (("Steady", 0.1), ("Flat out", 0)):
            before, cpu, started = await memory_of(app), server_cpu(server), time.monotonic()
            own = sum(map(harness.cpu_seconds, hosts))
            for step in range(10 * SECONDS):
                sends = (harness.load(one.port, harness.request(), RATE // 10 // WORKERS, 2) for one in hosts)
                await asyncio.gather(*sends)
                await asyncio.sleep(started + (step + 1) * pause - time.monotonic())
            ended, sent = time.monotonic(), RATE * SECONDS
            while (now := await memory_of(app))["records"] - before["records"] < sent and time.monotonic() < ended + 30:
                await asyncio.sleep(0.02)
            delay, stored = time.monotonic() - ended, now["records"] - before["records"]
            figures = f"{sent / (ended - started):,.0f} | {stored:,} of {sent:,} | {now['dropped']['database']}"
            spent = sum(map(harness.cpu_seconds, hosts)) - own, server_cpu(server) - cpu
            costs = " | ".join(f"{seconds / sent * 1e6:.0f}" for seconds in spent)
            print(f"| {name} | {figures} | {delay * 1000:.0f} | {costs} |", flush=True)
    started = time.monotonic()
    print(f"\nDeleted {await recorder.delete(model='m'):,} in {time.monotonic() - started:.1f} s.")
    await shut_down(app)
    with contextlib.closing(PostgresBackend(PostgresUrl(url), Settings(**NO_LIMIT))) as backend:
        link_all(backend)


def server_cpu(server):
    """With that of the sessions which have ended."""
    parent = psutil.Process(server.process.pid)
    return sum(parent.cpu_times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in parent.children())


async def disk(server):
    server.as_admin("DROP DATABASE IF EXISTS agents")
    url, _ = new_database(server, "agents")
    _, app = recorded(runs.provider, database=url, max_bytes=2**29)
    exchanges = list(runs.interleaved([runs.agent_run(seed) for seed in range(6)]))
    await runs.play(app, exchanges)
    assert sum(run["count"] for run in (await get(app, "/runs")).json()) == len(exchanges)
    counted = (await memory(app))["bytes"]
    query(url, BASELINE)
    query(url, FILL_BASELINE)
    (ours, plain), sent = sizes(url), sum(len(one.request) + len(one.response) for one in exchanges)
    print(f"\nSix runs of 150 turns, {sent / 1e6:.0f} MB of bodies: {ours / 1e6:.1f} MB with their links,", end=" ")
    print(f"which count as {counted / 1e6:.1f}. The plain table has {plain / 1e6:.1f}, {plain / ours:.1f} times that.")


async def main(_):
    with Postgres(settings=SETTINGS) as server:
        await disk(server)
        for count in SIZES:
            await reading(server, count)
            await writing(server, count)


if __name__ == "__main__":
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    print(harness.machine())
    with Postgres(Path(sys.argv[1]), SETTINGS) as running:
        for part, *size in (argument.split(":") for argument in sys.argv[2:]):
            function = {"disk": disk, "load": load, "read": reading, "write": writing}[part]
            asyncio.run(function(running, *map(int, size)))
