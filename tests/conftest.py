import contextlib
import gc
import os
import signal
import sys

import httpx2
import pytest

from tests.support.asgi import CHAT, question
from tests.support.postgres import fresh_database
from tests.support.servers import spawn, wait_until

# A shell ignores Ctrl-C for what it starts in the background, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The tests import a great deal, which every full collection would go through again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """Keeps the user's own settings and token file out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ASGI_RECORDER_")]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # llama.cpp's threads spin while they wait for each other, and on a busy machine then hardly get on.
        patch.setenv("GOMP_SPINCOUNT", "300")
        yield


@pytest.fixture
def postgres_url():
    """Of a fresh database."""
    with fresh_database() as url:
        yield url


@pytest.fixture
def workers():
    """Starts `uvicorn --workers 3`. Its `send` opens a new connection each time, so all workers get some."""

    @contextlib.contextmanager
    def start(env):
        command = (sys.executable, "-m", "uvicorn", "tests.support.service:app", "--port", "{port}")
        limits = httpx2.Limits(max_keepalive_connections=0)
        with (
            spawn(*command, "--workers", "3", "--no-access-log", env=env) as server,
            httpx2.Client(base_url=server.url, limits=limits, timeout=60) as server.client,
        ):
            wait_until(lambda: server.output.count("Application startup complete") == 3, 120)
            server.send = lambda text: server.client.post(CHAT, content=question(text)).raise_for_status()
            yield server

    return start
