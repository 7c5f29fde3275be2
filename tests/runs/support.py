"""A provider that does what the last message says, and small hosts that call it."""

import asyncio
import json
import secrets
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse

from tests.support.asgi import get

PRICES = {"*": {"input": 1000, "output": 0}}
COST = 0.1
"""Of each call that succeeds."""


class Provider:
    """The words `refuse`, `busy` (once), `slow` and `tool` in the last message change its reply."""

    def __init__(self):
        self._was_busy = set()

    async def __call__(self, scope, receive, send):
        text = (await Request(scope, receive).json())["messages"][-1]["content"]
        await asyncio.sleep(0.05 if "slow" in text else 0)
        if "refuse" in text:
            reply = JSONResponse({"error": {"message": "No."}}, 400)
        elif "busy" in text and text not in self._was_busy:
            self._was_busy.add(text)
            reply = JSONResponse({"error": {"message": "Later."}}, 429, {"retry-after-ms": "5"})
        else:
            message = {"role": "assistant", "content": f"Answer {secrets.token_hex(30)}"}
            if "tool" in text:
                function = {"name": "search", "arguments": json.dumps({"q": 1})}
                message["tool_calls"] = [
                    {"id": f"call_{secrets.token_hex(9)}", "type": "function", "function": function}
                ]
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            usage = {"prompt_tokens": 100, "completion_tokens": 5}
            reply = JSONResponse(
                {"id": secrets.token_hex(9), "object": "chat.completion", "choices": choices, "usage": usage}
            )
        reply.headers["x-request-id"] = f"req_{secrets.token_hex(8)}"
        await reply(scope, receive, send)


def unique(text):
    return f"{text} {secrets.token_hex(8)}"


async def ask(model, text="hi", history=None, name="m"):
    """A `history` gets the question and the reply."""
    history = [] if history is None else history
    history.append(text if isinstance(text, dict) else {"role": "user", "content": text})
    message = (await model.chat.completions.create(model=name, messages=history)).choices[0].message
    history.append(message.model_dump(exclude_none=True))
    return message


def handling(work):
    """An app that awaits `work(request)`, and sends the response that it gives, or else a plain one."""

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        result = await work(Request(scope, receive))
        await (result if callable(result) else PlainTextResponse("ok"))(scope, receive, send)

    return app


async def runs(app, query=""):
    reply = await get(app, f"/runs?{query}")
    assert reply.status == 200, reply.body
    return reply.json()


async def run(app, id, query=""):
    reply = await get(app, f"/runs/{id}?{query}")
    assert reply.status == 200, reply.body
    return reply.json()


async def only_run(app):
    (listed,) = await runs(app)
    whole = await run(app, listed["id"])
    assert listed["state"] == "in_flight" or listed == {key: whole[key] for key in listed}
    return whole


def encoded(id):
    return quote(id, safe="")
