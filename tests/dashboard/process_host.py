"""A recorded host for tests that need a process of their own. Its settings come from the environment."""

from asgi_recorder import RecorderMiddleware
from tests.support.asgi import host

app = RecorderMiddleware(host(), allow_local=True)
