"""Recorded calls to Interactions, Cohere, Writer, images and moderation, and the rarer events of those APIs."""

import json
import random

import pytest

from asgi_recorder import DEFAULT_INCLUDE
from asgi_recorder._apis.turns import Media, Reasoning, Text, ToolCall, ToolResult
from asgi_recorder._record.turns import turns_of
from tests.dialects.provider import (
    CALL,
    COHERE_USAGE,
    INTERACTION_USAGE,
    MESSAGES,
    MP3,
    OUTPUT,
    PNG,
    SAID,
    THOUGHT,
    b64,
    cohere_events,
    cohere_reply,
    interaction,
    interaction_events,
)
from tests.dialects.streams import sse
from tests.dialects.test_unfold import Exchange
from tests.records.test_bills import GOOGLE, called
from tests.support.apis import compact, record_of, replied, said
from tests.support.parts import shared

SSE, BY_DEFAULT = "text/event-stream", {"include": DEFAULT_INCLUDE}
INTERACT = "/v1beta/interactions", {"model": "gemini-2.5-flash", "input": "hi"}
CHAT = "/v2/chat", {"model": "command-a", "messages": MESSAGES}
SAMPLES = {
    # The API, the input and output, the calls, and how the text ends.
    "cohere-chat-400": ("cohere", None, 0, ""),
    "cohere-chat-401": ("cohere", None, 0, ""),
    "cohere-chat-call": ("cohere", (1441, 54), 1, ""),
    "cohere-chat-stream-call": ("cohere", (1508, 67), 1, ""),
    "cohere-chat-stream": ("cohere", (508, 86), 0, "happy and productive."),
    "cohere-chat": ("cohere", (91, 11), 0, "a city known as"),
    "cohere-embed-404": ("embeddings", None, 0, ""),
    "cohere-embed": ("embeddings", (7, None), 0, ""),
    "gemini-interactions-stream": ("interactions", (9, 233), 0, "light attracts bugs!"),
    "gemini-interactions": ("interactions", None, 0, ""),
    "images-400": ("images", None, 0, ""),
    "images": ("images", None, 0, ""),
    "moderations": ("moderation", None, 0, "not flagged"),
    "writer-chat-call": ("chat", (212, 153), 7, ""),
    "writer-chat-stream-call": ("chat", (194, 22), 1, ""),
    "writer-chat": ("chat", (40, 300), 0, "just a techie joke)"),
}


def sample(name):
    return json.loads((shared("more-calls") / f"{name}.json").read_text("utf-8"))


def exchange_of(found):
    return Exchange(found["path"], json.loads(found["request"]), found["content_type"], found["response"].encode())


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_recorded_call_is_read_by_default(name):
    (api, tokens, calls, ending), exchange = SAMPLES[name], exchange_of(found := sample(name))
    record = await exchange.record(status=found["status"], options=BY_DEFAULT)
    assert (record.api, record.model) == (api, exchange.request.get("model") or exchange.request["agent"])
    assert record.state == ("completed" if found["status"] == 200 else "failed")
    assert (record.tokens and (record.tokens["input"], record.tokens["output"])) == tokens
    assert said(record).endswith(ending) and "unrecognized" not in (record.response or "")
    assert len([json.loads(call.arguments) for call in replied(record, ToolCall)]) == calls
    assert "other" not in [turn.role for turn in turns_of(record)]
    if record.streamed:
        again = await exchange.unfolded(record).record()
        assert (json.loads(again.response), again.state) == (json.loads(record.response), "completed")


@pytest.mark.parametrize(
    ("name", "cost"),
    [
        ("cohere-chat-stream-call", (98 * 2.5 + 35 * 10) / 1e6),
        ("cohere-embed", 7 * 0.12 / 1e6),
        ("gemini-interactions-stream", (9 * 0.3 + 233 * 2.5) / 1e6),
        ("gemini-interactions", None),
        ("images", 0.02),
        ("moderations", 0),
        ("writer-chat", None),
    ],
)
async def test_the_cost_of_a_recorded_call(name, cost):
    found = sample(name)
    url, headers = f"https://{found['host']}{found['path']}", {"content-type": found["content_type"]}
    record = await called(url, found["response"].encode(), headers, found["request"].encode())
    assert (record.cost, record.cost_missing) == (pytest.approx(cost), None)


async def test_coheres_citations_thoughts_and_documents_are_among_the_turns():
    record = await exchange_of(sample("cohere-chat-stream")).record()
    (text,), (thought,) = replied(record, Text), replied(record, Reasoning)
    assert (text.citations[0].title, text.citations[0].text) == ("facts.txt", "Yukihiro Matsumoto")
    assert thought.text.startswith("The document") and record.tokens["reasoning"] == 28
    assert turns_of(record)[0].label == "documents"


def step(index, start, *deltas):
    opening = {"event_type": "step.start", "index": index, "step": start}
    return [opening, *({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas)]


CREATED, *_, COMPLETED = interaction_events(interaction())
SEARCH = {"type": "google_search_call", "id": "s1", "arguments": {"queries": ["a", "b"]}}
FOUND = {"type": "google_search_result", "call_id": "s1", "result": [{"search_suggestions": "x"}], "is_error": True}
CITED = [{"type": "url_citation", "url": "https://example.com", "title": "Page"}]
RARER_STEPS = [
    CREATED,
    *step(0, {"type": SEARCH["type"], "id": "s1"}, {"type": SEARCH["type"], "arguments": SEARCH["arguments"]}),
    *step(1, {"type": FOUND["type"], "call_id": "s1"}, {key: FOUND[key] for key in ("type", "result", "is_error")}),
    *step(
        2,
        {"type": "model_output", "content": [{"type": "text", "text": "A"}]},
        {"type": "text", "text": " b"},
        {"type": "text_annotation_delta", "annotations": CITED},
        {"type": "image", "mime_type": "image/png", "data": b64(PNG[:60])},
        *[{"type": "audio", "mime_type": "audio/l16", "data": b64(MP3[:30])}] * 2,
    ),
    *step(3, CALL | {"arguments": {}}, {"type": "arguments_delta", "arguments": '{"city": "Z'}),
    COMPLETED,
]


async def test_an_interactions_tools_media_and_citations_are_folded_and_unfolded():
    exchange = Exchange(*INTERACT, SSE, sse(*RARER_STEPS))
    record = await exchange.record()
    steps = json.loads(record.response)["steps"]
    assert steps[:2] == [SEARCH, FOUND] and steps[2]["content"][2]["data"] == b64(MP3[:30] * 2)
    assert [(one.name, one.arguments[:11]) for one in replied(record, ToolCall)] == [
        ("google_search", '{"queries":'),
        ("weather", '{"city": "Z'),
    ]
    (text,), (result,) = replied(record, Text), replied(record, ToolResult)
    assert (text.text, text.citations[0].title, result.is_error) == ("A b", "Page", True)
    assert [one.kind for one in replied(record, Media)] == ["image", "audio"]
    assert json.loads((await exchange.unfolded(record).record()).response) == json.loads(record.response)


@pytest.mark.parametrize(
    ("more", "fee", "missing"),
    [
        ({"steps": [SEARCH]}, 0.028, None),
        ({"steps": [SEARCH], "grounding_tool_count": [{"type": "google_search", "count": 3}]}, 0.042, None),
        ({"grounding_tool_count": [{"type": "google_maps", "count": 1}]}, 0, "grounding in Google Maps"),
        ({"steps": [{"type": "new_call"}]}, 0, "the tool new_call"),
    ],
)
async def test_an_interactions_tools_are_priced_or_named(more, fee, missing):
    usage = INTERACTION_USAGE | {"grounding_tool_count": more.get("grounding_tool_count")}
    plain = await called(f"{GOOGLE}/interactions", interaction(model="gemini-3-flash-preview"))
    record = await called(f"{GOOGLE}/interactions", interaction(*more.get("steps", ()), model=plain.model, usage=usage))
    assert (record.cost - plain.cost, record.cost_missing) == (pytest.approx(fee), missing)


@pytest.mark.parametrize(
    ("asked", "reply", "words"),
    [
        (INTERACT, sse(CREATED, {"event_type": "error", "error": {"message": "Overloaded"}}), "Overloaded"),
        (INTERACT, compact(interaction(status="failed", errors=[{"message": "Overloaded"}])), "Overloaded"),
        (INTERACT, sse(*interaction_events(interaction(OUTPUT))[:-1]), "incomplete_stream"),
        (CHAT, sse(*cohere_events(finish_reason="ERROR", error="Overloaded")), "Overloaded"),
        (CHAT, compact(cohere_reply() | {"finish_reason": "TIMEOUT"}), "TIMEOUT"),
        (CHAT, sse(*cohere_events()[:-1]), "incomplete_stream"),
    ],
)
async def test_a_reply_that_fails_with_status_200(asked, reply, words):
    record = await record_of(*asked, reply, content_type="application/json" if reply[:1] == b"{" else SSE)
    assert record.state == "failed" and words in record.error
    if words == "incomplete_stream":
        assert said(record) == SAID and record.cost_missing == "the output of a reply that was cut short"


async def test_the_credentials_of_an_interactions_tools_and_environment_are_removed():
    secrets = [f"secret-number-{number}-of-the-user" for number in range(4)]
    server = {"type": "mcp_server", "url": f"https://mcp.example/?key={secrets[0]}", "headers": {"X-Id": secrets[1]}}
    network = {"allowlist": [{"domain": "example.com", "transform": [{"X-Id": secrets[2]}]}]}
    more = {"tools": [server], "environment": {"env": {"DB": {"value": secrets[3]}}, "network": network}}
    record = await record_of(INTERACT[0], INTERACT[1] | more, interaction(OUTPUT) | more)
    assert "secret-number" not in record.request + record.response and "mcp.example" in record.request


STREAMS = [
    (INTERACT, interaction_events(interaction(THOUGHT, OUTPUT, CALL))),
    (INTERACT, RARER_STEPS),
    (CHAT, cohere_events()),
    (CHAT, cohere_events(is_call=True)),
    (
        ("/v1/chat", {"model": "command", "message": "hi", "chat_history": [{"role": "USER", "message": "a"}]}),
        [
            {"event_type": "stream-start", "generation_id": "g"},
            {"event_type": "tool-calls-chunk", "tool_call_delta": {"index": 0, "name": "f"}},
            {"event_type": "tool-calls-generation", "tool_calls": [{"name": "f", "parameters": {}}]},
            {"event_type": "stream-end", "finish_reason": "COMPLETE", "response": {"meta": COHERE_USAGE}},
        ],
    ),
    (
        ("/v1/images/edits", {"model": "m", "prompt": "a", "images": [{"image_url": "https://example.com"}]}),
        [{"type": f"image_edit.{end}", "b64_json": "aGk=", "usage": {}} for end in ("partial_image", "completed")],
    ),
    (
        ("/v1/audio/speech", {"model": "m", "input": "a"}),
        [{"type": "speech.audio.delta", "audio": "aGk="}, {"type": "speech.audio.done", "usage": {"input_tokens": 1}}],
    ),
    (
        ("/v1/audio/transcriptions", {"model": "m", "file": "a", "response_format": "json"}),
        [
            {"type": "transcript.text.delta", "delta": "a", "logprobs": [{"token": "a"}]},
            {"type": "transcript.text.segment", "speaker": "A", "text": "a"},
            {"type": "transcript.text.done", "text": "a", "usage": {"type": "duration", "seconds": 1}},
        ],
    ),
    (
        ("/v1/moderations", {"model": "m", "input": [{"type": "text", "text": "a"}]}),
        [{"results": [{"flagged": True, "categories": {"a": True}, "category_scores": {"a": 1}}]}],
    ),
]


def spoiled(value, rng):
    if rng.random() < 0.06:
        return rng.choice([None, 7, -1.5, "", "x", True, [], {}, [None], [[1]], {"type": {}}])
    if type(value) is dict:
        return {key: spoiled(item, rng) for key, item in value.items()}
    return [spoiled(item, rng) for item in value] if type(value) is list else value


@pytest.mark.parametrize(("asked", "events"), STREAMS)
async def test_values_of_any_type_still_give_a_record_with_turns(asked, events):
    rng, (path, request) = random.Random(1), asked
    options = {"prices": {"*": {"input": 1, "output": 1}}}
    for _ in range(40):
        record = await record_of(path, compact(request), sse(*(spoiled(one, rng) for one in events)), content_type=SSE)
        folded = compact(spoiled(json.loads(record.response) if record.response[:1] == "{" else events[0], rng))
        whole = await record_of(path, compact(spoiled(request, rng)), folded, options=options)
        assert turns_of(record, with_settings=True) and turns_of(whole, with_settings=True)
