"""What the proxy costs: its own CPU per request, as a multiple of the bare host's. Others are measured beside it.

python -m benchmarks.proxy [--mitmdump PATH]
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial

import aiohttp
import httpx2
import psutil

from asgi_recorder.client import Client
from benchmarks import harness, hosts
from tests.support.servers import spawn

PACED = "/paced/v1/chat/completions"
CASES = {
    # A name: the request, how many of them a round sends, and the target.
    "one small reply": (harness.request(), 600, 8),
    "200 chunks": (harness.request(200), 48, 2.5),
    # A host that does no work sends faster than any model, and a proxy then gets many chunks with each read.
    "200 chunks, 2 ms apart": (harness.request(200, path=PACED), 8, 2.5),
}


def create_host():
    app, frames = hosts.create(), [frame.encode() for frame in hosts.frames(200)]

    async def host(scope, receive, send):
        if scope.get("path") != PACED:
            return await app(scope, receive, send)
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for frame in frames:
            await send({"type": "http.response.body", "body": frame, "more_body": True})
            await asyncio.sleep(0.002)
        await send({"type": "http.response.body"})

    return host


def create_usual_proxy():
    """What people write: httpx2 inside an ASGI app. It records nothing."""
    http = httpx2.AsyncClient(base_url=os.environ["BENCHMARK_UPSTREAM"], trust_env=False, timeout=None)

    async def proxy(scope, receive, send):
        target, body = f"{scope['path']}?{scope['query_string'].decode()}", (await receive())["body"]
        async with http.stream("POST", target, content=body, headers=scope["headers"]) as reply:
            headers = [header for header in reply.headers.raw if header[0].startswith(b"content-")]
            await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
            async for chunk in reply.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return proxy


def create_aiohttp_proxy():
    """The same on the fastest general client. Its session has to be made on the server's loop."""
    session = cache(lambda: aiohttp.ClientSession(os.environ["BENCHMARK_UPSTREAM"], auto_decompress=False))

    async def proxy(scope, receive, send):
        target, body = f"{scope['path']}?{scope['query_string'].decode()}", (await receive())["body"]
        given = [(name.decode(), value.decode()) for name, value in scope["headers"]]
        async with session().post(target, data=body, headers=given) as reply:
            headers = [header for header in reply.raw_headers if header[0].startswith(b"content-")]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            async for chunk in reply.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return proxy


def cpu_seconds(pid):
    if sys.platform == "linux":  # the process's own clock, by the id that clock_getcpuclockid gives
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


async def cpu_per_request(server, data, count):
    before = cpu_seconds(server.process.pid)
    await harness.load(server.port, data, count)
    return (cpu_seconds(server.process.pid) - before) / count


def start(exits, stack, mitmdump):
    scratch = exits.enter_context(tempfile.TemporaryDirectory())
    uvicorn = (sys.executable, "-m", "uvicorn", "--port", "{port}", "--no-access-log", "--timeout-keep-alive", "600")
    host = exits.enter_context(spawn(*uvicorn, *harness.STACKS[stack], "--factory", "benchmarks.proxy:create_host"))
    ours = (sys.executable, "-m", "asgi_recorder", "proxy", host.url, "--port", "{port}", "--token", "benchmark")
    commands = {
        "proxy": ours,
        "proxy --save": (*ours, "--save", f"{scratch}/saved.jsonl"),
        "httpx2 relay": (*uvicorn, "--lifespan", "off", "--factory", "benchmarks.proxy:create_usual_proxy"),
        "aiohttp relay": (*uvicorn, "--lifespan", "off", "--factory", "benchmarks.proxy:create_aiohttp_proxy"),
    }
    if mitmdump:
        theirs = (mitmdump, "-q", "--mode", f"reverse:{host.url}", "--listen-host", "127.0.0.1", "-p", "{port}")
        theirs += ("--set", f"confdir={scratch}")
        commands["mitmproxy, streaming"] = (
            *theirs,
            "--set",
            "stream_large_bodies=1k",
            "--set",
            "store_streamed_bodies",
        )
        commands["mitmproxy, holding replies back"] = theirs
    env = {"BENCHMARK_UPSTREAM": host.url}
    return {"host": host} | {name: exits.enter_context(spawn(*command, env=env)) for name, command in commands.items()}


async def main(arguments):
    print(harness.machine())
    if arguments.mitmdump:
        print(*subprocess.check_output([arguments.mitmdump, "--version"], text=True).splitlines()[:2], sep=", ")
    else:
        print("mitmdump was not found, so mitmproxy is left out")
    for stack in arguments.stack or harness.STACKS:
        with contextlib.ExitStack() as exits:
            servers = start(exits, stack, arguments.mitmdump)
            names = list(servers)[1:]
            print(f"\nhost on {stack}: multiples of its CPU, median (quartiles) of {arguments.rounds} rounds\n")
            print("| Case | Host, µs | Target |", " | ".join(names), "|\n" + "| --- " * (3 + len(names)) + "|")
            for case, (data, count, target) in CASES.items():
                runs = {}
                for name, server in servers.items():
                    share = count if name == "host" or name.startswith(("proxy", "aiohttp")) else max(8, count // 6)
                    runs[name] = partial(cpu_per_request, server, data, share)
                    for _ in range(2):  # the first case fills the store
                        await runs[name]()
                costs = await harness.interleave(runs, arguments.rounds)
                cells = [harness.ratio(costs[name], costs["host"]) for name in names]
                print(f"| {case} | {statistics.median(costs['host']) * 1e6:,.0f} | {target} |", " | ".join(cells), "|")
            with Client(servers["proxy"].url, "benchmark") as client:
                total = client.stats()["total"]
            assert total["completed"] == total["count"] == 1000, total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__.partition("\n")[0])
    parser.add_argument("--mitmdump", default=shutil.which("mitmdump"), help="install it in an environment of its own")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--stack", action="append", choices=harness.STACKS)
    asyncio.run(main(parser.parse_args()))
