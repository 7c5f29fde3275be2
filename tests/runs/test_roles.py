"""What each call of a run is shown as, and which tools ran between them. `tests/run/test_agents.py` has real agents."""

import asyncio
import json
import secrets

import httpx2
import pytest
from starlette.responses import Response

from asgi_recorder.transport import AsyncRecordingTransport
from tests.runs.support import handling, run
from tests.support.asgi import CHAT, call, listed, recorded

TASK = "List the files that the build reads"
SUMMARY = "The user asked why the build fails, and the first two commands showed a rule that is missing."
SUBAGENT = {"x-claude-code-request-class": "subagent"}
TOOLS = [{"type": "function", "function": {"name": "shell"}}]


def user(text):
    return {"role": "user", "content": text}


def result(reply, text="done"):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}


class Agent:
    """It sends chats in one run, and chooses the replies. Through a `gateway` or to `itself`, each has two records."""

    def __init__(self, way="direct", **options):
        self.may_reply, self._reply = asyncio.Event(), None
        self.may_reply.set()
        recorder, self.app = recorded(handling(self._forward if way == "gateway" else self._serve), **options)
        self._transport = AsyncRecordingTransport(recorder, httpx2.MockTransport(self._upstream))
        self._caller = httpx2.ASGITransport(self.app)
        if way == "itself":
            self._caller = AsyncRecordingTransport(recorder, self._caller)

    async def _serve(self, request):
        await request.body()
        await self.may_reply.wait()
        return self._reply

    def _upstream(self, request):
        headers = {"content-type": "application/json"}
        return httpx2.Response(self._reply.status_code, stream=httpx2.ByteStream(self._reply.body), headers=headers)

    async def _forward(self, request):
        async with httpx2.AsyncClient(transport=self._transport) as client:
            await client.post(f"http://provider.test{CHAT}", content=await request.body())
        return self._reply

    async def send(self, *messages, says="", calls=None, status=200, headers=None, model="m", tools=TOOLS):
        reply = {"role": "assistant", "content": says or f"Answer {secrets.token_hex(30)}"}
        if calls:
            function = {"name": "shell", "arguments": json.dumps({"text": calls})}
            reply["tool_calls"] = [{"id": f"call_{secrets.token_hex(12)}1", "type": "function", "function": function}]
        whole = {"id": secrets.token_hex(9), "choices": [{"message": reply}], "usage": {"prompt_tokens": 9}}
        self._reply = Response(
            json.dumps(whole if status == 200 else {"error": "no"}), status, None, "application/json"
        )
        body = json.dumps({"model": model, "messages": messages, "tools": tools}).encode()
        await asyncio.sleep(0.002)  # so that steps begin in a known order
        async with httpx2.AsyncClient(transport=self._caller, headers={"helicone-session-id": "one"}) as client:
            await client.post(f"http://localhost{CHAT}", content=body, headers=headers)
        return reply

    async def steps(self):
        return (await run(self.app, "one"))["steps"]

    async def outline(self):
        """A word for each step, indented by its depth. A failed one ends with `!`."""
        steps = await self.steps()
        return [" " * step["depth"] + step.get("role", "tool") + "!" * step["failed"] for step in steps]


async def test_sub_agents_nest_under_the_tools_that_started_them():
    agent, inner_task = Agent(), "Read the last log of the build"
    await agent.send(user("Write a title"), tools=[])
    first = await agent.send(user("Fix it"), calls=TASK)
    inner = await agent.send(user(TASK), calls=inner_task)
    await agent.send(user(inner_task), tools=[])
    await agent.send(user(TASK), inner, result(inner))
    await agent.send(user("Fix it"), first, result(first), model="larger")
    assert await agent.outline() == ["side", "main", "tool", " subagent", " tool", "  subagent", " subagent", "main"]
    steps = await agent.steps()
    assert [step["parent"] for step in steps[3:7]] == [steps[at]["key"] for at in (2, 2, 4, 2)]
    assert [step.get("previous_model") for step in steps] == [None] * 7 + ["m"]


async def test_a_later_question_that_only_mentions_an_argument_is_no_sub_agent():
    agent = Agent()
    first = await agent.send(user("Fix it"), calls="src/main.py")
    await agent.send(user("Fix it"), first, result(first))
    await agent.send(user("Now something else: who was it that last changed src/main.py, and why?"))
    assert await agent.outline() == ["main", "tool", "main", "main"]


async def test_a_sub_agent_that_inherits_the_history_leaves_the_main_line_and_its_tool_as_they_were():
    agent = Agent()
    first = await agent.send(user("Fix it"), calls=TASK)
    inherited = user("Fix it"), first, result(first, "Started"), user(f"You are a fork. Do only this, and stop: {TASK}")
    await agent.send(*inherited, status=429, headers=SUBAGENT)
    inner = await agent.send(*inherited, calls="ls", headers=SUBAGENT)
    await agent.send(*inherited, inner, result(inner), headers=SUBAGENT)
    await agent.send(user("Fix it"), first, result(first, "Error: it found nothing"))
    assert await agent.outline() == ["main", "tool!", " subagent!", " subagent", " tool", " subagent", "main"]
    steps = await agent.steps()
    assert steps[1]["result_in"] == steps[-1]["id"]


@pytest.mark.parametrize("record_bodies", [True, False])
async def test_what_an_agent_says_of_its_call_is_kept_as_one_of_three_words(record_bodies):
    agent = Agent(record_bodies=record_bodies)
    for stated in ("main", "auxiliary", "compaction", "subagent", "my secret"):
        await agent.send(user(f"Question {len(stated)}"), headers={"x-claude-code-request-class": stated})
    await agent.send(user("Last"), headers={"x-opencode-parent-session-id": "my secret"})
    records = await listed(agent.app)
    assert [record.get("purpose") for record in records] == [None, "side", "compaction", "subagent", None, "subagent"]
    assert "my secret" not in json.dumps(records)
    assert await agent.outline() == ["main", "side", "compaction", "subagent", "main", "subagent"]


async def test_gemini_clis_compaction_is_known_by_its_last_words():
    asks = "First, reason in your scratchpad. Then, generate the updated <state_snapshot>."
    _, app = recorded()
    for texts in ([asks], [asks, "Go on"], []):
        body = json.dumps({"contents": [{"role": "user", "parts": [{"text": text}]} for text in texts]})
        await call(app, target="/v1beta/models/m:generateContent", body=body.encode())
    assert [record.get("purpose") for record in await listed(app)] == ["compaction", None, None]


@pytest.mark.parametrize(
    ("after", "role"),
    [
        ([user(f"So far: {SUMMARY}")], "compaction"),
        ([user("What did we do?"), {"role": "assistant", "content": SUMMARY}, user("Go on")], "compaction"),
        ([user("Something new")], "side"),
    ],
)
async def test_a_summary_is_a_compaction_once_it_takes_the_place_of_the_history(after, role):
    agent, history = Agent(), [user("Fix it")]
    for _ in range(3):
        history.append(reply := await agent.send(*history, calls="ls"))
        history.append(result(reply))
    await agent.send(user("Summarize this: the user said to fix it"), says=SUMMARY, tools=[])
    await agent.send(*after)
    assert (await agent.outline())[-3:] == ["main", role, "main"]


async def test_a_compaction_is_known_after_the_tools_have_changed():
    agent, history = Agent(), [user("Fix it")]
    more = [*TOOLS, {"type": "function", "function": {"name": "edit"}}]
    for tools in (TOOLS, more, more):
        history += [reply := await agent.send(*history, calls="ls", tools=tools), result(reply)]
    await agent.send(user("Summarize this: the user said to fix it"), says=SUMMARY, tools=[])
    await agent.send(user(f"So far: {SUMMARY}"), tools=more)
    assert (await agent.outline())[-2:] == ["compaction", "main"]


async def test_a_tool_ends_at_the_first_try_and_is_one_step_however_often_its_result_is_sent():
    agent = Agent()
    first = await agent.send(user("Fix it"), calls="ls")
    history = user("Fix it"), first, result(first, "Error: no such folder")
    await agent.send(*history, status=429)
    await agent.send(*history)
    await agent.send(*history, user("And a branch"))
    assert await agent.outline() == ["main", "tool!", "main!", "main", "main"]
    _, tool, refused, again, _ = await agent.steps()
    assert (tool["result_in"], again["retry_of"]) == (refused["id"], refused["id"])
    assert tool["started_at"] + tool["duration_ms"] / 1000 == pytest.approx(refused["started_at"], abs=1e-5)


async def test_a_result_under_an_id_of_the_clients_own_ends_the_tool():
    agent = Agent()
    first = await agent.send(user("Fix it"), calls="ls")
    first["tool_calls"][0]["id"] = "1"
    await agent.send(user("Fix it"), first, result(first))
    assert await agent.outline() == ["main", "tool", "main"]


@pytest.mark.parametrize("is_subagent", [True, False])
async def test_a_call_in_flight_has_its_role_and_the_tool_before_it(is_subagent):
    agent = Agent()
    first = await agent.send(user("Fix it"), calls=TASK)
    agent.may_reply.clear()
    sent = asyncio.create_task(agent.send(*[user(TASK)] if is_subagent else [user("Fix it"), first, result(first)]))
    while len(steps := await agent.steps()) == 1:
        await asyncio.sleep(0.005)
    outline = await agent.outline()
    agent.may_reply.set()
    await sent
    assert (outline, steps[-1]["state"]) == (["main", "tool", " subagent" if is_subagent else "main"], "in_flight")


@pytest.mark.parametrize("way", ["gateway", "itself"])
async def test_a_call_that_is_recorded_twice_is_one_step_and_so_is_its_tool(way):
    agent, history = Agent(way), [user("Fix it")]
    for text in ("Error: no such folder", "done"):
        history.append(reply := await agent.send(*history, calls=TASK if text == "done" else "ls"))
        history.append(result(reply, text))
    await agent.send(user(TASK))
    refused = ["main!"] if way == "gateway" else []  # a call to itself is known by its reply's id
    if refused:
        await agent.send(*history, status=429)
    await agent.send(*history)
    assert await agent.outline() == ["main", "tool!", "main", "tool", " subagent", *refused, "main"]
    whole = await run(agent.app, "one")
    assert all(step["duration_ms"] > 0 for step in whole["steps"] if step["kind"] == "tool")
    assert (whole["state"], whole["tool_errors"]) == ("completed", 1)
