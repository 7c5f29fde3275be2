"""What readers cost a host: the memory of those that read nothing, and the CPU of those that watch live text."""

import asyncio
import contextlib
import os
import socket
import statistics
import sys
from functools import partial

import psutil

from benchmarks import harness, hosts
from tests.support.asgi import FEED
from tests.support.servers import spawn

MIB = 2**20
READERS = 100
WATCHERS = 50
PACES = {"as fast as it can": (0, 8), "a chunk every 5 ms": (0.005, 1)}
"""The seconds between a host's chunks, and the streams in a round."""
ROUTES = {
    "exports": "/export?id={id}",
    "HAR exports": "/export?format=har&id={id}",
    "lists": "?id={id}",
    "single records": "/{id}",
    "turns": "/{id}/turns",
    "streams": "/stream?full=true&include_existing=true&id={id}",
}


def ask_and_read_nothing(port, target):
    """With a small segment size, so that the kernel does not take the reply off the host's hands."""
    reader = socket.socket()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    reader.connect(("127.0.0.1", port))
    reader.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return reader


async def growth_in_mib(route, records):
    """The most that resident memory has grown by the time that the host is idle."""
    with harness.host({}, "httptools") as server, contextlib.ExitStack() as readers:
        await harness.load(server.port, harness.unrelated_requests(1_900_000), records, connections=1)
        (group,) = harness.fetch(server, f"{FEED}?summary=true")
        assert group["count"] == records
        process = psutil.Process(server.process.pid)
        start = most = process.memory_info().rss
        for number in range(READERS):
            target = FEED + route.format(id=group["records"][number % records]["id"])
            readers.enter_context(ask_and_read_nothing(server.port, target))
        before = -1.0
        while (used := harness.cpu_seconds(server)) - before > 0.1:
            before = used
            for _ in range(50):
                await asyncio.sleep(0.02)
                most = max(most, process.memory_info().rss)
        return (most - start) / MIB


def paced_host():
    """It lets other tasks run after each chunk, as a model's server does."""
    app, seconds = hosts.create(), float(os.environ["BENCHMARK_PAUSE"])

    async def paced(scope, receive, send):
        async def send_and_pause(message):
            await send(message)
            await asyncio.sleep(seconds)

        await app(scope, receive, send_and_pause if scope.get("path") == harness.CHAT else send)

    return paced


async def cpu_ms_a_stream(server, seen, streams):
    before, wanted = harness.cpu_seconds(server), min(seen) + streams
    await harness.load(server.port, harness.request(200), streams, connections=1)
    while min(seen) < wanted:
        await asyncio.sleep(0.01)
    return (harness.cpu_seconds(server) - before) * 1000 / streams


async def watchers(name, seconds, streams, rounds):
    command = (sys.executable, "-m", "uvicorn", "--factory", "benchmarks.readers:paced_host", "--port", "{port}")
    env = {"BENCHMARK_RECORDER": '{"token": "t"}', "BENCHMARK_PAUSE": str(seconds)}
    async with contextlib.AsyncExitStack() as stack:
        runs = {}
        for query in ("", "?live=true"):
            server = stack.enter_context(spawn(*command, *harness.STACKS["httptools"], "--no-access-log", env=env))
            seen = await stack.enter_async_context(harness.subscribers(server.port, WATCHERS, query))
            runs[query] = partial(cpu_ms_a_stream, server, seen, streams)
        without, live = (await harness.interleave(runs, rounds)).values()
    medians = " | ".join(f"{statistics.median(costs):.1f}" for costs in (without, live))
    print(f"| {name} | {medians} | {harness.ratio(live, without)} |", flush=True)


async def main(arguments):
    print(f"\nGrowth of resident memory in MiB, with {READERS} readers that read nothing (target: under 96)\n")
    print("| Readers | Of one record of 1.9 MB | Of 30 such records |\n| --- | --- | --- |")
    for name, route in ROUTES.items():
        print(f"| {name} | {await growth_in_mib(route, 1):.0f} | {await growth_in_mib(route, 30):.0f} |", flush=True)
    print(f"\nCPU for a stream of 200 chunks, with {WATCHERS} subscribers\n")
    print("| The host sends | Without `live`, ms | With `live=true`, ms | Ratio (quartiles) |\n" + "| --- " * 4 + "|")
    for name, (seconds, streams) in PACES.items():
        await watchers(name, seconds, streams, arguments.rounds)
