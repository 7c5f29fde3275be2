"""`annotated` gives each call the values of the blocks that it began in, and of no others."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import httpx2
import openai
import pytest
import websockets
from fastapi import Depends, FastAPI, WebSocket

from asgi_recorder import Recorder, RecorderMiddleware, annotate, annotated
from tests.runs.support import ask, handling
from tests.support.asgi import CHAT, call, listed, recorded
from tests.support.servers import serve


def by_question(calls):
    return {json.loads(one.request)["messages"][-1]["content"]: one.annotations for one in calls}


async def test_blocks_nest_and_win_over_the_request(model):
    async def work(request):
        with annotated(user="outer", feature="chat"):
            annotate(user="request's", plan="free")
            with annotated(user="inner", large="word " * 100_000):
                await ask(model, "inner")
            await ask(model, "outer")
        await ask(model, "none")

    recorder, app = recorded(handling(work))
    with recorder.capture() as calls:
        await call(app, target="/ask")
    found = by_question(calls)
    assert len(found["inner"].pop("large")) < 64 * 1024 and [one.truncated for one in calls] == [True, False, False]
    assert found == {
        "inner": {"user": "inner", "feature": "chat", "plan": "free"},
        "outer": {"user": "outer", "feature": "chat", "plan": "free"},
        "none": {"user": "request's", "plan": "free"},
    }


async def test_tasks_threads_and_pool_jobs_keep_their_own_after_the_block_has_ended(model, provider_url):
    pool, loop = ThreadPoolExecutor(2), asyncio.get_running_loop()
    client = openai.OpenAI(base_url=f"{provider_url}/v1", api_key="made-up")

    def ask_now(text):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

    def start(user):
        with annotated(user=user):
            return [
                asyncio.create_task(ask(model, f"{user} task")),
                asyncio.create_task(asyncio.to_thread(ask_now, f"{user} thread")),
                asyncio.create_task(anyio.to_thread.run_sync(ask_now, f"{user} anyio")),
                loop.run_in_executor(None, ask_now, f"{user} executor"),
                asyncio.wrap_future(pool.submit(ask_now, f"{user} pool")),
            ]

    with pool, client, Recorder().capture() as calls:
        await asyncio.gather(*(job for user in ("ada", "bob", "eve") for job in start(user)))
        pool.submit(ask_now, "nobody").result()
    found = by_question(calls)
    assert found.pop("nobody") == {} and len(found) == 15
    assert all(values == {"user": text.split()[0]} for text, values in found.items())


async def test_a_websocket_handler_and_a_dependency_that_ends_in_another_context(provider_url):
    recorder, app = Recorder(), FastAPI()
    app.add_middleware(RecorderMiddleware, recorder=recorder)

    def in_threads():
        with annotated(user="dependency"):
            yield

    @app.get("/plain", dependencies=[Depends(in_threads)])
    def plain():
        return "ok"

    @app.websocket("/chat/{user}")
    async def chat(socket: WebSocket, user: str):
        await socket.accept()
        async with openai.AsyncOpenAI(base_url=f"{provider_url}/v1", api_key="made-up") as model:
            with annotated(user=user, run_id=f"chat-{user}"):
                async for text in socket.iter_text():
                    await socket.send_text((await ask(model, text)).content)

    async def talk(user):
        async with websockets.connect(f"ws{url[4:]}/chat/{user}", proxy=None) as socket:
            for number in range(2):
                await socket.send(f"{user} {number}")
                await socket.recv()

    with serve(app, ws="wsproto") as url, recorder.capture() as calls:
        assert httpx2.get(f"{url}/plain").status_code == 200
        await asyncio.gather(talk("ada"), talk("bob"))
    assert {text: values["user"] for text, values in by_question(calls).items()} == {
        f"{user} {number}": user for user in ("ada", "bob") for number in range(2)
    }
    assert {(one.run_id, one.cause["url"]) for one in calls} == {("chat-ada", "/chat/ada"), ("chat-bob", "/chat/bob")}


@pytest.mark.parametrize("http", ["h11", "httptools"])
async def test_a_block_around_the_middleware_holds_for_that_request_alone(http):
    """uvicorn goes on reading a connection in the context of the request that last made it wait."""
    _, inner = recorded()

    async def app(scope, receive, send):
        with annotated(**{name.decode(): "yes" for name, _ in scope["headers"] if name.startswith(b"is-")}):
            await inner(scope, receive, send)

    with serve(app, lifespan="off", http=http) as url, httpx2.Client() as client:
        for name in ("is-first", "is-second"):
            client.post(url + CHAT, content=b" " * 500_000, headers={name: "1"})
    assert [one["annotations"] for one in await listed(inner)] == [{"is-first": "yes"}, {"is-second": "yes"}]


async def test_labels_are_taken_from_what_redact_leaves():
    def redact(record):
        record.annotations["tenant"] = "hidden"
        return record

    _, app = recorded(labels=["tenant", "plan", "unset"], redact=redact)
    with annotated(tenant="acme", plan={"seats": 5}, user="ada"):
        await call(app)
    assert [one["labels"] for one in await listed(app, "?summary=true")] == [
        {"tenant": "hidden", "plan": '{"seats":5}'}
    ]
