"""One rule says whether an exchange succeeded, streamed or not, and a derived figure is right or absent."""

import asyncio
import gzip
import json

import pytest

from asgi_recorder import annotate
from asgi_recorder._build.importers import read_record
from asgi_recorder._record.turns import turns_of
from tests.dialects.test_traffic import NAMES
from tests.support import apis
from tests.support.asgi import CHAT, DONE, call, chunk, frame, get, host, read_request, recorded
from tests.support.parts import shared

RESPONSES, MESSAGES, COMPLETIONS = "/v1/responses", "/v1/messages", "/v1/completions"
BUSY = {"message": "busy", "code": 429}
SAID = {"index": 0, "message": {"role": "assistant", "content": "a"}, "finish_reason": "stop"}
MESSAGE_START = frame({"type": "message_start", "message": {"usage": {"input_tokens": 3, "output_tokens": 4}}})


async def record_of(path, *steps, streamed=True, options=None, **more):
    app = host(*steps, content_type="text/event-stream" if streamed else "application/json", **more)
    recorder, wrapped = recorded(app, include=["*"], **options or {})
    await call(wrapped, target=path)
    (record,) = await recorder.records()
    return record


def block(index, kind="text", text="a", **start):
    deltas = [{"type": f"{kind}_delta", kind: letter} for letter in text]
    opening = frame({"type": "content_block_start", "index": index, "content_block": {"type": kind, **start}})
    return [opening, *(frame({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)]


def message_end(**usage):
    return frame({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage})


def text_deltas(text, index=0):
    return [frame({"type": "response.output_text.delta", "output_index": index, "delta": one}) for one in text]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "reply", "words"),
    [
        *[(path, {"error": BUSY}, "busy") for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/v1/embeddings")],
        (CHAT, [{"error": BUSY}], "busy"),
        (CHAT, {"error": "busy"}, "busy"),
        (CHAT, {"object": "error", "message": "busy"}, "busy"),
        (CHAT, {"choices": [SAID | {"error": BUSY}]}, "busy"),
        (CHAT, {"choices": [SAID | {"finish_reason": "error"}]}, "finish_reason"),
        (CHAT, {"choices": [SAID], "x_groq": {"error": "busy"}}, "busy"),
        (CHAT, {"choices": [], "base_resp": {"status_code": 1002, "status_msg": "busy"}, "usage": {}}, "busy"),
        (MESSAGES, {"type": "error", "error": BUSY}, "busy"),
        (RESPONSES, {"object": "response", "status": "failed", "error": BUSY, "output": []}, "busy"),
        (RESPONSES, {"object": "response", "status": "failed", "error": None, "output": []}, "failed"),
        ("/gateway", {"object": "response", "status": "failed", "output": []}, "failed"),
        (CHAT, {"choices": [SAID], "error": None, "base_resp": {"status_code": 0}}, None),
        (RESPONSES, {"object": "response", "status": "incomplete", "error": None, "output": []}, None),
    ],
)
async def test_an_error_inside_a_200_fails_the_exchange(path, reply, words, streamed):
    steps = (frame(reply), DONE) if streamed else (json.dumps(reply).encode(),)
    record = await record_of(path, *steps, streamed=streamed)
    assert (record.state, record.status_code) == ("failed" if words else "completed", 200)
    assert words in record.error if words else record.error is None


async def test_such_an_error_is_counted_and_is_derived_for_dockers_records():
    _, app = recorded(host(reply := json.dumps({"error": BUSY}).encode()), record_bodies=False)
    await call(app)
    assert (await get(app, "/stats")).json()["total"]["errors"] == 1
    turns = turns_of(await record_of(CHAT, reply, streamed=False))
    assert [turn.role for turn in turns] == ["user", "error"]
    assert read_record({"id": "d", "url": CHAT, "status_code": 200, "response": reply.decode()}).state == "failed"


async def test_a_hosts_own_reply_may_have_a_member_called_error():
    assert (await record_of("/jobs/1", b'{"error": "it ran out of disk"}', streamed=False)).state == "completed"


SECOND = frame({"choices": [{"index": 1, "delta": {"content": "b"}, "finish_reason": None}]})
HALF_A_CALL = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a'}}])


@pytest.mark.parametrize(
    ("path", "steps", "state"),
    [
        (CHAT, [chunk("a"), chunk("b")], "failed"),
        (CHAT, [chunk("a"), chunk("b")[:40]], "failed"),
        (CHAT, [HALF_A_CALL], "failed"),
        (CHAT, [chunk("a"), SECOND, chunk("c"), chunk(finish="stop")], "failed"),
        (CHAT, [b": ping\n\n"], "failed"),
        (CHAT, [b""], "failed"),
        (COMPLETIONS, [frame({"choices": [{"text": "a"}]})], "failed"),
        ("/completions", [frame({"content": "a", "stop": False})], "failed"),
        (MESSAGES, [MESSAGE_START, *block(0)], "failed"),
        (RESPONSES, text_deltas("ab"), "failed"),
        (CHAT, [chunk("a"), chunk(finish="stop")], "completed"),
        (CHAT, [chunk("a"), DONE], "completed"),
        (CHAT, [frame({"token": "of no known shape"})], "completed"),
        ("/own", [chunk("a")], "completed"),
        ("/completions", [frame({"content": "a", "stop": True})], "completed"),
        (MESSAGES, [MESSAGE_START, *block(0), message_end()], "completed"),
        (RESPONSES, [*text_deltas("ab"), frame({"type": "response.incomplete", "response": {}})], "completed"),
    ],
)
async def test_a_stream_that_stops_short_has_failed(path, steps, state):
    record = await record_of(path, *steps)
    assert record.state == state
    assert (record.error and json.loads(record.error)["error"]["type"]) == (
        "incomplete_stream" if state == "failed" else None
    )


@pytest.mark.parametrize(("ending", "state"), [([], "failed"), ([chunk(finish="stop")], "completed")])
async def test_a_limit_or_compression_does_not_change_that(ending, state):
    steps = [chunk("word " * 100)] * 50 + ending
    assert (await record_of(CHAT, *steps, options={"max_body_bytes": 2000})).state == state
    zipped = await record_of(CHAT, gzip.compress(b"".join(steps)), headers=[(b"content-encoding", b"gzip")])
    assert zipped.state == state


async def test_a_stream_that_could_not_be_read_is_not_blamed():
    assert (await record_of(CHAT, b"not gzip", headers=[(b"content-encoding", b"gzip")])).state == "completed"


@pytest.mark.parametrize(("has_left", "state"), [(True, "disconnected"), (False, "failed")])
@pytest.mark.parametrize("has_begun", [False, True])
async def test_an_app_that_returns_early_has_failed_unless_its_client_left(has_left, state, has_begun):
    async def app(scope, receive, send):
        await read_request(receive)
        if has_begun:
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": chunk("a"), "more_body": True})
        if has_left:
            await receive()

    recorder, wrapped = recorded(app)
    (leave := asyncio.Event()).set()
    await call(wrapped, leave=leave)
    (record,) = await recorder.records()
    assert (record.state, record.status_code) == (state, 200 if has_begun else 408 if has_left else 500)


@pytest.mark.parametrize("name", NAMES)
async def test_real_traffic_fails_only_where_it_did(name):
    case = json.loads((shared("traffic") / f"{name}.json").read_text("utf-8"))
    record = await record_of(case["path"], case["response"].encode(), streamed=case["streamed"], status=case["status"])
    assert record.state == ("failed" if case["status"] >= 400 or case.get("expect_error") else "completed")


def chat(*first, usage=None, **counts):
    details = {"completion_tokens_details": {"reasoning_tokens": counts.pop("reasoning")}} if counts else {}
    usage = {"prompt_tokens": 3, "completion_tokens": 100, **details, **(usage or {})}
    return CHAT, [*first, *map(chunk, "abcdefgh"), chunk(finish="stop"), frame({"choices": [], "usage": usage}), DONE]


def messages(*first, **usage):
    return MESSAGES, [MESSAGE_START, *first, *block(1, text="abc"), message_end(output_tokens=100, **usage)]


def response(item):
    said = {"type": "message", "content": [{"type": "output_text", "text": "abc"}]}
    usage = {"input_tokens": 3, "output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 90}}
    whole = {"object": "response", "status": "completed", "output": [item, said], "usage": usage}
    return RESPONSES, [*text_deltas("abc", 1), frame({"type": "response.completed", "response": whole})]


RATES = {
    "plain": (chat(), 100),
    "hidden reasoning": (chat(reasoning=90), 10),
    "streamed reasoning": (chat(chunk(reasoning_content="hm"), reasoning=90), 100),
    "reasoning in the text": (chat(chunk("<think>"), reasoning=90), 100),
    "hidden reasoning counted apart": (chat(reasoning=90, usage={"total_tokens": 193}), 100),
    "a summary": (chat(chunk(reasoning_details=[{"type": "reasoning.summary", "summary": "s"}]), reasoning=90), None),
    "two choices": (chat(chunk("a"), SECOND), None),
    "all in one chunk": ((CHAT, [b"".join(chat()[1])]), None),
    "all in one delta": ((CHAT, chat()[1][-4:]), None),
    "thinking": (messages(*block(0, "thinking")), 100),
    "hidden thinking": (messages(*block(0, "redacted_thinking", "")), None),
    "counted thinking": (messages(*block(0, "thinking", ""), output_tokens_details={"thinking_tokens": 90}), 10),
    "a server's tool": (messages(*block(0, "server_tool_use", "")), None),
    "cut off at a placeholder": ((MESSAGES, messages()[1][:-1]), None),
    "hidden items": (response({"type": "reasoning", "summary": []}), 10),
    "summarised items": (response({"type": "reasoning", "summary": [{"text": "s"}]}), None),
    "reasoning items": (response({"type": "reasoning", "content": [{"text": "s"}]}), 100),
    "a search": (response({"type": "web_search_call"}), None),
}


@pytest.mark.parametrize("name", RATES)
async def test_a_rate_counts_only_the_tokens_that_were_timed(name):
    (path, steps), tokens = RATES[name]
    record = await record_of(path, *steps[:-1], lambda: asyncio.sleep(0.01), steps[-1])
    seconds = (record.duration_ms - record.ttft_ms) / 1000
    assert record.tokens_per_second == (tokens and pytest.approx((tokens - 1) / seconds, rel=0.01))


@pytest.mark.parametrize(("count", "speed"), [(5, 1e6), (1, None)])
async def test_llama_cpps_own_rate_needs_two_tokens(count, speed):
    reply = {"choices": [SAID], "timings": {"predicted_n": count, "predicted_per_second": 1e6}}
    assert (await record_of(CHAT, json.dumps(reply).encode(), streamed=False)).tokens_per_second == speed


@pytest.mark.parametrize("options", [{}, {"redact": lambda record: record}])
@pytest.mark.parametrize(("length", "is_whole"), [(300, True), (4096, True), (4097, False)])
async def test_a_header_that_replay_needs_is_whole_or_said_to_be_cut(length, is_whole, options):
    recorder, app = recorded(**options)
    await call(app, headers={"anthropic-beta": "b" * length, "openai-beta": "o" * 4000})
    (record,) = await recorder.records()
    curl = (await get(app, "/export?format=curl")).body.decode()
    assert (record.headers["anthropic-beta"] == "b" * length, "b" * length in curl) == (is_whole, is_whole)
    assert ("header anthropic-beta was cut" in curl) != is_whole


async def test_a_repeated_header_keeps_every_value():
    recorder, app = recorded()
    await call(app, headers={"anthropic-beta": "a", "Anthropic-Beta": "b"})
    assert (await recorder.records())[0].headers == {"anthropic-beta": "a, b"}


async def test_an_annotation_that_cannot_be_written_costs_only_itself():
    class Broken:
        def __str__(self):
            raise LookupError

    async def app(scope, receive, send):
        annotate(a=1, bad=Broken(), deep={"b": 2, "bad": [Broken()]}, config={"c": 3, "bad": Broken()}, z=4)
        await host()(scope, receive, send)

    _, wrapped = recorded(app)
    await call(wrapped)
    (group,) = (await get(wrapped)).json()
    note = "[unwritable {}: LookupError]".format
    assert group["config"] == {"c": 3, "bad": note("Broken")}
    assert group["records"][0]["annotations"] == {
        "a": 1,
        "bad": note("Broken"),
        "deep": {"b": 2, "bad": note("list")},
        "z": 4,
    }


@pytest.mark.parametrize("reason", ["MALFORMED_FUNCTION_CALL", 10])
async def test_geminis_malformed_call_is_a_failure_with_its_message(reason):
    said = "Malformed function call: print(1"
    reply = {"candidates": [{"finishReason": reason, "finishMessage": said}], "usageMetadata": {"promptTokenCount": 9}}
    whole = await apis.record_of(f"{apis.GEMINI}:generateContent", apis.ASK_GEMINI, reply)
    stream = apis.STREAMS["Gemini, SSE"]
    streamed = await apis.record_of(
        stream.target, stream.request, *stream.framed([reply]), content_type=stream.content_type
    )
    for record in (whole, streamed):
        assert (record.state, record.tokens["input"]) == ("failed", 9)
        assert json.loads(record.error) == {"error": {"type": "MALFORMED_FUNCTION_CALL", "message": said}}


@pytest.mark.parametrize(
    ("target", "reply"),
    [
        (f"{apis.BEDROCK}/converse", {"output": {"message": {"content": []}}, "stopReason": "malformed_tool_use"}),
        ("/v1/chat/completions", {"choices": [{"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}]}),
    ],
)
async def test_malformed_output_is_a_failure_in_other_apis_too(target, reply):
    record = await apis.record_of(target, {"model": "m"}, reply)
    assert record.state == "failed" and "malformed" in record.error.lower()


@pytest.mark.parametrize("name", ["Gemini, SSE", "Gemini, array"])
@pytest.mark.parametrize(("sent", "state", "output"), [(1, "disconnected", None), (2, "completed", 2)])
async def test_a_client_may_leave_at_geminis_finish_reason(name, sent, state, output):
    stream = apis.STREAMS[name]

    async def app(scope, receive, send):
        await receive()
        headers = [(b"content-type", stream.content_type.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for piece in stream.chunks("a", "b")[:sent]:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await receive()

    recorder, wrapped = recorded(app)
    (gone := asyncio.Event()).set()
    await call(wrapped, "POST", stream.target, apis.compact(stream.request), leave=gone)
    (record,) = await recorder.records()
    assert (record.state, record.tokens["output"]) == (state, output)
