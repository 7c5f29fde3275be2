"""A record's reply is unfolded into a stream that is recorded as the same reply."""

import base64
import json
import random
from typing import NamedTuple
from urllib.parse import parse_qsl

import pytest

from asgi_recorder._apis import DIALECTS, CannotUnfold, unfold
from asgi_recorder._apis.folding.events import event_bytes, split_events
from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from asgi_recorder._common.jsonlib import loads_object
from tests.dialects import generated
from tests.dialects.streams import DONE, body_after, call, chunk, deltas, sse, text
from tests.support import apis
from tests.support.apis import AWS, BEDROCK, GEMINI, STREAMS, compact, record_of
from tests.support.parts import ROOT, shared

SSE, CHAT = "text/event-stream", "/v1/chat/completions"
INVOKE = "/model/some.model/invoke-with-response-stream"
PATHS = {"chat": CHAT, "completions": "/v1/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 1, "outputTokenCount": 2}}
WITH_CUT_MEDIA = ("chat-openai-audio", "responses-openai-image-generation")
LONG = "A sentence that goes on. " * 300


class Exchange(NamedTuple):
    target: str
    request: dict
    content_type: str
    body: bytes

    async def record(self, **more):
        return await record_of(self.target, self.request, self.body, content_type=self.content_type, **more)

    def unfolded(self, record):
        path, _, query = self.target.partition("?")
        reply, error = (record.response or "").encode(), record.error and record.error.encode()
        stream = unfold(record.api, reply, self.request, path, dict(parse_qsl(query)), error, not record.error)
        return self._replace(content_type=stream.content_type, body=b"".join(stream.chunks))

    def events(self):
        lines = self.body.decode().split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def live_text(self):
        """All that its deltas say, by kind and choice."""
        seen, texts = [], {}
        body_after(self.target, self.content_type, [self.body], on_delta=seen.append)
        for delta in seen:
            texts[delta.kind, delta.choice] = texts.get((delta.kind, delta.choice), "") + delta.text
        # A record keeps a tool's input as a value, without the model's spacing.
        return {
            key: bare
            for key, said in texts.items()
            if (bare := "".join(said.split()).replace("{}", "") if key[0] == "tool" else said)
        }


def read_exchange(name):
    case = json.loads((shared(name.partition("/")[0]).parent / f"{name}.json").read_text("utf-8"))
    body = base64.b64decode(case["response_base64"]) if "response_base64" in case else case["response"].encode()
    target = f"{case['path']}?{case.get('query', '')}"
    # Where the request is not known, a chunk with no choices shows what it asked for.
    guess = {"stream_options": {"include_usage": b'"choices":[]' in body}}
    return Exchange(target, json.loads(case["request"]) if case["request"] else guess, case["content_type"], body)


def is_streamed(path):
    case = json.loads(path.read_text("utf-8"))
    return case["status"] == 200 and case.get("streamed", "stream" in f"{case['path'].lower()} {path.stem}")


RECORDED = [
    f"{folder}/{path.stem}"
    for folder in ("traffic", "other-apis")
    for path in sorted((ROOT.parent / "shared" / folder).glob("*.json"))
    if is_streamed(path) and path.stem not in WITH_CUT_MEDIA
] or ["traffic/absent"]


def outcome(record):
    return record.api, record.state, loads_object(record.response or "") or record.response, record.error


async def again(exchange):
    """The unfolded exchange, once it is seen to give the same record and the same live text."""
    record = await exchange.record()
    unfolded = exchange.unfolded(record)
    assert outcome(await unfolded.record()) == outcome(record)
    assert unfolded.content_type == (exchange.content_type.partition(";")[0] or SSE)
    return unfolded


def of(api, *events, request=None):
    return Exchange(PATHS[api], request or {}, SSE, sse(*events, named=api in ("messages", "responses")))


def of_stream(name, chunks, request=None):
    stream = STREAMS[name]
    return Exchange(stream.target, request or stream.request, stream.content_type, b"".join(chunks))


@pytest.mark.parametrize("name", RECORDED)
async def test_a_recorded_stream_is_recorded_the_same_when_unfolded(name):
    exchange = read_exchange(name)
    assert (await again(exchange)).live_text() == exchange.live_text()


@pytest.mark.parametrize("name", RECORDED)
async def test_a_recorded_stream_that_is_cut_short_stays_so(name):
    exchange = read_exchange(name)
    events = [event_bytes(exchange.content_type, one) for one in split_events(exchange.content_type, exchange.body)]
    for count in random.Random(0).sample(range(len(events)), min(3, len(events))):
        await again(exchange._replace(body=b"".join(events[:count])))


@pytest.mark.parametrize("api", generated.MAKERS)
def test_a_generated_reply_folds_back_and_all_its_text_comes_in_deltas(api):
    for seed in range(40):
        reply, events = generated.MAKERS[api](random.Random(seed))
        body = b"".join(unfold(api, compact(reply), {}, PATHS[api], {}, None, True).chunks)
        assert json.loads(body_after(PATHS[api], SSE, [body])[0]) == reply
        for kind in ("text", "reasoning", "refusal"):
            ours, theirs = (
                sorted((one for one in deltas(api, data) if one[0] == kind), key=lambda one: one[2])
                for data in (body, sse(*events))
            )
            assert "".join(one[1] for one in ours) == "".join(one[1] for one in theirs)


@pytest.mark.parametrize("name", STREAMS)
async def test_long_text_comes_in_a_few_deltas(name):
    unfolded = await again(of_stream(name, STREAMS[name].chunks(*LONG.partition("."))))
    assert unfolded.live_text() == {("text", 0): LONG}
    assert 4 <= len(split_events(unfolded.content_type, unfolded.body)) <= 9


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("count", [0, 3])
async def test_an_error_in_mid_stream_comes_again(name, count):
    stream = STREAMS[name]
    error = stream.error.replace(b",", b"[", 1) if name == "Gemini, array" and not count else stream.error
    unfolded = await again(of_stream(name, [*stream.chunks("a", "b", "c", "d")[:count], error]))
    assert unfolded.body.count(b"Overloaded") == 1


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
FAILED = {"id": "r", "object": "response", "status": "failed", "error": {"message": "Overloaded"}, "output": []}


@pytest.mark.parametrize(
    "exchange",
    [
        of("chat", text("a"), {"error": {"message": "Overloaded", "type": "server_error"}}, DONE),
        of("chat", text("a"), chunk(finish="error", error={"message": "Overloaded"}), DONE),
        of("chat", text("a"), chunk() | {"x_groq": {"error": "Overloaded"}}),
        of("messages", *apis.claude_events("a")[:3], OVERLOADED),
        of("messages", OVERLOADED),
        of("responses", {"type": "response.failed", "response": FAILED}),
        of_stream("Messages at Bedrock", apis.aws_chunks([*apis.claude_events("a")[:3], OVERLOADED])),
        of_stream("Gemini, array", apis.gemini_array([apis.gemini_event(finish="NO_IMAGE") | {"x": "Overloaded"}])),
    ],
)
async def test_each_form_of_error_comes_once(exchange):
    unfolded = await again(exchange)
    assert str(split_events(unfolded.content_type, unfolded.body)).count("Overloaded") == 1


async def test_an_exception_is_no_event_and_the_stream_has_no_end():
    exchange = of("chat", text("a"))
    record = await record_of(CHAT, {}, exchange.body, content_type=SSE)
    for error in (b'{"error":{"type":"ReadTimeout","message":"late"}}', record.error.encode(), None):
        chunks = unfold("chat", record.response.encode(), {}, CHAT, {}, error, False).chunks
        assert all(b'"choices":[{' in one and b'"error"' not in one for one in chunks)


@pytest.mark.parametrize("is_asked", [False, True])
async def test_usage_has_a_chunk_of_its_own_only_where_that_was_asked_for(is_asked):
    request = {"stream_options": {"include_usage": is_asked}}
    last = chunk(finish="stop") | {"usage": {"prompt_tokens": 1, "completion_tokens": 2}}
    *events, end = (await again(of("chat", text("a"), last, DONE, request=request))).events()
    assert all(event["choices"] and "usage" not in event for event in events)
    assert (end["usage"], not end["choices"]) == (last["usage"], is_asked)


async def test_each_token_comes_with_its_own_logprobs():
    tokens = [text(token, logprobs={"content": [{"token": token, "logprob": -1.5}], "refusal": None}) for token in "ab"]
    assert (await again(of("chat", *tokens, chunk(finish="stop"), DONE))).events()[1:3] == tokens


async def test_numbers_keep_their_digits():
    numbers = '{"a":19.90,"b":89014103211118510720,"c":1E400,"d":-0}'
    body = apis.gemini_sse([apis.gemini_event({"functionCall": {"name": "f", "args": 0}}, finish="STOP")])[0]
    used = {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "t", "input": {}}}
    given = {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": numbers}}
    start, *_, stop, delta, end = apis.claude_events()
    for exchange in (
        of_stream("Gemini, SSE", [body.replace(b'"args": 0', b'"args":' + numbers.encode())]),
        of("messages", start, used, given, stop, delta, end),
    ):
        assert numbers in (await exchange.unfolded(await exchange.record()).record()).response


async def test_events_of_an_unknown_shape_come_again_but_a_torn_one_does_not():
    unknown = b'event: gateway.note\ndata: {"note":1}\n\n'
    assert unknown in (await again(of("chat", text("a"), unknown, chunk(finish="stop"), DONE))).body
    assert (await again(of("chat", unknown))).body == unknown
    torn = of("chat", text("a"), b'data: {"id":"c')
    record = await torn.record()
    assert UNKNOWN_KEY in record.response
    assert UNKNOWN_KEY not in (await torn.unfolded(record).record()).response


def converse(*events):
    start, *_, stop, metadata = apis.converse_events()
    return [start, *events, stop, metadata]


def converse_start(index, **start):
    return {"contentBlockStart": {"contentBlockIndex": index, "start": start}}


BLOCKS = converse(
    apis.converse_delta(0, reasoningContent={"text": LONG}),
    apis.converse_delta(0, reasoningContent={"signature": "s"}),
    apis.converse_delta(1, reasoningContent={"redactedContent": "cmVk"}),
    apis.converse_delta(2, citation={"title": "t"}),
    apis.converse_delta(2, text="cited"),
    converse_start(3, toolResult={"toolUseId": "t", "status": "success"}),
    apis.converse_delta(3, toolResult=[{"text": "found"}]),
    converse_start(4, image={"format": "png"}),
    apis.converse_delta(4, image={"source": {"bytes": "AAAA"}}),
    converse_start(5, toolUse={"toolUseId": "u", "name": "f"}),
    apis.converse_delta(5, toolUse={"input": '{"cut": "o'}),
)
PARTS = [
    {"text": LONG, "thought": True, "thoughtSignature": "sig0"},
    {"text": "a", "thoughtSignature": "sig1"},
    {"text": LONG, "thoughtSignature": "sig2"},
    {"executableCode": {"code": "1"}},
    {"functionCall": {"name": "f", "args": {"a b": [1.5, None, {"c": True}], "d": "e"}}, "thoughtSignature": "sig3"},
    {"functionCall": {"name": "g", "args": {"none": []}}},
]
CANDIDATES = apis.gemini_event(*PARTS, finish="STOP")
CANDIDATES["candidates"].append(CANDIDATES["candidates"][0] | {"index": 1, "citationMetadata": {"citations": [{}]}})
ITEMS = [
    {"type": "shell_call", "id": "a", "status": "completed", "action": {"commands": ["ls", "pwd"]}},
    {"type": "apply_patch_call", "id": "b", "status": "completed", "operation": {"path": "p", "diff": "+x"}},
    {"type": "custom_tool_call", "id": "c", "name": "f", "input": "free"},
    {"type": "mcp_call", "id": "d", "name": "g", "arguments": "[1]", "status": "failed", "error": "no"},
]


def invoked(*events):
    return Exchange(INVOKE, {"prompt": "hi"}, AWS, b"".join(apis.aws_chunks([*events[:-1], events[-1] | METRICS])))


def claude(*events):
    start, *_, delta, end = apis.claude_events("a")
    blocks = [{"type": f"content_block_{name}", "index": 0, **rest} for name, rest in events]
    return of("messages", start, *blocks, delta, end)


RARE = {
    "Converse": of_stream("Converse", apis.aws_events(BLOCKS)),
    "Nova": invoked(*apis.converse_events("a", "b")),
    "Llama": invoked({"generation": "a", "stop_reason": None}, {"generation": "b", "stop_reason": "stop"}),
    "Titan": invoked({"outputText": "a", "index": 0, "completionReason": "FINISH"}),
    "Mistral": invoked({"outputs": [{"text": "a"}]}, {"outputs": [{"text": "b", "stop_reason": "stop"}]}),
    "Cohere": invoked({"text": "a", "is_finished": False}, {"is_finished": True, "finish_reason": "COMPLETE"}),
    "chat at Bedrock": invoked(text("a"), chunk(finish="stop")),
    "llama.cpp": of("completions", {"content": "a", "stop": False}, {"content": "", "stop": True, "stop_type": "eos"}),
    "candidates": of_stream("Gemini, SSE", apis.gemini_sse([CANDIDATES])),
    "blocked": of_stream("Gemini, SSE", apis.gemini_sse([{"promptFeedback": {"blockReason": "SAFETY"}}])),
    "Code Assist": Exchange(
        "/v1internal:streamGenerateContent?alt=sse",
        {"request": apis.ASK_GEMINI},
        SSE,
        b"".join(apis.gemini_sse({"response": event, "traceId": "t"} for event in apis.gemini_events(LONG, "b"))),
    ),
    "chat at the path of Messages": of("chat", text("a"), chunk(finish="stop"), DONE)._replace(target="/v1/messages"),
    "long arguments": of("chat", call(0, "a", "f", json.dumps([{}] * 3000)), chunk(finish="tool_calls"), DONE),
    "custom tool": of("chat", call(0, "a", type="custom", custom={"name": "f", "input": "x"}), chunk(finish="stop")),
    "incomplete block": claude(
        ("start", {"content_block": {"type": "tool_use", "id": "t", "name": "f", "input": {}}}),
        ("delta", {"delta": {"type": "input_json_delta", "partial_json": '{"a'}}),
        ("stop", {"incomplete": True}),
    ),
    "compaction": claude(
        ("start", {"content_block": {"type": "compaction", "content": None}}),
        ("delta", {"delta": {"type": "compaction_delta", "content": "so far"}}),
    ),
}


@pytest.mark.parametrize("name", RARE)
async def test_a_rarer_stream_is_recorded_the_same_when_unfolded(name):
    assert (await again(RARE[name])).live_text() == RARE[name].live_text()


async def test_the_input_of_every_kind_of_tool_comes_in_deltas():
    response = {"id": "r", "object": "response", "status": "completed", "output": ITEMS}
    unfolded = await again(of("responses", {"type": "response.completed", "response": response}))
    assert [event["delta"] for event in unfolded.events() if "delta" in event] == ["ls", "pwd", "+x", "free", "[1]"]


async def test_vertex_streams_arguments_where_that_was_asked_for():
    request = apis.ASK_GEMINI | {"toolConfig": {"functionCallingConfig": {"streamFunctionCallArguments": True}}}
    unfolded = await again(of_stream("Gemini, SSE", apis.gemini_sse([CANDIDATES]), request))
    assert b'{"jsonPath":"$.d","stringValue":"e"}' in unfolded.body


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([chunk({"audio": {"data": "UklGR" + "A" * 2000}})], "held an image, audio or a file"),
        ([text("a...[truncated 12 chars]b")], "was shortened"),
        ([chunk({"annotations": [1, "...[truncated 3 items]"]})], "was shortened"),
    ],
)
async def test_a_reply_that_was_cut_is_refused_with_the_reason(events, reason):
    exchange = of("chat", *events, chunk(finish="stop"), DONE)
    with pytest.raises(CannotUnfold, match=reason):
        exchange.unfolded(await exchange.record())


async def test_a_marker_that_the_model_quotes_from_the_request_is_no_cut():
    said = "The log ends in ...[truncated 12 chars]"
    unfolded = await again(of("chat", text(said), chunk(finish="stop"), request={"messages": [{"content": said}]}))
    assert unfolded.live_text() == {("text", 0): said}


@pytest.mark.parametrize("reply", [b'{"data":[]}', b"[1]", b"plain words"])
def test_a_reply_of_no_known_shape_is_refused(reply):
    with pytest.raises(CannotUnfold, match="The recorded reply"):
        unfold("chat", reply, {}, CHAT, {}, None, True)


def test_a_reply_with_a_wrong_value_is_unfolded_or_refused():
    rng, count = random.Random(0), 0
    exchanges = [*RARE.values(), *(of_stream(name, stream.chunks("a", "b")) for name, stream in STREAMS.items())]
    replies = [loads_object(body_after(one.target, one.content_type, [one.body])[0]) for one in exchanges]
    replies += [make(rng)[0] for make in generated.MAKERS.values() for _ in range(3)]
    replies.append({"object": "response", "status": "completed", "output": ITEMS})
    paths = [CHAT, INVOKE, f"{BEDROCK}/converse-stream", f"{GEMINI}:streamGenerateContent"]
    for reply in replies * 60:
        spoilt, error = (json.dumps(generated.with_wrong_value(rng, one)).encode() for one in (reply, OVERLOADED))
        try:
            unfold(rng.choice(list(DIALECTS)), spoilt, {}, rng.choice(paths), {}, rng.choice([None, error]), True)
            count += 1
        except CannotUnfold:
            pass
    assert count > len(replies) * 30
