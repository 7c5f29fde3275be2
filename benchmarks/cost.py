"""What recording costs: a host's CPU per request, as a share of the bare host's throughput."""

import asyncio
import contextlib
import statistics
from dataclasses import dataclass, field
from functools import partial

from benchmarks import harness
from benchmarks.harness import request

# Whether glibc returns a large body's memory to the system, and takes it again for the next request, depends on what
# lies at the top of the heap. That differs from one process to the next, and can double a host's cost.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@dataclass
class Case:
    name: str
    data: bytes
    count: int
    warm_up: int = 1200
    """Enough requests to fill the store."""
    options: dict = field(default_factory=dict)
    subscribers: int = 0
    query: str = ""
    guard: float | None = None
    """The least share that a change may leave."""
    with_usual: bool = False


CASES = [
    Case("not recorded", request(path="/other"), 500, with_usual=True),
    Case("not recorded, with outbound=True", request(path="/other"), 500, options={"outbound": True}),
    Case(
        "not recorded, with MCP's Accept", request(path="/other").replace(b"json", b"json, text/event-stream", 1), 500
    ),
    Case("one small reply", request(), 500, guard=0.60, with_usual=True),
    Case("200 chunks, unread", request(200), 24, guard=0.80, with_usual=True),
    Case("200 chunks, redact", request(200), 24, options={"redact": "benchmarks.hosts:keep"}),
    Case("200 chunks, 1 subscriber", request(200), 24, subscribers=1),
    Case("200 chunks, 1 live subscriber", request(200), 24, subscribers=1, query="?live=true"),
    Case("200 chunks, 100 subscribers", request(200), 24, 100, subscribers=100),
    Case("200 chunks, 1,000 subscribers", request(200), 8, 8, {"max_subscribers": 1000}, subscribers=1000),
    Case("5 KB prompt", request(prompt_bytes=5000), 500),
    Case("200 KB prompt", harness.unrelated_requests(200_000), 100, 400),
    Case("2 MB prompt", harness.unrelated_requests(2_000_000), 16, 48),
    # A small store, so that it is soon full by bytes as well as by count.
    Case("4,000 chunks, store full", request(4000), 2, 120, {"max_records": 100, "max_bytes": 8 * 2**20}),
    Case("40,000 chunks, store full", request(40_000), 1, 12, {"max_records": 10, "max_bytes": 8 * 2**20}),
]


async def cpu_per_request(server, case, count, seen=()):
    before, due = harness.cpu_seconds(server), min(seen, default=0) + count
    await harness.load(server.port, case.data, count)
    async with asyncio.timeout(120):
        while seen and min(seen) < due:  # every subscriber has to have read every record
            await asyncio.sleep(0.002)
    return (harness.cpu_seconds(server) - before) / count


async def measure(case, stack, rounds):
    variants = {"bare": None, "recorder": case.options} | ({"usual": "usual"} if case.with_usual else {})
    async with contextlib.AsyncExitStack() as exits:
        servers = {
            name: exits.enter_context(harness.host(variant, stack, env=STEADY_HEAP))
            for name, variant in variants.items()
        }
        recorded = servers["recorder"]
        seen = await exits.enter_async_context(harness.subscribers(recorded.port, case.subscribers, case.query))
        runs = {}
        for name, server in servers.items():
            run = partial(cpu_per_request, server, case, seen=seen if server is recorded else ())
            await run(case.warm_up if server is recorded else case.count)
            runs[name] = partial(run, max(8, case.count // 4) if name == "usual" else case.count)
        costs = await harness.interleave(runs, rounds)
        figures = harness.fetch(recorded, "/engines/requests/stats")
    total = figures["total"]
    assert total["count"] == total["completed"] and (total["count"] > 0) != ("not recorded" in case.name), figures
    added = statistics.median(a - b for a, b in zip(costs["recorder"], costs["bare"], strict=True))
    usual = harness.ratio(costs["bare"], costs["usual"]) if case.with_usual else ""
    cells = (f"{statistics.median(costs['bare']) * 1e6:,.0f}", f"{added * 1e6:,.0f}")
    return (case.name, *cells, harness.ratio(costs["bare"], costs["recorder"]), case.guard or "", usual)


async def main(arguments):
    for stack in arguments.stack or harness.STACKS:
        print(f"\nuvicorn on {stack}: share of bare throughput, median (quartiles) of {arguments.rounds} rounds\n")
        print("| Case | Bare, µs | Added, µs | Recorder | Guard | BaseHTTPMiddleware logger |\n" + "| --- " * 6 + "|")
        for case in CASES:
            if not arguments.case or any(word in case.name for word in arguments.case):
                print("|", " | ".join(map(str, await measure(case, stack, arguments.rounds))), "|", flush=True)
