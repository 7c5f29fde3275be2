"""A service whose one handler plays a script of model calls, against a server that gives the script's replies."""

import asyncio
import json
from typing import NamedTuple

import httpx2

from asgi_recorder import annotate
from tests.support.asgi import CHAT, call, read_request, recorded
from tests.support.scripted import scripted_server, whole

PRICES = {
    "large": {"input": 3, "output": 15},
    "small": {"input": 1, "output": 2},
    "embedder": {"input": 1, "output": 0},
}
SUMMARY = "So far: the ferry leaves at nine, and the hotel could not be booked, since its file is missing."


class Call(NamedTuple):
    request: dict
    reply: dict
    status: int = 200
    path: str = CHAT


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def tool(name, description):
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": {"type": "object"}},
    }


def tool_call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat(messages, answer, model="large", **more):
    usage = {"prompt_tokens": 100 * len(messages), "completion_tokens": 20}
    reply = {"object": "chat.completion", "choices": [{"message": answer, "finish_reason": "stop"}], "usage": usage}
    return Call({"model": model, "messages": messages, **more}, reply)


def agent(text="Plan a trip to Tromsø", name="read_file"):
    """An embedding, a side call, a retry, a sub-agent, a failed tool, a change of setup and model, and a compaction."""
    rules, other_rules = said("system", "You plan journeys."), said("system", "Be terse: money is short.")
    tools = [tool("delegate", "Starts a helper."), tool(name, "Reads from the disk.")]
    other_tools = [tools[0], tool(name, "Reads from the network.")]
    task = "Look up the timetable of the coastal ferry"
    calls = [tool_call("call_1", "delegate", prompt=task), tool_call("call_2", name, path="hotel.txt")]
    history = [said("user", text), said("assistant", None, tool_calls=calls)]
    history += [said("tool", "It sails at 09:00", tool_call_id="call_1")]
    history += [said("tool", "Error: no such file", tool_call_id="call_2")]
    history += [said("assistant", "Take the boat, and find a bed there."), said("user", "Summarize our talk.")]
    first = chat([rules, history[0]], history[1], tools=tools)
    vectors = {"object": "list", "data": [{"embedding": [0.123456, 0.5], "index": 0}], "usage": {"prompt_tokens": 4}}
    return [
        Call({"model": "embedder", "input": "arctic harbours"}, vectors, path="/v1/embeddings"),
        chat([said("user", "Give this chat a title")], said("assistant", "Northern holiday"), "small"),
        Call(first.request, {"error": {"message": "Slow down, please"}}, 429),
        first,
        chat([rules, said("user", task)], said("assistant", "Nine in the morning"), tools=tools),
        chat([other_rules, *history[:4]], history[4], "small", tools=other_tools),
        chat([other_rules, *history], said("assistant", SUMMARY), "small", tools=other_tools),
        chat([rules, said("user", SUMMARY)], said("assistant", "Bon voyage"), "small", tools=tools),
    ]


def loop(name="read_file", times=4):
    """An agent that reads the same missing file again and again."""
    history, script = [said("user", "Book the hotel")], []
    for number in range(times + 1):
        calls = [tool_call(f"call_{number}", name, path="hotel.txt")]
        answer = said("assistant", None, tool_calls=calls) if number < times else said("assistant", "I give up")
        script.append(chat(history, answer, tools=[tool(name, "Reads from the disk.")]))
        history = [*history, answer, said("tool", "Error: no such file", tool_call_id=f"call_{number}")]
    return script


async def handler(scope, receive, send):
    if scope["type"] != "http":
        return
    await read_request(receive)
    annotate(**scope["notes"])
    async with httpx2.AsyncClient(base_url=scope["provider"], trust_env=False, verify=False) as client:
        for one in scope["script"]:
            await client.post(one.path, json=one.request)
    await asyncio.sleep(0.002)
    await scope["then"]()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps(scope["script"][-1].reply).encode()})


def service(**options):
    return recorded(handler, prices=PRICES, **options)


async def ask(recorder, app, script, notes=None, error=None, then=None, path="/ask", body=b"{}", ticket="ticket-1"):
    """One request. It awaits `then`, or raises `error`, once its calls are made."""

    async def end():
        if error:
            raise RuntimeError(error)

    with scripted_server() as server, recorder.capture():
        server.play(*(whole(json.dumps(one.reply).encode(), one.status) for one in script))
        scope = {"script": script, "provider": server.origin, "notes": notes or {}, "then": then or end}
        try:
            await call(app, "POST", path, body, {"x-request-id": ticket}, **scope)
        except RuntimeError as raised:
            assert str(raised) == error
