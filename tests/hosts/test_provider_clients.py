"""The official clients of Gemini, Ollama and Bedrock, against a mock on loopback that has the middleware."""

import asyncio
import contextlib
import json

import boto3
import httpx
import ollama
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, EventStreamError
from google import genai

from asgi_recorder._apis.turns import ToolCall
from asgi_recorder.client import Client
from tests.serving.support import proxy_to
from tests.support import apis
from tests.support.apis import ASK_CLAUDE, ASK_CONVERSE, ASK_OLLAMA, AWS, CLAUDE, STREAMS, compact, replied, said
from tests.support.asgi import host, recorded
from tests.support.servers import serve, wait_until
from tests.test_privacy import all_that_is_shown

KEY, KEY_ID, SESSION_TOKEN = "made-up-marker-key", "AKIAMADEUPMARKER0001", "made-up-marker-session"
TEXTS = ("Hel", "lo ", "wörld")


@contextlib.contextmanager
def mock(*steps, **reply):
    """Yields its URL, and a function that gives the one record."""
    _, app = recorded(host(*steps, **reply), include=["*"])
    with serve(app) as url, Client(url) as feed:

        def only():
            (record,) = wait_until(lambda: [one for one in feed.records() if one.state != "in_flight"])
            assert "marker" not in asyncio.run(all_that_is_shown(app)).lower()
            return record

        yield url, only


def mock_of(name, *steps):
    return mock(*steps or STREAMS[name].chunks(*TEXTS), content_type=STREAMS[name].content_type)


def gemini(url, **more):
    return genai.Client(api_key=KEY, http_options={"base_url": url}, **more)


def bedrock(url):
    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": KEY, "aws_session_token": SESSION_TOKEN}
    config = Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
    return contextlib.closing(boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys))


@pytest.mark.parametrize("vertexai", [False, True])
def test_gemini_streams(vertexai):
    with mock_of("Gemini, SSE") as (url, only), gemini(url, vertexai=vertexai) as client:
        chunks = list(client.models.generate_content_stream(model="gemini-2.5-flash", contents="hi"))
        record = only()
    assert "".join(chunk.text for chunk in chunks) == said(record) == "".join(TEXTS)
    assert (record.api, record.model, record.query) == ("gemini", "gemini-2.5-flash", {"alt": "sse"})
    whole = genai.types.GenerateContentResponse.model_validate_json(record.response)
    assert (whole.text, whole.usage_metadata) == (said(record), chunks[-1].usage_metadata)


def test_gemini_embeds():
    with mock(compact({"embeddings": [{"values": [0.5]}]})) as (url, only), gemini(url) as client:
        assert client.models.embed_content(model="gemini-embedding-001", contents="hi").embeddings[0].values == [0.5]
        record = only()
    assert (record.api, record.model) == ("embeddings", "gemini-embedding-001")


def test_gemini_refuses_a_key_and_quotes_it():
    error = {"error": {"code": 400, "message": f"API key {KEY} not valid", "status": "INVALID_ARGUMENT"}}
    with mock(compact(error), status=400) as (url, only), gemini(url) as client:
        with pytest.raises(genai.errors.ClientError, match=KEY):
            client.models.generate_content(model="gemini-2.5-flash", contents="hi")
        assert "not valid" in only().error


def test_a_key_in_geminis_query_is_not_kept():
    with mock_of("Gemini, array") as (url, only):
        reply = httpx.post(f"{url}{STREAMS['Gemini, array'].target}?key={KEY}", json=apis.ASK_GEMINI, trust_env=False)
        assert len(reply.json()) == len(TEXTS) and said(only()) == "".join(TEXTS)


def test_ollama_streams_text_and_a_call():
    called = apis.ollama_event(tool_calls=[{"function": {"name": "f", "arguments": {"x": 1}}}]) | {"done": False}
    *events, last = apis.ollama_events(*TEXTS)
    with mock_of("Ollama", *apis.ndjson([*events, called, last])) as (url, only):
        with ollama.Client(url, trust_env=False) as client:
            chunks = list(client.chat(**ASK_OLLAMA, stream=True))
        record = only()
    whole = ollama.ChatResponse.model_validate_json(record.response)
    assert whole.message.content == "".join(chunk.message.content for chunk in chunks) == "".join(TEXTS)
    assert (whole.message.tool_calls, whole.eval_count, whole.done) == (chunks[-2].message.tool_calls, 3, True)
    assert [(call.name, call.arguments) for call in replied(record, ToolCall)] == [("f", '{"x":1}')]


def test_ollama_fails_late():
    stream = STREAMS["Ollama"]
    with mock_of("Ollama", *stream.chunks(*TEXTS)[:2], stream.error) as (url, only):
        with ollama.Client(url, trust_env=False) as client, pytest.raises(ollama.ResponseError, match="Overloaded"):
            list(client.chat(**ASK_OLLAMA, stream=True))
        record = only()
    assert (record.api, record.state, said(record)) == ("ollama", "failed", "Hello ")


def test_the_proxy_records_ollama_unasked_and_gives_it_no_list_price():
    events = [event | {"model": "gpt-4o"} for event in apis.ollama_events(*TEXTS)]
    with serve(host(*apis.ndjson(events), content_type="application/x-ndjson")) as url, proxy_to(url) as proxy:
        with ollama.Client(proxy.url, trust_env=False) as client:
            assert len(list(client.chat("gpt-4o", ASK_OLLAMA["messages"], stream=True))) == len(events)
        record = proxy.last()
    assert (record.api, record.tokens["output"], record.cost) == ("ollama", 3, None)


@pytest.mark.parametrize("model", [CLAUDE, f"arn:aws:bedrock:us-east-1:1:inference-profile/{CLAUDE}"])
def test_converse_streams(model):
    start = {"contentBlockStart": {"contentBlockIndex": 1, "start": {"toolUse": {"toolUseId": "t", "name": "f"}}}}
    called = [start, *(apis.converse_delta(1, toolUse={"input": piece}) for piece in ('{"x"', ": 1}"))]
    events = apis.converse_events(*TEXTS)
    with mock_of("Converse", *apis.aws_events(events[:-2] + called + events[-2:])) as (url, only):
        with bedrock(url) as client:
            seen = list(client.converse_stream(modelId=model, **ASK_CONVERSE)["stream"])
        record = only()
    assert seen == events[:-2] + called + events[-2:]
    assert (record.api, record.model, record.signed, record.finish_reason) == ("bedrock", model, True, "end_turn")

    with mock(record.response.encode()) as (url, _), bedrock(url) as client:
        whole = client.converse(modelId=model, **ASK_CONVERSE)
    content = [{"text": "".join(TEXTS)}, {"toolUse": {"toolUseId": "t", "name": "f", "input": {"x": 1}}}]
    assert (whole["output"]["message"]["content"], whole["usage"]) == (content, seen[-1]["metadata"]["usage"])


def test_converse_fails_in_mid_stream():
    stream = STREAMS["Converse"]
    with mock_of("Converse", *stream.chunks(*TEXTS)[:3], stream.error) as (url, only), bedrock(url) as client:
        events = client.converse_stream(modelId=CLAUDE, **ASK_CONVERSE)["stream"]
        with contextlib.closing(events), pytest.raises(EventStreamError, match="Overloaded"):
            list(events)
        assert json.loads(only().error) == {"error": {"type": "throttlingException", "message": "Overloaded"}}


def test_bedrock_refuses_a_signature_and_quotes_what_it_signed():
    error = compact({"message": f"The signature does not match: x-amz-security-token:{SESSION_TOKEN}\nhost; {KEY_ID}"})
    headers = [(b"x-amzn-ErrorType", b"InvalidSignatureException"), (b"x-amzn-RequestId", b"r1")]
    with mock(error, status=403, headers=headers) as (url, only), bedrock(url) as client:
        with pytest.raises(ClientError, match="InvalidSignatureException"):
            client.converse(modelId=CLAUDE, **ASK_CONVERSE)
        record = only()
    assert "does not match" in record.error
    assert record.reply_headers == {"x-amzn-errortype": "InvalidSignatureException", "x-amzn-requestid": "r1"}


def test_claude_streams_through_bedrock():
    events = apis.claude_events(*TEXTS)
    with mock(*apis.aws_chunks(events), content_type=AWS) as (url, only), bedrock(url) as client:
        stream = client.invoke_model_with_response_stream(modelId=CLAUDE, body=json.dumps(ASK_CLAUDE))["body"]
        assert [json.loads(event["chunk"]["bytes"]) for event in stream] == events
        record = only()
    assert (record.api, record.model, said(record)) == ("messages", CLAUDE, "".join(TEXTS))
