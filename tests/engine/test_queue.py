"""Context, slots, the queue, and clients that leave."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import prometheus_client
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from asgi_recorder import RecorderMiddleware
from gguf_engine import _exchange, create_app
from gguf_engine._pipeline import respond
from gguf_engine._runners import machine
from tests.engine.harness import CHAT, COMPLETIONS, HI, connect, engine, reasons, text_of
from tests.engine.scripted import say
from tests.support.models import demo_model
from tests.support.servers import serve, wait_until


def metric(name, **labels):
    return prometheus_client.REGISTRY.get_sample_value(f"gguf_engine_{name}", labels) or 0


def send_and_hold(served, **body):
    """A connection that has sent a completion request and reads nothing."""
    data = json.dumps({"model": "m", "temperature": 0} | body).encode()
    connection = socket.create_connection(("127.0.0.1", served.http.base_url.port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def test_a_prompt_over_the_context_is_refused_and_one_near_it_ends_at_the_limit(model_file):
    with engine(model_file, context_size=64) as served:
        before = metric("errors_total", stage="prepare", code="context_length_exceeded")
        for stream in (False, True):
            error = served.refusal(COMPLETIONS, prompt=[80] * 65, stream=stream)
            assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
            assert all(part in error["message"] for part in ("65 tokens", "64 tokens", "--context-size"))
        assert served.refusal(CHAT, messages=[{"role": "user", "content": "x" * 64}])["param"] == "messages"
        for length in (2**19, 2**21):
            assert "at least" in served.refusal(COMPLETIONS, prompt="x y" * (length // 3))["message"]
        served.refusal(COMPLETIONS, temperature=9)
        assert served.health()["errors"] == {
            "prepare": {"context_length_exceeded": 5},
            "validate": {"invalid_value": 1},
        }
        assert metric("errors_total", stage="prepare", code="context_length_exceeded") == before + 5

        reply = served.complete(prompt=[80] * 60, max_tokens=20, logit_bias=say("forever"))
        assert (reply["usage"]["total_tokens"], reasons(reply)) == (64, ["length"])


def test_concurrent_streams_are_generated_together(scripted):
    with scripted.endless() as first:
        assert text_of(scripted.chat()) == "Hello there, dear world"
        assert any("and on" in line for line in first)
        scripted.wait_for_queue(waiting=0, running=1)


def test_a_second_request_waits_and_a_full_queue_refuses_the_third(model_file):
    with engine(model_file, parallel=1, max_queue=1) as served, ThreadPoolExecutor() as pool:
        with served.endless() as first:
            second = pool.submit(served.complete, stream=True)
            served.wait_for_queue(waiting=1, running=1)
            assert metric("requests_waiting") == 1 <= metric("requests_running")
            third = served.post(COMPLETIONS, prompt="Hi")
            assert (third.status_code, third.headers["retry-after"]) == (429, "1")
            assert third.json()["error"]["code"] == "queue_full"
            assert not any('finish_reason":"' in next(first) for _ in range(200))
            assert not second.done()
        assert reasons(second.result()) == ["stop"]
        served.wait_for_queue(waiting=0, running=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_gives_up_its_slots_or_its_place_in_the_queue(scripted, stream):
    endless = {"prompt": "Hi", "logit_bias": say("forever"), "stream": stream}
    with send_and_hold(scripted, n=5, **endless):
        scripted.wait_for_queue(waiting=0, running=1)
        with send_and_hold(scripted, **endless):
            scripted.wait_for_queue(waiting=1, running=1)
        scripted.wait_for_queue(waiting=0, running=1)
    scripted.wait_for_queue(waiting=0, running=0)
    wait_until(lambda: scripted.last_record()["state"] == "disconnected")
    assert reasons(scripted.complete(n=2)) == ["stop"] * 2


def test_leaving_during_a_long_prompt_stops_the_reading_of_it():
    prompt = list(range(1000, 7000))
    with engine(demo_model(), context_size=8192, parallel=1) as served:
        with send_and_hold(served, prompt=prompt):
            served.wait_for_queue(waiting=0, running=1)
        with served.http.stream("POST", COMPLETIONS, json={"model": "m", "prompt": prompt, "stream": True}):
            pass
        assert served.complete(prompt=prompt[:600], max_tokens=1)["timings"]["cache_n"] < 500


def test_when_the_cache_is_full_requests_queue_and_none_fails(model_file, monkeypatch):
    # The model needs 256 bytes a token, and the cache may take half of what is free.
    monkeypatch.setattr(machine, "free_memory", lambda: 1_300_000 + 2 * 256 * 512)
    with engine(model_file, context_size=512, parallel=4) as served, ThreadPoolExecutor(12) as pool:
        assert (served.model()["cache_tokens"], served.model()["parallel"]) == (512, 4)

        def run(number):
            body = {"prompt": [number + 50] * 60, "logit_bias": say("forever"), "max_tokens": 130 + 40 * (number % 4)}
            if number % 3:
                return served.complete(**body)["usage"]["completion_tokens"] == body["max_tokens"]
            with served.endless(**body):
                return True

        assert all(pool.map(run, range(48)))
        assert served.health()["errors"] == {}


def test_many_requests_at_once_are_all_served(scripted):
    with ExitStack() as stack:
        held = [stack.enter_context(send_and_hold(scripted, prompt="Hi")) for _ in range(200)]
        assert {connection.recv(12) for connection in held} == {b"HTTP/1.1 200"}


def test_a_stream_is_kept_alive_while_a_long_prompt_is_read(scripted, monkeypatch):
    monkeypatch.setattr(respond, "KEEPALIVE", -1)
    chunks = scripted.chat(messages=[{"role": "user", "content": "k" * 300}], stream=True)
    assert [chunk["choices"][0]["delta"] for chunk in chunks[1:4]] == [{}] * 3
    assert text_of(chunks) == "Hello there, dear world"


@pytest.mark.parametrize("fault", ["raises", "stalls"])
async def test_a_client_that_cannot_be_written_to_frees_the_slot(model_file, monkeypatch, fault):
    monkeypatch.setattr(_exchange, "STALL_TIMEOUT", 0.1)
    app = create_app(model_file, parallel=1, threads=1, gpu_layers=0)
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [(b"content-type", b"application/json")]}

    async def call(body, send):
        incoming = asyncio.Queue()
        incoming.put_nowait(
            {"type": "http.request", "body": json.dumps({"model": "m", "messages": HI} | body).encode()}
        )
        await app(dict(scope), incoming.get, send)

    async def broken(message):
        if fault == "raises":
            raise OSError
        await asyncio.Event().wait()

    sent = asyncio.Queue()
    async with app.router.lifespan_context(app):
        await call({"stream": True, "temperature": 0, "logit_bias": say("forever")}, broken)
        await call({}, sent.put)
    assert sent.get_nowait()["status"] == 200


def test_leaving_is_no_error_in_a_host_with_ordinary_http_middleware(model_file, caplog):
    host = Starlette(middleware=[Middleware(BaseHTTPMiddleware, dispatch=lambda request, inner: inner(request))])
    host.mount("/", create_app(model_file, parallel=1, threads=1, gpu_layers=0))
    with serve(RecorderMiddleware(host, allow_local=True)) as url, connect(url) as served:
        with send_and_hold(served, prompt="Hi", logit_bias=say("forever")):
            served.wait_for_queue(waiting=0, running=1)
        served.wait_for_queue(waiting=0, running=0)
        assert (served.last_record()["state"], served.last_record()["status_code"]) == ("disconnected", 408)
    assert "Exception" not in caplog.text
