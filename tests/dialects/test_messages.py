import json

from tests.dialects.streams import deltas, fold, sse

START = {"type": "message_start", "message": {"id": "m1", "content": [], "usage": {"input_tokens": 9}}}


def start(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **fields}}


def reply(*events):
    return fold("messages", sse(START, *events, named=True)).reply()


def test_thinking_is_kept_apart_and_is_the_first_token():
    opening = [START, start(0, type="thinking", thinking=""), {"type": "ping"}]
    assert not fold("messages", sse(*opening)).signals.has_token
    folder = fold("messages", sse(*opening, delta(0, "thinking", thinking="a"), delta(0, "signature", signature="s")))
    assert folder.signals.has_token
    assert folder.reply()["content"] == [{"type": "thinking", "thinking": "a", "signature": "s"}]


def test_cut_off_tool_input_is_kept_as_text():
    (block,) = reply(start(0, type="tool_use", input={}), delta(0, "input_json", partial_json='{"a": "b'))["content"]
    assert block == {"type": "tool_use", "input": {}, "partial_json": '{"a": "b'}


def test_a_block_marked_incomplete_leaves_the_content():
    stop = {"type": "content_block_stop", "index": 0, "incomplete": True}
    found = reply(start(0, type="text", text="a"), stop)
    assert (found["content"], found["incomplete_content"]) == ([], [{"type": "incomplete_text", "text": "a"}])


def test_blocks_are_found_without_starts_or_with_one_index():
    events = [delta(0, "thinking", thinking="a"), delta(None, "text", text="b"), start(0, type="text", text="c")]
    assert reply(*events, delta(0, "text", text="d"))["content"] == [
        {"type": "thinking", "thinking": "a"},
        {"type": "text", "text": "b"},
        {"type": "text", "text": "cd"},
    ]


def test_citations_and_unknown_deltas_join_their_block():
    events = [*[delta(0, "citations", citation={"n": 1})] * 2, delta(0, "new", note="a"), delta(0, "new", note="b")]
    (block,) = reply(start(0, type="text", text="", citations=None), *events)["content"]
    assert block == {"type": "text", "text": "", "citations": [{"n": 1}] * 2, "note": "ab"}


def test_zero_input_tokens_count_only_beside_cached_ones():
    def usage(**counts):
        return reply({"type": "message_delta", "delta": {}, "usage": counts})["usage"]

    assert usage(input_tokens=0, output_tokens=2) == {"input_tokens": 9, "output_tokens": 2}
    assert usage(input_tokens=0, cache_read_input_tokens=9) == {"input_tokens": 0, "cache_read_input_tokens": 9}


def test_the_event_name_stands_in_for_a_missing_type():
    folder = fold("messages", sse(START, b'event: message_stop\ndata: {"metrics": {"ms": 5}}\n\n'))
    assert folder.signals.closed
    assert folder.reply()["metrics"] == {"ms": 5}


def test_an_error_event_keeps_the_text_before_it():
    error = {"type": "error", "error": {"type": "overloaded_error"}}
    folder = fold("messages", sse(START, delta(0, "text", text="a"), error, named=True))
    assert json.loads(folder.signals.error) == error
    assert folder.reply()["content"] == [{"type": "text", "text": "a"}]


def test_live_deltas_name_their_block():
    events = [delta(0, "text", text="a"), start(1, type="tool_use", name="f"), delta(1, "input_json", partial_json="{")]
    assert deltas("messages", sse(START, *events)) == [
        ("text", "a", 0, 0, None),
        ("tool", "", 0, 1, "f"),
        ("tool", "{", 0, 1, None),
    ]
