"""Each library, answered by a player. tests/playback/test_libraries.py has the SDKs, with real files."""

import asyncio
import contextlib
import inspect
import io
import json
import re
import socket

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3
import vcr
from starlette.testclient import TestClient

from asgi_recorder import Recorder
from asgi_recorder._capture.call import Answer
from asgi_recorder._capture.hooks.attached import attach
from asgi_recorder.transport import AsyncRecordingTransport, RecordingTransport
from tests.serving.support import self_signed
from tests.support.asgi import CHAT, chat_reply, host, question, text_of
from tests.support.scripted import EVENTS, outcome, scripted_server, tunnel, whole

ASKED = question("héllo")
NOWHERE = f"https://model.invalid{CHAT}"
STREAM = Answer(200, [("content-type", "text/event-stream"), ("x-request-id", "r1")], list(EVENTS))
WHOLE = Answer(200, [("content-type", "application/json")], [chat_reply("played")])


class Miss(BaseException):
    pass


class Player:
    """Gives or raises its answers in turn."""

    def __init__(self, *answers):
        self.answers, self.bodies = list(answers), []

    def may_answer(self, head):
        return head.path == CHAT

    def answer(self, head, body):
        self.bodies.append(body)
        if isinstance(answer := self.answers.pop(0), BaseException):
            raise answer
        return answer


@contextlib.contextmanager
def playing(player):
    recorder = Recorder()
    with recorder.capture() as calls:
        detach = attach(recorder._parts.capture, player)
        try:
            yield calls
        finally:
            detach()


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail(f"the network was used: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


class Client:
    """One session with room for one connection. `post` gives the status and headers, and adds to `chunks`."""

    def __init__(self, runner):
        self.runner, self.chunks = runner, []

    def post(self, url, body=ASKED):
        result = self.send(url, body)
        return self.runner.run(result) if inspect.iscoroutine(result) else result

    def parts(self):
        return (part for part in (ASKED[:9], ASKED[9:]))


class Httpx(Client):
    library = httpx

    def __init__(self, runner):
        super().__init__(runner)
        self.client, library = self.make(), self.library
        self.refused, self.broken = library.ConnectError, library.RemoteProtocolError
        self.timeout = self.late_timeout = library.ReadTimeout

    def make(self):
        return self.library.Client(limits=self.library.Limits(max_connections=1), verify=False)

    def send(self, url, body):
        with self.client.stream("POST", url, content=body) as response:
            for chunk in response.iter_bytes():
                self.chunks.append(chunk)
        return response.status_code, response.headers

    def close(self):
        self.client.close()


async def async_parts(self):
    for part in Client.parts(self):
        yield part


class AsyncHttpx(Httpx):
    parts = async_parts

    def make(self):
        return self.library.AsyncClient(limits=self.library.Limits(max_connections=1), verify=False)

    async def send(self, url, body):
        async with self.client.stream("POST", url, content=body) as response:
            async for chunk in response.aiter_bytes():
                self.chunks.append(chunk)
        return response.status_code, response.headers

    def close(self):
        self.runner.run(self.client.aclose())


class Httpx2(Httpx):
    library = httpx2


class AsyncHttpx2(AsyncHttpx):
    library = httpx2


class Aiohttp(Client):
    refused, broken = aiohttp.ClientConnectorError, aiohttp.ClientPayloadError
    timeout = late_timeout = aiohttp.ServerTimeoutError
    parts, session = async_parts, None

    async def send(self, url, body):
        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1), trust_env=True)
        async with self.session.post(url, data=body) as response:
            async for chunk in response.content.iter_any():
                self.chunks.append(chunk)
                await asyncio.sleep(0.001)  # the next ones must not be joined meanwhile, nor lost to a failure
        return response.status, response.headers

    def close(self):
        if self.session:
            self.runner.run(self.session.close())


class Requests(Client):
    refused, broken = requests.ConnectionError, requests.exceptions.ChunkedEncodingError
    timeout, late_timeout = requests.ReadTimeout, requests.ConnectionError

    def __init__(self, runner):
        super().__init__(runner)
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=1, pool_block=True))

    def send(self, url, body):
        with self.session.post(url, data=body, stream=True) as response:
            for chunk in response.iter_content(None):
                self.chunks.append(chunk)
        return response.status_code, response.headers

    def close(self):
        self.session.close()


@pytest.fixture(params=[False])
def proxied(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("https_proxy", "http://proxy.invalid:3128")


@pytest.fixture(params=[Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Aiohttp, Requests])
def client(request, proxied):
    with asyncio.Runner() as runner, contextlib.closing(request.param(runner)) as client:
        yield client


also_behind_a_proxy = pytest.mark.parametrize("proxied", [False, True], ids=["direct", "proxy"], indirect=True)


@also_behind_a_proxy
def test_an_answer_comes_chunk_by_chunk_with_no_network_and_is_recorded_once(client, offline):
    with playing(player := Player(STREAM, WHOLE._replace(status=429))) as calls:
        status, headers = client.post(NOWHERE)
        assert (status, headers["X-Request-Id"], client.chunks) == (200, "r1", list(EVENTS))
        assert (client.post(NOWHERE, client.parts())[0], client.chunks[len(EVENTS) :]) == (429, WHOLE.chunks)
    assert player.bodies == [ASKED, ASKED]
    assert [(one.status_code, json.loads(one.request), one.truncated) for one in calls] == [
        (status, json.loads(ASKED), False) for status in (200, 429)
    ]
    assert (calls[0].state, text_of(calls[0])) == ("completed", "one two three")


@also_behind_a_proxy
@pytest.mark.parametrize(
    ("error", "answer"),
    [
        ("refused", Answer(0, [], [], "broken")),
        ("timeout", Answer(0, [], [], "timeout")),
        ("broken", STREAM._replace(chunks=EVENTS[:2], failure="broken")),
        ("broken", STREAM._replace(chunks=[], failure="broken")),
        ("late_timeout", STREAM._replace(chunks=EVENTS[:2], failure="timeout")),
    ],
)
def test_a_failure_is_the_librarys_own_and_follows_the_chunks(client, offline, error, answer):
    with playing(Player(answer, WHOLE)) as calls:
        with pytest.raises(getattr(client, error)) as raised:
            client.post(NOWHERE)
        assert "Proxy" not in raised.typename
        assert client.chunks == list(answer.chunks)
        assert client.post(NOWHERE)[0] == 200
    assert [one.state for one in calls] == ["failed", "completed"]


@pytest.mark.parametrize("error", [Miss("no such call"), KeyError("a fault of ours")])
def test_what_the_player_raises_reaches_the_caller_with_nothing_sent(server, client, error):
    server.play(whole())
    with playing(Player(error, error, WHOLE, None)) as calls:
        for _ in range(2):
            with pytest.raises(type(error)) as raised:
                client.post(server.url)
            assert raised.value is error
        assert (client.post(server.url)[0], server.requests) == (200, [])
        client.post(server.url)
    assert [text_of(one) for one in calls] == ["played", "one two three"]


@pytest.mark.parametrize("body", ["bytes", "parts", "file"])
@pytest.mark.parametrize("path", [CHAT, "/other"])
def test_a_request_that_is_not_answered_is_sent_as_it_would_have_been(server, client, body, path):
    def sent():
        server.play(whole())
        is_file = body == "file" and not isinstance(client, Httpx)
        client.post(
            server.origin + path, io.BytesIO(ASKED) if is_file else ASKED if body == "bytes" else client.parts()
        )
        return re.sub(rb"\r\n[0-9a-f]{1,2}\r\n", b"", server.requests[0][1])  # httpx joins an upload's chunks

    expected = sent()
    with playing(player := Player(None)) as calls:
        assert sent() == expected
    assert player.bodies == [one.request.encode() for one in calls] == ([ASKED] if path == CHAT else [])


def test_answers_leave_a_real_connection_in_its_pool(server, client):
    server.play(whole(), whole())
    with playing(Player(None, STREAM, None)):
        for _ in range(3):
            client.post(server.url)
    assert [number for number, _ in server.requests] == [1, 1]


def test_a_long_chunk_and_an_empty_reply(client, offline):
    chunks = [b"a" * 3_000_000, b"", b"b"]
    with playing(Player(Answer(200, [], chunks), Answer(204, [], []))):
        assert [client.post(NOWHERE)[0] for _ in range(2)] == [200, 204]
    assert b"".join(client.chunks) == b"".join(chunks)


def test_the_latest_player_answers(client, offline):
    with playing(Player(WHOLE)) as outer:
        with playing(Player(STREAM)) as inner:
            client.post(NOWHERE)
        client.post(NOWHERE)
    assert [[text_of(one) for one in calls] for calls in (inner, outer)] == [
        ["one two three"],
        ["one two three", "played"],
    ]


def test_vcrpy_still_plays_the_other_requests(server, client, tmp_path):
    server.play(whole(b"other"))
    for _ in range(2):
        cassette = vcr.use_cassette(tmp_path / "other.yaml")
        with cassette, playing(Player(WHOLE)), contextlib.closing(type(client)(client.runner)) as fresh:
            fresh.post(server.url)
            fresh.post(f"{server.origin}/other")
        assert b"".join(fresh.chunks) == chat_reply("played") + b"other"


class OnAiohttp(httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request):
        async with aiohttp.request(request.method, str(request.url), data=await request.aread()) as response:
            return httpx2.Response(response.status, content=await response.read())


def test_the_player_is_asked_once_where_one_library_runs_on_another(server):
    async def post(url):
        async with httpx2.AsyncClient(transport=AsyncRecordingTransport(Recorder(), OnAiohttp())) as client:
            return [(await client.post(url, content=ASKED)).content for _ in range(2)]

    server.play(whole(chat_reply("sent")))
    with playing(Player(None, WHOLE)) as calls:
        assert outcome(post, server.url) == [chat_reply("sent"), chat_reply("played")]
    assert [text_of(one) for one in calls] == ["sent", "played"]


def test_the_recorder_of_a_transport_of_ours_gets_an_answered_call(offline):
    recorder = Recorder()
    with playing(Player(WHOLE)), httpx2.Client(transport=RecordingTransport(recorder)) as client:
        client.post(NOWHERE, content=ASKED)
    assert [text_of(one) for one in asyncio.run(recorder.records())] == ["played"]


def test_an_app_in_this_process_answers_for_itself():
    async def post(url):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(host(b"own"))) as client:
            return (await client.post(url, content=ASKED)).content

    with playing(Player()):
        assert [outcome(post, NOWHERE), TestClient(host(b"own")).post(CHAT, content=ASKED).content] == [b"own"] * 2


def test_urllib3_retries_recorded_failures_and_never_a_miss(offline):
    retries = urllib3.Retry(5, allowed_methods=None, status_forcelist=[503])
    player = Player(Answer(0, [], [], "broken"), WHOLE._replace(status=503), STREAM, Miss(), WHOLE)
    with playing(player), urllib3.PoolManager(retries=retries) as pool:
        assert pool.urlopen("POST", NOWHERE, body=io.StringIO(ASKED.decode())).data == b"".join(EVENTS)
        with pytest.raises(Miss):
            pool.urlopen("POST", NOWHERE, body=ASKED)
    assert (player.bodies, player.answers) == ([ASKED] * 4, [WHOLE])


def test_urllib3_opens_a_tunnel_only_for_a_call_that_is_sent(server, tmp_path):
    key, certificate = self_signed(tmp_path)
    server.play(tunnel(key, certificate), whole(b"sent"))
    url = f"https://127.0.0.1:{server.server_address[1]}{CHAT}"
    with playing(Player(WHOLE, None)), urllib3.ProxyManager(server.origin, ca_certs=certificate) as pool:
        assert ([pool.urlopen("POST", url, body=ASKED).data], server.requests) == (WHOLE.chunks, [])
        assert pool.urlopen("POST", url, body=ASKED).data == b"sent"
    assert [request.split()[0] for _, request in server.requests] == [b"CONNECT", b"POST"]


@pytest.mark.parametrize("options", [{"expect100": True}, {"compress": "deflate"}, {"chunked": True}])
def test_aiohttp_is_answered_however_it_sends(offline, options):
    async def post(url):
        async with aiohttp.request("POST", url, data=ASKED, **options) as response:
            return [line async for line in response.content]

    with playing(player := Player(STREAM)):
        assert b"".join(outcome(post, NOWHERE)) == b"".join(EVENTS)
    assert player.bodies == [ASKED]


def test_a_slow_reader_of_aiohttp_does_not_time_out(offline):
    async def post(url):
        async with aiohttp.request("POST", url, data=ASKED, timeout=aiohttp.ClientTimeout(sock_read=0.001)) as response:
            await asyncio.sleep(0.02)
            return await response.read()

    with playing(Player(STREAM)):
        assert outcome(post, NOWHERE) == b"".join(EVENTS)


def test_a_library_that_cannot_be_hooked_stops_playback(monkeypatch):
    monkeypatch.setattr(aiohttp, "__version__", "9.0")
    before = httpx.Client._send_single_request
    with pytest.raises(RuntimeError, match=r"off the network, since calls through aiohttp 9\.0"):
        attach(Recorder()._parts.capture, Player())
    assert httpx.Client._send_single_request is before
