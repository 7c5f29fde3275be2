"""The dashboard's link in the start-up log."""

import os
import pty
import re
import subprocess
import sys

import httpx2
import pytest

from tests.cli.support import COMMAND, SAMPLE
from tests.support.asgi import FEED
from tests.support.servers import spawn, wait_until
from tests.web.support import shared_token, token_file

ADDED, WRAPPED = "tests.support.service:app", "tests.dashboard.process_host:app"


def links(server):
    return wait_until(lambda: re.findall(r"dashboard is at (\S+)", server.output))


@pytest.mark.parametrize("app", [ADDED, WRAPPED])
@pytest.mark.parametrize("flags", ["", "--workers 2 --root-path /llm"])
def test_under_uvicorn_the_link_opens_the_dashboard(app, flags):
    with spawn(sys.executable, "-m", "uvicorn", app, "--port", "{port}", *flags.split(), wait=False) as server:
        address = links(server)[0]
        assert address == f"{server.url}{FEED}/ui" and str(token_file()) in server.output
        assert shared_token() not in server.output
        wait_until(server.is_listening)
        assert "<title>" in httpx2.get(address, timeout=60).text


def test_where_the_address_is_not_known_it_is_a_path(tmp_path):
    with spawn(sys.executable, "-m", "uvicorn", ADDED, "--uds", tmp_path / "socket", wait=False) as server:
        assert links(server)[0] == f"{FEED}/ui"


@pytest.mark.parametrize(
    ("set_up", "is_in_file"),
    [("", False), ("logging.basicConfig()", False), ("logging.basicConfig(filename='app.log')", True)],
)
def test_a_terminal_gets_the_token_once_and_a_log_file_never_does(set_up, is_in_file, tmp_path):
    code = f"import logging, asgi_recorder\n{set_up}\nasgi_recorder.RecorderMiddleware(print)"
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as terminal, open(theirs, "wb", 0) as stderr:
        subprocess.run([sys.executable, "-c", code], stderr=stderr, cwd=tmp_path, check=True, timeout=120)
        os.write(theirs, b"end\n")
        shown = [line.decode().strip() for line in iter(terminal.readline, b"end\r\n")]
    assert shown == [f"asgi-recorder: the dashboard is at {FEED}/ui#token={shared_token()}"]
    if is_in_file:
        assert (tmp_path / "app.log").read_text().endswith(f"{FEED}/ui (its token is in {token_file()})\n")


def test_our_own_commands_know_their_address_and_log_no_token_that_was_given():
    with spawn(*COMMAND, "view", SAMPLE, "--token", "s3cret", "--port", "{port}") as server:
        assert links(server) == [f"{server.url}{FEED}/ui"] and "s3cret" not in server.output


def test_it_is_logged_again_once_the_address_has_become_known():
    code = """import sys, uvicorn, asgi_recorder, starlette.applications
app = asgi_recorder.RecorderMiddleware(starlette.applications.Starlette(), token="t")
uvicorn.run(app, port=int(sys.argv[1]))"""
    with spawn(sys.executable, "-c", code, "{port}") as server:
        wait_until(lambda: len(links(server)) > 1)
        assert links(server) == [f"{FEED}/ui", f"{server.url}{FEED}/ui"]
