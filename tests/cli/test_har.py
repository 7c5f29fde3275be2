"""HAR files of other tools: their model calls are read as live ones are, and the rest is left out."""

import base64
import json

import pytest

from tests.support.apis import GEMINI, gemini_events, gemini_sse
from tests.support.asgi import CHAT, chat_reply, chat_stream, question

OPENAI, KEY, COOKIE = "https://api.openai.com", "sk-made-up-0123456789-marker", "made-up-login-0123456789"
STREAM = b"".join(chat_stream("Hé", "llo ", "😀"))


def entry(url=OPENAI + CHAT, asked=None, reply=None, kind="application/json", status=200, method="POST", **more):
    headers = {":authority": "any", "Authorization": f"Bearer {KEY}", "Cookie": f"sid={COOKIE}", "User-Agent": "ua"}
    request = {"method": method, "url": url, "headers": pairs(headers), "cookies": pairs({"sid": COOKIE})}
    request["postData"] = {"mimeType": "application/json", "text": (asked or question()).decode()}
    content = {"mimeType": kind, "text": (chat_reply() if reply is None else reply).decode()}
    told = pairs({"Content-Type": kind, "Content-Encoding": "gzip", "Set-Cookie": f"sid={COOKIE}"})
    response = {"status": status, "headers": told, "content": content}
    return {
        "startedDateTime": "2026-12-30T11:00:00.250+01:00",
        "time": 1500,
        "request": request,
        "response": response,
    } | more


def pairs(values):
    return [{"name": name, "value": value} for name, value in values.items()]


@pytest.fixture
def har(tmp_path):
    def write(*entries):
        log = {
            "version": "1.2",
            "creator": {"name": "other", "version": "1"},
            "pages": [{"id": "p"}],
            "entries": entries,
        }
        (path := tmp_path / "saved.har").write_text(json.dumps({"log": log}, indent=2))
        return path

    return write


def text(line):
    return json.loads(line["response"])["choices"][0]["message"]["content"]


def test_model_calls_are_folded_and_other_entries_are_left_out(cli, har):
    others = entry("https://shop.example/app.js", method="GET"), entry("https://shop.example/api/chat", b"{}", b"{}")
    file = har(*others, entry(reply=STREAM, kind="text/event-stream"))
    result = cli("list", "--file", file)
    (line,) = result.lines
    assert (text(line), line["api"], line["streamed"], line["state"]) == ("Héllo 😀", "chat", True, "completed")
    assert (line["upstream"], line["direction"], line["url"]) == ("api.openai.com:443", "outbound", CHAT)
    assert (line["started_at"], line["duration_ms"], line["ttft_ms"]) == (1798624800.25, 1500, None)
    assert "left out 2 of its entries" in result.err and cli("show", line["id"], "--file", file).code == 0


def test_credentials_are_removed_wherever_they_are_quoted(cli, har):
    tool = {"type": "mcp", "server_url": "https://tools.example", "authorization": "made-up-tool-token"}
    refusal = json.dumps({"error": {"message": f"Bad key {KEY} of {COOKIE}"}}).encode()
    gemini = (
        f"https://generativelanguage.googleapis.com{GEMINI}:streamGenerateContent?alt=sse&key=AIza-made-up-0123456789"
    )
    file = har(
        entry(f"https://ann:made-up-password@api.openai.com{CHAT}", reply=refusal, status=401),
        entry(OPENAI + "/v1/responses", json.dumps({"model": "m", "input": "hi", "tools": [tool]}).encode()),
        entry(gemini, reply=b"".join(gemini_sse(gemini_events("a", "b"))), kind="text/event-stream"),
    )
    out = cli("export", "--file", file, "--format", "har").out
    assert len(json.loads(out)["log"]["entries"]) == 3 and "Bad key" in out and "made-up" not in out


def test_a_body_in_base64_and_events_that_are_saved_apart(cli, har):
    packed, apart = entry(kind="text/event-stream"), entry(reply=b"", kind="text/event-stream")
    packed["response"]["content"] |= {"text": base64.b64encode(STREAM).decode(), "encoding": "base64"}
    events = [part.removeprefix("data: ") for part in STREAM.decode().split("\n\n") if part]
    apart["_eventSourceMessages"] = [{"time": 1, "eventName": "message", "eventId": "", "data": one} for one in events]
    assert list(map(text, cli("list", "--file", har(packed, apart)).lines)) == ["Héllo 😀"] * 2


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
def test_a_stream_whose_bytes_were_taken_for_characters(cli, har, encoding):
    file = har(entry(reply=STREAM.decode(encoding).encode(), kind="text/event-stream"))
    assert "Ã" in STREAM.decode(encoding) and text(cli("list", "--file", file).lines[0]) == "Héllo 😀"


def test_a_call_gets_its_list_price_and_one_that_cannot_be_read_is_counted(cli, har):
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0}
    reply = json.dumps(json.loads(chat_reply()) | {"model": "gpt-4o", "usage": usage}).encode()
    file = har(entry(asked=question(model="gpt-4o"), reply=reply), entry(OPENAI + "/v1/videos"))
    total = cli("stats", "--file", file).lines[0]["total"]
    assert (total["count"], total["cost"], total["unread"]["paths"][0]["path"]) == (1, 2.5, "/v1/videos")


def test_a_reply_that_was_not_saved_or_never_came_says_so(cli, har):
    file = har(entry(reply=b"", kind="text/event-stream"), entry(reply=b"", status=0, time=-1))
    unsaved, failed = cli("list", "--file", file).lines
    assert (unsaved["state"], unsaved["truncated"], failed["state"]) == ("completed", True, "failed")
    assert cli("stats", "--file", file).lines[0]["total"]["unpriced"] == 1


def test_each_response_on_a_websocket_is_a_record(cli, har):
    def exchange(at, id, said):
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]}]
        reply = {"id": id, "object": "response", "status": "completed", "output": output, "usage": {"output_tokens": 2}}
        asked = {"type": "response.create", "model": "m", "input": "hi"}
        done = {"type": "response.completed", "response": reply}
        return [
            {"type": way, "time": 1798624800 + time, "opcode": 1, "data": json.dumps(event)}
            for way, time, event in (("send", at, asked), ("receive", at + 2, done))
        ]

    messages = [*exchange(1, "resp_1", "one"), *exchange(10, "resp_2", "two"), exchange(20, "resp_3", "")[0]]
    socket = entry("wss://api.openai.com/v1/responses", method="GET", status=101, _webSocketMessages=messages)
    result = cli("list", "--file", har(socket))
    found = [(line["started_at"] - 1798624800, line["duration_ms"], line["state"]) for line in result.lines]
    assert found == [(1, 2000, "completed"), (10, 2000, "completed"), (20, 0, "disconnected")]
    assert result.lines[1]["transport"] == "websocket" and '"two"' in result.lines[1]["response"]
    assert "made-up" not in result.out


def test_an_image_in_a_prompt_can_be_seen(cli, har):
    image = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 40).decode()
    content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}]
    file = har(entry(asked=question(content)))
    assert image not in cli("list", "--file", file).out
    assert image in cli("export", "--file", file, "--format", "html").out


def test_a_bad_entry_costs_no_other(cli, har):
    result = cli("list", "--file", har(entry(startedDateTime="noon"), {"startedDateTime": ""}, entry()))
    assert len(result.lines) == 1 and "a value has the wrong form" in result.err and "has no request" in result.err


def test_a_file_with_no_model_call_says_so(cli, har):
    result = cli("list", "--file", har(entry("https://shop.example/", method="GET")))
    assert result.code == 1 and "none of its 1 entries is a call to a model" in result.err
