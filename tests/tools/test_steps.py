"""Calls to tool servers as the steps of runs."""

import asyncio
import contextvars
import json
import sys
from typing import Annotated

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import Elicit, Resolve
from mcp.types import ElicitResult
from pydantic import BaseModel

from asgi_recorder import Recorder, RecorderMiddleware, annotated, playback
from tests.runs.support import handling, only_run, run, runs
from tests.support import asgi
from tests.support.parts import ROOT
from tests.support.servers import eventually, serve
from tests.support.tools import HEADERS, PATH, agent, call, connected, tool_app, tool_server

TEA, COFFEE = ("shop__get_price", {"item": "tea"}), ("shop__get_price", {"item": "coffee"})
REFUND, OWN = ("shop__refund", {"order": 7}), ("think", {})


def tools_of(whole):
    return sorted((step for step in whole["steps"] if step["kind"] == "tool"), key=lambda step: step["key"])


async def test_in_a_script_with_no_run_id_each_takes_the_place_of_the_inferred_step(llm, shop, on_each_store):
    app = on_each_store(prices={"*": {"input": 1000, "output": 0}})
    with on_each_store.recorders[0].capture() as records:
        async with connected(shop) as client:
            await agent(llm, client, TEA, COFFEE, REFUND, OWN)
    whole, by_id = await only_run(app), {one.id: one for one in records}
    first, last = (step["id"] for step in whole["steps"] if step["kind"] == "model")
    steps = tools_of(whole)
    assert [(step["name"], step["failed"], step.get("result")) for step in steps] == [
        ("get_price", False, "tea costs 3 in shop"),
        ("get_price", False, "coffee costs 6 in shop"),
        ("refund", True, "Error executing tool refund: order 7 is unknown"),
        ("think", True, None),
    ]
    assert {(step["called_by"], step["result_in"], step["conversation"]) for step in steps} == {(first, last, first)}
    for step, (_, arguments) in zip(steps, (TEA, COFFEE, REFUND), strict=False):
        record = by_id[step["id"]]
        assert (step["started_at"], step["duration_ms"]) == (record.started_at, record.duration_ms)
        assert (json.loads(step["arguments"]), record.called_by) == (arguments, first)
        assert (await run(app, record.id))["id"] == first
    wanted = {"count": 5, "models": ["m"], "tool_errors": 2, "errors": 0, "unpriced": 0, "cost": 0.2, "partial": False}
    assert {key: whole[key] for key in wanted} == wanted and whole["state"] == "completed"
    (conversation,) = (await asgi.get(app, "/conversations")).json()
    assert (conversation["count"], conversation["models"]) == (2, ["m"])
    assert [one["id"] for one in await runs(app, "api=mcp&state=failed")] == [first]


@pytest.mark.parametrize("failure", ["{}", "It did not work out."])
@pytest.mark.parametrize("record_bodies", [True, False])
async def test_a_failure_counts_once_however_the_agent_words_it(llm, shop, protocol, failure, record_bodies):
    async def work(request):
        async with connected(shop, protocol) as client:
            await agent(llm, client, REFUND, failure=failure)

    recorder, app = asgi.recorded(handling(work), record_bodies=record_bodies)
    with recorder.capture():
        await asgi.call(app, "POST", "/ask")
    whole = await only_run(app)
    (step,), (request,) = tools_of(whole), whole["requests"]
    assert (whole["tool_errors"], whole["id"], whole["partial"]) == (1, request["id"], False)
    assert (step["name"], step["failed"], step["called_by"]) == ("refund", True, whole["steps"][0]["id"])
    assert whole["time"]["tool_ms"] == pytest.approx(step["duration_ms"], abs=0.01)


async def test_agents_that_ask_the_same_together_have_one_each(llm, shop):
    recorder, app = asgi.recorded()
    with recorder.capture():
        async with connected(shop) as client:
            await asyncio.gather(*(agent(llm, client, TEA, TEA) for _ in range(3)))
    found = [tools_of(await run(app, one["id"])) for one in await runs(app)]
    assert [["id" in step for step in steps] for steps in found] == [[True, True]] * 3


async def test_it_joins_the_run_that_only_the_model_calls_name(llm, shop):
    def redact(record):
        record.request = record.request.replace("tea", "***")
        return record

    recorder, app = asgi.recorded(redact=redact)
    with recorder.capture():
        async with connected(shop) as client:
            await agent(llm, client, TEA, extra_headers={"x-litellm-session-id": "s1"})
    whole = await only_run(app)
    assert (whole["id"], whole["count"], whole["partial"], len(whole["steps"])) == ("s1", 3, False, 3)


async def test_one_tenant_is_never_tied_to_another(llm, shop):
    with Recorder().capture() as records:
        with annotated(tenant="a"):
            await llm.chat.completions.create(model="m", messages=[{"role": "user", "content": json.dumps([TEA])}])
        async with connected(shop) as client:
            for tenant in "ba":
                with annotated(tenant=tenant):
                    await client.call_tool("get_price", TEA[1])
    assert [one.called_by for one in records] == [None, None, records[0].id]


@pytest.mark.parametrize("has_context", [True, False])
async def test_a_session_that_many_requests_share(llm, shop, has_context):
    class Detached:
        async def call_tool(self, *asked):
            return await asyncio.create_task(client.call_tool(*asked), context=contextvars.Context())

    async def work(request):
        await agent(llm, client if has_context else Detached(), ("shop__get_price", dict(request.query_params)))

    recorder, app = asgi.recorded(handling(work))
    with recorder.capture():
        async with connected(shop, "2025") as client:
            await asyncio.gather(*(asgi.call(app, "POST", f"/ask?item={item}") for item in "abc"))
    found = [await run(app, one["id"]) for one in await runs(app)]
    assert [(one["count"], one["partial"]) for one in found] == [(3, False)] * 3
    assert all(f'"item": "{tools_of(one)[0]["result"][0]}"' in one["title"] for one in found)


async def test_one_that_no_model_asked_for_is_a_step_too(shop):
    recorder, app = asgi.recorded()
    with recorder.capture(), annotated(run_id="job"):
        async with connected(shop) as client:
            await client.read_resource("shop://hours/monday")
    whole = await only_run(app)
    assert [(step["name"], step["result"], step["called_by"]) for step in whole["steps"]] == [
        ("shop://hours/monday", "9 to 5", None)
    ]
    assert (whole["models"], whole["title"]) == ([], "shop://hours/monday")
    for format in ("markdown", "html", "jsonl", "har", "playback"):
        assert b"9 to 5" in (await asgi.get(app, f"/export?run=job&format={format}")).body


async def test_a_service_that_calls_its_own_server_counts_it_once(llm):
    recorder, app = asgi.recorded(tool_app())
    with serve(app) as url, recorder.capture():
        async with connected(url + PATH, http=httpx2.AsyncClient(headers={"x-litellm-session-id": "s1"})) as client:
            await agent(llm, client, REFUND, extra_headers={"x-litellm-session-id": "s1"})
    assert [one.tokens for one in await recorder.records(api="mcp")] == [None, None]
    whole = await only_run(app)
    assert (len(tools_of(whole)), whole["tool_errors"]) == (1, 1)


async def test_a_server_in_another_process_is_tied_by_the_run_id(llm, tmp_path):
    session, place = {"x-litellm-session-id": "s1"}, {"database": tmp_path / "records.db"}
    (recorder, app), other = asgi.recorded(exclude=PATH, **place), Recorder(**place)
    with serve(RecorderMiddleware(tool_app(), recorder=other)) as url, recorder.capture():
        async with connected(url + PATH, http=httpx2.AsyncClient(headers=session)) as client:
            await agent(llm, client, TEA, REFUND, extra_headers=session)
    whole = await only_run(app)
    assert [(step["name"], step["called_by"]) for step in tools_of(whole)] == [
        (name, whole["steps"][0]["id"]) for name in ("get_price", "refund")
    ]
    assert whole["tool_errors"] == 1


async def test_one_in_flight_is_a_step_already(llm):
    (recorder, app), server, go_on = asgi.recorded(), tool_server(), []

    @server.tool()
    async def wait() -> str:
        return await eventually(lambda: "".join(go_on))

    async def running():
        return [step for one in await runs(app) for step in tools_of(await run(app, one["id"]))]

    with serve(tool_app(server)) as url, recorder.capture():
        async with connected(url + PATH) as client:
            task = asyncio.create_task(agent(llm, client, ("shop__wait", {})))
            (step,) = await eventually(running)
            go_on.append("done")
            await task
    assert (step["name"], step["state"], step["key"]) == ("wait", "in_flight", f"{step['called_by']}/0")


async def test_a_tool_that_asks_its_user_is_a_step_for_each_round_and_is_played(llm, protocol, tmp_path):
    class Consent(BaseModel):
        is_given: bool

    async def question():
        return Elicit("Are you sure?", Consent)

    async def agree(context, params):
        return ElicitResult(action="accept", content={"is_given": True})

    async def work():
        async with connected(url + PATH, protocol, elicitation_callback=agree) as client:
            return await agent(llm, client, ("shop__close", {}))

    (recorder, app), server = asgi.recorded(), tool_server()

    @server.tool()
    async def close(consent: Annotated[Consent, Resolve(question)]) -> str:
        return f"closed: {consent.is_given}"

    with serve(tool_app(server)) as url, recorder.playback(tmp_path / "calls.json", "record"):
        assert await work() == "closed: True"
    first, *rounds, last = (await only_run(app))["steps"]
    assert {step["called_by"] for step in rounds} == {first["id"]}
    assert [step["result_in"] for step in rounds] == [None] * (protocol == "2026") + [last["id"]]
    with playback(tmp_path / "calls.json"):
        assert await work() == "closed: True"


async def test_sampling_keeps_it_with_its_conversation(llm, shop):
    recorder, app = asgi.recorded(sample_rate=0.5)
    with recorder.capture():
        async with connected(shop) as client:
            for number in range(12):
                await agent(llm, client, ("shop__get_price", {"item": str(number)}))
    counts = [one["count"] for one in await runs(app)]
    assert set(counts) == {3} and len(counts) == len(await recorder.records(api="mcp")) < 12


async def test_a_marked_request_that_is_no_call_is_still_the_cause_of_its_model_calls(llm):
    async def work(request):
        await request.body()
        await llm.chat.completions.create(model="m", messages=[{"role": "user", "content": "[]"}])

    recorder, app = asgi.recorded(handling(work))
    with recorder.capture():
        await asgi.call(app, "POST", "/ask", b'{"text": "hi"}', HEADERS)
        await asgi.call(app, "POST", "/ask", json.dumps(call("ask")).encode(), HEADERS)
    found = [(await run(app, one["id"]))["requests"] for one in await runs(app)]
    assert [(one["status_code"], one["is_exchange"]) for (one,) in found] == [(200, False), (200, True)]


async def test_tools_over_stdio_have_no_records_and_are_steps(llm):
    recorder, app = asgi.recorded()
    server = StdioServerParameters(command=sys.executable, args=["-m", "tests.support.tools"], cwd=ROOT)
    with recorder.capture() as records:
        async with Client(server) as client:
            await agent(llm, client, TEA, REFUND)
    assert [one.api for one in records] == ["chat", "chat"]
    steps = tools_of(await only_run(app))
    assert [(step["name"], step["failed"], "id" in step) for step in steps] == [
        ("shop__get_price", False, False),
        ("shop__refund", True, False),
    ]


async def test_with_the_agents_sdk(llm, shop):
    import agents
    from agents.mcp import MCPServerStreamableHttp

    recorder, app = asgi.recorded()
    question = json.dumps([("get_price", {"item": "tea"}), ("get_price", {"item": "coffee"}), ("refund", {"order": 7})])
    with recorder.capture():
        async with MCPServerStreamableHttp({"url": shop}) as server:
            helper = agents.Agent("shop", model=agents.OpenAIChatCompletionsModel("m", llm), mcp_servers=[server])
            await agents.Runner.run(helper, question, run_config=agents.RunConfig(tracing_disabled=True))
    whole = await only_run(app)
    assert [(step["result"][:14], step["failed"]) for step in tools_of(whole)] == [
        ("tea costs 3 in", False),
        ("coffee costs 6", False),
        ("Error executin", True),
    ]
    assert whole["tool_errors"] == (await asgi.get(app, "/conversations")).json()[0]["tool_errors"] == 1
