"""aiohttp, with the hook against without it."""

import asyncio
import gc
import io
import json
import ssl
import weakref

import aiohttp
import pytest
import vcr

from tests.serving.support import self_signed
from tests.support.asgi import CHAT, question, text_of
from tests.support.scripted import (
    BROKEN,
    HANG,
    PAUSE,
    REPLIES,
    SLOW,
    UNFINISHED,
    compare,
    hooked,
    outcome,
    refusing_address,
    scripted_server,
    tunnel,
    whole,
)

ASKED = question("héllo")
KEY = "sk-0123456789abcdefghijklmnop"


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def posting(make_options=dict, to=None, **options):
    async def client(url):
        given = (make_options() or {"data": ASKED}) | options
        async with aiohttp.ClientSession() as session, session.post(to or url, **given) as response:
            return response.status, await response.read()

    return client


async def joined(chunks):
    return b"".join([chunk[0] if isinstance(chunk, tuple) else chunk async for chunk in chunks])


async def parts(*chunks):
    for chunk in chunks:
        if isinstance(chunk, Exception):
            raise chunk
        yield chunk


READERS = [
    lambda response: response.read(),
    lambda response: response.content.read(),
    lambda response: joined(response.content.iter_any()),
    lambda response: joined(response.content.iter_chunks()),
    lambda response: joined(response.content.iter_chunked(50)),
    lambda response: joined(response.content),
]


@pytest.mark.parametrize("decompress", [True, False])
@pytest.mark.parametrize("reply", REPLIES)
def test_every_way_to_read_gives_the_same_bytes_and_connections_and_one_record(server, reply, decompress):
    async def client(url):
        seen = []
        async with aiohttp.ClientSession(auto_decompress=decompress) as session:
            for read in READERS:
                async with session.post(url, data=ASKED) as response:
                    seen += type(response), type(response.content), sorted(vars(response)), await read(response)
        return seen

    records = compare(server, client, *[REPLIES[reply]] * len(READERS))
    assert server.connections == (len(records) if reply == "until closed" else 1)
    assert [(one.state, text_of(one), json.loads(one.request), one.upstream, one.truncated) for one in records] == [
        ("completed", "one two three", json.loads(ASKED), server.address, False)
    ] * len(READERS)


@pytest.mark.parametrize("reply", SLOW)
def test_the_first_token_is_timed_even_inside_one_long_read(server, reply):
    server.play(SLOW[reply])
    with hooked() as records:
        outcome(posting(), server.url)
    assert PAUSE * 1000 <= records[0].ttft_ms < records[0].duration_ms


BODIES = {
    "str": lambda: {"data": ASKED.decode()},
    "json": lambda: {"json": json.loads(ASKED)},
    "memoryview": lambda: {"data": memoryview(ASKED)},
    "chunked": lambda: {"data": ASKED, "chunked": True},
    "compressed": lambda: {"data": ASKED, "compress": "deflate"},
    "file": lambda: {"data": io.BytesIO(ASKED)},
    "buffered file": lambda: {"data": io.BufferedReader(io.BytesIO(ASKED))},
    "text file": lambda: {"data": io.StringIO(ASKED.decode())},
    "generator": lambda: {"data": parts(ASKED[:9], ASKED[9:])},
    "compressed generator": lambda: {"data": parts(ASKED[:9], ASKED[9:]), "compress": "deflate"},
}


@pytest.mark.parametrize("body", BODIES)
def test_every_kind_of_body_is_sent_unchanged_and_recorded(server, body):
    (record,) = compare(server, posting(BODIES[body]), whole())
    assert (json.loads(record.request), record.truncated) == (json.loads(ASKED), False)


def test_a_form_is_recorded_and_the_callers_traces_still_run(server):
    async def client(url):
        async def on_chunk(session, context, sent):
            traced.append(bytes(sent.chunk))

        traced, config, form = [], aiohttp.TraceConfig(), aiohttp.MultipartWriter("form-data", "edge")
        config.on_request_chunk_sent.append(on_chunk)
        form.append("whisper").set_content_disposition("form-data", name="model")
        async with aiohttp.ClientSession(trace_configs=[config]) as session, session.post(url, data=form) as response:
            assert b"whisper" in traced
            return traced, await response.json()

    (record,) = compare(server, client, whole())
    assert ("whisper" in record.request, record.truncated) == (True, False)


def test_an_upload_that_fails_is_marked_as_cut_and_leaks_no_proxy_password(server):
    client = posting(
        lambda: {"data": parts(ASKED[:9], LookupError("no more"))},
        to=f"http://models.invalid{CHAT}",
        proxy=f"http://user:{KEY}@{server.address}",
    )
    (record,) = compare(server, client, raises=(aiohttp.ClientError, LookupError))
    assert (record.state, record.request, record.truncated) == ("failed", ASKED[:9].decode(), True)
    assert KEY not in repr(record)


def test_each_redirect_is_a_record(server):
    records = compare(server, posting(), whole(b"", 307, Location=CHAT), whole(b"{}", 308, Location=CHAT), whole())
    assert [(record.status_code, record.model) for record in records] == [(307, "m"), (308, "m"), (200, "m")]


@pytest.mark.skipif(not hasattr(aiohttp, "ClientMiddlewareType"), reason="new in 3.12")
def test_each_retry_of_a_middleware_is_a_record(server):
    async def retry(request, send):
        await (await send(request)).read()
        return await send(request)

    records = compare(server, posting(middlewares=[retry]), whole(b"{}", 503), whole())
    assert [(record.status_code, record.model) for record in records] == [(503, "m"), (200, "m")]


@pytest.mark.parametrize("leave", ["close", "release", "cancel", "close the session"])
def test_a_stream_that_is_left_ends_its_record(server, leave):
    responses = []

    async def client(url):
        async with aiohttp.ClientSession() as session:
            response = await session.post(url, data=ASKED)
            seen = await response.content.readany()
            if leave == "cancel":
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(response.read(), 0.01)
            elif leave != "close the session":
                getattr(response, leave)()
        await asyncio.sleep(0)
        responses.append(response)  # so that it is not the garbage collector that ends the record
        return seen

    (record,) = compare(server, client, UNFINISHED)
    for response in responses:
        if response.connection:
            response.connection.close()
    assert (record.state, record.status_code, text_of(record)) == ("disconnected", 200, "one ")


def test_a_call_that_is_cancelled_before_its_reply_ends_its_record(server):
    async def client(url):
        task = asyncio.create_task(posting()(url))
        while server.replies:
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert [(record.state, record.model) for record in compare(server, client, [HANG])] == [("disconnected", "m")]


def test_a_response_is_freed_as_early_as_without_the_hook(server):
    async def client(url):
        async with aiohttp.ClientSession() as session:
            response = await session.post(url, data=parts(ASKED))
            await response.read()
            freed = weakref.ref(response)
            del response
            await asyncio.sleep(0)
            assert freed() is None

    gc.disable()
    try:
        assert len(compare(server, client, REPLIES["stream"])) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("reply", BROKEN)
def test_a_broken_connection_raises_the_same_and_is_recorded(server, reply):
    (record,) = compare(server, posting(), BROKEN[reply], raises=aiohttp.ClientError)
    assert (record.state, record.model) == ("failed", "m")


@pytest.mark.parametrize("kind", ["total", "sock_read"])
@pytest.mark.parametrize("reply", [[HANG], UNFINISHED], ids=["head", "body"])
def test_a_timeout_raises_the_same_and_is_a_failure(server, reply, kind):
    (record,) = compare(server, posting(timeout=aiohttp.ClientTimeout(**{kind: 0.4})), reply, raises=TimeoutError)
    assert (record.state, "Timeout" in record.error) == ("failed", True)


def test_a_refused_connection_is_recorded(server):
    with refusing_address() as address:
        (record,) = compare(server, posting(to=f"http://{address}{CHAT}"), raises=aiohttp.ClientConnectorError)
    assert (record.state, record.upstream, record.model) == ("failed", address, "m")


@pytest.mark.parametrize("reply", ["what\r\n\r\n", f"HTTP/1.1 200 OK\r\nSet-Cookie: {KEY}\r\nMore: 1"])
def test_a_bad_head_is_recorded_without_keys_or_cookies(server, reply):
    client = posting(params={"key": f"{KEY}/+"})
    (record,) = compare(server, client, [reply.encode(), *BROKEN["before the head"]], raises=aiohttp.ClientError)
    assert record.state == "failed"
    assert KEY not in repr(record)


def test_through_a_proxy_the_upstream_is_the_provider(server):
    client = posting(to=f"http://models.invalid:81{CHAT}", proxy=f"http://user:{KEY}@{server.address}")
    (record,) = compare(server, client, whole())
    assert (record.upstream, record.url, text_of(record)) == ("models.invalid:81", CHAT, "one two three")
    assert KEY not in repr(record)


def test_a_tunnel_that_is_refused_is_recorded(server):
    client = posting(to=f"https://models.invalid{CHAT}", proxy=f"http://user:{KEY}@{server.address}")
    (record,) = compare(server, client, whole(b"", 407), raises=aiohttp.ClientHttpProxyError)
    assert (record.upstream, record.state, "407" in record.error) == ("models.invalid:443", "failed", True)
    assert KEY not in repr(record)


def test_over_tls_through_a_tunnel(server, tmp_path):
    key, certificate_file = self_signed(tmp_path)
    trusted = ssl.create_default_context(cafile=certificate_file)
    with refusing_address() as address:
        client = posting(to=f"https://{address}{CHAT}", proxy=server.origin, ssl=trusted)
        (record,) = compare(server, client, tunnel(key, certificate_file), REPLIES["gzip stream"])
    assert (record.upstream, text_of(record)) == (address, "one two three")


def test_other_calls_are_left_alone(server):
    async def client(_):
        async with aiohttp.ClientSession() as session, session.post(server.origin + "/upload", data=ASKED) as response:
            return type(response.content._buffer), await response.read()

    assert compare(server, client, SLOW["chunked"]) == []


@pytest.mark.parametrize("part", ["_head", "wrap_once", "_Buffer", "_Try._tee_upload", "_Try._finish"])
def test_a_fault_of_ours_costs_only_the_record(server, monkeypatch, part):
    monkeypatch.setattr(f"asgi_recorder._capture.hooks.aiohttp.{part}", lambda *_: 1 / 0)
    assert compare(server, posting(BODIES["generator"]), SLOW["chunked"], faults=1) == []


def test_a_session_made_earlier_is_covered_and_keeps_its_connection(server):
    async def open_session():
        return aiohttp.ClientSession()

    async def send():
        return await (await session.post(server.url, data=ASKED)).json()

    server.play(whole(), whole(), whole())
    with asyncio.Runner() as runner:
        session = runner.run(open_session())
        before = runner.run(send())
        with hooked() as records:
            assert runner.run(send()) == before
        assert runner.run(send()) == before
        runner.run(session.close())
    assert (list(map(text_of, records)), server.connections) == (["one two three"], 1)


@pytest.mark.parametrize("is_outer", [True, False])
def test_beside_vcrpy_a_call_is_recorded_when_it_is_really_made(server, tmp_path, is_outer):
    server.play(whole())
    for expected in (["one two three"], []):
        blocks = [hooked(), vcr.use_cassette(tmp_path / "cassette.yaml")]
        with blocks[not is_outer] as first, blocks[is_outer] as second:
            assert b"one two three" in outcome(posting(), server.url)[1]
        assert list(map(text_of, first if is_outer else second)) == expected
