"""Runs the command in this process, where its output is a pipe, or in another, on a real terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading
from dataclasses import dataclass
from pathlib import Path

from asgi_recorder._build.importers import read_record
from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.backend import load
from tests.support.asgi import CHAT, chat_reply, question
from tests.support.parts import ROOT
from tests.support.servers import wait_until

COMMAND = (sys.executable, "-m", "asgi_recorder")
FORMATS = ("jsonl", "har", "markdown", "html", "curl")
SAMPLE = Path(__file__).with_name("format-1.jsonl")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def ids(self):
        return [line["id"] for line in self.lines]


def write_records(path, *records):
    path.write_text("".join(json.dumps(record.to_dict()) + "\n" for record in records))
    return path


def write_database(path, *records):
    load(str(path), map(Stored.from_record, records))
    return path


def numbered(count, start=1_750_000_000.0, step=1):
    """Exchanges of two models, oldest first, with the ids run-1, run-2 and so on."""

    def record(number):
        model, time = f"m{number % 2}", start + number * step
        bodies = {
            "request": question(f"question {number}", model).decode(),
            "response": chat_reply(f"{number}").decode(),
        }
        fields = {"id": f"run-{number}", "model": model, "url": CHAT, "status_code": 200, "duration_ms": 5.0}
        return read_record(fields | bodies | {"started_at": time, "timestamp": int(time)})

    return [record(number) for number in range(1, count + 1)]


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.raw = process, b""
        self.reader = threading.Thread(target=self._read, args=(descriptor,), daemon=True)
        self.reader.start()

    def _read(self, descriptor):
        with open(descriptor, "rb", 0) as screen, contextlib.suppress(OSError):
            while data := screen.read(65536):
                self.raw += data

    @property
    def text(self):
        """Without colours. Any other control sequence stays."""
        return re.sub(r"\x1b\[[0-9;]*m", "", self.raw.decode(errors="replace")).replace("\r\n", "\n")

    def expect(self, text):
        wait_until(lambda: text in self.text or self.process.poll() is not None, 60)
        if text not in self.text:
            self.finish()
        assert text in self.text

    def finish(self):
        code = self.process.wait(60)
        self.reader.join(60)
        return code


@contextlib.contextmanager
def terminal(*arguments, columns=100):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "NO_COLOR", "FORCE_COLOR")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=ROOT, env=env | {"TERM": "xterm"}, **streams)
    os.close(theirs)
    screen = Terminal(process, ours)
    try:
        yield screen
    finally:
        process.kill()
        screen.finish()
