"""WebSockets: a host's memory over an hour of speech, and the time that the recorder adds to a frame."""

import asyncio
import base64
import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time

import psutil
from websockets.asyncio.client import connect

from asgi_recorder import Recorder, RecorderMiddleware
from benchmarks import harness
from benchmarks.stall import longest_stall
from tests.sockets.models import LIVE, LIVE_USAGE, USAGE
from tests.support.asgi import make_scope
from tests.support.servers import spawn

MIB = 2**20
REALTIME = "/v1/realtime?model=gpt-realtime"
FRAMES_A_SECOND, SECONDS, STEPS = 10, 3600, 5
TURN_SECONDS, REPLY_SECONDS = 15, 8
AUDIO = base64.b64encode(random.Random(0).randbytes(48_000 // FRAMES_A_SECOND)).decode()


def audio(number):
    """No two are alike, so the store shares nothing."""
    return f"{number:012}{AUDIO[12:]}"


def upload(is_live, data):
    blob = {"mimeType": "audio/pcm;rate=16000", "data": data}
    return json.dumps(
        {"realtimeInput": {"audio": blob}} if is_live else {"type": "input_audio_buffer.append", "audio": data}
    )


def realtime_reply(number):
    response, place = {"id": f"resp_{number}", "object": "realtime.response"}, {"item_id": "item", "output_index": 0}
    yield {"type": "input_audio_buffer.committed", "item_id": f"item_{number}"}
    yield {"type": "response.created", "response": response}
    for frame in range(REPLY_SECONDS * FRAMES_A_SECOND):
        yield {"type": "response.output_audio_transcript.delta", "response_id": response["id"], **place, "delta": " la"}
        delta = audio(number * 1000 + frame)
        yield {"type": "response.output_audio.delta", "response_id": response["id"], **place, "delta": delta}
    yield {"type": "response.done", "response": response | {"status": "completed", "usage": USAGE}}


def live_reply(number):
    for frame in range(REPLY_SECONDS * FRAMES_A_SECOND):
        part = {"inlineData": {"mimeType": "audio/pcm;rate=24000", "data": audio(number * 1000 + frame)}}
        yield {"serverContent": {"modelTurn": {"parts": [part]}, "outputTranscription": {"text": " la"}}}
    yield {"serverContent": {"turnComplete": True}, "usageMetadata": LIVE_USAGE}


async def model(scope, receive, send):
    """It answers after as many frames as `turn` in the query says, or with `echo` gives each frame back."""
    await receive()
    await send({"type": "websocket.accept"})
    turn, count = scope["query_string"].decode().rpartition("turn=")[2], 0
    while (message := await receive())["type"] == "websocket.receive":
        if turn == "echo":
            await send({"type": "websocket.send", "text": message["text"]})
        elif (count := count + 1) % int(turn) == 0:
            for event in (live_reply if scope["path"] == LIVE else realtime_reply)(count):
                await send({"type": "websocket.send", "text": json.dumps(event)})


def create():
    options = json.loads(os.environ["BENCHMARK_RECORDER"])
    return model if options is None else RecorderMiddleware(model, allow_local=True, **options)


@contextlib.contextmanager
def host(options):
    command = sys.executable, "-m", "uvicorn", "--factory", "benchmarks.sockets:create", "--port", "{port}"
    flags = "--lifespan", "off", "--no-access-log", "--ws", "websockets-sansio"
    with tempfile.TemporaryDirectory() as state:
        env = {"BENCHMARK_RECORDER": json.dumps(options), "XDG_STATE_HOME": state}
        with spawn(*command, *flags, env=env) as server:
            yield server


def open_socket(server, target, turn):
    url = f"ws://127.0.0.1:{server.port}{target}{'&' if '?' in target else '?'}turn={turn}"
    return connect(url, compression=None, proxy=None)


async def hour(name, target, turn_seconds, options):
    frames, is_live = turn_seconds * FRAMES_A_SECOND, target == LIVE
    with host(options) as server:
        process, growth = psutil.Process(server.process.pid), []
        async with open_socket(server, target, frames) as socket:
            start = most = process.memory_info().rss
            for number in range(1, SECONDS * FRAMES_A_SECOND + 1):
                await socket.send(upload(is_live, audio(number)))
                while number % frames == 0 and '"usage' not in await socket.recv():
                    pass
                if number % 50 == 0:
                    await (await socket.ping())  # so that the host's own queue of messages stays short
                    most = max(most, process.memory_info().rss)
                if number % (SECONDS * FRAMES_A_SECOND // STEPS) == 0:
                    growth.append((most - start) / MIB)
        stats = harness.fetch(server, "/engines/requests/stats")
    figures, turns = stats["recorder"], SECONDS // turn_seconds
    assert figures["records"] + figures["evicted"] == turns and not any(figures["dropped"].values()), figures
    steps = ", ".join(f"{size:.0f}" for size in growth)
    print(f"| {name} | {turns} | {steps} | {max(growth) * MIB / figures['max_bytes']:.2f} |", flush=True)


async def round_trips(server, target, recorder=None, count=300):
    """The median, in microseconds."""
    message, times = upload(False, AUDIO), []
    with recorder.capture() if recorder else contextlib.nullcontext():
        async with open_socket(server, target, "echo") as socket:
            for _ in range(count):
                start = time.perf_counter()
                await socket.send(message)
                await socket.recv()
                times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


async def delays(rounds):
    print("\nA frame of audio there and back on loopback\n")
    print("| Recorder | Round trip, µs | Times that without |\n" + "| --- " * 3 + "|")
    with host(None) as bare, host({}) as recorded:
        runs = {
            "none": lambda: round_trips(bare, REALTIME),
            "the middleware": lambda: round_trips(recorded, REALTIME),
            "the hooks": lambda: round_trips(bare, REALTIME, Recorder()),
            "the middleware, another socket": lambda: round_trips(recorded, "/chat"),
            "the hooks, another socket": lambda: round_trips(bare, "/chat", Recorder()),
        }
        costs = await harness.interleave(runs, rounds)
    for name, times in costs.items():
        print(f"| {name} | {statistics.median(times):.0f} | {harness.ratio(times, costs['none'])} |")


async def time_in_middleware(target, steps, options, clock=time.perf_counter):
    """The seconds that each message takes in `receive` or `send`, with no network. A step says whose it is."""

    async def app(scope, receive, send):
        for is_clients, text in steps:
            waiting.append({"type": "websocket.receive" if is_clients else "websocket.send", "text": text})
            start = clock()
            await (receive() if is_clients else send(waiting.pop()))
            times.append(clock() - start)

    async def receive():
        return waiting.pop()

    async def send(message):
        pass

    waiting, times = [], []
    await RecorderMiddleware(app, token="t", **options)(make_scope("GET", target, type="websocket"), receive, send)
    return times


async def frame_times():
    print(
        "| Frames of 100 ms of audio | The carrier's CPU: median, µs | 99th percentile | Longest |\n"
        + "| --- " * 4
        + "|"
    )
    for name, target, reply in (("Realtime", REALTIME, realtime_reply), ("Live", LIVE, live_reply)):
        for options in ({}, {"keep_media": True}):
            steps = []
            for turn in range(20):
                steps += [(True, upload(target == LIVE, audio(number))) for number in range(150)]
                steps += [(False, json.dumps(event)) for event in reply(turn)]
            times = sorted(one * 1e6 for one in await time_in_middleware(target, steps, options, time.thread_time))
            figures = times[len(times) // 2], times[len(times) * 99 // 100], times[-1]
            print(f"| {name}{', keep_media' * bool(options)} | " + " | ".join(f"{one:,.0f}" for one in figures) + " |")


async def large_messages():
    print(
        "| One message | Its delay, ms | Longest stall after it, ms | That, times its `json.loads` |\n"
        + "| --- " * 4
        + "|"
    )
    data, create = AUDIO * (15 * MIB // len(AUDIO)), {"type": "response.create", "model": "gpt-5"}
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]}]
    history = [{"role": "user", "content": f'Line {number} says "hello" and more. ' * 30} for number in range(4000)]
    picture = {"type": "response.image_generation_call.partial_image", "output_index": 0, "partial_image_b64": data}
    cases = {
        "15 MiB of audio": (REALTIME, [(True, upload(False, data))]),
        "An image of 15 MiB, sent": ("/v1/responses", [(True, json.dumps(create | {"input": image}))]),
        "The same, received": ("/v1/responses", [(True, json.dumps(create)), (False, json.dumps(picture))]),
        "A history of 4 MiB in 4,000 messages": ("/v1/responses", [(True, json.dumps(create | {"input": history}))]),
    }
    for name, (target, steps) in cases.items():
        waits, stalls, parsed = [], [], []
        for _ in range(9):
            waits.append((await time_in_middleware(target, steps, {}))[-1] * 1000)
            stalls.append(await longest_stall(asyncio.sleep(0.25)))
            start = time.perf_counter()
            json.loads(steps[-1][1])
            parsed.append((time.perf_counter() - start) * 1000)
        delay, stall = statistics.median(waits), statistics.median(stalls)
        print(f"| {name} | {delay:.1f} | {stall:.0f} | {harness.ratio(stalls, parsed)} |", flush=True)


async def main(arguments):
    print("\nAn hour of speech on one socket under uvicorn (target: flat, and under 1.5 times max_bytes)\n")
    print("| Case | Records | Peak growth after each fifth, MiB | Times max_bytes |\n" + "| --- " * 4 + "|")
    for name, target in (("Realtime", REALTIME), ("Live", LIVE)):
        await hour(name, target, TURN_SECONDS, {})
        await hour(f"{name}, keep_media", target, TURN_SECONDS, {"keep_media": True})
    await hour("Realtime, keep_media, one turn", REALTIME, SECONDS, {"keep_media": True})

    await delays(arguments.rounds)
    print()
    await frame_times()
    print()
    await large_messages()
