"""The same small service in five frameworks, each given the recorder by its recipe in the manual.

Its stream stops after the first token until the file named in the request exists, which proves that it is live.
"""

import importlib
from pathlib import Path

import anyio

from asgi_recorder import annotate
from tests.support.asgi import CHAT, chat_stream
from tests.support.docs import recipe

EVENTS = "text/event-stream"
urlpatterns = []


async def tokens(body):
    role, first, *rest = chat_stream("Hello", " there")
    yield role + first
    while not Path(body["gate"]).exists():
        await anyio.sleep(0.02)
        yield b": waiting\n\n"
    for frame in rest:
        yield frame


def reply(body):
    annotate(user="u1")
    return tokens(body)


def with_recipe(heading, app=None):
    names = {"app": app}
    exec(recipe(heading), names)
    return names["app"]


def bare_starlette():
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from starlette.routing import Route

    async def chat(request):
        return StreamingResponse(reply(await request.json()), media_type=EVENTS)

    return Starlette(routes=[Route(CHAT, chat, methods=["POST"])])


def starlette():
    return with_recipe("FastAPI and Starlette", bare_starlette())


def bare_fastapi(**options):
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app = FastAPI(**options)

    @app.post(CHAT)
    def chat(body: dict):
        return StreamingResponse(reply(body), media_type=EVENTS)

    return app


def fastapi():
    return with_recipe("FastAPI and Starlette", bare_fastapi())


def litestar():
    from litestar import Litestar, post
    from litestar.response import Stream

    @post(CHAT, status_code=200)
    async def chat(data: dict) -> Stream:
        return Stream(reply(data), media_type=EVENTS)

    return with_recipe("Litestar", Litestar([chat]))


def quart():
    from quart import Quart, request

    app = Quart(__name__)

    @app.post(CHAT)
    async def chat():
        return reply(await request.get_json()), {"Content-Type": EVENTS}

    return with_recipe("Quart", app)


def django():
    import json

    from django.conf import settings
    from django.http import StreamingHttpResponse
    from django.urls import path

    async def chat(request):
        return StreamingHttpResponse(reply(json.loads(request.body)), content_type=EVENTS)

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
    urlpatterns.append(path(CHAT[1:], chat))
    return with_recipe("Django")


def like_vllm():
    """vLLM imports `--middleware` by its dotted name, insists on a class, and passes no keywords."""
    module, _, name = recipe("vLLM", "sh").split()[-1].rpartition(".")
    middleware = getattr(importlib.import_module(module), name)
    assert isinstance(middleware, type)
    app = bare_fastapi()
    app.add_middleware(middleware)
    return app
