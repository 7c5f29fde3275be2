"""Follows a guide as its reader would: saves its files, types its commands at a terminal, and reads the screen."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from pathlib import Path

from tests.cli.support import Terminal
from tests.support.docs import blocks
from tests.support.parts import ROOT
from tests.support.servers import Running, free_port, wait_until

_FIGURE = re.compile(r"\b[0-9a-f]{12}-\d+|\d[\d.,:-]*(?: (?:ms|s|min)\b)?")
_BAR = re.compile(r"[─-▟]")


def _shape(text):
    """Without what differs from one try to the next: ids, figures, bars, and the widths that follow from them."""
    return " ".join(_BAR.sub(" ", _FIGURE.sub("N", text)).split())


class Guide(contextlib.ExitStack):
    """Each method takes the page's next block, and at the end none may be left."""

    def __init__(self, name, folder, env, replace=None):
        """`replace` has our own stand-ins for what the page names. Ports 8001 and 8002 become free ones."""
        super().__init__()
        page = ROOT / "docs" / f"{name}.md"
        self.text, self.folder, self._blocks = page.read_text(), folder, list(blocks(guide=page))
        self.ports = {"8001": free_port(), "8002": free_port()}
        self._replace = {named: str(port) for named, port in self.ports.items()} | (replace or {})
        self._names = iter(re.findall(r"[Ss]ave (?:this|it) as\s+`(\S+)`", self.text))
        path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
        self._env, self.exports = env | {"PATH": path, "TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "100"}, ""

    def __exit__(self, kind, *details):
        super().__exit__(kind, *details)
        assert kind or not self._blocks, f"not followed: {self._blocks}"

    def take(self, language):
        block = self._blocks.pop(0)
        assert block.language == language, block
        return re.sub("|".join(map(re.escape, self._replace)), lambda named: self._replace[named[0]], block.code)

    def save(self):
        file = self.folder / next(self._names)
        file.write_text(self.take("python"))
        return file

    def start(self, ports=("8001",)):
        """Starts a server in a terminal of its own, once for each port, and returns the first's screen."""
        *before, last = self.take("sh").splitlines()
        screens = []
        for port in map(self.ports.get, ports):
            command = last.replace(str(self.ports["8001"]), str(port))
            screens.append(screen := self.enter_context(self._terminal("\n".join([*before, f"exec {command}"]))))
            wait_until(lambda: _is_listening(screen, port), 180)  # noqa: B023
        return screens[0]

    def run(self, code=0, inside=()):
        """Returns the screen. Where the page shows it, those lines must be on it, but for figures and `...`."""
        script = self.take("sh")
        text = self.type(script, code, inside)
        self.exports += "".join(re.findall(r"^export .*\n", script, re.MULTILINE))
        if self._blocks and self._blocks[0].language == "text":
            for line in filter(None, map(_shape, re.split(r"\n|\.\.\.", self.take("text")))):
                assert line in _shape(text), f"{line!r} is not in:\n{text}"
        return text

    def type(self, script, code=0, inside=()):
        """In the terminal of the earlier commands."""
        with self._terminal(self.exports + script, inside) as screen:
            screen.process.wait(200)
        assert screen.process.returncode == code, screen.text
        return screen.text

    @contextlib.contextmanager
    def _terminal(self, script, inside=()):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command = [*inside, "sh", "-ec", f'cd "$0"\n{script}', self.folder]
        screen = Terminal(subprocess.Popen(command, env=self._env, start_new_session=True, **streams), ours)
        os.close(theirs)
        try:
            yield screen
        finally:
            screen.process.terminate()
            screen.finish()


def _is_listening(screen, port):
    assert screen.process.poll() is None, screen.text
    return Running(screen.process, port, Path(os.devnull)).is_listening()
