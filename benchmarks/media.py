"""What `keep_media` costs for an agent that sends all its screenshots again on every turn."""

import json
import random
import statistics
import tempfile
import time
from functools import partial

from benchmarks.harness import interleave, ratio
from benchmarks.stall import longest_stall
from tests.media.support import MESSAGES, computer_use
from tests.support.asgi import call, memory, recorded, shut_down

TURNS, SCREENSHOT_BYTES, CHUNK_BYTES, ROUNDS = 40, 300_000, 64 * 1024, 5


def requests():
    screenshots = [b"\x89PNG\r\n\x1a\n" + random.Random(turn).randbytes(SCREENSHOT_BYTES) for turn in range(TURNS)]
    bodies = (json.dumps(request).encode() for request, _ in computer_use(screenshots))
    return [[body[at : at + CHUNK_BYTES] for at in range(0, len(body), CHUNK_BYTES)] for body in bodies]


async def record(bodies, has_database, keep_media):
    """The CPU in seconds, the longest stall in milliseconds, and the bytes that are stored."""

    async def send():
        for chunks in bodies:
            await call(app, target=MESSAGES, body=chunks)
            await memory(app)  # as an agent does, it leaves time between its turns

    with tempfile.TemporaryDirectory() as folder:
        _, app = recorded(keep_media=keep_media, database=f"{folder}/records.db" if has_database else None)
        stall = await longest_stall(send())
        held = (await memory(app))["bytes"]
        before = time.process_time()
        await send()
        await shut_down(app)
        return {"cpu": time.process_time() - before, "stall": stall, "held": held}


async def main(arguments):
    bodies = requests()
    sent = sum(len(chunk) for chunks in bodies for chunk in chunks) / 1e6
    print(f"\n{TURNS} screenshots of {SCREENSHOT_BYTES // 1000} KB, each sent on all later turns: {sent:.0f} MB\n")
    print("| Store | `keep_media` | Stored, MB | CPU, ms per MB sent | As a multiple | Longest stall, ms |")
    print("| --- " * 6 + "|")
    for store in ("Memory", "SQLite"):
        runs = {name: partial(record, bodies, store == "SQLite", name == "on") for name in ("off", "on")}
        found = await interleave(runs, ROUNDS)
        for name, rounds in found.items():
            cpu, stall, held = (statistics.median(one[key] for one in rounds) for key in ("cpu", "stall", "held"))
            times = ratio(*([one["cpu"] for one in found[side]] for side in (name, "off"))) if name == "on" else ""
            print(f"| {store} | {name} | {held / 1e6:.1f} | {cpu * 1000 / sent:.1f} | {times} | {stall:.1f} |")
