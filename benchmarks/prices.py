"""What `cost=True` adds to a new process: when the recorder is made, and with its first list price."""

import asyncio
import json
import resource
import subprocess
import sys
import time

import psutil

from tests.support.asgi import call, host, question, recorded
from tests.support.parts import ROOT

REPLY = json.dumps({"model": "gpt-4o", "choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 9}}).encode()


async def first_cost(**options):
    recorder, app = recorded(host(REPLY), **options)
    made_at = time.process_time()
    await call(app, body=question(model="gpt-4o"))
    return made_at, (await recorder.records())[0].cost


async def measure():
    await first_cost()
    longest = 0.0

    async def tick():
        """In CPU, so that other processes do not count."""
        nonlocal longest
        while True:
            before = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - before)

    ticking, held, start = asyncio.create_task(tick()), psutil.Process().memory_info().rss, time.process_time()
    await asyncio.sleep(0)
    made_at, cost = await first_cost(cost=True)
    seconds, kept = time.process_time() - start, psutil.Process().memory_info().rss - held
    await asyncio.sleep(0.002)
    ticking.cancel()
    assert cost
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - held
    print(f"\nList prices: {(made_at - start) * 1000:.0f} ms of CPU to make the recorder, {seconds * 1000:.0f} in all")
    print(
        f"  {kept / 1e6:.0f} MB kept, {peak / 1e6:.0f} MB at the peak; the loop's longest stall {longest * 1000:.0f} ms"
    )


async def main(arguments):
    await asyncio.to_thread(subprocess.run, [sys.executable, "-m", __name__], cwd=ROOT, check=True)


if __name__ == "__main__":
    asyncio.run(measure())
