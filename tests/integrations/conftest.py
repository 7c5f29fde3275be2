import contextlib
import sys

import httpx2
import pytest

from tests.support.asgi import CHAT, question
from tests.support.servers import spawn, wait_until


@pytest.fixture
def workers():
    """Starts `uvicorn --workers 3`. Its `send` opens a new connection each time, so all workers get some."""

    @contextlib.contextmanager
    def start(env):
        command = (sys.executable, "-m", "uvicorn", "tests.integrations.service:app", "--port", "{port}")
        limits = httpx2.Limits(max_keepalive_connections=0)
        with (
            spawn(*command, "--workers", "3", "--no-access-log", env=env) as server,
            httpx2.Client(base_url=server.url, limits=limits, timeout=60) as server.client,
        ):
            wait_until(lambda: server.output.count("Application startup complete") == 3, 120)
            server.send = lambda text: server.client.post(CHAT, content=question(text)).raise_for_status()
            yield server

    return start
