import asyncio
import base64
import json
import random

import pytest

from asgi_recorder import Record
from asgi_recorder._conversations.text_diff import differences
from asgi_recorder._replay import destination
from tests.cli.conftest import cli, no_default_service  # noqa: F401
from tests.cli.support import SAMPLE, terminal
from tests.support.apis import STREAMS, compact
from tests.support.asgi import CHAT, call, chat_reply, chat_stream, get, host, question, read_request, recorded
from tests.support.servers import free_port, serve

pytestmark = pytest.mark.usefixtures("no_default_service")


@pytest.fixture
def replay(request):
    return lambda *arguments: request.getfixturevalue("cli")("replay", *arguments)


@pytest.fixture
def recording(tmp_path):
    """A file of the requests with these bodies, as a real recorder kept them."""

    def make(*bodies, reply=None, target=CHAT, headers=None, **options):
        _, app = recorded(reply, **options)
        for body in bodies:
            asyncio.run(call(app, target=target, body=body, headers=headers))
        (tmp_path / "recorded.jsonl").write_bytes(asyncio.run(get(app, "/export")).body)
        return tmp_path / "recorded.jsonl"

    return make


def test_a_request_whose_body_held_a_credential_is_refused_for_that(replay, recording):
    file = recording(question(mcp_servers=[{"authorization_token": "sk-made-up-marker"}]))
    (line,) = replay(file, "--to", f"http://127.0.0.1:{free_port()}").lines
    assert line["outcome"] == "refused" and "credentials in its body are missing" in line["note"]


class Target:
    def __init__(self, app=None):
        self.app, self.seen, self.active, self.most = app or host(), [], 0, 0

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self.seen.append((scope, await read_request(receive)))
            self.active += 1
            self.most = max(self.most, self.active)
            await asyncio.sleep(0.05)
            self.active -= 1
            await self.app(scope, lambda: asyncio.sleep(0, {}), send)


def test_request_is_sent_as_it_was_with_the_given_headers(replay, recording):
    body, target = b'{ "model": "m",\n "seed": 123456789012345678901234567890, "prompt": "\\ud800" }', Target()
    file = recording(body, target=CHAT + "?api-version=1", headers={"anthropic-version": "v", "authorization": "old"})
    with serve(target) as url:
        result = replay(file, "--to", url, "-H", "Authorization: Bearer new")
        replay(file, "--to", url + "/other/v1", "--model", "bigger")
    (first, sent), (second, changed) = target.seen
    assert (result.code, result.lines[0]["outcome"], sent) == (0, "same", body)
    assert (first["path"], first["query_string"], second["path"]) == (CHAT, b"api-version=1", "/other" + CHAT)
    assert {(b"anthropic-version", b"v"), (b"authorization", b"Bearer new")} <= set(first["headers"])
    assert changed == body.replace(b'"m"', b'"bigger"')
    assert "Bearer" not in result.out + result.err


def test_differences_and_timings_stand_side_by_side(replay, recording):
    file = recording(question(stream=True), reply=host(*chat_stream("The sky ", "is blue.")))
    with serve(Target(host(*chat_stream("The sky ", "is grey.")))) as url:
        text, (line,) = replay(file, "--to", url, "--text"), replay(file, "--to", url).lines
    rows = {row.split()[0]: " ".join(row.split()) for row in text.out.splitlines() if row.strip()}
    assert rows["reply"] == "reply The sky is [-blue-]. The sky is {+grey+}."
    assert rows["first"].count("s") >= 3 and "%" in rows["total"]
    assert (text.code, line["outcome"], line["replayed"]["text"]) == (0, "different", "The sky is grey.")
    assert line["replayed"]["duration_ms"] >= line["replayed"]["ttft_ms"] >= 50


def test_concurrency_is_bounded_and_results_keep_their_order(replay, recording):
    file, target = recording(*[question()] * 12), Target()
    with serve(target) as url:
        result = replay(file, "--to", url, "--concurrency", 3)
    assert result.ids == [json.loads(line)["id"] for line in file.read_text().splitlines()]
    assert 1 < target.most <= 3


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (question("word " * 999), {"max_body_bytes": 1000}, "cut to fit max_body_bytes"),
        (question("word " * 99_999), {"max_body_bytes": 1000}, "cut to fit max_body_bytes"),
        (json.dumps({"input": list(range(999))}).encode(), {"max_body_bytes": 1000}, "cut to fit max_body_bytes"),
        (question("data:image/png;base64," + base64.b64encode(bytes(999)).decode()), {}, "inline media"),
        (question(), {"record_bodies": False}, "not recorded"),
        (b"\xff\x01\x02\x03\x04", {}, "binary"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_cut_request_is_refused_with_the_reason(replay, recording, body, options, reason):
    target = Target()
    with serve(target) as url:
        result = replay(recording(body, **options), "--to", url)
    assert (result.code, result.lines[0]["outcome"], target.seen) == (1, "refused", [])
    assert reason in result.lines[0]["note"]


def test_cut_reply_or_a_prompt_that_merely_looks_cut_is_no_reason_to_refuse(replay, recording):
    with serve(Target()) as url:
        cut = replay(recording(question(), reply=host(chat_reply("word " * 999)), max_body_bytes=1000), "--to", url)
        alike = replay(recording(question("ls said: a b ...[truncated 500 chars]")), "--to", url)
    assert (cut.code, cut.lines[0]["outcome"], alike.lines[0]["outcome"]) == (0, "different", "same")
    assert "cut to fit" in cut.lines[0]["note"]


def test_ids_of_tool_calls_do_not_count_but_every_value_of_an_embedding_does(replay, recording):
    def calling(id, arguments):
        calls = [{"id": id, "function": {"name": "f", "arguments": arguments}}]
        return host(json.dumps({"id": id, "choices": [{"message": {"content": None, "tool_calls": calls}}]}).encode())

    def embedding(last):
        return host(json.dumps({"data": [{"embedding": [0, 0, 0, 0, last]}]}).encode())

    pairs = [(calling("1", '{"a":1,"b":2}'), calling("2", '{"b": 2, "a": 1}')), (embedding(1), embedding(2))]
    for (before, after), outcome in zip(pairs, ("same", "different"), strict=True):
        with serve(after) as url:
            assert replay(recording(question(), reply=before), "--to", url).lines[0]["outcome"] == outcome


def test_failures_are_named_and_stop_no_other_request(replay, recording):
    file = recording(question(), question())
    with serve(host(b'{"error":{"message":"No such model"}}', status=404)) as url:
        refused = replay(file, "--to", url)
    with serve(host(b"data: {}\n\n", lambda: asyncio.sleep(1))) as url:
        slow = replay(file, "--to", url, "--timeout", 0.2)
    absent = replay(file, "--to", f"http://127.0.0.1:{free_port()}")
    for result, words in ((refused, "404: No such model"), (slow, "within 0.2 s"), (absent, "connection refused")):
        assert (result.code, result.err) == (1, "asgi-recorder: 2 failed.\n")
        assert all(words in line["note"] for line in result.lines)


def test_record_of_a_service_is_replayed_by_its_id_whatever_the_services_variables(replay, monkeypatch):
    recorder, app = recorded()
    asyncio.run(call(app))
    (record,) = asyncio.run(recorder.records())
    monkeypatch.setenv("ASGI_RECORDER_SAMPLE_RATE", "0")
    with serve(app) as url:
        assert replay(record.id, "--url", url, "--to", url).lines[0]["outcome"] == "same"


def test_terminal_gets_a_progress_bar():
    with serve(Target(host(chat_reply("Paris\x1b]0;x\x07")))) as url, terminal("replay", SAMPLE, "--to", url) as screen:
        assert screen.finish() == 0
    assert "Replaying" in screen.text and "3/3" in screen.text and "3 different." in screen.text
    assert "\x07" not in screen.text


@pytest.mark.parametrize(
    ("path", "to", "expected"),
    [
        (CHAT, "/", CHAT),
        (CHAT, "/v1", CHAT),
        (CHAT, "/llm", "/llm" + CHAT),
        ("/llm" + CHAT, "/llm", "/llm" + CHAT),
        ("/engines/llama.cpp" + CHAT, "/v1/", CHAT),
        (CHAT, "/v1beta/openai", "/v1beta/openai/chat/completions"),
        (CHAT, "/deployments/b/chat/completions", "/deployments/b/chat/completions"),
        ("/v1/images/edits", "/api/v2", "/api/v2/images/edits"),
        ("@elsewhere/x", "", "/@elsewhere/x"),
    ],
)
def test_destination(path, to, expected):
    assert destination(Record(id="r", url=path), "http://server" + to) == "http://server" + expected


def test_differences_add_up_to_both_texts():
    chance = random.Random(2)
    for size in [*range(60), 20_000]:
        texts = ["".join(chance.choices(["a ", "b", "\n", "你", ". ", "😀"], k=size)) for _ in range(2)]
        pairs = differences(*texts)
        assert ["".join(pair[side] for pair in pairs) for side in (0, 1)] == texts


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_a_stream_of_any_api_is_replayed_and_compared(replay, recording, stream):
    def reply(*texts):
        return host(*stream.chunks(*texts), content_type=stream.content_type)

    file = recording(compact(stream.request), reply=reply("a", "b"), target=stream.target, include=["*"])
    for texts, outcome in ((["ab"], "same"), (["a", "c"], "different")):
        with serve(target := Target(reply(*texts))) as url:
            assert [line["outcome"] for line in replay(file, "--to", url).lines] == [outcome]
        ((scope, body),) = target.seen
        assert (f"{scope['path']}?{scope['query_string'].decode()}".rstrip("?"), body) == (
            stream.target,
            compact(stream.request),
        )


def test_a_signed_call_is_sent_only_with_a_key_and_its_model_is_set_in_the_path(replay, recording):
    stream, signature = STREAMS["Converse"], {"authorization": "AWS4-HMAC-SHA256 Credential=A/1, Signature=abc"}
    file = recording(compact(stream.request), target=stream.target, headers=signature)
    with serve(target := Target()) as url:
        (line,) = replay(file, "--to", url).lines
        assert line["outcome"] == "refused" and "AWS signature" in line["note"] and not target.seen
        replay(file, "--to", url, "-H", "Authorization: Bearer k", "--model", "arn:aws:1:profile/nova")
    ((scope, body),) = target.seen
    assert (scope["raw_path"], body) == (b"/model/arn:aws:1:profile%2Fnova/converse-stream", compact(stream.request))
