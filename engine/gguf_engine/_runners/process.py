"""A runner's process: a private address with a random key, its output, and its end."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import psutil

from gguf_engine._runners import guard
from gguf_engine._runners.http import Address
from gguf_engine._runners.placement import Placement

_LONGEST_SOCKET_PATH = 100
_output = logging.getLogger("gguf_engine.runner")


def python_script(name: str, *arguments: str) -> list[str]:
    """The command for a script in this folder. It starts sooner than a module, which would import the package."""
    return [sys.executable, "-P", str(Path(__file__).with_name(name)), *arguments]


def environment(**extra: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | extra


class Process:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="gguf-engine-")
        if sys.platform != "win32" and len(os.fsencode(self.folder)) > _LONGEST_SOCKET_PATH - 12:
            os.rmdir(self.folder)
            self.folder = tempfile.mkdtemp(prefix="gguf-engine-", dir="/tmp")
        key = secrets.token_urlsafe(32)
        if sys.platform == "win32":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.address = Address(key, port=probe.getsockname()[1])
        else:
            self.address = Address(key, socket=os.path.join(self.folder, "runner.sock"))
        self.ended = threading.Event()
        self.tail: deque[str] = deque(maxlen=60)
        self.placement = Placement()
        self._status: int | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._reader = threading.Thread(target=self._read_output, name="gguf-engine-output", daemon=True)

    def start(self, command: Sequence[str], model: Path) -> None:
        self._guard = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                guard.__file__,
                str(os.getpid()),
                self.folder,
                os.path.realpath(model),
                *command,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Not an argument, which every user of the machine could read.
            env=environment(LLAMA_API_KEY=self.address.key),
            # Ctrl-C is for the server, which lets generations finish before it stops the runner.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._reader.start()

    def close(self) -> str:
        """Ends the process, and says how it ended."""
        if self._guard is not None:
            assert self._guard.stdin
            # A byte, and not just the pipe's end, which a forked copy of this process would hold open.
            with contextlib.suppress(OSError):
                os.write(self._guard.stdin.fileno(), b"\n")
            self._guard.stdin.close()
            self._reader.join(5)
            if self._reader.is_alive() and sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(self._guard.pid, signal.SIGKILL)
            own_status = self._guard.wait()
            self._status = own_status if self._status is None else self._status
        shutil.rmtree(self.folder, ignore_errors=True)
        if (status := self._status) is None or status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        return f"was ended by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")

    def _read_output(self) -> None:
        assert self._guard and self._guard.stdout
        with self._guard.stdout as output:
            while raw := output.readline(8192):
                line = raw.decode("utf-8", "replace").rstrip()
                if line.startswith(guard.ENDED):
                    self._status = int(line.removeprefix(guard.ENDED))
                    break
                self.placement.read(line)
                if line:
                    self.tail.append(line)
                    _output.debug("%s", line)
        self.ended.set()


def other_holders(model: Path) -> list[int]:
    """The ids of other processes whose engines have this file loaded."""
    holders, real = set(), os.path.realpath(model)
    for process in psutil.process_iter(["cmdline"]):
        match process.info["cmdline"]:
            case [_, "-I", "-S", script, parent, _, held, *_] if script.endswith("guard.py") and held == real:
                holders.add(parent)
    return sorted(int(parent) for parent in holders if parent.isdecimal() and int(parent) != os.getpid())
