"""httpx2 and httpx, sync and async, with the hook against without it."""

import asyncio
import contextlib
import gc
import json
import threading

import httpx
import httpx2
import pytest
from starlette.testclient import TestClient

from asgi_recorder import Recorder
from asgi_recorder.transport import AsyncRecordingTransport, RecordingTransport
from tests.support.asgi import CHAT, chat_reply, host, question, text_of
from tests.support.scripted import (
    BROKEN,
    EVENTS,
    HANG,
    REPLIES,
    UNFINISHED,
    chunked,
    compare,
    hooked,
    refusing_address,
    scripted_server,
    whole,
)
from tests.support.servers import wait_until

ASKED = question("héllo")
OPTIONS = {"verify": False, "trust_env": False}  # to load the certificates takes longer than a test


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture(params=[httpx2, httpx], ids=["httpx2", "httpx"])
def library(request):
    return request.param


class Http:
    """A sync or an async client behind one async interface."""

    def __init__(self, library, is_async):
        self.library, self.is_async = library, is_async

    @contextlib.asynccontextmanager
    async def client(self, **options):
        if self.is_async:
            async with self.library.AsyncClient(**OPTIONS | options) as self._client:
                yield
        else:
            with self.library.Client(**OPTIONS | options) as self._client:
                yield

    async def send(self, url, content=ASKED, method="POST", **options):
        response = self._client.send(self._client.build_request(method, url, content=content), **options)
        return await response if self.is_async else response

    async def chunks(self, response, way="bytes"):
        if self.is_async:
            async with contextlib.aclosing(getattr(response, f"aiter_{way}")()) as chunks:
                async for chunk in chunks:
                    yield chunk
        else:
            for chunk in getattr(response, f"iter_{way}")():
                yield chunk

    async def close(self, response):
        await response.aclose() if self.is_async else response.close()

    def upload(self, *pieces):
        def each():
            for piece in pieces:
                if isinstance(piece, Exception):
                    raise piece
                yield piece

        async def each_async():
            for piece in each():
                yield piece

        return each_async() if self.is_async else each()

    def posting(self, count=1, **options):
        async def client(url):
            async with self.client(**options):
                return [seen(await self.send(url)) for _ in range(count)]

        return client


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def http(library, request):
    return Http(library, request.param)


def seen(response):
    history = [earlier.status_code for earlier in response.history]
    return response.status_code, response.headers.raw, response.content, response.num_bytes_downloaded, history


def error_type(record):
    return json.loads(record.error)["error"]["type"]


@pytest.mark.parametrize("reply", REPLIES)
def test_every_way_to_read_gives_the_same_bytes_and_connections_and_one_record(server, http, reply):
    async def client(url):
        async with http.client():
            results = [seen(response := await http.send(url))]
            assert response.elapsed.total_seconds() > 0
            for way in ("raw", "bytes", "lines"):
                response = await http.send(url, stream=True)
                chunks = [chunk async for chunk in http.chunks(response, way)]
                results.append(chunks if way == "lines" else b"".join(chunks))
                assert response.is_closed and response.elapsed.total_seconds() > 0
            return results

    records = compare(server, client, *[REPLIES[reply]] * 4)
    assert server.connections == (4 if reply == "until closed" else 1)
    assert [(one.state, one.request, text_of(one)) for one in records] == [
        ("completed", ASKED.decode(), "one two three")
    ] * 4
    assert {(one.direction, one.upstream, one.url) for one in records} == {("outbound", server.address, CHAT)}


def test_a_streamed_upload_is_sent_unchanged_and_recorded(server, http):
    async def client(url):
        async with http.client():
            response = await http.send(url, http.upload(ASKED[:9], ASKED[9:]))
            return seen(response), type(response.request.stream)

    (record,) = compare(server, client, whole())
    assert (record.request, record.truncated) == (ASKED.decode(), False)


def test_an_upload_that_fails_is_marked_as_cut(http):
    async def client(url):
        async with http.client(transport=http.library.MockTransport(None)):
            await http.send(url, http.upload(ASKED[:9], KeyError("no more")))

    with hooked() as records, pytest.raises(KeyError, match="no more"):
        asyncio.run(client(f"http://mock{CHAT}"))
    (record,) = records
    assert (record.request, record.truncated, error_type(record)) == (ASKED[:9].decode(), True, "KeyError")


def test_an_upload_of_the_wrong_kind_is_refused_as_ever(server, http):
    async def client(url):
        async with http.client():
            await http.send(url, Http(http.library, not http.is_async).upload(ASKED))

    compare(server, client, raises=RuntimeError)


def test_each_redirect_and_each_try_of_an_auth_flow_is_a_record(server, http):
    class Retry(http.library.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                yield request

    replies = whole(b"{}", 307, Location=f"/new{CHAT}"), whole(b"{}", 401), whole()
    records = compare(server, http.posting(auth=Retry(), follow_redirects=True), *replies)
    assert [(one.url, one.status_code) for one in records] == [(CHAT, 307), (f"/new{CHAT}", 401), (CHAT, 200)]
    assert {one.request for one in records} == {ASKED.decode()}


def test_a_chunk_is_not_held_back_and_a_stream_that_is_left_keeps_its_text(server, http):
    async def client(url):
        async with http.client():
            response = await http.send(url, stream=True)
            async with contextlib.aclosing(http.chunks(response)) as chunks:
                first = await anext(chunks)
                await http.close(response)
            return first, seen(await http.send(url))

    left, following = compare(server, client, UNFINISHED, whole())
    assert (left.state, text_of(left), following.state, server.connections) == ("disconnected", "one ", "completed", 2)


@pytest.mark.parametrize("reply", [[HANG], UNFINISHED], ids=["before the head", "in the body"])
def test_a_cancelled_call_ends_its_record(server, library, reply):
    async def client(url):
        async with library.AsyncClient(**OPTIONS) as http:
            task = asyncio.create_task(http.post(url, content=ASKED))
            while not server.requests:
                await asyncio.sleep(0.001)
            await asyncio.wait_for(task, 0.02)

    (record,) = compare(server, client, reply, raises=TimeoutError)
    assert (record.state, record.error) == ("disconnected", None)


@pytest.mark.parametrize("keeps_response", [False, True])
def test_a_stream_that_the_garbage_collector_closes_is_recorded_in_another_thread(server, library, keeps_response):
    """The collector may have interrupted code that holds any lock, the host's or ours."""
    responses, threads = [], []

    def read(http):
        with http.stream("POST", server.url, content=ASKED) as response:
            responses.extend([response] * keeps_response)
            yield from response.iter_raw()

    server.play(UNFINISHED)
    recorder = Recorder(redact=lambda record: threads.append(threading.get_ident()) or record)
    with recorder.capture() as calls, library.Client(**OPTIONS) as http:
        cycle = [read(http)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
        assert [(one.state, text_of(one)) for one in wait_until(lambda: list(calls))] == [("disconnected", "one ")]
    assert threads != [threading.get_ident()]


@pytest.mark.parametrize("reply", BROKEN)
def test_a_broken_connection_raises_the_same_and_is_recorded(server, http, reply):
    (record,) = compare(server, http.posting(), BROKEN[reply], raises=http.library.RemoteProtocolError)
    assert (record.state, error_type(record)) == ("failed", "RemoteProtocolError")


def test_a_timeout_raises_the_same_and_is_recorded(server, http):
    client = http.posting(timeout=http.library.Timeout(30, read=0.1))
    (record,) = compare(server, client, chunked([EVENTS[0], HANG]), raises=http.library.ReadTimeout)
    assert (record.state, error_type(record)) == ("failed", "ReadTimeout")


def test_a_refused_connection_is_recorded(server, http):
    async def client(url):
        await http.posting()(f"http://{address}{CHAT}")

    with refusing_address() as address:
        (record,) = compare(server, client, raises=http.library.ConnectError)
    assert (record.upstream, error_type(record)) == (address, "ConnectError")


def test_an_error_copied_from_aiohttp_is_recorded_without_what_it_quotes(library):
    def fail(request):
        raise library.ReadError("RawResponseMessage(code=200, headers=<CIMultiDictProxy('Set-Cookie': 'marker')>)")

    with hooked() as records, pytest.raises(library.ReadError, match="marker"):
        library.Client(transport=library.MockTransport(fail)).post(f"http://mock{CHAT}")
    assert [(error_type(one), "marker" in one.error) for one in records] == [("ReadError", False)]


@pytest.mark.parametrize("options", [{}, {"include": lambda scope: (b"x-wanted", b"1") in scope["headers"]}])
def test_other_calls_are_never_read(server, http, options):
    async def client(url):
        async with http.client():
            response = await http.send(f"{server.origin}/files", http.upload(b"a"), stream=True)
            return type(response.stream), b"".join([chunk async for chunk in http.chunks(response)])

    assert compare(server, client, whole(), **options) == []


@pytest.mark.parametrize("part", ["outbound.head_of", "outbound._tee_class", "call.Head.scope"])
def test_a_fault_of_ours_costs_only_the_record(server, http, monkeypatch, part):
    monkeypatch.setattr(f"asgi_recorder._capture.{part}", lambda *arguments: 1 / 0)
    assert compare(server, http.posting(), whole(), faults=1) == []


def test_a_client_made_earlier_is_covered_and_keeps_its_connection(server, library):
    server.play(whole(), whole(), whole())
    with library.Client(**OPTIONS) as http:
        http.post(server.url, content=question("before"))
        with hooked() as records:
            http.post(server.url, content=ASKED)
        http.post(server.url, content=question("after"))
    assert ([one.request for one in records], server.connections) == ([ASKED.decode()], 1)


async def test_a_transport_of_ours_records_no_call_twice_and_another_recorders_gets_its_own(http):
    recorder, other = Recorder(), Recorder()
    kind = AsyncRecordingTransport if http.is_async else RecordingTransport
    mock = http.library.MockTransport(lambda request: http.library.Response(200, content=chat_reply()))
    with recorder.capture():
        await http.posting(2, transport=kind(other, kind(recorder, mock)))(f"http://mock{CHAT}")
    assert [text_of(one) for each in (recorder, other) for one in await each.records()] == ["hello"] * 4


async def test_a_call_that_one_layer_left_out_gets_no_second_chance_below():
    answers = iter([False, True])
    recorder = Recorder(include=lambda scope: next(answers))
    mock = httpx2.MockTransport(lambda request: httpx2.Response(200))
    with recorder.capture(), httpx2.Client(transport=RecordingTransport(recorder, mock)) as http:
        http.post(f"http://mock/first{CHAT}")
        http.post(f"http://mock/second{CHAT}")
    assert [one.url for one in await recorder.records()] == [f"/second{CHAT}"]


def test_a_call_to_an_app_in_this_process_is_not_outbound(library):
    async def call():
        async with library.AsyncClient(transport=library.ASGITransport(host())) as http:
            return await http.post(f"http://app{CHAT}")

    with hooked() as records:
        assert TestClient(host()).post(CHAT).content == asyncio.run(call()).content == chat_reply()
    assert records == []
