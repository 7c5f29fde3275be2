"""What a stream of each API costs to make into its record, against a chat stream; and how that grows with bad bytes."""

import asyncio
import random
import time
from functools import partial

from asgi_recorder._apis import dialect_for_path
from asgi_recorder._build.body_reader import BodyReader
from benchmarks import harness
from benchmarks.hosts import WORDS, frames
from tests.support.apis import STREAMS, aws_frame, aws_prelude
from tests.support.asgi import call, host, recorded

CHUNKS = 200
LIMIT = 2 * 2**20
HOSTILE = {
    "Gemini, array": {
        "open braces": (b"[", b"{"),
        "one endless string": (b'[{"a":"', b'\\"'),
        "empty objects": (b"[", b"{},"),
        "separators inside an object": (b'[{"a":1},{"a":[', b'{"a":1},'),
    },
    "Ollama": {
        "one endless line": (b"", b'{"a":'),
        "empty lines": (b"{}\n", b"\n"),
        "errors": (b"", b'{"error":"x"}\n'),
    },
    "Converse": {
        "empty frames": (b"", aws_frame(b"")),
        "one endless frame": (aws_prelude(2**32 - 1, 0), b"x"),
        "frames of bad base64": (b"", aws_frame(b'{"bytes":"!"}', event_type="chunk")),
    },
}


def seconds_to_fold(target, content_type, chunks, times, on_delta=None):
    """As a stored stream is read: a chunk at a time up to the first token, then the rest at once."""
    dialect, headers = dialect_for_path(target.partition("?")[0]), {b"content-type": content_type.encode()}
    timed = [item for chunk in chunks for item in (1.0, chunk)]
    start = time.thread_time()
    for _ in range(times):
        reader = BodyReader(dialect, LIMIT, headers, 200)
        if on_delta:
            for chunk in chunks:
                reader.read([1.0, chunk], on_delta=on_delta)
        else:
            reader.read(timed.copy())
        reader.finish()
    return (time.thread_time() - start) / times


async def seconds_to_record(target, content_type, chunks, times):
    """What a reader pays for a stored stream: the fold, and the rest of its record."""
    recorder, app = recorded(host(*chunks, content_type=content_type), include=["*"], max_bytes=2**30)
    for _ in range(times):
        await call(app, target=target)
    start = time.process_time()
    await recorder.records()
    return (time.process_time() - start) / times


async def against_chat(rounds):
    texts = random.Random(0).choices(WORDS, k=CHUNKS)
    streams = {"chat": (harness.CHAT, "text/event-stream", [frame.encode() for frame in frames(CHUNKS)])}
    streams |= {name: (one.target, one.content_type, one.chunks(*texts)) for name, one in STREAMS.items()}
    ways = {
        "the record, on its first read": lambda stream: seconds_to_record(*stream, 20),
        "the fold alone": lambda stream: asyncio.sleep(0, seconds_to_fold(*stream, 40)),
        "the fold, watched live": lambda stream: asyncio.sleep(0, seconds_to_fold(*stream, 4, lambda delta: None)),
    }
    for title, way in ways.items():
        costs = await harness.interleave({name: partial(way, stream) for name, stream in streams.items()}, rounds)
        print(f"\nA stream of {CHUNKS} chunks, {title}: CPU as a multiple of a chat stream's")
        for name, seconds in costs.items():
            size = sum(map(len, streams[name][2])) // 1000
            print(f"  {name:22}{size:4} KB {min(seconds) * 1e6:6.0f} µs  {harness.ratio(seconds, costs['chat'])}")


def growth():
    print("\nBad bytes: CPU for 500 KB as a multiple of that for 50 KB, in chunks of 1 KB and as one (10 is linear)")
    noise = random.Random(0).randbytes(1000)
    for name, kinds in HOSTILE.items():
        stream = STREAMS[name]
        for kind, (start, unit) in (kinds | {"noise": (stream.chunks("a")[0], noise)}).items():
            ratios = []
            for step in (1000, 10**7):
                bodies = [start + unit * (size // len(unit)) for size in (50_000, 500_000)]
                cuts = [[body[at : at + step] for at in range(0, len(body), step)] for body in bodies]
                small, large = (seconds_to_fold(stream.target, stream.content_type, cut, 1) for cut in cuts)
                ratios.append(f"{large / small:5.1f} ({large * 1000:5.0f} ms)")
            print(f"  {name:16}{kind:30}{'  '.join(ratios)}")


async def main(arguments):
    await against_chat(arguments.rounds)
    growth()
