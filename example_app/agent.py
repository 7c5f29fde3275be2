"""A route that starts an agent's run against the engine, and sends the browser to watch it.

The requests, the replies and the prompt cache are real. The demo model is too small to plan, so it is told when to
call a tool and when to answer. The model chooses the tool, and writes the arguments and the text. The tools' results
are made up, and one call is made to fail.
"""

import asyncio
import contextlib
import json
import time
from typing import Any

import httpx2
from starlette.routing import Route

from asgi_recorder import Recorder
from example_app.calling import watch_route

Json = dict[str, Any]

# The clock is a mistake that real agents make: once it has moved on, nothing after it is in the cache.
SYSTEM = "The time is {clock}. You are a travel assistant. Use the tools, then answer in one short sentence."
CITY = {"city": {"enum": ["Porto", "Faro", "Lisbon"]}}
SCHEMA = {"type": "object", "properties": CITY, "required": ["city"], "additionalProperties": False}
TOOLS = [
    {"name": "get_weather", "description": "Tomorrow's weather in a city.", "input_schema": SCHEMA},
    {"name": "find_train", "description": "The first train to a city.", "input_schema": SCHEMA},
    {"name": "book_hotel", "description": "Books one night in a city.", "input_schema": SCHEMA},
]
RESULTS = {
    "get_weather": "Tomorrow it will be sunny in {city}, and 21 degrees.",
    "find_train": "The first train to {city} leaves at 07:39.",
    "book_hotel": "A room is booked at the Station Hotel in {city}, for 84 euros.",
}
FAILURE = "{name} timed out after 5 seconds. Call {name} again."
QUESTIONS = ["Get the weather in Porto.", "Book a hotel in Porto.", "Find a train to Porto."]
PAUSE_SECONDS = 0.5
"""Between turns, so that there is time to watch."""


def agent_route(recorder: Recorder) -> Route:
    return watch_route("/agent", recorder, run_agent)


async def run_agent(url: httpx2.URL, correlation_id: str) -> None:
    """It stops at the first error, which the dashboard then shows."""
    headers = {"X-Correlation-ID": correlation_id}
    async with httpx2.AsyncClient(base_url=url, headers=headers, timeout=300, trust_env=False) as client:
        with contextlib.suppress(httpx2.HTTPError):
            model = (await client.get("/v1/models")).json()["data"][0]["id"]
            await plan_trip(client, model)


async def plan_trip(client: httpx2.AsyncClient, model: str) -> None:
    """tests/example/test_played.py runs this from a recording, with no model."""
    messages: list[Json] = []
    for number, question in enumerate(QUESTIONS, 1):
        # The last question gets a new time, so that the run has a miss to set against its hits.
        if number in (1, len(QUESTIONS)):
            system = SYSTEM.format(clock=time.strftime("%H:%M:%S"))
        request = {"model": model, "system": system, "tools": TOOLS, "messages": messages}
        messages.append({"role": "user", "content": question})
        for fails in [True, False] if number == 2 else [False]:
            call = await _take_turn(client, request, {"type": "any", "disable_parallel_tool_use": True})
            text = (FAILURE if fails else RESULTS[call["name"]]).format(name=call["name"], **call["input"])
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": text, "is_error": fails}
            messages.append({"role": "user", "content": [result]})
        await _take_turn(client, request, {"type": "none"})


async def _take_turn(client: httpx2.AsyncClient, request: Json, tool_choice: Json) -> Json:
    """Streams one reply of the Messages API, adds it to the request's messages, and returns its last block."""
    blocks: list[Json] = []
    pieces = ""
    settings = {"tool_choice": tool_choice, "max_tokens": 80, "temperature": 0, "stream": True}
    async with client.sse("/v1/messages", method="POST", json=request | settings) as events:
        async for sent in events:
            event = json.loads(sent.data)
            if event["type"] == "error":
                raise httpx2.HTTPError(sent.data)
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                pieces += "".join(event["delta"].get(key, "") for key in ("text", "thinking", "partial_json"))
            elif event["type"] == "content_block_stop":
                kind = blocks[-1]["type"]
                blocks[-1] |= {"input": json.loads(pieces)} if kind == "tool_use" else {kind: pieces}
                pieces = ""
    request["messages"].append({"role": "assistant", "content": blocks})
    await asyncio.sleep(PAUSE_SECONDS)
    return blocks[-1]
