"""The same exchange has the same `tokens`, however its provider counts."""

import pytest

from asgi_recorder import Record
from asgi_recorder._build.importers import read_record, upgraded
from asgi_recorder._record.record import Stored
from tests.support.apis import BEDROCK, GEMINI, STREAMS, record_of
from tests.support.asgi import CHAT, question


def tokens(input=100, output=20, cached=60, cache_write=None, reasoning=None):
    return {"input": input, "output": output, "cached": cached, "cache_write": cache_write, "reasoning": reasoning}


def chat(**usage):
    return CHAT, {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 20} | usage}


ANTHROPICS = {"input_tokens": 10, "output_tokens": 20, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
CACHED, REASONED = {"prompt_tokens_details": {"cached_tokens": 60}}, {"reasoning_tokens": 5}
RESPONSES = {"input_tokens": 100, "output_tokens": 20, "input_tokens_details": {"cached_tokens": 60}}
GOOGLES = {"promptTokenCount": 90, "toolUsePromptTokenCount": 10, "cachedContentTokenCount": 60}
GOOGLES |= {"candidatesTokenCount": 15, "thoughtsTokenCount": 5, "totalTokenCount": 120}
AMAZONS = {"inputTokens": 10, "outputTokens": 20, "cacheReadInputTokens": 60, "cacheWriteInputTokens": 30}
OLLAMAS = {"model": "m", "done": True, "prompt_eval_count": 100, "prompt_eval_cached_count": 60, "eval_count": 20}
CASES = {
    "OpenAI's chat": (chat(**CACHED, completion_tokens_details=REASONED), tokens(reasoning=5)),
    "xAI's chat": (
        chat(**CACHED, completion_tokens=15, completion_tokens_details=REASONED, total_tokens=120),
        tokens(reasoning=5),
    ),
    "Gemini through Vercel, whose total leaves reasoning out": (
        chat(**CACHED, completion_tokens=5, completion_tokens_details={"reasoning_tokens": 15}, total_tokens=105),
        tokens(reasoning=15),
    ),
    "OpenRouter, which estimates reasoning": (
        chat(**CACHED, completion_tokens_details={"reasoning_tokens": 22}, total_tokens=120),
        tokens(reasoning=20),
    ),
    "DeepSeek": (chat(prompt_cache_hit_tokens=60, prompt_cache_miss_tokens=40), tokens()),
    "vLLM, with no details": (chat(prompt_tokens_details=None), tokens(cached=None)),
    "Claude through LiteLLM": (
        chat(**CACHED, cache_read_input_tokens=60, cache_creation_input_tokens=30),
        tokens(cache_write=30),
    ),
    "Responses": (("/v1/responses", {"object": "response", "usage": RESPONSES}), tokens()),
    "Messages": (("/v1/messages", {"content": [], "usage": ANTHROPICS}), tokens(cache_write=30)),
    "Gemini": ((f"{GEMINI}:generateContent", {"usageMetadata": GOOGLES}), tokens(reasoning=5)),
    "Converse": (
        (f"{BEDROCK}/converse", {"output": {"message": {"content": []}}, "usage": AMAZONS}),
        tokens(cache_write=30),
    ),
    "Ollama": (("/api/chat", OLLAMAS), tokens()),
    "llama.cpp's timings": (
        (CHAT, {"choices": [], "timings": {"prompt_n": 40, "cache_n": 60, "predicted_n": 20}}),
        tokens(),
    ),
    "embeddings": (("/v1/embeddings", {"data": [], "usage": {"total_tokens": 100}}), tokens(100, None, None)),
    "no counts": ((CHAT, {"choices": []}), None),
}


@pytest.mark.parametrize("name", CASES)
async def test_tokens_have_one_meaning(name):
    (path, reply), expected = CASES[name]
    assert (await record_of(path, question(), reply)).tokens == expected


async def test_usage_keeps_the_servers_own_meaning():
    record = await record_of("/v1/messages", question(), {"content": [], "usage": ANTHROPICS})
    assert (record.usage["input_tokens"], record.tokens["input"]) == (10, 100)


async def test_bedrocks_headers_count_for_a_model_whose_body_does_not():
    counts = {"x-amzn-bedrock-input-token-count": "100", "x-amzn-bedrock-output-token-count": "20"}
    record = await record_of("/model/mistral.large/invoke", {"prompt": "a"}, {"outputs": []}, reply_headers=counts)
    assert record.tokens == tokens(cached=None)


@pytest.mark.parametrize("record_bodies", [True, False])
async def test_a_record_that_was_stored_without_the_new_fields_gets_them(record_bodies):
    options = {"record_bodies": record_bodies}
    record = await record_of("/v1/messages", question(), {"content": [], "usage": ANTHROPICS}, options=options)
    new = ("tokens", "cost", "reply_headers", "run_id")
    old = {name: value for name, value in record.to_dict().items() if name not in new}
    assert read_record(old) == record

    stored = Stored.from_record(record, 10_000)
    fields = {name: value for name, value in stored.fields().items() if name not in new}
    assert upgraded(Stored(fields, stored.request, stored.response)).to_record() == record


@pytest.mark.parametrize("name", ["Gemini, SSE", "Gemini, array", "Ollama"])
def test_a_stream_that_was_stored_as_text_gets_its_tokens_and_stays_as_it_was(name):
    text, url = b"".join(STREAMS[name].chunks("a", "b")).decode(), STREAMS[name].target.partition("?")[0]
    record = read_record({"id": "1", "url": url, "api": "other", "status_code": 200, "response": text, "request": ""})
    assert (record.tokens, record.response) == (tokens(3, 2, None), text)


def test_the_new_fields_are_optional():
    record = Record(id="1")
    assert (record.tokens, record.cost, record.reply_headers, record.run_id) == (None, None, {}, None)
