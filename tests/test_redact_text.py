"""`redact_text`. What it shares with `redact` is tested in test_privacy.py."""

import asyncio
import dataclasses
import json
import re

import pytest

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from tests.conversations.support import APIS, REPLIES, Call, assistant, request_in, result, user
from tests.support.asgi import (
    CHAT,
    DONE,
    call,
    chunk,
    get,
    host,
    listed,
    memory,
    question,
    recorded,
    shut_down,
    text_of,
)
from tests.support.docs import blocks
from tests.support.servers import eventually
from tests.test_privacy import all_that_is_shown

ANN = "ann@corp.example"
PATHS = {
    "chat": CHAT,
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "gemini": "/v1beta/models/m:generateContent",
    "ollama": "/api/chat",
    "bedrock": "/model/m/converse",
}


def hide(text):
    return re.sub(r"\w+@corp\.example", "[email]", text)


async def stored(body, redact_text=hide, app=None, **options):
    recorder, app = recorded(app, redact_text=redact_text, **options)
    await call(app, body=body.encode())
    (record,) = await recorder.records()
    return record


@pytest.mark.parametrize("api", APIS)
async def test_the_manuals_function_leaves_valid_json_and_one_conversation(api):
    (example,) = [block.code for block in blocks("python") if "redact_text=" in block.code]
    exec(example.rpartition("app.add_middleware")[0], names := {})
    recorder = Recorder(redact_text=names["hide_addresses"], allow_local=True, include=["*"])
    mail = Call("call_1", "mail", {"to": f"Ann\n{ANN}", ANN: 1})
    history = [user(f"order?\n{ANN}"), assistant(call=mail), result(mail, json.dumps({"sent": f"to\t{ANN}"}))]
    history += [assistant(f"I wrote to\n{ANN} today."), user("Thanks"), assistant("Bye")]
    for count in (1, 3, 5):
        app = RecorderMiddleware(host(json.dumps(REPLIES[api](history[count])).encode()), recorder=recorder)
        await call(app, target=PATHS[api], body=json.dumps(request_in(api, history[:count]) | {"model": "m"}).encode())
    sent = json.dumps(request_in(api, history[:5]) | {"model": "m"})
    assert (await recorder.records())[-1].request == sent.replace(ANN, "[email]")
    assert [one["count"] for one in (await get(app, "/conversations")).json()] == [3]
    assert "corp" not in await all_that_is_shown(app) + (await get(app, "/conversations")).body.decode()


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (r'{ "a" : "\u0061nn\u0040corp.example", "b":"\u00e9\/", "n": [19.90, 89014103211118510720] }', None),
        (r'{"arguments": "{\"to\": \"x\\n\\u0061nn\\u0040corp.example\", \"n\": 19.90}"}', None),
        (r'{"arguments": "{\"to\": \"x\\nann@corp.example"}', None),
        (r'{"content": "{\"a\": \"{\\\"b\\\": \\\"\\\\nann@corp.example\\\"}\"}"}', None),
        (r'{"content": "[1] ann@corp.example said \"hi"}', None),
        (r'{"cut": "x\nann@corp.example', None),
        ("not JSON: ann@corp.example", None),
        (
            '{"ann@corp.example": 1, "bob@corp.example": {"ann@corp.example": 2}}',
            '{"[email]": 1, "[email] (2)": {"[email]": 2}}',
        ),
        ('["\\ud800 ann@corp.example é"]', '["\ufffd [email] é"]'),
    ],
)
async def test_only_the_strings_that_change_are_written_again(sent, kept):
    expected = kept or re.sub(r"(?:ann@|\\+u0061nn\\+u0040)corp\.example", "[email]", sent)
    assert (await stored(sent)).request == expected


@pytest.mark.parametrize(
    "redact_text", [lambda text: '"\\\n', lambda text: "", str.upper, lambda text: text + "\ud800"]
)
async def test_whatever_it_returns_a_conversation_keeps_its_structure(redact_text):
    body = json.dumps(request_in("chat", [user("hi"), assistant(call=Call("c", "f", {"n": 5}))]))
    asked, said = json.loads((await stored(body, redact_text)).request)["messages"]
    assert asked == {"role": "user", "content": redact_text("hi").replace("\ud800", "\ufffd")}
    assert list(json.loads(said["tool_calls"][0]["function"]["arguments"]).values()) == [5]


async def test_a_number_is_text_in_a_tools_result_but_not_in_its_arguments():
    body = json.dumps({"content": '{"phone": 5550100, "s": "5550100"}', "arguments": '{"n": 5550100}', "n": 5550100})
    record = await stored(body, lambda text: text.replace("5550100", "0"))
    assert json.loads(record.request) == json.loads(body) | {"content": '{"phone": 0, "s": "0"}'}


async def test_a_replacement_is_not_replaced_again():
    record = await stored(json.dumps({"content": json.dumps([ANN])}), lambda text: text.replace("@", "+x@"))
    assert json.loads(record.request) == {"content": '["ann+x@corp.example"]'}


async def test_a_stream_is_given_whole_and_loses_the_tokens_that_spell_what_was_replaced():
    assert text_of(await stored("{}", app=host(chunk("ann@co"), chunk("rp.example"), DONE))) == "[email]"
    for text, logprobs in ((ANN, None), ("ann", {"content": [{"token": "ann"}]})):
        reply = {"choices": [{"message": {"content": text}, "logprobs": {"content": [{"token": "ann"}]}}]}
        record = await stored(question(ANN).decode(), app=host(json.dumps(reply).encode()))
        assert json.loads(record.response)["choices"][0]["logprobs"] == logprobs


@pytest.mark.parametrize("options", [{}, {"record_bodies": False}, {"database": "records.db"}])
async def test_it_is_given_every_field_in_flight_and_afterwards(options, tmp_path, monkeypatch):
    async def app(*arguments):
        annotate(run_id=ANN, who={ANN: [ANN]}, config={"owner": ANN})
        await host(chunk(ANN), finish.wait, LookupError(ANN), headers=[(b"x-request-id", ANN.encode())])(*arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASGI_RECORDER_REDACT_TEXT", f"{__name__}:hide")
    finish, given = asyncio.Event(), []
    recorder, wrapped = recorded(app, on_record=given.append, save_to="records.jsonl", metrics=True, **options)
    headers = dict.fromkeys(("user-agent", "x-request-origin", "x-correlation-id"), ANN)
    task = asyncio.create_task(call(wrapped, target=f"/{ANN}{CHAT}", body=question(ANN, ANN), headers=headers))
    await asyncio.sleep(0)
    shown = await all_that_is_shown(wrapped)
    assert "in_flight" in shown and "[email]" in shown
    finish.set()
    with pytest.raises(LookupError):
        await task
    await eventually(lambda: given)
    await shut_down(RecorderMiddleware(host(), recorder=recorder))
    shown += await all_that_is_shown(wrapped) + (await get(wrapped, "/metrics")).body.decode() + repr(given)
    assert (given[0].model, given[0].url, given[0].user_agent) == ("[email]", f"/[email]{CHAT}", "[email]")
    assert "corp" not in shown and b"corp" not in (tmp_path / "records.jsonl").read_bytes()


async def test_runs_whose_ids_it_changes_stay_apart():
    recorder, app = recorded(redact_text=hide)
    for name in (ANN, ANN, "bob@corp.example"):
        await call(app, headers={"thread-id": name})
    first, second, third = (record.run_id for record in await recorder.records())
    assert first == second != third and "corp" not in first + third


async def test_it_runs_after_redact_and_what_it_adds_is_bounded():
    def redact(record):
        return dataclasses.replace(record, annotations={"was_ann": ANN in record.request, "added": ANN})

    record = await stored(
        question(ANN).decode(), lambda text: text.replace(ANN, "x" * 9000), redact=redact, max_body_bytes=999
    )
    assert record.annotations["was_ann"] and "corp" not in repr(record)
    assert record.truncated and len(repr(record)) < 4000


def raise_the_text(text):
    raise ValueError(text)


@pytest.mark.parametrize(
    "redact_text", [raise_the_text, lambda text: None, str.encode, lambda text: ANN in text or text]
)
async def test_a_function_that_fails_costs_the_record_and_leaks_nothing(redact_text, caplog):
    _, app = recorded(redact_text=redact_text, metrics=True)
    assert (await call(app, body=question(model=ANN))).status == 200
    assert await listed(app) == [] and (await memory(app))["dropped"]["redact"] == 1
    metrics = (await get(app, "/metrics")).body.decode()
    assert 'model="unknown"' in metrics and "corp" not in caplog.text + metrics
