import dataclasses
import json

import httpx2
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk

from asgi_recorder.client import AsyncStream, Stream, StreamError
from tests.support.asgi import CHAT, chat_stream, host
from tests.support.servers import serve


class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, chunks):
        self.chunks, self.is_closed = iter(chunks), False

    def __iter__(self):
        yield from self.chunks

    async def __aiter__(self):
        for chunk in self.chunks:
            yield chunk

    def close(self):
        self.is_closed = True

    async def aclose(self):
        self.is_closed = True


@pytest.fixture(params=["sync", "async"])
def read(request):
    """Reads chunks through a stream, into `seen`, and checks that the response was closed however it ended."""

    async def read(chunks, *arguments, status=200, kind="text/event-stream", seen=None, **options):
        body, seen = Body([chunks] if isinstance(chunks, bytes) else chunks), [] if seen is None else seen
        response = httpx2.Response(status, headers={"content-type": kind}, stream=body)
        try:
            if request.param == "sync":
                seen.extend(Stream(response, *arguments, **options))
            else:
                async for value in AsyncStream(response, *arguments, **options):
                    seen.append(value)
        finally:
            assert body.is_closed
        return seen

    return read


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (b"id: 1\ndata: 1\n\n: ping\n\n\nretry: 5\n\nid: 2\n\ndata: 2\n\n", [1, 2]),
        (b"event: message\ndata: 1\n\nevent: other\ndata: 2\n\nevent:\n\ndata: 3\n\n", [1, 2, 3]),
        (b"\xef\xbb\xbfdata: 1\r\n\r\ndata:2\r\rdata: [3,\ndata: 4]\n\n", [1, 2, [3, 4]]),
        ('data: "你😀\u2028\u2029\x85"\n\n'.encode(), ["你😀\u2028\u2029\x85"]),
        (b"data: plain words\n\ndata:\n\n", ["plain words", ""]),
        (b"data: 1\n\ndata: [DONE]\n\ndata: 2\n\n", [1]),
        (b"data: [DONE] is a word\n\ndata: 1\n\ndata: 2", ["[DONE] is a word", 1]),
        (b"data: [89014103211118510721]\n\n", [[89014103211118510721]]),
        (b'data: {"error":null}\n\n', [{"error": None}]),
    ],
)
async def test_stream_follows_the_standard_however_it_is_cut(read, data, values):
    assert await read([bytes([byte]) for byte in data], kind="text/event-stream; charset=latin-1") == values
    for cut in range(len(data)):
        assert await read([data[:cut], data[cut:]]) == values


@pytest.mark.parametrize(
    "frame",
    [
        b'data: {"error":{"message":"boom"}}\n\n',
        b'data: {"error":"boom"}\n\n',
        b"event: error\ndata: boom\n\n",
        b'data: {"type":"error","message":"boom"}\n\n',
        b'event: response.failed\ndata: {"response":{"error":{"message":"boom"}}}\n\n',
    ],
)
async def test_error_frame_raises_after_what_came_before(read, frame):
    seen = []
    with pytest.raises(StreamError, match=r"^boom$") as caught:
        await read(b"data: 1\n\n" + frame + b"data: 2\n\n", seen=seen)
    assert seen == [1]
    assert "boom" in json.dumps(caught.value.body)


@pytest.mark.parametrize(("status", "words"), [(429, "answered 429: slow"), (200, "not with an event stream")])
async def test_reply_that_is_no_stream_raises(read, status, words):
    with pytest.raises(StreamError, match=words) as caught:
        await read(b'{"error":{"message":"slow"}}', status=status, kind="application/json")
    assert caught.value.status_code == status


async def test_endless_refusal_is_not_read_to_its_end(read):
    with pytest.raises(StreamError, match="500"):
        await read(iter(lambda: b"x" * 1000, None), status=500)


async def test_event_over_the_limit_raises(read):
    seen = []
    with pytest.raises(StreamError, match="max_event_bytes"):
        await read(b"data: 1\n\ndata: " + b"9" * 200 + b"\n\n", seen=seen, max_event_bytes=64)
    assert seen == [1]


@dataclasses.dataclass
class Plain:
    n: int


class Checked(pydantic.BaseModel):
    n: int


@pytest.mark.parametrize(
    ("cast_to", "value"), [(Plain, Plain(1)), (Checked, Checked(n=1)), (str, '{"n":1,"new":2}'), (len, 2)]
)
async def test_values_take_the_given_type(read, cast_to, value):
    data = b'event: ping\ndata: {}\n\ndata: {"n":1,"new":2}\n\n'
    assert await read(data, cast_to, events=["message"]) == [value]


async def test_typed_stream_refuses_data_that_is_not_json(read):
    with pytest.raises(StreamError, match="not JSON: oops"):
        await read(b"data:\n\ndata: oops\n\n", Plain)


async def test_leaving_early_closes_the_response():
    first, second = Body([b"event: a\nid: 7\ndata: 1\n\n"] * 2), Body([])
    with Stream(httpx2.Response(200, stream=first)) as stream:
        assert (next(stream), stream.event, stream.last_event_id, stream.done) == (1, "a", "7", False)
    async with AsyncStream(httpx2.Response(200, stream=second)):
        assert not second.is_closed
    assert first.is_closed and second.is_closed


def test_real_stream_gives_the_sdks_own_type():
    steps = [step for step in chat_stream("a", "b") if b"usage" not in step]
    with serve(host(*steps)) as url, httpx2.stream("POST", url + CHAT, trust_env=False) as response:
        stream = Stream(response, ChatCompletionChunk)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "ab"
    assert stream.done
