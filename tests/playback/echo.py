"""A provider that says its last message back, and a short way to ask it."""

import json
import secrets
import time

import httpx2
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from tests.support.asgi import CHAT, DONE, chunk

NOWHERE = "https://model.invalid"


class Echo:
    def __init__(self):
        self.requests = []

    async def __call__(self, scope, receive, send):
        self.requests.append(asked := await Request(scope, receive).json())
        text = f"You said: {asked['messages'][-1]['content']}"
        if "count" in text:
            text += f" {len(self.requests)}"
        if asked.get("stream"):
            deltas = [chunk(text[at : at + 4]) for at in range(0, len(text), 4)]
            reply = StreamingResponse(iter([*deltas, chunk(finish="stop"), DONE]), media_type="text/event-stream")
        else:
            choices = [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]
            own = {"id": secrets.token_hex(8), "created": time.time(), "object": "chat.completion"}
            reply = JSONResponse(own | {"choices": choices}, headers={"x-request-id": own["id"], "set-cookie": "a=b"})
        await reply(scope, receive, send)


def say(url, text, system=None, headers=None, path=CHAT, **more):
    """`text` may be a whole history."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += text if isinstance(text, list) else [{"role": "user", "content": text}]
    with httpx2.Client(verify=False) as client:
        reply = client.post(url + path, json={"model": "m", "messages": messages, **more}, headers=headers)
    if not more.get("stream"):
        return reply.json()["choices"][0]["message"]["content"]
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
