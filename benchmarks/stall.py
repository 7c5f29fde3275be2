"""The longest that the event loop is held up while a full store is read, and while a huge request is recorded."""

import asyncio
import gc
import itertools
import json
import statistics
import time

import anyio

from asgi_recorder import RecorderMiddleware
from benchmarks.hosts import REPLY, frames
from tests.support.asgi import call, get, host, question

MIB = 2**20
PROSE = "What is the capital of Frånce? "
READS = {"list": "", "search": "?q=abs%C3%A9nt", "summaries": "?summary=true", "stats": "/stats"}


async def discard(message):
    message["body"] = b""
    await asyncio.sleep(0)


async def longest_stall(work):
    """Wall time between the turns of a task that always wants to run, so other threads' hold on the GIL counts."""
    task, longest = asyncio.ensure_future(work), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0)
        longest = max(longest, time.perf_counter() - before)
    task.result()
    return longest * 1000


async def fill(app, body, count, scale):
    wrapped = RecorderMiddleware(app, token="t", allow_local=True, max_records=1000 * scale, max_bytes=64 * MIB * scale)
    for _ in range(count * scale):
        await call(wrapped, body=bytes(bytearray(body)))
    gc.collect()  # the store of the run before
    return wrapped


def show(name, stalls):
    print(f"| {name} | {statistics.median(stalls):.1f} | {max(stalls):.1f} |", flush=True)


async def main(arguments):
    print("\nLongest stall of the event loop in ms, median and worst of 3 runs\n")
    print("| Case | Median | Worst |\n| --- | --- | --- |")
    anyio.current_time()  # as the middleware does at start-up, which there is none of here
    vectors = json.dumps({"data": [{"embedding": [0.0123456789] * 1536}] * 48}).encode()
    stores = {
        "200-chunk streams, not yet folded": (host(*(frame.encode() for frame in frames(200))), question(), 1000),
        "60 KB prompts": (host(REPLY), question(PROSE * 1700), 1000),
        "1 MB embeddings": (host(vectors), question(), 64),
    }
    for (name, store), scale in itertools.product(stores.items(), (1, 10)):
        stalls = []
        for first in range(3):
            # The first read folds, so each run begins with another.
            app = None
            app, routes = await fill(*store, scale), list(READS.values())
            reads = routes[first:] + routes[:first]
            stalls.append(max([await longest_stall(get(app, route, on_send=discard)) for route in reads]))
        show(f"{', '.join(READS)}: {store[2] * scale:,} {name}", stalls)

    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 5 * MIB}}]
    for name, body in {"image": question(image), "prompt": question(PROSE * 580_000)}.items():
        app = await fill(host(REPLY), b"", 0, 1)

        async def record(app=app, body=body):
            await call(app, body=body)
            await get(app, on_send=discard)

        show(f"record and list a 20 MB {name}, in one message", [await longest_stall(record()) for _ in range(3)])
