import asyncio
import json
import random

import pytest

from asgi_recorder import annotate
from asgi_recorder._web import frames
from tests.support.asgi import (
    DONE,
    call,
    chat_reply,
    chunk,
    get,
    host,
    listed,
    memory,
    question,
    recorded,
    subscribe,
    text_of,
)
from tests.support.servers import eventually


async def send_models(app, names):
    for name in names:
        await call(app, body=question(model=name))


def outline(events):
    return [event.record["model"] if event.name.endswith("_request") else (event.name, event.data) for event in events]


CONNECTED = ("connected", {"status": "connected"})


async def test_existing_records_come_first_then_connected_then_new_ones():
    _, app = recorded()
    await send_models(app, "ab")
    async with subscribe(app, "?include_existing=true", connected=False) as subscriber:
        events = await subscriber.until("connected")
        await send_models(app, "c")
        events.append(await subscriber.next())
    assert [event.name for event in events] == ["existing_request", "existing_request", "connected", "new_request"]
    assert events[-1].data == [{"count": 1, "model": "c", "config": {}, "records": await listed(app, "?model=c")}]
    assert subscriber.reply.headers["content-type"] == "text/event-stream"
    assert subscriber.reply.headers["x-accel-buffering"] == "no"
    assert b"\r" not in subscriber.raw


async def test_filters_hold_for_existing_and_new_records():
    _, app = recorded()
    await send_models(app, "aaab")
    async with subscribe(app, "/stream?include_existing=true&model=a&limit=2", connected=False) as subscriber:
        assert outline(await subscriber.until("connected")) == ["a", "a", CONNECTED]
        await send_models(app, "ba")
        assert outline([await subscriber.next()]) == ["a"]


async def test_no_record_is_missed_or_repeated_across_reconnections():
    _, app = recorded()
    rng, seen, last_id = random.Random(7), [], ""

    async def traffic():
        for number in range(300):
            await send_models(app, [str(number)])
            await asyncio.sleep(rng.choice([0, 0, 0.001]))

    task = asyncio.create_task(traffic())
    await asyncio.sleep(0.01)
    while len(seen) < 300:
        async with subscribe(app, "?include_existing=true", {"last-event-id": last_id}, connected=False) as subscriber:
            for _ in range(rng.randint(1, 9)):
                if len(seen) < 300:
                    event = await subscriber.next()
                    last_id = event.id
                    seen += [] if event.name == "connected" else [event.record["model"]]
    await task
    assert seen == [str(number) for number in range(300)]


async def test_a_slow_subscriber_misses_only_what_was_evicted_and_is_told():
    _, app = recorded(max_records=3)
    async with subscribe(app) as slow, subscribe(app) as quick:
        slow.reading.clear()
        for name in "abcdefgh":
            await send_models(app, name)
            assert outline([await quick.next()]) == [name]
        slow.reading.set()
        assert outline([await slow.next() for _ in range(5)]) == ["a", ("dropped", {"count": 4}), "f", "g", "h"]


async def test_gaps_in_the_middle_are_counted_too():
    _, app = recorded(max_records_per_model=1)
    async with subscribe(app) as subscriber:
        last_id = subscriber.connected.id
    await send_models(app, "abbb")
    async with subscribe(app, headers={"last-event-id": last_id}) as subscriber:
        assert outline([await subscriber.next() for _ in range(3)]) == ["a", ("dropped", {"count": 2}), "b"]


@pytest.mark.parametrize("last_id", ["0123456789ab.1-1", "junk", "9" * 5000])
async def test_an_id_from_before_a_restart_gives_an_unknown_gap_and_all_there_is(last_id):
    _, app = recorded()
    await send_models(app, "a")
    async with subscribe(app, headers={"last-event-id": last_id}) as subscriber:
        assert outline([await subscriber.next() for _ in range(2)]) == [("dropped", {"count": None}), "a"]


@pytest.mark.parametrize("text", ["word ", '"\\', "\u2028\u0085\u2029", "😀", "\x01"])
async def test_no_line_passes_60_000_bytes_unless_full(text):
    async def app(scope, receive, send):
        annotate(prompt=text * 40_000, config={"c": text * 9000})
        await host(chat_reply(text * 40_000))(scope, receive, send)

    _, wrapped = recorded(app)
    async with subscribe(wrapped) as subscriber, subscribe(wrapped, "?full=true") as full:
        await call(wrapped, body=question(text * 40_000, text * 300), headers={"user-agent": text * 300})
        short, whole = (await subscriber.next()).record, (await full.next()).record
    assert 30_000 < max(map(len, subscriber.raw.split(b"\n"))) < 60_000
    assert len(subscriber.raw.decode().splitlines()) == subscriber.raw.count(b"\n")
    assert short["abridged"] and not short["truncated"] and text_of(short).startswith(text)
    assert json.loads(short["request"])["messages"][0]["role"] == "user"
    assert [whole] == await listed(wrapped) and "abridged" not in whole


async def test_a_body_that_is_not_json_is_abridged_too():
    _, app = recorded(host(bytes(range(256)) * 1000, content_type="application/octet-stream"))
    async with subscribe(app) as subscriber:
        await call(app)
        assert (await subscriber.next()).record["abridged"]
    assert max(map(len, subscriber.raw.split(b"\n"))) < 60_000


async def test_keep_alives_are_comments_with_no_blank_line():
    async with subscribe(recorded(keepalive=0.01)[1]) as subscriber:
        await eventually(
            lambda: subscriber.raw.endswith(b"\n\n: keep-alive\n: keep-alive\n") or subscriber.raw.count(b"alive") > 2
        )
    assert b"alive\n\n" not in subscriber.raw


async def test_one_subscriber_too_many_gets_503_until_another_leaves():
    _, app = recorded(max_subscribers=1)
    async with subscribe(app):
        reply = await get(app, "/stream")
        assert (reply.status, reply.headers["retry-after"]) == (503, "5")
    async with subscribe(app):
        assert (await memory(app))["subscribers"] == 1


async def test_max_stream_seconds_ends_a_feed_cleanly():
    reply = await get(recorded(max_stream_seconds=0.05)[1], "/stream")
    assert reply.body.startswith(b"event: connected\n") and reply.chunks[-1] == b""


async def test_a_record_is_serialised_once_for_all_subscribers(monkeypatch):
    calls, original = [], frames.event_data
    monkeypatch.setattr(frames, "event_data", lambda *arguments: calls.append(1) or original(*arguments))
    _, app = recorded()
    async with subscribe(app) as first, subscribe(app) as second:
        await call(app)
        assert await first.next() == await second.next()
    assert len(calls) == 1


async def test_a_record_that_cannot_be_sent_gives_an_error_event_and_the_feed_goes_on(monkeypatch):
    _, app = recorded()
    async with subscribe(app) as subscriber:
        with monkeypatch.context() as patch:
            patch.setattr(frames, "event_data", None)
            await call(app)
            assert (await subscriber.next("error")).data == {"error": "A record could not be sent."}
        await call(app)
        await subscriber.next("new_request")


async def test_python_subscribers_get_finished_records():
    recorder, app = recorded()
    await send_models(app, "a")
    async with recorder.subscribe(model=["a", "c"]) as records:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(records), 0.01)
        waiting = asyncio.ensure_future(anext(records))
        await send_models(app, "bc")
        assert await waiting == (await recorder.records())[-1]


async def test_live_tokens_come_as_they_are_generated():
    step = asyncio.Semaphore(0)
    call_start = {"index": 0, "id": "t", "function": {"name": "f", "arguments": "{"}}
    pieces = [chunk(reasoning_content="hm"), chunk("a"), chunk("b"), chunk(tool_calls=[call_start])]
    _, app = recorded(host(*(part for piece in pieces for part in (piece, step.acquire)), DONE))
    async with subscribe(app, "?live=true") as live, subscribe(app) as plain:
        task = asyncio.create_task(call(app))
        started = (await live.next("request_started")).record
        assert (started["state"], started["request"], started["response"]) == ("in_flight", question().decode(), "")
        for kind, text in [("reasoning", "hm"), ("text", "a"), ("text", "b"), ("tool", "{")]:
            delta = (await live.next("delta")).data
            assert (delta["id"], delta["kind"], delta["text"]) == (started["id"], kind, text)
            step.release()
        assert delta["name"] == "f"
        await task
        assert await live.next("new_request") == await plain.next("new_request")


async def test_a_watcher_that_joins_late_gets_the_text_so_far_and_then_the_rest():
    go_on = asyncio.Event()
    _, app = recorded(host(chunk("a"), chunk("b"), go_on.wait, chunk("c"), chunk("d"), DONE))
    task = asyncio.create_task(call(app))
    await asyncio.sleep(0.01)
    async with subscribe(app, "?live=true") as live:
        assert text_of((await live.next("request_started")).record) == "ab"
        go_on.set()
        assert "".join(event.data["text"] for event in (await live.until("new_request"))[:-1]) == "cd"
    await task


async def test_live_events_follow_the_filters():
    _, app = recorded(host(chunk("a"), DONE))
    async with subscribe(app, "?live=true&model=b") as live:
        await send_models(app, "ab")
        started, delta, finished = await live.until("new_request")
    assert started.record["id"] == delta.data["id"] == finished.record["id"]


async def test_a_slow_watcher_loses_deltas_but_not_the_record():
    go_on = asyncio.Event()
    _, app = recorded(host(*[chunk("\x01" + "a " * 500)] * 600, go_on.wait, chunk("end"), DONE))
    async with subscribe(app, "?live=true&summary=true") as live:
        task = asyncio.create_task(call(app))
        await live.until("delta")
        go_on.set()
        *deltas, finished = await live.until("new_request")
    await task
    assert any(delta.data.get("gap") for delta in deltas) and deltas[-1].data["text"].endswith("end")
    assert (finished.record["truncated"], finished.record["response_bytes"] > 600_000) == (False, True)
    assert max(map(len, live.raw.split(b"\n"))) < 60_000


async def test_chunks_are_not_read_one_by_one_once_the_watcher_has_left():
    go_on, finish = asyncio.Event(), asyncio.Event()
    recorder, app = recorded(host(chunk("a"), go_on.wait, *[chunk("b")] * 50, finish.wait, DONE))
    async with subscribe(app, "?live=true") as live:
        task = asyncio.create_task(call(app))
        await live.until("delta")
    go_on.set()
    await asyncio.sleep(0.01)
    (exchange,) = recorder._parts.capture.exchanges.values()
    assert len(exchange._reading.captured.response[1::2]) == 50
    finish.set()
    await task
