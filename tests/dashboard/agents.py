"""Handlers that call a model as an agent does, through a real client. Each request tells the model what to reply."""

import asyncio
import contextlib
import json
import uuid
from dataclasses import dataclass, field

import httpx2
from starlette.responses import JSONResponse

from asgi_recorder import RecorderMiddleware, annotate
from tests.support.asgi import call, read_request
from tests.support.runs import MESSAGES
from tests.support.servers import serve

LARGE, SMALL = "claude-sonnet-4-5", "claude-haiku-4-5"
TRIP = "Plan three days in Porto for two people in May, under 900 euros."
HOTELS = "Find a quiet hotel near the river in Porto for three nights in May."
TRAINS = "Find the cheapest trains from Lisbon to Porto and back in May."
SUMMARY = "The user wants three days in Porto in May. Hotel Ribeira is booked, and the trains cost 62 euros."
COMPACT = "Your task is to create a detailed summary of the conversation so far."


async def provider(scope, receive, send):
    await read_request(receive)
    script = json.loads(dict(scope["headers"])[b"x-script"])
    await asyncio.sleep(script["seconds"])
    await JSONResponse(script["reply"], script["status"])(scope, receive, send)


def tool(name, **input):
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": name, "input": input}


def result(called, content, is_error=False):
    return {"type": "tool_result", "tool_use_id": called["id"], "content": content, "is_error": is_error}


@dataclass
class Agent:
    client: httpx2.AsyncClient
    system: str = "You are a travel agent."
    model: str = LARGE
    tools: tuple = ("delegate", "book_hotel", "search")
    history: list = field(default_factory=list)

    async def say(self, asked, *answer, status=200, seconds=0):
        """Sends `asked` after the history, which grows only if the call succeeds."""
        messages = [*self.history, {"role": "user", "content": asked}]
        tools = [{"name": name, "input_schema": {"type": "object"}} for name in self.tools]
        request = {"model": self.model, "system": self.system, "tools": tools, "messages": messages, "max_tokens": 999}
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in answer]
        usage = {"input_tokens": 2 * len(json.dumps(request)), "output_tokens": len(json.dumps(content))}
        reply = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model}
        reply |= {"content": content, "usage": usage}
        reply["stop_reason"] = "tool_use" if any(part["type"] == "tool_use" for part in content) else "end_turn"
        if status >= 400:
            reply = {"type": "error", "error": {"type": "rate_limit_error", "message": answer[0]}}
        else:
            self.history = [*messages, {"role": "assistant", "content": content}]
        script = json.dumps({"status": status, "reply": reply, "seconds": seconds})
        await self.client.post(MESSAGES, json=request, headers={"x-script": script})


@contextlib.asynccontextmanager
async def model_client(recorder):
    with serve(provider, lifespan="off") as url, recorder.capture():
        async with httpx2.AsyncClient(base_url=url) as client:
            yield client


async def handle(recorder, work, path="/ask", headers=None):
    """One inbound request, which awaits `work()`. An exception is the server's 500."""

    async def app(scope, receive, send):
        await work()
        await JSONResponse("done")(scope, receive, send)

    with contextlib.suppress(RuntimeError):
        await call(RecorderMiddleware(app, recorder=recorder), target=path, body=b"{}", headers=headers)


async def plan_trip(client, beat=0.005):
    """A retry, a side call, two sub-agents at once, a failed tool, a compaction, a change of model, and a crash."""
    annotate(tenant="acme", user="u-42")
    main, hotels, trains = Agent(client), tool("delegate", prompt=HOTELS), tool("delegate", prompt=TRAINS)

    async def research(prompt, finding, beats):
        helper, search = Agent(client, "You look things up.", SMALL, ("search",)), tool("search", query=prompt[7:40])
        await helper.say(prompt, search, seconds=3 * beat)
        await asyncio.sleep(beats * beat)
        await helper.say([result(search, "3 pages found")], finding, seconds=4 * beat)
        return finding

    await main.say(TRIP, "Too many requests", status=429, seconds=beat)
    await asyncio.sleep(3 * beat)
    await main.say(TRIP, "I will look for a hotel and for trains.", hotels, trains, seconds=7 * beat)
    found = await asyncio.gather(
        research(HOTELS, "Hotel Ribeira has a quiet room for 120 euros a night.", 5),
        research(TRAINS, "The morning trains cost 62 euros there and back.", 2),
    )
    first, second = (tool("book_hotel", hotel="Ribeira", nights=3) for _ in range(2))
    await main.say([result(hotels, found[0]), result(trains, found[1])], first, seconds=5 * beat)
    await asyncio.sleep(8 * beat)
    main.model = "claude-opus-4-5"
    await main.say([result(first, "The booking service timed out.", True)], "Once more.", second, seconds=6 * beat)
    await asyncio.sleep(2 * beat)
    await main.say([result(second, "Booked: R-1042")], "Hotel Ribeira is booked.", seconds=4 * beat)
    await main.say(COMPACT, SUMMARY, seconds=4 * beat)
    main.history = []
    await main.say(f"This continues an earlier conversation. {SUMMARY}", "Here is your plan.", seconds=5 * beat)
    await Agent(client, "Write a title.", SMALL, ()).say("Three days in Porto", "Porto in May", seconds=2 * beat)
    await asyncio.sleep(3 * beat)
    raise RuntimeError("The itinerary could not be saved")
