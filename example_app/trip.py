"""A request that fans out, retries and fails, for the dashboard to show as one run.

The calls, the SDK's retry and the exception are real. The demo model is too small to plan, so it is told which tool to
call. The tools' results are made up.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx2
import openai
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from asgi_recorder import Recorder, annotate, annotated
from example_app import provider
from example_app.calling import own_url, recorded_client, watch_route

Json = dict[str, Any]

LABELS = ("tenant", "feature")
PLANNER = "You are a travel planner. Use the tools, then answer in one short sentence."
GUIDE = "You are a city guide. Answer in one short sentence."
WISH = "Plan a weekend in Porto."
SIDE_CALLS = {
    "title": "Write a title of three words for a weekend in Porto.",
    "packing": "Name one thing to pack for rain. Answer in one short sentence.",
}
QUESTION = "What should a visitor to Porto in Portugal see first?"
TIMEOUT_SECONDS = 1


def _tool(name: str, description: str, argument: str, value: str) -> Json:
    schema = {"type": "object", "properties": {argument: {"enum": [value]}}, "required": [argument]}
    function = {"name": name, "description": description, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("find_train", "The first train to a city.", "city", "Porto"),
    _tool("ask_guide", "Asks another agent, which knows the city.", "question", QUESTION),
]


class BookingError(Exception):
    pass


@dataclass
class Model:
    client: openai.AsyncOpenAI
    name: str

    async def create(self, messages: list[Json], **more: Any) -> Any:
        settings: Json = {"model": self.name, "messages": messages, "max_tokens": 48, "temperature": 0}
        return await self.client.chat.completions.create(**settings | more)

    async def ask(self, feature: str, *messages: Json) -> str:
        with annotated(feature=feature):
            return str((await self.create(list(messages))).choices[0].message.content)


def trip_routes(recorder: Recorder) -> list[Route]:
    shared = recorded_client(recorder)

    async def plan(request: Request) -> Response:
        annotate(tenant=request.headers.get("x-tenant", "nobody"))
        passed_on = {"X-Correlation-ID": quote(request.headers.get("x-request-id", ""))}
        client = shared.with_options(base_url=own_url(request).join(f"{provider.PATH}/v1"), default_headers=passed_on)
        return StreamingResponse(_write_plan(client), media_type="text/plain")

    return [Route("/trip", plan, methods=["POST"]), watch_route("/trip", recorder, _ask_for_a_plan)]


async def _ask_for_a_plan(url: httpx2.URL, request_id: str) -> None:
    """As the service's own user would. The reply breaks off."""
    async with httpx2.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
        with contextlib.suppress(httpx2.HTTPError):
            await client.post("/trip", headers={"X-Request-ID": request_id, "X-Tenant": "acme"})


async def _write_plan(client: openai.AsyncOpenAI) -> AsyncIterator[str]:
    model = Model(client, (await client.models.list()).data[0].id)
    async with asyncio.TaskGroup() as tasks:
        research = tasks.create_task(_research(model))
        sides = [tasks.create_task(model.ask(feature, _said(text))) for feature, text in SIDE_CALLS.items()]
    for side in sides:
        yield f"{side.result()}\n\n"
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    with annotated(feature="plan"):
        stream = await model.create(research.result(), tools=TOOLS, tool_choice="none", **streamed)
    async for chunk in stream:
        yield "".join(choice.delta.content or "" for choice in chunk.choices)
    yield "\n\nBooking a room...\n"
    await asyncio.sleep(TIMEOUT_SECONDS)
    raise BookingError("The hotel did not answer. The example fails here on purpose.")


async def _research(model: Model) -> list[Json]:
    """The planner's history, once it has called each tool, and its last question."""
    messages = [_said(PLANNER, "system"), _said(WISH)]
    with annotated(feature="plan"):
        for turn, name in enumerate(tool["function"]["name"] for tool in TOOLS):
            choice = {"type": "function", "function": {"name": name}}
            headers = None if turn else provider.REFUSE_ONCE
            reply = await model.create(messages, tools=TOOLS, tool_choice=choice, max_tokens=200, extra_headers=headers)
            call = reply.choices[0].message.tool_calls[0]
            result = await _run_tool(model, name, json.loads(call.function.arguments))
            messages.append({"role": "assistant", "tool_calls": [call.to_dict()]})
            messages.append(_said(result, "tool") | {"tool_call_id": call.id})
    return [*messages, _said("Thank you. What is the city of Porto famous for?")]


async def _run_tool(model: Model, name: str, arguments: Json) -> str:
    if name == "ask_guide":
        return await model.ask("guide", _said(GUIDE, "system"), _said(arguments["question"]))
    await asyncio.sleep(TIMEOUT_SECONDS)
    return "Error: the timetable did not answer in time."


def _said(text: str, role: str = "user") -> Json:
    return {"role": role, "content": text}
