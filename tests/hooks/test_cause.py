"""A call knows the inbound request during which it was made."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import httpx2
import pytest
from fastapi import BackgroundTasks, FastAPI
from starlette.applications import Starlette
from starlette.routing import Mount

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from asgi_recorder.transport import RecordingTransport
from tests.support.asgi import CHAT, FEED, call, chat_reply, get, host, question, recorded, shut_down
from tests.support.servers import serve

KEY = "sk-made-up-inbound-marker"


@pytest.fixture(scope="module")
def ask():
    """Calls a model, in the caller's own thread."""
    with serve(host(), lifespan="off") as url, httpx2.Client(base_url=url) as client:
        yield lambda text="hi", **more: client.post(CHAT, **{"content": question(text)} | more)


def doing(work):
    async def app(scope, receive, send):
        if asyncio.iscoroutine(result := work()):
            await result
        await host()(scope, receive, send)

    return app


async def calls_of(work, *requests, **options):
    recorder, app = recorded(doing(work), **options)
    with recorder.capture() as calls:
        for request in requests or [{"target": "/ask"}]:
            await call(app, **request)
    return list(calls)


async def test_a_request_that_is_not_recorded_is_the_cause_of_its_calls(ask):
    def work():
        annotate(user="u1")
        ask("first")
        annotate(step=2)
        ask("second")

    recorder, app = recorded(doing(work))
    with recorder.capture() as calls:
        await call(app, "GET", "/ask?secret=1")
        await call(app, "GET", "/ask")
        ask("outside")
    first, second, other, _, outside = calls
    assert first.cause == second.cause == {"id": first.cause["id"], "method": "GET", "url": "/ask"}
    assert first.run_id == second.run_id == first.cause["id"] != other.cause["id"]
    assert (first.annotations, second.annotations) == ({"user": "u1"}, {"user": "u1", "step": 2})
    assert (outside.cause, outside.run_id, outside.annotations) == (None, None, {})
    assert "cause" not in outside.to_dict() and len(await recorder.records()) == 5


@pytest.mark.parametrize("store", ["memory", "database"])
async def test_a_recorded_cause_has_its_records_id_and_is_a_filter(ask, store, tmp_path):
    options = {"database": tmp_path / "calls.db"} if store == "database" else {}
    recorder, app = recorded(doing(lambda: (annotate(user="u1"), ask(), ask())), **options)
    with recorder.capture():
        await call(app)
        await call(app)
    await shut_down(app)
    inbound, _ = await recorder.records(direction="inbound")
    found = await recorder.records(cause=inbound.id)
    assert [one.cause for one in found] == [{"id": inbound.id, "method": "POST", "url": CHAT}] * 2
    assert inbound.cause is None and inbound.annotations == found[0].annotations == {"user": "u1"}
    assert (await call(app, "GET", f"{FEED}/stats?cause={inbound.id}")).json()["total"]["count"] == 2


async def test_concurrent_requests_keep_their_own_through_tasks_and_threads(ask):
    pool, everyone = ThreadPoolExecutor(2), asyncio.Barrier(6)

    async def app(scope, receive, send):
        name = scope["path"]
        annotate(user=name)
        await everyone.wait()

        async def in_task():
            ask(name)

        await asyncio.gather(
            asyncio.create_task(in_task()),
            asyncio.to_thread(ask, name),
            anyio.to_thread.run_sync(ask, name),
            asyncio.get_running_loop().run_in_executor(None, ask, name),
            asyncio.wrap_future(pool.submit(ask, text=name)),
        )
        await host()(scope, receive, send)

    recorder, app = recorded(app)
    with pool, recorder.capture() as calls:
        await asyncio.gather(*(call(app, target=f"/user/{number}") for number in range(6)))
        pool.submit(ask, "nobody's").result()
    *caused, last = calls
    assert len(caused) == 30 and len({one.cause["id"] for one in caused}) == 6 and last.cause is None
    for one in caused:
        assert json.loads(one.request)["messages"][0]["content"] == one.cause["url"] == one.annotations["user"]


async def test_a_background_task_and_a_sync_endpoint_belong_to_their_request(ask):
    recorder, app = Recorder(), FastAPI()
    app.add_middleware(RecorderMiddleware, recorder=recorder)

    @app.post(CHAT)
    def endpoint(tasks: BackgroundTasks):
        annotate(user="u1")
        ask()
        tasks.add_task(lambda: (annotate(late=True), ask()))

    with recorder.capture() as calls:
        await call(app)
    (inbound,) = await recorder.records(direction="inbound")
    assert [one.cause["id"] for one in calls] == [inbound.id] * 2
    assert [one.annotations for one in (inbound, *calls)] == [{"user": "u1"}] * 2 + [{"user": "u1", "late": True}]


async def test_requests_on_one_connection_are_separate_causes(ask):
    recorder, app = recorded(doing(lambda: asyncio.to_thread(ask)))
    with serve(app, lifespan="off") as url, httpx2.Client() as client, recorder.capture() as calls:
        for path in ("/one", "/two"):
            client.post(url + path, content=b"x" * 300_000)
    assert [one.cause["url"] for one in calls] == ["/one", "/two"]


@pytest.mark.parametrize("exclude", ["/reset/*", lambda scope: scope["path"].startswith("/api/reset/")])
async def test_an_excluded_path_is_left_out_of_the_cause(ask, exclude):
    routes = [Mount(f"/{name}", doing(ask)) for name in ("reset", "ask")]
    recorder, app = recorded(Starlette(routes=routes), exclude=exclude)
    with recorder.capture() as calls:
        for path in ("/api/reset/token-123", "/api/ask/1"):
            await call(app, target=path, root_path="/api")
    hidden, shown = calls
    assert sorted(hidden.cause) == ["id", "method"] and "token-123" not in json.dumps(hidden.to_dict())
    assert shown.cause["url"] == "/api/ask/1"


async def test_the_causes_key_is_scrubbed_from_the_call(ask):
    request = {"target": f"/ask/{KEY}", "headers": {"authorization": f"Bearer {KEY}"}}
    (one,) = await calls_of(lambda: (annotate(auth=KEY), ask()), request)
    assert KEY not in json.dumps(one.to_dict()) and one.annotations["auth"] and one.cause["url"].startswith("/ask/")


async def test_a_calls_own_run_id_comes_before_its_requests(ask):
    def work():
        ask()
        ask(headers={"x-claude-code-session-id": "own"})
        annotate(run_id="named")
        ask(headers={"x-claude-code-session-id": "own"})

    found = await calls_of(work, {"target": "/ask", "headers": {"helicone-session-id": "theirs"}})
    assert [one.run_id for one in found] == ["theirs", "own", "named"]
    (digested,) = await calls_of(ask, {"target": "/ask", "headers": {"x-session-id": "a-login"}})
    assert digested.run_id not in (None, "a-login", digested.cause["id"])


async def test_a_conversation_goes_on_over_several_requests(ask):
    history = []

    def work():
        history.append({"role": "user", "content": f"Tell me all about topic number {len(history)}, please."})
        ask(content=json.dumps({"model": "m", "messages": history}))
        history.append(json.loads(chat_reply())["choices"][0]["message"])

    recorder, app = recorded(doing(work))
    with recorder.capture() as calls:
        for _ in range(3):
            await call(app, target="/ask")
    assert len({one.run_id for one in calls}) == 3
    assert [one["count"] for one in (await get(app, "/conversations")).json()] == [3]


async def test_redact_sees_the_cause_and_can_change_it(ask):
    def redact(record):
        record.cause["url"] = "/users/…"
        return record

    (one,) = await calls_of(ask, {"target": "/users/ada"}, redact=redact)
    assert one.cause["url"] == "/users/…"


async def test_annotations_of_a_request_that_is_not_recorded_are_bounded(ask):
    (one,) = await calls_of(lambda: (annotate(large="word " * 100_000, user="u1"), ask()))
    assert one.truncated and one.annotations["user"] == "u1" and len(one.annotations["large"]) < 64 * 1024


async def test_a_transport_and_a_second_middleware_keep_the_outer_cause():
    recorder = Recorder()
    inner = httpx2.MockTransport(lambda request: httpx2.Response(200, content=chat_reply()))
    with httpx2.Client(transport=RecordingTransport(recorder, inner)) as client:
        app = RecorderMiddleware(doing(lambda: client.post("http://model.invalid" + CHAT)), include="/none")
        await call(RecorderMiddleware(app, recorder=recorder))
    inbound, outbound = await recorder.records()
    assert outbound.cause["id"] == inbound.id


@pytest.mark.parametrize("format", ["jsonl", "har"])
async def test_the_cause_is_exported_and_the_command_line_filters_by_it(ask, format, tmp_path):
    recorder, app = recorded(doing(ask))
    with recorder.capture() as calls:
        for path in ("/one", "/two"):
            await call(app, target=path)
    (tmp_path / "calls").write_bytes((await get(app, f"/export?format={format}")).body)
    id = calls[0].cause["id"]
    command = [sys.executable, "-m", "asgi_recorder", "export", "--file", tmp_path / "calls", "--cause", id]
    shown = subprocess.run([*command, "--format", "markdown"], capture_output=True, text=True, check=True).stdout
    assert f"{id} POST /one" in shown and "/two" not in shown
