"""The engine, with the recorder on, against xllamacpp's own port: llama.cpp's server with no Python in the path.

    python -m benchmarks.engine [speed] [speculate] [agents] [cost] [hang-up]
        [--model FILE] [--gpu-layers N] [--threads N] [--rounds N] [--templates FILE ...]

Both servers get the same model, threads and layers; the engine's other settings are its defaults. Each round asks
both the same thing, in a random order, and a figure is the median over the rounds. With a GPU build of xllamacpp,
`--gpu-layers all` makes this the GPU benchmark.
"""

import argparse
import ast
import asyncio
import contextlib
import inspect
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

from benchmarks import harness
from gguf_engine._runners.machine import cores
from tests.engine.harness import WEATHER
from tests.engine.scripted import TEMPLATE, write_scripted
from tests.support.models import demo_model
from tests.support.servers import spawn, wait_until

NATIVE = """
import sys, threading, xllamacpp
params = xllamacpp.CommonParams()
params.model.path = sys.argv[1]
params.port, params.cpuparams.n_threads, params.n_gpu_layers = map(int, sys.argv[2:])
params.n_parallel, params.n_ctx, params.verbosity = 8, 8 * 1024, 1
server = xllamacpp.Server(params)
threading.Event().wait()
"""
TOPICS = ("rivers", "bread", "chess", "comets", "violins", "glaciers", "bees", "bridges", "maps", "tea")


@dataclass
class Timing:
    first_token: float
    seconds: float


@contextlib.contextmanager
def started(*command):
    with spawn(sys.executable, *command) as running:
        wait_until(lambda: httpx2.get(f"{running.url}/health").status_code == 200, timeout=600)
        yield running


def engine(arguments, model=None, *more):
    options = ["--threads", arguments.threads, "--gpu-layers", arguments.gpu_layers, *more]
    return started("-m", "gguf_engine", "serve", model or arguments.model, "--port", "{port}", *options)


def native_server(arguments):
    layers = {"auto": -1, "all": 999}.get(arguments.gpu_layers, arguments.gpu_layers)
    return started("-c", NATIVE, arguments.model, "{port}", arguments.threads, layers)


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
            assert data and b'"error"' not in data, tail + data
            if first is None and b'"content":"' in data.replace(b'"content":""', b""):
                first = time.perf_counter() - start
            tail = tail[-2000:] + data
    assert b'"finish_reason":"length"' in tail, tail
    return Timing(first, time.perf_counter() - start)


def question(rng):
    return f"Number {rng.randrange(10**4)}: tell me a long story about {' and '.join(rng.sample(TOPICS, 2))}."


def spread(values, layout):
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:{layout}} ({low:{layout}} to {high:{layout}})"


async def speed(arguments):
    rng, tokens = random.Random(0), 32
    with engine(arguments) as ours, native_server(arguments) as native:
        settings = httpx2.get(f"{ours.url}/health").json()["models"][0]
        print(
            f"\n{settings['id']} on {', '.join(settings['devices'])}, {settings['offloaded_layers']} layers offloaded,"
        )
        print(f"{arguments.threads} threads, {tokens} tokens a stream. Medians, with quartiles.\n")
        print("| Streams | Native tokens/s | Ratio to native | Native first token, ms | Ours minus native, ms |")
        print("| --- | --- | --- | --- | --- |")
        for streams in (1, 4, 8):
            rates, firsts = {ours.port: [], native.port: []}, {ours.port: [], native.port: []}
            for _ in range(1 + arguments.rounds * (3 if streams == 1 else 1)):
                bodies = [chat(question(rng), tokens) for _ in range(streams)]
                for server in rng.sample([ours, native], 2):
                    timings = await asyncio.gather(*(stream(server, body) for body in bodies))
                    rates[server.port].append(streams * tokens / max(timing.seconds for timing in timings))
                    firsts[server.port].append(1000 * statistics.mean(timing.first_token for timing in timings))
            # The first round warms up.
            ratios = [a / b for a, b in zip(*rates.values(), strict=True)][1:]
            delays = [a - b for a, b in zip(*firsts.values(), strict=True)][1:]
            rate, first = statistics.median(rates[native.port]), statistics.median(firsts[native.port])
            print(f"| {streams} | {rate:.0f} | {spread(ratios, '.2f')} | {first:.0f} | {spread(delays, '+.1f')} |")


def functions():
    """Those of the standard library that are 700 to 1,000 characters long, as files to rewrite."""
    for module in (argparse, asyncio.base_events, inspect, statistics, tempfile):
        source = inspect.getsource(module)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and 700 <= len(text := ast.unparse(node)) <= 1000:
                yield node.name, text


async def speculate(arguments):
    """No text is used twice, since the runner would guess it from the time before."""
    rng, files = random.Random(0), list(functions())
    rng.shuffle(files)

    def rewrite():
        name, text = files.pop()
        body = chat(
            f"```python\n{text}\n```\n\nRename `{name}` to `run`, and give the whole file again.", len(text) // 5
        )
        # So small a model would often talk about the file instead.
        opening = "\n".join(text.replace(name, "run", 1).splitlines()[:2])
        body["messages"].append({"role": "assistant", "content": f"```python\n{opening}"})
        return body | {"continue_final_message": True, "add_generation_prompt": False}

    print("\n| Task | Native tokens/s | With `speculate`, as a ratio | The same, after the first token |")
    print("| --- | --- | --- | --- |")
    with engine(arguments, None, "--speculate") as ours, native_server(arguments) as native:
        for task, make in (("rewriting a file", rewrite), ("prose", lambda: chat(question(rng), 160))):
            rates, wholes, laters = [], [], []
            for _ in range(1 + arguments.rounds):
                body = make()
                timings = {server.port: await stream(server, body) for server in rng.sample([ours, native], 2)}
                mine, theirs = timings[ours.port], timings[native.port]
                rates.append(body["max_tokens"] / theirs.seconds)
                wholes.append(theirs.seconds / mine.seconds)
                laters.append((theirs.seconds - theirs.first_token) / (mine.seconds - mine.first_token))
            ratios = " | ".join(spread(values[1:], ".2f") for values in (wholes, laters))
            print(f"| {task} | {statistics.median(rates):.0f} | {ratios} |")


async def agents(arguments):
    """Two runs of 20 turns take turns. They have one system prompt, and now and then a system note in mid-chat."""
    print("\n| Template | Last prompt, tokens | Share from the cache: least | Median | First turn, s | Later, s |")
    print("| --- | --- | --- | --- | --- | --- |")
    templates = {"ours, for tests": TEMPLATE} | {path.stem: path.read_text("utf-8") for path in arguments.templates}
    for name, template in templates.items():
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "agent.yaml")
            config.write_text(
                json.dumps({"parameters": {"model": str(arguments.model)}, "template": {"chat": template}})
            )
            with engine(arguments, config) as server, httpx2.Client(base_url=server.url, timeout=600) as client:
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


PARTS = {"speed": speed, "speculate": speculate, "agents": agents, "cost": cost, "hang-up": hang_up}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--model")
    parser.add_argument("--gpu-layers", default="0")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--templates", nargs="*", type=Path, default=[], help="chat templates for `agents`")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    arguments.model = arguments.model or demo_model()
    print(harness.machine())
    for part in arguments.parts or PARTS:
        asyncio.run(PARTS[part](arguments))


if __name__ == "__main__":
    main()
