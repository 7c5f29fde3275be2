"""A host that takes all its recorder's settings from the environment, for tests with several workers."""

from starlette.applications import Starlette
from starlette.routing import Mount

from asgi_recorder import RecorderMiddleware
from tests.support.asgi import chat_stream, host

app = Starlette(routes=[Mount("/", host(*chat_stream("a", "b")))])
app.add_middleware(RecorderMiddleware, allow_local=True)
