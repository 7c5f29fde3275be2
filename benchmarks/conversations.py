"""How long conversations take to index and to read, and the longest that the event loop is held up meanwhile."""

import asyncio
import gc
import json
import logging
import random
import statistics
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import anyio

from asgi_recorder._store.sqlite.backend import load
from benchmarks.stall import MIB, discard, longest_stall
from tests.conversations.support import Traffic, Writer, assistant, user
from tests.support.asgi import CHAT, call, chat_reply, get, listed, recorded
from tests.support.runs import agent_run, interleaved, play, provider

RUNS = 3


async def agents(app, count, turns, size, misses=()):
    await play(app, interleaved(agent_run(seed, turns, size, misses) for seed in range(count)))


async def chats(app, count, turns, is_alike):
    """With `is_alike`, all begin with the same greeting and get the same answer."""

    def chat(seed):
        rng, messages = random.Random(seed), []
        for turn in range(turns):
            asked, said = ("Hi", "Hello!") if is_alike and not turn else (rng.randbytes(n).hex() for n in (40, 200))
            messages.append({"role": "user", "content": asked})
            yield json.dumps({"model": "m", "messages": messages}).encode(), chat_reply(said)
            messages.append({"role": "assistant", "content": said})

    for request, reply in interleaved(map(chat, range(count))):
        await call(app, "POST", CHAT, request, reply=(200, "application/json", reply))


STORES = {
    "single questions": lambda app, scale: chats(app, 1000 * scale, 1, False),
    "chats of 5 turns that all begin alike": lambda app, scale: chats(app, 200 * scale, 5, True),
    "agents' runs of 50 turns": lambda app, scale: agents(app, 20 * scale, 50, 0.1),
}
LARGE = {
    "6 runs of 150 turns, 300 MB": lambda app, scale: agents(app, 6, 150, 1.0),
    "1 run of 500 turns, 280 MB": lambda app, scale: agents(app, 1, 500, 0.5),
    "the same, with a clock in its system prompt": lambda app, scale: agents(app, 1, 500, 0.5, range(500)),
}


async def filled(name, scale):
    """Its records are made before the clock starts, since any first read does that."""
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    anyio.current_time()
    _, app = recorded(provider, max_records=1000 * scale, max_bytes=64 * MIB * scale)
    await (STORES | LARGE)[name](app, scale)
    count = (await get(app, "/stats")).json()["total"]["count"]
    gc.collect()
    return app, count


async def read(app, route):
    """In milliseconds: the time alone, with the loop at rest."""
    start = time.perf_counter()
    await get(app, route, on_send=discard)
    return (time.perf_counter() - start) * 1000


async def times(name, scale):
    app, count = await filled(name, scale)
    first, indexed = await read(app, "/conversations"), await read(app, "/conversations")
    (newest,) = await listed(app, "?limit=1&summary=true")
    opened = await read(app, f"/conversations/{newest['id']}?turns=true")
    await chats(app, 1, 1, True)
    return count, first, indexed, await read(app, "/conversations?limit=1"), opened


async def stall(name, scale, collects_garbage):
    """A new index can be what starts a full collection, which takes as long as the process has objects."""
    app, _ = await filled(name, scale)
    if not collects_garbage:
        gc.disable()
    (newest,) = await listed(app, "?limit=1&summary=true")
    routes = ("/conversations", "/conversations", f"/conversations/{newest['id']}?turns=true")
    return max([await longest_stall(get(app, route, on_send=discard)) for route in routes])


async def index_kib(name, scale):
    app, count = await filled(name, scale)
    tracemalloc.start()
    await get(app, "/conversations", on_send=discard)
    gc.collect()
    return tracemalloc.get_traced_memory()[0] / count / 1024


def write_database(path, count, turns):
    """Chats of this many turns, ten at a time."""

    def chat(seed):
        write, history = Writer(seed), []
        for _ in range(turns):
            history += [user(write.text()), assistant(write.text(50))]
            yield traffic.records.pop(traffic.send(history[:-1], history[-1]))

    traffic, seeds = Traffic(), range(count // turns)
    load(path, (one for start in seeds[::10] for one in interleaved(map(chat, seeds[start : start + 10]))))


async def read_database(path):
    """In a new process, as after a restart."""
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    anyio.current_time()
    _, app = recorded(provider, database=path)
    first, again = [await read(app, "/conversations?limit=50") for _ in range(2)]
    old = await read(app, "/conversations/r-1000?turns=true")
    return first, again, old, await longest_stall(get(app, "/conversations?limit=200", on_send=discard))


def show_database(pool, count):
    print(f"\nA database of {count:,} records that has no index yet: milliseconds, each in a new process\n")
    print("| Chats of | First page of 50 | Again | An old one, with turns | Stall |\n" + "| --- " * 5 + "|")
    for turns in (1, 5):
        with tempfile.TemporaryDirectory() as folder:
            write_database(path := f"{folder}/records.db", count, turns)
            figures = pool.submit(run, read_database, path).result()
            print(f"| {turns} turns | {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)


def run(case, *arguments):
    return asyncio.run(case(*arguments))


async def main(arguments):
    print(f"\nConversations: milliseconds, the median of {RUNS} runs; at ten times the size, one run\n")
    columns = ("First list", "List", "Newest, after one more", "One, with turns", "Stall", "Stall without GC")
    print(f"| Store | Records | {' | '.join(columns)} | KiB a record |")
    print("| --- " * 9 + "|")
    cases = [(name, scale) for name in STORES for scale in (1, 10)] + [(name, 1) for name in LARGE]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for case in cases:
            if arguments.case and not any(word in f"{case[0]} x{case[1]}," for word in arguments.case):
                continue
            runs = range(RUNS if case[1] == 1 else 1)
            measured = [pool.submit(run, times, *case).result() for _ in runs]
            figures = [statistics.median(column) for column in zip(*measured, strict=True)]
            for collects_garbage in (True, False):
                stalls = [pool.submit(run, stall, *case, collects_garbage).result() for _ in runs]
                figures.append(statistics.median(stalls))
            memory = f"{pool.submit(run, index_kib, *case).result():.1f}" if case[1] == 1 else ""
            print(f"| {case[0]} | {' | '.join(f'{figure:,.0f}' for figure in figures)} | {memory} |", flush=True)
        if not arguments.case or "database" in arguments.case:
            show_database(pool, 100_000)
