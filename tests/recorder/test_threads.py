"""A reader in one thread and traffic in another, with the switch between them tried at each line in turn."""

import asyncio
import contextlib
import contextvars
import gzip
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

import asgi_recorder
from tests.support.asgi import chat_reply, chat_stream, make_scope, memory, question, recorded, text_of

PACKAGE = Path(asgi_recorder.__file__).parent
SHARED_STATE = {str(PACKAGE / f"{name}.py") for name in ("_body", "_capture", "_core", "_exchange", "_store")}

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


class Traffic:
    """One exchange that moves a message at a time, with no event loop."""

    def __init__(self, kind):
        headers, chunks = REPLIES[kind]

        async def host(scope, receive, send):
            await receive()
            await pause()
            await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
            for index, chunk in enumerate(chunks, 1):
                await pause()
                await send({"type": "http.response.body", "body": chunk, "more_body": index < len(chunks)})

        async def receive():
            return {"type": "http.request", "body": question()}

        async def send(message):
            pass

        self.recorder, self.app = recorded(host)
        self.messages = 2 + len(chunks)
        self._is_stream = chunks is STREAM
        self._call, self._context = self.app(make_scope(), receive, send), contextvars.Context()

    def advance(self, messages=100):
        with contextlib.suppress(StopIteration):
            for _ in range(messages if self._call.cr_frame else 0):
                self._context.run(self._call.send, None)

    def holds_a_lock(self, exchanges_too):
        """Where the other thread would only wait, a switch changes nothing."""
        store = self.recorder._core.store
        exchanges = store.in_flight.values() if exchanges_too else ()
        return store._lock.locked() or any(exchange._lock.locked() for exchange in exchanges)

    async def check(self, where):
        (record,) = await self.recorder.records()
        found = record.state, record.streamed, record.truncated, record.ttft_ms is not None, record.request.encode()
        assert found == ("completed", self._is_stream, False, self._is_stream, question()), where
        assert text_of(record) == "hello", where
        figures = await memory(self.app)
        assert (figures["in_flight_bytes"], figures["dropped"]["internal"]) == (0, 0), where


@contextlib.contextmanager
def switch_at(line, other, is_held):
    """Runs `other` before the nth line that touches shared state. The list given out then names that line."""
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

            with switch_at(line, look, lambda traffic=traffic: traffic.holds_a_lock(True)) as switched:
                traffic.advance()
            await traffic.check(switched)
            if not switched:
                break
    assert line > 100


@pytest.mark.parametrize("kind", REPLIES)
@pytest.mark.parametrize("burst", [1, 100])
async def test_traffic_at_any_line_of_a_look_leaves_the_record_true(kind, burst):
    for sent in range(1, 2 + len(REPLIES[kind][1])):
        for line in count():
            traffic = Traffic(kind)
            traffic.advance(sent)
            with switch_at(
                line, lambda t=traffic: t.advance(burst), lambda t=traffic: t.holds_a_lock(False)
            ) as switched:
                assert len(await traffic.recorder.records()) == 1, switched
            traffic.advance()
            await traffic.check((sent, switched))
            if not switched:
                break
        assert line > 50
