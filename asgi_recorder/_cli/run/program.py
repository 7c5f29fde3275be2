"""Runs the program as if this process were not there.

Both stay in one process group, so the program keeps the terminal and its place in a pipeline. A signal for the whole
group, such as Ctrl-C, reaches it directly. One for this process alone is passed on.
"""

import contextlib
import errno
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import click
import psutil

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "TSTP", "CONT")
_PASSED_ON = [signal.Signals[f"SIG{name}"] for name in _NAMES]
_STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_ANSWER_SECONDS = 5.0

# A signal does not tell whom else it was sent to. So a third process in the group keeps them blocked, and is asked
# whether it has one too. It also passes on the one signal that cannot be caught: its input then ends.
_WITNESS = """
import os, signal, time
program = int.from_bytes(os.read(0, 8))
while asked := os.read(0, 1):
    if asked[0] not in signal.sigpending():
        time.sleep(0.02)
    os.write(1, b"y" if asked[0] in signal.sigpending() and signal.sigwait([asked[0]]) else b"n")
if program:
    os.kill(program, signal.SIGKILL)
"""


class Ending(NamedTuple):
    code: int
    """The program's exit code, or minus the signal that killed it."""
    was_interrupted: bool
    """Whether a signal had asked it to end."""


class CannotStart(click.ClickException):
    """With a shell's exit codes."""

    def __init__(self, name: str, number: int | None) -> None:
        is_missing = number in (errno.ENOENT, errno.ENOTDIR)
        reason = "command not found" if is_missing else f"cannot be run: {os.strerror(number or 0).lower()}"
        if is_missing and shutil.which(name):
            reason = "its interpreter was not found"
        advice = "Check its name and PATH." if is_missing else "Check its permissions."
        if os.path.isfile(name):
            advice = "If it is a script, put its interpreter before it, such as python or sh."
        super().__init__(f"{name}: {reason}. {advice}")
        self.exit_code = 127 if is_missing else 126  # type: ignore[misc]


def check_command(name: str) -> None:
    """Before anything is printed or made."""
    if not shutil.which(name):
        exists = os.path.exists(name) if os.sep in name else shutil.which(name, os.F_OK)
        raise CannotStart(name, errno.EACCES if exists else errno.ENOENT)


@contextlib.contextmanager
def catching_signals() -> Iterator[int]:
    """Yields a pipe that gets the number of each. One that is ignored, as under `nohup`, stays so for the program."""
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    handlers = {number: signal.signal(number, lambda *_: None) for number in (*numbers, signal.SIGCHLD)}
    try:
        yield reader
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous)
        os.close(reader)
        os.close(writer)


def run_program(command: tuple[str, ...], environ: dict[str, str], signals: int) -> Ending:
    """`signals` is from `catching_signals`."""
    with _Witness() as witness:
        try:
            program = subprocess.Popen(command, env=environ, close_fds=False)
        except OSError as error:
            raise CannotStart(command[0], error.errno) from None
        witness.tell(program.pid.to_bytes(8))
        # The other end of a pipe must learn when the program closes it.
        release(0)
        release(1)
        is_asked_to_stop = was_interrupted = False
        while True:
            if (number := os.read(signals, 1)[0]) != signal.SIGCHLD:
                is_asked_to_stop = number == signal.SIGTSTP or (is_asked_to_stop and number != signal.SIGCONT)
                was_interrupted |= number in _STOPPING
                with contextlib.suppress(OSError):
                    if not (witness.has_had(number) and os.getpgid(program.pid) == os.getpgrp()):
                        os.kill(program.pid, number)
            changed, status = os.waitpid(program.pid, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                program.returncode = os.waitstatus_to_exitcode(status)
                return Ending(program.returncode, was_interrupted)
            if changed and (is_asked_to_stop or os.WSTOPSIG(status) == signal.SIGTSTP or _has_terminal()):
                _stop_too()


def own_environment() -> dict[str, str]:
    """As the user gave it. In the C locale, Python has added `LC_CTYPE`."""
    is_added = os.environ.get("LC_CTYPE") == "C.UTF-8" and "LC_CTYPE" not in psutil.Process().environ()
    return {name: value for name, value in os.environ.items() if not (is_added and name == "LC_CTYPE")}


def release(descriptor: int, instead: int | None = None) -> None:
    """Lets go of a file that this process was started with, and leaves another in its place."""
    with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:
        if os.get_inheritable(descriptor):  # one that was closed at the start may now be a file of our own
            os.dup2(nothing.fileno() if instead is None else instead, descriptor)


def end_as(code: int) -> NoReturn:
    """Dies of the program's signal, since a shell leaves a loop only for a command that Ctrl-C killed."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise click.exceptions.Exit(code if code >= 0 else 128 - code)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _stop_too() -> None:
    """The shell watches this process, and takes the terminal back only when it stops."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


class _Witness:
    def __enter__(self) -> "_Witness":
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_PASSED_ON, signal.SIGTTIN, signal.SIGTTOU])
        try:
            command, pipe = [sys.executable, "-I", "-S", "-c", _WITNESS], subprocess.PIPE
            self._process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *error: object) -> None:
        with self._process:
            self._process.kill()

    def tell(self, data: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)

    def has_had(self, number: int) -> bool:
        assert self._process.stdout
        self.tell(bytes([number]))
        # It cannot answer after a SIGSTOP for the group and a SIGCONT for this process alone.
        if not select.select([self._process.stdout], [], [], _ANSWER_SECONDS)[0]:
            self._process.kill()
        return self._process.stdout.read(1) == b"y"
