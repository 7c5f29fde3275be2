"""From a WebSocket's bytes to records, through `proxy`. Each test is both the client and the upstream."""

import contextlib
import json
import random
import uuid
from socket import IPPROTO_TCP, TCP_NODELAY, create_connection, create_server

import pytest
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode

from tests.run.replies import responses_events
from tests.serving.support import proxy_to
from tests.support.apis import record_of, said
from tests.support.asgi import frame
from tests.support.servers import wait_until

KEY = "sk-proj-0123456789abcdefghij"
ASKED = {"model": "gpt-5", "input": "hi"}
UPGRADE = "connection: Upgrade\r\nupgrade: websocket\r\n"


@pytest.fixture(scope="module")
def proxy():
    env = {"ASGI_RECORDER_EXCLUDE": "/excluded/*", "ASGI_RECORDER_COST": "false"}
    with (
        create_server(("127.0.0.1", 0)) as upstream,
        proxy_to(f"http://127.0.0.1:{upstream.getsockname()[1]}", env=env) as proxy,
    ):
        upstream.settimeout(60)
        proxy.upstream = upstream
        yield proxy


@pytest.fixture
def connect(proxy):
    with contextlib.ExitStack() as opened:
        yield lambda *arguments, **options: Socket(proxy, opened, *arguments, **options)


class Socket:
    def __init__(self, proxy, opened, deflate=None, path="/v1/responses"):
        """`deflate` is whether each message is compressed by itself, and the window's bits."""
        self.feed, self.id, self.random = proxy.feed, uuid.uuid4().hex, random.Random(0)
        self.extensions = [[PerMessageDeflate(False, deflate[0], 15, deflate[1])] if deflate else [] for _ in range(2)]
        self.client = opened.enter_context(create_connection(("127.0.0.1", proxy.port), 60))
        headers = f"{UPGRADE}authorization: Bearer {KEY}\r\nx-correlation-id: {self.id}\r\n"
        self.client.sendall(f"GET {path} HTTP/1.1\r\n{headers}\r\n".encode())
        self.server = opened.enter_context(proxy.upstream.accept()[0])
        for side in (self.client, self.server):
            side.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        assert self.server.recv(9999).endswith(b"\r\n\r\n")
        agreed = "sec-websocket-extensions: permessage-deflate\r\n" if deflate else ""
        self.server.sendall(f"HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}{agreed}\r\n".encode())
        assert self.client.recv(9999).startswith(b"HTTP/1.1 101")

    def create(self, **more):
        self.send({"type": "response.create", **ASKED, **more})

    def send(self, event):
        self._write(event, True)

    def reply(self, *events, **more):
        for event in events:
            self._write(event | more, False)

    def carry(self, data, is_client):
        """Returns once it has come through, unchanged."""
        sender, receiver = (self.client, self.server) if is_client else (self.server, self.client)
        sender.sendall(data)
        with receiver.makefile("rb") as received:
            assert received.read(len(data)) == data

    def _write(self, event, is_client):
        """In two fragments with a ping between them, and cut at a random place."""
        text = event.encode() if isinstance(event, str) else json.dumps(event, indent=1).encode()
        frames = Frame(Opcode.TEXT, text[:9], fin=False), Frame(Opcode.PING, b""), Frame(Opcode.CONT, text[9:])
        data = b"".join(one.serialize(mask=is_client, extensions=self.extensions[is_client]) for one in frames)
        cut = self.random.randint(1, self.random.choice([20, len(data)]))
        for piece in (data[:cut], data[cut:]):
            self.carry(piece, is_client)

    def records(self):
        return self.feed.records(correlation_id=self.id)

    def outcomes(self):
        records = self.records()
        return sorted((json.loads(one.request)["input"], one.state, one.status_code) for one in records)


@pytest.mark.parametrize("deflate", [None, (False, 15), (True, 9)])
async def test_a_call_is_recorded_as_it_is_over_http(connect, deflate):
    socket = connect(deflate)
    for number in range(3):
        socket.create(stream_id="a")
        socket.reply({"type": "codex.rate_limits"}, *responses_events(ASKED, number), stream_id="a")
    over_http = await record_of("/v1/responses", ASKED, *map(frame, responses_events(ASKED, 2)))
    same = (
        "method",
        "url",
        "api",
        "model",
        "request",
        "response",
        "state",
        "status_code",
        "tokens",
        "streamed",
        "error",
    )
    *_, last = records = socket.records()
    assert [getattr(last, name) for name in same] == [getattr(over_http, name) for name in same]
    assert [record.transport for record in records] == ["websocket"] * 3 and "transport" not in over_http.to_dict()


def test_numbers_stay_as_sent_and_the_key_is_not_stored(connect):
    socket = connect()
    socket.send('{"input": "%s", "n": 89014103211118510720, "type": "response.create", "top_p": 0.90}' % KEY)  # noqa: UP031
    socket.reply({"type": "error", "status": 401, "error": {"message": f"{KEY} is wrong"}})
    (record,) = socket.records()
    assert record.request.endswith('"n":89014103211118510720,"top_p":0.90}') and KEY not in record.error
    assert (record.status_code, record.state, list(json.loads(record.error))) == (401, "failed", ["error"])


def test_lanes_overlap_and_each_keeps_its_order(connect):
    socket = connect()
    for text, lane in (("a1", "a"), ("b1", "b"), ("a2", "a"), ("none", None)):
        socket.create(input=text, stream_id=lane)
    a1, b1, a2, none = (responses_events(ASKED, number) for number in range(4))
    for event, lane in zip([*a1, *a2], "aaaaaa", strict=True):
        socket.reply(event, stream_id=lane)
        socket.reply(*b1[:1], stream_id="b")
        socket.reply(*none[:1])
        b1, none = b1[1:], none[1:]
    found = {json.loads(one.request)["input"]: json.loads(one.response)["id"] for one in socket.records()}
    assert found == {"a1": "resp_0", "b1": "resp_1", "a2": "resp_2", "none": "resp_3"}


def test_an_error_ends_its_own_call_alone(connect):
    socket = connect()
    for text in ("1 fails in its stream", "2 works"):
        socket.create(input=text)
    first = responses_events(ASKED, 1)[0]
    upload = {"type": "error", "status": 400, "error": {"message": "no", "details": {"buffer_id": "b"}}}
    failed = {"type": "response.failed", "response": first["response"] | {"status": "failed"}}
    socket.reply(upload, first, {"type": "error", "error": {"message": "broke"}}, failed, *responses_events(ASKED, 2))
    assert socket.outcomes() == [("1 fails in its stream", "failed", 200), ("2 works", "completed", 200)]


def test_a_response_that_steering_began_is_a_call_of_its_own(connect):
    socket = connect()
    socket.create()
    created, _, completed = responses_events(ASKED, 1)
    socket.reply(created)
    for text in ("refused", "turn left"):
        socket.send({"type": "response.steer", "previous_response_id": "resp_1", "input": text})
    socket.reply({"type": "response.steer.failed", "steer": {"previous_response_id": "resp_1", "input": "refused"}})
    socket.reply({"type": "response.steer.accepted", "steer": {"id": "s"}}, completed)
    socket.create(input="queued")
    events = responses_events(ASKED, 2)
    events[0]["response"]["previous_response_id"] = "resp_1"
    socket.reply(*events, *responses_events(ASKED, 3))
    by_id = {json.loads(one.response)["id"]: json.loads(one.request) for one in socket.records()}
    steered = {"model": "gpt-5", "previous_response_id": "resp_1", "input": [{"role": "user", "content": "turn left"}]}
    assert by_id == {"resp_1": ASKED, "resp_2": steered, "resp_3": ASKED | {"input": "queued"}}


@pytest.mark.parametrize(("has_server_left", "state"), [(False, "disconnected"), (True, "failed")])
def test_a_socket_that_closes_ends_its_calls_with_what_had_come(connect, has_server_left, state):
    socket = connect()
    socket.create()
    socket.reply(*responses_events(ASKED, 1)[:2])
    close = Frame(Opcode.CLOSE, b"").serialize(mask=not has_server_left)
    socket.carry(close, not has_server_left)
    assert [(one.state, said(one)) for one in socket.records()] == [(state, "hello")]


def test_a_message_over_the_limit_fails_the_open_call_and_is_logged(connect, proxy):
    socket = connect((False, 15))
    socket.create()
    socket.reply({"type": "response.output_text.delta", "delta": "." * 64 * 2**20})
    assert socket.outcomes() == [("hi", "failed", 500)] and wait_until(lambda: "no longer recorded" in proxy.output)


def test_no_message_breaks_the_session(connect):
    socket, chance = connect(), random.Random(1)
    kinds = [
        "response.create",
        "response.steer",
        "response.steer.failed",
        "response.created",
        "response.failed",
        "error",
    ]

    def value(depth):
        keys = ("id", "previous_response_id", "input", "details", "model", "response", "steer", "error", "stream_id")
        if depth and chance.random() < 0.7:
            return {key: value(depth - 1) for key in chance.sample(keys, 3)}
        return chance.choice([None, 1, "a", [], [None], True])

    for _ in range(300):
        event = value(2)
        event = event | {"type": chance.choice(kinds)} if isinstance(event, dict) else {"type": event}
        socket.send(event)
        socket.reply(event)
    socket.send("not JSON at all")
    socket.carry(Frame(Opcode.CLOSE, b"").serialize(mask=True), True)
    records = socket.records()
    assert records and "in_flight" not in {one.state for one in records}
    assert not any(socket.feed.stats()["recorder"]["dropped"].values())


@pytest.mark.parametrize("path", ["/chat", "/excluded/v1/responses"])
def test_other_sockets_are_not_read(connect, path):
    socket = connect(path=path)
    socket.create()
    socket.reply(*responses_events(ASKED, 1))
    assert socket.records() == []
