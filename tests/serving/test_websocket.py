"""From a WebSocket's bytes to records, with no I/O."""

import json
import random

import pytest
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode

from asgi_recorder import Recorder
from asgi_recorder._capture.call import Head
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._proxy import websocket
from tests.run.replies import responses_events
from tests.support.apis import record_of, said
from tests.support.asgi import frame

KEY = "sk-proj-0123456789abcdefghij"
ASKED = {"model": "gpt-5", "input": "hi"}


class Socket:
    def __init__(self, deflate=None, path="/v1/responses", **options):
        """`deflate` is whether each message is compressed by itself, and the window's bits."""
        self.recorder, self.random = Recorder(**options), random.Random(0)
        head = Head("GET", "https", "api.openai.com", 443, path, b"", [(b"authorization", f"Bearer {KEY}".encode())])
        agreed = [(b"sec-websocket-extensions", b"permessage-deflate")] if deflate else []
        self.tap = websocket.WebSocketTap.open([CaptureSink(self.recorder._parts.capture)], head, agreed)
        self.extensions = [[PerMessageDeflate(False, deflate[0], 15, deflate[1])] if deflate else [] for _ in range(2)]

    def create(self, **more):
        self.send({"type": "response.create", **ASKED, **more})

    def send(self, event):
        self._write(self.tap.from_client, event, True)

    def reply(self, *events, **more):
        for event in events:
            self._write(self.tap.from_server, event | more, False)

    def _write(self, take, event, is_client):
        """In two fragments with a ping between them, and cut at random places."""
        text = event.encode() if isinstance(event, str) else json.dumps(event, indent=1).encode()
        frames = Frame(Opcode.TEXT, text[:9], fin=False), Frame(Opcode.PING, b""), Frame(Opcode.CONT, text[9:])
        data = b"".join(one.serialize(mask=is_client, extensions=self.extensions[is_client]) for one in frames)
        while data:
            size = self.random.randint(1, 40)
            take(data[:size])
            data = data[size:]

    async def outcomes(self):
        records = await self.recorder.records()
        return sorted((json.loads(one.request)["input"], one.state, one.status_code) for one in records)


@pytest.mark.parametrize("deflate", [None, (False, 15), (True, 9)])
async def test_a_call_is_recorded_as_it_is_over_http(deflate):
    socket = Socket(deflate)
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
    *_, last = records = await socket.recorder.records()
    assert [getattr(last, name) for name in same] == [getattr(over_http, name) for name in same]
    assert [record.transport for record in records] == ["websocket"] * 3 and "transport" not in over_http.to_dict()


async def test_numbers_stay_as_sent_and_the_key_is_not_stored():
    socket = Socket()
    socket.send('{"input": "%s", "n": 89014103211118510720, "type": "response.create", "top_p": 0.90}' % KEY)  # noqa: UP031
    socket.reply({"type": "error", "status": 401, "error": {"message": f"{KEY} is wrong"}})
    (record,) = await socket.recorder.records()
    assert record.request.endswith('"n":89014103211118510720,"top_p":0.90}') and KEY not in record.error
    assert (record.status_code, record.state, list(json.loads(record.error))) == (401, "failed", ["error"])


async def test_lanes_overlap_and_each_keeps_its_order():
    socket = Socket()
    for text, lane in (("a1", "a"), ("b1", "b"), ("a2", "a"), ("none", None)):
        socket.create(input=text, stream_id=lane)
    a1, b1, a2, none = (responses_events(ASKED, number) for number in range(4))
    for event, lane in zip([*a1, *a2], "aaaaaa", strict=True):
        socket.reply(event, stream_id=lane)
        socket.reply(*b1[:1], stream_id="b")
        socket.reply(*none[:1])
        b1, none = b1[1:], none[1:]
    found = {
        json.loads(one.request)["input"]: json.loads(one.response)["id"] for one in await socket.recorder.records()
    }
    assert found == {"a1": "resp_0", "b1": "resp_1", "a2": "resp_2", "none": "resp_3"}


async def test_an_error_ends_its_own_call_alone():
    socket = Socket()
    for text in ("1 fails in its stream", "2 works"):
        socket.create(input=text)
    first = responses_events(ASKED, 1)[0]
    upload = {"type": "error", "status": 400, "error": {"message": "no", "details": {"buffer_id": "b"}}}
    failed = {"type": "response.failed", "response": first["response"] | {"status": "failed"}}
    socket.reply(upload, first, {"type": "error", "error": {"message": "broke"}}, failed, *responses_events(ASKED, 2))
    assert await socket.outcomes() == [("1 fails in its stream", "failed", 200), ("2 works", "completed", 200)]


async def test_a_response_that_steering_began_is_a_call_of_its_own():
    socket = Socket()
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
    by_id = {json.loads(one.response)["id"]: json.loads(one.request) for one in await socket.recorder.records()}
    steered = {"model": "gpt-5", "previous_response_id": "resp_1", "input": [{"role": "user", "content": "turn left"}]}
    assert by_id == {"resp_1": ASKED, "resp_2": steered, "resp_3": ASKED | {"input": "queued"}}


@pytest.mark.parametrize(("has_server_left", "state"), [(False, "disconnected"), (True, "failed")])
async def test_a_socket_that_closes_ends_its_calls_with_what_had_come(has_server_left, state):
    socket = Socket()
    socket.create()
    socket.reply(*responses_events(ASKED, 1)[:2])
    close = Frame(Opcode.CLOSE, b"").serialize(mask=not has_server_left)
    (socket.tap.from_server if has_server_left else socket.tap.from_client)(close)
    assert [(one.state, said(one)) for one in await socket.recorder.records()] == [(state, "hello")]


async def test_a_message_over_the_limit_fails_the_open_call_and_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(websocket, "MAX_MESSAGE_BYTES", 1000)
    socket = Socket((False, 15))
    socket.create()
    socket.reply({"type": "response.output_text.delta", "delta": "." * 100_000})
    assert await socket.outcomes() == [("hi", "failed", 500)] and "no longer recorded" in caplog.text


async def test_no_message_breaks_the_session():
    socket, chance = Socket(), random.Random(1)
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
    socket.tap.close(False)
    records = await socket.recorder.records()
    assert records and "in_flight" not in {one.state for one in records}
    assert not any(socket.recorder._parts.faults.counts.values())


def test_other_sockets_are_not_read():
    assert Socket(path="/v1/realtime").tap is Socket(exclude="/v1/*").tap is None
