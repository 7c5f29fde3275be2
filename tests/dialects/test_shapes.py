"""On a path that any app may have, only bodies with an API's shape are recorded."""

import asyncio
import contextvars

import httpx2
import pytest

from asgi_recorder import DEFAULT_INCLUDE, Recorder, RecorderMiddleware, playback
from asgi_recorder.transport import AsyncRecordingTransport
from tests.dialects.provider import MESSAGES, OUTPUT, SAID, WORDS, cohere_events, interaction, interaction_events
from tests.dialects.streams import sse
from tests.support.apis import compact
from tests.support.asgi import CHAT, call, chat_reply, get, host, listed, question, read_request, recorded, subscribe
from tests.support.servers import serve

LIKE_A_MODELS = {"model": "m", "messages": MESSAGES}
OWN_ROUTES = [
    ("POST", "/v1/chat", {"message": "hi", "model": "fast"}, {"text": "Hello"}),
    ("POST", "/api/v1/chat", LIKE_A_MODELS, {"message": {"role": "assistant", "content": "Hello"}}),
    ("POST", "/v1/chat", {"messages": MESSAGES}, {"choices": ["Yes", "No"]}),
    ("POST", "/v2/chat", LIKE_A_MODELS, {"answer": "Hello"}),
    ("POST", "/v1/embed", {"url": "https://example.com"}, {"html": "<iframe>"}),
    ("POST", "/crm/interactions", {"agent": "Ann", "note": "Called"}, {"id": "1", "status": "completed"}),
    ("GET", "/v1/interactions/7", b"", {"id": "7", "object": "interaction", "status": "open"}),
    ("POST", "/v1/interactions/7/cancel", b"", {"id": "7", "status": "cancelled", "steps": [{"type": "email"}]}),
    ("POST", "/images/edits", {"image": 7, "crop": [1, 2]}, {"data": [{"id": 7, "url": "/7.png"}]}),
    ("POST", "/images/generations", {"family": 3}, {"data": []}),
    ("POST", "/audio/speech", {"speaker": "Ann"}, b"ID3\0\0\0"),
    ("POST", "/audio/transcriptions", {"call": 7}, {"text": "Hello"}),
    ("POST", "/forum/moderations", {"post": 7}, {"results": [{"flagged": True}]}),
]


def as_bytes(body):
    return compact(body) if isinstance(body, dict) else body


@pytest.mark.parametrize(("method", "path", "request_body", "reply"), OWN_ROUTES)
async def test_a_hosts_own_route_is_not_recorded_in_either_direction(method, path, request_body, reply):
    recorder, app = recorded(host(as_bytes(reply)))
    transport = AsyncRecordingTransport(recorder, httpx2.ASGITransport(app))
    async with httpx2.AsyncClient(transport=transport, base_url="http://shop") as http:
        assert (await http.request(method, path, content=as_bytes(request_body))).content == as_bytes(reply)
    assert await recorder.records() == []


async def test_a_hosts_own_stream_is_not_recorded_when_it_breaks_off():
    recorder, app = recorded(host(b'data: {"word":"Hello"}\n\n', ValueError("It broke.")))
    with pytest.raises(ValueError, match="It broke"):
        await call(app, target="/v1/chat", body=compact(LIKE_A_MODELS))
    assert await recorder.records() == []


async def test_a_glob_of_the_users_records_it_all_the_same():
    recorder, app = recorded(host(b'{"answer":1}'), include=[*DEFAULT_INCLUDE, "*/v1/chat"])
    await call(app, target="/v1/chat", body=b'{"ask":1}')
    assert [(one.api, one.request) for one in await recorder.records()] == [("other", '{"ask":1}')]


async def test_a_narrower_include_leaves_these_paths_out():
    recorder, app = recorded(include=["*/chat/completions"])
    await call(app, target="/v1/chat")
    assert await recorder.records() == []


@pytest.mark.parametrize(("request_body", "apis"), [(LIKE_A_MODELS, ["cohere"]), ({"message": "hi"}, [])])
async def test_of_a_call_that_failed_the_request_tells(request_body, apis):
    recorder, app = recorded(host(b'{"message":"No."}', status=401))
    await call(app, target="/v2/chat", body=compact(request_body))
    assert [one.api for one in await recorder.records()] == apis


@pytest.mark.parametrize(
    ("path", "request_body", "events"),
    [
        ("/v2/chat", LIKE_A_MODELS, cohere_events()),
        ("/v1/interactions", {"model": "m", "input": "hi"}, interaction_events(interaction(OUTPUT))),
        (
            "/v1/audio/transcriptions",
            {"model": "m", "file": "a"},
            [{"type": "transcript.text.delta", "delta": word} for word in WORDS],
        ),
    ],
)
async def test_watchers_get_a_models_text_and_nothing_of_the_hosts_own_route(path, request_body, events):
    go_on, frames = asyncio.Event(), [sse(event) for event in events]
    recorder, app = recorded(host(frames[0], go_on.wait, *frames[1:]))
    own = RecorderMiddleware(host(b"data: private\n\n", go_on.wait, b""), recorder=recorder)
    async with subscribe(app, "?live=true") as feed:
        hosts = asyncio.create_task(call(own, target=path, body=b'{"private":1}'))
        models = asyncio.create_task(call(app, target=path, body=compact(request_body)))
        seen = [await feed.next()]
        assert [one["state"] for one in await listed(app)] == ["in_flight"]
        go_on.set()
        await asyncio.gather(hosts, models)
        seen += await feed.until("new_request")
    assert "".join(one.data["text"] for one in seen if one.name == "delta") == SAID
    assert b"private" not in feed.raw


@pytest.mark.parametrize("in_database", [False, True])
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("is_gateway", [False, True])
async def test_such_a_route_is_the_cause_of_its_calls(is_gateway, is_late, in_database, tmp_path):
    recorder = Recorder(allow_local=True, database=str(tmp_path / "calls.db") if in_database else None)
    transport = AsyncRecordingTransport(
        recorder, httpx2.MockTransport(lambda _: httpx2.Response(200, content=chat_reply()))
    )

    async def ask():
        async with httpx2.AsyncClient(transport=transport) as http:
            await http.post(f"http://model{CHAT}", content=question())
        (run,) = (await asyncio.create_task(get(app, "/runs"), context=contextvars.Context())).json()
        assert not run["partial"]

    async def route(scope, receive, send):
        await read_request(receive)
        if not is_late:
            await ask()
        await send({"type": "http.response.start", "status": 201})
        await send({"type": "http.response.body", "body": chat_reply() if is_gateway else b'{"answer":1}'})
        if is_late:
            await ask()

    await call(app := RecorderMiddleware(route, recorder=recorder), target="/v1/chat")
    records = await recorder.records()
    assert sorted(one.direction for one in records) == ["inbound"] * is_gateway + ["outbound"]
    run = (await get(app, f"/runs/{next(one.id for one in records if one.cause)}")).json()
    assert [(one["url"], one["status_code"], one["state"]) for one in run["requests"]] == [
        ("/v1/chat", 201, "completed")
    ]
    assert not run["partial"]


def test_playback_lets_a_call_to_such_a_route_pass(tmp_path):
    with serve(host(b'{"id":"7"}'), lifespan="off") as url, playback(tmp_path / "none.json") as calls:
        assert httpx2.get(f"{url}/v1/interactions/7", trust_env=False).json() == {"id": "7"}
        assert httpx2.post(f"{url}/v1/chat", json={"message": "hi", "model": "a"}, trust_env=False).is_success
    assert calls == []
