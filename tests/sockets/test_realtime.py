"""OpenAI's Realtime API, through its SDK and the hooks."""

import base64
import json

import openai
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from asgi_recorder import annotated
from tests.sockets.models import HEARD, KEY, SPEECH, VOICE, encoded
from tests.sockets.talks import realtime, realtime_talk, say, speak, until, user_item
from tests.support.apis import said
from tests.support.asgi import get, recorded, subscribe
from tests.support.servers import eventually

# In dollars for a million tokens: text 4, audio 32 and cached 0.4 in; text 16 and audio 64 out.
COST = (300 * 4 + 400 * 32 + 300 * 0.4 + 100 * 16 + 400 * 64) / 1e6


async def test_each_response_is_a_priced_record_of_one_conversation(provider):
    recorder, app = recorded(cost=True)
    with recorder.capture() as calls, annotated(user="ada"):
        await realtime_talk(provider.url)
    first, calling, answering, spoken = responses = [one for one in calls if one.api == "responses"]
    assert {(one.model, one.url, one.method, one.transport, one.state) for one in responses} == {
        ("gpt-realtime", "/v1/realtime", "POST", "websocket", "completed")
    }
    assert [one.cost for one in responses] == [pytest.approx(COST)] * 4
    assert (first.tokens["input"], first.tokens["output"], first.tokens["cached"]) == (1000, 500, 300)
    assert said(first) == "Hello there." and 0 < first.ttft_ms <= first.duration_ms
    assert json.loads(first.request)["instructions"] == "Be brief."
    assert json.loads(answering.request)["previous_response_id"] == json.loads(calling.response)["id"]
    assert json.loads(spoken.request)["input"][0]["content"][0]["transcript"] == HEARD
    assert all(one.annotations == {"user": "ada"} for one in calls)

    (conversation,) = (await get(app, "/conversations")).json()
    assert (conversation["count"], conversation["title"]) == (4, "Hi")
    run = (await get(app, f"/runs/{first.id}")).json()
    assert [step["name"] for step in run["steps"] if step["kind"] == "tool"] == ["weather"]
    # The transcription costs 6 for audio in and 10 for text out.
    assert (run["count"], run["unpriced"], run["state"]) == (5, 0, "completed")
    assert run["cost"] == pytest.approx(4 * COST + (26 * 6 + 9 * 10) / 1e6)


@pytest.mark.parametrize("keep_media", [False, True])
async def test_a_turn_that_the_server_detects_with_its_audio_and_a_transcription_by_time(provider, keep_media):
    recorder, app = recorded(cost=True, keep_media=keep_media)
    with recorder.capture() as calls:
        async with realtime(provider.url) as socket:
            heard = {"input": {"transcription": {"model": "whisper-1"}}}
            await socket.session.update(session={"type": "realtime", "audio": heard})
            await speak(socket, silence=b"\0" * 4800)
            await until(socket)
    transcription, response = calls
    assert (transcription.api, transcription.model, said(transcription)) == ("transcription", "whisper-1", HEARD)
    assert transcription.cost == pytest.approx(0.003) and transcription.run_id == response.run_id
    assert HEARD in response.request and response.ttft_ms > 0
    for audio in (SPEECH, VOICE[1]):
        assert encoded(audio)[120:160] not in "".join(one.request + one.response for one in calls)
    replies = [await get(app, f"/{response.id}/media/{number}") for number in range(2)]
    assert [reply.status for reply in replies] == [200 if keep_media else 404] * 2
    assert not keep_media or [reply.body for reply in replies] == [SPEECH, b"".join(VOICE)]


async def test_the_transcript_is_live_text(provider):
    recorder, app = recorded()
    with recorder.capture():
        async with subscribe(app, "?live=true") as feed, realtime(provider.url) as socket:
            await say(socket, "slowly", "response.output_audio.delta")
            (record,) = await recorder.records()
            assert (record.state, record.model, said(record)) == ("in_flight", "gpt-realtime", "Hello")
            await eventually(lambda: b"Hello" in feed.raw)


async def test_responses_that_are_cancelled_refused_failed_or_left(provider):
    recorder, _ = recorded(cost=True)
    with recorder.capture() as calls:
        async with realtime(provider.url) as socket:
            await socket.response.cancel()  # its error comes while the next response is awaited
            await say(socket, "slowly", "response.output_audio.delta")
            await say(socket, "too soon", "error")
            await socket.response.cancel()
            await until(socket)
            await say(socket, "fail")
            await say(socket, "slowly again", "response.output_audio.delta")
    cancelled, refused, failed, left = calls
    assert [one.state for one in calls] == ["completed", "failed", "failed", "disconnected"]
    assert (cancelled.finish_reason, said(cancelled), cancelled.cost) == ("cancelled", "Hello", pytest.approx(COST))
    assert "already_has_active_response" in refused.error and "It broke." in failed.error
    assert "too soon" in failed.request and json.loads(cancelled.response)["id"] in failed.request
    assert said(left) == "Hello" and left.cost_missing


async def test_a_server_that_closes_fails_the_call_with_its_reason(provider):
    with recorded()[0].capture() as calls:
        with pytest.raises(ConnectionClosed):
            async with realtime(provider.url) as socket:
                await say(socket, "hang up")
        with pytest.raises(ConnectionClosed):
            async with realtime(provider.url, model="unknown") as socket:
                await until(socket)
    cut, refused = calls
    assert (cut.state, said(cut)) == ("failed", "Hello") and "1011: Overloaded." in cut.error
    assert (refused.state, refused.model) == ("failed", "unknown") and "model_not_found" in refused.error
    assert KEY not in refused.error


async def test_a_response_outside_the_conversation_takes_nothing_from_it(provider):
    with recorded()[0].capture() as calls:
        async with realtime(provider.url) as socket:
            await say(socket, "Hi")
            await say(socket, "Later", response={"conversation": "none", "input": [user_item("Classify")]})
            await socket.response.create()
            await until(socket)
    first, apart, last = (json.loads(one.request) for one in calls)
    assert apart == {"model": "gpt-realtime", "input": [user_item("Classify")]} and first["input"] == [user_item("Hi")]
    assert (last["input"], last["previous_response_id"]) == ([user_item("Later")], json.loads(calls[0].response)["id"])


async def test_azure_names_a_deployment_and_is_priced_by_the_model(provider):
    client = openai.AsyncAzureOpenAI(azure_endpoint=provider.url, api_key=KEY, api_version="2025-04-01-preview")
    with recorded(cost=True)[0].capture() as calls:
        async with client.realtime.connect(model="our-voice") as socket:
            await say(socket, "Hi")
    assert [(one.api, one.url, one.model, one.cost) for one in calls] == [
        ("responses", "/openai/realtime", "our-voice", pytest.approx(COST))
    ]


async def test_no_credential_is_stored_or_written_for_playback(provider, tmp_path):
    secrets = [base64.b32encode(bytes([number]) * 10).decode().lower() + "9x7" for number in range(1, 7)]
    offered, key, token, header, bearer, inner = secrets
    tool = {"type": "mcp", "server_label": "a", "authorization": bearer, "headers": {"x-own": inner}}
    session = {"tools": [tool], "client_secret": {"value": (short_lived := "ek_" + "68af296e" * 4)}}
    provider.quoted = "".join(f" {secret}" for secret in secrets)
    url = f"wss{provider.url[5:]}/v1/realtime?model=gpt-realtime&key={key}&access_token={token}"
    options = {"subprotocols": ["realtime", f"openai-insecure-api-key.{offered}"], "proxy": None}
    with recorded()[0].playback(tmp_path / "calls.json", "record") as calls:
        async with connect(url, additional_headers={"api-key": header}, **options) as socket:
            await socket.send(json.dumps({"type": "session.update", "session": session}))
            await socket.send(json.dumps({"type": "conversation.item.create", "item": user_item("fail")}))
            await socket.send(json.dumps({"type": "response.create", "response": {"metadata": {"a": short_lived}}}))
            while "response.done" not in await socket.recv():
                pass
    stored = json.dumps([one.to_dict() for one in calls]) + (tmp_path / "calls.json").read_text()
    assert "It broke." in calls[0].error and not [one for one in (*secrets, short_lived) if one in stored]
