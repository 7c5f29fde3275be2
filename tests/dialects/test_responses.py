import json
import typing

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from tests.dialects.streams import deltas, feed, fold, sse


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


def test_live_summary_parts_are_as_far_apart_as_in_the_finished_turn():
    pieces = [(0, 0, "**One**"), (0, 0, " a"), (0, 1, "**Two**"), (0, 1, " b"), (1, 0, "Other item")]
    events = [event("reasoning_summary_text.delta", output_index=i, summary_index=n, delta=t) for i, n, t in pieces]
    texts = [text for _, text, *_ in deltas("responses", sse(*events))]
    assert texts == ["**One**", " a", "\n\n**Two**", " b", "Other item"]
    assert [part["text"] for part in output(*events)[0]["summary"]] == ["**One** a", "**Two** b"]


def test_the_commands_of_a_shell_call_have_a_line_each():
    pieces = [(0, "ls"), (0, " -l"), (1, "p"), (1, "w"), (1, "d"), (1, " "), (1, "-P")]
    events = [event("shell_call_command.delta", output_index=0, command_index=n, delta=text) for n, text in pieces]
    assert "".join(text for _, text, *_ in deltas("responses", sse(*events))) == "ls -l\npwd -P"
    assert output(*events) == [{"type": "shell_call", "partial_command": "ls -l\npwd -P"}]


def printed(step, command, **fields):
    return event(f"shell_call_output_content.{step}", item_id="s", output_index=0, command_index=command, **fields)


def test_shell_output_grows_by_command_and_is_no_token():
    item = {"type": "shell_call_output", "id": "s", "call_id": "c"}
    ended = {"stdout": "ab", "stderr": "oh", "outcome": {"type": "exit", "exit_code": 1}}
    events = [
        event("output_item.added", output_index=0, item=item | {"output": []}),
        printed("delta", 0, delta={"stdout": "a"}),
        printed("delta", 1, delta={"stdout": "x", "stderr": None}),
        printed("delta", 0, delta={"stdout": "b", "stderr": "oh"}),
    ]
    other = {"stdout": "x", "stderr": ""}
    assert output(*events) == [item | {"output": [{"stdout": "ab", "stderr": "oh"}, other]}]
    assert output(*events, printed("done", 0, output=[ended])) == [item | {"output": [ended, other]}]
    whole = item | {"output": [ended], "status": "completed"}
    assert output(*events, event("output_item.done", output_index=0, item=whole)) == [whole]
    assert deltas("responses", sse(*events)) == []


def test_long_shell_output_keeps_its_beginning_within_the_limit():
    folder = fold("responses", sse(CREATED, *[printed("delta", 0, delta={"stdout": "x" * 500})] * 20), limit=4000)
    assert folder.truncated
    assert 2000 < len(folder.reply()["output"][0]["output"][0]["stdout"]) < 4000


def example(kind):
    """A value of one of the SDK's types, with its required members alone."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return arguments[0]
    if origin is list:
        return [example(arguments[0])]
    if arguments:
        return example(arguments[0])
    if issubclass(kind, pydantic.BaseModel):
        return {name: example(field.annotation) for name, field in kind.model_fields.items() if field.is_required()}
    return {str: "a", object: {"type": "a"}}.get(kind) or kind()


def test_every_event_that_the_sdk_knows_is_recognized():
    events = [example(kind) for kind in typing.get_args(typing.get_args(ResponseStreamEvent)[0])]
    assert len(events) > 50
    assert [one["type"] for one in events if UNKNOWN_KEY in feed("responses", [sse(CREATED, one)]).reply()] == []
