"""The memory that agents' runs take in the default store, and what recording them costs."""

import gc
import random
import time
import tracemalloc

import anyio
import orjson

from benchmarks.stall import discard, longest_stall
from tests.store.histories import SHAPES, Exchange, Shape, in_turn, provider, run, send, text
from tests.support import runs
from tests.support.asgi import FEED, call, chat_reply, get, memory, question, recorded

MIB = 2**20


def agent_runs():
    exchanges = runs.interleaved([runs.agent_run(seed) for seed in range(6)])
    return [Exchange(Shape(), one.request, [one.response]) for one in exchanges]


def runs_of(shape, count=6, turns=150):
    return list(in_turn([run(shape, seed, turns) for seed in range(count)]))


def unrelated(size, count):
    rng = random.Random(0)
    words = text(rng, 2 * size)
    starts = [rng.randrange(size) for _ in range(count)]
    prompts = [words[start : start + size].replace("er ", f"er{number} ") for number, start in enumerate(starts)]
    return [Exchange(Shape(api="chat"), question(prompt), [chat_reply()]) for prompt in prompts]


def edited_throughout(count, edits):
    """Each request is the one before with letters changed at random places."""
    rng = random.Random(0)
    *_, last = run(Shape(), 0)
    request, exchanges = bytearray(last.request), []
    for _ in range(count):
        for _ in range(edits):
            at = request.index(b"er ", rng.randrange(len(request) - 50_000))
            request[at - 1] = rng.choice(b"cgpvz")
        exchanges.append(last._replace(request=bytes(request)))
    return exchanges


CASES = {
    "6 runs of 150 turns": agent_runs,
    **{f"6 runs: {name}": lambda shape=shape: runs_of(shape) for name, shape in SHAPES.items()},
    "40 runs of 25 turns": lambda: runs_of(Shape(same_rules=True, clock=True), 40, 25),
    "Unrelated requests of 40 KB": lambda: unrelated(40_000, 1000),
    "Unrelated requests of 600 KB": lambda: unrelated(600_000, 300),
    "Requests of 600 KB with 40 edits each time": lambda: edited_throughout(300, 40),
    "Requests of 600 KB with 1,000 edits each time": lambda: edited_throughout(300, 1000),
}


def fresh(exchange):
    """With bytes of its own, as a server would give them."""
    return exchange._replace(request=bytes(memoryview(exchange.request)))


async def cost(exchanges):
    """The CPU to record them, and that of parsing the same requests. The two take turns on each request."""
    _, app = recorded(provider)
    recording = parsing = 0.0
    for exchange in map(fresh, exchanges):
        before = time.process_time()
        await send(app, exchange)
        await get(app, "/none")  # any read has the record made
        between = time.process_time()
        orjson.loads(exchange.request)
        recording, parsing = recording + between - before, parsing + time.process_time() - between
    return recording, parsing


async def held(exchanges):
    """Records, and their bytes as counted and as allocated."""
    tracemalloc.start()
    _, app = recorded(provider)
    for exchange in exchanges:
        await send(app, fresh(exchange))
    figures = await memory(app)
    gc.collect()
    real = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return figures["records"], figures["bytes"], real


async def reads():
    anyio.current_time()  # as the middleware does at start-up, which there is none of here
    (_, app), exchanges = recorded(provider), agent_runs()

    async def record():
        for exchange in exchanges:
            await call(app, target=runs.MESSAGES, body=fresh(exchange).request, reply=exchange.reply, on_send=discard)

    steps = {
        "Record them": record,
        "Stats": lambda: get(app, "/stats"),
        "Summaries": lambda: get(app, "?summary=true", on_send=discard),
        "Search for an absent word": lambda: get(app, "?summary=true&q=absent"),
        "Search for an absent phrase of common words": lambda: get(app, "?summary=true&q=content+role+type"),
        "Delete all": lambda: call(app, "DELETE", FEED),
    }
    gc.collect()
    print("\nThe 6 runs of 150 turns\n\n| Step | CPU, ms | Longest stall, ms |\n| --- | --- | --- |")
    for name, step in steps.items():
        before = time.process_time()
        stall = await longest_stall(step())
        print(f"| {name} | {(time.process_time() - before) * 1000:,.0f} | {stall:.1f} |", flush=True)


async def main(arguments):
    print("\nShared text in the default store (target: 6 runs of 150 turns within 16 MiB)\n")
    columns = ("Case", "Sent, MB", "Records", "Counted, MiB", "Real, MiB", "Recording, ms per MB", "Times parsing")
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for name, make in CASES.items():
        if not arguments.case or any(word in name for word in arguments.case):
            exchanges = make()
            sent = sum(len(exchange.request) for exchange in exchanges) / 1e6
            (added, parsing), (records, counted, real) = await cost(exchanges), await held(exchanges)
            sizes = f"{sent:.0f} | {records:,} | {counted / MIB:.1f} | {real / MIB:.1f}"
            print(f"| {name} | {sizes} | {added * 1000 / sent:.2f} | {added / parsing:.2f} |", flush=True)
    await reads()
