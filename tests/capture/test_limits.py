"""Memory stays within what is stated, measured with tracemalloc, whatever the traffic does."""

import asyncio
import contextlib
import gzip
import itertools
import json
import tracemalloc

import brotli
import pytest
import zstandard

from asgi_recorder import annotate
from tests.support.asgi import (
    DONE,
    call,
    chat_reply,
    chat_stream,
    chunk,
    host,
    listed,
    memory,
    question,
    recorded,
    subscribe,
    text_of,
)
from tests.support.servers import eventually

MIB = 2**20


@contextlib.contextmanager
def traced():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def peak():
    return tracemalloc.get_traced_memory()[1]


def held_by_the_recorder():
    files = tracemalloc.take_snapshot().statistics("filename")
    return sum(file.size for file in files if "/asgi_recorder/" in file.traceback[0].filename)


def upload(prefix, block, count, suffix):
    """Fresh bytes for each chunk, as a server hands over."""
    return itertools.chain([prefix], (block * 4096 for _ in range(count)), [suffix])


IMAGE = (
    b'{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,',
    b"QUJDREVGR0hJSktM",
    320,
    b'"}},{"type":"text","text":"What is this?"}]}],"model":"m"}',
)
TEXT = (b'{"messages":[{"role":"user","content":"', b"sixteen bytes.. ", 320, b'"},{"content":"Why?"}],"model":"m"}')


@pytest.mark.parametrize("in_one_message", [False, True])
async def test_a_stream_of_100_000_tokens_is_folded_whole(in_one_message):
    frames = chat_stream(*["word "] * 100_000)
    _, app = recorded(host(b"".join(frames), b"") if in_one_message else host(*frames))
    await call(app)
    (record,) = await listed(app)
    assert text_of(record) == "word " * 100_000
    assert (record["truncated"], record["usage"]["output_tokens"]) == (False, 100_000)


@pytest.mark.parametrize("in_one_message", [False, True])
async def test_a_20_mb_image_leaves_a_small_record_with_its_question(in_one_message):
    _, app = recorded()
    await call(app, body=b"".join(upload(*IMAGE)) if in_one_message else upload(*IMAGE))
    (record,) = await listed(app)
    image, text = json.loads(record["request"])["messages"][0]["content"]
    assert image["image_url"]["url"].endswith(f"...[truncated {20 * MIB - 100} chars]")
    assert (text["text"], record["model"], record["truncated"]) == ("What is this?", "m", False)
    assert (await memory(app))["bytes"] < 4000


async def test_a_20_mb_prompt_stays_valid_json_with_its_model_and_question():
    _, app = recorded()
    await call(app, body=upload(*TEXT))
    (record,) = await listed(app)
    assert record["truncated"] and record["model"] == "m" and MIB < len(record["request"]) <= 2 * MIB
    assert json.loads(record["request"])["messages"][1] == {"content": "Why?"}


async def test_a_reply_past_the_limit_keeps_its_usage():
    rows = [{"index": index, "embedding": [0.125] * 1000} for index in range(200)]
    _, app = recorded(host(json.dumps({"data": rows, "usage": {"prompt_tokens": 7}}).encode()), max_body_bytes=50_000)
    await call(app, target="/v1/embeddings")
    (record,) = await listed(app)
    assert record["truncated"] and record["usage"]["input_tokens"] == 7
    assert len(record["response"]) <= 50_000 and json.loads(record["response"])["data"][0]["index"] == 0


@pytest.mark.parametrize("piece", [chunk("x" * 1000), b"x" * 1000, b"data: not json " + b"x" * 1000 + b"\n\n"])
async def test_an_endless_stream_stops_growing(piece):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for _ in range(30_000):
            await send({"type": "http.response.body", "body": bytes(bytearray(piece)), "more_body": True})
        assert peak() < 5 * MIB
        await send({"type": "http.response.body", "body": b"\n\n" + DONE, "more_body": True})

    async def discard(message):
        message["body"] = b""

    _, wrapped = recorded(app, max_body_bytes=100_000, max_bytes=2 * MIB)
    with traced():
        await call(wrapped, on_send=discard)
    (record,) = await listed(wrapped)
    assert record["truncated"] and record["state"] == "completed" and len(record["response"]) <= 100_000


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [(b"gzip", gzip.compress), (b"br", lambda data: brotli.compress(data, quality=1)), (b"zstd", zstandard.compress)],
)
async def test_a_body_that_expands_a_thousandfold_is_read_up_to_the_limit(content_type, encoding, pack):
    bomb = pack(chunk("a b " * 250_000) * 100 if "stream" in content_type else b'{"a":"' + b" " * 100 * MIB + b'"}')
    _, app = recorded(
        host(bomb, content_type=content_type, headers=[(b"content-encoding", encoding)]), max_body_bytes=200_000
    )
    with traced():
        assert (await call(app)).body == bomb
        (record,) = await listed(app, "?summary=true")
        assert peak() < 32 * MIB
    assert record["truncated"] and 100_000 < record["response_bytes"] <= 200_000


@pytest.mark.parametrize("depth", [2000, 3_000_000])
async def test_deep_nesting_is_kept_as_text(depth):
    nested = b"[" * depth + b"]" * depth
    _, app = recorded(host(b"data: " + nested + b"\n\n", DONE))
    async with subscribe(app) as subscriber:
        await call(app, body=nested)
        assert (await subscriber.next("new_request")).record["request"].startswith("[[[")
    assert (await memory(app))["dropped"]["internal"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("parts", [IMAGE, TEXT], ids=["image", "text"])
async def test_200_uploads_of_20_mb_at_once(parts):
    _, app = recorded()
    with traced():
        await asyncio.gather(*(call(app, body=upload(*parts)) for _ in range(200)))
        # The budget of those in flight, the store, and the two chunks that each client here has in hand.
        assert peak() < 64 * MIB + (64 * MIB if parts is TEXT else 0) + 200 * 2 * 65536
    records = await listed(app, "?summary=true")
    assert {record["model"] for record in records} == {"m"}
    assert {record["truncated"] for record in records} == {parts is TEXT}
    assert (await memory(app))["in_flight_bytes"] == 0


@pytest.mark.slow
async def test_10_000_exchanges_in_flight():
    async def wait():
        begun.append(None)
        await finish.wait()

    begun, finish = [], asyncio.Event()
    recorder, app = recorded(host(chunk("a"), wait, DONE), max_bytes=8 * MIB, max_records=10_000)
    with traced():
        tasks = [asyncio.create_task(call(app, body=question(f"{n} " * 2000))) for n in range(10_000)]
        await eventually(lambda: len(begun) == 10_000)
        assert held_by_the_recorder() < 8 * MIB + 10_000 * 8 * 1024
    assert (await memory(app))["in_flight_bytes"] <= 8 * MIB + 10_000 * 4096
    finish.set()
    assert {reply.body for reply in await asyncio.gather(*tasks)} == {chunk("a") + DONE}
    last = (await recorder.records(limit=1))[0]
    assert (last.truncated, last.model, last.state) == (True, "m", "completed")


async def test_long_names_headers_and_annotations_are_cut():
    async def app(scope, receive, send):
        annotate(prompt="p " * MIB, user="u", config={"c": "c " * MIB}, **{f"k{n}": n for n in range(1000)})
        await host(chat_reply())(scope, receive, send)

    _, wrapped = recorded(app, max_body_bytes=20_000)
    long = "x" * 100_000
    headers = {"user-agent": long, "x-request-id": long, "anthropic-beta": long}
    await call(wrapped, target=f"/{long}/completions?api-version={long}", body=question(model=long), headers=headers)
    (record,) = await listed(wrapped, f"?model={long}")
    assert len(record["model"]) == len(record["user_agent"]) == len(record["url"]) == 256
    assert (record["api"], record["truncated"], record["annotations"]["user"]) == ("completions", True, "u")
    assert len(json.dumps(record["annotations"], separators=(",", ":"))) <= 20_000
    assert (await memory(wrapped))["bytes"] < 60_000


@pytest.mark.parametrize("app", [host(), host(*chat_stream("a", "b"))], ids=["whole", "stream"])
async def test_the_store_counts_no_less_than_it_holds(app):
    _, wrapped = recorded(app)
    with traced():
        for _ in range(500):
            await call(wrapped, headers={"user-agent": "agent/1", "content-type": "application/json"})
        await listed(wrapped, "?summary=true")
        held = held_by_the_recorder()
    assert held <= (await memory(wrapped))["bytes"]


@pytest.mark.parametrize("app", [host(), host(*chat_stream("a", "b"))], ids=["whole", "stream"])
async def test_exchanges_that_wait_unread_share_max_bytes_with_the_store(app):
    _, wrapped = recorded(app, max_records=300, max_bytes=1_400_000)
    with traced():
        for number in range(900):
            await call(wrapped, headers={"user-agent": "agent/1", "content-type": "application/json"})
            if number == 300:
                await memory(wrapped)
        assert held_by_the_recorder() <= 1_400_000
    figures = await memory(wrapped)
    assert (figures["records"], figures["evicted"]) == (300, 600)


async def test_a_subscriber_that_never_reads_pins_nothing():
    _, app = recorded(host(chat_reply("a " * 2500)), max_records=20)
    async with subscribe(app, "?live=true") as subscriber:
        subscriber.reading.clear()
        with traced():
            for _ in range(5000):
                await call(app, body=[question()[:9], question()[9:]])
            assert held_by_the_recorder() < MIB
        subscriber.reading.set()
        assert (await subscriber.until("dropped"))[-1].data["count"] > 4900
