import json
import random

import pytest

from asgi_recorder import Record
from asgi_recorder._build.errors import error_message
from asgi_recorder._exports.figures import overview
from asgi_recorder._exports.transcript import transcript
from tests.support.asgi import call, host, recorded
from tests.support.parts import shared

CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
CHAT = {
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "messages": [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Ask", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "wet"},
    ],
}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief"}],
    "tools": [{"name": "weather"}],
    "messages": [
        {"role": "user", "content": "Rain?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Ask", "signature": "s"},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "wet"}]},
    ],
}
RESPONSES = {
    "instructions": "Be brief",
    "tools": [{"type": "function", "name": "weather"}],
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ask"}]},
        {"type": "function_call", "call_id": "c1", "id": "fc", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "wet"},
    ],
}


def asked(record):
    return transcript(record).get("Request", [])


def answered(record):
    return transcript(record).get("Reply", [])


def seen(parts):
    return [(part.title, json.loads(part.text) if part.is_json else part.text) for part in parts]


@pytest.mark.parametrize("body", [CHAT, MESSAGES, RESPONSES])
def test_every_api_gives_the_same_conversation(body):
    parts = dict(seen(asked(Record(id="r", request=json.dumps(body), annotations={"prompt": "<s>Rain?"}))))
    assert parts.pop("tool definition: weather")["name"] == "weather"
    assert list(parts.items()) == [
        ("system", "Be brief"),
        ("user", "Rain?"),
        ("assistant: reasoning", "Ask"),
        ("assistant: calls weather (c1)", {"city": "Oslo"}),
        ("tool: result of weather (c1)", "wet"),
        ("templated prompt", "<s>Rain?"),
    ]


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        (
            {"choices": [{"text": "a"}, {"text": "b", "finish_reason": "length"}]},
            [("assistant choice 0", "a"), ("assistant choice 1", "b"), ("assistant choice 1: finish reason", "length")],
        ),
        ({"choices": [{"message": {"content": None, "refusal": "no"}}]}, [("assistant: refusal", "no")]),
        ({"content": [{"type": "text", "text": "a"}]}, [("assistant", "a")]),
        ({"output": [{"role": "assistant", "content": [{"type": "output_text", "text": "a"}]}]}, [("assistant", "a")]),
        ({"data": [{"embedding": [1, 2, 3, 4, 5, 6]}]}, [("embeddings", "[1,2,3,4,5,...] (6 values)")]),
        ({"data": [{"index": 3, "embedding": "AAAAAAAAAAA="}]}, [("embeddings", "3: AAAAAAAAAAA= (2 values)")]),
        ({"results": [1]}, [("response", {"results": [1]})]),
    ],
)
def test_replies(reply, parts):
    assert seen(answered(Record(id="r", response=json.dumps(reply)))) == parts


def test_what_is_not_json_is_shown_as_text():
    record = Record(id="r", request="{oops", response="half", error='{"error":{"message":"bad"}}')
    assert seen(asked(record) + answered(record)) == [
        ("request", "{oops"),
        ("response", "half"),
        ("error", {"error": {"message": "bad"}}),
    ]
    assert error_message(record.error) == "bad"


def test_any_value_in_any_place_still_gives_text():
    chance = random.Random(5)

    def spoiled(value):
        if chance.random() < 0.08:
            return chance.choice([None, 1, True, "x", [], {}, [[None]], {"type": 3}, 2**70, "\ud800"])
        if isinstance(value, dict):
            return {key: spoiled(item) for key, item in value.items()}
        return [spoiled(item) for item in value] if isinstance(value, list) else value

    reply = {"choices": [{"message": CHAT["messages"][2]}], "output": RESPONSES["input"], "data": [{"embedding": [1]}]}
    for body in [CHAT, MESSAGES, RESPONSES] * 500:
        record = Record(id="r", request=json.dumps(spoiled(body)), response=json.dumps(spoiled(reply)))
        assert all(type(part.text) is type(part.title) is str for part in asked(record) + answered(record))


def test_failed_results_cut_arguments_citations_names_and_exact_numbers_are_shown():
    request = """{"messages": [
        {"role": "user", "name": "ada", "content": "Go"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "f", "input": {"n": 1.10}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "is_error": true, "content": "no"}]}
    ]}"""
    cited = {"type": "text", "text": "So.", "citations": [{"title": "T", "url": "https://a.example"}]}
    cut = {"type": "tool_use", "id": "c2", "name": "f", "input": {}, "partial_json": '{"n": "Bu'}
    record = Record(id="r", request=request, response=json.dumps({"content": [cited, cut]}))
    assert [(part.title, part.text) for part in asked(record) + answered(record)] == [
        ("user (ada)", "Go"),
        ("assistant: calls f (c1)", '{\n  "n": 1.10\n}'),
        ("tool: failed result of f (c1)", "no"),
        ("assistant", "So."),
        ("assistant: citations", "T · https://a.example"),
        ("assistant: calls f (c2)", '{"n": "Bu'),
    ]


@pytest.mark.parametrize("end", ['\\n"}', "\\n", "\\n\\", "\\n\\u00"])
def test_a_file_in_a_call_is_also_given_as_text_even_if_it_was_cut_off(end):
    arguments = r'{"path": "C:\\new", "content": "def f():\n    print(\"caf\u00e9\")' + end
    reply = {"choices": [{"message": {"tool_calls": [{"function": {"name": "write", "arguments": arguments}}]}}]}
    assert [(part.title, part.text) for part in answered(Record(id="r", response=json.dumps(reply)))] == [
        ("assistant: calls write", arguments),
        ("assistant: content as text", 'def f():\n    print("café")\n'),
    ]


def test_the_overview_has_every_count_and_fact():
    tokens = {"input": 12_000, "cached": 9_000, "cache_write": 2, "output": 30, "reasoning": 4}
    facts = dict(overview(Record(id="r", tokens=tokens, origin="cli", headers={"anthropic-beta": "x", "a": "b"})))
    assert facts["Tokens"] == "12,000 input (75% cached), 30 output (4 reasoning)"
    assert (facts["Cache"], facts["Cost"]) == ("9,000 read, 2 written", "unknown")
    assert (facts["Origin"], facts["Headers"]) == ("cli", "anthropic-beta: x; a: b")


async def test_text_and_calls_of_real_providers_are_shown():
    checked = 0
    for path in sorted(shared("traffic").glob("*.json")):
        case = json.loads(path.read_text("utf-8"))
        reply = host(case["response"].encode(), status=case["status"], content_type=case["content_type"])
        recorder, app = recorded(reply)
        await call(app, target=case["path"], body=(case["request"] or "{}").encode())
        (record,) = await recorder.records()
        shown = "\n".join(f"{part.title}\n{part.text}" for part in answered(record))
        for pointer, value in case["expect"].items():
            if pointer.endswith(("/content", "/text", "/thinking", "/function/name")) and isinstance(value, str):
                assert value in shown or json.dumps(value, ensure_ascii=False) in shown, (path.name, pointer)
                checked += 1
    assert checked > 50
