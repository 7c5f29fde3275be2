"""A price is right, or says that it is not."""

import base64
import importlib.util
import json
import typing
from pathlib import Path

import httpx2
import pydantic
import pytest

from asgi_recorder import Recorder
from asgi_recorder._apis import billed
from asgi_recorder._apis.sales import regional_factor, sale_of
from asgi_recorder._record.record import Stored
from asgi_recorder.transport import AsyncRecordingTransport
from tests.support.apis import AWS, aws_chunks, claude_events, compact, gemini_events, gemini_sse
from tests.support.parts import shared
from tests.support.totals import total_of

OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1/messages"
CHAT, RESPONSES = f"{OPENAI}/chat/completions", f"{OPENAI}/responses"
GOOGLE = "https://generativelanguage.googleapis.com/v1beta"
VERTEX = "https://aiplatform.googleapis.com/v1/projects/p/locations"
SSE = {"content-type": "text/event-stream"}
OWN = {"prices": {"*": {"input": 1, "output": 10}}}


async def called(url, reply, headers=None, request=None, status=200, **options):
    """The record of a call that a mock answers in this process."""
    recorder = Recorder(**(options or {"cost": True}), include=["*"])
    content, headers = compact(reply) if isinstance(reply, dict) else reply, headers or {}
    mock = httpx2.MockTransport(lambda _: httpx2.Response(status, content=content, headers=headers))
    async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder, mock)) as http:
        asked = {"model": reply.get("model")} if isinstance(reply, dict) else {}
        await http.post(url, content=request or compact(asked))
    (record,) = await recorder.records()
    return record


def chat(model="gpt-5", more=None, **usage):
    choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    return {"model": model, "choices": [choice], "usage": usage} | (more or {})


def response(*items, model="gpt-5", usage=None, **more):
    output = [{"type": item} if isinstance(item, str) else item for item in items]
    usage = {"input_tokens": 1000, "output_tokens": 100} | (usage or {})
    return {"object": "response", "status": "completed", "model": model, "output": output, "usage": usage} | more


def message(*blocks, model="claude-sonnet-4-6", **usage):
    usage = {"input_tokens": 2000, "output_tokens": 100} | usage
    return {"type": "message", "model": model, "content": list(blocks), "stop_reason": "end_turn", "usage": usage}


def gemini(model, grounding=None, **usage):
    candidate = {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP", "groundingMetadata": grounding}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    return f"{GOOGLE}/models/{model}:generateContent", {"candidates": [candidate], "usageMetadata": usage}


SPOKEN = {
    "input_tokens": 1000,
    "output_tokens": 500,
    "input_token_details": {
        "text_tokens": 400,
        "audio_tokens": 600,
        "cached_tokens": 300,
        "cached_tokens_details": {"text_tokens": 100, "audio_tokens": 200},
    },
    "output_token_details": {"text_tokens": 100, "audio_tokens": 400},
}
LIVE = {
    "promptTokenCount": 1000,
    "responseTokenCount": 500,
    "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 400}, {"modality": "AUDIO", "tokenCount": 600}],
    "responseTokensDetails": [{"modality": "AUDIO", "tokenCount": 500}],
}
AUDIO_RATES = {"input": 4, "cached": 0.4, "output": 16, "audio_input": 32, "audio_cached": 0.4, "audio_output": 64}


@pytest.mark.parametrize("options", [{"cost": True}, {"prices": {"gpt-realtime": AUDIO_RATES}}])
async def test_realtimes_audio_tokens_have_their_own_rates(options):
    record = await called(RESPONSES, response(model="gpt-realtime", usage=SPOKEN), **options)
    assert (record.tokens["input"], record.tokens["cached"], record.cost_missing) == (1000, 300, None)
    assert record.cost == pytest.approx((300 * 4 + 300 * 0.4 + 400 * 32 + 100 * 16 + 400 * 64) / 1e6)


async def test_audio_without_a_rate_of_the_users_is_a_lower_bound():
    record = await called(RESPONSES, response(model="gpt-realtime", usage=SPOKEN), **OWN)
    assert (record.cost, record.cost_missing) == (0.006, "the rate of audio input, the rate of audio output")


async def test_the_audio_tokens_of_gemini_live_have_their_own_rates():
    record = await called(f"{GOOGLE}/models/gemini-live-2.5-flash:generateContent", {"usageMetadata": LIVE})
    assert (record.tokens["output"], record.cost_missing) == (500, None)
    assert record.cost == pytest.approx((400 * 0.5 + 600 * 3 + 500 * 12) / 1e6)


def iteration(kind, input, output, **more):
    return {"type": kind, "input_tokens": input, "output_tokens": output} | more


def sse(events):
    return b"".join(b"data: %b\n\n" % compact(event) for event in events)


COMPACTED = message(iterations=[iteration("compaction", 150_000, 3000), iteration("message", 2000, 100)])
SEARCHED = response("web_search_call", "web_search_call")
QUERIES = {"webSearchQueries": ["a", "b", ""], "groundingChunks": [{"web": {"uri": "u"}}]}
IMAGE = {"image_gen": {"input_tokens": 50, "output_tokens": 1000, "input_tokens_details": {"text_tokens": 50}}}
FOR_12H = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 600, "ttl_30m_tokens": 400}}
PAINTER = [{"type": "image_generation", "model": "gpt-image-1"}]


@pytest.mark.parametrize(
    ("url", "reply", "cost"),
    [
        (ANTHROPIC, COMPACTED, 0.5025),
        (ANTHROPIC, message(iterations=[iteration("advisor_message", 1000, 200, model="claude-opus-4-6")]), 0.0175),
        (ANTHROPIC, message(inference_geo="global", service_tier="standard"), 0.0075),
        (ANTHROPIC, message(inference_geo="us"), 0.00825),
        (ANTHROPIC, message(inference_geo="us", server_tool_use={"web_search_requests": 1}), 0.01825),
        (ANTHROPIC, message(service_tier="batch"), 0.00375),
        (f"{GOOGLE}/openai/chat/completions", chat("gemini-2.5-flash", total_tokens=3100), 0.00555),
        (RESPONSES, SEARCHED, 0.02225),
        (RESPONSES, response(tool_usage={"web_search": {"num_requests": 2}}), 0.02225),
        (RESPONSES, SEARCHED | {"tool_usage": {"web_search": {"num_requests": 1}}}, 0.01225),
        (RESPONSES, response({"type": "web_search_call", "action": {"type": "open_page"}}), 0.00225),
        (RESPONSES, response("file_search_call"), 0.00475),
        (RESPONSES, response("function_call", "shell_call", tools=[{"type": "web_search"}, *PAINTER]), 0.00225),
        (RESPONSES, response("image_generation_call", tool_usage=IMAGE, tools=PAINTER), 0.0425),
        (RESPONSES, response(service_tier="flex"), 0.001125),
        (RESPONSES, response(model="gpt-5.6", usage={"input_tokens_details": FOR_12H}), 0.013),
        ("https://eu.api.openai.com/v1/responses", response(model="gpt-5.6"), 0.0088),
        ("https://eu.api.openai.com/v1/responses", response(), 0.00225),
        (f"{VERTEX}/global/publishers/anthropic/models/claude-sonnet-4-6:rawPredict", message(), 0.0075),
        (f"{VERTEX}/us-east5/publishers/anthropic/models/claude-sonnet-4-6:rawPredict", message(), 0.00825),
        (*gemini("gemini-2.5-flash", QUERIES), 0.03555),
        (*gemini("gemini-3-pro-preview", QUERIES), 0.0312),
        (*gemini("gemini-2.5-flash", {"groundingChunks": [{"web": {"uri": "u"}}]}, trafficType="ON_DEMAND"), 0.00055),
        (CHAT, chat(cost=0.01, is_byok=True, cost_details={"upstream_inference_cost": 0.2}), 0.21),
        (CHAT, chat(cost=0.2, is_byok=False, cost_details={"upstream_inference_cost": 0.2}, new_tokens=5), 0.2),
        (CHAT, chat(new_tokens=0, new_details={"count": 0}, new_tier=None), 0.00225),
    ],
)
async def test_a_whole_price(url, reply, cost):
    record = await called(url, reply)
    assert (record.cost, record.cost_missing) == (pytest.approx(cost), None)


async def test_tokens_are_those_of_the_prompt_and_of_all_that_was_generated():
    assert (await called(ANTHROPIC, COMPACTED)).tokens["input"] == 2000
    tokens = (await called(CHAT, chat("gemini-2.5-flash", total_tokens=3100))).tokens
    assert (tokens["input"], tokens["output"], tokens["reasoning"]) == (1000, 2100, 2000)


@pytest.mark.parametrize("options", [{"cost": True}, OWN], ids=["list", "own"])
@pytest.mark.parametrize(
    ("url", "reply", "reason", "is_bound"),
    [
        (CHAT, chat(new_tokens=5), "usage.new_tokens", True),
        (CHAT, chat(prompt_tokens_details={"new_tokens": 5}), "usage.prompt_tokens_details.new_tokens", True),
        (CHAT, chat(**{"ann's secret": 1}), "the field (unnamed)", True),
        (CHAT, chat(completion_tokens_details={"audio_tokens": 5}), "audio output", True),
        (CHAT, chat(completion_tokens=None), "the output", True),
        (CHAT, chat("gpt-4o-search-preview"), "search", True),
        (CHAT, chat(more={"service_tier": "new"}), "service tier new", False),
        (CHAT, chat("gpt-4o", {"service_tier": "flex"}), "service tier flex", False),
        (RESPONSES, response("new_call"), "the tool new_call", True),
        (RESPONSES, response("code_interpreter_call"), "container", True),
        (RESPONSES, response("image_generation_call"), "image generation", True),
        (RESPONSES, response("image_generation_call", tool_usage=IMAGE), "image generation", True),
        (RESPONSES, response(tool_usage={"new": {"num_requests": 1}}), "tool_usage.new.num_requests", True),
        (ANTHROPIC, message(speed="fast"), "speed fast", True),
        (ANTHROPIC, message(inference_geo="moon"), "region moon", True),
        (ANTHROPIC, message(server_tool_use={"new_requests": 1}), "new_requests", True),
        (ANTHROPIC, message({"type": "server_tool_use", "name": "bash_code_execution"}), "container", True),
        (ANTHROPIC, message(iterations=[iteration("new", 5, 5)]), "the iteration new", True),
        (*gemini("gemini-2.5-flash", {"groundingChunks": [{"maps": {"uri": "u"}}]}), "Maps", True),
        (*gemini("gemini-2.5-flash", promptTokensDetails=[{"modality": "NEW", "tokenCount": 1}]), "NEW", True),
        (*gemini("gemini-2.5-flash", trafficType="PROVISIONED_THROUGHPUT"), "provisioned", False),
    ],
)
async def test_what_has_no_rate_makes_a_lower_bound_or_no_price(url, reply, reason, is_bound, options):
    record = await called(url, reply, **options)
    assert reason in record.cost_missing and bool(record.cost) == is_bound
    assert total_of([Stored.from_record(record)])["unpriced"] == 1


async def test_own_prices_cover_tokens_alone():
    compacted, searched = await called(ANTHROPIC, COMPACTED, **OWN), await called(RESPONSES, SEARCHED, **OWN)
    assert (compacted.cost, compacted.cost_missing) == (0.183, None)
    assert (searched.cost, searched.cost_missing) == (0.002, "web search")
    advised = message(iterations=[iteration("advisor_message", 9, 9, model="other")])
    record = await called(ANTHROPIC, advised, prices={"claude*": OWN["prices"]["*"]})
    assert (record.cost, record.cost_missing) == (0.003, "the tokens of other")


async def test_cohere_is_priced_by_the_tokens_that_it_bills():
    usage = {"billed_units": {"input_tokens": 100, "output_tokens": 10}, "tokens": {"input_tokens": 1500}}
    record = await called("https://api.cohere.com/v2/chat", {"model": "m", "message": {}, "usage": usage}, **OWN)
    assert (record.tokens["input"], record.cost, record.cost_missing) == (1500, 0.0002, None)


async def test_a_stated_cost_may_cover_only_a_part():
    record = await called(CHAT, chat(cost=0.01, is_byok=True))
    assert (record.cost, record.cost_missing) == (0.01, "what the provider bills to your own key")
    delta = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    stream, headers = sse([chat() | delta]), SSE | {"x-litellm-response-cost": "0.0001"}
    assert (await called(CHAT, stream, headers)).cost == 0.00225
    record = await called(CHAT, stream, headers, cost=False)
    assert record.cost == 0.0001 and "headers" in record.cost_missing
    assert (await called(CHAT, stream.replace(b"100}", b'100,"cost":1.50e-05}'), SSE)).cost == 0.000015


@pytest.mark.parametrize(
    ("url", "model", "seller"),
    [
        ("https://api.cloudflare.com/client/v4/accounts/a/ai/v1", "@cf/openai/gpt-oss-20b", "cloudflare"),
        ("https://router.huggingface.co/together/v1", "Qwen/Qwen2.5-7B-Instruct", "huggingface_together"),
        ("https://router.huggingface.co/v1", "Qwen/Qwen2.5-7B-Instruct:together", "huggingface_together"),
        ("https://router.huggingface.co/v1", "openai/gpt-oss-20b", None),
        ("https://api.groq.com/openai/v1", "openai/gpt-oss-20b", "groq"),
        ("http://localhost:4000/v1", "gpt-4o", "openai"),
        *((f"http://{host}/v1", "openai/gpt-oss-20b", None) for host in ("127.0.0.1", "10.1.2.3", "[::1]", "vllm")),
        *(("http://192.168.1.5/v1", model, None) for model in ("gpt-oss-20b", "mistral-small-2506", "deepseek-r1")),
    ],
)
async def test_the_seller_is_known_by_the_address(url, model, seller):
    import genai_prices

    usage = genai_prices.Usage(input_tokens=1000, output_tokens=100)
    listed = seller and genai_prices.calc_price(usage, model.partition(":")[0], provider_id=seller).total_price
    assert (await called(f"{url}/chat/completions", chat(model))).cost == (listed and pytest.approx(float(listed)))


@pytest.mark.parametrize(
    ("model", "pieces", "text"),
    [
        ("meta.llama3-8b-instruct-v1:0", lambda text: {"generation": text}, '"generation":"Hi there"'),
        ("amazon.titan-text-lite-v1", lambda text: {"outputText": text, "index": 0}, '"outputText":"Hi there"'),
        ("mistral.mistral-7b-instruct-v0:2", lambda text: {"outputs": [{"text": text}]}, '[{"text":"Hi there"}]'),
        ("deepseek.r1-v1:0", lambda text: {"choices": [{"text": text, "stop_reason": None}]}, '"Hi there"'),
        ("amazon.titan-text-lite-v1", lambda text: {"new": text}, "there"),
    ],
)
async def test_a_models_own_stream_at_bedrock_has_the_tokens_of_its_metrics(model, pieces, text):
    metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 12, "outputTokenCount": 7}}
    url = f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{model}/invoke-with-response-stream"
    stream = b"".join(aws_chunks([pieces("Hi"), pieces(" there") | metrics]))
    record = await called(url, stream, {"content-type": AWS}, b'{"prompt":"hi"}')
    assert (record.tokens["input"], record.tokens["output"], record.state) == (12, 7, "completed")
    assert text in record.response and record.cost and not record.cost_missing


@pytest.mark.parametrize(
    ("url", "stream", "input"),
    [
        (ANTHROPIC, sse(claude_events("a", "b")[:4]), 3),
        (ANTHROPIC, sse([*claude_events("a")[:3], {"type": "error", "error": {"message": "Overloaded"}}]), 3),
        (f"{GOOGLE}/models/m:streamGenerateContent", b"".join(gemini_sse(gemini_events("a", "b")[:1])), 3),
        (CHAT, sse([{"model": "m", "choices": [{"delta": {"content": "a"}}]}]), None),
    ],
)
async def test_the_output_of_a_stream_that_was_cut_short_is_unknown(url, stream, input):
    record = await called(url, stream, SSE, **OWN)
    total = total_of([Stored.from_record(record)])
    assert (total["input_tokens"], total["output_tokens"], total["cost"]) == (input, None, input and 0.000003)
    assert (total["unpriced"], total["uncounted"]) == (1, 1) and "cut short" in record.cost_missing


async def test_real_replies_are_flagged_only_for_what_has_no_rate():
    flagged, priced = {}, 0
    for folder in ("traffic", "other-apis", "conversations", "more-calls"):
        for file in shared(folder).glob("*.json"):
            case = json.loads(file.read_text("utf-8"))
            for one in () if file.stem == "mcp-initialize" else case.get("exchanges", [case]):  # that makes no record
                body = (
                    base64.b64decode(one["response_base64"]) if "response_base64" in one else one["response"].encode()
                )
                headers, request = {"content-type": one["content_type"]}, (one["request"] or "").encode()
                record = await called(f"http://mock{one['path']}", body, headers, request, one["status"], **OWN)
                priced += record.cost is not None
                if record.cost_missing:
                    flagged[file.stem] = record.cost_missing
    assert priced > 200
    assert flagged == {
        "bedrock-stream-guardrail": "a guardrail",
        "chat-groq-error-after-text": "the output of a reply that was cut short",
        "chat-openai-audio": "the rate of audio output",
        "chat-openai-whole-annotations": "the fee for a search",
        "chat-openrouter-annotations": "web search",
        "chat-perplexity-crlf-no-done": "the fee for a search",
        "messages-anthropic-code-execution": "the time of a code container",
        "messages-anthropic-web-search": "web search",
        "moderations": "a rate for its moderations",
        "ollama-generate": "the input, which was not reported",
        "responses-openai-image-generation": "image generation",
        "responses-openai-web-search": "web search",
    }


def fields_of(kind, path=""):
    for argument in typing.get_args(kind):
        yield from fields_of(argument, path)
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        kind.model_rebuild()
        for name, field in kind.model_fields.items():
            inner = f"{path}.{field.alias or name}".lstrip(".")
            yield from list(fields_of(field.annotation, inner)) or [inner]


def lacking(paths, table):
    """A field is covered by a rule for it, or for what holds it."""
    return {path for path in paths if not any(path == key or path.startswith(f"{key}.") for key in table)}


@pytest.mark.slow
def test_the_tables_have_every_usage_field_of_the_sdks():
    import botocore.session
    import ollama
    from anthropic.types import Usage, beta
    from google.genai import types as google
    from openai.types import CompletionUsage, responses
    from openai.types.responses.response import ToolUsage

    kinds = CompletionUsage, responses.ResponseUsage, Usage, beta.BetaUsage, beta.BetaMessageDeltaUsage
    paths = {path for kind in kinds for path in fields_of(kind)}
    paths |= {path.removeprefix("iterations.") for path in paths} - {"type", "model"}
    for path in fields_of(google.GenerateContentResponseUsageMetadata):
        key, _, inner = path.partition(".")
        is_by_modality = inner in ("modality", "tokenCount")
        paths |= {f"{key}.{one.value}" for one in google.MediaModality} if is_by_modality else {path}
    shape = botocore.session.get_session().get_service_model("bedrock-runtime").shape_for
    paths |= shape("TokenUsage").members.keys() - {"cacheDetails"}
    paths |= {f"cacheDetails.{ttl}" for ttl in shape("CacheDetail").members["ttl"].enum}
    from cohere.types import ApiMetaBilledUnits
    from cohere.types import Usage as CohereUsage
    from google.genai._gaos.types import interactions
    from openai.types import audio, images_response, realtime

    kinds = CohereUsage, ApiMetaBilledUnits, realtime.RealtimeResponseUsage, images_response.Usage
    paths |= {path for kind in (*kinds, audio.transcription.Usage) for path in fields_of(kind)}
    for path in [*fields_of(interactions.Usage), *fields_of(google.UsageMetadata)]:
        key, _, inner = path.partition(".")
        entries = {"modality": "audio" if key.islower() else "AUDIO", "type": "google_search"}
        paths |= {f"{key}.{entries[inner]}"} if inner in entries else set() if inner else {path}
    assert len(paths) > 120 and not lacking(paths, billed.USAGE)

    beside = {*fields_of(ToolUsage, "tool_usage"), *(f"trace.{name}" for name in shape("ConverseTrace").members)}
    assert not lacking(beside, billed.BESIDE_USAGE)
    assert not lacking(fields_of(google.GroundingMetadata), billed.GROUNDING)
    items = typing.get_args(typing.get_args(responses.ResponseOutputItem)[0])
    tools = {typing.get_args(item.model_fields["type"].annotation)[0] for item in items}
    tools = {name for name in tools if name.endswith("_call")}
    tools |= set(typing.get_args(beta.BetaServerToolUseBlock.model_fields["name"].annotation))
    assert tools == billed.TOOL_CALLS.keys()
    counts = {name for name in ollama.ChatResponse.model_fields if "count" in name}
    assert counts <= {"prompt_eval_count", "prompt_eval_cached_count", "eval_count"}


@pytest.mark.slow
def test_the_factors_that_the_list_lacks_are_litellms():
    folder = Path(importlib.util.find_spec("litellm").origin).parent
    table = json.loads((folder / "model_prices_and_context_window_backup.json").read_text("utf-8"))
    vertex = sale_of("/v1/projects/p/locations/us-east5/publishers/", "aiplatform.googleapis.com:443", (), "")
    europe, checked = sale_of("/v1/responses", "eu.api.openai.com:443", (), ""), 0
    for name, rates in table.items():
        if rates.get("litellm_provider") == "openai" and name.startswith(("gpt-4", "gpt-5", "gpt-6")):
            factor = regional_factor(europe, "openai", name, "")[0]
            assert factor == rates.get("regional_processing_uplift_multiplier_eu", 1), name
            checked += 1
        if factor := rates.get("regional_endpoint_uplift_multiplier"):
            assert regional_factor(vertex, "google", name.removeprefix("vertex_ai/"), "")[0] == factor, name
        if for_12h := rates.get("cache_creation_input_token_cost_above_12hr"):
            assert for_12h == pytest.approx(2 * rates["cache_creation_input_token_cost"]), name
    assert checked > 50
