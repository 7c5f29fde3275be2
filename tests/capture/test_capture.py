import asyncio
import contextlib
import gzip
import json
import random
import time
import zlib

import brotli
import pytest
import zstandard
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from asgi_recorder import annotate
from tests.support.asgi import (
    CHAT,
    DONE,
    call,
    chat_reply,
    chat_stream,
    chunk,
    frame,
    get,
    host,
    listed,
    question,
    recorded,
    text_of,
)
from tests.support.parts import shared
from tests.support.servers import eventually


async def record_of(app, **request):
    _, app = recorded(app)
    with contextlib.suppress(LookupError):
        await call(app, **request)
    (record,) = await listed(app)
    return record


def starlette(endpoint):
    return Starlette(routes=[Route(CHAT, endpoint, methods=["POST"])])


async def test_a_whole_reply_has_every_field():
    before = time.time()
    headers = {
        "user-agent": "agent/1",
        "x-request-origin": "ollama/completion",
        "x-request-id": "r-1",
        "anthropic-version": "2023-06-01",
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    }
    record = await record_of(host(), target=CHAT + "?api-version=1&key=k", headers=headers)
    assert before <= record.pop("started_at") + 1e-6 and record.pop("timestamp") >= int(before)
    assert record.pop("duration_ms") > 0 and record.pop("id") and ":" in record.pop("instance")
    assert record == {
        "model": "m",
        "method": "POST",
        "url": CHAT,
        "request": question().decode(),
        "response": chat_reply().decode(),
        "status_code": 200,
        "user_agent": "agent/1",
        "origin": "ollama/completion",
        "api": "chat",
        "state": "completed",
        "direction": "inbound",
        "upstream": None,
        "headers": {"anthropic-version": "2023-06-01"},
        "query": {"api-version": "1"},
        "streamed": False,
        "truncated": False,
        "ttft_ms": None,
        "usage": {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4},
        "tokens": {"input": 3, "output": 1, "cached": None, "cache_write": None, "reasoning": None},
        "cost": None,
        "reply_headers": {},
        "run_id": None,
        "tokens_per_second": None,
        "finish_reason": "stop",
        "annotations": {},
        "correlation_id": "r-1",
        "trace_id": "0af7651916cd43dd8448eb211c80319c",
    }


@pytest.mark.parametrize(("body", "reply", "model"), [(b"{}", chat_reply(), "served"), (b"[", b"{}", "unknown")])
async def test_the_model_falls_back_to_the_reply(body, reply, model):
    assert (await record_of(host(reply), body=body))["model"] == model


@pytest.mark.parametrize("pings", [1, 300, 3000])
async def test_the_first_token_is_not_the_role_chunk_or_a_ping(pings):
    marks = []

    async def pause():
        await asyncio.sleep(0.02)
        marks.append(time.time())
        await asyncio.sleep(0.002)

    role, first, *rest = chat_stream("a", "b", "c")
    record = await record_of(host(role, *[b": ping\n\n"] * pings, pause, first, pause, *rest))
    assert marks[0] < record["started_at"] + record["ttft_ms"] / 1000 < marks[1]
    seconds = (record["duration_ms"] - record["ttft_ms"]) / 1000
    assert record["tokens_per_second"] == pytest.approx(2 / seconds, rel=0.01)
    assert (record["streamed"], text_of(record)) == (True, "abc")


@pytest.mark.parametrize(("content_type", "streamed"), [("", True), ("text/plain", True), ("text/html", False)])
async def test_a_stream_with_a_vague_type_is_known_by_how_it_begins(content_type, streamed):
    raw = b"".join(chat_stream("a"))
    record = await record_of(host(*(raw[i : i + 1] for i in range(len(raw))), content_type=content_type))
    assert record["streamed"] is streamed
    assert text_of(record) == "a" if streamed else record["response"] == raw.decode()


async def test_plain_text_that_mentions_data_is_no_stream():
    record = await record_of(host(b"The data: none\n\n", content_type="text/plain"))
    assert (record["streamed"], record["response"]) == (False, "The data: none\n\n")


@pytest.mark.parametrize(
    ("body", "error"),
    [(b'{"error":{"message":"no"}}', {"message": "no"}), (b"Gone \xff", {"message": "Gone \ufffd", "code": 404})],
)
async def test_an_error_status_has_a_json_error_and_no_response(body, error):
    record = await record_of(host(body, status=404))
    assert (record["state"], json.loads(record["error"])) == ("failed", {"error": error})
    assert "response" not in record


@pytest.mark.parametrize("ending", [LookupError("broke"), frame({"error": {"message": "broke"}})])
async def test_a_stream_that_fails_after_200_keeps_its_text(ending):
    record = await record_of(host(chunk("a"), ending))
    assert (record["state"], record["status_code"], text_of(record)) == ("failed", 200, "a")
    assert json.loads(record["error"])["error"]["message"] == "broke"


async def test_an_exception_before_any_status_is_a_500():
    async def endpoint(request):
        raise LookupError("broke")

    for app in (starlette(endpoint), starlette(endpoint).router):
        record = await record_of(app)
        assert (record["state"], record["status_code"]) == ("failed", 500)
        assert json.loads(record["error"]) == {"error": {"type": "LookupError", "message": "broke"}}


async def test_an_exception_after_the_closing_event_is_no_failure():
    assert (await record_of(host(chunk("a"), DONE, LookupError())))["state"] == "completed"


@pytest.mark.parametrize(("count", "state"), [(3, "disconnected"), (11, "completed")])
@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_a_client_that_leaves_is_told_from_one_that_has_all(count, state, spec_version):
    leave, sent = asyncio.Event(), []

    async def chunks():
        for piece in [*map(chunk, "0123456789"), DONE, b": more\n\n"]:
            yield piece
            await asyncio.sleep(0.05 if leave.is_set() else 0)

    async def on_send(message):
        if leave.is_set() and spec_version == "2.4":
            raise OSError
        sent.append(message)
        if len(sent) > count:
            leave.set()

    _, app = recorded(starlette(lambda request: StreamingResponse(chunks(), media_type="text/event-stream")))
    with contextlib.suppress(Exception):
        await call(app, leave=leave, on_send=on_send, asgi={"spec_version": spec_version})
    (record,) = await listed(app)
    assert (record["state"], record["status_code"], text_of(record)) == (state, 200, "0123456789"[:count])
    assert record["usage"] is None and "error" not in record


async def test_a_client_that_leaves_before_the_status_gives_408():
    async def app(scope, receive, send):
        await receive()
        await receive()
        await Response("too late")(scope, receive, send)

    leave = asyncio.Event()
    leave.set()
    record = await record_of(app, leave=leave)
    assert (record["state"], record["status_code"]) == ("disconnected", 408)
    assert "too late" not in str(record)


async def test_a_cancelled_request_is_disconnected():
    _, app = recorded(host(chunk("a"), asyncio.Event().wait))
    task = asyncio.create_task(call(app))
    await eventually(lambda: listed(app))
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and (await listed(app))[0]["state"] == "disconnected"


async def test_a_client_that_leaves_with_every_promised_byte_has_completed():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"{}", "more_body": True})

    assert (await record_of(app))["state"] == "completed"


async def test_a_stalled_exchange_is_visible_in_flight():
    async def app(scope, receive, send):
        await receive()
        await go_on.wait()
        await host(chunk("so far"), finish.wait, DONE)(scope, lambda: asyncio.sleep(0, {}), send)

    go_on, finish = asyncio.Event(), asyncio.Event()
    _, wrapped = recorded(app)
    task = asyncio.create_task(call(wrapped))
    (record,) = await eventually(lambda: listed(wrapped))
    assert (record["state"], record["status_code"], record["model"]) == ("in_flight", 0, "m")
    assert (record["request"], record["duration_ms"]) == (question().decode(), None)
    go_on.set()
    await eventually(lambda: listed(wrapped, "?q=so+far&state=in_flight"))
    finish.set()
    await task
    assert (await get(wrapped, "/" + record["id"])).json()["state"] == "completed"


async def test_the_record_ends_before_background_tasks_do():
    async def background():
        seen.extend(await recorder.records())
        raise LookupError

    seen = []
    recorder, app = recorded(starlette(lambda request: Response("{}", background=BackgroundTask(background))))
    with pytest.raises(LookupError):
        await call(app)
    assert seen == await recorder.records() and seen[0].state == "completed"


async def test_a_reply_without_reading_the_request_has_an_empty_one():
    record = await record_of(Response("{}", 401))
    assert (record["status_code"], record["request"], record["model"]) == (401, "", "unknown")


async def test_a_file_sent_by_path_is_complete_and_marked():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.pathsend", "path": __file__})

    record = await record_of(app)
    assert (record["state"], record["truncated"]) == ("completed", True)


async def test_a_buffer_that_the_host_reuses_is_copied():
    async def overwrite():
        buffer[:] = b"b"

    buffer = bytearray(b"a")
    record = await record_of(host(memoryview(buffer), overwrite, buffer, content_type="text/html"))
    assert record["response"] == "ab"


@pytest.mark.parametrize(
    "body",
    [
        b'{"model": "m", "t": NaN, "big": 123456789012345678901234567890, "x": "needle \\ud800"}',
        b'\xef\xbb\xbf{"model": "m", "x": "needle"}',
        '{"model": "m", "x": "needle"}'.encode("utf-16"),
        b'{"model": "m", "x": "needle \xed\xa0\x80 \xff"}',
        b'{"model": "m", "x": ' + b"[" * 600 + b'"needle"' + b"]" * 600 + b"}",
    ],
)
async def test_whatever_a_host_accepts_can_be_stored_searched_and_listed(body):
    _, app = recorded(max_body_bytes=1000)
    await call(app, body=body)
    (record,) = await listed(app, "?model=m" if len(body) > 1000 else "?q=needle&model=m")
    assert json.loads(record["request"].removeprefix("\ufeff"))["model"] == "m"


PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize("encoding", PACKERS)
async def test_compressed_bodies_are_read_and_pass_unchanged(encoding):
    packed = PACKERS[encoding](b"".join(chat_stream("a", "b")))
    _, app = recorded(host(packed[:20], packed[20:], headers=[(b"Content-Encoding", encoding.encode())]))
    reply = await call(app, body=PACKERS[encoding](question()), headers={"content-encoding": encoding})
    (record,) = await listed(app)
    assert reply.body == packed
    assert (text_of(record), record["request"], record["truncated"]) == ("ab", question().decode(), False)


async def test_cut_short_gzip_keeps_what_arrived_and_corrupt_gzip_says_so():
    headers = [(b"content-encoding", b"gzip")]
    record = await record_of(host(gzip.compress(chat_reply())[:-30], headers=headers))
    assert record["truncated"] and record["response"] and chat_reply().decode().startswith(record["response"])
    record = await record_of(host(b"\x1f not gzip", headers=headers))
    assert record["truncated"] and record["response"].startswith("[undecodable: 10 bytes of gzip")


async def test_annotations_reach_the_record_and_config_its_group():
    async def endpoint(request):
        values = ["as it was"]
        annotate(user="u1", values=values, config={"context-size": 8})
        values.clear()
        await asyncio.to_thread(annotate, user="u2", odd={1: float("nan"), "path": range(2)})
        return Response("{}")

    _, app = recorded(starlette(endpoint))
    await call(app)
    (group,) = (await get(app)).json()
    assert group["config"] == {"context-size": 8}
    assert group["records"][0]["annotations"] == {
        "user": "u2",
        "values": ["as it was"],
        "odd": {"1": None, "path": "range(0, 2)"},
    }
    assert annotate(user="nobody") is None


async def test_concurrent_requests_keep_their_own_annotations():
    async def endpoint(request):
        body = await request.json()
        await asyncio.sleep(0)
        annotate(model=body["model"])
        return Response("{}")

    recorder, app = recorded(starlette(endpoint))
    await asyncio.gather(*(call(app, body=question(model=name)) for name in "abc"))
    assert [(r.model, r.annotations) for r in await recorder.records()] == [(name, {"model": name}) for name in "abc"]


async def test_real_providers_traffic_through_the_middleware():
    rng = random.Random(6)
    files = sorted(shared("traffic").glob("*.json"))
    assert files
    for file in files:
        case = json.loads(file.read_text())
        raw = case["response"].encode()
        cuts = [0, *sorted(rng.choices(range(len(raw)), k=40)), len(raw)]
        steps = [raw[cuts[i] : cuts[i + 1]] for i in range(41)]
        app = host(*steps, status=case["status"], content_type=case["content_type"])
        record = await record_of(app, target=case["path"], body=case["request"].encode())
        failed = case.get("expect_error") or case["status"] >= 400
        expected = ("failed" if failed else "completed", case["api"], case["streamed"], False)
        assert (record["state"], record["api"], record["streamed"], record["truncated"]) == expected, file.name
        for pointer, wanted in case["expect"].items():
            value = json.loads(record["error"] if case["status"] >= 400 else record["response"])
            for key in pointer.split("/")[1:]:
                value = value[int(key) if isinstance(value, list) else key.replace("~1", "/").replace("~0", "~")]
            assert value == wanted, (file.name, pointer)
