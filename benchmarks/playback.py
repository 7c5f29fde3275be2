"""Playback beside vcrpy: an agent's run with streamed replies, played from each one's file, which is loaded each time.

The client is httpx2 with ready-made bodies, so that an SDK's own work, the same for both, hides nothing. vcrpy must
match on bodies to tell the turns apart. `raw_body` is the faster of its two ways: `body` takes minutes over the long
run. Both write a diff for each request that they pass over, so the last row has a matcher that only compares bytes.
"""

import asyncio
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx2
import orjson
import vcr

from asgi_recorder import playback
from benchmarks import harness
from tests.support.asgi import host
from tests.support.runs import MESSAGES, agent_run
from tests.support.servers import serve

LONG_ROUNDS = 3
"""vcrpy takes long over the long run."""
DELTA_CHARS = 16


def events_of(reply):
    message = orjson.loads(reply)
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, kind, key, text = {"text": ""}, "text_delta", "text", block["text"]
        else:
            empty, kind, key = {"input": {}}, "input_json_delta", "partial_json"
            text = orjson.dumps(block["input"]).decode()
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for at in range(0, len(text), DELTA_CHARS):
            delta = {"type": kind, key: text[at : at + DELTA_CHARS]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": message["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


def streamed_run(turns):
    """Each request, and the events of its reply."""
    return {
        exchange.request[:-1] + b',"stream":true}': [
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))
            for event in events_of(exchange.response)
        ]
        for exchange in agent_run(turns=turns)
    }


def ours(file, records=False):
    return playback(file, "record" if records else "play")


def theirs(matcher, file, records=False):
    tool = vcr.VCR(serializer=file.suffix[1:])
    tool.register_matcher("equal", lambda one, other: one.body == other.body)
    match_on = ("method", "uri", "equal" if records else matcher)
    return tool.use_cassette(file, record_mode="once" if records else "none", match_on=match_on)


TOOLS = {
    "playback": (ours, "ours.json"),
    "vcrpy, `raw_body`": (partial(theirs, "raw_body"), "vcrpy.yaml"),
    "vcrpy, JSON and a matcher of one's own": (partial(theirs, "equal"), "vcrpy.json"),
}


def seconds(block, url, run):
    """The CPU of all threads, from before the file is opened until the block has ended and its records are made."""
    with httpx2.Client(trust_env=False, headers={"content-type": "application/json"}, timeout=300) as client:
        start = time.process_time()
        with block() as calls:
            for request, events in run.items():
                with client.stream("POST", url + MESSAGES, content=request) as reply:
                    assert b"".join(reply.iter_bytes()) == b"".join(events)
        assert len(calls) == len(run)
        return time.process_time() - start


async def measure(folder, turns, rounds):
    async def provider(scope, receive, send):
        await host(*next(replies), content_type="text/event-stream")(scope, receive, send)

    run, files = streamed_run(turns), {name: folder / f"{turns}-{file}" for name, (_, file) in TOOLS.items()}
    with serve(provider, lifespan="off") as url:
        for name, (tool, _) in TOOLS.items():
            replies = iter(run.values())
            await asyncio.to_thread(seconds, partial(tool, files[name], records=True), url, run)
    plays = {
        name: partial(asyncio.to_thread, seconds, partial(tool, files[name]), url, run)
        for name, (tool, _) in TOOLS.items()
    }
    times = await harness.interleave(plays, rounds)
    for name, file in files.items():
        size, our_size = file.stat().st_size, files["playback"].stat().st_size
        cells = [turns, name, f"{statistics.median(times[name]) * 1000:,.1f}"]
        cells += [harness.ratio(times[name], times["playback"]), f"{size / 1e6:.2f}", f"{size / our_size:.1f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


async def main(arguments):
    print(f"\nPlaying an agent's run: medians of {arguments.rounds} interleaved rounds, {LONG_ROUNDS} of the long one")
    print("Targets for 150 calls: `raw_body` takes 5 times as long, with a file 20 times the size; ours is under 2 MB")
    print("| Calls | Played by | CPU, ms | Times ours | File, MB | Times ours |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        await measure(Path(folder), 3, arguments.rounds)
        await measure(Path(folder), 150, LONG_ROUNDS)
