import json

import pytest

from asgi_recorder._apis import dialect_for_path
from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from tests.dialects.streams import DONE, LIMIT, fold, frame, message, sse, sse_folder, text

WORDS = ["你", "😀", "\u2028", "a", "b", "c"]
PLAIN = sse(*map(text, WORDS), DONE)
FRAMINGS = {
    "standard": PLAIN,
    "crlf": PLAIN.replace(b"\n", b"\r\n"),
    "cr": PLAIN.replace(b"\n", b"\r"),
    "byte-order mark": b"\xef\xbb\xbf" + PLAIN,
    "no space": PLAIN.replace(b"data: ", b"data:"),
    "comments and ids": PLAIN.replace(b"data: ", b": note\nid: 1\nretry: 5\nevent: message\ndata: "),
    "keep-alives": PLAIN.replace(b"\n\n", b"\n\n\ndata:\n\nevent: ping\ndata: 12:00\n\ndata: {}\n\n"),
    "no blank lines": PLAIN.replace(b"\n\n", b"\n"),
    "no line ends": PLAIN.replace(b"\n\n", b""),
    "no last line end": PLAIN.rstrip(),
    "json lines": PLAIN.replace(b"data: ", b"").replace(b"\n\n", b"\n"),
    "several data lines": PLAIN.replace(b'"choices":[', b'\ndata: "choices":[\ndata: ').replace(b"}]}", b"}\ndata: ]}"),
}


@pytest.mark.parametrize("data", FRAMINGS.values(), ids=FRAMINGS)
def test_careless_framing_folds_like_the_standard_one(data):
    folder = fold("chat", data)
    assert folder.reply()["choices"][0]["message"]["content"] == "".join(WORDS)
    assert UNKNOWN_KEY not in folder.reply()
    assert folder.signals.closed


def test_a_token_is_seen_without_waiting_for_a_blank_line():
    folder = sse_folder("chat", LIMIT)
    folder.feed(frame(text("a"))[:-1])
    assert folder.signals.has_token


CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SAID = {"role": "assistant", "content": "a", "tool_calls": [CALL]}
WHOLE = [
    {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": SAID, "logprobs": None, "finish_reason": "stop"}],
    },
    {"object": "response", "output": [{"type": "message", "content": [{"type": "output_text", "text": "a"}]}]},
    {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "a"}]}
    | {"stop_reason": "end_turn", "stop_sequence": None},
]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("whole", WHOLE)
def test_a_whole_reply_labelled_as_a_stream_stays_as_it_is(whole, indent):
    assert fold("other", json.dumps(whole, indent=indent).encode()).reply() == whole


def test_json_that_only_pythons_parser_takes_is_folded():
    lenient = b'data: {"choices": [{"delta": {"content": "a\tb\xff"}, "x": -Infinity}]}\n\n'
    assert message(lenient)["content"] == "a\tb\ufffd"


def test_unknown_and_cut_off_frames_survive_beside_the_reply():
    unknown = b'event: trace\ndata: {"step": 1}\n\ndata: words\n\ndata: {"broken\n\n'
    reply = fold("chat", sse(text("a"), unknown, text("b"), b'data: {"choices": [{"del')).reply()
    assert reply["choices"][0]["message"]["content"] == "ab"
    assert reply[UNKNOWN_KEY] == unknown.decode() + 'data: {"choices": [{"del\n\n'


def test_a_stream_of_no_known_shape_is_its_text():
    data = 'event: token\ndata: a\ndata: é\n\ndata: {"answers": []}\n\n'
    assert fold("chat", data.encode()).reply() == data


@pytest.mark.parametrize("data", [b"", b": ping\n\n", DONE, b'data: {"error": "no"}\n\n'])
def test_a_stream_without_content_has_no_reply(data):
    assert fold("chat", data).reply() is None


@pytest.mark.parametrize("api", ["completions", "responses", "messages", "embeddings", "other"])
def test_the_events_shape_outranks_the_path(api):
    assert fold(api, PLAIN).reply() == fold("chat", PLAIN).reply()


@pytest.mark.parametrize(
    "odd",
    [b'x","y', b'x","role":"user', b"x\\", b'x",["y', b'x"},"finish_reason":"stop","z":{"a":"', b"\\ud83d", b"\xff"],
)
def test_a_frame_that_only_resembles_its_neighbours_is_read_for_what_it_is(odd):
    run = sse(*[text("a")] * 5)
    reply = fold("chat", run + frame(text("?")).replace(b"?", odd) + run).reply()
    content = reply["choices"][0]["message"]["content"]
    assert content.startswith("aaaaa") and content.endswith("aaaaa")


@pytest.mark.parametrize("depth", [300, 1000, 100_000])
def test_deep_nesting_costs_no_text(depth):
    deep = frame({**text(""), "x": "?"}).replace(b'"?"', b"[" * depth + b"]" * depth)
    folder = sse_folder("chat", LIMIT)
    folder.feed(sse(text("a"), deep, deep, text("b")))
    assert folder.reply()["choices"][0]["message"]["content"] == "ab"


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/openai/deployments/x/chat/completions/", "chat"),
        ("/v1/completions", "completions"),
        ("/engines/v1/responses", "responses"),
        ("/v1/messages", "messages"),
        ("/embeddings", "embeddings"),
        ("/v2/rerank", "rerank"),
        ("/api/messages", "other"),
        ("/v1/messages/count_tokens", "other"),
        ("/autocompletions", "other"),
    ],
)
def test_the_path_names_the_api(path, api):
    assert dialect_for_path(path).name == api
