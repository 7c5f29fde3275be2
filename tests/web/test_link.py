"""The dashboard's link in the start-up log."""

import re
import sys

import httpx2
import pytest

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder._common.addresses import bind
from tests.support.asgi import FEED, host
from tests.support.servers import spawn, wait_until

ADDED, WRAPPED = "tests.support.service:app", "tests.dashboard.process_host:app"


def links(server):
    return wait_until(lambda: re.findall(r"dashboard is at (\S+)", server.output))


@pytest.mark.parametrize("app", [ADDED, WRAPPED])
@pytest.mark.parametrize("flags", ["", "--workers 2 --root-path /llm"])
def test_under_uvicorn_the_link_opens_the_dashboard(app, flags):
    with spawn(sys.executable, "-m", "uvicorn", app, "--port", "{port}", *flags.split(), wait=False) as server:
        address, _, token = links(server)[0].partition("#token=")
        assert address == f"{server.url}{FEED}/ui" and token
        wait_until(server.is_listening)
        assert "<title>" in httpx2.get(address, timeout=60).text


def test_where_the_address_is_not_known_it_is_a_path(tmp_path):
    with spawn(sys.executable, "-m", "uvicorn", ADDED, "--uds", tmp_path / "socket", wait=False) as server:
        assert links(server)[0].startswith(f"{FEED}/ui#token=")


def test_our_own_commands_know_their_address_and_log_no_token_that_was_given(caplog):
    with bind("127.0.0.1", 0) as listener:
        RecorderMiddleware(host(), token="s3cret")
        port = listener.getsockname()[1]
    assert caplog.messages == [f"asgi-recorder: the dashboard is at http://127.0.0.1:{port}{FEED}/ui"]


def test_it_is_logged_again_only_once_the_address_has_become_known(caplog):
    link = Recorder(token="t").app.link
    link.log()
    with bind("127.0.0.1", 0):
        link.log()
        link.log()
    assert ["http://" in message for message in caplog.messages] == [False, True]
