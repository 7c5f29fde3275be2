"""The engine, with the recorder on, against xllamacpp's own port: llama.cpp's server with no Python in the path.

    python -m benchmarks.engine [speed] [rewrite] [session] [agents] [cost] [hang-up]
        [--model FILE] [--gpu-layers N] [--threads N] [--rounds N] [--templates FILE ...]
        [--slots N] [--llama-server FILE]

All servers get the same model, threads and layers, and their other settings are their defaults. `--slots` adds
llama.cpp's server with that many slots, and `--llama-server` adds a binary. Each round asks all of them the same
thing, in a random order, and a figure is the median over the rounds. With a GPU build of xllamacpp, `--gpu-layers all`
makes this the GPU benchmark.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

from benchmarks import harness
from benchmarks.coding_session import coding_session, functions
from gguf_engine._runners.machine import cores
from tests.engine.harness import WEATHER
from tests.engine.scripted import TEMPLATE, write_scripted
from tests.support.models import demo_model
from tests.support.servers import spawn, wait_until

NATIVE = """
import sys, threading, xllamacpp
params = xllamacpp.CommonParams()
params.model.path, params.chat_template = sys.argv[1:3]
params.port, params.cpuparams.n_threads, params.n_gpu_layers, params.n_parallel = map(int, sys.argv[3:])
params.n_ctx, params.verbosity = 1024 * max(0, params.n_parallel), 1
server = xllamacpp.Server(params)
threading.Event().wait()
"""
# As the engine's runner has, since Linux shares the CPU out among sessions first.
OWN_SESSION = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"
OURS = "the engine"
TOPICS = ("rivers", "bread", "chess", "comets", "violins", "glaciers", "bees", "bridges", "maps", "tea")


@dataclass
class Timing:
    first_token: float
    seconds: float
    timings: dict


@contextlib.contextmanager
def started(*command):
    with spawn(sys.executable, *command) as running:
        wait_until(lambda: httpx2.get(f"{running.url}/health").status_code == 200, timeout=600)
        yield running


def engine(arguments, model=None, *more):
    options = ["--threads", arguments.threads, "--gpu-layers", arguments.gpu_layers, *more]
    return started("-m", "gguf_engine", "serve", model or arguments.model, "--port", "{port}", *options)


@contextlib.contextmanager
def servers(arguments, template=""):
    """The engine and those beside it, by name."""
    model, threads = arguments.model, arguments.threads
    layers = {"auto": -1, "all": 999}.get(arguments.gpu_layers, arguments.gpu_layers)
    native = [sys.executable, "-c", NATIVE, model, template, "{port}", threads, layers]
    commands = {"llama.cpp": [*native, -1]}
    if arguments.slots:
        commands[f"llama.cpp, {arguments.slots} slots"] = [*native, arguments.slots]
    if arguments.llama_server:
        flags = ["-m", model, "--port", "{port}", "-t", threads, "-ngl", layers]
        commands["the binary"] = [arguments.llama_server, *flags, *["--chat-template", template] * bool(template)]
    with contextlib.ExitStack() as stack:
        running = {OURS: stack.enter_context(engine_with(arguments, template) if template else engine(arguments))}
        yield running | {name: stack.enter_context(started("-c", OWN_SESSION, *c)) for name, c in commands.items()}


@contextlib.contextmanager
def engine_with(arguments, template):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "agent.yaml")
        config.write_text(json.dumps({"parameters": {"model": str(arguments.model)}, "template": {"chat": template}}))
        with engine(arguments, config) as server:
            yield server


def chat(text, tokens):
    messages = [{"role": "user", "content": text}]
    return {"model": "m", "messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


async def send(server, body):
    """A bare connection, so that the client takes little of the CPU that it is measuring."""
    data = json.dumps(body | {"stream": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return reader, writer


async def stream(server, body):
    start, first, tail = time.perf_counter(), None, b""
    reader, writer = await send(server, body)
    with contextlib.closing(writer):
        while b"data: [DONE]" not in tail:
            data = await reader.read(2**16)
            assert data and b'"error":' not in data, tail + data
            if first is None and b'"content":"' in data.replace(b'"content":""', b""):
                first = time.perf_counter() - start
            tail = tail[-4000:] + data
    assert b'"finish_reason":"%b"' % (b"length" if body.get("ignore_eos") else b"stop") in tail, tail
    return Timing(first, time.perf_counter() - start, json.loads(re.findall(rb'"timings":({.*?})', tail)[-1]))


def question(rng):
    return f"Number {rng.randrange(10**4)}: tell me a long story about {' and '.join(rng.sample(TOPICS, 2))}."


def spread(values, layout):
    if len(values) < 2:
        return f"{values[0]:{layout}}"
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:{layout}} ({low:{layout}} to {high:{layout}})"


async def compare(arguments, tasks):
    """`tasks` has, by name, a function that makes the requests of one round. They are sent together, and
    where there are several the task gets half of the rounds."""
    rng = random.Random(0)
    with servers(arguments) as running:
        settings = httpx2.get(f"{running[OURS].url}/health").json()["models"][0]
        placement = f"{', '.join(settings['devices'])}, {settings['offloaded_layers']} layers offloaded"
        print(f"\n{settings['id']} on {placement}, {arguments.threads} threads. Medians, with quartiles.\n")
        print("| Task | Beside | Its tokens/s | Ours, as a ratio | Our first token, ms later | Share drafted |")
        print("| --- | --- | --- | --- | --- | --- |")
        for server in running.values():
            await asyncio.gather(*(stream(server, chat(f"{topic}?", 4)) for topic in TOPICS[:8]))
        for task, make in tasks.items():
            rates, firsts, shares = {name: [] for name in running}, {name: [] for name in running}, []
            for number in itertools.count():
                bodies = make()
                if number >= (arguments.rounds if len(bodies) == 1 else (arguments.rounds + 1) // 2):
                    break
                tokens = sum(body["max_tokens"] for body in bodies)
                for name in rng.sample(list(running), len(running)):
                    timings = await asyncio.gather(*(stream(running[name], body) for body in bodies))
                    rates[name].append(tokens / max(timing.seconds for timing in timings))
                    firsts[name].append(1000 * statistics.mean(timing.first_token for timing in timings))
                    if name == OURS:
                        shares.append(sum(timing.timings.get("draft_n_accepted", 0) for timing in timings) / tokens)
            for name in list(running)[1:]:
                ratios = spread([a / b for a, b in zip(rates[OURS], rates[name], strict=True)], ".2f")
                delays = spread([a - b for a, b in zip(firsts[OURS], firsts[name], strict=True)], "+.0f")
                rate = statistics.median(rates[name])
                print(f"| {task} | {name} | {rate:.0f} | {ratios} | {delays} | {statistics.mean(shares):.0%} |")


async def speed(arguments):
    rng = random.Random(0)

    def prose(streams, tokens):
        # At temperature 0 a small model repeats itself, which would favour speculation.
        return [chat(question(rng), tokens) | {"temperature": 0.8, "seed": 1} for _ in range(streams)]

    await compare(arguments, {"prose, 1 stream": lambda: prose(1, 128), "prose, 8 streams": lambda: prose(8, 48)})


async def rewrite(arguments):
    """No file is used twice before all have been, since a server would have it in its cache."""
    files = functions()
    random.Random(0).shuffle(files)
    files = itertools.cycle(files)

    def request(name, text):
        task = f"```python\n{text}\n```\n\nRename `{name}` to `run`, and give the whole file again."
        body = chat(task, len(text) // 5)
        # So small a model would often talk about the file instead.
        opening = "\n".join(text.replace(name, "run", 1).splitlines()[:2])
        body["messages"].append({"role": "assistant", "content": f"```python\n{opening}"})
        return body | {"continue_final_message": True, "add_generation_prompt": False}

    tasks = {
        "rewriting a file": lambda: [request(*next(files))],
        "the same, with logprobs": lambda: [request(*next(files)) | {"logprobs": True, "top_logprobs": 1}],
        "rewriting 4 at once": lambda: [request(*next(files)) for _ in range(4)],
    }
    await compare(arguments, tasks)


async def session(arguments):
    """A grammar holds each reply to the session's text, so that a small model writes what a large one would."""
    rng = random.Random(0)
    with servers(arguments, TEMPLATE) as running:
        seconds = {name: [] for name in running}
        spent = {name: collections.defaultdict(collections.Counter) for name in running}
        for _ in range(arguments.rounds):
            for times in seconds.values():
                times.append(0)
            for calls in coding_session(rng):
                bodies = [held_to_reply(call, running[OURS]) for call in calls]
                for name in rng.sample(list(running), len(running)):
                    timings = await asyncio.gather(*(stream(running[name], body) for body in bodies))
                    seconds[name][-1] += max(timing.seconds for timing in timings)
                    for call, timing in zip(calls, timings, strict=True):
                        spent[name][call.kind].update(timing.timings)
    print("\n| Server | Session, s | The engine's speed, as a ratio |\n| --- | --- | --- |")
    for name, times in seconds.items():
        ratios = [a / b for a, b in zip(times, seconds[OURS], strict=True)]
        print(f"| {name} | {statistics.median(times):.1f} | {spread(ratios, '.2f')} |")
    print("\n| Server | Calls | Tokens read | Reading, s | Tokens written | Of those, drafted | Writing, s |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, kinds in spent.items():
        for kind, sums in {**kinds, "all": sum(kinds.values(), collections.Counter())}.items():
            mean = collections.Counter({key: value / arguments.rounds for key, value in sums.items()})
            reading = f"{mean['prompt_n']:.0f} | {mean['prompt_ms'] / 1000:.1f}"
            writing = f"{mean['predicted_n']:.0f} | {mean['draft_n_accepted']:.0f} | {mean['predicted_ms'] / 1000:.1f}"
            print(f"| {name} | {kind} | {reading} | {writing} |")


def held_to_reply(call, server):
    """By tokens, since a model that is held to a text it finds unlikely spells it out in short pieces."""
    tokens = httpx2.post(f"{server.url}/tokenize", json={"content": call.reply}).json()["tokens"]
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
    return call.body | {"model": "m", "temperature": 0, "max_tokens": len(tokens) + 2, "grammar": grammar}


async def agents(arguments):
    """Two runs of 20 turns take turns. They have one system prompt, and now and then a system note in mid-chat."""
    print("\n| Template | Last prompt, tokens | Share from the cache: least | Median | First turn, s | Later, s |")
    print("| --- | --- | --- | --- | --- | --- |")
    templates = {"ours, for tests": TEMPLATE} | {path.stem: path.read_text("utf-8") for path in arguments.templates}
    for name, template in templates.items():
        with engine_with(arguments, template) as server, httpx2.Client(base_url=server.url, timeout=600) as client:
            size, shares, seconds = two_runs(client)
        times = f"{seconds[0]:.2f} | {statistics.median(seconds[2:]):.2f}"
        print(f"| {name} | {size} | {min(shares):.1%} | {statistics.median(shares):.1%} | {times} |")


def two_runs(client):
    rng, shares, seconds, sizes = random.Random(0), [], [], [0, 0]
    system = {"role": "system", "content": " ".join(question(rng) for _ in range(12))}
    runs = [[system, {"role": "user", "content": question(rng)}] for _ in sizes]
    for turn, agent in itertools.product(range(20), range(2)):
        start = time.perf_counter()
        body = {"model": "m", "messages": runs[agent], "tools": [WEATHER], "max_tokens": 1}
        usage = client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        seconds.append(time.perf_counter() - start)
        shares += [min(1, usage["prompt_tokens_details"]["cached_tokens"] / sizes[agent])] if turn else []
        sizes[agent] = usage["prompt_tokens"]
        call = {
            "id": f"call_{rng.getrandbits(96):024x}",
            "function": {"name": "weather", "arguments": '{"city": "Rome"}'},
        }
        runs[agent] += [
            {"role": "assistant", "content": "Let me look." if turn % 4 == 1 else None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": question(rng)},
        ]
        runs[agent] += [{"role": "system", "content": f"{19 - turn} turns are left."}] * (turn % 5 == 4)
    return sizes[0], shares, seconds


async def cost(arguments):
    """The CPU time of the engine's own process: uvicorn, the recorder and the pipeline, but not the runner."""
    print("\n| Model | Streams | Tokens/s | CPU per token, µs | CPU per request, ms |\n| --- | --- | --- | --- | --- |")
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        fast = write_scripted(Path(folder, "one-layer.gguf"), context=2048, scripts=("forever",))
        for model, tokens in ((fast, 1000), (arguments.model, 100)):
            with engine(arguments, model) as server:
                for streams in (1, 8):
                    per_token, per_request, rates = [], [], []
                    for _ in range(1 + max(3, arguments.rounds // 2)):
                        spent = []
                        for length in (1, 1 + tokens):
                            before = cpu_seconds(server)
                            bodies = [chat(question(rng), length) for _ in range(streams)]
                            timings = await asyncio.gather(*(stream(server, body) for body in bodies))
                            await asyncio.sleep(0.05)
                            spent.append((cpu_seconds(server) - before) / streams)
                        per_request.append(spent[0] * 1e3)
                        per_token.append((spent[1] - spent[0]) / tokens * 1e6)
                        rates.append(streams * tokens / max(timing.seconds for timing in timings))
                    figures = f"{spread(per_token[1:], '.0f')} | {statistics.median(per_request[1:]):.1f}"
                    print(f"| {Path(model).stem} | {streams} | {statistics.median(rates):.0f} | {figures} |")


def cpu_seconds(server):
    if sys.platform == "linux":
        # The process's CPU clock, which is finer than the ticks that psutil reads.
        return time.clock_gettime(~server.process.pid << 3 | 2)
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


async def hang_up(arguments):
    rng = random.Random(0)
    print("\n| A client leaves | Slot free after, s: median | Worst |\n| --- | --- | --- |")
    with engine(arguments, None, "--parallel", 1) as server, httpx2.Client(base_url=server.url) as client:
        for case, words in (("while tokens are generated", 5), ("during a 6,000-token prompt", 6000)):
            waits = []
            for _ in range(5):
                text = " ".join(rng.choices(["red", "green", "blue", "black"], k=words))
                _, writer = await send(server, chat(text, 2000))
                await asyncio.sleep(rng.uniform(0.2, 1) * (8 if words > 100 and arguments.gpu_layers == "0" else 1))
                writer.close()
                left = time.perf_counter()
                # With one slot, the next request's first chunk comes when the runner has turned to it.
                reader, writer = await send(server, chat("Hi", 1))
                await reader.readuntil(b"data: ")
                waits.append(time.perf_counter() - left)
                await reader.readuntil(b"[DONE]")
                writer.close()
            print(f"| {case} | {statistics.median(waits):.2f} | {max(waits):.2f} |")

        body = chat(" ".join(question(rng) for _ in range(25)), 16)
        first = client.post("/v1/chat/completions", json=body, timeout=600).json()
        body["messages"] += [first["choices"][0]["message"], {"role": "user", "content": "And then?"}]
        second = client.post("/v1/chat/completions", json=body, timeout=600).json()
        for name, reply in (("\nFirst", first), ("Second", second)):
            read = "{prompt_n} tokens read in {prompt_ms:.0f} ms, {cache_n} from the cache".format(**reply["timings"])
            print(f"{name} turn: {read}.")


PARTS = {"speed": speed, "rewrite": rewrite, "session": session, "agents": agents, "cost": cost, "hang-up": hang_up}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--model")
    parser.add_argument("--gpu-layers", default="0")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--templates", nargs="*", type=Path, default=[], help="chat templates for `agents`")
    parser.add_argument("--slots", type=int)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    arguments.model = arguments.model or demo_model()
    # So that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(harness.machine())
    for part in arguments.parts or PARTS:
        asyncio.run(PARTS[part](arguments))


if __name__ == "__main__":
    main()
