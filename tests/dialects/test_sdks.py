"""Interactions, Cohere, Writer and OpenAI's media, through their official SDKs."""

import asyncio
import json

import aiohttp
import httpx
import openai
import pytest
import requests
from starlette.responses import JSONResponse
from starlette.routing import Route

from asgi_recorder import PlaybackMiss, Recorder, RecorderMiddleware, playback
from asgi_recorder.client import Client
from tests.dialects.provider import (
    ASKED,
    CALL,
    COHERE_CALL,
    KEY,
    MESSAGES,
    MP3,
    OUTPUT,
    PROGRAMS,
    RESULTS,
    SAID,
    THOUGHT,
    Sdks,
    events,
    interaction,
    interaction_events,
    provider,
    run_all,
)
from tests.support.apis import said
from tests.support.asgi import FEED
from tests.support.servers import free_port, serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # for variations


NOT_PRICED = {
    "rerank": "a rate for its searches",
    "variations": "a rate for its images",
    "transcription as text": "its usage, which was not reported",
}


def served(recorder, *routes):
    return serve(RecorderMiddleware(provider(*routes), recorder=recorder), lifespan="off")


def check(records):
    assert len(records) == len(PROGRAMS)
    for (name, program), record in zip(PROGRAMS.items(), records, strict=True):
        assert (record.api, record.model, record.state) == (program.api, program.model, "completed"), name
        assert (record.streamed, record.truncated) == ("streamed" in name, False), name
        assert record.cost_missing == NOT_PRICED.get(name), name
        assert (record.tokens and (record.tokens["input"], record.tokens["output"])) == program.tokens, name
        assert record.cost == pytest.approx(program.cost), name
        assert (record.usage or {}).items() >= (program.measures or {}).items(), name
        assert "\ufffd" not in record.request + record.response and KEY not in json.dumps(record.to_dict()), name
        if program.result in (SAID, SAID + "\n"):
            assert said(record) == program.result, name


def test_a_service_that_serves_them_records_them_by_default():
    recorder = Recorder(cost=True, allow_local=True)
    with served(recorder) as url, Client(url + FEED) as client:
        assert run_all(url) == RESULTS
        check(records := client.records())
        total = client.stats()["total"]
        assert total["unpriced"] == sum(program.cost is None for program in PROGRAMS.values())
        assert total["cost"] == pytest.approx(sum(program.cost or 0 for program in PROGRAMS.values()))
        assert [one.id for one in client.records(api="speech")] == [one.id for one in records if one.api == "speech"]


def test_a_program_that_calls_them_has_them_recorded():
    with serve(provider(), lifespan="off") as url, Recorder(cost=True).capture() as calls:
        assert run_all(url) == RESULTS
    check(calls)


def test_a_call_that_is_both_sent_and_served_costs_once():
    recorder = Recorder(cost=True)
    with served(recorder) as url, recorder.capture():
        run_all(url)
    records = asyncio.run(recorder.records())
    assert len(records) == 2 * len(PROGRAMS)
    assert sum(one.cost or 0 for one in records) == pytest.approx(sum(one.cost or 0 for one in PROGRAMS.values()))


def test_the_users_prices_may_be_for_any_unit():
    prices = {
        "dall-e-2": {"per_image": 0.02},
        "tts-1": {"per_million_characters": 10},
        "whisper-1": {"per_minute": 0.01},
        "rerank*": {"per_search": 0.002},
        "omni*": {"per_moderation": 0.5},
        "gpt-image-1": {"input": 1, "image_input": 2, "output": 10},
        "gpt-4o-*": {"input": 1, "output": 10},
    }
    with serve(provider(), lifespan="off") as url, Recorder(prices=prices).capture() as calls:
        run_all(url)
    expected = {
        "variations": 0.04,
        "speech": len(SAID) * 10 / 1e6,
        "transcription by the second": 0.015,
        "transcription as text": None,
        "rerank": 0.002,
        "moderation": 0.5,
        "edit": (10 + 80 + 41600) / 1e6,
        "transcription": 150 / 1e6,
        "speech, streamed": 1006 / 1e6,
    }
    by_name = dict(zip(PROGRAMS, calls, strict=True))
    assert {name: by_name[name].cost for name in expected} == pytest.approx(expected)
    assert [name for name, record in by_name.items() if record.cost_missing] == ["transcription as text"]


def test_playback_answers_them_all_with_no_server(tmp_path):
    with serve(provider(), lifespan="off") as url, playback(file := tmp_path / "calls.json", mode="record"):
        run_all(url)
    written = file.read_text()
    assert "\\u0000" not in written and "\ufffd" not in written and KEY not in written
    with Recorder(cost=True).playback(file) as calls:
        assert run_all(f"http://127.0.0.1:{free_port()}") == RESULTS
    check(calls)
    with playback(file, mode="update"):
        run_all(url)
    assert file.read_text() == written


def test_playback_tells_uploads_apart_by_their_content_and_not_by_their_names(tmp_path):
    def transcribe(name, content):
        with openai.OpenAI(api_key=KEY, base_url=f"{url}/v1") as client:
            return client.audio.transcriptions.create(model="whisper-1", file=(name, content)).text

    with serve(provider(), lifespan="off") as url, playback(file := tmp_path / "calls.json", mode="record"):
        transcribe("one.mp3", MP3)
    with playback(file):
        assert transcribe("other.mp3", MP3) == SAID
    with pytest.raises(PlaybackMiss, match="/file/crc32"), playback(file):
        transcribe("one.mp3", MP3[:-1] + b"!")


def _with_requests(url, file):
    return requests.post(url, data={"model": "whisper-1"}, files={"file": file}).json()


def _with_httpx(url, file):
    return httpx.post(url, data={"model": "whisper-1"}, files={"file": file}).json()


def _with_aiohttp(url, file):
    async def post():
        async with aiohttp.ClientSession() as http, http.post(url, data={"file": file, "model": "whisper-1"}) as reply:
            return await reply.json()

    return asyncio.run(post())


@pytest.mark.parametrize("upload", [_with_requests, _with_httpx, _with_aiohttp])
def test_a_file_over_the_body_limit_is_recorded_and_played_with_each_library(upload, tmp_path):
    (audio := tmp_path / "call.mp3").write_bytes(MP3 * 700)
    with serve(provider(), lifespan="off") as url:
        for mode, server in (("record", url), ("play", f"http://127.0.0.1:{free_port()}")):
            with playback(tmp_path / "calls.json", mode=mode) as calls, audio.open("rb") as file:
                assert upload(f"{server}/v1/audio/transcriptions", file)["text"] == SAID
            assert [(one.model, one.truncated, one.usage["seconds"]) for one in calls] == [("whisper-1", False, 90)]
            assert json.loads(calls[0].request)["file"]["bytes"] == len(MP3) * 700
    assert (tmp_path / "calls.json").stat().st_size < 1000


def test_a_polled_and_resumed_interaction_is_counted_once(tmp_path):
    whole, polls = interaction(THOUGHT, OUTPUT), []
    waiting = {key: whole[key] for key in ("id", "object", "model")} | {"status": "in_progress"}

    async def create(request):
        await request.body()
        return JSONResponse(waiting)

    async def fetch(request):
        if "last_event_id" in request.query_params:
            return events(interaction_events(whole)[7:], "event_type", True)
        polls.append(request)
        partial = waiting | {"usage": {"total_input_tokens": 100, "total_output_tokens": 2}}
        return JSONResponse(partial if len(polls) < 3 else whole)

    def program():
        with Sdks(url) as sdks:
            id = sdks.interactions.create(model="gemini-2.5-flash", input=ASKED, background=True).id
            while sdks.interactions.get(id).status != "completed":
                pass
            resumed = [one.event_type for one in sdks.interactions.get(id, stream=True, last_event_id="e6")]
            return resumed[-1], sdks.interactions.cancel(id).output_text

    routes = [Route("/v1beta/interactions", create, methods=["POST"]), Route("/v1beta/interactions/{id}", fetch)]
    routes.append(Route("/v1beta/interactions/{id}/cancel", fetch, methods=["POST"]))
    recorder, file = Recorder(cost=True), tmp_path / "calls.json"
    with serve(provider(*routes), lifespan="off") as url, recorder.playback(file, mode="record") as calls:
        assert program() == ("interaction.completed", SAID)
    assert [(one.api, one.model, one.state) for one in calls] == [("interactions", "gemini-2.5-flash", "completed")] * 6
    assert [one.tokens and one.tokens["output"] for one in calls] == [None, 0, 0, 30, 0, 0]
    assert (said(calls[4]), calls[4].query["last_event_id"]) == (SAID.removeprefix("It"), "e6")
    assert sum(one.cost or 0 for one in calls) == pytest.approx(PROGRAMS["interaction"].cost)
    with playback(file):
        assert program() == ("interaction.completed", SAID)


def test_each_continuation_of_an_interaction_is_billed_and_linked():
    async def create(request):
        if (await request.json()).get("continuation_token"):
            return JSONResponse(interaction(OUTPUT, id="v1_two"))
        return JSONResponse(interaction(OUTPUT, status="requires_continuation", continuation_token="go-on-from-here"))

    recorder = Recorder(cost=True, allow_local=True)
    with served(recorder, Route("/v1beta/interactions", create, methods=["POST"])) as url, Sdks(url) as sdks:
        sdks.interactions.create(model="gemini-2.5-flash", input=ASKED)
        with Client(url + FEED) as client:
            ((conversation,), records) = client.conversations(), client.records()
    assert (conversation["count"], conversation["cost"]) == (2, pytest.approx(2 * PROGRAMS["interaction"].cost))
    assert json.loads(records[1].request)["continuation_token"] == "go-on-from-here"


def _with_a_stored_interaction(sdks, tool):
    first = sdks.interactions.create(model="gemini-2.5-flash", input=ASKED, tools=[{"type": "function"} | tool])
    result = {"type": "function_result", "call_id": "call_1", "name": "weather", "result": "No.", "is_error": True}
    sdks.interactions.create(model="gemini-2.5-flash", input=[result], previous_interaction_id=first.id)


def _with_its_steps_sent_again(sdks, tool):
    asked = [{"type": "user_input", "content": [{"type": "text", "text": ASKED}]}]
    sdks.interactions.create(model="gemini-2.5-flash", input=ASKED, tools=[{"type": "function"} | tool], store=False)
    result = {"type": "function_result", "call_id": "call_1", "result": "No.", "is_error": True}
    sdks.interactions.create(model="gemini-2.5-flash", input=[*asked, THOUGHT, CALL, result], store=False)


def _with_cohere(sdks, tool):
    list(sdks.cohere.chat_stream(model="command-a", messages=MESSAGES, tools=[{"type": "function", "function": tool}]))
    called = {"role": "assistant", "tool_plan": "I will look.", "tool_calls": [COHERE_CALL]}
    failure = [{"type": "document", "document": {"data": {"error": "No such city."}}}]
    result = {"role": "tool", "tool_call_id": COHERE_CALL["id"], "content": failure}
    sdks.cohere.chat(model="command-a", messages=[*MESSAGES, called, result])


@pytest.mark.parametrize("converse", [_with_a_stored_interaction, _with_its_steps_sent_again, _with_cohere])
def test_a_tools_failure_is_a_step_of_one_conversation_and_a_part_of_its_context(converse):
    with served(Recorder(allow_local=True)) as url, Sdks(url) as sdks, Client(url + FEED) as client:
        converse(sdks, {"name": "weather", "description": "Tells it.", "parameters": {"type": "object"}})
        (conversation,), (first, last) = client.conversations(), client.records()
        assert (conversation["count"], conversation["tool_errors"], conversation["title"]) == (2, 1, ASKED)
        steps = client.run(last.id)["steps"]
        assert [(step["name"], step["failed"]) for step in steps if step["kind"] == "tool"] == [("weather", True)]
        assert {part["kind"] for part in client.context(first.id)["parts"]} == {"user", "tool_definitions"}
        parts = client.context(last.id)["parts"]
        assert {("user", None), ("tool_results", "weather")} <= {(part["kind"], part["name"]) for part in parts}
        assert sum(part["tokens"] for part in parts) == last.tokens["input"]
