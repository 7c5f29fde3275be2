"""A reader in one thread and traffic in another, with the switch between them tried at each line in turn."""

import asyncio
import contextlib
import contextvars
import gzip
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import pytest

import asgi_recorder
from tests.support.asgi import (
    call,
    chat_reply,
    chat_stream,
    chunk,
    host,
    make_scope,
    memory,
    question,
    recorded,
    subscribe,
    text_of,
)

PACKAGE = Path(asgi_recorder.__file__).parent
SHARED_STATE = {
    *(str(PACKAGE / f"_capture/{name}.py") for name in ("asgi", "budget", "capture", "ended", "in_flight", "reading")),
    str(PACKAGE / "_reader/query.py"),
}

STREAM = chat_stream("hel", "lo")
STREAM = [b"".join(STREAM[:2]), b"".join(STREAM[2:])]
ZIPPED = gzip.compress(chat_reply())
REPLIES = {
    "stream": ({b"content-type": b"text/event-stream"}, STREAM),
    "stream of no type": ({}, STREAM),
    "whole": ({b"content-type": b"application/json"}, [chat_reply()]),
    "compressed": ({b"content-type": b"application/json", b"content-encoding": b"gzip"}, [ZIPPED[:20], ZIPPED[20:]]),
}


@types.coroutine
def pause():
    yield


def makes_readers_wait(exchange):
    return exchange.has_ended or (exchange._reading and exchange._reading.lock.locked())


class Traffic:
    """One exchange that moves a message at a time, with no event loop."""

    def __init__(self, kind):
        headers, chunks = REPLIES[kind]

        async def app(scope, receive, send):
            await receive()
            await pause()
            await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
            for index, piece in enumerate(chunks, 1):
                await pause()
                await send({"type": "http.response.body", "body": piece, "more_body": index < len(chunks)})

        async def receive():
            return {"type": "http.request", "body": question()}

        async def send(message):
            pass

        self.recorder, self.app = recorded(app)
        self._is_stream = chunks is STREAM
        self._call, self._context = self.app(make_scope(), receive, send), contextvars.Context()

    def advance(self, messages=100):
        with contextlib.suppress(StopIteration):
            for _ in range(messages if self._call.cr_frame else 0):
                self._context.run(self._call.send, None)

    def holds_a_shared_lock(self):
        capture = self.recorder._parts.capture
        return capture.ended._lock.locked() or capture.budget.lock.locked()

    def holds_a_lock(self):
        exchanges = self.recorder._parts.capture.exchanges.values()
        return self.holds_a_shared_lock() or any(map(makes_readers_wait, exchanges))

    async def check(self, where):
        (record,) = await self.recorder.records()
        found = record.state, record.streamed, record.truncated, record.ttft_ms is not None, record.request.encode()
        assert found == ("completed", self._is_stream, False, self._is_stream, question()), where
        assert text_of(record) == "hello", where
        figures = await memory(self.app)
        assert (figures["in_flight_bytes"], figures["dropped"]["internal"]) == (0, 0), where


@contextlib.contextmanager
def switch_at(line, other, is_held):
    """Runs `other` before the nth line that touches shared state. The list given out then names that line.

    Lines where `is_held()` do not count, since the other thread would only wait there for the lock.
    """
    lines, switched = count(), []

    def trace(frame, event, argument):
        if switched or frame.f_code.co_filename not in SHARED_STATE:
            return None
        if event == "line" and not is_held() and next(lines) == line:
            switched.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            other()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield switched
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("kind", REPLIES)
async def test_a_look_at_any_line_of_the_capture_leaves_the_record_true(kind):
    with ThreadPoolExecutor(1) as thread:
        for line in count():
            traffic = Traffic(kind)

            def look(recorder=traffic.recorder):
                thread.submit(asyncio.run, recorder.records()).result(30)

            with switch_at(line, look, traffic.holds_a_lock) as switched:
                traffic.advance()
            await traffic.check(switched)
            if not switched:
                break
    assert line > 70


@pytest.mark.slow
@pytest.mark.parametrize("kind", REPLIES)
@pytest.mark.parametrize("burst", [1, 100])
async def test_traffic_at_any_line_of_a_look_leaves_the_record_true(kind, burst):
    for sent in range(1, 2 + len(REPLIES[kind][1])):
        for line in count():
            traffic = Traffic(kind)
            traffic.advance(sent)
            with switch_at(line, partial(traffic.advance, burst), traffic.holds_a_shared_lock) as switched:
                assert len(await traffic.recorder.records()) == 1, switched
            traffic.advance()
            await traffic.check((sent, switched))
            if not switched:
                break
        assert line > 50


async def test_a_reply_that_ends_at_any_line_of_a_look_gives_all_its_deltas_before_its_record():
    for line in count():
        traffic = Traffic("stream")
        async with subscribe(traffic.app, "?live=true") as subscriber:
            traffic.advance(3)
            await subscriber.next("request_started")
            assert (await subscriber.next("delta")).data["text"] == "hel"
            with switch_at(line, traffic.advance, traffic.holds_a_shared_lock) as switched:
                await traffic.recorder.records()
            traffic.advance()
            *deltas, _ = await subscriber.until("new_request")
        assert [delta.data["text"] for delta in deltas] == ["lo"], switched
        if not switched:
            break
    assert line > 50


async def test_a_watcher_that_finds_an_exchange_locked_is_woken_by_the_next_chunk():
    proceed = asyncio.Event()

    async def wait():
        await proceed.wait()
        proceed.clear()

    recorder, app = recorded(host(chunk("a"), wait, chunk("b"), wait, chunk("c"), wait))
    async with subscribe(app, "?live=true") as subscriber:
        request = asyncio.create_task(call(app))
        await subscriber.until("delta")
        (exchange,) = recorder._parts.capture.exchanges.values()
        proceed.set()
        await asyncio.sleep(0)  # "b" is sent, and the watcher is about to wake
        with exchange._reading.lock:
            await asyncio.sleep(0.05)
        proceed.set()
        assert (await subscriber.next("delta")).data["text"] == "bc"
        proceed.set()
        await request
