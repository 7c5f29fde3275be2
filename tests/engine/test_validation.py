import random

import pytest
from starlette.testclient import TestClient

from gguf_engine import create_app
from tests.engine.harness import CHAT, CITY, COMPLETIONS, HI, WEATHER
from tests.engine.scripted import write_scripted

BASES = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "Hi"}}
STRICT = {"name": "a", "strict": True, "schema": {"properties": {"not": {"type": "array", "uniqueItems": True}}}}
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def unloaded(tmp_path_factory):
    """An engine that must refuse each request without loading a model."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("m", "other"):
        write_scripted(folder / f"{name}.gguf")
    with TestClient(create_app(folder, max_request_bytes=2**20)) as client:
        yield client
        assert {model["state"] for model in client.get("/health").json()["models"]} == {"unloaded"}


def refusal(client, path, body):
    response = client.post(path, json={"model": "m"} | BASES.get(path, {}) | body)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize("path", BASES)
@pytest.mark.parametrize(
    ("param", "value"),
    [
        *[("model", value) for value in (None, 5, "x" * 2000)],
        *[("temperature", value) for value in (-0.1, 2.1, "1", True)],
        *[("top_p", value) for value in (-0.1, 1.1)],
        *[("top_k", value) for value in (-2, 1.5, 2**31)],
        *[("n", value) for value in (0, 129)],
        *[("stop", value) for value in ("", [""], ["a"] * 65, [1], 5, "x" * 1001)],
        *[("logit_bias", value) for value in ({"cat": 1}, {"1": "x"}, [1], {"-1": 1})],
        ("min_p", 1.1),
        ("frequency_penalty", 2.1),
        ("presence_penalty", -2.1),
        ("repetition_penalty", 2.1),
        ("max_tokens", -1),
        ("stream", "yes"),
        ("seed", 2**70),
        ("stream_options", {"include_usage": True}),
        ("json_schema", "{not json"),
        ("metadata", {"a": 1}),
        ("min_tokens", 3),
        ("regex", "a+"),
        ("lora_path", "/adapter"),
        ("stop_token_ids", [2]),
        ("skip_special_tokens", False),
        ("n_predict", 5),
    ],
)
def test_a_bad_or_unsupported_field_is_named(unloaded, path, param, value):
    error = refusal(unloaded, path, {param: value})
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        *[({"prompt": value}, "prompt") for value in (None, [], 5, ["a", 1], [[]], [-1], [[1], "a"], [True])],
        ({"prompt": ["a"] * 100, "n": 100}, "prompt"),
        ({"logprobs": 6}, "logprobs"),
        ({"logprobs": True}, "logprobs"),
        ({"best_of": 21}, "best_of"),
        ({"best_of": 1, "n": 2}, "best_of"),
        ({"best_of": 2, "stream": True}, "best_of"),
        ({"suffix": "x", "echo": True}, "suffix"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"grammar": 'root ::= "a"', "response_format": {"type": "json_object"}}, "grammar"),
        ({"tools": [WEATHER]}, "tools"),
    ],
)
def test_the_rules_of_completions(unloaded, body, param):
    assert refusal(unloaded, COMPLETIONS, body)["param"] == param


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        *[({"messages": value}, "messages") for value in (None, [], "Hi", HI * 10_001)],
        ({"tools": [WEATHER] * 1001}, "tools"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [*HI, {"role": "robot", "content": "Hi"}]}, "messages[1].role"),
        *[({"messages": [{"role": "user", "content": value}]}, "messages[0].content") for value in (None, [], 5)],
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].name"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"top_logprobs": 0}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": ""}}}, "response_format.json_schema.name"),
        ({"response_format": {"type": "json_schema", "json_schema": STRICT}}, "response_format"),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": named("clock")}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": allowed("none", named("weather"))}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": allowed("auto", named("clock"))}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": allowed("auto", {"type": "mcp", "name": "weather"})}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0].type"),
        ({"tools": [WEATHER], "logprobs": True}, "logprobs"),
        ({"tools": [WEATHER], "grammar": 'root ::= "a"'}, "grammar"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
    ],
)
def test_the_rules_of_chats(unloaded, body, param):
    assert refusal(unloaded, CHAT, body)["param"] == param


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"input": ""}, "input"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/tokenize", {"text": "a"}, "content"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/v1/responses", {}, "input"),
        ("/v1/responses", {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ("/v1/responses", {"input": "a", "conversation": "conv_1"}, "conversation"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("/v1/responses", {"input": "a", "truncation": "middle"}, "truncation"),
        ("/v1/messages", {"messages": HI}, "max_tokens"),
        ("/v1/messages", {"messages": HI, "max_tokens": 1, "tool_choice": {"type": "any"}}, "tool_choice"),
    ],
)
def test_the_rules_of_the_other_routes(unloaded, path, body, param):
    assert refusal(unloaded, path, body)["param"] == param


def test_a_message_says_the_rule_and_the_value(unloaded):
    message = refusal(unloaded, CHAT, {"temperature": 3})["message"]
    assert message == "`temperature` must be less than or equal to 2, not 3."


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN is not a number"),
        (b"[1]", "must be a JSON object"),
        (b'{"a":' + b"[" * 101 + b"]" * 101 + b"}", "more than 100 levels"),
        (b"[" * 500_000, "more than 100 levels"),
    ],
    ids=range(7),
)
def test_a_body_that_is_not_a_json_object_is_refused(unloaded, content, cause):
    response = unloaded.post(CHAT, content=content, headers=JSON)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "json_parse_error")
    assert cause in response.json()["error"]["message"]


def test_a_form_post_is_refused_so_that_web_pages_cannot_send_one(unloaded):
    response = unloaded.post(COMPLETIONS, content='{"model":"m","prompt":"a"}', headers={"content-type": "text/plain"})
    assert response.status_code == 400
    assert "Content-Type: application/json" in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b" " * (2**20 + 1), iter([b" " * 2**19] * 3)], ids=["declared", "chunked"])
def test_a_body_over_the_limit_gets_413(unloaded, body):
    response = unloaded.post(CHAT, content=body, headers=JSON)
    assert response.status_code == 413
    assert "1048576" in response.json()["error"]["message"]


@pytest.mark.parametrize("name", ["absent", "../m", "m.gguf", "/etc/passwd", "owner/repo:Q4_K_M"])
def test_a_request_can_pick_only_a_configured_model(unloaded, name):
    response = unloaded.post(COMPLETIONS, json={"model": name, "prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "m, other" in response.json()["error"]["message"]


def test_wrong_routes_methods_and_headers_get_json_errors(unloaded):
    assert unloaded.post("/chat/completions").json()["error"]["code"] == "unknown_url"
    response = unloaded.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert unloaded.post(CHAT, headers={"x-correlation-id": "x" * 300}).json()["error"]["code"] == "invalid_header"
    assert unloaded.post(CHAT, headers={"x-correlation-id": "mine"}).headers["x-correlation-id"] == "mine"


@pytest.mark.parametrize(
    "body",
    [
        {"top_p": 0},
        {"top_k": 0},
        {"top_k": -1, "repetition_penalty": 0, "min_tokens": 0, "stop": []},
        {"best_of": 1, "n": 1, "stream": True},
        {"best_of": 0},
        {"seed": -(2**63), "user": "u1", "skip_special_tokens": True},
        dict.fromkeys(["echo", "stream", "n", "stop", "logprobs", "suffix", "top_p", "stream_options", "regex"]),
    ],
)
def test_what_openai_accepts_is_accepted(scripted, body):
    response = scripted.post(COMPLETIONS, prompt="Hi", temperature=0, **body)
    assert response.status_code == 200
    assert "Hello" in response.text
    assert "x-ignored-parameters" not in response.headers


def test_an_unknown_field_is_accepted_and_named_in_a_header(scripted):
    response = scripted.post(CHAT, messages=HI, **{"temprature": 0, "a\r\nb": 1})
    assert response.status_code == 200
    assert response.headers["x-ignored-parameters"] == "temprature, a%0D%0Ab"


def test_half_an_emoji_in_a_request_is_replaced(scripted):
    response = scripted.http.post(COMPLETIONS, content=rb'{"model":"m","prompt":"a\ud83d","echo":true}', headers=JSON)
    assert response.json()["choices"][0]["text"].startswith("a\ufffd")


CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
SCHEMA = {"type": "json_schema", "name": "a", "schema": CITY}
RICH_REQUESTS = {
    COMPLETIONS: {"prompt": ["a"], "echo": True, "logprobs": 1, "stop": ["x"], "logit_bias": {"9": 1}, "seed": 1},
    CHAT: {
        "messages": [
            *HI,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [WEATHER],
        "tool_choice": named("weather"),
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": []},
        ],
        "text": {"format": SCHEMA},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
        ],
        "system": "a",
        "tools": [{"name": "weather", "input_schema": CITY}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}
ODD_VALUES = [
    None,
    True,
    -1,
    2**63,
    1e300,
    "",
    "\0",
    "a",
    "#",
    [],
    [[]],
    ["a"],
    [None],
    {},
    {"type": []},
    {"$ref": "#"},
]


def spoil(value, rng):
    """A copy with one value somewhere in it replaced."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = spoil(copy[key], rng)
    return copy


@pytest.mark.parametrize("path", RICH_REQUESTS)
def test_a_spoiled_request_is_served_or_refused_and_never_breaks_anything(scripted, path):
    rng, statuses = random.Random(path), set()
    limit = {"max_output_tokens" if "responses" in path else "max_tokens": 2}
    for _ in range(150):
        key = rng.choice(list(RICH_REQUESTS[path]))
        body = RICH_REQUESTS[path] | {key: spoil(RICH_REQUESTS[path][key], rng)} | limit
        response = scripted.post(path, **body)
        assert response.status_code in (200, 400), (body[key], response.text)
        statuses.add(response.status_code)
    assert (statuses, scripted.model()["restarts"]) == ({200, 400}, 0)
