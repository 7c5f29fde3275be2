import json

import pytest

from asgi_recorder._apis.turns import ToolCall, ToolResult, to_plain
from asgi_recorder._record.turns import turns_of
from tests.dialects.streams import body_after
from tests.support.apis import ASK_GEMINI, GEMINI, gemini_array, gemini_event, gemini_sse, record_of, replied, said


def folded(*events):
    path = f"{GEMINI}:streamGenerateContent"
    data = body_after(path, "text/event-stream", gemini_sse(events))[0]
    assert body_after(path, "application/json", gemini_array(events))[0] == data
    return json.loads(data)


def parts(*given):
    return folded(*map(gemini_event, given))["candidates"][0]["content"]["parts"]


def test_a_stream_is_what_the_call_gives_whole():
    events = [gemini_event({"text": "a"}), gemini_event({"text": "b"}, count=2, finish="STOP")]
    assert folded(*events) == gemini_event({"text": "ab"}, count=2, finish="STOP")


def test_thoughts_text_and_calls_stay_apart_and_keep_their_signatures():
    call = {"functionCall": {"name": "f", "args": {"x": 1}}, "thoughtSignature": "s2"}
    thoughts = [{"text": text, "thought": True} for text in "ab"]
    assert parts(*thoughts, {"text": "c"}, {"text": "", "thoughtSignature": "s1"}, call, call, {"text": "d"}) == [
        {"text": "ab", "thought": True},
        {"text": "c", "thoughtSignature": "s1"},
        call,
        call,
        {"text": "d"},
    ]


def test_arguments_that_vertex_streams_are_put_together():
    def pieces(*given):
        return {"functionCall": {"partialArgs": list(given), "willContinue": True}}

    assert parts(
        {"functionCall": {"name": "f", "willContinue": True}},
        pieces({"jsonPath": "$.city", "stringValue": "Os", "willContinue": True}),
        pieces({"jsonPath": "$.city", "stringValue": "lo"}, {"jsonPath": "$.days[0].n", "numberValue": 2}),
        {"functionCall": {}},
    ) == [{"functionCall": {"name": "f", "args": {"city": "Oslo", "days": [{"n": 2}]}}}]


def test_candidates_are_folded_by_their_index():
    def event(index, text):
        return {"candidates": [{"index": index, "content": {"parts": [{"text": text}]}}]}

    candidates = folded(*[event(1, "b"), event(0, "a")] * 5)["candidates"]
    assert [one["content"]["parts"] for one in candidates] == [[{"text": "aaaaa"}], [{"text": "bbbbb"}]]


async def test_the_wrapped_bodies_of_gemini_cli_are_read():
    request = {"model": "gemini-2.5-pro", "request": ASK_GEMINI | {"session_id": "run-1"}}
    events = [{"response": gemini_event({"text": text}, finish="STOP"), "traceId": "t"} for text in "ab"]
    record = await record_of("/v1internal:streamGenerateContent?alt=sse", request, *gemini_sse(events))
    assert (record.api, record.model, record.run_id, said(record)) == ("gemini", "gemini-2.5-pro", "run-1", "ab")
    assert record.tokens["input"] == 3
    assert json.loads(record.response)["traceId"] == "t"
    assert [turn.role for turn in turns_of(record)] == ["user", "assistant"]


@pytest.mark.parametrize(
    "spell", [str, lambda text: text.replace("nC", "n_c").replace("nR", "n_r").replace("mI", "m_i")]
)
async def test_a_history_in_either_spelling_gives_turns(spell):
    request = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            *ASK_GEMINI["contents"],
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"error": "no"}}}]},
        ],
    }
    reply = gemini_event({"functionCall": {"name": "g"}}, finish="STOP")
    record = await record_of(f"{GEMINI}:generateContent", spell(json.dumps(request)).encode(), reply)
    turns = turns_of(record)
    assert [turn["role"] for turn in to_plain(turns)] == ["system", "user", "assistant", "tool", "assistant"]
    assert isinstance(result := turns[3].parts[0], ToolResult) and (result.name, result.is_error) == ("f", True)
    assert [(call.name, call.arguments) for call in replied(record, ToolCall)] == [("g", "{}")]


async def test_without_bodies_an_error_keeps_its_status_as_its_type():
    error = {"error": {"code": 429, "message": "Quota of ada", "status": "RESOURCE_EXHAUSTED"}}
    options = {"record_bodies": False}
    record = await record_of(f"{GEMINI}:generateContent", ASK_GEMINI, error, status=429, options=options)
    assert json.loads(record.error) == {"error": {"type": "RESOURCE_EXHAUSTED", "code": 429}}
