"""Exchanges recorded from Gemini, Vertex, Ollama and Bedrock."""

import base64
import json
import random

import pytest

from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from asgi_recorder._apis.turns import Reasoning, ToolCall
from asgi_recorder._record.record import preview_of
from asgi_recorder._record.turns import turns_of
from tests.dialects.streams import body_after, cut_at_random
from tests.support.apis import record_of, replied, said
from tests.support.parts import ROOT, shared

NAMES = sorted(path.stem for path in (ROOT.parent / "shared" / "other-apis").glob("*.json")) or ["absent"]


def read_case(name):
    case = json.loads((shared("other-apis") / f"{name}.json").read_text("utf-8"))
    body = base64.b64decode(case["response_base64"]) if "response_base64" in case else case["response"].encode()
    return case, body


@pytest.mark.parametrize("name", NAMES)
async def test_exchange_gives_its_expected_values(name):
    case, body = read_case(name)
    record = await record_of(
        f"{case['path']}?{case['query']}",
        case["request"].encode(),
        *cut_at_random(body, random.Random(0)),
        status=case["status"],
        content_type=case["content_type"],
    )
    found = record.to_dict() | (record.usage or {"input_tokens": None, "output_tokens": None})
    assert {key: found[key] for key in case["record"]} == case["record"]
    assert (record.state, record.truncated) == ("completed" if case["status"] == 200 else "failed", False)
    assert said(record) == case["text"]
    assert "".join(part.text for part in replied(record, Reasoning)) == case["reasoning"]
    calls = [call for call in replied(record, ToolCall) if call.name != "code_execution"]
    assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls] == case["tool_calls"]
    assert UNKNOWN_KEY not in (record.response or "")
    assert "other" not in {turn.role for turn in turns_of(record)}
    assert preview_of(record.api, record.request.encode())


@pytest.mark.parametrize("name", NAMES)
def test_reply_is_the_same_however_its_bytes_are_cut(name):
    case, body = read_case(name)
    rng = random.Random(0)
    cuts = [
        [body[at : at + 1] for at in range(len(body))],
        *(list(cut_at_random(body, rng, 5000)) for _ in range(5)),
        *([body[:at], body[at:]] for at in range(1, min(len(body), 40))),
    ]
    whole = body_after(case["path"], case["content_type"], [body], case["status"])
    for pieces in cuts:
        assert body_after(case["path"], case["content_type"], pieces, case["status"]) == whole
