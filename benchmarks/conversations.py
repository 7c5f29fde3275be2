"""How long conversations take to link and to read, and the longest that the event loop is held up meanwhile."""

import asyncio
import gc
import json
import logging
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import anyio

from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.backend import load
from benchmarks.stall import MIB, discard, longest_stall
from tests.conversations.support import Traffic, Writer, assistant, user
from tests.support.asgi import CHAT, call, chat_reply, get, listed, recorded, shut_down
from tests.support.runs import agent_run, as_records, interleaved, play, provider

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


async def in_memory(name, scale):
    app, count = await filled(name, scale)
    first, linked = await read(app, "/conversations"), await read(app, "/conversations")
    (newest,) = await listed(app, "?limit=1&summary=true")
    opened = await read(app, f"/conversations/{newest['id']}?turns=true")
    await chats(app, 1, 1, True)
    return count, first, linked, await read(app, "/conversations?limit=1"), opened


async def stall(name, scale):
    app, _ = await filled(name, scale)
    (newest,) = await listed(app, "?limit=1&summary=true")
    routes = ("/conversations", "/conversations", f"/conversations/{newest['id']}?turns=true")
    return max([await longest_stall(get(app, route, on_send=discard)) for route in routes])


def chat_records(count, turns):
    """Chats of this many turns, ten at a time."""

    def chat(seed):
        write, history = Writer(seed), []
        for _ in range(turns):
            history += [user(write.text()), assistant(write.text(50))]
            yield traffic.records.pop(traffic.send(history[:-1], history[-1], tokens=(100, 0)))

    traffic, seeds = Traffic(), range(count // turns)
    return (one for start in seeds[::10] for one in interleaved(map(chat, seeds[start : start + 10])))


def run_records(count, turns, size):
    runs = (as_records(agent_run(seed, turns, size), f"run{seed}") for seed in range(count))
    return map(Stored.from_record, interleaved(runs))


FILES = {
    # Each has its records at a tenth of the size or at the whole, and questions. The first finds the file unlinked.
    "all conversations, of single questions": (lambda scale: chat_records(300 * scale, 1), "/conversations"),
    "all conversations, of 5 turns each": (lambda scale: chat_records(300 * scale, 5), "/conversations"),
    "one run, in the list, then with its exchanges": (
        lambda scale: run_records(1, 150 * scale, 0.05),
        "/conversations",
        "/conversations/run0-1",
    ),
    "six runs, in the list": (lambda scale: run_records(6, 15 * scale, 1.0), "/conversations"),
    "the first 50 conversations": (lambda scale: chat_records(1000 * scale, 5), "/conversations?limit=50"),
}


async def first_question(path, route):
    """In a new process, as after a restart."""
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    anyio.current_time()
    _, app = recorded(database=path)
    count = (await get(app, "/stats")).json()["total"]["count"]
    start = time.process_time()
    first = await read(app, route)
    await read(app, "/conversations?cause=none")  # which waits until all is linked
    spent = time.process_time() - start
    await shut_down(app)
    return count, first, spent * 1e6 / count


def show_files(pool, names):
    print(f"\nConversations in SQLite: the first question of a new process, in ms. Linked: the median of {RUNS}\n")
    print("| Question | Records | Linked by the writer | Never linked | Linking, µs of CPU a record | File grows by |")
    print("| --- " * 6 + "|")
    for name, scale in ((name, scale) for name in names for scale in (1, 10)):
        records, *routes = FILES[name]
        with tempfile.TemporaryDirectory() as folder:
            load(path := f"{folder}/records.db", records(scale))
            size = os.path.getsize(path)
            count, cold, cpu = pool.submit(run, first_question, path, routes[0]).result()
            tries = [
                [pool.submit(run, first_question, path, route).result()[1] for _ in range(RUNS)] for route in routes
            ]
            linked = ", then ".join(f"{statistics.median(times):,.0f}" for times in tries)
            figures = f"{count:,} | {linked} | {cold:,.0f} | {cpu:,.0f}"
            print(f"| {name} | {figures} | {os.path.getsize(path) / size - 1:.0%} |", flush=True)


def show_memory(pool, cases):
    print(f"\nConversations in memory: ms, the median of {RUNS} runs; at ten times the size, one run\n")
    print("| Store | Records | First list | List | Newest, after one more | One, with turns | Stall |")
    print("| --- " * 7 + "|")
    for case in cases:
        runs = range(RUNS if case[1] == 1 else 1)
        measured = [
            (*pool.submit(run, in_memory, *case).result(), pool.submit(run, stall, *case).result()) for _ in runs
        ]
        figures = [statistics.median(column) for column in zip(*measured, strict=True)]
        print(f"| {case[0]} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)


def run(case, *arguments):
    return asyncio.run(case(*arguments))


async def main(arguments):
    """`--case` takes a part of a row's name, `sqlite` or `memory`."""

    def is_chosen(name):
        return not arguments.case or any(word in name for word in arguments.case)

    cases = [(name, scale) for name in STORES for scale in (1, 10)] + [(name, 1) for name in LARGE]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        if names := [name for name in FILES if is_chosen(f"sqlite {name}")]:
            show_files(pool, names)
        if cases := [case for case in cases if is_chosen(f"memory {case[0]} x{case[1]},")]:
            show_memory(pool, cases)
