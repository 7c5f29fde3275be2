"""Resident memory of a host under long load, with a subscriber that never reads."""

import asyncio
import tempfile

import psutil

from benchmarks import harness

MIB = 2**20
STEPS = 5


async def measure(name, data, requests, options):
    with harness.host(options, "httptools") as server:
        process = psutil.Process(server.process.pid)
        await harness.load(server.port, harness.request(path="/other"), 1000)
        async with harness.subscribers(server.port, 1, "?live=true", reading=False):
            start, growth = process.memory_info().rss, []
            for _ in range(STEPS):
                await harness.load(server.port, data, requests // STEPS)
                growth.append((process.memory_info().rss - start) / MIB)
            figures = harness.fetch(server, "/engines/requests/stats?limit=1")["recorder"]
    assert figures["subscribers"] == 1 and figures["records"] + figures["evicted"] == requests, figures
    share = max(growth) * MIB / figures["max_bytes"]
    steps = ", ".join(f"{size:.0f}" for size in growth)
    print(f"| {name} | {requests:,} | {figures['max_bytes'] // MIB} | {steps} | {share:.2f} |", flush=True)


async def peak(name, options, count=600):
    """Requests of 1.9 MB, as fast as 8 connections send them. An output that falls behind fills its queue."""
    with harness.host(options, "httptools") as server:
        process = psutil.Process(server.process.pid)
        await harness.load(server.port, harness.request(prompt_bytes=1_900_000, path="/other"), 50)
        start = most = process.memory_info().rss
        data = harness.unrelated_requests(1_900_000)
        load = asyncio.ensure_future(harness.load(server.port, data, count))
        while not (await asyncio.wait([load], timeout=0.01))[0]:
            most = max(most, process.memory_info().rss)
        load.result()
        figures = harness.fetch(server, "/engines/requests/stats?limit=1")["recorder"]
    limits = (2 + sum(name in options for name in ("save_to", "on_record"))) * figures["max_bytes"] // MIB
    print(f"| {name} | {(most - start) / MIB:.0f} | {limits} | {(most - start) / MIB / limits:.2f} |", flush=True)


async def main(arguments):
    print("\nGrowth of resident memory, with a stuck subscriber (target: flat, and under 1.5 times max_bytes)\n")
    print(
        "| Case | Requests | max_bytes, MiB | Growth after each fifth, MiB | Times max_bytes |\n" + "| --- " * 5 + "|"
    )
    count, by_bytes = arguments.requests, {"max_records": 10**9}
    await measure("small replies, defaults", harness.request(), count, {})
    await measure("small replies, bounded by bytes alone", harness.request(), count, by_bytes)
    await measure("70 KB prompts, defaults", harness.unrelated_requests(70_000), count, {})
    await measure("200 chunks, bounded by bytes alone", harness.request(200), count // 10, by_bytes)
    ten_times = by_bytes | {"max_bytes": 640 * MIB}
    await measure("small replies, ten times the size", harness.request(), count, ten_times)

    print("\nPeak growth under requests of 1.9 MB (target: within the store, the bodies in flight and the queues)\n")
    print("| Case | Peak growth, MiB | The limits together, MiB | Ratio |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        await peak("defaults", {})
        await peak("metrics", {"metrics": True})
        await peak("save_to and metrics", {"save_to": f"{folder}/history.jsonl", "metrics": True})
        await peak("an on_record that sleeps 0.1 s", {"on_record": "benchmarks.hosts:keep_slowly"})
        await peak("a redact that sleeps 0.1 s", {"redact": "benchmarks.hosts:keep_slowly"}, 200)
