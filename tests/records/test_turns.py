"""`GET {path}/{id}/turns`."""

import asyncio
import base64
import json

import pytest

from tests.exports.test_transcript import CHAT, MESSAGES, RESPONSES
from tests.support.asgi import call, chunk, frame, get, host, listed, question, recorded
from tests.support.parts import shared
from tests.support.servers import eventually


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


async def turns(request, *reply, path="/v1/chat/completions", query="", status=200, content_type=None, **options):
    _, app = recorded(host(*map(as_bytes, reply), status=status, content_type=content_type), **options)
    await call(app, target=path, body=as_bytes(request))
    (record,) = await listed(app)
    return (await get(app, f"/{record['id']}/turns{query}")).json()


def text(words, *citations):
    return {"type": "text", "text": words, "citations": list(citations)}


def parts(found, kind):
    return [part for turn in found for part in turn["parts"] if part["type"] == kind]


@pytest.mark.parametrize(
    ("path", "body", "reply"),
    [
        ("/v1/chat/completions", CHAT, {"choices": [{"message": {"content": "Yes"}}]}),
        ("/v1/messages", MESSAGES, {"content": [{"type": "text", "text": "Yes"}]}),
        ("/v1/responses", RESPONSES, {"output": [{"role": "assistant", "content": [{"text": "Yes"}]}]}),
    ],
)
async def test_every_api_has_the_same_turns(path, body, reply):
    made = {"type": "tool_call", "id": "c1", "name": "weather", "arguments": '{"city":"Oslo"}', "details": ""}
    result = {"type": "tool_result", "id": "c1", "name": "weather", "is_error": False, "parts": [text("wet")]}
    assert [(turn["source"], turn["role"], turn["parts"]) for turn in await turns(body, reply, path=path)] == [
        ("request", "system", [text("Be brief")]),
        ("request", "user", [text("Rain?")]),
        ("request", "assistant", [{"type": "reasoning", "text": "Ask"}, made]),
        ("request", "tool", [result]),
        ("response", "assistant", [text("Yes")]),
    ]


NUMBERS = '{"20":1234567890123456789,"3":10.0,"a":1.10,"b":1E5,"c":123456789012345678901234567890,"d":-0,"e":1e999}'


async def test_numbers_stay_digit_for_digit_and_keys_in_order():
    block = f'{{"type":"tool_use","id":"c","name":"f","input":{NUMBERS}}}'
    request = f'{{"seed":12345678901234567890123,"top_p":0.90,"messages":[{{"role":"assistant","content":[{block}]}}]}}'
    events = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "d", "name": "f"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": NUMBERS}},
    ]
    found = await turns(request.encode(), *map(frame, events), path="/v1/messages", query="?settings=true")
    assert [part["arguments"] for part in parts(found, "tool_call")] == [NUMBERS, NUMBERS]
    assert [(part["name"], part["json"]) for part in found[0]["parts"]] == [
        ("seed", "12345678901234567890123"),
        ("top_p", "0.90"),
    ]


async def test_settings_and_tools_come_only_on_request():
    assert "settings" not in [turn["role"] for turn in await turns(CHAT | {"n": 2})]
    first, *_ = await turns(CHAT | {"n": 2}, query="?settings=true")
    assert (first["role"], [(part["type"], part["name"]) for part in first["parts"]]) == (
        "settings",
        [("setting", "n"), ("tool_definition", "weather")],
    )


async def test_each_result_has_the_name_of_its_own_call_and_says_whether_it_failed():
    def step(name, is_error):
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "0", "name": name, "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "0", "is_error": is_error}, "Go on"]},
        ]

    found = await turns({"messages": step("read", True) + step("write", False)}, path="/v1/messages")
    assert [(part["name"], part["is_error"]) for part in parts(found, "tool_result")] == [
        ("read", True),
        ("write", False),
    ]
    assert [turn["role"] for turn in found[:3]] == ["assistant", "tool", "user"]


@pytest.mark.parametrize("id", ["0", ""])
async def test_parallel_calls_with_one_id_are_answered_in_order(id):
    def calls(*names):
        return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": name}} for name in names]}

    result = {"role": "tool", "tool_call_id": id, "content": "ok"}
    unanswered = [calls("never"), {"role": "user", "content": "Stop"}]
    found = await turns({"messages": [*unanswered, calls("a", "b"), result, result, calls("c"), result, result]})
    assert [part["name"] for part in parts(found, "tool_result")] == ["a", "b", "c", "c"]


def shell(**outcome):
    return {"type": "shell_call_output", "status": "completed", "output": [{"stdout": "said", "outcome": outcome}]}


@pytest.mark.parametrize(
    ("item", "is_error", "shown"),
    [
        ({"type": "apply_patch_call_output", "status": "failed", "output": "said"}, True, "said"),
        ({"type": "function_call_output", "status": "incomplete", "output": "x"}, False, "incomplete"),
        ({"type": "function_call_output", "error": "said"}, True, "said"),
        ({"type": "function_call_output", "output": "x", "error": "said"}, True, "said"),
        ({"type": "mcp_call", "name": "f", "error": "no", "output": "x"}, True, "no"),
        ({"type": "web_search_call", "id": "said", "status": "failed"}, True, "said"),
        ({"type": "program_output", "result": "said", "status": "completed"}, False, "said"),
        (shell(type="exit", exit_code=0), False, "said"),
        (shell(type="exit", exit_code=2), True, "said"),
        (shell(type="timeout"), True, "said"),
        ({"type": "x_tool_result", "content": {"type": "code_execution_result", "return_code": 7}}, True, "7"),
    ],
)
async def test_a_tool_that_failed_says_so_and_why(item, is_error, shown):
    (result,) = parts(await turns({"input": [item]}, path="/v1/responses"), "tool_result")
    assert result["is_error"] is is_error
    assert shown in json.dumps(list(result.values()))


@pytest.mark.parametrize(
    ("settings", "vector", "dimensions"),
    [
        ({}, [0.5] * 9, 9),
        ({}, base64.b64encode(bytes(40)).decode(), 10),
        ({"output_dtype": "int8"}, base64.b64encode(bytes(40)).decode(), 40),
        ({"output_dtype": "ubinary"}, base64.b64encode(bytes(40)).decode(), None),
        ({}, "AAAA", None),
        ({}, "AAAAAAAA...[truncated 80 chars]AAAAAAAA", None),
    ],
)
async def test_the_dimensions_of_an_embedding_are_right_or_absent(settings, vector, dimensions):
    found = await turns({"input": "a"} | settings, {"data": [{"embedding": vector}]}, path="/v1/embeddings")
    assert parts(found, "embedding")[0].get("dimensions") == dimensions


async def test_names_choices_and_errors():
    choices = [{"index": 0, "text": "a"}, {"index": 1, "text": "b", "finish_reason": "length"}]
    asked, _, second = await turns(
        {"messages": [{"role": "user", "name": "ada", "content": "x"}]}, {"choices": choices}
    )
    assert (asked["name"], second["choice"], second["finish_reason"]) == ("ada", 1, "length")
    error = {"error": {"message": "Too long.", "type": "invalid", "code": 400, "n_ctx": 64}}
    assert (await turns(question(), error, status=400))[-1] == {
        "role": "error",
        "source": "response",
        "parts": [{"type": "error", "message": "Too long.", "codes": ["invalid", "400"], "details": '{"n_ctx":64}'}],
    }


async def test_what_has_no_known_shape_is_kept():
    assert [turn["parts"] for turn in await turns(b"{oops \\ud800", {"verdict": "\ud800"})] == [
        [{"type": "raw", "text": "{oops \\ud800"}],
        [{"type": "data", "name": "", "text": '{"verdict":"\ufffd"}'}],
    ]


@pytest.mark.parametrize(
    ("name", "kind", "holds"),
    [
        ("messages-anthropic-tool-input-cut", "tool_call", lambda part: not part["arguments"].endswith("}")),
        ("chat-perplexity-crlf-no-done", "text", lambda part: "https://" in str(part["citations"])),
        ("chat-openrouter-annotations", "text", lambda part: part["citations"] and part["citations"][0]["url"]),
        ("messages-anthropic-document-citations", "text", lambda part: part["citations"]),
        ("chat-openrouter-reasoning-signature", "reasoning", lambda part: part["text"]),
    ],
)
async def test_real_replies_keep_cut_arguments_citations_and_reasoning(name, kind, holds):
    case = json.loads((shared("traffic") / f"{name}.json").read_text("utf-8"))
    found = await turns(b"", case["response"].encode(), path=case["path"], content_type=case["content_type"])
    assert any(map(holds, parts(found, kind)))


@pytest.mark.parametrize(("options", "shown"), [({}, ["hi", "so far"]), ({"redact": lambda record: record}, [])])
async def test_an_exchange_in_flight_has_its_turns_so_far_unless_redact_is_yet_to_run(options, shown):
    finish = asyncio.Event()
    _, app = recorded(host(chunk("so far"), finish.wait), **options)
    task = asyncio.create_task(call(app))
    (record,) = await eventually(lambda: listed(app))
    assert [part["text"] for part in parts((await get(app, f"/{record['id']}/turns")).json(), "text")] == shown
    finish.set()
    await task


async def test_the_route_is_guarded_and_refuses_as_the_others_do():
    _, app = recorded(allow_local=False, token="t")
    await call(app)
    allowed = {"authorization": "Bearer t"}
    id = (await get(app, headers=allowed)).json()[0]["records"][0]["id"]
    routes = [f"/{id}/turns", f"/{id}/turns?settings=maybe", "/gone/turns", f"/{id}/other", f"/{id}/turns/x"]
    assert [(await get(app, route, headers=allowed)).status for route in routes] == [200, 400, 404, 404, 404]
    assert (await get(app, routes[0])).status == 401


@pytest.mark.parametrize(
    ("path", "asked", "names"),
    [
        (
            "/v1internal:generateContent",
            {"project": "p", "request": {"contents": ["a"], "labels": {}}},
            ["project", "labels"],
        ),
        (
            "/model/m/converse",
            {"messages": [{"role": "user", "content": "a"}], "toolConfig": {"tools": [], "toolChoice": {"any": {}}}},
            ["toolChoice"],
        ),
    ],
)
async def test_settings_are_taken_out_of_what_wraps_them(path, asked, names):
    found = await turns(asked, path=path, query="?settings=true")
    assert [part["name"] for part in parts(found, "setting")] == names


async def test_googles_status_is_among_an_errors_codes():
    error = {"error": {"code": 429, "message": "Slow down", "status": "RESOURCE_EXHAUSTED"}}
    (found,) = parts(await turns(CHAT, error, status=429), "error")
    assert found["codes"] == ["429", "RESOURCE_EXHAUSTED"]
