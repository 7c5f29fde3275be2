"""The middleware and the hooks record the same, and change nothing of a socket."""

import asyncio
import contextlib
import gc
import json
import random
import re
import threading

import aiohttp
import pytest
import trio
import websockets.trio.client
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from websockets.asyncio.client import connect
from websockets.sync.client import connect as connect_sync

from asgi_recorder import annotate
from tests.run.replies import responses_events
from tests.sockets.models import KEY, LIVE, Provider, encoded
from tests.sockets.talks import CALLS, TALKS, realtime, realtime_talk, say, user_item
from tests.support.apis import said
from tests.support.asgi import get, make_scope, memory, recorded
from tests.support.servers import eventually

REALTIME = "/v1/realtime?model=gpt-realtime"
CREATE = json.dumps({"type": "response.create"})
_IDS = re.compile(r"(?<=_)[0-9a-f]{21,32}|[0-9a-f-]{36}")


def without_ids(*texts):
    return [_IDS.sub("", text if isinstance(text, str) else text.decode()) for text in texts]


def item(text):
    return json.dumps({"type": "conversation.item.create", "item": user_item(text)})


async def finished(recorder, count):
    async def are_there():
        records = await recorder.records()
        return sum(one.state != "in_flight" for one in records) >= count and records

    return sorted(await eventually(are_there), key=lambda one: one.started_at)


@pytest.mark.parametrize("name", TALKS)
async def test_both_sides_record_the_same_and_the_frames_are_as_without_them(served, name):
    bare, provider, talk = Provider(), Provider(), TALKS[name]
    expected = await talk(served(bare))
    (server, app), (client, _) = recorded(provider), recorded()
    with client.capture() as sent:
        assert await talk(served(app, ws="wsproto" if name == "live" else "websockets-sansio")) == expected
    assert without_ids(*provider.received, *provider.sent) == without_ids(*bare.received, *bare.sent)

    def facts(records):
        return sorted((one.api, one.model, one.url, one.state, str(one.tokens), one.response) for one in records)

    records = await finished(server, CALLS[name])
    assert facts(records) == facts(sent) and len(sent) == CALLS[name]
    assert sorted(one.request for one in records) == sorted(one.request for one in sent)
    assert {(one.direction, one.upstream, one.cause["method"]) for one in records} == {("inbound", None, "GET")}


@pytest.mark.parametrize("name", TALKS)
@pytest.mark.parametrize(
    "part",
    [
        "_capture.socket_tap.SocketTap.__init__",
        "_capture.socket_tap.exchanges_of",
        "_wire.long_strings.Message.__init__",
        "_apis.session.OpenCall.add",
    ],
)
async def test_a_fault_of_ours_never_reaches_the_socket(served, monkeypatch, name, part):
    def broken(*arguments, **options):
        raise RuntimeError("broken")

    recorder, app = recorded(Provider())
    expected = await TALKS[name](url := served(app))
    await finished(recorder, CALLS[name])
    monkeypatch.setattr(f"asgi_recorder.{part}", broken)
    with recorder.capture() as calls:
        assert await TALKS[name](url) == expected
    assert (await memory(app))["dropped"]["internal"] >= 2 and not calls
    assert len(await recorder.records()) == CALLS[name]


@pytest.mark.parametrize("path", ["/v1/realtime", "/phone"])
async def test_a_relay_is_the_cause_of_its_calls_and_each_is_counted_once(served, provider, path):
    async def relay(socket):
        async def pass_on(source, send):
            async for message in source:
                annotate(user="ada")
                await send(message)

        await socket.accept()
        async with connect(f"wss{provider.url[5:]}{REALTIME}") as upstream:
            downloads = asyncio.create_task(pass_on(upstream, socket.send_text))
            await pass_on(socket.iter_text(), upstream.send)
        await downloads

    async def front(scope, receive, send):
        await app(scope | {"path": path} if scope["type"] == "websocket" else scope, receive, send)

    recorder, app = recorded(Starlette(routes=[WebSocketRoute(path, relay)]))
    url, is_recorded = served(front), path != "/phone"
    with recorder.capture():  # it sees the test's own client too, whose calls have no cause
        await realtime_talk(url)
    records = [one for one in await finished(recorder, 15 if is_recorded else 10) if one.cause]
    assert {(one.cause["url"], one.annotations["user"]) for one in records} == {(path, "ada")}
    assert len(records) == (10 if is_recorded else 5) and len({one.run_id for one in records}) == 1
    assert sum(one.tokens["output"] for one in records) == 4 * 500 + 9
    run = (await get(app, f"/runs/{records[0].run_id}")).json()
    assert [(one["url"], one["status_code"]) for one in run["requests"]] == [(path, 101)]


async def test_a_service_that_calls_itself_is_counted_once(served):
    recorder, app = recorded(Provider())
    with recorder.capture():
        for talk in TALKS.values():
            await talk(served(app))
    records = await finished(recorder, 2 * sum(CALLS.values()))
    assert sum(one.tokens["output"] for one in records) == 5 * 500 + 9 + 3 * 60 + 2 * 10


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [("returns", "failed", "The app closed"), ("raises", "failed", "KeyError"), ("waits", "disconnected", "")],
)
async def test_an_app_that_ends_in_the_middle_of_a_reply(served, ending, state, words):
    async def handle(socket):
        await socket.accept()
        await socket.receive_text()
        annotate(user="ada")
        await socket.send_json({"type": "response.output_text.delta", "delta": "so far"})
        if ending == "raises":
            raise KeyError("no")
        if ending == "waits":
            await socket.receive()

    recorder, app = recorded(Starlette(routes=[WebSocketRoute("/v1/responses", handle)]))
    async with connect(f"wss{served(app)[5:]}/v1/responses") as socket:
        await socket.send(json.dumps({"type": "response.create", "model": "m"}))
        await socket.recv()
        if ending != "waits":
            await socket.wait_closed()
    (record,) = await finished(recorder, 1)
    assert (record.state, said(record), record.annotations) == (state, "so far", {"user": "ada"})
    assert words in (record.error or "")


@pytest.mark.parametrize(
    ("path", "options"),
    [("/chat", {}), ("/realtime", {}), (REALTIME, {"exclude": ["/v1/*"]}), (REALTIME, {"include": ["/other"]})],
)
async def test_other_sockets_are_not_read(served, monkeypatch, path, options):
    recorder, app = recorded(Provider(), **options)
    monkeypatch.delattr("asgi_recorder._wire.long_strings.Message.__init__")
    with recorder.capture():
        async with connect(f"wss{served(app)[5:]}{path}") as socket:
            await socket.send(CREATE)
            await socket.recv()
    assert not await recorder.records() and not any((await memory(app))["dropped"].values())


async def test_every_way_to_send_and_to_end(provider):
    async def pieces():
        yield CREATE[:9]
        yield CREATE[9:]

    def with_sync_client():
        with connect_sync(url) as socket:
            text = item("hang up").encode()
            socket.send([bytearray(text[:9]), text[9:]])
            socket.send(CREATE)
            with contextlib.suppress(Exception):
                list(socket)

    url = f"wss{provider.url[5:]}{REALTIME}"
    async with connect(url) as older:
        with recorded()[0].capture() as calls:
            await older.send(memoryview(item("slowly").encode()))
            await older.send(pieces())
            with pytest.raises(TypeError):
                await older.send({"not": "a message"})
            await eventually(lambda: "output_audio.delta" in provider.sent[-1])
            await older.close()  # with the reply unread
            await asyncio.to_thread(with_sync_client)
            for text in ("slowly", "hang up"):
                async with aiohttp.ClientSession() as client, client.ws_connect(url) as socket:
                    for message in (item(text), CREATE):
                        await socket.send_str(message)
                    async for message in socket:
                        if text == "slowly" and "output_audio.delta" in message.data:
                            break
    assert [(one.state, said(one)) for one in calls] == [("disconnected", "Hello"), ("failed", "Hello")] * 2
    assert "slowly" in calls[0].request and all("Overloaded." in one.error for one in calls[1::2])


def test_the_client_for_trio(provider):
    async def talk():
        async with websockets.trio.client.connect(f"wss{provider.url[5:]}{REALTIME}") as socket:
            for message in (item("slowly"), CREATE):
                await socket.send(message)
            while "output_audio.delta" not in await socket.recv():
                pass

    with recorded()[0].capture() as calls:
        trio.run(talk)
    assert [(one.state, said(one)) for one in calls] == [("disconnected", "Hello")]


async def test_a_providers_socket_that_is_not_read_is_counted(provider):
    recorder, app = recorded()
    place = {"host": "127.0.0.1", "port": int(provider.url.rpartition(":")[2]), "server_hostname": "127.0.0.1"}
    with recorder.capture():
        async with connect("wss://api.openai.com/v1/live/sessions", proxy=None, **place):
            pass
    assert "/v1/live/sessions" in json.dumps((await get(app, "/stats")).json()["total"]["unread"])


async def test_large_messages_are_recorded_whole(provider):
    text = 'a "quoted" \\ word ' + "é\\\n" * 40_000 + '\\"' + "x" * 100_000 + "\\"
    image = {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{encoded(picture := random.randbytes(3 * 2**20))}",
    }
    content = [{"type": "input_text", "text": text}, image, {"type": "numbers", "values": list(range(20_000))}]
    recorder, app = recorded(keep_media=True)
    with recorder.capture() as calls:
        async with realtime(provider.url) as socket:
            for part in content:
                await socket.send_raw(json.dumps({"type": "conversation.item.create", "item": {"content": [part]}}))
            await say(socket, "Hi")
    parts = [one["content"][0] for one in json.loads(calls[0].request)["input"]]
    assert (parts[0], parts[2]) == (content[0], content[2])
    assert (await get(app, f"/{calls[0].id}/media/0")).body == picture


async def test_a_large_message_is_passed_on_before_it_is_read(monkeypatch):
    def held_back(*arguments, **options):
        assert has_passed.wait(30)
        return parse(*arguments, **options)

    async def note(app):
        has_passed.set()

    has_passed, parse = threading.Event(), json.JSONDecoder.decode
    monkeypatch.setattr(json.JSONDecoder, "decode", held_back)
    create = {"type": "response.create", "model": "m", "input": "word " * 200_000}
    steps = [(True, create), *((False, event) for event in responses_events(create, 1))] * 20
    records, _ = await run_script("/v1/responses", steps, note)
    assert [(one.state, len(json.loads(one.request)["input"])) for one in records] == [("completed", 10**6)] * 20


async def run_script(target, steps, on_step=None, **options):
    """Raw ASGI. A step is whether it is the client's, and an event."""

    async def scripted(scope, receive, send):
        for is_clients, event in steps:
            message = {"type": "websocket.receive" if is_clients else "websocket.send", "text": json.dumps(event)}
            waiting.append(message)
            assert await receive() is message if is_clients else await send(message) is None
            if on_step:
                await on_step(app)

    async def receive():
        return waiting.pop()

    async def send(message):
        assert message is waiting.pop()

    waiting, (recorder, app) = [], recorded(scripted, **options)
    await app(make_scope("GET", target, type="websocket"), receive, send)
    return await recorder.records(), await memory(app)


@pytest.mark.parametrize("is_live", [False, True])
async def test_what_waits_for_a_call_stays_within_the_bound_and_a_loss_is_marked(is_live):
    async def note(app):
        held.append((await memory(app))["in_flight_bytes"])

    text, audio, held = "word " * 20_000, encoded(bytes(90_000)), []
    realtime_events = json.loads(item(text)), {"type": "input_audio_buffer.append", "audio": audio}
    live_events = {"clientContent": {"turns": [text]}}, {"realtimeInput": {"audio": {"data": audio}}}
    last = {"clientContent": {"turnComplete": True}} if is_live else json.loads(CREATE)
    steps = [(True, event) for event in [*(live_events if is_live else realtime_events) * 12, last]]
    (record,), after = await run_script(LIVE if is_live else REALTIME, steps, note, max_bytes=2**20, keep_media=True)
    assert 2**18 < max(held) <= 2**20 and after["in_flight_bytes"] == 0 and record.truncated


async def test_a_socket_that_outlives_its_hook_gives_its_memory_back(provider):
    recorder, app = recorded()
    async with realtime(provider.url) as socket:
        with recorder.capture():
            await say(socket, "slowly", "response.output_audio.delta")
            await socket.conversation.item.create(item=user_item("for later"))
        gc.collect()
        assert [one.state for one in await finished(recorder, 1)] == ["disconnected"]

        async def is_free():
            return (await memory(app))["in_flight_bytes"] == 0

        await eventually(is_free)


async def test_lives_transcript_goes_with_the_turn_that_it_was_spoken_for_and_no_usage_is_lost():
    def server(**content):
        return False, {"serverContent": content}

    def heard(text):
        return server(inputTranscription={"text": text})

    speech, reply = (True, {"realtimeInput": {"audio": {"data": "AAAA"}}}), server(outputTranscription={"text": "Yes"})
    usage = False, {"usageMetadata": {"promptTokenCount": 5, "responseTokenCount": 1}}
    steps = [(True, {"setup": {"model": "models/m", "inputAudioTranscription": {}}})]
    steps += [speech, heard("One"), reply, heard(" two"), usage, server(turnComplete=True)]
    steps += [speech, heard("Three"), reply, speech, heard("Stop"), server(interrupted=True), server(turnComplete=True)]
    steps += [usage, speech, reply, server(turnComplete=True), speech, reply, server(turnComplete=True)]
    records, _ = await run_script(LIVE, steps)
    texts = [re.findall(r'"text":"(.*?)"', one.request) for one in records]
    assert texts == [["One two"], ["Three"], ["Stop"], [], []]
    assert [one.tokens and one.tokens["input"] for one in records] == [5, None, None, 5, None]
    assert records[-1].ttft_ms is None  # nothing has told when that speech ended


_REALTIME_KINDS = (
    *("session.update", "session.created", "session.updated", "error", "conversation.item.create"),
    *(f"input_audio_buffer.{step}" for step in ("append", "commit", "committed", "clear", "speech_started")),
    *(f"conversation.item.input_audio_transcription.{step}" for step in ("delta", "completed", "failed")),
    *(f"response.{step}" for step in ("create", "created", "done", "output_item.added", "output_audio.delta")),
    *("conversation.item.added", "response.audio_transcript.delta", "response.content_part.added"),
)
_REALTIME_KEYS = (
    "session audio input output format transcription model item content role response id response_id item_id delta "
    "error event_id metadata usage status status_details part transcript conversation audio_start_ms output_index"
)
_LIVE_KEYS = (
    "setup model tools realtimeInput audio video data mimeType text clientContent turns turnComplete toolResponse id "
    "functionResponses serverContent modelTurn parts inlineData toolCall functionCalls usageMetadata interrupted "
    "inputTranscription outputTranscription toolCallCancellation ids contents mediaChunks inputAudioTranscription"
)


@pytest.mark.parametrize("target", [REALTIME, f"{REALTIME}&call_id=1", LIVE])
async def test_no_message_breaks_a_session(target):
    chance, keys = random.Random(1), (_LIVE_KEYS if target == LIVE else _REALTIME_KEYS).split()

    def value(depth):
        if depth and chance.random() < 0.75:
            inner = {key: value(depth - 1) for key in chance.sample(keys, 4 + depth)}
            return [inner] if chance.random() < 0.2 else inner
        return chance.choice([None, 1, -1.5, "a", "audio/", "AAAA=", "\ud800", KEY, [], [None], True])

    events = [value(3) for _ in range(700)]
    events = [one | {"type": chance.choice(_REALTIME_KINDS)} if isinstance(one, dict) else one for one in events]
    steps = [(side, event) for event in events for side in (True, False)]
    records, after = await run_script(target, steps, keep_media=True, max_records=10_000)
    assert len(records) > 10 and "in_flight" not in {one.state for one in records}
    assert not any(after["dropped"].values()) and after["in_flight_bytes"] == 0
