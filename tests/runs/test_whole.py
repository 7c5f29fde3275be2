"""What is in a run, the order of the list, and when a run says that it is partial."""

import asyncio
import contextlib
import random

import openai
import pytest

from asgi_recorder import annotate, annotated
from tests.runs.support import COST, PRICES, Provider, ask, encoded, handling, only_run, run, runs, unique
from tests.support.asgi import FEED, call, get, listed, recorded, shut_down
from tests.support.servers import serve


@contextlib.contextmanager
def recording(app=None, **options):
    recorder, app = recorded(app, **{"prices": PRICES} | options)
    with recorder.capture() as calls:
        yield app, calls


@pytest.mark.parametrize("named", [{}, {"run_id": "job"}])
async def test_a_first_call_that_got_429_and_its_retry_are_one_conversation(model, named):
    with recording() as (app, calls), annotated(**named):
        await ask(model, unique("busy"), history := [])
        await ask(model, unique("busy"), history, name="larger")
    found, ids = await only_run(app), [one.id for one in calls]
    assert (found["state"], found["count"], found["errors"], found["cost"]) == ("completed", 4, 2, 2 * COST)
    assert [(step["failed"], step["retry_of"], step["previous_model"]) for step in found["steps"]] == [
        (True, None, None),
        (False, ids[0], None),
        (True, None, "m"),
        (False, ids[2], None),
    ]
    assert {step["conversation"] for step in found["steps"]} == {ids[0]}
    (exchanges,) = [(await get(app, f"/conversations/{ids[0]}?turns=true")).json()["exchanges"]]
    assert [[turn["role"] for turn in one["turns"]] for one in exchanges[:2]] == [["user", "error"], ["assistant"]]
    assert [(one["previous_id"], one["prompt"]) for one in exchanges[:2]] == [(None, "first"), (None, "repeated")]


async def test_another_users_equal_question_is_no_retry(model):
    text = unique("busy")
    with recording() as (app, _):
        for user in ("ada", "bob", "bob"):
            with annotated(user=user), contextlib.suppress(openai.RateLimitError):
                await ask(model.with_options(max_retries=0), text)
        await ask(model, text := unique("busy")), await ask(model, text)
    found = [(one["count"], one["state"]) for one in await runs(app)]
    assert found == [(1, "failed"), (1, "completed"), (1, "completed"), (2, "completed"), (1, "completed")]


async def test_a_request_after_one_that_was_refused_as_wrong_is_no_retry(model):
    with recording() as (app, _):
        for _ in range(2):
            with pytest.raises(openai.BadRequestError):
                await ask(model, "refuse")
    assert [one["count"] for one in await runs(app)] == [1, 1]


async def test_without_bodies_the_sdks_own_count_shows_a_retry(model):
    with recording(record_bodies=False) as (app, calls), annotated(run_id="job"):
        await ask(model, unique("busy"))
        assert (await only_run(app))["state"] == "completed"
        with pytest.raises(openai.BadRequestError):
            await ask(model, "refuse")
        await ask(model)
    found = await only_run(app)
    assert (found["state"], [step["retry_of"] for step in found["steps"]]) == (
        "failed",
        [None, calls[0].id, None, None],
    )


async def test_time_adds_up_with_tools(model):
    with recording() as (app, _):
        called = await ask(model, "slow tool", history := [])
        await asyncio.sleep(0.03)
        await ask(
            model, {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Error: no index"}, history
        )
    found = await only_run(app)
    first, tool, second = found["steps"]
    assert (tool["kind"], tool["name"], tool["failed"], found["tool_errors"]) == ("tool", "search", True, 1)
    assert tool["started_at"] == pytest.approx(first["started_at"] + first["duration_ms"] / 1000, abs=1e-5)
    expected = {"model_ms": first["duration_ms"] + second["duration_ms"], "tool_ms": tool["duration_ms"], "other_ms": 0}
    assert found["time"] == pytest.approx(expected | {"total_ms": sum(expected.values())}, abs=0.01)
    assert tool["duration_ms"] >= 30 and found["state"] == "completed"


async def test_a_session_has_all_its_requests_and_a_chat_is_a_run_for_each(model):
    history = []
    with recording(handling(lambda request: ask(model, unique("more"), history))) as (app, _):
        for headers in ({}, {}, *[{"helicone-session-id": "s1"}] * 3):
            await call(app, target="/ask", headers=headers)
    found = await runs(app)
    assert [(one["count"], one["partial"]) for one in found] == [(1, False), (1, False), (3, False)]
    session = await run(app, "s1")
    assert len(session["requests"]) == 3 and await run(app, session["requests"][1]["id"]) == session


@pytest.mark.parametrize("id", ["a/b c/", "100%", "runs", "stats", "ジョブ?x=1#y"])
async def test_any_id_can_be_asked_for(model, id):
    with recording() as (app, _), annotated(run_id=id):
        await ask(model)
    with serve(app) as url:
        async with openai.DefaultAsyncHttpxClient() as client:
            assert (await client.get(f"{url}{FEED}/runs/{encoded(id)}")).json()["id"] == id


async def test_pages_count_runs_and_miss_none(on_each_store, model):
    """A request may begin long before its first call, and a run may go on long after others have begun."""
    rng, turn = random.Random(0), asyncio.Lock()

    async def work(request):
        annotate(number=int(request.query_params["n"]), is_odd=int(request.query_params["n"]) % 2)
        for _ in range(rng.randint(1, 5)):
            await asyncio.sleep(rng.random() * 0.1)
            async with turn:
                await ask(model, unique("hi"))

    app = on_each_store(handling(work), labels="number")
    with on_each_store.recorders[0].capture():
        await asyncio.gather(*(call(app, target=f"/ask?n={number}") for number in range(14)))
    for query, expected in (("", range(14)), ("annotation.is_odd=1&", range(1, 14, 2)), ("model=m&", range(14))):
        assert [one["labels"]["number"] for one in await runs(app, query)] == list(expected)
        paged, before = [], ""
        while page := await runs(app, f"{query}limit=2{before}"):
            paged, before = page + paged, f"&before={page[0]['id']}"
        assert paged == await runs(app, query)
    assert (await get(app, "/runs?before=unknown")).status == 400


@pytest.mark.parametrize("kind", ["named", "conversation", "request"])
@pytest.mark.parametrize("loss", ["evicted", "evicted after a read", 0, 1])
async def test_a_run_that_has_lost_a_call_says_so(model, kind, loss):
    async def work(request):
        history = [] if kind == "conversation" else None
        with annotated(**({"run_id": "job"} if kind == "named" else {})):
            for _ in range(3):
                await ask(model, unique("hi"), history)
                if loss == "evicted after a read":
                    await runs(app)

    _, app = recorded(handling(work), max_records=9 if type(loss) is int else 2, outbound=True)
    await (call(app, target="/ask") if kind == "request" else work(None))
    if type(loss) is int:
        assert not (await only_run(app))["partial"]
        await call(app, "DELETE", f"{FEED}?id={(await listed(app))[loss]['id']}")
    found = await only_run(app)
    assert (found["count"], found["partial"]) == (2, True)


async def test_examples_in_a_prompt_are_not_a_lost_start(model):
    examples = [{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "4"}]
    with recording(max_records=2) as (app, _):
        for _ in range(3):
            await ask(model, unique("hi"), list(examples))
    assert [one["partial"] for one in await runs(app)] == [False, False]


async def test_a_service_that_calls_itself_has_one_run_with_the_whole_cost():
    async def work(request):
        if request.url.path != "/ask":
            return Provider()
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="made-up") as model:
            await ask(model, history=(history := [])), await ask(model, "more", history)

    with recording(handling(work)) as (app, _), serve(app) as url:
        await call(app, target="/ask")
        await shut_down(app)
    found = await only_run(app)
    assert (found["count"], found["cost"], found["tokens"]["input"], len(found["steps"])) == (2, 2 * COST, 200, 2)
    assert (await get(app, "/stats")).json()["total"]["cost"] == 2 * COST
    for record in await listed(app):
        assert (await run(app, record["id"]))["id"] == found["id"]


async def test_a_confined_caller_sees_only_its_own_part(model):
    async def work(request):
        annotate(tenant=request.url.path[1:], run_id="shared")
        await ask(model, f"words of {request.url.path[1:]}")

    def is_acme(request):
        return request.query_params.get("annotation.tenant") == "acme"

    with recording(handling(work), authorize=is_acme) as (app, calls):
        await call(app, target="/globex"), await call(app, target="/acme")
        with annotated(tenant="globex", run_id="theirs"):
            await ask(model)
    (found,) = await runs(app, own := "annotation.tenant=acme")
    assert (found["count"], found["cost"], found["partial"]) == (1, COST, True)
    for route in (
        "/runs?",
        "/runs/shared?",
        "/runs/shared?turns=true&",
        "/export?run=shared&",
        "/export?run=shared&format=html&",
    ):
        reply = await get(app, route + own)
        assert reply.status == 200 and b"globex" not in reply.body, route
    for id in ("theirs", calls[0].id, calls[0].cause["id"], calls[2].id):
        assert (await get(app, f"/runs/{id}?{own}")).status == 404, id
    assert (await get(app, f"/runs?{own}&before=theirs")).status == 400


@pytest.mark.slow
async def test_a_run_that_is_too_large_to_hold_is_refused_and_still_listed():
    _, app = recorded(max_records=10_001)
    with annotated(run_id="all"):
        for _ in range(10_001):
            await call(app, target="/v1/embeddings")
    reply = await get(app, "/runs/all")
    assert reply.status == 400 and "10,001 exchanges" in reply.json()["error"]["message"]
    assert [one["count"] for one in await runs(app)] == [10_001]
    assert (await get(app, "/findings")).json()["complete"] is False
