"""Numbers are written again as they came."""

import random

import pytest

from asgi_recorder._apis.turns import ToolCall
from asgi_recorder._common import jsonlib
from tests.support.apis import STREAMS, aws_frame, compact, gemini_event, ollama_event, record_of, replied

ARGUMENTS = b'{"iccid":89014103211118510720,"amount":19.90,"tiny":1E-7,"long":0.12345678901234567890,"zero":-0}'
GEMINI = compact(gemini_event({"functionCall": {"name": "f", "args": "@"}}, finish="STOP"))
OLLAMA = compact(ollama_event(tool_calls=[{"function": {"name": "f", "arguments": "@"}}]) | {"done": True})
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "@"}}
CHAT = compact({"choices": [{"delta": {"tool_calls": [CALL]}, "finish_reason": "tool_calls"}]})
BLOCK = compact({"type": "content_block_start", "content_block": {"type": "tool_use", "name": "f", "input": "@"}})
START = compact({"start": {"toolUse": {"name": "f", "input": "@"}}})


@pytest.mark.parametrize(
    ("target", "content_type", "frame"),
    [
        (STREAMS["Gemini, SSE"].target, "text/event-stream", lambda put: b"data: %b\n\n" % put(GEMINI)),
        (STREAMS["Gemini, SSE"].target, "text/event-stream", lambda put: b"id: 1\ndata: %b\n\n" % put(GEMINI)),
        (STREAMS["Gemini, array"].target, "application/json", lambda put: b"[%b]" % put(GEMINI)),
        ("/api/chat", "application/x-ndjson", lambda put: put(OLLAMA) + b"\n"),
        ("/v1/chat/completions", "text/event-stream", lambda put: b"data: %b\n\n" % put(CHAT)),
        ("/v1/chat/completions", "text/event-stream", lambda put: b"data: {}data: %b\n\n" % put(CHAT)),
        ("/v1/messages", "text/event-stream", lambda put: b"data: %b\n\n" % put(BLOCK)),
        (
            STREAMS["Converse"].target,
            STREAMS["Converse"].content_type,
            lambda put: aws_frame(put(START), event_type="contentBlockStart"),
        ),
    ],
)
async def test_a_calls_arguments_keep_their_digits(target, content_type, frame):
    body = frame(lambda event: event.replace(b'"@"', ARGUMENTS))
    record = await record_of(target, {"model": "m"}, body, content_type=content_type)
    assert [call.arguments for call in replied(record, ToolCall)] == [ARGUMENTS.decode()]


def test_any_number_is_written_as_it_was_read():
    rng = random.Random(0)

    def digits(most):
        return "".join(rng.choices("0000123456789", k=rng.randint(1, most)))

    for _ in range(5000):
        number = rng.choice(["", "-"]) + str(int(digits(rng.choice([1, 3, 22]))))
        number += rng.choice(["", "." + digits(rng.choice([2, 8, 20]))]) + rng.choice(["", "", "", "e-7", "E+2"])
        assert (
            jsonlib.dumps(jsonlib.loads_keeping_digits(b'{"a": %b}' % number.encode())) == b'{"a":%b}' % number.encode()
        )
