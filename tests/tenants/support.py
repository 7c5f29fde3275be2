"""A host whose handlers are given with each request, and calls to a provider that answers in this process."""

import base64
import hashlib
import inspect
import json

import httpx2

from asgi_recorder import annotate
from asgi_recorder.transport import AsyncRecordingTransport
from tests.support.asgi import CHAT, call, host, question

OPENAI = "https://api.openai.com"
PRICES = {"*": {"input": 1000, "output": 0}}
ADMIN = {"x-tenant": "*"}


def by_tenant(request):
    """Links never cross an annotation that is called `tenant`, so they would be less of a test with that name."""
    tenant = request.headers.get("x-tenant")
    return tenant == "*" or (tenant and {"annotation.team": tenant})


async def service(scope, receive, send):
    """It awaits the scope's `work`, and then answers as a model would."""
    if work := scope.get("work"):
        await work()
    await host(*scope.get("steps", ()))(scope, receive, send)


async def request(app, work, target="/work", **more):
    return await call(app, target=target, work=work, **more)


async def served(app, text="hi", steps=(), **notes):
    """An exchange that the host itself answers."""

    async def work():
        annotate(**notes)

    return await request(app, work, CHAT, body=question(text), steps=steps)


def picture(text):
    content = b"\x89PNG\r\n\x1a\n" + f"picture of {text}".encode() * 200
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"}}


def reply_to(body, status=200):
    """The same request always gets the same reply, and any other a different one."""
    mark = hashlib.sha256(body).hexdigest()
    message = {"role": "assistant", "content": f"Here is the answer, which has the number {mark}."}
    usage = {"prompt_tokens": 2000 + len(body), "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 0}}
    choices = [{"index": 0, "message": message, "finish_reason": "length"}]
    return httpx2.Response(status, json={"id": mark, "object": "chat.completion", "choices": choices, "usage": usage})


async def ask(recorder, content, history=None, model="gpt-4o", path=CHAT, status=200, meanwhile=lambda: None):
    """An outbound call. A `history` gets the question and the reply. `meanwhile` runs while it is in flight."""
    history = [] if history is None else history
    history.append({"role": "user", "content": content})

    async def answer(request):
        if inspect.isawaitable(waiting := meanwhile()):
            await waiting
        return reply_to(request.content, status)

    transport = AsyncRecordingTransport(recorder, httpx2.MockTransport(answer))
    async with httpx2.AsyncClient(transport=transport) as client:
        reply = await client.post(OPENAI + path, content=json.dumps({"model": model, "messages": history}))
    if status == 200:
        history.append(reply.json()["choices"][0]["message"])
    else:
        history.pop()
