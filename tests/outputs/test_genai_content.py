"""The shapes of `semantic-conventions-genai`, in its `model/gen-ai/*.json`."""

import json

import pytest

from asgi_recorder import Record
from asgi_recorder._outputs.genai_content import content_attributes

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
USER = {"role": "user", "content": "hi"}


def content(api, request, reply=None, **fields):
    record = Record(id="r", api=api, request=json.dumps(request), response=reply and json.dumps(reply), **fields)
    return {name.removeprefix("gen_ai."): json.loads(value) for name, value in content_attributes(record).items()}


def text(words):
    return [{"type": "text", "content": words}]


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("messages", {"system": "rules", "messages": [USER]}),
        ("messages", {"system": [{"type": "text", "text": "rules"}], "messages": [USER]}),
        ("responses", {"instructions": "rules", "input": "hi"}),
        ("gemini", {"systemInstruction": {"parts": [{"text": "rules"}]}, "contents": [{"parts": [{"text": "hi"}]}]}),
        ("bedrock", {"system": [{"text": "rules"}], "messages": [{"role": "user", "content": [{"text": "hi"}]}]}),
        ("ollama", {"system": "rules", "prompt": "hi"}),
    ],
)
def test_instructions_that_are_sent_apart_stand_apart(api, body):
    assert content(api, body) == {
        "system_instructions": text("rules"),
        "input.messages": [{"role": "user", "parts": text("hi")}],
    }


@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_in_the_history_stay_there(role):
    assert content("chat", {"messages": [{"role": role, "content": "rules"}]}) == {
        "input.messages": [{"role": "system", "parts": text("rules")}]
    }


@pytest.mark.parametrize(
    ("api", "tool"),
    [
        ("chat", {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}),
        ("responses", {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA, "strict": True}),
        ("messages", {"name": "f", "description": "d", "input_schema": SCHEMA, "cache_control": {}}),
        ("messages", {"type": "custom", "name": "f", "description": "d", "input_schema": SCHEMA}),
        ("gemini", {"functionDeclarations": [{"name": "f", "description": "d", "parameters": SCHEMA}]}),
    ],
)
def test_a_function_has_one_shape_in_every_api(api, tool):
    expected = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA}
    assert content(api, {"tools": [tool]})["tool.definitions"] == [expected]


def test_a_providers_own_tool_keeps_its_type():
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 3}, {"type": "code_interpreter"}]
    assert content("messages", {"tools": tools})["tool.definitions"] == [
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "code_interpreter", "name": "code_interpreter"},
    ]
    found = content("gemini", {"tools": [{"urlContext": {}, "functionDeclarations": [{"name": "f"}]}]})
    assert found["tool.definitions"] == [
        {"type": "urlContext", "name": "urlContext"},
        {"type": "function", "name": "f"},
    ]


def test_parts_of_each_kind():
    asked = [
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cut"}},
        {"type": "tool_result", "tool_use_id": "t0", "content": "rain"},
    ]
    said = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "t1", "name": "f", "input": {"n": 1}},
    ]
    request = {"messages": [{"role": "user", "content": asked}]}
    found = content("messages", request, {"content": said}, finish_reason="tool_use")
    media = [
        {"type": "uri", "modality": "image", "uri": "https://example.com/a.png"},
        {"type": "media", "modality": "image", "description": "image/png · cut"},
    ]
    assert found["input.messages"] == [
        {"role": "user", "parts": media},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "t0", "response": "rain"}]},
    ]
    parts = [
        {"type": "reasoning", "content": ""},
        {"type": "tool_call", "id": "t1", "name": "f", "arguments": {"n": 1}},
    ]
    assert found["output.messages"] == [{"role": "assistant", "parts": parts, "finish_reason": "tool_call"}]


def test_each_choice_is_one_message_with_its_own_ending():
    choices = [
        {"index": index, "message": {"role": "assistant", "content": reason}, "finish_reason": reason}
        for index, reason in enumerate(("stop", "length"))
    ]
    assert content("chat", {}, {"choices": choices}, finish_reason="stop")["output.messages"] == [
        {"role": "assistant", "parts": text(reason), "finish_reason": reason} for reason in ("stop", "length")
    ]


def test_a_failure_has_output_only_if_there_was_some():
    assert "output.messages" not in content("messages", {}, {"content": []}, state="failed", error="no")
    partial = content("messages", {}, {"content": [{"type": "text", "text": "a"}]}, state="failed", error="no")
    assert partial["output.messages"] == [{"role": "assistant", "parts": text("a"), "finish_reason": "error"}]
