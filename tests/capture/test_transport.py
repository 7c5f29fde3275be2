import asyncio
import gc
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest

from asgi_recorder import Recorder
from asgi_recorder.transport import AsyncRecordingTransport, RecordingTransport
from tests.support.asgi import CHAT, chat_reply, chat_stream, frame, host, question, read_request, text_of
from tests.support.servers import eventually, free_port, serve

REMOVED = "[credential removed]"
KEY = "sk-made-up-marker"
ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def sdk(recorder, url, kind=openai.OpenAI, **options):
    if kind in (openai.OpenAI, anthropic.Anthropic):
        http = httpx2.Client(transport=RecordingTransport(recorder))
    else:
        http = httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder))
    return kind(base_url=url, api_key=KEY, http_client=http, **{"max_retries": 0} | options)


def gate():
    """An event for the test to set, and a step of a host that waits for it."""
    event = threading.Event()
    return event, lambda: eventually(event.is_set)


async def only(recorder):
    (record,) = await recorder.records()
    assert KEY not in json.dumps(record.to_dict())
    return record


def error_of(record):
    return json.loads(record.error)["error"]


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
async def test_sdk_stream_arrives_chunk_by_chunk_and_is_recorded(kind):
    recorder, (confirmed, wait) = Recorder(), gate()
    role, first, *rest = chat_stream("你", "😀")
    with serve(host(role, first, wait, *rest)) as url:
        client, texts = sdk(recorder, url + "/v1", kind, default_query={"key": KEY, "api-version": "1"}), []

        def note(chunk):
            texts.extend(choice.delta.content for choice in chunk.choices if choice.delta.content)
            if texts:
                confirmed.set()

        if kind is openai.OpenAI:
            with client:
                for chunk in client.chat.completions.create(**ASK, stream=True):
                    note(chunk)
        else:
            async with client:
                async for chunk in await client.chat.completions.create(**ASK, stream=True):
                    note(chunk)
    record = await only(recorder)
    assert texts == ["你", "😀"]
    assert (record.direction, record.upstream, record.url) == ("outbound", url.removeprefix("http://"), CHAT)
    assert (record.state, record.streamed, text_of(record)) == ("completed", True, "你😀")
    assert json.loads(record.request) == ASK | {"stream": True}
    assert (record.usage["output_tokens"], record.query) == (2, {"api-version": "1"})
    assert 0 < record.ttft_ms < record.duration_ms


async def test_anthropic_stream_is_recorded_as_the_sdk_reads_it():
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [
        {"type": "message_start", "message": message | {"usage": {"input_tokens": 4, "output_tokens": 0}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hello"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]
    recorder = Recorder()
    with (
        serve(host(*(f"event: {event['type']}\n".encode() + frame(event) for event in events))) as url,
        sdk(recorder, url, anthropic.Anthropic) as client,
        client.messages.stream(**ASK, max_tokens=5) as stream,
    ):
        final = stream.get_final_message()
    record = await only(recorder)
    assert (record.api, record.state, record.finish_reason) == ("messages", "completed", "end_turn")
    assert json.loads(record.response)["content"][0]["text"] == final.content[0].text == "hello"
    assert "anthropic-version" in record.headers


async def test_each_retry_is_a_record():
    busy = host(b'{"error":{"message":"busy"}}', status=429, headers=[(b"retry-after-ms", b"1")])
    apps, recorder = iter([busy, busy, host()]), Recorder()

    async def app(scope, receive, send):
        await next(apps)(scope, receive, send)

    with serve(app, lifespan="off") as url, sdk(recorder, url, max_retries=2) as client:
        client.chat.completions.create(**ASK)
    assert [(r.status_code, r.state) for r in await recorder.records()] == [*[(429, "failed")] * 2, (200, "completed")]


@pytest.mark.parametrize("ending", ["close", "drop", "cancel", "timeout", "break"])
async def test_stream_that_ends_early_keeps_its_text(ending):
    recorder, (release, wait) = Recorder(), gate()
    steps = [b"".join(chat_stream("half")[:2]), wait, RuntimeError("the upstream broke")]
    with serve(host(*steps)) as url:
        transport = RecordingTransport(recorder) if ending == "drop" else AsyncRecordingTransport(recorder)
        request = httpx2.Request("POST", url + CHAT, json=ASK)
        if ending == "drop":
            with transport:
                response = transport.handle_request(request)
                response.chunks = response.iter_raw()
                next(response.chunks)
                del response
                gc.collect()
                await eventually(lambda: recorder.records(state="disconnected"))
        else:
            async with transport:
                request.extensions["timeout"] = {"read": 1.0 if ending == "timeout" else 60}
                chunks = (await transport.handle_async_request(request)).aiter_raw()
                await anext(chunks)
                if ending == "break":
                    release.set()
                if ending != "close":
                    with pytest.raises((httpx2.TransportError, TimeoutError)):
                        await asyncio.wait_for(anext(chunks), 0.05 if ending == "cancel" else 60)
                await chunks.aclose()
        release.set()
    record = await only(recorder)
    error = {"timeout": "ReadTimeout", "break": "RemoteProtocolError"}.get(ending)
    assert (record.status_code, text_of(record)) == (200, "half")
    assert (record.state, record.error and error_of(record)["type"]) == ("failed" if error else "disconnected", error)


async def test_connection_error_is_recorded_and_raised_as_it_is():
    recorder = Recorder()
    with sdk(recorder, f"http://127.0.0.1:{free_port()}") as client, pytest.raises(openai.APIConnectionError) as caught:
        client.chat.completions.create(**ASK)
    assert type(caught.value.__cause__) is httpx2.ConnectError
    record = await only(recorder)
    assert (record.state, error_of(record)["type"], json.loads(record.request)) == ("failed", "ConnectError", ASK)


async def test_error_that_quotes_the_key_is_stored_without_it():
    recorder = Recorder()
    with (
        serve(host()) as url,
        httpx2.Client(transport=RecordingTransport(recorder)) as http,
        pytest.raises(httpx2.LocalProtocolError),
    ):
        http.post(url + CHAT, json=ASK, headers={"authorization": f"Bearer {KEY}\n"})
    assert error_of(await only(recorder))["type"] == "LocalProtocolError"

    def fail(request):
        raise httpx2.ConnectError(f"no way to {request.url} as {request.headers['x-api-key']}")

    recorder = Recorder()
    http = httpx2.Client(transport=RecordingTransport(recorder, httpx2.MockTransport(fail)))
    with pytest.raises(httpx2.ConnectError, match=KEY):
        http.post(f"http://mock{CHAT}?key={KEY}", headers={"x-api-key": KEY})
    assert error_of(await only(recorder))["message"] == f"no way to http://mock{CHAT}?key={REMOVED} as {REMOVED}"


@pytest.mark.parametrize("library", [httpx2, httpx])
@pytest.mark.parametrize("is_async", [False, True])
async def test_either_library_sends_and_receives_unchanged_bytes(library, is_async):
    recorder, packed, received = Recorder(), gzip.compress(chat_reply()), []
    pieces = [question()[:9], question()[9:]]

    async def app(scope, receive, send):
        received.append(await read_request(receive))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-encoding", b"gzip")]})
        await send({"type": "http.response.body", "body": packed})

    async def upload():
        for piece in pieces:
            yield piece

    with serve(app, lifespan="off") as url:
        if is_async:
            async with (
                library.AsyncClient(transport=AsyncRecordingTransport(recorder)) as http,
                http.stream("POST", url + CHAT, content=upload()) as response,
            ):
                raw = b"".join([chunk async for chunk in response.aiter_raw()])
        else:
            with (
                library.Client(transport=RecordingTransport(recorder)) as http,
                http.stream("POST", url + CHAT, content=iter(pieces)) as response,
            ):
                raw = b"".join(response.iter_raw())
    record = await only(recorder)
    assert (type(response), raw, received) == (library.Response, packed, [question()])
    assert (record.request, text_of(record), record.state) == (question().decode(), "hello", "completed")


async def test_selection_limits_and_redact_are_the_recorders():
    def redact(record):
        record.request = record.request.replace("secret", "***")
        return record

    recorder = Recorder(redact=redact, max_body_bytes=1000)
    inner = httpx2.MockTransport(lambda request: httpx2.Response(200, content=chat_reply("x " * 2000)))
    with httpx2.Client(transport=RecordingTransport(recorder, inner), base_url="https://example.com") as http:
        assert http.get("/v1/models").status_code == 200
        assert http.post(CHAT, content=question("secret")).content == chat_reply("x " * 2000)
    record = await only(recorder)
    assert (record.request, record.upstream) == (question("***").decode(), "example.com:443")
    assert record.truncated and len(record.response) <= 1000


async def test_predicate_that_raises_costs_no_call():
    recorder = Recorder(include=lambda scope: 1 / 0)
    inner = httpx2.MockTransport(lambda request: httpx2.Response(204))
    assert httpx2.Client(transport=RecordingTransport(recorder, inner)).post("http://mock/").status_code == 204
    assert await recorder.records() == []


async def test_many_threads_share_one_transport():
    recorder = Recorder()

    async def echo(scope, receive, send):
        text = json.loads(await read_request(receive))["model"]
        await host(*chat_stream(*text))(scope, lambda: asyncio.sleep(0, {}), send)

    with (
        serve(echo, lifespan="off") as url,
        httpx2.Client(transport=RecordingTransport(recorder), timeout=60) as http,
        ThreadPoolExecutor(16) as pool,
    ):
        list(pool.map(lambda number: http.post(url + CHAT, content=question(model=str(number))), range(200)))
    records = await recorder.records(state="completed")
    assert sorted(int(record.model) for record in records) == list(range(200))
    assert all(text_of(record) == record.model for record in records)


def test_default_transport_has_tcp_keep_alive_and_the_sdks_client_follows_redirects():
    async def app(scope, receive, send):
        moved = host(b"{}", status=307, headers=[(b"location", CHAT.encode())])
        await (host() if scope.get("path") == CHAT else moved)(scope, receive, send)

    with serve(app) as url, openai.DefaultHttpxClient(transport=RecordingTransport(Recorder())) as http:
        reply = http.post(f"{url}/old{CHAT}")
        connection = reply.extensions["network_stream"].get_extra_info("socket")
        assert reply.status_code == 200 and connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


async def test_default_transport_still_obeys_the_proxy_variables(monkeypatch):
    recorder = Recorder()
    with serve(host()) as url:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", url)
        with httpx2.Client(transport=RecordingTransport(recorder)) as http:
            assert http.post(f"http://127.0.0.1:{free_port()}{CHAT}").status_code == 200


def test_transport_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match="handle_async_request"), httpx2.HTTPTransport() as blocking:
        AsyncRecordingTransport(Recorder(), blocking)
