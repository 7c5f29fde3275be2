"""Which paths are recorded by default, and which API and model an exchange on each is given."""

import json

import httpx2
import pytest

from asgi_recorder import DEFAULT_INCLUDE, Recorder, RecorderMiddleware
from asgi_recorder.transport import RecordingTransport
from tests.dialects.streams import sse
from tests.support.apis import ASK_OLLAMA, BEDROCK, GEMINI, compact, ndjson, ollama_events, record_of, said
from tests.support.asgi import call, host, recorded

VERTEX = "/v1/projects/p/locations/l/publishers"
ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.amazon.nova-pro-v1:0"
EVERYWHERE = [
    *(f"POST {GEMINI}:{verb}" for verb in ("generateContent", "streamGenerateContent", "batchEmbedContents")),
    *(f"POST {VERTEX}/anthropic/models/claude:{verb}" for verb in ("rawPredict", "streamRawPredict")),
    f"POST {VERTEX}/google/models/text-embedding-005:predict",
    *(f"POST {BEDROCK}/{verb}" for verb in ("converse", "converse-stream", "invoke", "invoke-with-response-stream")),
    f"POST /model/{ARN}/converse",
    *("POST /openai/responses", "POST /backend-api/codex/responses", "POST /v1/responses/compact"),
    *("GET /v1/responses/resp_1", "GET /openai/responses/resp_1"),
]
OUTBOUND = ["POST /api/chat", "POST /api/generate", "POST /api/embed", "POST /responses", "GET /responses/resp_1"]
NOWHERE = [
    *(f"GET {GEMINI}:generateContent", f"POST {GEMINI}:countTokens", "GET /api/chat", "POST /api/tags"),
    *(f"POST {VERTEX}/google/models/imagen-4:predict", f"POST {VERTEX}/anthropic/models/count-tokens:rawPredict"),
    *("POST /chain/invoke", "POST /converse", "POST /v1/models/iris:predict"),
    *("GET /v1/responses/17", "GET /v1/responses/resp_1/input_items", "DELETE /v1/responses/resp_1"),
]
RESPONSE = {"id": "resp_1", "object": "response", "model": "gpt-5", "status": "completed", "background": True}
RESPONSE |= {"output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}]}
RESPONSE |= {"usage": {"input_tokens": 10, "output_tokens": 2}}


async def is_recorded(request, **options):
    """Inbound, and outbound."""
    method, path = request.split()
    (inbound, app), outbound = recorded(**options), Recorder(**options)
    await call(app, method, path)
    transport = RecordingTransport(outbound, httpx2.MockTransport(lambda _: httpx2.Response(200, json={})))
    with httpx2.Client(transport=transport) as client:
        client.request(method, f"http://provider.invalid{path}")
    return bool(await inbound.records()), bool(await outbound.records())


@pytest.mark.parametrize("request_line", [*EVERYWHERE, *OUTBOUND, *NOWHERE])
async def test_default_paths(request_line):
    expected = request_line in EVERYWHERE, request_line not in NOWHERE
    assert await is_recorded(request_line) == expected
    assert await is_recorded(request_line, include=[*DEFAULT_INCLUDE, "/mine"]) == expected
    assert await is_recorded(request_line, include=["/mine"]) == (False, False)


@pytest.mark.parametrize(
    ("request_body", "reply", "status", "api"),
    [
        (ASK_OLLAMA, ollama_events()[0], 200, "ollama"),
        (ASK_OLLAMA, {"error": "model not found"}, 404, "ollama"),
        (ASK_OLLAMA, {"reply": "hello"}, 200, "other"),
        (ASK_OLLAMA, {"error": {"message": "no"}}, 400, "other"),
        ({"message": "hi"}, {"error": "no"}, 400, "other"),
        ({"message": "hi"}, {"message": {"content": "hello"}, "done": True}, 200, "other"),
    ],
)
async def test_a_hosts_own_chat_route_is_ollamas_only_by_its_bodies(request_body, reply, status, api):
    assert (await record_of("/api/chat", request_body, reply, status=status)).api == api


async def test_a_hosts_own_lines_of_json_are_kept_as_they_were():
    lines = ndjson([{"token": "a"}, {"token": "b"}, {"done": True}])
    record = await record_of("/api/chat", ASK_OLLAMA, *lines, content_type="application/x-ndjson")
    assert (record.api, record.state, record.response) == ("other", "completed", b"".join(lines).decode())


@pytest.mark.parametrize(
    ("path", "request_body", "api", "model"),
    [
        (f"/model/{ARN}/converse", {}, "bedrock", ARN),
        ("/model/amazon.nova-pro-v1:0/invoke", {"inferenceConfig": {}}, "bedrock", "amazon.nova-pro-v1:0"),
        ("/model/cohere.embed-v4:0/invoke", {"texts": ["a"]}, "embeddings", "cohere.embed-v4:0"),
        ("/model/meta.llama3-8b/invoke", {"prompt": "a"}, "other", "meta.llama3-8b"),
        (f"{VERTEX}/anthropic/models/claude-opus-4@2025:rawPredict", {}, "messages", "claude-opus-4@2025"),
        (
            "/v1beta/models/e:embedContent",
            {"model": "models/gemini-embedding-001"},
            "embeddings",
            "gemini-embedding-001",
        ),
        ("/v1beta/tunedModels/mine:generateContent", {}, "gemini", "mine"),
        ("/openai/responses", {"model": "mine"}, "responses", "mine"),
        ("/backend-api/codex/responses", {"model": "gpt-5-codex"}, "responses", "gpt-5-codex"),
    ],
)
async def test_api_and_model_are_known_without_a_reply(path, request_body, api, model):
    record = await record_of(path, request_body, {"message": "Slow down"}, status=429)
    assert (record.api, record.model) == (api, model)


async def test_a_compaction_has_its_usage():
    reply = {"object": "response.compaction", "output": [{"type": "compaction"}], "usage": RESPONSE["usage"]}
    record = await record_of("/v1/responses/compact", {"model": "gpt-5", "input": "hi"}, reply)
    assert (record.api, record.state, record.tokens["input"]) == ("responses", "completed", 10)


@pytest.mark.parametrize(("prices", "costs"), [(None, [None] * 3), ({"*": {"input": 1e5, "output": 0}}, [1, 0, 0])])
async def test_a_background_response_counts_once_however_often_it_is_fetched(prices, costs):
    queued = compact(RESPONSE | {"status": "queued", "output": [], "usage": None})
    stream = sse({"type": "response.completed", "sequence_number": 9, "response": RESPONSE}, named=True)
    recorder = Recorder(prices=prices)
    for method, target, reply in [
        ("POST", "/v1/responses", host(queued)),
        ("GET", "/v1/responses/resp_1", host(queued)),
        ("GET", "/v1/responses/resp_1?stream=true&starting_after=8", host(stream, b"")),
        *[("GET", "/v1/responses/resp_1", host(compact(RESPONSE)))] * 2,
    ]:
        await call(RecorderMiddleware(reply, recorder=recorder), method, target)
    created, polled, *done = await recorder.records()
    assert (created.tokens, polled.tokens["input"], polled.state, polled.model) == (None, 0, "completed", "gpt-5")
    assert [said(record) for record in done] == ["a"] * 3
    assert [record.usage["input_tokens"] for record in done] == [10] * 3
    assert [record.tokens["input"] for record in done] == [10, 0, 0]
    assert [record.cost for record in done] == costs
    assert done[0].streamed and done[0].query == {"stream": "true", "starting_after": "8"}


async def test_fetching_a_response_that_its_own_call_gave_adds_no_tokens():
    record = await record_of("/v1/responses/resp_1", b"", RESPONSE | {"background": False}, method="GET")
    assert json.loads(record.response)["usage"]["input_tokens"] == 10 and record.tokens["input"] == 0
