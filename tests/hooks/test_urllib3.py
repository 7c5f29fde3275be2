"""urllib3, requests and boto3, with the hook against without it."""

import gc
import io
import json

import boto3
import pytest
import requests
import urllib3
import vcr
from botocore.config import Config

from tests.serving.support import self_signed
from tests.support.apis import ASK_CONVERSE, AWS, CLAUDE, STREAMS, compact
from tests.support.asgi import CHAT, question, text_of
from tests.support.scripted import (
    BROKEN,
    CLOSE,
    EVENTS,
    HANG,
    PAUSE,
    REPLIES,
    SLOW,
    UNFINISHED,
    chunked,
    compare,
    head,
    hooked,
    refusing_address,
    scripted_server,
    tunnel,
    whole,
)

ASKED = question("héllo")
KEY = "sk-0123456789abcdefghijklmnop"
IS_OLD = urllib3.__version__.startswith("1.")


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def post(url, pool=None, **options):
    return (pool or urllib3.PoolManager()).urlopen("POST", url, **{"body": ASKED, "retries": False} | options)


def read_into(response):
    buffer = bytearray(50)
    return [bytes(buffer[:size]) for size in iter(lambda: response.readinto(buffer), 0)]


READERS = {
    "read": lambda response: response.read(),
    "read in pieces": lambda response: list(iter(lambda: response.read(50), b"")),
    "read undecoded": lambda response: response.read(decode_content=False),
    "stream": lambda response: b"".join(response.stream(50)),
    "lines": list,
    "drain": lambda response: response.drain_conn(),
}
if "read1" in vars(urllib3.HTTPResponse):
    READERS |= {"read1": lambda response: b"".join(iter(response.read1, b"")), "readinto": read_into}


@pytest.mark.parametrize("reply", REPLIES)
def test_every_way_to_read_gives_the_same_bytes_and_connections_and_one_record(server, reply):
    def client(url):
        with urllib3.PoolManager() as pool:
            responses = (post(url, pool, preload_content=False) for _ in READERS)
            seen = [(type(one), read(one)) for read, one in zip(READERS.values(), responses, strict=True)]
            return seen, post(url, pool).data

    records = compare(server, client, *[REPLIES[reply]] * (len(READERS) + 1))
    assert server.connections == (len(records) if reply == "until closed" else 1)
    assert [(one.state, text_of(one), json.loads(one.request), one.upstream, one.truncated) for one in records] == [
        ("completed", "one two three", json.loads(ASKED), server.address, False)
    ] * (len(READERS) + 1)


@pytest.mark.parametrize("reply", SLOW)
def test_the_first_token_is_timed_even_inside_one_long_read(server, reply):
    server.play(SLOW[reply])
    with hooked() as records:
        post(server.url)
    assert PAUSE * 1000 <= records[0].ttft_ms < records[0].duration_ms


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_chunks_are_found_wherever_the_socket_cuts_them(server, size):
    wire = b"3;name=value\r\na\r\n\r\nA\r\n0\r\n\r\n56789\r\n0\r\nTrailer: 1\r\n\r\n"
    steps = [step for at in range(0, len(wire), size) for step in (0.002, wire[at : at + size])]
    server.play([head(200, "text/html", Transfer_Encoding="chunked"), *steps])
    with hooked() as records:
        post(server.url)
    assert [(one.state, one.response) for one in records] == [("completed", "a\r\n0\r\n\r\n56789")]


BODIES = {
    "str": lambda: {"body": ASKED.decode()},
    "bytearray": lambda: {"body": bytearray(ASKED)},
    "chunked bytes": lambda: {"body": ASKED, "chunked": True},
    "file": lambda: {"body": io.BytesIO(ASKED)},
    "chunked file": lambda: {"body": io.BytesIO(ASKED), "chunked": True},
    "text file": lambda: {"body": io.StringIO(ASKED.decode())},
    "list": lambda: {"body": [ASKED[:9], b"", ASKED[9:]]},
    "generator": lambda: {"body": (part for part in (ASKED[:9], ASKED[9:].decode())), "chunked": True},
}


@pytest.mark.parametrize("body", BODIES)
def test_every_kind_of_body_is_sent_unchanged_and_recorded(server, body):
    (record,) = compare(server, lambda url: post(url, **BODIES[body]()).data, whole())
    assert (json.loads(record.request), record.truncated) == (json.loads(ASKED), False)


def test_a_form_is_recorded(server):
    def client(url):
        return urllib3.PoolManager().request("POST", url, fields={"model": "whisper"}, multipart_boundary="edge").data

    assert "whisper" in compare(server, client, whole())[0].request


def test_an_upload_that_fails_is_marked_as_cut(server):
    def parts():
        yield ASKED[:9]
        raise LookupError("no more")

    (record,) = compare(server, lambda url: post(url, body=parts(), chunked=True), raises=LookupError)
    assert (record.state, record.request, record.truncated) == ("failed", ASKED[:9].decode(), True)


def test_a_request_made_by_an_upload_is_not_taken_for_its_reply(server):
    def client(url):
        def parts():
            yield post(server.origin + "/file").data

        return post(url, body=parts(), chunked=True).data

    (record,) = compare(server, client, whole(ASKED), whole())
    assert (record.model, text_of(record)) == ("m", "one two three")


def test_each_redirect_and_retry_is_a_record(server):
    def client(url):
        retries = urllib3.Retry(5, allowed_methods=None, status_forcelist=[503])
        return post(url, body=io.BytesIO(ASKED), retries=retries).data

    records = compare(server, client, whole(b"", 307, Location=server.url), whole(b"{}", 503), [CLOSE], whole())
    assert [record.status_code for record in records] == [307, 503, 500, 200]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("leave", ["close", "break", "drop", "collect", "release"])
def test_a_stream_that_is_left_ends_its_record(server, leave):
    def client(url):
        response = post(url, preload_content=False)
        chunks = response.stream(10_000)
        seen = next(chunks) if leave == "break" else response.read(len(EVENTS[0] + EVENTS[1]))
        if leave == "close":
            response.close()
        if leave == "release":
            response.release_conn()
        if leave == "collect":
            response.cycle = response
            del response, chunks
            gc.collect()
        return seen

    (record,) = compare(server, client, UNFINISHED)
    assert (record.state, record.status_code, text_of(record)) == ("disconnected", 200, "one ")


def test_an_interrupt_is_the_caller_leaving(server):
    def parts():
        raise KeyboardInterrupt
        yield

    server.play()
    with hooked() as records, pytest.raises(KeyboardInterrupt):
        post(server.url, body=parts(), chunked=True)
    assert [record.state for record in records] == ["disconnected"]


FAILURES = BROKEN | {
    "no head in time": [HANG],
    "no chunk in time": UNFINISHED,
    "bad chunk": [*chunked(EVENTS[:2]), b"what\r\n", CLOSE],
}


@pytest.mark.parametrize("preload", [True, False])
@pytest.mark.parametrize("reply", FAILURES)
def test_a_failure_raises_the_same_and_is_recorded(server, reply, preload):
    def client(url):
        timeout = urllib3.Timeout(read=0.25 if "time" in reply else 20)
        return post(url, timeout=timeout, preload_content=preload).data

    (record,) = compare(server, client, FAILURES[reply], raises=urllib3.exceptions.HTTPError)
    assert (record.state, record.model) == ("failed", "m")
    assert ("Timeout" in record.error) == ("time" in reply)


def test_a_refused_connection_is_recorded_without_its_key(server):
    with refusing_address() as address:
        url = f"http://{address}{CHAT}?key={KEY}"
        (record,) = compare(server, lambda _: requests.post(url, ASKED), raises=requests.ConnectionError)
    assert (record.state, record.upstream, record.model) == ("failed", address, "m")
    assert KEY not in repr(record)


def test_a_header_that_is_refused_is_not_quoted(server):
    (record,) = compare(server, lambda url: post(url, headers={"X-Own": f"{KEY}\n"}), raises=ValueError)
    assert "Invalid header value" in record.error
    assert KEY not in repr(record)


def test_through_a_proxy_the_upstream_is_the_provider(server):
    def client(_):
        proxies = {"http": f"http://user:{KEY}@{server.address}"}
        return requests.post(f"http://models.invalid:81{CHAT}", ASKED, proxies=proxies).content

    (record,) = compare(server, client, whole())
    assert (record.upstream, record.url, text_of(record)) == ("models.invalid:81", CHAT, "one two three")
    assert KEY not in repr(record)


def test_over_tls_through_a_tunnel(server, tmp_path):
    def client(_):
        return requests.post(
            f"https://{address}{CHAT}", ASKED, proxies={"https": server.origin}, verify=files[1]
        ).content

    files = list(map(str, self_signed(tmp_path)))
    with refusing_address() as address:
        (record,) = compare(server, client, tunnel(*files), REPLIES["gzip stream"])
    assert (record.upstream, text_of(record)) == (address, "one two three")


def test_other_calls_are_left_alone(server):
    def client(_):
        response = post(server.origin + "/upload", preload_content=False)
        return sorted(vars(response._fp.fp.raw)), response.read()

    assert compare(server, client, whole()) == []


@pytest.mark.parametrize("part", ["urllib3._header_bytes", "urllib3._as_bytes", "http_client._chunk_size"])
def test_a_fault_of_ours_costs_only_the_record(server, monkeypatch, part):
    monkeypatch.setattr(f"asgi_recorder._capture.hooks.{part}", lambda _: 1 / 0)
    assert compare(server, lambda url: requests.post(url, ASKED).content, REPLIES["stream"], faults=1) == []


def test_a_session_of_requests_made_earlier_is_covered_and_keeps_its_connection(server):
    server.play(whole(), REPLIES["gzip stream"], whole())
    with requests.Session() as session:
        session.post(server.url, ASKED)
        with hooked() as records:
            response = session.post(server.url, json=json.loads(ASKED), stream=True)
            assert [line for line in response.iter_lines() if line] == [event.strip() for event in EVENTS]
        session.post(server.url, ASKED)
    assert [(text_of(record), record.streamed) for record in records] == [("one two three", True)]
    assert server.connections == 1


def test_an_interim_reply_is_not_part_of_the_body(server):
    (record,) = compare(server, lambda url: post(url).data, [head(100) + whole()[0]])
    assert (record.status_code, text_of(record)) == (200, "one two three")


def test_boto3(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    bedrock = boto3.Session("AKIDEXAMPLE", KEY, region_name="us-east-1").client(
        "bedrock-runtime", endpoint_url=server.origin, config=Config(proxies={})
    )
    message = {"role": "assistant", "content": [{"text": "one two"}]}
    usage = {"inputTokens": 3, "outputTokens": 2, "totalTokens": 5}
    reply = compact({"output": {"message": message}, "stopReason": "end_turn", "usage": usage})
    server.play(whole(reply), chunked([*STREAMS["Converse"].chunks("one ", "two"), b""], content_type=AWS))
    with hooked() as records:
        assert bedrock.converse(modelId=CLAUDE, **ASK_CONVERSE)["output"]["message"] == message
        events = list(bedrock.converse_stream(modelId=CLAUDE, **ASK_CONVERSE)["stream"])
    assert [event["contentBlockDelta"]["delta"]["text"] for event in events[1:3]] == ["one ", "two"]
    assert [(one.api, one.model, one.state, one.streamed, one.signed, one.tokens["output"]) for one in records] == [
        ("bedrock", CLAUDE, "completed", streamed, True, 2) for streamed in (False, True)
    ]
    assert [json.loads(record.response)["output"]["message"] for record in records] == [message] * 2
    assert server.connections == 1


@pytest.mark.skipif(IS_OLD, reason="vcrpy reads the reply before version 1 shows it")
@pytest.mark.parametrize("is_outer", [True, False])
def test_beside_vcrpy_a_call_is_recorded_when_it_is_really_made(server, tmp_path, is_outer):
    server.play(whole())
    for expected in (["one two three"], []):
        blocks = [hooked(), vcr.use_cassette(tmp_path / "cassette.yaml")]
        with blocks[not is_outer] as first, blocks[is_outer] as second:
            assert b"one two three" in requests.post(server.url, ASKED).content
        assert list(map(text_of, first if is_outer else second)) == expected
