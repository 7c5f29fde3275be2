"""This process's name and its records' ids. Both are new after a fork, as under gunicorn's `--preload`."""

import itertools
import os
import secrets
import socket


class _Process:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.prefix = secrets.token_hex(6)
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.ids = map(f"{self.prefix}-".__add__, map(repr, itertools.count(1)))


process = _Process()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.renew)
