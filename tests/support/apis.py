"""Requests and replies of Gemini, Ollama and Bedrock, as their servers write them."""

import base64
import json
import string
import struct
import zlib
from typing import NamedTuple

from asgi_recorder._apis.turns import Text
from asgi_recorder._record.turns import turns_of
from tests.support.asgi import call, host, recorded

AWS = "application/vnd.amazon.eventstream"
GEMINI = "/v1beta/models/gemini-2.5-flash"
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
BEDROCK = f"/model/{CLAUDE}"

ASK_GEMINI = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}
ASK_OLLAMA = {"model": "llama3.2", "messages": [{"role": "user", "content": "hi"}]}
ASK_CONVERSE = {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}
ASK_CLAUDE = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": ASK_OLLAMA["messages"]}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def gemini_event(*parts, count=1, finish=None):
    candidate = {"content": {"parts": list(parts), "role": "model"}, "index": 0}
    return {
        "candidates": [candidate | ({"finishReason": finish} if finish else {})],
        "usageMetadata": {"promptTokenCount": 3, "candidatesTokenCount": count, "totalTokenCount": 3 + count},
        "modelVersion": "gemini-2.5-flash",
        "responseId": "r1",
    }


def gemini_events(*texts):
    return [
        gemini_event({"text": text}, count=count, finish="STOP" if count == len(texts) else None)
        for count, text in enumerate(texts, 1)
    ]


def gemini_sse(events):
    return [b"data: %b\r\n\r\n" % json.dumps(event, ensure_ascii=False).encode() for event in events]


def gemini_array(events):
    objects = [json.dumps(event, indent=2, ensure_ascii=False).encode() for event in events]
    return [b"[" + objects[0], *(b"\n,\r\n" + one for one in objects[1:]), b"\n]"]


def ollama_event(number=0, **message):
    time = f"2026-12-01T10:00:{number // 100:02}.{number * 7919 % 10**6}Z"
    return {"model": "llama3.2", "created_at": time, "message": {"role": "assistant", "content": ""} | message}


def ollama_events(*texts):
    ending = {"done": True, "done_reason": "stop", "prompt_eval_count": 3, "eval_count": len(texts)}
    events = [ollama_event(number, content=text) | {"done": False} for number, text in enumerate(texts)]
    return [*events, ollama_event(len(texts)) | ending]


def ndjson(events):
    return [compact(event) + b"\n" for event in events]


def aws_frame(payload, **headers):
    """A keyword such as `event_type` is the header `:event-type`."""
    named = {f":{name.replace('_', '-')}".encode(): value.encode() for name, value in headers.items()}
    head = b"".join(struct.pack(f">B{len(n)}sBH", len(n), n, 7, len(value)) + value for n, value in named.items())
    start = aws_prelude(len(head) + len(payload) + 16, len(head)) + head + payload
    return start + struct.pack(">I", zlib.crc32(start))


def aws_prelude(length, headers_length):
    lengths = struct.pack(">II", length, headers_length)
    return lengths + struct.pack(">I", zlib.crc32(lengths))


def aws_events(events):
    """Of `{type: payload}` objects. Each gets padding of another length."""
    return [
        aws_frame(
            compact(payload | {"p": string.ascii_letters[: number * 7 % 50 + 1]}),
            event_type=name,
            content_type="application/json",
            message_type="event",
        )
        for number, event in enumerate(events)
        for name, payload in event.items()
    ]


def aws_exception(kind, message):
    return aws_frame(compact({"message": message}), exception_type=kind, message_type="exception")


def converse_delta(index=0, **delta):
    return {"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}


def converse_events(*texts):
    usage = {"inputTokens": 3, "outputTokens": len(texts), "totalTokens": 3 + len(texts)}
    return [
        {"messageStart": {"role": "assistant"}},
        *(converse_delta(text=text) for text in texts),
        {"contentBlockStop": {"contentBlockIndex": 0}},
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": {"usage": usage, "metrics": {"latencyMs": 5}}},
    ]


def claude_events(*texts):
    usage = {"input_tokens": 3, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude", "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}} for t in texts),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": len(texts)}},
        {"type": "message_stop"},
    ]


def aws_chunks(events):
    return aws_events({"chunk": {"bytes": base64.b64encode(compact(event)).decode()}} for event in events)


class Stream(NamedTuple):
    api: str
    target: str
    request: dict
    content_type: str
    events: object
    """From texts."""
    framed: object
    """From events."""
    error: bytes
    """A frame that says "Overloaded"."""

    def chunks(self, *texts):
        return self.framed(self.events(*texts))


_GOOGLES_ERROR = compact({"error": {"code": 503, "message": "Overloaded", "status": "UNAVAILABLE"}})
_AWS_ERROR = aws_exception("throttlingException", "Overloaded")
_GOOGLES_EVENT = b"data: %b\r\n\r\n" % _GOOGLES_ERROR
_GEMINI_ARRAY = f"{GEMINI}:streamGenerateContent"
_GEMINI_SSE = f"{_GEMINI_ARRAY}?alt=sse"
STREAMS = {
    "Gemini, SSE": Stream(
        "gemini", _GEMINI_SSE, ASK_GEMINI, "text/event-stream", gemini_events, gemini_sse, _GOOGLES_EVENT
    ),
    "Gemini, array": Stream(
        "gemini", _GEMINI_ARRAY, ASK_GEMINI, "application/json", gemini_events, gemini_array, b",%b]" % _GOOGLES_ERROR
    ),
    "Ollama": Stream(
        "ollama", "/api/chat", ASK_OLLAMA, "application/x-ndjson", ollama_events, ndjson, b'{"error":"Overloaded"}\n'
    ),
    "Converse": Stream(
        "bedrock", f"{BEDROCK}/converse-stream", ASK_CONVERSE, AWS, converse_events, aws_events, _AWS_ERROR
    ),
    "Messages at Bedrock": Stream(
        "messages", f"{BEDROCK}/invoke-with-response-stream", ASK_CLAUDE, AWS, claude_events, aws_chunks, _AWS_ERROR
    ),
}


async def record_of(target, request, *steps, method="POST", headers=None, reply_headers=None, options=None, **reply):
    """Of one exchange with a host that plays the steps. Dicts stand for their JSON."""
    request, *steps = (compact(one) if isinstance(one, dict) else one for one in (request, *steps))
    sent = [(name.encode(), value.encode()) for name, value in (reply_headers or {}).items()]
    recorder, app = recorded(host(*steps, headers=sent, **reply), **{"include": ["*"]} | (options or {}))
    await call(app, method, target, request, headers)
    (record,) = await recorder.records()
    return record


def replied(record, kind):
    """The parts of one class in its reply."""
    turns = [turn for turn in turns_of(record) if turn.source == "response" and not turn.choice]
    return [part for turn in turns for part in turn.parts if isinstance(part, kind)]


def said(record):
    return "".join(part.text for part in replied(record, Text))
