import base64
import json
import os
import random
import subprocess
from datetime import datetime

import pytest
from markdown_it import MarkdownIt

from asgi_recorder import Record
from asgi_recorder._exports import FORMATS
from asgi_recorder._record.record import Stored
from tests.support.asgi import call, chat_stream, get, host, listed, question, read_request, recorded, text_of
from tests.support.parts import program
from tests.support.servers import serve

AWKWARD = [
    "it's $(touch ran) `touch ran` \"; touch ran #",
    "```\n# heading\n<img src=x>\n````\n[a](b)",
    "\x1b[2J\x07\x00\r\x9b\u2028\u202e\t%s \\n \\0101 \\c 你😀",
    "@/etc/hostname",
    "'",
]


def export(format, *records, base_url="http://service"):
    chosen = FORMATS[format]
    entries = (chosen.entry(Stored.from_record(record), None, base_url) for record in records)
    return chosen.head + chosen.separator.join(entries) + chosen.tail


def has_controls(data):
    return any(not char.isprintable() and char not in "\n\t" for char in data.decode())


async def test_jsonl_has_a_versioned_line_for_each_record_that_matches():
    _, app = recorded()
    for model in "aba":
        await call(app, body=question(AWKWARD[2], model))
    reply = await get(app, "/export?model=a")
    assert [json.loads(line) for line in reply.body.decode().splitlines()] == [
        record | {"format_version": 1} for record in await listed(app, "?model=a")
    ]


@pytest.mark.parametrize("query", ["format=xml", "base_url=ftp://a", "base_url=http://u:p@a", "base_url=http://a:x"])
async def test_bad_parameter_is_named(query):
    reply = await get(recorded()[1], f"/export?{query}")
    assert (reply.status, reply.json()["error"]["param"]) == (400, query.partition("=")[0])


async def test_empty_har_is_valid():
    assert (await get(recorded()[1], "/export?format=har")).json()["log"]["entries"] == []


async def test_har_has_every_required_field_and_timings_that_add_up():
    _, app = recorded(host(*chat_stream("a", "b")))
    await call(app, target="/v1/chat/completions?api-version=1&key=secret")
    await call(app)
    log = (await get(app, "/export?format=har&base_url=https://example.com/llm/")).json()["log"]
    assert (log["version"], log["creator"]["name"], len(log["entries"])) == ("1.2", "asgi-recorder", 2)
    entry, common = log["entries"][0], {"httpVersion", "cookies", "headers", "headersSize", "bodySize"}
    assert entry.keys() == {"startedDateTime", "time", "request", "response", "cache", "timings", "_record"}
    assert entry["request"].keys() == common | {"method", "url", "queryString", "postData"}
    assert entry["response"].keys() == common | {"status", "statusText", "content", "redirectURL"}
    assert entry["request"]["url"] == "https://example.com/llm/v1/chat/completions?api-version=1"
    assert entry["request"]["postData"] == {"mimeType": "application/json", "text": question().decode()}
    assert text_of({"response": entry["response"]["content"]["text"]}) == "ab"
    assert sum(entry["timings"].values()) == pytest.approx(entry["time"])
    started = datetime.fromisoformat(entry["startedDateTime"]).timestamp()
    assert started == pytest.approx(entry["_record"]["started_at"], abs=0.002)


@pytest.mark.parametrize("format", FORMATS)
async def test_large_export_is_sent_in_pieces(format):
    _, app = recorded()
    for number in range(20):
        await call(app, body=question(f"word{number} " * 10_000))
    reply = await get(app, f"/export?format={format}")
    assert len(reply.body) > 1_000_000
    assert max(map(len, reply.chunks)) < 200_000


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize("format", FORMATS)
def test_no_format_holds_a_control_character(format, text):
    fields = dict.fromkeys(("id", "model", "method", "url", "request", "response", "user_agent", "upstream"), text)
    assert not has_controls(export(format, Record(**fields, headers={"openai-beta": text}, query={text: text})))


@pytest.mark.parametrize("text", AWKWARD)
def test_recorded_text_never_becomes_markup(text):
    def shape(text):
        call = {"id": text, "function": {"name": text, "arguments": text}}
        request = json.dumps({"messages": [{"role": text, "content": text, "tool_calls": [call]}]})
        record = Record(id=text, model=text, url=text, request=request, response=text, annotations={"prompt": text})
        tokens = MarkdownIt().parse(export("markdown", record).decode())
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens]

    assert shape(text) == shape("Harmless")


def test_markdown_reads_as_the_conversation():
    reply = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Paris"}}]})
    record = Record(id="r1", model="m", url="/v1/x", request=question("Capital?").decode(), response=reply)
    assert export("markdown", record).decode().partition("### Request\n\n")[2] == (
        "**User** `messages[0]`\n\n```text\nCapital?\n```\n\n### Reply\n\n**Assistant**\n\n```text\nParis\n```\n"
    )


@pytest.fixture(scope="module")
def receiver():
    seen = []

    async def app(scope, receive, send):
        seen.append((scope, await read_request(receive)))
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    with serve(app, lifespan="off") as url:
        yield url, seen


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_curl_sends_exactly_the_recorded_request(shell, receiver, tmp_path):
    program("curl")
    url, seen = receiver
    seen.clear()
    chance = random.Random(1)
    bodies = [*AWKWARD, "x'" * 200_000, *("".join(chance.choices("".join(AWKWARD), k=40)) for _ in range(20))]
    headers = {"anthropic-beta": AWKWARD[0], "@/etc/hostname": "x"}
    records = [Record(id="r", url=f"/{AWKWARD[0]}[1-2]", request=body, headers=headers) for body in bodies]
    script = export("curl", *records, base_url=url)
    subprocess.run([shell, "-e"], input=script, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True)
    assert [body.decode() for _, body in seen] == bodies
    assert {scope["path"] for scope, _ in seen} == {records[0].url}
    sent = dict(seen[0][0]["headers"])
    assert sent[b"anthropic-beta"].decode() == AWKWARD[0]
    assert b"authorization" not in sent
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("api", "header"), [("chat", (b"authorization", b"Bearer k")), ("messages", (b"x-api-key", b"k"))]
)
def test_curl_takes_the_key_from_the_environment(api, header, receiver):
    program("curl")
    url, seen = receiver
    script = export("curl", Record(id="r", api=api, request="{}"), base_url=url)
    subprocess.run(["sh", "-e"], input=script, env={"PATH": os.environ["PATH"], "API_KEY": "k"}, check=True)
    assert header in seen[-1][0]["headers"]


@pytest.mark.parametrize(
    ("upstream", "origin"),
    [(None, "http://service"), ("example.com:443", "https://example.com"), ("[::1]:8080", "http://[::1]:8080")],
)
def test_curl_of_an_outbound_call_goes_to_its_upstream(upstream, origin):
    command = export("curl", Record(id="r", url="/v1/x", request="{}", upstream=upstream)).decode()
    assert command.split()[1].strip("'") == f"{origin}/v1/x"


async def test_curl_says_when_the_request_was_cut():
    _, app = recorded()
    await call(app, body=question("data:image/png;base64," + base64.b64encode(bytes(999)).decode()))
    first, second, *_ = (await get(app, "/export?format=curl")).body.decode().split("\n")
    assert first.startswith("# This is not the whole request") and "inline media" in first
    assert second.startswith("curl http://localhost/v1/chat/completions")
