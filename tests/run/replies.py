"""What the mock of the providers answers."""

import json
import re

import zstandard

from tests.run import task
from tests.run.session import MARK, Session, new_id
from tests.support import apis
from tests.support.asgi import DONE, chat_stream, chunk, frame

WAIT = object()
"""In a reply: the rest comes once the file `go` is there."""
BREAK = object()
"""In a reply: the connection closes here."""
COMMAND = "echo ran > proof.txt"
JSON, SSE = "application/json", "text/event-stream"
SHELLS = {
    "Bash": {"command": COMMAND},
    "bash": {"command": COMMAND, "description": "Writes a file"},
    "run_shell_command": {"command": COMMAND},
}
POLICY = {"uuid": "policy-1", "checksum": "sha256:0", "settings": {"permissions": {"deny": ["Bash"]}}}
TOO_MANY = {"type": "rate_limit_error", "code": "rate_limit_exceeded", "message": "Please try again in 10ms."}
EXHAUSTED = {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "Please retry in 10ms."}

sessions = {}


def session_of(headers):
    found = re.search(rf"({MARK}|{task.MARK})-\w+", str(headers))
    return found and sessions.setdefault(found[0], Session() if found[1] == MARK else task.Task())


def to(target, headers, body):
    """A status, a content type and chunks."""
    path = target.partition("?")[0]
    if headers.get(b"content-encoding") == b"zstd":
        body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
    asked = json.loads(body) if body.startswith(b"{") else {}
    if path == "/api/claude_code/settings" and b"with-policy" in b"".join(headers.values()):
        return 200, JSON, [apis.compact(POLICY)]
    if (session := session_of(headers)) and path.endswith(("/messages", "enerateContent")):
        return in_session(session, path, asked)
    if path.endswith("/chat/completions") and asked:
        return chat(asked)
    if path.endswith("/messages"):
        return messages(asked)
    if path == "/v1/responses":
        events = responses_events(asked, len(body))
        return named(events) if asked.get("stream") else (200, JSON, [apis.compact(events[-1]["response"])])
    if path.endswith("enerateContent"):
        return gemini(asked, "stream" in path)
    if path.endswith("/converse-stream"):
        return 200, apis.AWS, apis.aws_events(apis.converse_events("hel", "lo"))
    if path == "/api/chat":
        return 200, "application/x-ndjson", apis.ndjson(apis.ollama_events("hel", "lo"))
    return (200, "text/plain", [b"a file"]) if path == "/file" else (404, JSON, [b'{"error":{"message":"no"}}'])


def in_session(session, path, asked):
    session.note(asked)
    if path.endswith("/messages"):
        events = session.messages(asked)
        return named(events) if events else (429, JSON, [apis.compact({"type": "error", "error": TOO_MANY})])
    event = session.gemini(asked, re.search(r"([^/]+):", path)[1])
    return (200, SSE, apis.gemini_sse([event])) if event else (429, JSON, [apis.compact({"error": EXHAUSTED})])


def shell_to_call(tools, asked, result_mark):
    names = [tool.get("name") for tool in tools or ()]
    return None if f'"{result_mark}"' in json.dumps(asked) else next((name for name in SHELLS if name in names), None)


def named(events):
    return 200, SSE, [f"event: {event['type']}\n".encode() + frame(event) for event in events]


def chat(asked):
    if asked.get("user") == "cut":
        return 200, SSE, [chunk("so far"), BREAK]
    if asked.get("user") == "slow":
        return 200, SSE, [chunk("so far"), WAIT, *chat_stream(" and the rest")[1:-1], DONE]
    if asked.get("stream"):
        return 200, SSE, chat_stream("hel", "lo")
    choice = {"index": 0, "message": {"role": "assistant", "content": "hello"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 2000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 0}}
    reply = {"id": "c1", "object": "chat.completion", "created": 1, "model": "gpt-4o", "choices": [choice]}
    return 200, JSON, [apis.compact(reply | {"usage": usage | {"total_tokens": 2010}})]


def messages(asked):
    events = apis.claude_events("hello")
    events[0]["message"]["model"] = asked["model"]
    if shell := shell_to_call(asked.get("tools"), asked["messages"], "tool_result"):
        events[1]["content_block"] = {"type": "tool_use", "id": "toolu_1", "name": shell, "input": {}}
        events[2]["delta"] = {"type": "input_json_delta", "partial_json": json.dumps(SHELLS[shell])}
        events[4]["delta"]["stop_reason"] = "tool_use"
    whole = events[0]["message"] | {"content": [{"type": "text", "text": "hello"}], "stop_reason": "end_turn"}
    return named(events) if asked.get("stream") else (200, JSON, [apis.compact(whole)])


def gemini(asked, is_stream):
    tools = [one for tool in asked.get("tools", ()) for one in tool.get("functionDeclarations", ())]
    shell = shell_to_call(tools, asked["contents"], "functionResponse")
    part = {"functionCall": {"name": shell, "args": SHELLS[shell]}} if shell else {"text": "hello"}
    event = apis.gemini_event(part, finish="STOP")
    return (200, SSE, apis.gemini_sse([event])) if is_stream else (200, JSON, [apis.compact(event)])


def responses_events(asked, number):
    text = {"type": "output_text", "text": "hello", "annotations": []}
    output = [{"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [text]}]
    if asked.get("generate") is False:
        output = []
    elif '"additional_tools"' in json.dumps(asked.get("input")):  # Codex has one tool, which runs JavaScript
        code = f"await tools.exec_command({json.dumps({'cmd': COMMAND})})"
        output = [{"type": "custom_tool_call", "id": "ctc_1", "call_id": "call_1", "name": "exec", "input": code}]
    return as_events(asked, f"resp_{number}", output, 1000)


def socket_events(headers, asked, number):
    if not (session := session_of(headers)):
        return responses_events(asked, number)
    session.note(asked)
    if reply := session.responses(asked):
        return as_events(asked, new_id("resp"), *reply)
    return [{"type": "response.failed", "response": {"id": new_id("resp"), "status": "failed", "error": TOO_MANY}}]


def as_events(asked, id, output, read):
    usage = {"input_tokens": read, "output_tokens": 10 * len(output), "total_tokens": read + 10 * len(output)}
    begun = {"id": id, "object": "response", "created_at": 1, "model": asked["model"], "output": []}
    events = [
        {"type": "response.created", "response": begun | {"status": "in_progress"}},
        *({"type": "response.output_item.done", "output_index": at, "item": item} for at, item in enumerate(output)),
        {"type": "response.completed", "response": begun | {"status": "completed", "output": output, "usage": usage}},
    ]
    return [event | {"sequence_number": index} for index, event in enumerate(events)]
