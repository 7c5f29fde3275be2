import asyncio
import contextlib
import inspect
import json
import os
import socket
import subprocess
import sys

import anyio
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from asgi_recorder.client import AsyncClient, Client, ClientError, _follower
from asgi_recorder.client._service import Service
from tests.support.asgi import call, frame, host, question, recorded, text_of
from tests.support.parts import ROOT
from tests.support.runs import agent_run, play, provider
from tests.support.servers import free_port, serve


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def take(records, count):
    step = anext if hasattr(records, "__anext__") else lambda records: asyncio.to_thread(next, records)
    return [await asyncio.wait_for(step(records), 60) for _ in range(count)]


@pytest.fixture(params=[Client, AsyncClient])
async def kit(request):
    """Makes clients of either kind, and enters what they return."""
    async with contextlib.AsyncExitStack() as stack:

        class Kit:
            async def enter(self, manager):
                is_async = hasattr(manager, "__aenter__")
                return await stack.enter_async_context(manager) if is_async else stack.enter_context(manager)

            async def client(self, *arguments, **options):
                return await self.enter(request.param(*arguments, **options))

            async def scripted(self, *replies, url="http://mock"):
                """A client whose connections get these replies in turn, and the requests that it made."""
                replies, asked = iter(replies), []

                def answer(request):
                    asked.append(request)
                    if isinstance(reply := next(replies), Exception):
                        raise reply
                    status, body = (reply, b"") if isinstance(reply, int) else (200, reply)
                    return httpx2.Response(status, headers={"content-type": "text/event-stream"}, content=body)

                http = (httpx2.Client if request.param is Client else httpx2.AsyncClient)(
                    transport=httpx2.MockTransport(answer)
                )
                return await self.client(url, http_client=await self.enter(http)), asked

        yield Kit()


async def send(app, *models):
    for model in models:
        await call(app, body=question(model=model))


async def test_conversations_and_changes(kit):
    recorder, app = recorded(provider)
    for seed, turns in enumerate((3, 2)):
        await play(app, agent_run(seed, turns, size=0.02, misses={2}), {"x-session-id": f"run-{seed}"})
    ids = [record.id for record in await recorder.records()]
    run_id = (await recorder.records())[-1].run_id
    with serve(app, lifespan="off") as url:
        client = await kit.client(url)
        assert [(one["id"], one["count"]) for one in await done(client.conversations())] == [(ids[0], 3), (ids[3], 2)]
        assert [one["id"] for one in await done(client.conversations(run_id=run_id))] == [ids[3]]
        assert [record.id for record in await done(client.records(conversation=ids[1]))] == ids[:3]
        assert [record.id for record in await done(client.records(run_id=run_id))] == ids[3:]

        exchanges = (await done(client.conversation(ids[2])))["exchanges"]
        assert [(one["id"], "turns" in one) for one in exchanges] == [(id, False) for id in ids[:3]]
        exchanges = (await done(client.conversation(ids[2], turns=True)))["exchanges"]
        assert [turn["role"] for turn in exchanges[1]["turns"]] == ["tool", "assistant"]

        changes = await done(client.changes(ids[2]))
        assert (changes["previous_id"], changes["change"]["part"]) == (ids[1], "system")
        assert (await done(client.changes(ids[2], ids[0])))["previous_id"] == ids[0]
        for ask in (client.conversation, client.changes, lambda id: client.changes(ids[0], id)):
            with pytest.raises(ClientError, match="evicted") as caught:
                await done(ask("gone?"))
            assert caught.value.status_code == 404
            with pytest.raises(ValueError, match="id is empty"):
                await done(ask(""))


async def test_records_are_the_recorders_own_oldest_first(kit):
    recorder, app = recorded()
    await send(app, "a", "b", "a")
    with serve(app) as url:
        client = await kit.client(url)
        records = await done(client.records())
        assert records == await recorder.records()
        assert await done(client.records(model="a", limit=1)) == records[2:]
        assert text_of(await done(client.record(records[1].id))) == "hello"
        assert (await done(client.stats(model="a")))["total"]["count"] == 2
        with pytest.raises(ClientError, match="No record has this id") as caught:
            await done(client.record("gone"))
        assert caught.value.status_code == 404
        with pytest.raises(ValueError, match="modle is not a filter"):
            await done(client.records(modle="a"))


async def test_huge_numbers_in_annotations_keep_their_digits(kit):
    values = {"iccid": 89014103211118510720, "below": [-(2**70)], "share": 1e-7}
    inner = host()

    async def annotating(scope, receive, send):
        annotate(**values)
        await inner(scope, receive, send)

    _, app = recorded(annotating)
    await send(app, "a")
    with serve(app, lifespan="off", timeout_graceful_shutdown=0) as url:
        client = await kit.client(url)
        (listed,) = await done(client.records())
        (followed,) = await take(await kit.enter(client.follow(include_existing=True)), 1)
        for record in (listed, followed, await done(client.record(listed.id))):
            assert json.dumps(record.annotations) == json.dumps(values)


def test_both_clients_have_the_same_methods_with_the_same_parameters():
    def methods(client):
        names = [name for name in dir(client) if not name.startswith("_") and "close" not in name]
        return {name: list(inspect.signature(getattr(client, name)).parameters) for name in names}

    with Client() as client:
        assert methods(client) == methods(AsyncClient())
        assert methods(client)["changes"] == ["id", "other"]


@pytest.mark.parametrize(
    "path", ["/llm", "/llm/engines/requests/", "/llm/engines/requests/ui", "/admin/feed", "/admin/feed/ui#token=t"]
)
async def test_any_url_of_the_service_finds_the_feed(kit, path):
    recorder = Recorder(token="t")
    inner = RecorderMiddleware(host(status=404), recorder=recorder)
    await send(inner, "a")
    with serve(Starlette(routes=[Mount("/llm", inner), Mount("/admin/feed", recorder.app)])) as url:
        client = await kit.client(url + path, None if "#" in path else "t")
        (record,) = await done(client.records())
        assert await done(client.record(record.id)) == record


async def test_generated_token_is_used_on_loopback_alone(kit):
    with serve(RecorderMiddleware(host())) as url:
        assert await done((await kit.client(url)).records()) == []
        with pytest.raises(ClientError) as caught:
            await done((await kit.client(url, "wrong")).records())
    assert caught.value.status_code == 401
    for elsewhere in ("http://example.com", "http://localhost.example.com", "http://127.0.0.1@example.com"):
        client, asked = await kit.scripted(b"[]", url=elsewhere)
        assert await done(client.records()) == []
        assert "authorization" not in asked[0].headers


async def test_a_service_that_does_not_answer_in_time_is_named(kit):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = await kit.client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
        with pytest.raises(ClientError, match=r"failed: it took too long\.$"):
            await done(client.stats())


async def test_mistakes_are_named_without_the_password(kit):
    client = await kit.client(f"http://user:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(ClientError, match=r"^Cannot reach http://127.0.0.1:\d+: connection refused.$"):
        await done(client.records())
    with pytest.raises(ClientError, match="Cannot reach"):
        await kit.enter(client.follow())
    with serve(host(b"<html>", content_type="text/html")) as url:
        client = await kit.client(url)
        with pytest.raises(ClientError, match="not a recorder's feed"):
            await done(client.records())
        with pytest.raises(ClientError, match="not a recorder's feed"):
            await kit.enter(client.follow())


@pytest.mark.parametrize("who_ends", ["server", "client"])
async def test_follow_misses_and_repeats_nothing_across_connections(kit, who_ends, monkeypatch):
    _, app = recorded(max_stream_seconds=0.05 if who_ends == "server" else None, keepalive=0.02)
    if who_ends == "client":
        monkeypatch.setattr(_follower.Follower, "is_due", property(lambda self: bool(self._last_id)))
    connections, gaps = [], []

    async def counting(scope, receive, send):
        connections.append(scope["type"])
        await app(scope, receive, send)

    await send(app, "m0")
    with serve(counting) as url:
        records = await kit.enter((await kit.client(url)).follow(include_existing=True, on_gap=gaps.append))
        seen = await take(records, 1)
        for number in range(1, 6):
            await asyncio.sleep(0.08)
            await send(app, f"m{number}")
            seen += await take(records, 1)
    assert [record.model for record in seen] == [f"m{number}" for number in range(6)]
    assert connections.count("http") > 2
    assert gaps == []


async def test_follow_gives_large_records_whole(kit):
    _, app = recorded()
    with serve(app, timeout_graceful_shutdown=0) as url:
        records = await kit.enter((await kit.client(url)).follow(model="m"))
        await send(app, "other")
        await call(app, body=question("word " * 50_000))
        (record,) = await take(records, 1)
    assert record.request == question("word " * 50_000).decode()


async def test_follow_reports_a_restart_as_a_gap_of_unknown_size(kit):
    port, gaps = free_port(), []
    with serve(recorded(max_stream_seconds=0.2)[1], port=port) as url:
        records = await kit.enter((await kit.client(url)).follow(on_gap=gaps.append))
    _, app = recorded(max_stream_seconds=0.2)
    await send(app, "after")
    with serve(app, port=port):
        assert [record.model for record in await take(records, 1)] == ["after"]
    assert gaps == [None]


def event(name, data, id=None):
    return f"event: {name}\n".encode() + (f"id: {id}\n".encode() if id else b"") + frame(data)


def new(id, event_id=None):
    return event("new_request", [{"model": "m", "records": [{"id": id, "url": "/v1/completions"}]}], event_id)


async def test_follow_resumes_after_the_last_whole_event_and_stops_at_a_refusal(kit, caplog):
    first = event("connected", {}, "e-0") + event("future", 1) + event("dropped", {"count": 3}, "e-3")
    client, asked = await kit.scripted(first + new("a", "e-4")[:-9], httpx2.ConnectError(""), 503, new("a", "e-4"), 401)
    records = client.follow(include_existing=True)
    assert [record.id for record in await take(records, 1)] == ["a"]
    with pytest.raises(ClientError, match="401"):
        await take(records, 1)
    assert [request.headers.get("last-event-id") for request in asked] == [None, "e-3", "e-3", "e-3", "e-4"]
    assert ["include_existing" in request.url.params for request in asked] == [True, False, False, False, False]
    assert "missed 3 record" in caplog.text


async def test_follow_reads_a_feed_without_ids_and_admits_its_gaps(kit):
    client, _ = await kit.scripted(event("connected", {}) + new("a"), event("connected", {}) + new("b"))
    gaps = []
    records = await kit.enter(client.follow(on_gap=gaps.append))
    assert [(record.id, record.api) for record in await take(records, 2)] == [(id, "completions") for id in "ab"]
    assert gaps == [None]


def test_connection_is_renewed_after_a_minute_but_not_in_mid_event(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_follower, "monotonic", lambda: now[0])
    follower = _follower.Follower(Service("http://mock", None), [], False, False)
    follower.open(httpx2.Response(200, headers={"content-type": "text/event-stream"}))
    states = []
    for now[0], chunk in [(59, event("connected", {}, "e-0")), (61, new("a")[:30]), (62, new("a")[30:])]:
        list(follower.feed(chunk))
        states.append(follower.is_due)
    assert states == [False, False, True]


# httpx2 leaves the innermost generator of a reply that is closed early to the collector, and trio says so.
@pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")
def test_async_client_works_under_trio():
    _, app = recorded()
    asyncio.run(send(app, "a"))

    async def main():
        async with AsyncClient(url) as client, client.follow(include_existing=True) as records:
            return await anext(records)

    with serve(app) as url:
        assert anyio.run(main, backend="trio").model == "a"


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("import asgi_recorder.client", "client"),
        ("import asgi_recorder.transport", "client"),
        ("from asgi_recorder.__main__ import main; main()", "cli"),
    ],
)
def test_missing_extra_is_named(code, extra):
    hide = "import sys; sys.modules.update(httpx2=None, click=None, rich=None); "
    result = subprocess.run([sys.executable, "-c", hide + code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert result.stderr.endswith(f"pip install 'asgi-recorder[{extra}]'\n")
    assert extra == "client" or result.stderr.count("\n") == 1


def test_types_are_what_a_checker_sees(tmp_path):
    script = tmp_path / "use.py"
    script.write_text(
        "from typing import Any, assert_type\n"
        "import httpx2\n"
        "from asgi_recorder import Record\n"
        "from asgi_recorder.client import AsyncClient, AsyncStream, Client, Stream\n"
        "async def use(response: httpx2.Response) -> None:\n"
        "    assert_type(next(Stream(response, Record)), Record)\n"
        "    assert_type(next(Stream(response)), Any)\n"
        "    assert_type(await anext(AsyncStream(response, str)), str)\n"
        "    assert_type(next(Client().follow(status='5xx')), Record)\n"
        "    assert_type(await AsyncClient().records(), list[Record])\n"
        "    Client().records(modle='m')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--output=json", script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"MYPYPATH": str(ROOT)})
    assert [json.loads(line)["line"] for line in result.stdout.splitlines() if line.strip()] == [11]
