"""The host and the client see the same with and without the recorder, also when a part of it fails."""

import asyncio
import copy
import gzip
import threading

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from asgi_recorder import RecorderMiddleware, annotate
from tests.support.asgi import (
    CHAT,
    DONE,
    FEED,
    call,
    chat_stream,
    chunk,
    host,
    make_scope,
    memory,
    question,
    recorded,
    shut_down,
)
from tests.support.servers import serve

BROKE = LookupError("broke")
QUOTE = "a prompt"


async def echo(scope, receive, send):
    annotate(user="u", config={})
    await send({"type": "http.response.start", "status": 200, "headers": [], "trailers": True})
    while (message := await receive())["type"] == "http.request":
        await send({"type": "http.response.body", "body": message["body"], "more_body": message["more_body"]})
    await send({"type": "http.response.trailers", "headers": [(b"a", b"b")]})


async def refuse_unread(scope, receive, send):
    await Response("no", 401)(scope, receive, send)


async def raise_at_once(scope, receive, send):
    raise BROKE


async def send_nonsense(scope, receive, send):
    for message in ({"type": "http.response.debug"}, {"type": "http.response.start"}, {}):
        await send(message)
    await send({"type": "http.response.body", "body": "text"})


APPS = {
    "whole": host(),
    "stream": host(*chat_stream(*"abc" * 400)),
    "gzip": host(gzip.compress(b"{}"), headers=[(b"content-encoding", b"gzip")]),
    "large": host(b"x" * 3_000_000),
    "fails": host(chunk("a"), BROKE),
    "cancelled": host(chunk("a"), asyncio.CancelledError()),
    "echo": echo,
    "unread": refuse_unread,
    "raises": raise_at_once,
    "nonsense": send_nonsense,
}

PARTS = [
    "_capture.capture.Capture.captured_from",
    "_capture.in_flight.InFlight.__init__",
    "_capture.in_flight.InFlight.response_start",
    "_capture.in_flight.keep_of_reply",
    "_capture.reading.Reading.drain",
    "_capture.reading.Reading.finish",
    "_capture.budget.Budget.reserve",
    "_capture.budget.Budget.release",
    "_capture.ended.EndedQueue.put",
    "_capture.ended.EndedQueue.advance",
    "_capture.pipeline.Pipeline.note",
    "_capture.pipeline.build_record",
    "_build.build.without_secrets",
    "_build.credentials.fields.remove",
    "_build.annotations.cut_media",
    "_build.errors.from_exception",
    "_build.body_reader.new_folder",
    "_build.body_reader.Decompressor",
    "_wire.keeper.MediaCutter",
    "_store.buffered.BufferedStore.add",
    "_store.buffered.BufferedStore.count_evicted",
    "_runtime.queues.WriteQueue.put",
    "_runtime.worker.Worker.defer",
]


async def transcript(app, wrap, send_fails_at=None):
    """Everything that crosses either side, in order, by identity and by value."""
    log = []
    body = question()
    pieces = [body[:5], body[5:9], body[9:]]
    incoming = [{"type": "http.request", "body": part, "more_body": part is not pieces[-1]} for part in pieces]
    incoming.append({"type": "http.disconnect"})
    handed = []

    async def server_receive():
        log.append("server asked")
        handed.append(incoming.pop(0))
        return handed[-1]

    async def server_send(message):
        log.append(("client got", message is handed[-1], copy.deepcopy(message)))
        if len(handed) == send_fails_at:
            raise ConnectionResetError

    async def watched(inner_scope, receive, send):
        async def host_receive():
            message = await receive()
            log.append(("host got", message is handed[-1], copy.deepcopy(message)))
            return message

        async def host_send(message):
            handed.append(message)
            await send(message)
            log.append("send returned")

        log.append((inner_scope is scope, copy.deepcopy(inner_scope)))
        await app(inner_scope, host_receive, host_send)

    scope = make_scope(headers={"authorization": "Bearer k"})
    try:
        await wrap(watched)(scope, server_receive, server_send)
    except BaseException as error:
        log.append((type(error), error is BROKE))
    return log, scope


def broken(*arguments, **keywords):
    raise RuntimeError(QUOTE)


@pytest.mark.parametrize("name", APPS)
@pytest.mark.parametrize("send_fails_at", [None, 5])
@pytest.mark.parametrize("options", [{}, {"redact": broken}, {"include": broken}, {"on_record": broken}])
async def test_the_same_messages_and_exceptions_pass(name, send_fails_at, options):
    expected = await transcript(APPS[name], lambda app: app, send_fails_at)
    assert await transcript(APPS[name], lambda app: RecorderMiddleware(app, **options), send_fails_at) == expected


@pytest.mark.parametrize("part", PARTS)
async def test_a_broken_part_costs_records_and_is_logged_once(part, monkeypatch, caplog):
    monkeypatch.setattr(f"asgi_recorder.{part}", broken)
    noticed = 0
    for options in ({"max_records": 2}, {"max_bytes": 30_000, "max_records": 10}, {"on_record": repr}):
        recorder, feed = recorded(**options)
        caplog.clear()
        for app in [*APPS.values()] * 2:
            wrapped = await transcript(app, lambda app, recorder=recorder: RecorderMiddleware(app, recorder=recorder))
            assert wrapped == await transcript(app, lambda app: app)
        figures = await memory(feed)
        await shut_down(feed)
        assert caplog.text.count("(internal): RuntimeError") <= 1 and QUOTE not in caplog.text
        noticed += caplog.text.count("(internal): RuntimeError")
        if "release" not in part:
            assert (figures["in_flight"], figures["in_flight_bytes"]) == (0, 0)
    assert noticed


@pytest.mark.parametrize("scope", [{"type": "lifespan"}, {"type": "websocket", "path": FEED}, make_scope("GET", "/")])
async def test_other_scopes_get_the_servers_own_callables(scope, monkeypatch):
    async def app(*arguments):
        seen.append(arguments)

    # Once a process records its own calls, any request may cause one. Other tests leave this one so.
    monkeypatch.setattr("asgi_recorder._capture.inbound.Inbound.are_calls_recorded", False)
    seen = []
    await RecorderMiddleware(app)(scope, print, repr)
    assert seen == [(scope, print, repr)]


@pytest.mark.parametrize("kind", [list, tuple, iter, lambda pairs: dict(pairs).items()])
async def test_headers_in_any_case_and_any_iterable_are_read_and_not_used_up(kind):
    async def app(scope, receive, send):
        seen.extend(scope["headers"])
        await send({"type": "http.response.start", "status": 200, "headers": kind([(b"X-Request-ID", b"r")])})
        await send({"type": "http.response.body"})

    def with_headers(scope, receive, send):
        return wrapped(scope | {"headers": kind(given)}, receive, send)

    seen, given = [], [(b"User-Agent", b"u"), (b"Anthropic-Version", b"1")]
    recorder, wrapped = recorded(app)
    assert ((await call(with_headers)).headers, seen) == ({"X-Request-ID": "r"}, given)
    (record,) = await recorder.records()
    assert (record.user_agent, record.headers, record.correlation_id) == ("u", {"anthropic-version": "1"}, "r")


async def test_a_message_that_an_outer_layer_edits_is_recorded_as_the_host_sent_it():
    async def edit(message):
        message["body"] = b"edited"

    recorder, app = recorded(host(b"{}"))
    await call(app, on_send=edit)
    assert (await recorder.records())[0].response == "{}"


def test_a_chunk_arrives_before_the_next_is_made():
    confirmed = threading.Event()

    def chunks():
        yield chunk("first")
        yield DONE if confirmed.wait(20) else b""

    app = Starlette(routes=[Route(CHAT, lambda request: StreamingResponse(chunks()), methods=["POST"])])
    app.add_middleware(RecorderMiddleware)
    with serve(app) as url, httpx2.stream("POST", url + CHAT) as reply:
        pieces = reply.iter_raw()
        assert next(pieces) == chunk("first")
        confirmed.set()
        assert list(pieces) == [DONE]


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_host_sees_a_disconnect(streamed):
    noticed = threading.Event()

    async def poll(request):
        try:
            while not await request.is_disconnected():
                await asyncio.sleep(0.01)
        finally:
            noticed.set()

    async def endpoint(request):
        async def chunks():
            yield chunk("a")
            await poll(request)

        await request.body()
        return StreamingResponse(chunks()) if streamed else Response(await poll(request))

    recorder, app = recorded(Starlette(routes=[Route(CHAT, endpoint, methods=["POST"])]))
    with serve(app) as url:
        with pytest.raises(httpx2.ReadTimeout):
            httpx2.post(url + CHAT, content=question(), timeout=httpx2.Timeout(10, read=0.5))
        assert noticed.wait(20)
    (record,) = await recorder.records()
    assert (record.state, record.status_code) == ("disconnected", 200 if streamed else 408)


@pytest.mark.parametrize(("root_path", "mount"), [("/api", ""), ("", "/llm"), ("/api", "/llm")])
def test_recording_and_the_feed_work_under_a_root_path_and_a_mount(root_path, mount):
    _, inner = recorded()
    app = Starlette(routes=[Mount(mount, inner)]) if mount else inner
    with serve(app, root_path=root_path) as url, httpx2.Client(base_url=url + mount) as client:
        client.post(CHAT, content=question())
        assert client.get(FEED).json()[0]["records"][0]["url"] == root_path + mount + CHAT
        assert client.get(FEED, headers={"accept": "text/html"}).headers["location"] == "./requests/ui"
