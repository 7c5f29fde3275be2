"""Raw ASGI calls and small hosts. Test clients collect a whole reply, so they cannot test streams."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from asgi_recorder import Recorder, RecorderMiddleware

CHAT = "/v1/chat/completions"
FEED = "/engines/requests"
DONE = b"data: [DONE]\n\n"


def frame(data):
    return b"data: " + json.dumps(data, ensure_ascii=False).encode() + b"\n\n"


def chunk(text=None, finish=None, **delta):
    delta = delta if text is None else {"content": text, **delta}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return frame({"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "served", "choices": [choice]})


def chat_stream(*texts):
    usage = {"prompt_tokens": 3, "completion_tokens": len(texts), "total_tokens": 3 + len(texts)}
    ending = [chunk(finish="stop"), frame({"choices": [], "usage": usage}), DONE]
    return [chunk(role="assistant"), *map(chunk, texts), *ending]


def chat_reply(text="hello"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    return json.dumps({"object": "chat.completion", "model": "served", "choices": [choice], "usage": usage}).encode()


def question(text="hi", model="m", **more):
    return json.dumps({"messages": [{"role": "user", "content": text}], "model": model, **more}).encode()


def text_of(record):
    response = record["response"] if isinstance(record, dict) else record.response
    return json.loads(response)["choices"][0]["message"]["content"]


async def read_request(receive):
    body = b""
    while True:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            return body


def host(*steps, status=200, content_type=None, headers=()):
    """An app that reads the request and plays the steps: bytes are sent, exceptions raised, functions awaited.

    With no steps it gives a whole chat reply. Several steps are an event stream unless a type is given.
    """
    steps = steps or (chat_reply(),)
    if content_type is None:
        content_type = "text/event-stream" if len(steps) > 1 else "application/json"
    start = [*([(b"content-type", content_type.encode())] if content_type else []), *headers]

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
        if scope["type"] != "http":
            return
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": status, "headers": list(start)})
        for step in steps:
            if isinstance(step, BaseException):
                raise step
            if callable(step):
                await step()
            else:
                await send({"type": "http.response.body", "body": step, "more_body": len(steps) > 1})
        if len(steps) > 1:
            await send({"type": "http.response.body"})

    return app


def recorded(app=None, **options):
    """A recorder that admits local callers, and the app behind it."""
    recorder = Recorder(**{"allow_local": True} | options)
    return recorder, RecorderMiddleware(app or host(), recorder=recorder)


def make_scope(method="POST", target=CHAT, headers=None, **more):
    path, _, query = target.partition("?")
    headers = {"host": "localhost"} | (headers or {})
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "path": path,
        "root_path": "",
        "query_string": query.encode(),
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        "client": ("127.0.0.1", 50000),
        "server": ("127.0.0.1", 8000),
    } | more


@dataclass
class Reply:
    status: int = 0
    headers: dict = field(default_factory=dict)
    chunks: list = field(default_factory=list)

    @property
    def body(self):
        return b"".join(self.chunks)

    def json(self):
        return json.loads(self.body)


async def call(app, method="POST", target=CHAT, body=None, headers=None, leave=None, on_send=None, **scope):
    """One request. `body` is bytes or a list of chunks; the client leaves when the event `leave` is set."""
    body = (question() if method == "POST" else b"") if body is None else body
    pieces = iter([body] if isinstance(body, bytes) else body)
    upcoming = next(pieces)
    reply, leave = Reply(), leave or asyncio.Event()

    async def receive():
        nonlocal upcoming
        if upcoming is None:
            await leave.wait()
            return {"type": "http.disconnect"}
        piece, upcoming = upcoming, next(pieces, None)
        if upcoming is not None:
            await asyncio.sleep(0)
        return {"type": "http.request", "body": piece, "more_body": upcoming is not None}

    async def send(message):
        if on_send:
            await on_send(message)
        if message["type"] == "http.response.start":
            reply.status = message["status"]
            reply.headers = {name.decode(): value.decode() for name, value in message.get("headers", ())}
        else:
            reply.chunks.append(message.get("body", b""))

    await app(make_scope(method, target, headers, **scope), receive, send)
    return reply


async def get(app, route="", **more):
    return await call(app, "GET", FEED + route, **more)


async def listed(app, query=""):
    reply = await get(app, query)
    assert reply.status == 200, reply.body
    return [record for group in reply.json() for record in group["records"]]


async def memory(app):
    return (await get(app, "/stats")).json()["recorder"]


@dataclass
class Event:
    name: str
    data: object
    id: str | None

    @property
    def record(self):
        (group,) = self.data
        (record,) = group["records"]
        return record


class Subscriber:
    """Reads the feed line by line. While `reading` is clear it reads nothing, and the feed's sends block."""

    def __init__(self):
        self.raw = b""
        self.reading = asyncio.Event()
        self.reading.set()
        self._events = asyncio.Queue()
        self._rest = b""
        self._fields = {}

    async def on_send(self, message):
        await self.reading.wait()
        self.raw += message.get("body", b"")
        *lines, self._rest = (self._rest + message.get("body", b"")).split(b"\n")
        for line in lines:
            if not line:
                fields, self._fields = self._fields, {}
                self._events.put_nowait(Event(fields["event"], json.loads(fields["data"]), fields.get("id")))
            elif not line.startswith(b":"):
                name, value = line.decode().split(": ", 1)
                assert name not in self._fields
                self._fields[name] = value

    async def next(self, name=None):
        event = await asyncio.wait_for(self._events.get(), 30)
        assert name in (None, event.name), event
        return event

    async def until(self, name):
        events = [await self.next()]
        while events[-1].name != name:
            events.append(await self.next())
        return events


@contextlib.asynccontextmanager
async def subscribe(app, query="", headers=None, connected=True):
    subscriber, leave = Subscriber(), asyncio.Event()
    headers = {"accept": "text/event-stream"} | (headers or {})
    task = asyncio.create_task(get(app, query, headers=headers, leave=leave, on_send=subscriber.on_send))
    try:
        if connected:
            subscriber.connected = await subscriber.next("connected")
        yield subscriber
    finally:
        leave.set()
        subscriber.reply = await task


async def shut_down(app):
    """Goes through the lifespan, whose end waits until all that has ended is written. The app may be used again."""
    kinds = iter(["lifespan.startup", "lifespan.shutdown"])

    async def receive():
        return {"type": next(kinds)}

    async def send(message):
        assert message["type"].endswith(".complete"), message

    await app({"type": "lifespan"}, receive, send)
    assert next(kinds, None) is None, "the host ignores the lifespan"
