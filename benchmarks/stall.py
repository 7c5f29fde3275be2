"""The longest that the event loop is held up while a full store is read, and while a huge request is recorded."""

import asyncio
import gc
import itertools
import json
import logging
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import anyio
from starlette.applications import Starlette

from asgi_recorder import Recorder, RecorderMiddleware
from benchmarks.hosts import REPLY, frames
from tests.support.asgi import call, get, host, listed, question
from tests.support.docs import blocks

MIB = 2**20
PROSE = "What is the capital of Frånce? "
READS = {"list": "", "search": "?q=abs%C3%A9nt", "summaries": "?summary=true", "stats": "/stats"}
STREAM = host(*(frame.encode() for frame in frames(200)))
VECTORS = json.dumps({"data": [{"embedding": [0.0123456789] * 1536}] * 48}).encode()
PROMPT = question(PROSE * 1700)
STORES = {
    # Each makes a host and a request from a number, so that large bodies share no text.
    "200-chunk streams, not yet folded": (lambda _: (STREAM, question()), 1000),
    "60 KB prompts": (lambda number: (host(REPLY), PROMPT.replace(b"capital", b"%07d" % number)), 1000),
    "1 MB embeddings": (lambda number: (host(VECTORS.replace(b"1234", b"%04d" % number)), question()), 64),
}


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


async def fill(make, count, scale):
    anyio.current_time()  # as the middleware does at start-up, which there is none of here
    recorder = Recorder(token="t", allow_local=True, max_records=1000 * scale, max_bytes=64 * MIB * scale)
    for app, body in map(make, range(count * scale)):
        await call(RecorderMiddleware(app, recorder=recorder), body=body)
    gc.collect()
    return RecorderMiddleware(host(REPLY), recorder=recorder)


async def read_store(name, scale, first):
    """The first read folds, so each run begins with another."""
    app, routes = await fill(*STORES[name], scale), list(READS.values())
    routes = [*routes[first:], *routes[:first]]
    stalls = [await longest_stall(get(app, route, on_send=discard)) for route in routes]
    (newest,) = await listed(app, "?limit=1&summary=true")
    return max(*stalls, await longest_stall(get(app, f"/{newest['id']}/turns", on_send=discard)))


async def record_large(name, _):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 5 * MIB}}]
    app, body = await fill(None, 0, 1), question(image if name == "image" else PROSE * 580_000)

    async def record():
        await call(app, body=body)
        await get(app, on_send=discard)

    return await longest_stall(record())


async def record_upload(_):
    """Its model comes after its file."""
    head = b'--edge\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n'
    file = head % (b"file", b'; filename="a.mp3"') + random.randbytes(20 * MIB)
    body = b"%b\r\n%bwhisper-1\r\n--edge--\r\n" % (file, head % (b"model", b""))
    anyio.current_time()
    app = RecorderMiddleware(host(b'{"text":"Hi"}'), recorder=Recorder(token="t", allow_local=True))
    headers = {"content-type": "multipart/form-data; boundary=edge"}

    async def record():
        await call(app, target="/v1/audio/transcriptions", body=body, headers=headers)
        (newest,) = await listed(app)
        assert (newest["model"], newest["truncated"]) == ("whisper-1", False)

    return await longest_stall(record())


async def redact_large(name, _):
    """With the manual's own function, or with one so slow that the bodies that wait for it fill their budget."""
    (example,) = [block.code for block in blocks("python") if block.heading == "Redacting"]
    exec(example, names := {"app": Starlette()})
    redact, count = (names["hide_addresses"], 3) if name == "manual" else (lambda one: time.sleep(0.1) or one, 45)
    anyio.current_time()
    recorder = Recorder(**{"redact_text" if name == "manual" else "redact": redact})
    app, body = RecorderMiddleware(host(REPLY), recorder=recorder), question((PROSE + "a@b.example ") * 39_000)

    async def record():
        for _ in range(count):
            await call(app, body=[body[start : start + 2**16] for start in range(0, len(body), 2**16)])
        await get(app, "/stats")

    return await longest_stall(record())


def run_quietly(case, *arguments):
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    return asyncio.run(case(*arguments))


def show(name, case, *arguments):
    """Each run has a new process. In an old one, glibc may pause to return the last run's store to the system."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        stalls = [pool.submit(run_quietly, case, *arguments, run).result() for run in range(3)]
    print(f"| {name} | {statistics.median(stalls):.1f} | {max(stalls):.1f} |", flush=True)


async def main(arguments):
    print("\nLongest stall of the event loop in ms, median and worst of 3 runs\n")
    print("| Case | Median | Worst |\n| --- | --- | --- |")
    for name, scale in itertools.product(STORES, (1, 10)):
        show(f"{', '.join(READS)}, turns: {STORES[name][1] * scale:,} {name}", read_store, name, scale)
    for name in ("image", "prompt"):
        show(f"record and list a 20 MB {name}, in one message", record_large, name)
    show("record and list a form with a 20 MB file, in one message", record_upload)
    show("the manual's redact_text, on requests of 1.9 MB", redact_large, "manual")
    show("a redact that sleeps 0.1 s, on 45 such requests", redact_large, "slow")
