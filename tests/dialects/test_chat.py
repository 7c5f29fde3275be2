import json

import pytest

from asgi_recorder._apis import dialect_named, facts
from asgi_recorder._apis.base import Facts
from tests.dialects.streams import DONE, call, chunk, deltas, fold, message, sse, text

USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}


def reply(*events, api="chat"):
    return fold(api, sse(*events)).reply()


def calls(*events):
    return [(one["id"], *one["function"].values()) for one in message(*events)["tool_calls"]]


def test_a_last_chunk_without_choices_keeps_text_finish_reason_and_usage():
    folder = fold("chat", sse(text("a"), text("b"), chunk(finish="stop"), {"choices": [], "usage": USAGE}, DONE))
    assert folder.signals.closed
    assert folder.reply() == {
        "id": "c1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [
            {"index": 0, "message": {"role": "assistant", "content": "ab"}, "logprobs": None, "finish_reason": "stop"}
        ],
        "usage": USAGE,
    }


def test_an_abandoned_stream_keeps_its_text_and_has_no_usage():
    folder = fold("chat", sse(*map(text, "abc")))
    assert folder.reply()["choices"][0]["message"]["content"] == "abc"
    assert not folder.signals.closed
    assert facts(dialect_named("chat"), folder.reply()) == Facts("m")


def test_choices_are_folded_apart():
    events = [text("b", index="1"), text("a"), text("B", index=1, finish="length"), text("A", finish="stop"), DONE]
    found = [(one["index"], one["message"]["content"], one["finish_reason"]) for one in reply(*events)["choices"]]
    assert found == [(0, "aA", "stop"), (1, "bB", "length")]


@pytest.mark.parametrize(
    "indexes", [[None] * 4, [-1] * 4, [1] * 4, [0, 1, 2, 3], [1, 2, 3, 4], [0, 0, 1, 1], [0, 1, 1, 0]]
)
def test_an_index_that_does_not_number_choices_gives_one_choice(indexes):
    events = [text(letter, index=index) for letter, index in zip("abc", indexes, strict=False)]
    (choice,) = reply(*events, chunk(index=indexes[3], finish="stop"), DONE)["choices"]
    assert (choice["index"], choice["message"]["content"], choice["finish_reason"]) == (0, "abc", "stop")


def test_choices_cut_off_before_they_all_finish_stay_apart():
    assert len(reply(text("a"), text("b", index=1, finish="stop"))["choices"]) == 2
    assert len(reply(text("a", finish="stop"), text("b", index=1), DONE)["choices"]) == 2


TWO_CALLS = {
    "interleaved": [
        *(call(0, "a", "f", ""), call(1, "b", "g", "")),
        *(call(0, arguments='{"x"'), call(1, arguments='{"y"'), call(0, arguments=":1}"), call(1, arguments=":2}")),
    ],
    "no index": [call(None, "a", "f", '{"x"'), call(arguments=":1}"), call(None, "b", "g", '{"y":2}')],
    "index -1": [call(-1, "a", "f", '{"x"'), call(-1, arguments=":1}"), call(-1, "b", "g", '{"y":2}')],
    "index as text": [call("1", "a", "f", '{"x"'), call("2", "b", "g", '{"y":2}'), call("1", arguments=":1}")],
    "index always 0": [call(0, "a", "f", '{"x"'), call(0, "b", "g", '{"y":2}'), call(0, "a", arguments=":1}")],
    "index moves": [
        call(0, "a", "f", '{"x":1}'),
        call(0, "b", "g", ""),
        call(1, arguments='{"y"'),
        call(2, "", "", ":2}"),
    ],
    "id and name repeat": [call(0, "a", "f", '{"x"'), call(0, "a", "f", ":1}"), call(1, "b", "g", '{"y":2}')],
    "id changes": [
        call(0, "a", "f", '{"x"'),
        call(0, "c", None, ":"),
        call(0, "d", "f", "1}"),
        call(1, "b", "g", '{"y":2}'),
    ],
    "objects": [call(0, "a", "f", {"x": 1}), call(1, "b", "g", {"y": 2})],
    "placeholder": [call(0, "a", "f", "{}"), call(0, arguments='{"x":1}'), call(1, "b", "g", '{"y":2}')],
    "sent again": [call(0, "a", "f", '{"x":1}'), call(1, "a", "f", '{"x": 1}'), call(2, "b", "g", '{"y":2}')],
    "late name": [call(0, "a"), call(0, name="f"), call(0, arguments='{"x":1}'), call(1, "b", "g", '{"y":2}')],
    "empty entries": [call(0, "", "", ""), call(0, "a", "f", '{"x":1}'), call(1, "b", "g", '{"y":2}'), call(5, "", "")],
}


@pytest.mark.parametrize("events", TWO_CALLS.values(), ids=TWO_CALLS)
def test_each_tool_call_gets_its_own_fragments(events):
    assert calls(*events) == [("a", "f", '{"x":1}'), ("b", "g", '{"y":2}')]


@pytest.mark.parametrize(("index", "id"), [(0, ""), (None, ""), (0, "same")])
def test_calls_of_one_tool_stay_apart_without_ids_of_their_own(index, id):
    events = [call(index, id, "f", '{"x":1}'), call(index, id, "f", '{"x":2}')]
    assert calls(*events) == [(id, "f", '{"x":1}'), (id, "f", '{"x":2}')]


def test_calls_without_arguments_stay_apart():
    assert calls(call(0, "a", "f", ""), call(0, "b", "f", "")) == [("a", "f", ""), ("b", "f", "")]


def test_a_name_in_fragments_is_joined():
    assert calls(call(0, "a", "get_"), call(0, name="time"), call(0, arguments="{}")) == [("a", "get_time", "{}")]


def test_a_tool_call_keeps_its_extras_and_a_custom_one_its_input():
    extra = {"google": {"thought_signature": "sig"}}
    first = {"index": 1, "id": "b", "type": "custom", "custom": {"name": "sh", "input": "l"}}
    more = {"index": 1, "custom": {"input": "l"}}
    found = message(call(0, "a", "f", "{}", extra_content=extra), *(chunk({"tool_calls": [c]}) for c in (first, more)))
    assert found["tool_calls"] == [
        {"id": "a", "type": "function", "extra_content": extra, "function": {"name": "f", "arguments": "{}"}},
        {"id": "b", "type": "custom", "custom": {"name": "sh", "input": "ll"}},
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "reasoning_text", "thinking", "refusal"])
def test_reasoning_and_refusals_are_kept_apart_and_count_as_a_token(key):
    assert fold("chat", sse(chunk({key: "a"}))).signals.has_token
    assert message(*[chunk({key: "a"})] * 5, text("b")) == {"role": "assistant", "content": "b", key: "aaaaa"}


def test_roles_pings_and_empty_deltas_are_not_tokens():
    empty = {"role": "assistant", "content": "", "reasoning": None, "tool_calls": [], "audio": {"id": "a"}}
    assert not fold(
        "chat", sse(b": ping\n\n", chunk(empty), call(0, "", "", ""), chunk(finish="stop"), DONE)
    ).signals.has_token


@pytest.mark.parametrize("event", [call(0, "a", "f"), chunk({"audio": {"data": "AAAA"}}), text([{"text": "a"}])])
def test_tool_calls_audio_and_parts_are_tokens(event):
    assert fold("chat", sse(event)).signals.has_token


def test_reasoning_details_join_by_type_and_index_and_encrypted_ones_stay_whole():
    details = [
        {"type": "reasoning.text", "index": 0, "text": "a", "format": "v1"},
        {"type": "reasoning.text", "index": 0, "text": "a", "format": "v1", "signature": "s"},
        {"type": "reasoning.encrypted", "index": 0, "data": "x"},
        {"type": "reasoning.encrypted", "index": 0, "data": "y"},
    ]
    found = message(*(chunk({"reasoning_details": [detail]}) for detail in details))
    assert found["reasoning_details"] == [{**details[1], "text": "aa"}, *details[2:]]


@pytest.mark.parametrize("beside_signature", ["", "ab"])
def test_a_signature_ends_a_thinking_block(beside_signature):
    pieces = [("a", ""), ("b", None), (beside_signature, "s"), ("c", "")]
    blocks = [{"type": "thinking", "thinking": thought, "signature": signature} for thought, signature in pieces]
    found = message(*(chunk({"thinking_blocks": [block]}) for block in blocks))["thinking_blocks"]
    assert [(block["thinking"], block["signature"]) for block in found] == [("ab", "s"), ("c", "")]


def test_content_may_switch_between_text_and_parts():
    def thought(words):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": words}]}

    found = message(text("a"), text([thought("b")]), text([thought("c")]), text([]), text("d"), text("e"))
    assert found["content"] == [{"type": "text", "text": "a"}, thought("bc"), {"type": "text", "text": "de"}]


def test_an_unknown_string_is_a_label_while_it_repeats_and_else_text():
    found = message(*(chunk({"agent": "x", "note": piece, "role": "assistant"}) for piece in "aab"))
    assert (found["agent"], found["note"], found["role"]) == ("x", "aab", "assistant")


def test_the_first_role_stands():
    assert message(*(chunk({"role": role}) for role in ("", "assistant", "tool", None)))["role"] == "assistant"


def test_annotations_count_once_whether_added_or_repeated():
    lists = [[{"url": "a"}], [{"url": "a"}, {"url": "b"}], [{"url": "c"}]]
    assert message(*(chunk({"annotations": items}) for items in lists))["annotations"] == [{"url": u} for u in "abc"]


def test_per_token_lists_are_appended():
    (choice,) = reply(*[text("a", logprobs={"content": [{"token": "a"}], "refusal": None}, token_ids=[7])] * 5)[
        "choices"
    ]
    assert choice["logprobs"] == {"content": [{"token": "a"}] * 5, "refusal": None}
    assert choice["token_ids"] == [7] * 5


def test_the_first_identity_and_the_latest_extras_win_and_placeholders_never_do():
    found = reply(
        {**text("a"), "id": "", "model": "", "created": 0, "x": {"a": 1, "b": 1}, "citations": ["u"]},
        {**text("b", finish="stop"), "usage": USAGE, "x": {"b": 2}, "citations": ["u", "v"]},
        {**chunk(finish=""), "id": "c2", "usage": dict.fromkeys(USAGE, 0), "x": None, "citations": []},
    )
    assert (found["id"], found["model"], found["created"]) == ("c1", "m", 1)
    assert (found["usage"], found["x"], found["citations"]) == (USAGE, {"a": 1, "b": 2}, ["u", "v"])
    assert found["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "last", [chunk(usage=USAGE), chunk({"usage": USAGE}), {**chunk(), "x_groq": {"usage": USAGE}}, {"usage": USAGE}]
)
def test_usage_is_found_in_odd_places(last):
    assert reply(text("a"), last)["usage"] == USAGE


@pytest.mark.parametrize(
    "events",
    [
        [text("a", message={"content": "a"}), text("b", message={"content": "ab"})],
        [text("a", message={"content": "a"}), text("b", message={"content": "b"})],
        [text("a"), text("b"), {"choices": [{"message": {"content": "ab"}}]}],
        [{"choices": [{"message": {"content": content}}]} for content in ("a", "ab")],
        [{"choices": [{"text": content, "delta": {"content": content}}]} for content in "ab"],
    ],
)
def test_text_that_is_sent_twice_counts_once(events):
    assert message(*events)["content"] == "ab"


def test_surrogate_halves_in_separate_deltas_make_one_character():
    data = sse(*map(text, "abc\ud83d\ude00d\udc00"), ascii=True)
    assert fold("chat", data).reply()["choices"][0]["message"]["content"] == "abc😀d\ufffd"
    assert "".join(delta[1] for delta in deltas("chat", data)) == "abc😀d\ufffd"


def test_live_deltas_name_their_kind_choice_and_call():
    thought = chunk({"reasoning": "r", "reasoning_details": [{"type": "reasoning.text", "text": "r"}]})
    data = sse(
        thought, thought, text("a", index=1), call(3, "a", "f", ""), call(3, "a", "f", "{"), call(3, None, None, "}")
    )
    assert deltas("chat", data) == [
        *[("reasoning", "r", 0, 0, None)] * 2,
        ("text", "a", 1, 0, None),
        ("tool", "", 0, 0, "f"),
        ("tool", "{", 0, 0, None),
        ("tool", "}", 0, 0, None),
    ]


def test_completions_join_text_and_logprobs():
    events = [{"choices": [{"text": piece, "logprobs": {"tokens": [piece]}}]} for piece in "ab"]
    assert reply(*events, {"choices": [{"finish_reason": "stop"}]}, api="completions") == {
        "object": "text_completion",
        "choices": [{"index": 0, "text": "ab", "logprobs": {"tokens": ["a", "b"]}, "finish_reason": "stop"}],
    }


def test_llama_cpps_own_completions_are_folded():
    last = {"content": "", "tokens": [], "stop": True, "stop_type": "eos", "tokens_evaluated": 3, "tokens_predicted": 2}
    folder = fold("completions", sse(*({"content": piece, "tokens": [1], "stop": False} for piece in "ab"), last))
    assert folder.reply() == {**last, "content": "ab", "tokens": [1, 1]}
    assert folder.signals.closed
    found = facts(dialect_named("completions"), folder.reply())
    assert (found.model, found.usage, found.finish_reason) == (None, {"input_tokens": 3, "output_tokens": 2}, "eos")


@pytest.mark.parametrize(
    ("frame", "error"),
    [
        (b'data: {"error": {"message": "no"}}\n\n', {"error": {"message": "no"}}),
        (b'data: {"error": "no", "error_type": "t"}\n\n', {"error": "no", "error_type": "t"}),
        (b'{"error": {"message": "no"}}', {"error": {"message": "no"}}),
        (b'data: [{"error": {"message": "no"}}]\n\n', {"error": {"message": "no"}}),
        (b'data: {"object": "error", "message": "no"}\n\n', {"object": "error", "message": "no"}),
        (b'event: error\ndata: {"message": "no"}\n\n', {"message": "no"}),
        (b"event: error\ndata: no\n\n", {"error": {"message": "no"}}),
        (b'error: {"code": 500}\n\n', {"code": 500}),
        (sse({**chunk(finish="error"), "error": {"code": 502}}), {"error": {"code": 502}}),
        (sse(chunk(finish="error", error={"code": 502})), {"error": {"code": 502}}),
        (sse({**chunk(), "base_resp": {"status_code": 1002}}), {"error": {"status_code": 1002}}),
    ],
)
def test_an_error_is_reported_apart_from_the_text_before_it(frame, error):
    folder = fold("chat", sse(text("a"), frame))
    assert json.loads(folder.signals.error) == error
    assert folder.reply()["choices"][0]["message"]["content"] == "a"


def test_an_empty_error_field_is_no_error():
    assert fold("chat", sse({**text("a"), "error": None, "base_resp": {"status_code": 0}})).signals.error is None
