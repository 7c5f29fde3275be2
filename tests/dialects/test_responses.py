import json

import pytest

from tests.dialects.streams import deltas, fold, sse


def event(name, **fields):
    return {"type": f"response.{name}", **fields}


def said(text, **place):
    return event("output_text.delta", **{"item_id": "i", "output_index": 0, **place}, delta=text)


def message(text, id="i"):
    return {"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": text}]}


CREATED = event("created", response={"id": "r", "status": "in_progress", "output": [], "usage": None})


def output(*events):
    return fold("responses", sse(CREATED, *events, named=True)).reply()["output"]


def test_a_cut_off_stream_is_rebuilt_from_its_deltas():
    assert output(said("a"), said("b")) == [message("ab")]


def test_the_last_event_replaces_what_was_built_unless_its_output_is_empty():
    assert output(said("a"), event("completed", response={"output": [message("b", "j")]})) == [message("b", "j")]
    assert output(said("a"), event("completed", response={"output": []})) == [message("a")]


def test_an_empty_done_event_does_not_erase_the_deltas():
    place = {"item_id": "i", "output_index": 0}
    done = [
        event("output_text.done", **place, text=""),
        event("output_item.done", **place, item={**message(""), "content": []}),
    ]
    assert output(said("a"), *done) == [message("a")]


def test_deltas_find_their_item_when_ids_change_or_indexes_do_not():
    assert output(said("a"), said("b", item_id="j")) == [message("ab")]
    added = [event("output_item.added", output_index=0, item=message("", id)) for id in "ij"]
    assert output(*added, said("b", item_id="j"), said("a")) == [message("a"), message("b", "j")]


def test_annotations_and_logprobs_join_their_part():
    annotation = event("output_text.annotation.added", item_id="i", output_index=0, annotation={"url": "u"})
    (part,) = output(*[said("a", logprobs=[{"token": "a"}])] * 5, annotation)[0]["content"]
    assert (part["logprobs"], part["annotations"]) == ([{"token": "a"}] * 5, [{"url": "u"}])


@pytest.mark.parametrize("ending", ["completed", "incomplete", "failed"])
def test_each_closing_event_closes(ending):
    assert not fold("responses", sse(CREATED, said("a"))).signals.closed
    folder = fold("responses", sse(CREATED, event(ending, response={})))
    assert (folder.signals.closed, folder.signals.has_token, folder.reply()["status"]) == (True, False, ending)
    assert (folder.signals.error is not None) == (ending == "failed")


def test_a_failed_response_keeps_its_text_and_reports_only_the_error():
    failed = event("failed", response={"status": "failed", "error": {"code": "x"}, "instructions": "private"})
    folder = fold("responses", sse(CREATED, said("a"), failed))
    assert json.loads(folder.signals.error) == {"type": "response.failed", "error": {"code": "x"}}
    assert folder.reply()["output"] == [message("a")]


def test_live_deltas_name_their_item():
    events = [
        event("reasoning_summary_text.delta", output_index=0, delta="r"),
        event("output_item.added", output_index=1, item={"type": "function_call", "name": "f", "arguments": ""}),
        event("function_call_arguments.delta", output_index=1, delta="{}"),
        event("output_item.done", output_index=1, item={"type": "function_call", "name": "f", "arguments": "{}"}),
    ]
    assert deltas("responses", sse(*events)) == [
        ("reasoning", "r", 0, 0, None),
        ("tool", "", 0, 1, "f"),
        ("tool", "{}", 0, 1, None),
    ]
