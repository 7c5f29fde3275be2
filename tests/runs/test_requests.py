"""The request that causes a model call is kept with it, and is no exchange."""

import asyncio
import json

import httpx2
import openai
import pytest
from fastapi import FastAPI
from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse, StreamingResponse

from asgi_recorder import Recorder, RecorderMiddleware, annotate, annotated
from tests.runs.support import COST, PRICES, ask, handling, only_run, run, runs
from tests.support.asgi import CHAT, FEED, call, get, host, listed, memory, recorded, shut_down, subscribe
from tests.support.servers import serve

ASK = {"target": "/ask?key=private", "headers": {"x-request-id": "ticket-7"}}


async def test_a_handler_that_crashes_in_mid_stream_is_a_failed_run(provider_url):
    recorder, app = Recorder(allow_local=True, prices=PRICES), FastAPI()
    app.add_middleware(RecorderMiddleware, recorder=recorder)

    @app.post("/ask")
    async def answer():
        async def parts():
            async with openai.AsyncOpenAI(base_url=f"{provider_url}/v1", api_key="made-up") as model:
                await asyncio.gather(*(ask(model, f"slow {number}") for number in range(4)))
            yield "so far"
            await asyncio.sleep(0.1)
            annotate(stage="writing")
            raise ValueError("no such chapter")

        return StreamingResponse(parts())

    with serve(app) as url, recorder.capture() as calls, httpx2.Client(base_url=url) as client:
        with pytest.raises(httpx2.RemoteProtocolError):
            client.post("/ask?key=private", headers={"x-request-id": "ticket-7"})
        (found,) = client.get(f"{FEED}/runs?correlation_id=ticket-7").json()
        whole = client.get(f"{FEED}/runs/{calls[0].id}").json()
    (request,) = whole["requests"]
    assert (found["state"], found["count"], found["cost"], found["partial"]) == ("failed", 4, 4 * COST, False)
    assert (request["id"], request["method"], request["url"]) == (found["id"], "POST", "/ask")
    assert (request["status_code"], request["state"], request["annotations"]) == (200, "failed", {"stage": "writing"})
    assert json.loads(request["error"])["error"] == {"type": "ValueError", "message": "no such chapter"}
    time, steps = whole["time"], whole["steps"]
    assert time["total_ms"] == pytest.approx(request["duration_ms"], abs=0.01) and time["other_ms"] >= 100
    assert (
        max(step["duration_ms"] for step in steps) - 0.01 <= time["model_ms"] < sum(one["duration_ms"] for one in steps)
    )
    assert time["model_ms"] + time["tool_ms"] + time["other_ms"] == pytest.approx(time["total_ms"])


async def test_it_is_in_every_store_and_goes_with_its_last_call(on_each_store, model):
    async def work(request):
        await ask(model), await ask(model, "again")
        annotate(user="u-private")
        return PlainTextResponse("no", 503, {"x-request-id": "made-here"})

    app = on_each_store(handling(work))
    with on_each_store.recorders[0].capture() as calls:
        await call(app, target="/ask")
    await shut_down(app)
    other = app if on_each_store.kind == "memory" else on_each_store()
    for query in ("correlation_id=made-here", "state=failed", "annotation.user=u-private", "state=failed&model=m"):
        assert [one["count"] for one in await runs(other, query)] == [2], query
    for query in ("correlation_id=other", "annotation.user=other", "state=failed&model=other"):
        assert await runs(other, query) == [], query
    assert len(await runs(other, f"correlation_id={calls[0].correlation_id}")) == 1
    assert [(await memory(other))["records"], len(await listed(other))] == [2, 2]
    await call(other, "DELETE", f"{FEED}?id={calls[1].id}")
    left = await only_run(other)
    assert (left["partial"], left["requests"][0]["status_code"], left["requests"][0]["error"]) == (True, 503, None)
    await call(other, "DELETE", FEED)
    assert await runs(other) == [] and (await get(other, f"/runs/{left['id']}")).status == 404
    assert (await memory(other))["bytes"] == 0


async def test_a_deleted_request_leaves_no_text_in_the_file(model, tmp_path):
    async def work(request):
        await ask(model)
        annotate(user="u-private " * int(request.query_params["size"]))

    recorder, app = recorded(handling(work), database=tmp_path / "records.db")
    with recorder.capture():
        for size in (1, 50, 99, 3000):
            await call(app, target=f"/ask?size={size}", headers={"x-request-id": "ticket-7"})
    await shut_down(app)
    assert b"u-private" in (tmp_path / "records.db").read_bytes()
    await call(app, "DELETE", FEED)
    await shut_down(app)
    assert not any(text in (tmp_path / "records.db").read_bytes() for text in (b"u-private", b"ticket-7"))


async def test_it_is_no_exchange_and_one_that_calls_no_model_is_not_kept(model, tmp_path):
    seen = []
    recorder, app = recorded(
        handling(lambda request: ask(model) if request.url.path == "/ask" else asyncio.sleep(0)),
        on_record=seen.append,
        save_to=tmp_path / "calls.jsonl",
    )
    with recorder.capture() as calls:
        async with subscribe(app) as feed:
            for target in ("/ask", "/health", "/ask"):
                await call(app, target=target)
            events = [await feed.next("new_request") for _ in range(2)]
    await shut_down(app)
    ids = [one.id for one in calls]
    saved = [json.loads(line) for line in (tmp_path / "calls.jsonl").read_text().splitlines()]
    assert [event.record["id"] for event in events] == [one.id for one in seen] == [one["id"] for one in saved] == ids
    assert (await get(app, "/stats")).json()["total"]["count"] == len(await runs(app)) == 2
    assert (await get(app, f"/{calls[0].cause['id']}")).status == 404


async def test_a_run_is_in_flight_from_its_first_call_until_its_request_ends(on_each_store, model):
    between, go_on = asyncio.Event(), asyncio.Event()

    async def work(request):
        await ask(model)
        between.set()
        await go_on.wait()

    app = on_each_store(handling(work))
    with on_each_store.recorders[0].capture():
        task = asyncio.create_task(call(app, **ASK))
        await between.wait()
        await shut_down(app)
        for reader in {app, app if on_each_store.kind == "memory" else on_each_store()}:
            found = await only_run(reader)
            assert (found["state"], found["requests"][0]["state"], found["partial"]) == (
                "in_flight",
                "in_flight",
                False,
            )
            assert len(await runs(reader, "state=in_flight&correlation_id=ticket-7")) == 1
        go_on.set()
        await task
    assert (await only_run(app))["state"] == "completed" and await runs(app, "state=in_flight") == []


@pytest.mark.parametrize("options", [{}, {"redact": lambda record: record}])
async def test_a_call_in_flight_is_a_step(options):
    started, go_on = asyncio.Event(), asyncio.Event()
    _, app = recorded(host(lambda: started.set() or go_on.wait(), b"{}"), **options)
    task = asyncio.create_task(call(app))
    await started.wait()
    found = await only_run(app) if not options else await run(app, (await listed(app))[0]["id"])
    assert (found["state"], [step["state"] for step in found["steps"]]) == ("in_flight", ["in_flight"])
    go_on.set()
    await task


async def test_a_client_that_leaves_is_no_failure(model):
    leave = asyncio.Event()

    async def work(request):
        async def parts():
            await ask(model)
            leave.set()
            await asyncio.sleep(30)
            yield "never"

        return StreamingResponse(parts())

    recorder, app = recorded(handling(work))
    with recorder.capture():
        await call(app, leave=leave, **ASK)
    found = await only_run(app)
    assert (found["state"], found["requests"][0]["state"], found["requests"][0]["error"]) == (
        "completed",
        "disconnected",
        None,
    )


async def test_calls_that_go_on_after_the_reply_belong_to_it(on_each_store, model):
    tasks = []

    async def title():
        await asyncio.sleep(0.02)
        with annotated(feature="title"):
            await ask(model), await ask(model, "more")

    async def work(request):
        annotate(user="u1")
        tasks.append(asyncio.create_task(title()))
        return PlainTextResponse(
            "ok", 201, background=BackgroundTask(ask, model) if "both" in request.url.path else None
        )

    app = on_each_store(handling(work))
    with on_each_store.recorders[0].capture() as calls:
        await call(app, target="/both"), await call(app, **ASK)
        await asyncio.gather(*tasks)
    found = [await run(app, one["id"]) for one in await runs(app)]
    assert [(one["count"], one["request"]["url"], one["request"]["status_code"]) for one in found] == [
        (3, "/both", 201),
        (2, "/ask", 201),
    ]
    assert found[1]["time"]["total_ms"] > found[1]["requests"][0]["duration_ms"] + 15
    assert calls[-1].annotations == {"user": "u1", "feature": "title"} and not any(one["partial"] for one in found)


@pytest.mark.parametrize("kind", ["queue", "list"])
async def test_a_worker_that_a_request_started_is_not_given_to_it(model, kind):
    queue, jobs, workers, done = asyncio.Queue(), [], [], asyncio.Event()

    async def worker():
        while kind == "list" and not jobs:
            await asyncio.sleep(0.001)
        with annotated(**({"run_id": jobs[0]} if jobs else {"job": await queue.get()})):
            await ask(model)
        done.set()

    async def work(request):
        annotate(user="first")
        workers.append(asyncio.create_task(worker()))

    recorder, app = recorded(handling(work))
    with recorder.capture() as calls:
        await call(app, **ASK)
        (jobs.append if kind == "list" else queue.put_nowait)("j1")
        await done.wait()
    assert (calls[0].cause, list(calls[0].annotations.values())) == (None, ["j1"])


def without_user(record):
    record.annotations.pop("user", None)
    record.error, record.correlation_id = record.error and "{}", None
    if record.cause:
        record.cause["url"] = "/users/…"
    return record


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"redact": without_user}, ["/users/…"]),
        ({"redact_text": lambda text: text.replace("ada", "…")}, ["/users/…"]),
        ({"redact": lambda record: without_user(record) if record.cause else None}, []),
        ({"redact": lambda record: json.loads(record.request) and without_user(record)}, []),
        ({"exclude": "/users/*"}, []),
    ],
)
async def test_it_is_protected_as_a_record_is(model, options, left):
    async def work(request):
        await ask(model)
        so_far.append(await only_run(app))
        annotate(user="ada")
        raise ValueError("ada has no credit")

    so_far = []
    recorder, app = recorded(handling(work), **options)
    with recorder.capture(), pytest.raises(ValueError, match="ada"):
        await call(app, target="/users/ada", headers={"x-request-id": "ada-1"})
    found = await only_run(app)
    assert [one["url"] for one in found["requests"]] == left and not found["partial"]
    assert "ada" not in json.dumps([found, so_far]).replace(found["id"].partition("-")[0], "")
    assert b"ada " not in (await get(app, "/export")).body and not any((await memory(app))["dropped"].values())


async def test_without_bodies_it_keeps_its_labels_and_the_type_of_its_error(model):
    async def work(request):
        annotate(tenant="acme", user="ada")
        await ask(model, "private words")
        raise KeyError("ada")

    recorder, app = recorded(handling(work), record_bodies=False, labels="tenant", prices=PRICES)
    with recorder.capture(), pytest.raises(KeyError):
        await call(app, **ASK)
    found = await only_run(app)
    assert (found["labels"], found["requests"][0]["annotations"]) == ({"tenant": "acme"}, {"tenant": "acme"})
    assert json.loads(found["requests"][0]["error"]) == {"error": {"type": "KeyError"}}
    assert [one["labels"] for one in await listed(app, "?summary=true")] == [{"tenant": "acme"}]
    assert (await get(app, "/stats?annotation.tenant=acme")).json()["total"]["cost"] == COST
    exported = (await get(app, "/export")).body
    assert not any(text in exported for text in (b"private", b'"ada', b"'ada"))


async def test_its_keys_are_scrubbed(model):
    key = "sk-made-up-inbound-marker"

    async def work(request):
        await ask(model)
        annotate(given=key, api_key="another-made-up-one")
        raise ValueError(f"{key} is not valid for {request.url}")

    recorder, app = recorded(handling(work))
    with recorder.capture(), pytest.raises(ValueError, match="valid"):
        await call(app, target="/ask?token=in-the-query-too", headers={"authorization": f"Bearer {key}"})
    shown = json.dumps(await only_run(app))
    assert "is not valid" in shown and not any(text in shown for text in (key, "another-made", "in-the-query"))


async def test_a_gateways_request_is_an_exchange_of_its_run_and_is_counted_once(model):
    async def forward(request):
        reply = await model.chat.completions.with_raw_response.create(**await request.json())
        return PlainTextResponse(reply.content, media_type="application/json")

    recorder, app = recorded(handling(forward), prices=PRICES)
    with recorder.capture():
        await call(app, target=CHAT)
    found = await only_run(app)
    assert (found["count"], found["cost"], len(found["steps"]), found["partial"]) == (2, COST, 1, False)
    assert [(one["id"], one["is_exchange"]) for one in found["requests"]] == [(found["id"], True)]
