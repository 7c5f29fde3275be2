"""A Starlette service that does no work, bare or with a way of recording. `harness.host` starts it."""

import json
import os
import random
import time
from collections import deque

from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from asgi_recorder import RecorderMiddleware

WORDS = ["The", " quick", " brown", " fox", ",", " which", ' "', "jumps", " over", " é", ".\n\n", " lazy", " dogs"]
ENVELOPE = {"id": "chatcmpl-9f2c41d07be84a6c", "created": 1767225600, "model": "m", "system_fingerprint": "fp_1a2b3c"}
USAGE = {"prompt_tokens": 20, "completion_tokens": 8, "total_tokens": 28}
MESSAGE = {"role": "assistant", "content": "The capital of France is Paris."}
CHOICE = {"index": 0, "message": MESSAGE, "finish_reason": "stop"}
REPLY = json.dumps({**ENVELOPE, "object": "chat.completion", "choices": [CHOICE], "usage": USAGE}).encode()


def frames(count):
    """`count` chunks in all, as OpenAI shapes them."""

    def frame(delta, finish=None, **more):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        chunk = {**ENVELOPE, "object": "chat.completion.chunk", "choices": [choice], **more}
        return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"

    text = [frame({"content": word}) for word in random.Random(0).choices(WORDS, k=count - 3)]
    return [frame({"role": "assistant"}), *text, frame({}, "stop", usage=USAGE), "data: [DONE]\n\n"]


class UsualLogger(BaseHTTPMiddleware):
    """What people write: keeps the raw bodies, and folds nothing."""

    log = deque(maxlen=1000)  # noqa: RUF012

    async def dispatch(self, request, call_next):
        if not request.url.path.endswith("/completions"):
            return await call_next(request)
        body = await request.body()
        response = await call_next(request)
        chunks, original = [], response.body_iterator

        async def tee():
            async for chunk in original:
                chunks.append(chunk)
                yield chunk
            self.log.append((body, b"".join(chunks)))

        response.body_iterator = tee()
        return response


def keep(record):
    return record


def keep_slowly(record):
    time.sleep(0.1)
    return record


def create():
    streams = {}

    async def answer(request):
        await request.body()
        count = int(request.scope["query_string"] or 0)
        if not count:
            return Response(REPLY, media_type="application/json")
        if count not in streams:
            streams[count] = frames(count)

        async def chunks():
            for frame in streams[count]:
                yield frame

        return StreamingResponse(chunks(), media_type="text/event-stream")

    async def cpu(request):
        return JSONResponse(time.process_time())

    paths = ("/v1/chat/completions", "/other")
    app = Starlette(routes=[*(Route(path, answer, methods=["POST"]) for path in paths), Route("/cpu", cpu)])
    options = json.loads(os.environ.get("BENCHMARK_RECORDER", "null"))
    if options == "usual":
        app.add_middleware(UsualLogger)
    elif options is not None:
        app.add_middleware(RecorderMiddleware, allow_local=True, **options)
    return app
