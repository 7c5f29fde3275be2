"""Gemini Live, through its SDK and the hooks."""

import json

import pytest
from google.genai.errors import APIError

from tests.sockets.models import HEARD, KEY, SPEECH, VOICE, encoded
from tests.sockets.talks import LIVE_MODEL, ask, live, live_talk, speak_live, turn
from tests.support.apis import said
from tests.support.asgi import get, recorded

# In dollars for a million tokens: text 0.5 and audio 3 in; audio 12 out.
COST = (400 * 0.5 + 200 * 3 + 60 * 12) / 1e6


@pytest.mark.parametrize("vertexai", [False, True])
async def test_each_turn_is_a_priced_record_of_one_conversation(provider, vertexai):
    recorder, app = recorded(cost=True)
    with recorder.capture() as calls:
        await live_talk(provider.url, vertexai=vertexai, session_resumption={"handle": "a-handle-that-resumes"})
    first, calling, answering, spoken = calls
    assert {(one.api, one.model, one.transport, one.state, one.finish_reason) for one in calls} == {
        ("gemini", LIVE_MODEL, "websocket", "completed", "STOP")
    }
    assert said(first) == "Hello there." and 0 < first.ttft_ms <= first.duration_ms
    assert "Be brief." in first.request and "a-handle" not in first.request
    assert "Oslo" in calling.response and "Rain" in answering.request and HEARD in spoken.request
    # The server reports one usage for a tool call and its answer.
    assert [one.tokens["output"] for one in calls] == [60, 0, 60, 60]

    (conversation,) = (await get(app, "/conversations")).json()
    run = (await get(app, f"/runs/{first.id}")).json()
    assert (conversation["count"], run["count"], run["unpriced"], run["cost"]) == (4, 4, 0, pytest.approx(3 * COST))
    assert [step["name"] for step in run["steps"] if step["kind"] == "tool"] == ["weather"]


@pytest.mark.parametrize("keep_media", [False, True])
async def test_a_turn_that_the_server_detects_with_its_audio_and_video(provider, keep_media):
    recorder, app = recorded(keep_media=keep_media)
    with recorder.capture() as calls:
        async with live(provider.url, input_audio_transcription={}) as session:
            for number in range(6):
                await session.send_realtime_input(video={"data": bytes([number]) * 300, "mime_type": "image/jpeg"})
            await speak_live(session)
            await turn(session)
    (record,) = calls
    (left_out, *frames, _), (heard,) = (one["parts"] for one in json.loads(record.request)["contents"])
    assert (left_out, len(frames), heard["text"]) == ("...[truncated 2 items]", 4, HEARD) and record.ttft_ms > 0
    assert not [audio for audio in (SPEECH, VOICE[1]) if encoded(audio)[120:160] in record.request + record.response]
    replies = [await get(app, f"/{record.id}/media/{number}") for number in (4, 5)]
    assert [reply.status for reply in replies] == [200 if keep_media else 404] * 2
    assert not keep_media or [reply.body for reply in replies] == [SPEECH, b"".join(VOICE)]


async def test_turns_that_are_interrupted_left_or_cut_off(provider):
    with recorded(cost=True)[0].capture() as calls:
        async with live(provider.url) as session:
            for text, messages in (("slowly", 2), ("Stop", 8), ("slowly again", 2)):
                await ask(session, text)
                for _ in range(messages):
                    await anext(stream := session.receive())
                    await stream.aclose()
        with pytest.raises(APIError):
            async with live(provider.url) as session:
                await ask(session, "hang up")
                await turn(session)
        with pytest.raises(APIError):
            async with live(provider.url, model="unknown"):
                pass
    interrupted, whole, left, cut, refused = calls
    assert [one.state for one in calls] == ["completed", "completed", "disconnected", "failed", "failed"]
    assert (interrupted.finish_reason, interrupted.cost) == ("INTERRUPTED", pytest.approx(COST))
    assert [said(one) for one in calls[:4]] == ["Hello", "Hello there.", "Hello", "Hello"] and "Stop" in whole.request
    assert left.cost_missing and "Overloaded." in cut.error
    assert "No such model" in refused.error and KEY not in refused.error
