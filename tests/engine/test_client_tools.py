"""The tools, items and blocks that coding agents send, beyond plain functions and text."""

import json
import random

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gguf_engine import create_app
from gguf_engine._writers.response_calls import InputReader
from tests.engine.harness import CITY, FRANCE, HI, engine
from tests.engine.scripted import write_agent
from tests.support.servers import serve

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FORECAST = {"type": "function", "name": "forecast", "description": "Tomorrow", "parameters": CITY}
SKY = {"type": "namespace", "name": "mcp__sky", "description": "The sky", "tools": [FORECAST]}
PATCH = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk"}}
SHELL_OUTPUT = [{"stdout": "result", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
CREATE = {"type": "create_file", "path": "a", "diff": "+b"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "item", "output"),
    [
        (
            SKY,
            "forecast",
            {"city": "Rome"},
            {"type": "function_call", "name": "forecast", "namespace": "mcp__sky"},
            "result",
        ),
        (
            PATCH,
            "edit",
            {"input": 'a\n"b" 😀'},
            {"type": "custom_tool_call", "name": "edit", "input": 'a\n"b" 😀'},
            "result",
        ),
        (
            {"type": "shell"},
            "shell",
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            SHELL_OUTPUT,
        ),
        ({"type": "apply_patch"}, "apply_patch", CREATE, {"type": "apply_patch_call", "operation": CREATE}, "result"),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls"]},
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
            "result",
        ),
    ],
    ids=["namespace", "custom", "shell", "apply_patch", "local_shell"],
)
def test_a_call_comes_back_in_its_tools_shape_and_goes_back_in(tmp_path, tool, name, arguments, item, output):
    with engine(write_agent(tmp_path / "m.gguf", name, arguments), context_size=2048, parallel=1) as served:
        body = {"input": HI, "tools": [tool], "temperature": 0}
        lines = served.post(RESPONSES, stream=True, **body).text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        whole = served.answer(RESPONSES, **body)
        Response.model_validate(whole)
        for [call] in (whole["output"], [e["item"] for e in events if e["type"] == "response.output_item.done"]):
            assert call | item == call
        assert "".join(
            e["delta"] for e in events if "custom_tool_call_input.d" in e["type"] and "delta" in e
        ) == item.get("input", "")
        assert whole["tools"] == [tool]

        result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}
        answer = served.answer(RESPONSES, **body | {"input": [*HI, call, result]})
        assert answer["output"][0]["content"][0]["text"] == "It is sunny."
        written, _, rest = served.last_prompt().partition("<tool_call>")[2].partition("</tool_call>")
        assert json.loads(written) == {"name": name, "arguments": arguments}
        assert "result" in rest


def offered(served):
    return [json.loads(line)["function"] for line in served.last_prompt().split("<|im_end|>")[0].splitlines()[2:]]


def test_the_model_is_told_of_namespaces_and_grammars_and_tools_of_one_name_stay_apart(scripted):
    choice = {"type": "function", "name": "forecast", "namespace": "mcp__sky"}
    scripted.answer(RESPONSES, input="Hi", tools=[SKY, FORECAST, PATCH])
    plain, patch, inner = offered(scripted)
    assert (plain["name"], inner["name"]) == ("forecast", "mcp__sky__forecast")
    assert inner["description"] == "[In mcp__sky: The sky]\nTomorrow"
    assert patch["description"].endswith("lark grammar:\nstart: hunk")
    [call] = scripted.answer(RESPONSES, input="Hi", tools=[SKY, FORECAST], tool_choice=choice)["output"]
    assert (call["name"], call["namespace"]) == ("forecast", "mcp__sky")


def test_a_search_in_the_client_brings_deferred_tools(tmp_path):
    tools = [{"type": "tool_search", "execution": "client"}, FORECAST | {"name": "hidden", "defer_loading": True}]
    with engine(write_agent(tmp_path / "m.gguf", "tool_search", {"query": "sky"}), context_size=2048) as served:
        [call] = served.answer(RESPONSES, input=HI, tools=tools)["output"]
        assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "sky"})
        assert [tool["name"] for tool in offered(served)] == ["tool_search"]
        found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [SKY]}
        served.answer(RESPONSES, input=[*HI, call, found], tools=tools)
        assert [tool["name"] for tool in offered(served)] == ["tool_search", "forecast"]


def test_a_custom_tools_input_is_read_however_it_is_cut():
    rng, wanted = random.Random(0), 'a\\n\n"😀" é\\u0041\t😀'
    for _ in range(200):
        text, reader, read = json.dumps({"input": wanted}, ensure_ascii=rng.random() < 0.7), InputReader(), ""
        while text:
            cut = rng.randint(1, 9)
            read, text = read + reader.feed(text[:cut]), text[cut:]
        assert read + reader.rest() == wanted


def test_the_items_and_settings_of_codex_are_taken(scripted, smol):
    settings = {
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "truncation": "auto",
    }
    reply = smol.post(RESPONSES, input=FRANCE, max_output_tokens=8, temperature=0, client_metadata={}, **settings)
    assert "Paris" in reply.text and "x-ignored-parameters" not in reply.headers
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [SKY]},
        {
            "type": "agent_message",
            "author": "/root/a",
            "recipient": "/root",
            "content": [{"type": "input_text", "text": "Done"}],
        },
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "In short"}], "encrypted_content": "x"},
        {"type": "function_call", "call_id": "1", "name": "view_image", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    scripted.answer(RESPONSES, input=items, **settings)
    prompt = scripted.last_prompt()
    assert all(part in prompt for part in ("forecast", "from /root/a:\nDone", "In short", "image is left out"))
    assert prompt.endswith("<think>\n\n</think>\n\n")


def test_the_blocks_of_claude_code_are_taken(scripted):
    tools = [
        {"name": name, "input_schema": CITY, "defer_loading": name != "search"} for name in ("search", "a", "b", "c")
    ]
    notes = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Page"},
    }
    hit = {"type": "search_result", "title": "Title", "source": "wiki", "content": [{"type": "text", "text": "Found"}]}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "a"}, IMAGE, hit],
    }
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"type": "bash_20250124", "name": "bash"}},
        },
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    messages = [
        {"role": "user", "content": [notes]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]},
        {"role": "user", "content": [result, PDF]},
        {"role": "system", "content": changes, "output_config": {"effort": "low"}},
    ]
    scripted.answer(MESSAGES, messages=messages, tools=tools, max_tokens=1, thinking={"type": "adaptive"})
    assert [tool["name"] for tool in offered(scripted)] == ["a", "b", "bash"]
    wanted = ("Notes\nPage", "Title\nwiki\nFound", "image is left out", "document is left out", "search can no longer")
    assert [part for part in wanted if part not in scripted.last_prompt()] == []


@pytest.mark.parametrize(
    ("path", "body", "param", "name"),
    [
        (RESPONSES, {"tools": [FORECAST, {"type": "web_search"}]}, "tools[1].type", 'web_search = "disabled"'),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "a"}]}, "tools[0].type", "mcp"),
        (RESPONSES, {"tools": [{"type": "tool_search"}]}, "tools[0].execution", "tool_search"),
        (
            RESPONSES,
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "tools[0].environment",
            "shell",
        ),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type", "compaction"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tools[0].type",
            "web_search_20250305",
        ),
        (MESSAGES, {"messages": [{"role": "user", "content": [PDF]}]}, "messages[0].content[0].source", "document"),
    ],
)
def test_what_only_a_provider_can_run_or_read_is_refused_by_name(scripted, path, body, param, name):
    error = scripted.refusal(
        path, **({"input": "Hi"} if path == RESPONSES else {"messages": HI, "max_tokens": 1}) | body
    )
    assert (error["code"], error["param"], name in error["message"]) == ("unsupported_parameter", param, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_of_no_tokens_warms_the_cache(scripted, stream):
    body = {"model": "m", "system": f"{stream} is a long story. " * 9, "messages": HI, "max_tokens": 0}
    if stream:
        with scripted.anthropic.messages.stream(**body) as events:
            warming = events.get_final_message()
    else:
        warming = scripted.anthropic.messages.create(**body)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert warming.usage.input_tokens > 150
    assert scripted.anthropic.messages.create(**body | {"max_tokens": 1}).usage.input_tokens == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("library", ["none", "websockets-sansio"])
def test_a_websocket_gets_426_whether_or_not_the_server_speaks_them(model_file, library):
    with serve(create_app(model_file), ws=library, lifespan="off") as url, pytest.raises(InvalidStatus) as refused:
        connect(url.replace("http", "ws") + RESPONSES, proxy=None)
    assert refused.value.response.status_code == 426
