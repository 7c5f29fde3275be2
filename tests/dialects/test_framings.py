"""What every stream of Gemini, Ollama and Bedrock must do, whatever its framing."""

import asyncio
import base64
import json
import random
import tracemalloc

import pytest

from asgi_recorder._apis.turns import Error
from tests.dialects.generated import with_wrong_bytes, with_wrong_value
from tests.dialects.streams import body_after, cut_at_random, reader_for
from tests.support.apis import AWS, STREAMS, aws_frame, aws_prelude, compact, record_of, replied, said
from tests.support.asgi import call, host, listed, recorded, subscribe

TEXTS = ("Hel", "lo", ' "é"', " \\", "\n", "}", "{", " ]", "😀", ",", " 12", ".5")


@pytest.fixture(params=STREAMS)
def stream(request):
    return STREAMS[request.param]


def played(stream, *steps, **more):
    return record_of(stream.target, stream.request, *steps, content_type=stream.content_type, **more)


def read(stream, pieces, on_delta=None):
    return body_after(stream.target, stream.content_type, pieces, on_delta=on_delta)


async def test_a_stream_is_folded_and_timed(stream):
    chunks = stream.chunks(*TEXTS)
    pause = lambda: asyncio.sleep(0.03)  # noqa: E731
    record = await played(stream, pause, *chunks[:5], pause, *chunks[5:])
    assert (record.api, record.streamed, record.state, record.truncated) == (stream.api, True, "completed", False)
    assert said(record) == "".join(TEXTS)
    assert (record.tokens["input"], record.tokens["output"]) == (3, len(TEXTS))
    assert record.finish_reason in ("STOP", "stop", "end_turn")
    assert 25 <= record.ttft_ms <= record.duration_ms - 25
    assert record.tokens_per_second > 0


async def test_tokens_are_seen_live(stream):
    chunks, go_on = stream.chunks(*"abcdef"), asyncio.Event()
    _, app = recorded(host(*chunks[:4], go_on.wait, *chunks[4:], content_type=stream.content_type), include=["*"])
    async with subscribe(app, "/stream?live=true") as feed:
        task = asyncio.create_task(call(app, target=stream.target, body=compact(stream.request)))
        early = await feed.until("delta")
        go_on.set()
        events = early + await feed.until("new_request")
        await task
    assert "".join(event.data["text"] for event in events if event.name == "delta") == "abcdef"


async def test_an_error_in_mid_stream_fails_the_record_and_keeps_the_text(stream):
    record = await played(stream, *stream.chunks(*"abcdef")[:4], stream.error)
    assert (record.state, record.status_code) == ("failed", 200)
    assert said(record).startswith("ab")
    assert [error.message for error in replied(record, Error)] == ["Overloaded"]


async def test_a_stream_that_stops_early_has_failed(stream):
    chunks = stream.chunks(*"abcdef")
    record = await played(stream, *chunks[:4], chunks[4][:20])
    assert record.state == "failed" and said(record).startswith("ab")


async def test_search_finds_text_that_came_in_several_chunks(stream):
    _, app = recorded(host(*stream.chunks("nee", "dle"), content_type=stream.content_type), include=["*"])
    await call(app, target=stream.target, body=compact(stream.request))
    assert len(await listed(app, f"?q=needle&api={stream.api}")) == 1
    assert await listed(app, "?q=haystack") == []


def test_a_long_stream_folds_alike_whole_in_pieces_and_watched(stream):
    for seed in range(20):
        rng = random.Random(seed)
        texts = rng.choices([*TEXTS, '","text":"', '"usageMetadata"', '"p":"a"}', "\n,\r\n{"], k=120)
        data, deltas = b"".join(stream.chunks(*texts)), []
        whole = read(stream, [data])
        assert read(stream, cut_at_random(data, rng, 9000)) == whole, seed
        assert read(stream, [data], deltas.append) == whole, seed
        assert "".join(delta.text for delta in deltas) == "".join(texts), seed


def test_spoiled_streams_raise_nothing_and_fold_alike_however_they_are_cut(stream):
    for seed in range(200):
        rng = random.Random(seed)
        events = stream.events(*rng.choices(TEXTS, k=10))
        if stream.api != "bedrock":
            events = [with_wrong_value(rng, event) if rng.random() < 0.2 else event for event in events]
        data = b"".join(stream.framed(json.loads(json.dumps(events).replace("\\ud", "\\u0"))))
        data = with_wrong_bytes(rng, data) if seed % 2 else data
        assert read(stream, cut_at_random(data, rng), lambda delta: None) == read(stream, [data]), seed


def test_a_stream_over_the_limit_is_cut_and_keeps_its_counts(stream):
    reader = reader_for(stream.target, stream.content_type, limit=2000)
    reader.read([1.0, b"".join(stream.chunks(*["x" * 100] * 500))])
    body = reader.finish()
    assert body.is_cut and len(body.data) <= 2000 and reader.size < 20_000
    assert b"500" in compact(body.value)


@pytest.mark.parametrize("length", [2**32 - 1, 2**24, 2**20])
def test_a_false_length_in_an_aws_frame_allocates_nothing(length):
    reader = reader_for("/model/m/converse-stream", AWS)
    tracemalloc.start()
    try:
        reader.read([1.0, aws_prelude(length, 0) + b"x" * 100])
        reader.finish()
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("start", [aws_prelude(0, 0), aws_prelude(20, 500), b"\xff" * 12])
async def test_after_a_frame_that_cannot_be_trusted_the_record_says_so(start):
    stream = STREAMS["Converse"]
    chunks = stream.chunks(*"abc")
    record = await played(stream, *chunks[:3], start, *chunks[3:])
    assert said(record) == "ab" and record.truncated and "false length" in record.response


async def test_an_aws_error_frame_has_its_words_in_headers():
    stream = STREAMS["Converse"]
    error = aws_frame(b"", error_code="InternalError", error_message="Try again", message_type="error")
    record = await played(stream, *stream.chunks("a")[:2], error)
    assert json.loads(record.error) == {"error": {"type": "InternalError", "message": "Try again"}}


async def test_media_is_cut_from_requests_and_streams():
    image = base64.b64encode(random.Random(0).randbytes(300_000)).decode()
    inline = {"inlineData": {"mimeType": "image/png", "data": image}}
    block = {"image": {"format": "png", "source": {"bytes": image}}}
    gemini = {"contents": [{"parts": [inline]}]}, [{"candidates": [{"content": {"parts": [inline]}}]}]
    ollama = {"model": "m", "images": [image]}, [{"model": "m", "response": "", "image": image, "done": False}]
    converse = {"messages": [{"role": "user", "content": [block]}]}, [{"contentBlockDelta": {"delta": block}}]
    for name, (request, events) in {
        "Gemini, SSE": gemini,
        "Gemini, array": gemini,
        "Ollama": ollama,
        "Converse": converse,
    }.items():
        stream = STREAMS[name]._replace(request=request)
        record = await played(stream, *stream.framed([*events, *stream.events("a")]))
        assert image[:20] in record.request and image[:20] in record.response, name
        assert len(record.request) + len(record.response) < 3000, name
        assert (record.state, said(record)) == ("completed", "a"), name
