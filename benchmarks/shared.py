"""Four workers that share their records through Valkey: what arrives, what it costs them, and what it costs Valkey."""

import asyncio
import contextlib
import re
import statistics
import tempfile
from functools import partial

from benchmarks import harness
from tests.support.servers import wait_until
from tests.support.valkey import Valkey

WORKERS = 4
RECORDS = 100_000
CONNECTIONS = harness.CONNECTIONS * WORKERS


@contextlib.contextmanager
def workers(options, stack, count=WORKERS):
    with harness.host(options, stack, ("--workers", str(count))) as server:
        wait_until(lambda: server.output.count("startup complete") == count, 120)
        yield server


def valkey_cpu(valkey):
    figures = valkey.client.info("cpu")
    return figures["used_cpu_sys"] + figures["used_cpu_user"]


async def written(valkey, prefix, count):
    async with asyncio.timeout(120):
        while int(valkey.client.hget(f"{prefix}:v1:meta", "seq") or 0) < count:
            await asyncio.sleep(0.01)


async def completeness(valkey):
    async def follow():
        ids = []
        while len(ids) < RECORDS:
            line = await reader.readline()
            assert line and not line.startswith(b"event: dropped"), line
            ids += re.findall(rb'"records":\[\{"id":"([^"]+)"', line)
        return ids

    options = {"redis_url": valkey.url, "redis_prefix": "all", "max_records": RECORDS, "max_bytes": 2**30}
    with workers(options, "httptools") as server:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        # HTTP/1.0, so that no chunk framing falls inside a line.
        writer.write(b"GET /engines/requests/stream HTTP/1.0\r\nHost: localhost\r\n\r\n")
        await reader.readuntil(b"connected")
        following = asyncio.create_task(follow())
        await harness.load(server.port, harness.request(), RECORDS, CONNECTIONS)
        ids = await asyncio.wait_for(following, 300)
        writer.close()
    writers = len({id.partition(b"-")[0] for id in ids})
    memory = valkey.client.info("memory")["used_memory"] / RECORDS
    print(
        f"\n{RECORDS:,} requests to {writers} workers: {valkey.client.xlen('all:v1:records'):,} in Valkey, at "
        f"{memory:,.0f} bytes each; one subscriber got {len(ids):,}, of which {len(set(ids)):,} distinct.\n"
    )
    valkey.client.flushall()


async def cost(valkey, name, data, count, stack, processes, rounds):
    sent, valkey_costs = 0, []

    async def run(server):
        nonlocal sent
        before = harness.tree_cpu_seconds(server), valkey_cpu(valkey)
        await harness.load(server.port, data, count, harness.CONNECTIONS * processes)
        if server is shared:
            sent += count
            await written(valkey, "cost", sent)
            valkey_costs.append((valkey_cpu(valkey) - before[1]) / count)
        return (harness.tree_cpu_seconds(server) - before[0]) / count

    options = {"redis_url": valkey.url, "redis_prefix": "cost"}
    with workers(None, stack, processes) as bare, workers(options, stack, processes) as shared:
        runs = {"bare": partial(run, bare), "shared": partial(run, shared)}
        await harness.interleave(runs, 2)
        costs = await harness.interleave(runs, rounds)
    assert int(valkey.client.hget("cost:v1:meta", "dropped")) == 0
    valkey.client.flushall()
    share = harness.ratio(costs["bare"], costs["shared"])
    print(f"| {name} | {stack} | {processes} | {share} | {statistics.median(valkey_costs[2:]) * 1e6:.0f} |", flush=True)


async def main(arguments):
    stream = "200 chunks (target 0.65)", harness.request(200), 400
    # With one worker, it is measured as the database is.
    cases = [(*stream, stack, processes) for stack in arguments.stack or harness.STACKS for processes in (WORKERS, 1)]
    cases += [
        ("one small reply", harness.request(), 4000, "httptools", WORKERS),
        ("20 KB prompt", harness.request(prompt_bytes=20_000), 2000, "httptools", WORKERS),
    ]
    with tempfile.TemporaryDirectory() as folder, Valkey(folder) as valkey:
        if not arguments.case:
            await completeness(valkey)
        print("| Case | Stack | Workers | Share of bare throughput per unit of their CPU | Valkey's µs per record |")
        print("| --- " * 5 + "|")
        for case in cases:
            if not arguments.case or any(word in case[0] for word in arguments.case):
                await cost(valkey, *case, arguments.rounds)
