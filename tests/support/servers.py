"""Real servers on loopback, in a thread or in a process."""

import asyncio
import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from tests.support.parts import ROOT


def free_port():
    """A closed connection keeps the port in TIME_WAIT, so that no other test is given it while a server starts."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def wait_until(condition, timeout=30.0):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return value


async def eventually(condition, timeout=30.0):
    """`wait_until` for async tests. The condition may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        await asyncio.sleep(0.01)


@contextlib.contextmanager
def serve(app, **config):
    """Runs an app under uvicorn in a thread, and yields its URL."""
    defaults = {"host": "127.0.0.1", "port": 0, "log_config": None, "ws": "none", "timeout_graceful_shutdown": 2}
    server = uvicorn.Server(uvicorn.Config(app, **defaults | config))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive(), timeout=120)
        assert server.started, "uvicorn did not start"
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(30)


@dataclass
class Running:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def is_listening(self):
        assert self.process.poll() is None, f"the server ended:\n{self.output}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def spawn(*command, port=None, env=None, cwd=ROOT, wait=True):
    """Runs a server command, with `{port}` in its arguments filled in, and yields once it listens."""
    port = port or free_port()
    arguments = [str(part).replace("{port}", str(port)) for part in command]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            arguments, cwd=cwd, env=os.environ | (env or {}), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            running = Running(process, port, Path(log.name))
            if wait:
                wait_until(running.is_listening, timeout=180)
            yield running
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
