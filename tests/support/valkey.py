"""A real Valkey on loopback, which a test may kill, pause and start again."""

import contextlib
import signal

import redis

from tests.support.parts import program
from tests.support.servers import free_port, spawn, wait_until

PASSWORD = "pa55-w0rd"


class Valkey(contextlib.ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = self.enter_context(redis.Redis.from_url(self.url))
        settings = ("--bind", "127.0.0.1", "--dir", folder, "--save", "", "--requirepass", PASSWORD)
        self._command = (program("valkey-server"), "--port", "{port}", *settings, *flags)
        self.start()

    def start(self):
        self.server = self.enter_context(spawn(*self._command, port=self.port))
        self.callback(self.resume)
        wait_until(lambda: "Ready to accept" in self.server.output)

    def kill(self):
        self.server.process.kill()
        self.server.process.wait()

    def pause(self):
        self.server.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.server.process.send_signal(signal.SIGCONT)
